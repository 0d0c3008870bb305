// What the list of networks says about names, and about which networks are of one model.

import { nameOf } from "./format.js";
import { matchPorts } from "./ports.js";

/** A Map from each name to its versions, newest first. The first answers requests for the bare name. */
export function versionsByName(networks) {
  const versions = networks.flatMap((network) => network.refs.map((ref) => ({ ref, network })));
  const number = ({ ref }) => Number(ref.split(":")[1]);
  versions.sort((a, b) => number(b) - number(a));
  return Map.groupBy(versions, ({ ref }) => nameOf(ref));
}

/** Whether one request can be put to both, in each one's own names and dtypes. */
export const takeTheSameRequest = (a, b) => matchPorts(a.inputs, b.inputs) !== null;

/** The other networks that take and give what `network` does, the most closely related first. */
export function companions(network, networks) {
  const others = networks.filter(
    (other) =>
      other.network_id !== network.network_id &&
      takeTheSameRequest(other, network) &&
      matchPorts(other.outputs, network.outputs),
  );
  const inputNames = ({ inputs }) => inputs.map(({ name }) => name).join();
  const kinship = (other) =>
    2 * (other.source_id === network.source_id) + (inputNames(other) === inputNames(network));
  return others.sort((a, b) => kinship(b) - kinship(a));
}
