// Times networks and their layers with real requests.

import * as api from "./api.js";
import { translateFeed } from "./ports.js";
import { exampleFeed, requestBody } from "./requests.js";

const MIN_ROUNDS = 5;
const MAX_ROUNDS = 40;
const TIMING_MS = 3000;
const PROFILE_RUNS = 5;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

function quartiles(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const [low, median, high] = [1, 2, 3].map(
    (quarter) => sorted[Math.round(((sorted.length - 1) * quarter) / 4)],
  );
  return { low, median, high };
}

/** For each network, the quartiles of the time that the server computed for, on one and the same request. */
export async function timeInTurns(networks, signal) {
  // A request for fixed sizes also suits free ones, and a sample is more like real use than made-up values.
  const freeSizes = ({ inputs }) =>
    inputs.flatMap(({ shape }) => shape).filter((size) => typeof size !== "number").length;
  const hasSamples = ({ accuracy }) => accuracy.samples === "uploaded";
  const [leader] = networks.toSorted((a, b) => freeSizes(a) - freeSizes(b) || hasSamples(b) - hasSamples(a));
  const { origin, feed } = await exampleFeed(leader);
  const fields = { layers: false, encoding: "base64" };
  const bodies = networks.map((network) =>
    requestBody(network.network_id, translateFeed(feed, leader, network), fields),
  );
  for (const body of bodies) await api.infer(body);
  const times = networks.map(() => []);
  const end = performance.now() + TIMING_MS;
  let rounds = 0;
  for (; rounds < MIN_ROUNDS || (rounds < MAX_ROUNDS && performance.now() < end); rounds++) {
    for (let turn = 0; turn < networks.length; turn++) {
      signal.throwIfAborted();
      const index = (turn + rounds) % networks.length; // None always goes first.
      times[index].push((await api.infer(bodies[index])).timing.compute_ms);
    }
  }
  return { latencies: times.map(quartiles), rounds, origin };
}

/** A Map from a layer's name to its median time in ms. */
export async function timeLayers(network, feed, signal) {
  const body = requestBody(network.network_id, feed, { profile: true, encoding: "base64" });
  await api.infer(body);
  const times = new Map();
  for (let run = 0; run < PROFILE_RUNS; run++) {
    for (const { name, ms } of (await api.infer(body)).layers) {
      if (ms !== null) times.set(name, [...(times.get(name) ?? []), ms]);
    }
    signal.throwIfAborted();
  }
  return new Map([...times].map(([name, runs]) => [name, quartiles(runs).median]));
}
