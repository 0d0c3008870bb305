import { isLowered } from "../abilities.js";
import * as api from "../api.js";
import { companions, versionsByName } from "../catalog.js";
import { download, h } from "../dom.js";
import * as format from "../format.js";
import { timeLayers } from "../measure.js";
import { showComparison } from "../parts/comparison.js";
import { isOfTheModel, shownDtype } from "../parts/layer-map.js";
import { layersCard } from "../parts/layers.js";
import { budgetFields, goalField, readBudget } from "../parts/options.js";
import { askToPublish } from "../parts/publish.js";
import { taskCard } from "../parts/task-card.js";
import { tryCard } from "../parts/try.js";
import { deleteButton, versionsCard } from "../parts/versions.js";
import {
  actionButton,
  ask,
  attempt,
  bar,
  besideLink,
  card,
  dtypeTag,
  facts,
  pageHead,
  precisionTags,
  table,
  tile,
  warnings,
  weightsBar,
} from "../parts/widgets.js";

// By network id. A comparison goes on, and stays, while its page is out of view.
const comparisons = new Map();

export async function networkView(signal, ref) {
  const [network, { networks }] = await Promise.all([api.network(ref), api.networks()]);
  const id = network.network_id;
  const [companion] = companions(network, networks);
  // Asking for the network may have built it, and the list does not wait for that.
  const versions = versionsByName(networks.map((listed) => (listed.network_id === id ? network : listed)));
  const names = [...new Set(network.refs.map(format.nameOf))];
  // A network may have several names. The one that it was opened by is the one that the user means.
  const version = network.name ? `${network.name}:${network.version}` : network.refs.at(-1);
  const suggestedName = format.nameOf(version ?? "");
  // Times stand only beside the inputs that they were measured on.
  const request = tryCard(network, version ?? id, () => layers.clearTimes());
  const layers = layersCard(network.layers, async (stop) => timeLayers(network, await request.feed(), stop));
  if (!comparisons.has(id)) comparisons.set(id, comparisonPanel(id, Boolean(network.accuracy.divergence)));
  const comparison = Object.assign(comparisons.get(id), { suggestedName });
  const publish = () =>
    askToPublish({ what: format.title(network), suggestedName }, (parts) => api.publish(id, parts));

  return [
    pageHead(
      format.title(network),
      h(
        "div.row",
        network.summary.precision && precisionTags(network.summary.precision),
        h("span.name", id),
        h("span", `created ${format.age(network.created)}`),
      ),
      companion && h("a.button", { href: besideLink(network, companion) }, "Side by side"),
      h("button.manage", { type: "button", onclick: publish }, "Publish…"),
      comparison.button,
    ),
    comparison.outlet,
    warnings(network.warnings),
    h(
      "div.tiles.five",
      speedTile(network),
      weightsTile(network.summary),
      network.accuracy.divergence
        ? [divergenceTiles(network.accuracy), layersTile(network)]
        : [errorTile(network.accuracy), layersTile(network), agreementTile(network.accuracy)],
    ),
    (network.text ?? network.image) && taskCard(network, version ?? id, signal),
    layers.element,
    request.element,
    h("div.halves", outputsCard(network), detailsCard(network)),
    names.map((name) => versionsCard(name, versions.get(name) ?? [], network)),
  ];
}

function comparisonPanel(source, isDecoder) {
  const button = h("button.primary.manage", { type: "button", onclick: askForBudget }, "Compare precisions");
  const panel = { button, outlet: h("div.outlet"), suggestedName: "" };

  function askForBudget() {
    if (button.ariaDisabled === "true") return;
    const body = h("div.stack", goalField(), budgetFields(isDecoder));
    ask({ title: "Compare precisions", body, action: "Compare" }, () => {
      const fields = new FormData(body.closest("form"));
      const question = { upload: { source }, options: readBudget(fields), goal: fields.get("goal") };
      attempt(button, panel.outlet, () =>
        showComparison(panel.outlet, question, { suggestName: () => panel.suggestedName }),
      );
    });
  }
  return panel;
}

function speedTile({ speed, accuracy }) {
  if (!speed) return tile("Latency", format.MISSING, "Not measured");
  const { latency_ms: own, baseline_ms: baseline, speedup } = speed;
  if (speed.machine_was_busy)
    return tile("Latency", format.time(own), "Unsure: other work was using the cores");
  if (accuracy.divergence) return tile("Latency", format.time(own), "For a step of one token");
  if (speedup === null) return tile("Latency", format.time(own), "ONNX Runtime cannot run the original");
  return tile(
    "Latency",
    format.time(own),
    bar(own / baseline),
    `${format.speedup(speedup)} the speed of the original on ONNX Runtime`,
  );
}

