// The server's routes. A refusal becomes an ApiError in the server's own words.

import { pause } from "./dom.js";
import { askForKey, storedKey } from "./key.js";

const JOB_POLL_MS = 200;

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

/** A header's characters are bytes. */
const authorization = (key) =>
  key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};

/** XMLHttpRequest, because fetch cannot report an upload's progress. */
function exchange(method, path, key, { body, headers = {}, onUpload, signal }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "blob";
    for (const [name, value] of Object.entries({ ...headers, ...authorization(key) }))
      request.setRequestHeader(name, value);
    if (onUpload) request.upload.onprogress = (event) => onUpload(event.loaded / (event.total || 1));
    const abort = () => request.abort();
    signal?.addEventListener("abort", abort);
    request.onloadend = () => signal?.removeEventListener("abort", abort);
    request.onload = () => resolve(request);
    request.onabort = () => reject(signal.reason);
    request.onerror = () =>
      reject(new ApiError("the server did not answer. Is it still running?", "unreachable"));
    request.send(body);
  });
}

async function send(method, path, options = {}) {
  for (;;) {
    const key = storedKey();
    const reply = await exchange(method, path, key, options);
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
  return typeof body?.error === "string"
    ? new ApiError(body.error, body.code)
    : new ApiError(`the server answered ${reply.status} ${reply.statusText}.`, "unexpected_reply");
}

const json = async (...request) => JSON.parse(await (await send(...request)).text());
const networkPath = (ref) => `networks/${encodeURIComponent(ref)}`;

export const health = () => json("GET", "health");
export const backends = async () => (await json("GET", "backends")).backends;
export const network = (ref) => json("GET", networkPath(ref));
export const networkFile = (ref, name) => send("GET", `${networkPath(ref)}/${name}`);
export const remove = (ref) => send("DELETE", networkPath(ref));

/** Outlives the page, which will not hear the answer. */
export const removeOnExit = (ref) =>
  fetch(networkPath(ref), { method: "DELETE", headers: authorization(storedKey()), keepalive: true });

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

/** An int64 beyond 2^53 would be rounded as a number, so such a reply's integers are kept exact. */
export async function infer(body) {
  const text = await (await send("POST", "infer", { body })).text();
  if (!/[[,]-?\d{16,}[,\]]/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) ? BigInt(source) : value,
  );
}

/** `report` is told the stage and its fraction. `signal` stops an upload; a build that has begun is followed to its end. */
export async function optimize({ model, data = [], samples = [], source, options, name }, report, signal) {
  const body = new FormData();
  // Text first, so that the server can refuse bad options before the model has arrived.
  if (options) body.append("options", JSON.stringify(options));
  if (name) body.append("name", name);
  if (source) body.append("source", source);
  if (model) body.append("model", model);
  for (const file of data) body.append("data", file);
  for (const file of samples) body.append("samples", file);
  let job = await json("POST", "optimize", {
    body,
    headers: { prefer: "respond-async" },
    onUpload: model && ((fraction) => report("upload", fraction)),
    signal: model && signal,
  });
  while (job.status === "running") {
    report(job.stage, job.progress);
    await pause(JOB_POLL_MS);
    job = await json("GET", `jobs/${job.job_id}`);
  }
  if (!job.network) throw new ApiError(job.error, job.code);
  return job.network;
}
