// Requests to try a network with. A feed is a Map from an input's name to its value as JSON text,
// which keeps what JavaScript's numbers would lose: large integers, NaN and Infinity.

import * as api from "./api.js";
import { escaped } from "./dom.js";
import { mayManage } from "./pulse.js";

const LONGEST_INLINE_BODY = 2000;
const VALUES_ON_A_LINE = 16;

/** The network's first sample if it has one and the key may read it; else the server's made-up request. */
export async function exampleFeed({ network_id: id, accuracy, text, image }) {
  if (accuracy.samples === "uploaded" && !text && !image && (await mayManage())) {
    const sample = await api.firstSample(id).catch(() => null); // One may be too large to spell out.
    if (sample) return { origin: "the first sample", feed: feedOf(sample) };
  }
  if (accuracy.samples === "none") throw new Error("no request could be made up for this network.");
  return { origin: "made-up values", feed: feedOf(await api.madeUpRequest(id)) };
}

/** From an .npy or .npz file, which the server reads; or JSON: a whole request, its inputs, or the only input's value. */
export async function feedFromFile(file, network) {
  if (/^(PK|.NUMPY)/.test(await file.slice(0, 6).text()))
    return feedOf(
      await api.requestFromNumpy(network.network_id, file).catch((error) => {
        error.message = error.message.replace("the file", () => `"${file.name}"`); // A body has no name.
        throw error;
      }),
    );
  const text = (await file.text()).replaceAll("\r", "");
  if (!isJson(text)) throw new Error(`"${file.name}" is not an .npy, .npz or JSON file.`);
  const value = JSON.parse(text, (_, parsed, { source } = {}) =>
    typeof parsed === "number" && source ? JSON.rawJSON(source) : parsed,
  );
  const isNamed = (its) => its?.constructor === Object && !("shape" in its && typeof its.dtype === "string");
  const named = [value?.inputs, value].find(isNamed);
  const tensorName = (name) => {
    const input =
      network.inputs.find((its) => its.name === name) ??
      network.inputs.find((its) => its.signature_name === name);
    if (!input) throw new Error(`"${file.name}" holds "${name}", which is not an input of this network.`);
    return input.name;
  };
  if (named)
    return new Map(Object.entries(named).map(([name, its]) => [tensorName(name), JSON.stringify(its)]));
  if (network.inputs.length !== 1)
    throw new Error("this network has several inputs, so the file must name them.");
  return new Map([[network.inputs[0].name, text]]);
}

function feedOf({ inputs }) {
  const text = (value) => {
    if (Array.isArray(value)) return `[${value.map(text).join(", ")}]`;
    return value?.data ? tensorText(value) : JSON.stringify(value);
  };
  return new Map(Object.entries(inputs).map(([name, value]) => [name, text(value)]));
}

/** The server also takes bare NaN and Infinity. */
export function isJson(text) {
  try {
    JSON.parse(text.replace(/NaN|Infinity/g, "0"));
    return true;
  } catch {
    return false;
  }
}

export function requestBody(ref, feed, fields = {}) {
  const members = (pairs) => pairs.map(([name, text]) => `${JSON.stringify(name)}: ${text}`).join(", ");
  const extra = Object.entries(fields).map(([name, value]) => [name, JSON.stringify(value)]);
  return `{${members([["network", JSON.stringify(ref)], ["inputs", `{${members([...feed])}}`], ...extra])}}`;
}

/** `needsFile` says that the command reads the body from request.json. */
export function curlCommand(body, needsKey, route) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // Whatever is not printable ASCII is escaped within the JSON, so nothing in a name can act on a terminal.
  const inline = () => quoted(body.replace(/[\t\n\r][\t\n\r ]*/g, " ").replace(/[^ -~]/g, escaped));
  const needsFile = body.length > LONGEST_INLINE_BODY;
  const lines = [
    `curl ${quoted(new URL(route, location.href).href)}`,
    needsKey && '-H "Authorization: Bearer $NARROWCAST_KEY"',
    `-d ${needsFile ? "@request.json" : inline()}`,
  ];
  return { command: lines.filter(Boolean).join(" \\\n  "), needsFile };
}

/** A nested list, unless the tensor is empty: a list cannot show the shape then. */
export function tensorText({ dtype, shape, data }) {
  if (shape.includes(0)) return JSON.stringify({ dtype, shape, data: [] });
  const scalar = (value) =>
    typeof value === "string" ? JSON.stringify(value) : dtype === "float32" ? shortest(value) : String(value);
  let next = 0;
  const nested = (axis) => {
    if (axis === shape.length) return scalar(data[next++]);
    const gap =
      axis < shape.length - 1 && data.length > VALUES_ON_A_LINE ? `,\n${" ".repeat(axis + 1)}` : ", ";
    return `[${Array.from({ length: shape[axis] }, () => nested(axis + 1)).join(gap)}]`;
  };
  return nested(0);
}

/** 5.1, not 5.099999904632568. */
function shortest(value) {
  if (value === null) return "null";
  const brief = Number(Number(value).toPrecision(7));
  return String(
    Math.fround(brief) === Math.fround(Number(value)) ? brief : Number(Number(value).toPrecision(9)),
  );
}
