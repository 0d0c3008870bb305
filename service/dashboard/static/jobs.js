// Builds and comparisons: each is an upload, and then a job that is followed until it ends.

import * as api from "./api.js";
import { pause } from "./dom.js";

const POLL_MS = 200;
const POLL_PATIENCE_MS = 10_000;
const OUTAGE_MS = 60_000; // By then the server has given up the job too, if it died.
const SMALL_UPLOAD_BYTES = 2 ** 20;

/**
 * `report` is told the stage and its fraction. `signal` stops the work on the server, and this then fails with
 * the code `cancelled`. Work that was too far on to be stopped gives its result. `onBegun` gets the job's id.
 */
export async function optimize(request, report, signal, onBegun) {
  const job = await begin("optimize", request, report, signal);
  onBegun(job.job_id);
  return (await follow(job, report, signal)).network;
}

/** The network of a build that an earlier page began. */
export async function resume(jobId) {
  const job = { job_id: jobId, status: "running" };
  return (await follow(job, () => {}, new AbortController().signal)).network;
}

/** As `optimize`. Nothing is stored, and only this tab could show the result, so closing it stops the work. */
export async function compare(request, report, signal) {
  const job = await begin("compare", { ...request, store: "false" }, report, signal);
  const onExit = () => api.cancelOnExit(job.job_id);
  addEventListener("pagehide", onExit);
  try {
    return (await follow(job, report, signal)).comparison;
  } finally {
    removeEventListener("pagehide", onExit);
  }
}

/** `request` has a part's name for each key: text, `options`, or one or more files. */
async function begin(route, { options, ...parts }, report, signal) {
  const entries = Object.entries({ options: options && JSON.stringify(options), ...parts })
    .flatMap(([part, values]) => [values].flat().map((value) => [part, value]))
    .filter(([, value]) => value);
  const files = entries.filter(([, value]) => value instanceof File);
  const body = new FormData();
  // Text first, so that the server can refuse bad options before the model has arrived.
  for (const entry of [...entries.filter((its) => !files.includes(its)), ...files]) body.append(...entry);

  // Once the server may have the whole upload, hanging up could leave a job whose id nobody knows.
  const bytes = files.reduce((total, [, file]) => total + file.size, 0);
  const upload = new AbortController();
  let sent = 0;
  const hangUp = () => {
    if (bytes * (1 - sent) > SMALL_UPLOAD_BYTES) upload.abort(new api.ApiError("cancelled.", "cancelled"));
  };
  signal.addEventListener("abort", hangUp, { once: true });
  const askBeforeClosing = (event) => event.preventDefault();
  addEventListener("beforeunload", askBeforeClosing);
  try {
    return await api.json("POST", route, {
      body,
      headers: { prefer: "respond-async" },
      onUpload: files.length ? (fraction) => report("upload", (sent = fraction)) : null,
      signal: upload.signal,
    });
  } finally {
    removeEventListener("beforeunload", askBeforeClosing);
  }
}

async function follow(job, report, signal) {
  for (let heardAt = Date.now(), stage = job.stage; job.status === "running";) {
    report(signal.aborted ? "stopping" : stage, job.progress);
    await pause(POLL_MS);
    try {
      const method = signal.aborted ? "DELETE" : "GET";
      job = await api.json(method, `jobs/${job.job_id}`, { patienceMs: POLL_PATIENCE_MS });
      [heardAt, stage] = [Date.now(), job.stage];
    } catch (error) {
      if (!error.isOutage && error.code !== "internal_error") throw error;
      if (Date.now() - heardAt > OUTAGE_MS)
        throw new Error(
          "the server has not answered for a minute. If it finished, the result is under Networks.",
        );
      stage = "outage";
    }
  }
  if (job.status === "failed") throw new api.ApiError(job.error, job.code);
  return job;
}
