// "Which precision should I use?": the comparison's progress, and then its table.

import * as api from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import {
  comparePrecisions,
  DEFAULT_MAX_ERROR,
  fastest,
  lowestAgreement,
  objection,
  PRECISIONS,
} from "../measure.js";
import {
  ask,
  bar,
  card,
  nameInput,
  networkLink,
  openNetwork,
  precisionTags,
  progress,
  table,
  warnings,
  weightsBar,
} from "./widgets.js";

const TITLE = "Which precision?";

/** `upload` is files or a `source`. `name` publishes the winner, and `suggestedName` only fills in the dialog. */
export async function showComparison(
  outlet,
  { upload, options = {}, name, suggestedName, maxError = DEFAULT_MAX_ERROR },
  signal,
) {
  const bars = new Map([...Object.keys(PRECISIONS), "timing"].map((step) => [step, progress(step)]));
  fill(
    outlet,
    card(
      TITLE,
      h("span.muted", "Building each precision, then timing them"),
      h(
        "div.stack",
        [...bars.values()].map((its) => its.element),
      ),
    ),
  );
  outlet.scrollIntoView({ block: "nearest" });
  // Closing the tab now would leave behind the network that is being built.
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  try {
    const report = (step, stage, fraction) => bars.get(step).report(stage, fraction);
    const comparison = await comparePrecisions({ upload, options, name, maxError }, report, signal);
    fill(outlet, results(comparison, upload, maxError, name || suggestedName));
    outlet.scrollIntoView({ block: "nearest" });
  } finally {
    removeEventListener("beforeunload", warn);
  }
}

function results({ candidates, rounds, origin }, upload, maxError, suggestedName) {
  const [baseline] = candidates;
  const slowest = Math.max(...candidates.map((candidate) => candidate.latency ?? 0));
  const heaviest = Math.max(
    ...candidates.map((candidate) => candidate.network?.summary.weight_bytes_after ?? 0),
  );
  const speedup = (candidate) =>
    candidate.latency ? `${(baseline.latency / candidate.latency).toFixed(2)}×` : format.MISSING;
  const body = h("div.stack");

  function row(candidate, best, limit) {
    const { network, latency, options } = candidate;
    const verdict =
      candidate === best
        ? h("strong.good", "Fastest that fits")
        : h("span.muted", format.sentence(objection(candidate, baseline.network, limit) ?? ""));
    if (!network) return [precisionTags(options), ...Array(5).fill(format.MISSING), verdict, null];
    const open = candidate.kept && h("a.button.small", { href: networkLink(network) }, "Open");
    const onclick = () => publish(candidate, upload, suggestedName);
    const cells = [
      precisionTags(options),
      h("span.measured", format.time(latency), bar(latency / slowest)),
      speedup(candidate),
      h(
        "span.measured",
        format.size(network.summary.weight_bytes_after),
        weightsBar(network.summary.weight_bytes_by_dtype, heaviest),
      ),
      format.error(network.accuracy.relative_error),
      format.percent(lowestAgreement(network.accuracy)),
      verdict,
      h(
        "div.row.end",
        open,
        !network.name &&
          h(
            "button.small",
            { type: "button", onclick, "aria-label": `Publish ${candidate.precision}` },
            "Publish…",
          ),
      ),
    ];
    return { cells, "data-best": candidate === best };
  }

  function render(limit) {
    const best = fastest(candidates, limit);
    const why =
      best === baseline
        ? "No lower precision is both faster and within the limit."
        : `It runs at ${speedup(best)} the speed of float32, with an error of ${format.error(best.network.accuracy.relative_error)}.`;
    const published = candidates.find((candidate) => candidate.network?.name);
    fill(
      body,
      h("p.verdict", { role: "status" }, h("strong", `Use ${best.precision}.`), ` ${why}`),
      published &&
        h(
          "p.notice.fine",
          `Published ${published.precision} as ${published.network.name}:${published.network.version}.`,
        ),
      table(
        ["Precision", ">Latency", ">Speed", ">Weights", ">Error", ">Top-1", "", ""],
        candidates.map((candidate) => row(candidate, best, limit)),
      ),
      warnings(best.network.warnings),
      h(
        "p.hint",
        `Compute time on the server: the median of ${format.count(rounds, "round")} on ${origin} samples. Networks that were built only for this comparison have been deleted.`,
      ),
    );
  }

  const oninput = ({ target }) => target.valueAsNumber >= 0 && render(target.valueAsNumber);
  render(maxError);
  return card(
    TITLE,
    h(
      "label.inline",
      "Accept an error up to",
      h("input", { type: "number", min: 0, step: "any", value: maxError, oninput }),
    ),
    body,
  );
}

function publish({ precision, options, network, kept }, upload, suggestedName) {
  const name = nameInput({ required: true, value: suggestedName });
  const building = progress("Build");
  building.element.hidden = true;
  const body = [
    h("p.muted", "It becomes the name's next version, and serves that name's requests from then on."),
    h("label.field", "Name", name),
    building.element,
  ];
  ask({ title: `Publish ${precision}`, body, action: "Publish" }, async () => {
    building.element.hidden = false;
    const from = kept ? { source: network.network_id } : upload;
    openNetwork(await api.optimize({ ...from, options, name: name.value }, building.report));
  });
}
