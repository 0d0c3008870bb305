import { h, refresh } from "../dom.js";
import * as format from "../format.js";
import { sum } from "../measure.js";
import { chart } from "../parts/chart.js";
import {
  backendTag,
  bar,
  card,
  dtypeTag,
  empty,
  failure,
  networkLink,
  pageHead,
  table,
  tile,
  warnings,
} from "../parts/widgets.js";
import { watchHealth } from "../pulse.js";

export function healthView(signal) {
  const [subtitle, notices, tiles] = [h("span"), h("div.stack.outlet"), h("div.tiles")];
  const [backends, resources, loaded, errors] = [h("div.stack"), h("div.stack"), h("div"), h("div")];
  const requests = chart({
    bars: true,
    least: 4,
    idle: "No inference in the last two minutes",
    format: format.number,
    series: [
      { label: "all", tone: "main", value: (second) => second.requests },
      { label: "failed", tone: "bad", value: (second) => second.errors },
    ],
  });
  const latency = chart({
    idle: "Nothing to time yet",
    format: format.time,
    series: [
      { label: "p99", tone: "far", value: (second) => second.p99_ms },
      { label: "p90", tone: "near", value: (second) => second.p90_ms },
      { label: "p50", tone: "main", value: (second) => second.p50_ms },
    ],
  });
  const figures = h(
    "div.sections",
    { hidden: true },
    tiles,
    h(
      "div.halves",
      card("Requests", requests.legend, requests.element),
      card("Latency", latency.legend, latency.element),
      card("Backends", null, backends),
      card("Resources", null, resources),
      card("Loaded networks", null, loaded),
      card("Errors", h("span.muted", "On all routes"), errors),
    ),
  );

  watchHealth(({ health, failure: fault }) => {
    refresh(
      notices,
      fault ? failure(fault) : [warnings(health.problems), health.store.networks === 0 && welcome()],
    );
    figures.classList.toggle("stale", Boolean(fault));
    figures.hidden = !health;
    if (!health) return;
    refresh(
      subtitle,
      `Version ${health.version} · up for ${format.duration(health.uptime_seconds)} · ${format.count(health.threads, "thread")}`,
    );
    refresh(tiles, headlines(health));
    requests.update(health.inference.history);
    latency.update(health.inference.history);
    refresh(backends, health.backends.map(backend));
    refresh(resources, usage(health));
    refresh(loaded, loadedNetworks(health.loaded));
    refresh(errors, errorCounts(health.requests.errors));
  }, signal);

  return [pageHead("Health", subtitle), notices, figures];
}

const welcome = () =>
  h(
    "div.welcome",
    h(
      "div",
      h("h2", "No networks yet"),
      h("p.muted", "Upload an ONNX or TFLite model, and see how each of its layers runs in lower precision."),
    ),
    h("a.button.primary.manage", { href: "#/upload" }, "Upload a model"),
  );

function headlines({ inference, queue, builds }) {
  const minute = inference.last_minute;
  const tail =
    minute.p50_ms === null
      ? "No answers in the last minute"
      : `p90 ${format.time(minute.p90_ms)} · p99 ${format.time(minute.p99_ms)}`;
  return [
    tile(
      "Requests a second",
      format.number(inference.requests_per_second),
      `${format.number(minute.requests)} in the last minute`,
    ),
    tile("Median latency", format.time(minute.p50_ms), tail),
    tile(
      "Failed, last minute",
      h(minute.errors ? "span.poor" : "span", format.number(minute.errors)),
      `${format.count(inference.float32_reruns, "float32 rerun")} since the start`,
    ),
    tile(
      "Queue",
      format.number(queue.waiting),
      `${format.count(builds.running, "build")} running, ${format.number(builds.waiting)} waiting`,
    ),
  ];
}

const backend = ({ id, available, reason, device, dtypes }) =>
  h(
    available ? "div.entry" : "div.entry.off",
    h(
      "div",
      backendTag(id),
      available ? h("div.muted", device) : "",
      reason ? h("div.muted", format.sentence(reason)) : "",
    ),
    available
      ? h(
          "span.tags",
          dtypes.map((dtype) => dtypeTag(dtype)),
        )
      : h("span.tag", "unavailable"),
  );

function usage({ memory, cache, store }) {
  const gauge = (label, used, limit, detail) =>
    h(
      "div.gauge",
      h(
        "div.row.between",
        h("strong", label),
        h("span", format.size(used), limit && h("span.muted", ` of ${format.size(limit)}`)),
      ),
      limit && bar(used / limit),
      h("div.muted", detail),
    );
  const lookups = cache.hits + cache.misses;
  const hits = lookups ? ` · ${format.percent(cache.hits / lookups)} of lookups hit` : "";
  return [
    gauge(
      "Memory",
      memory.networks_bytes,
      memory.limit_bytes,
      `Loaded networks; the server and its workers hold ${format.size(memory.resident_bytes)}`,
    ),
    gauge(
      "Cache",
      cache.used_bytes,
      cache.limit_bytes,
      `${format.count(cache.entries, "built network")}${hits}`,
    ),
    gauge(
      "Store",
      store.stored_bytes,
      null,
      `${format.count(store.networks, "network")}, ${format.count(store.names, "name")}${store.available ? "" : " · unavailable"}`,
    ),
  ];
}

function loadedNetworks(networks) {
  if (!networks.length) return empty("None. A network is loaded by its first request.");
  const row = (network) => [
    h("a.name", { href: networkLink(network) }, format.title(network)),
    format.number(network.requests),
    format.number(network.errors),
    format.time(network.mean_compute_ms),
    format.size(network.memory_bytes),
  ];
  const sorted = networks.toSorted((a, b) => format.title(a).localeCompare(format.title(b)));
  return table(["Network", ">Requests", ">Failed", ">Compute", ">Memory"], sorted.map(row));
}

function errorCounts(byCode) {
  const counts = Object.entries(byCode).sort((a, b) => b[1] - a[1]);
  if (!counts.length) return empty("None since the start.");
  const total = sum(Object.values(byCode));
  return h(
    "div.ranking.errors",
    counts.map(([code, count]) => [
      h("code", code),
      bar(count / total),
      h("span.number", format.number(count)),
    ]),
  );
}