function weightsTile({
  weight_bytes_before: before,
  weight_bytes_after: after,
  weight_bytes_by_dtype: byDtype,
}) {
  const change = before ? Math.round(100 * (after / before - 1)) : 0;
  const detail = change
    ? `${Math.abs(change)}% ${change < 0 ? "less" : "more"} than the original ${format.size(before)}`
    : "The same as the original";
  return tile("Weights", format.size(after), weightsBar(byDtype, Math.max(before, after)), detail);
}

function errorTile({ samples, relative_error: error, max_error: limit }) {
  if (samples === "none")
    return tile("Relative error", format.MISSING, "Not measured: there were no samples");
  const isOver = error === null || (limit !== null && error > limit);
  const value = h(isOver ? "span.poor" : "span", error === null ? "Not finite" : format.error(error));
  return tile(
    "Relative error",
    value,
    limit !== null && bar(error / limit),
    `${limit === null ? "On" : `Limit ${limit}, on`} ${samples} samples`,
  );
}

function divergenceTiles({ divergence, max_kl: limit, samples }) {
  const { kl, top1_agreement: agreement, perplexity_rise: rise, tokens } = divergence;
  return [
    tile(
      "KL divergence",
      h(limit !== null && kl > limit ? "span.poor" : "span", format.error(kl)),
      limit !== null && bar(kl / limit),
      `${limit === null ? "On" : `Limit ${limit}, on`} ${format.count(tokens, `${samples} token`)}`,
    ),
    tile(
      "Same top token",
      format.percent(agreement),
      bar(agreement),
      "Agrees with the original on the next token",
    ),
    tile("Perplexity", format.change(rise), "Against the original's, on the same tokens"),
  ];
}

function layersTile({ layers, summary }) {
  const working = layers.filter(isOfTheModel);
  const byDtype = Map.groupBy(working, shownDtype);
  const lowered = working.filter((layer) => isLowered(shownDtype(layer))).length;
  const shares = h(
    "span.meter",
    { "aria-hidden": "true" },
    [...byDtype]
      .sort()
      .map(([dtype, its]) => h("span", { "--part": its.length / working.length, "data-dtype": dtype })),
  );
  return tile(
    "Layers",
    format.number(layers.length),
    shares,
    `${format.number(lowered)} in low precision · ${format.count(summary.partitions, "partition")}`,
  );
}

/** Top-1 agreement says more, where it means anything. */
function agreementTile({ top1_agreement: agreement, cosine, outputs }) {
  if (agreement !== null)
    return tile(
      "Top-1 agreement",
      format.percent(agreement),
      bar(agreement),
      "Picks the same class as the original",
    );
  if (cosine === null) return tile("Cosine similarity", format.MISSING, "Not measured");
  const whose = Object.keys(outputs).length > 1 ? "Of the worst output" : "To the original's output";
  return tile("Cosine similarity", format.cosine(cosine), bar(Math.max(cosine, 0)), whose);
}

function outputsCard({ outputs, accuracy, text, image }) {
  const measured = { ...(text ?? image)?.tensor_accuracy, ...accuracy.outputs };
  const row = ({ name, signature_name, dtype, shape }) => [
    [h("div.name", format.portName({ name, signature_name })), h("div.muted.name", format.shape(shape))],
    dtypeTag(dtype),
    format.error(measured[name]?.relative_error),
    format.error(measured[name]?.max_abs_error),
  ];
  return card("Outputs", null, table(["Output", "Dtype", ">Error", ">Largest gap"], outputs.map(row)));
}

function detailsCard(network) {
  const outlet = h("div.outlet");
  const save = (selector, name) =>
    actionButton(selector, name, outlet, async () => {
      const file = await api.networkFile(network.network_id, name);
      download(file, file.type === "application/zip" ? "model.zip" : name);
    });
  const { safe, reason } = network.batching;
  return card(
    "Details",
    deleteButton(network, outlet),
    facts([
      ["Versions", network.refs.join(", ") || "None: it is reached by its id"],
      ["Options", h("code", JSON.stringify(network.options, null, 1).replace(/\n */g, " "))],
      ["Batching", safe ? "Requests may be merged" : `Off: ${reason}`],
      ["Upload", format.size(network.stored_bytes)],
      [
        "Download",
        h("div.row", save("button.small.manage", "model.onnx"), save("button.small", "graph.dot")),
      ],
    ]),
    outlet,
  );
}
