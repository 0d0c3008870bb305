// "Which precision should I use?": the progress of the server's comparison, and then what it found.

import { fill, h } from "../dom.js";
import * as format from "../format.js";
import * as jobs from "../jobs.js";
import { announcing, build } from "../outcomes.js";
import { askToPublish } from "./publish.js";
import { tradeOff } from "./trade-off.js";
import {
  actionButton,
  bar,
  card,
  openNetwork,
  precisionTags,
  table,
  warnings,
  weightsBar,
  withProgress,
} from "./widgets.js";

/**
 * `upload` is the files, or the `source`. The server keeps no candidate, so the one that is wanted is built
 * again from those. Nothing is published unasked: `suggestName()` only fills in the dialog.
 */
export async function showComparison(outlet, { upload, ...question }, { suggestName, onPublished }, signal) {
  const address = location.hash;
  const work = withProgress(outlet, "Compare", signal, (report, stop) =>
    jobs.compare({ ...upload, ...question }, report, stop),
  );
  const link = ({ best }) => h("a", { href: address }, `use ${best}`);
  const comparison = await announcing("comparison", outlet, work, link);
  if (signal?.aborted) return fill(outlet);
  // A limit that is left out would be inherited from a `source`, and give another network than the row's.
  const noLimits = Object.fromEntries(Object.keys(comparison.budget).map((limit) => [limit, null]));
  const requestFor = (options) => ({ ...upload, options: { ...noLimits, ...options } });
  const publish = ({ label, options }) =>
    askToPublish({ what: label, suggestedName: suggestName(), builds: true }, async (parts, ...watching) => {
      const network = await build({ ...requestFor(options), ...parts }, ...watching);
      onPublished?.();
      return network;
    });
  const { options } = comparison.candidates.find(({ label }) => label === comparison.best);
  fill(outlet, results(comparison, publish, keepWinner(requestFor(options), signal)));
  outlet.scrollIntoView({ block: "nearest" });
}

function keepWinner(request, signal) {
  const outlet = h("div.outlet");
  const button = actionButton("button.small", "Keep the winner unnamed, and open it", outlet, async () => {
    const network = await withProgress(outlet, "Build", signal, (report, stop) =>
      build(request, outlet, report, stop),
    );
    fill(outlet);
    if (outlet.isConnected) openNetwork(network);
  });
  return [h("div.row", button), outlet];
}

/** The columns that say how far a candidate is from the original: a heading, a field and its format. */
function accuracyColumns(candidates) {
  const has = (figure) => candidates.some((candidate) => candidate[figure] !== null);
  if (has("kl"))
    return [
      [">KL", "kl", format.error],
      [">Top token", "top1_agreement", format.percent],
      [">Perplexity", "perplexity_rise", format.change],
    ];
  return [
    [">Error", "relative_error", format.error],
    has("top1_agreement")
      ? [">Top-1", "top1_agreement", format.percent]
      : [">Cosine", "cosine", format.cosine],
  ];
}

function results(comparison, onPublish, footer) {
  const { candidates, baseline, budget, best, explanation, rounds, winner } = comparison;
  const most = (key) => Math.max(baseline[key] ?? 0, ...candidates.map((candidate) => candidate[key] ?? 0));
  const latency = (ms) =>
    ms === null ? format.MISSING : h("span.measured", format.time(ms), bar(ms / most("latency_ms")));
  const columns = accuracyColumns(candidates);
  // A decoder is timed on a step with its cache, and so only against itself in float32.
  const isDecoder = Boolean(winner.accuracy.divergence);

  function row(candidate) {
    const { label, reason } = candidate;
    const isBest = label === best;
    const verdict = isBest ? h("strong.good", "Winner") : h("span.muted", format.message(reason ?? ""));
    if (candidate.latency_ms === null)
      return [label, ...Array(4 + columns.length).fill(format.MISSING), verdict, null];
    const attributes = {
      type: "button",
      onclick: () => onPublish(candidate),
      "aria-label": `Publish ${label}`,
    };
    const cells = [
      h("span.whole", label),
      precisionTags(candidate.precision),
      latency(candidate.latency_ms),
      format.speedup(isDecoder ? candidates[0].latency_ms / candidate.latency_ms : candidate.speedup),
      h(
        "span.measured",
        format.size(candidate.weight_bytes),
        weightsBar(candidate.weight_bytes_by_dtype, most("weight_bytes")),
      ),
      ...columns.map(([, figure, shown]) => shown(candidate[figure])),
      verdict,
      h("div.row.end", h(isBest ? "button.small.primary" : "button.small", attributes, "Publish…")),
    ];
    return { cells, "data-best": isBest };
  }

  const original = [
    h("span.whole.muted", "ONNX Runtime"),
    null,
    latency(baseline.latency_ms),
    format.speedup(baseline.latency_ms && 1),
    ...Array(1 + columns.length).fill(null),
    h("span.muted", baseline.latency_ms === null ? "It cannot run this model" : "The model as it came"),
    null,
  ];
  const limits = Object.entries(budget)
    .filter(([, limit]) => limit !== null)
    .map(([name, limit]) => `${format.LABELS[name]} ${limit}`);
  return card(
    "Which precision?",
    h("span.muted", limits.join(" · ")),
    h(
      "div.stack",
      h("p.verdict", { role: "status" }, h("strong", `Use ${best}:`), ` ${explanation}`),
      warnings(winner.warnings),
      winner.speed?.machine_was_busy &&
        warnings(["other work was using the cores, so the times may be far off."]),
      tradeOff(comparison),
      table(
        [
          "Candidate",
          "Precision",
          ">Latency",
          ">Speed",
          ">Weights",
          ...columns.map(([heading]) => heading),
          "",
          "",
        ],
        [...(isDecoder ? [] : [original]), ...candidates.map(row)],
      ),
      h(
        "p.hint",
        `Timed in turns on the server, for ${format.count(rounds, "round")} on ${winner.accuracy.samples} samples. `,
        isDecoder && "Latency is for a step of one token, and speed is against float32. ",
        "Nothing was stored or published.",
      ),
      footer,
    ),
  );
}
