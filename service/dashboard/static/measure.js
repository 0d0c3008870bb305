// Timing, and the choice of a precision. `narrowcast compare` follows the same rules.

import * as api from "./api.js";
import { exampleFeeds, requestBody } from "./requests.js";

export const PRECISIONS = {
  float32: {},
  fp16: { reduce_fp32_to_fp16: true },
  bf16: { reduce_fp32_to_bf16: true },
  hybrid: { hybrid_int8: true },
};
export const DEFAULT_MAX_ERROR = 0.01;
const LOW_AGREEMENT = 0.9;
const MIN_ROUNDS = 3;
const MAX_ROUNDS = 40;
const TIMING_MS = 3000;
const PROFILE_RUNS = 5;
const BUILD_FAULTS = ["build_failed", "no_backend", "unsupported_layer"];

export const sum = (values) => values.reduce((total, value) => total + value, 0);

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export function lowestAgreement(accuracy) {
  const found = Object.values(accuracy.outputs)
    .map((output) => output.top1_agreement)
    .filter((its) => its !== null);
  return found.length ? Math.min(...found) : null;
}

/** For each network of one source, the mean over the samples of the median time that the server computed for. */
export async function timeInterleaved(networks, report, signal) {
  const { origin, feeds } = await exampleFeeds(
    networks.find((its) => its.accuracy.samples === "uploaded") ?? networks[0],
  );
  const times = networks.map(() => feeds.map(() => []));
  const runRound = async (round) => {
    for (const [sample, feed] of feeds.entries()) {
      for (let turn = 0; turn < networks.length; turn++) {
        signal.throwIfAborted();
        // No network always follows the same neighbour into the CPU's cache.
        const index = (turn + round) % networks.length;
        const reply = await api.infer(
          requestBody(networks[index].network_id, feed, { layers: false, encoding: "base64" }),
        );
        if (round > 0) times[index][sample].push(reply.timing.compute_ms);
      }
    }
  };
  report(0);
  await runRound(0);
  const started = performance.now();
  let rounds = 0;
  for (let done = 0; done < 1; report(Math.min(done, 1))) {
    await runRound(++rounds);
    done = Math.min(
      rounds / MIN_ROUNDS,
      Math.max(rounds / MAX_ROUNDS, (performance.now() - started) / TIMING_MS),
    );
  }
  return { latencies: times.map((bySample) => sum(bySample.map(median)) / feeds.length), rounds, origin };
}

/** A Map from a layer's name to its median time in ms. */
export async function timeLayers(network, feed) {
  const body = requestBody(network.network_id, feed, { profile: true, encoding: "base64" });
  await api.infer(body);
  const times = new Map();
  for (let run = 0; run < PROFILE_RUNS; run++) {
    for (const { name, ms } of (await api.infer(body)).layers) {
      if (ms !== null) times.set(name, [...(times.get(name) ?? []), ms]);
    }
  }
  return new Map([...times].map(([name, runs]) => [name, median(runs)]));
}

/** Why a candidate cannot be chosen, or null. Float32 always can. */
export function objection({ precision, network, fault }, baseline, maxError) {
  if (precision === "float32") return null;
  if (!network) return `not built: ${fault}`;
  const dtypes = (its) => its.layers.map((layer) => [layer.dtype, layer.weight_dtype]).join(" ");
  // The same layers take the same time, so only noise could make such a network the fastest.
  if (dtypes(network) === dtypes(baseline)) return "nothing was lowered";
  if (network.accuracy.relative_error === null) return "its error is not finite";
  if (network.accuracy.relative_error > maxError) return `error over ${maxError}`;
  return (lowestAgreement(network.accuracy) ?? 1) < LOW_AGREEMENT
    ? `top-1 under ${100 * LOW_AGREEMENT}%`
    : null;
}

export function fastest(candidates, maxError) {
  return candidates
    .filter((candidate) => !objection(candidate, candidates[0].network, maxError))
    .reduce((best, candidate) => (candidate.latency < best.latency ? candidate : best));
}

/** Builds and times each precision of `upload`. Its networks are deleted again, but for a winner that `name` publishes. */
export async function comparePrecisions({ upload, options, name, maxError }, report, signal) {
  // `cached` alone would not do: it is false too when a stored network is only built again.
  const before = new Set((await api.networks()).networks.map((network) => network.network_id));
  const candidates = [];
  const trials = () =>
    candidates.filter(({ network, kept }) => network && !kept).map(({ network }) => network.network_id);
  const onExit = () => trials().forEach(api.removeOnExit);
  addEventListener("pagehide", onExit);
  try {
    for (const [precision, flags] of Object.entries(PRECISIONS)) {
      signal.throwIfAborted();
      const source = candidates[0]?.network.network_id;
      const request = { ...(source ? { source } : upload), options: { ...options, ...flags } };
      const candidate = { precision, options: request.options };
      try {
        candidate.network = await api.optimize(
          request,
          (stage, fraction) => report(precision, stage, fraction),
          signal,
        );
        candidate.kept = candidate.network.cached || before.has(candidate.network.network_id);
      } catch (error) {
        if (!source || !BUILD_FAULTS.includes(error.code)) throw error;
        candidate.fault = error.message;
      }
      candidates.push(candidate);
      report(precision, "done", 1);
      if (candidates[0].network.accuracy.samples === "none") {
        throw new Error(
          "no request could be made up for this model, so nothing can be measured. Upload it with samples.",
        );
      }
    }
    const built = candidates.filter((candidate) => candidate.network);
    const networks = built.map((candidate) => candidate.network);
    const timing = await timeInterleaved(
      networks,
      (fraction) => report("timing", "timing", fraction),
      signal,
    );
    built.forEach((candidate, index) => (candidate.latency = timing.latencies[index]));
    if (name) {
      const best = fastest(candidates, maxError);
      best.network = await api.optimize({ source: best.network.network_id, name }, () => {});
      best.kept = true;
    }
    return { candidates, rounds: timing.rounds, origin: timing.origin };
  } finally {
    const tolerate = (error) => {
      if (!["in_use", "not_found"].includes(error.code)) throw error;
    };
    await Promise.all(trials().map((id) => api.remove(id).catch(tolerate))).finally(() =>
      removeEventListener("pagehide", onExit),
    );
  }
}
