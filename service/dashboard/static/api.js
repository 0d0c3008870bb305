// The server's routes. A refusal becomes an ApiError in the server's own words.

import { pause } from "./dom.js";
import { askForKey, storedKey } from "./key.js";

const HEALTH_PATIENCE_MS = 3000;
const EVENTS_AT_ONCE = 200;

export class ApiError extends Error {
  /** `isOutage` says that the fault is the server's or a proxy's, and may pass by itself. */
  constructor(message, code, isOutage = false) {
    super(message);
    this.code = code;
    this.isOutage = isOutage;
  }
}

const unreachable = () =>
  new ApiError("the server did not answer. Is it still running?", "unreachable", true);

/** A header's characters are bytes. */
const authorization = (key) =>
  key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};

/** XMLHttpRequest, because fetch cannot report an upload's progress. */
function exchange(method, path, key, { body, headers = {}, onUpload, signal, patienceMs = 0 }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "blob";
    request.timeout = patienceMs;
    for (const [name, value] of Object.entries({ ...headers, ...authorization(key) }))
      request.setRequestHeader(name, value);
    if (onUpload) request.upload.onprogress = (event) => onUpload(event.loaded / (event.total || 1));
    const abort = () => request.abort();
    signal?.addEventListener("abort", abort);
    request.onloadend = () => signal?.removeEventListener("abort", abort);
    request.onload = () => resolve(request);
    request.onabort = () => reject(signal.reason);
    request.onerror = () => reject(unreachable());
    request.ontimeout = () =>
      reject(new ApiError(`the server has not answered for ${patienceMs / 1000} seconds.`, "silent", true));
    request.send(body);
  });
}

/** As `exchange`, but a good `response` is a stream, which only fetch hands over as it comes. */
async function openStream(method, path, key, { body, headers, signal }) {
  try {
    const reply = await fetch(path, { method, body, headers: { ...headers, ...authorization(key) }, signal });
    const { ok, status, statusText } = reply;
    return { status, statusText, response: ok ? reply.body : await reply.blob() };
  } catch {
    throw signal.reason ?? unreachable();
  }
}

async function send(method, path, options = {}, transport = exchange) {
  for (;;) {
    const key = storedKey();
    const reply = await transport(method, path, key, options);
    if (reply.status < 300) return reply.response;
    const problem = await problemOf(reply);
    if (problem.code !== "unauthorized") throw problem;
    if (key === storedKey()) await askForKey(key ? problem.message : null);
  }
}

async function problemOf(reply) {
  const body = await reply.response
    ?.text()
    .then(JSON.parse)
    .catch(() => null);
  const isOutage = [429, 502, 503].includes(reply.status);
  // The text routes answer as OpenAI's and Cohere's clients expect.
  const { error, message = error, code } = (body?.error?.message ? body.error : body) ?? {};
  return typeof message === "string" && code
    ? new ApiError(message, code, isOutage)
    : new ApiError(`the server answered ${reply.status} ${reply.statusText}.`, "unexpected_reply", true);
}

export const json = async (...request) => JSON.parse(await (await send(...request)).text());

/** An int64 beyond 2^53 would be rounded as a number, so such a reply's integers are kept exact. */
async function tensorJson(...request) {
  const text = await (await send(...request)).text();
  if (!/[[,]-?\d{16,}[,\]]/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) ? BigInt(source) : value,
  );
}

const jsonBody = (value) => ({
  body: JSON.stringify(value),
  headers: { "content-type": "application/json" },
});
const networkPath = (ref) => `networks/${encodeURIComponent(ref)}`;

export const health = () => json("GET", "health", { patienceMs: HEALTH_PATIENCE_MS });
export const abilities = () => json("GET", "tasks");
export const backends = async () => (await json("GET", "backends")).backends;
export const network = (ref) => json("GET", networkPath(ref));
export const networkFile = (ref, name) => send("GET", `${networkPath(ref)}/${name}`);
export const infer = (body) => tensorJson("POST", "infer", { body });
export const firstSample = (ref) => tensorJson("GET", `${networkPath(ref)}/samples/0`);
export const madeUpRequest = (ref) => tensorJson("GET", `${networkPath(ref)}/request.json`);
export const requestFromNumpy = (ref, body) =>
  tensorJson("POST", `${networkPath(ref)}/request.json`, { body });
export const post = (path, request, signal) => json("POST", path, { ...jsonBody(request), signal });
export const chooseFiles = (listing) => post("folders/choice", listing);
export const publish = (id, naming) => post(`${networkPath(id)}/publish`, naming);
export const retire = (version, replace) => send("DELETE", `${networkPath(version)}?replace=${replace}`);

/** Each event of a streamed reply. `signal` hangs up. */
export async function* events(path, request, signal) {
  const body = await send("POST", path, { ...jsonBody(request), signal }, openStream);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, isWhole] = ["", false];
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    signal.throwIfAborted();
    if (value === undefined) break;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const [at, line] of lines.filter((line) => line.startsWith("data: ")).entries()) {
      if ((at + 1) % EVENTS_AT_ONCE === 0) await pause(0); // A backlog must not keep clicks waiting.
      signal.throwIfAborted();
      isWhole = line === "data: [DONE]";
      if (isWhole) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, event.error.code);
      yield event;
    }
  }
  if (!isWhole) throw new ApiError("the connection broke before the reply had ended.", "unreachable");
}

/** Retires `versions` with it. If another points to the network, the server changes nothing. */
export function remove(id, versions, replace) {
  const query = new URLSearchParams([
    ...versions.map((version) => ["retire", version]),
    ["replace", replace],
  ]);
  return send("DELETE", `${networkPath(id)}?${query}`);
}

/** Outlives the page, which will not hear the answer. */
export const cancelOnExit = (jobId) =>
  fetch(`jobs/${jobId}`, { method: "DELETE", headers: authorization(storedKey()), keepalive: true });

export async function networks() {
  const all = { networks: [], unreadable: {} };
  for (let cursor = ""; cursor !== null;) {
    const page = await json("GET", `networks?limit=1000&cursor=${cursor}`);
    all.networks.push(...page.networks);
    Object.assign(all.unreadable, page.unreadable);
    cursor = page.next;
  }
  return all;
}
