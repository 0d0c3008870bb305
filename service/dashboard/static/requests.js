// Requests to try a network with. A feed is a Map from an input's name to its value as JSON text,
// which keeps what JavaScript's numbers would lose: large integers, NaN and Infinity.

import * as api from "./api.js";
import { escaped } from "./dom.js";
import { numpyKind, readArrays, zipEntries } from "./numpy.js";

const MAX_SAMPLES = 16;
const MAX_MADE_UP_VALUES = 2 ** 22;
const LONGEST_INLINE_BODY = 2000;
const VALUES_ON_A_LINE = 16;

/** The network's own samples if it has some and the key may read them; else one made-up feed. */
export async function exampleFeeds(network) {
  if (network.accuracy.samples === "uploaded") {
    try {
      const entries = await zipEntries(await api.networkFile(network.network_id, "samples.zip"));
      const read = async (entry) => feedFromFile(await entry.read(), network);
      return { origin: "uploaded", feeds: await Promise.all(entries.slice(0, MAX_SAMPLES).map(read)) };
    } catch {
      // A made-up feed serves nearly as well, and the page says which it is.
    }
  }
  return { origin: "made-up", feeds: [madeUpFeed(network)] };
}

/** From an .npy or .npz file, or JSON: a whole request, its inputs, or the only input's value. */
export async function feedFromFile(file, network) {
  const onlyInput = network.inputs.length === 1 ? network.inputs[0].name : null;
  let feed;
  if (await numpyKind(file)) {
    feed = new Map(
      [...(await readArrays(file, onlyInput))].map(([name, tensor]) => [name, tensorText(tensor)]),
    );
  } else {
    const text = (await file.text()).replaceAll("\r", "");
    if (!isJson(text)) throw new Error(`"${file.name}" is not an .npy, .npz or JSON file.`);
    const value = JSON.parse(text, (_, parsed, { source } = {}) =>
      typeof parsed === "number" && source ? JSON.rawJSON(source) : parsed,
    );
    const isNamed = (its) =>
      its?.constructor === Object && !("shape" in its && typeof its.dtype === "string");
    const named = [value?.inputs, value].find(isNamed);
    feed = new Map(
      named ? Object.entries(named).map(([name, its]) => [name, JSON.stringify(its)]) : [[onlyInput, text]],
    );
  }
  if (feed.has(null))
    throw new Error("this network has several inputs, so the file must name them: use an .npz.");
  return feed;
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
export function curlCommand(body, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // Whatever is not printable ASCII is escaped within the JSON, so nothing in a name can act on a terminal.
  const inline = () => quoted(body.replace(/[\t\n\r][\t\n\r ]*/g, " ").replace(/[^ -~]/g, escaped));
  const needsFile = body.length > LONGEST_INLINE_BODY;
  const lines = [
    `curl ${quoted(new URL("infer", location.href).href)}`,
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

/** In the shapes and ranges that the build found the model to accept. */
function madeUpFeed(network) {
  let state = 1;
  const random = () => (state = (state * 48_271) % 2_147_483_647) / 2_147_483_647;
  const text = ({ name, dtype, shape: declared }) => {
    if (dtype.includes("<")) return { sequence: "[]", map: "{}" }[dtype.split("<")[0]] ?? "null";
    const tried = Object.hasOwn(network.accuracy.inputs, name) ? network.accuracy.inputs[name] : null;
    const shape = tried?.shapes[0] ?? (declared ?? [1]).map((size) => (Number.isInteger(size) ? size : 1));
    const length = shape.reduce((product, size) => product * size, 1);
    if (length > MAX_MADE_UP_VALUES) return "[]";
    const [low, high] = [tried?.min ?? 0, tried?.max ?? 1];
    const value = () => {
      if (dtype === "string") return "word";
      if (dtype === "bool") return true;
      if (/mask/i.test(name)) return 1;
      if (dtype.includes("int")) return low + Math.floor(random() * (high - low + 1));
      return Number((low + random() * (high - low)).toPrecision(3));
    };
    return tensorText({ dtype, shape, data: Array.from({ length }, value) });
  };
  return new Map(network.inputs.map((input) => [input.name, text(input)]));
}
