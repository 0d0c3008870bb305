import * as api from "../api.js";
import { companions, takeTheSameRequest } from "../catalog.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { timeInTurns } from "../measure.js";
import { isConverter, isOfTheModel, layerMap } from "../parts/layer-map.js";
import {
  actionButton,
  backendTag,
  bar,
  besideLink,
  card,
  dtypeTag,
  empty,
  networkLink,
  pageHead,
  precisionTags,
  table,
  tile,
  warnings,
  weightsBar,
} from "../parts/widgets.js";

const FIRST_ROWS = 25;

export async function sideBySideView(signal, ...refs) {
  const [{ networks }, ...pair] = await Promise.all([api.networks(), ...refs.map(api.network)]);
  if (!takeTheSameRequest(...pair))
    throw new Error("these two networks have different inputs, so no request suits both.");
  const isOneFile = pair[0].source_id === pair[1].source_id;
  const areDecoders = pair.every(({ accuracy }) => accuracy.divergence);
  const lossOf = ({ accuracy }) => (areDecoders ? accuracy.divergence.kl : accuracy.relative_error);
  const family = [pair[0], ...companions(pair[0], networks)];
  const differences = differingLayers(...pair);
  const latencies = pair.map(() => h("div", tile("Latency", "…", bar(0), "Measuring")));
  const outlet = h("div.outlet");
  const method = h("span", "Measuring");

  const measure = actionButton("button", "Measure again", outlet, async () => {
    const timing = await timeInTurns(pair, signal).catch((error) => {
      method.textContent = "";
      for (const slot of latencies) fill(slot, tile("Latency", format.MISSING, "Not measured"));
      throw error;
    });
    method.textContent = `Latency is compute time on the server: the median of ${format.count(timing.rounds, "round")} on ${timing.origin}.`;
    timing.latencies.forEach(({ low, median: ms, high }, side) => {
      const other = timing.latencies[1 - side];
      const isNoise = low <= other.high && other.low <= high;
      const detail = isNoise ? "About the same" : relation(ms, other.median, "faster", "slower");
      fill(latencies[side], tile("Latency", format.time(ms), bar(ms / Math.max(ms, other.median)), detail));
    });
  });
  measure.click();

  const column = (network, side) => {
    const { summary, accuracy } = network;
    const other = pair[1 - side].summary.weight_bytes_after;
    const agreement = accuracy.top1_agreement;
    const changed = new Set(differences.map((layers) => layers[side]));
    const map = layerMap(network.layers, { crowd: Math.max(...pair.map((its) => its.layers.length)) * 2 });
    if (differences.length) map.mark("dimmed", (index) => !changed.has(network.layers[index]));
    return h(
      "section.card.stack",
      { "aria-label": format.title(network) },
      h(
        "div.row.between",
        h(
          "div.row",
          h("h2", h("a", { href: networkLink(network) }, format.title(network))),
          precisionTags(summary.precision),
        ),
        chooser(family, pair, side),
      ),
      h(
        "div.tiles.inner",
        latencies[side],
        tile(
          "Weights",
          format.size(summary.weight_bytes_after),
          weightsBar(summary.weight_bytes_by_dtype, Math.max(summary.weight_bytes_after, other)),
          relation(summary.weight_bytes_after, other, "smaller", "larger"),
        ),
        tile(
          areDecoders ? "KL divergence" : "Error",
          format.error(lossOf(network)),
          bar(lossOf(network) / Math.max(...pair.map(lossOf))),
          agreement === null ? measuredOn(accuracy) : `Top-1 ${format.percent(agreement)}`,
        ),
      ),
      map.element,
      h(
        "p.hint",
        `${format.count(network.layers.length, "layer")}, with ${format.count(network.layers.filter(isConverter).length, "converter")}.${differences.length ? " Those that differ stand out." : ""}`,
      ),
      warnings(network.warnings),
    );
  };
  return [
    pageHead("Side by side", method, measure),
    outlet,
    !isOneFile &&
      h(
        "p.notice.warn",
        "These are from different files. Each error is against that network's own file, and layers are matched by name.",
      ),
    h("div.halves", pair.map(column)),
    differenceCard(pair, differences),
  ];
}

/** Pairs of layers, matched by name; one is undefined where only the other network has it. */
function differingLayers(...pair) {
  const [left, right] = pair.map(
    ({ layers }) => new Map(layers.filter(isOfTheModel).map((layer) => [layer.name, layer])),
  );
  const placement = (layer) =>
    layer && [layer.backend, layer.dtype, layer.output_dtype, layer.weight_dtype].join();
  return [...new Set([...left.keys(), ...right.keys()])]
    .map((name) => [left.get(name), right.get(name)])
    .filter(([a, b]) => placement(a) !== placement(b));
}

const measuredOn = ({ samples }) => (samples === "none" ? "Not measured" : `On ${samples} samples`);

function relation(own, other, less, more) {
  const ratio = Math.max(own, other) / Math.min(own, other);
  if (!Number.isFinite(ratio)) return "";
  return ratio < 1.02
    ? "About the same"
    : h(own < other ? "span.good" : "span", `${ratio.toFixed(2)}× ${own < other ? less : more}`);
}

function chooser(family, pair, side) {
  if (family.length < 3) return null;
  const onchange = (event) => {
    location.hash = besideLink(...pair.with(side, family[event.target.selectedIndex]));
  };
  const option = (network) =>
    h(
      "option",
      { selected: network.network_id === pair[side].network_id },
      `${format.title(network)} (${network.summary?.precision ?? format.askedPrecision(network.options)})`,
    );
  return h("select", { "aria-label": `${side ? "Second" : "First"} network`, onchange }, family.map(option));
}

function differenceCard(pair, differences) {
  const placement = (layer) =>
    layer
      ? [
          h(
            "span.tags",
            backendTag(layer.backend),
            dtypeTag(layer.dtype),
            layer.weight_dtype !== layer.dtype &&
              dtypeTag(layer.weight_dtype, `${layer.weight_dtype} weights`),
          ),
          layer.reason && h("div.reason", format.message(layer.reason)),
        ]
      : h("span.muted", "Not in this network");
  const row = ([a, b]) => [h("span.name", (a ?? b).name), (a ?? b).op, placement(a), placement(b)];
  const listing = h("div.differences");
  const list = (rows) =>
    fill(
      listing,
      table(["Layer", "Operator", ...pair.map(format.title)], differences.slice(0, rows).map(row)),
      differences.length > rows &&
        h(
          "div.more",
          h(
            "button",
            { type: "button", onclick: () => list(Infinity) },
            `Show all ${format.number(differences.length)}`,
          ),
        ),
    );
  return card(
    "Layers that differ",
    h("span.muted", format.count(differences.length, "layer")),
    differences.length ? list(FIRST_ROWS) : empty("Every layer has the same backend and dtypes in both."),
  );
}
