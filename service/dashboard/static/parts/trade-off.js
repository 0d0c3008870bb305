// A comparison as a picture: speed against error, with the budget and the winner marked.

import { h } from "../dom.js";
import * as format from "../format.js";
import { placeLabels, thinTicks } from "./labels.js";

// The picture shows the first of these that has a limit. Each is turned into a loss, which is 0 at best.
const MEASURES = [
  { limit: "max_error", figure: "relative_error", axis: "Relative error", loss: (error) => error },
  { limit: "max_kl", figure: "kl", axis: "KL divergence", loss: (kl) => kl },
  { limit: "min_cosine", figure: "cosine", axis: "1 − cosine", loss: (cosine) => 1 - cosine },
  {
    limit: "min_top1_agreement",
    figure: "top1_agreement",
    axis: "Top choices changed",
    loss: (same) => 1 - same,
    leastSpan: 0.05,
  },
];
const ROUNDING_NOISE = 1e-5;
const SHADED_SPAN = 4; // The axis goes this many times past the budget, to leave room for its caption.
const MOST_DECADES = 6;

export function tradeOff({ candidates, baseline, budget, best }) {
  const measure =
    MEASURES.find(({ limit, figure }) => budget[limit] !== null && candidates[0][figure] !== null) ??
    MEASURES[0];
  const shown = candidates.filter((its) => its.latency_ms !== null && its[measure.figure] !== null);
  if (!shown.length) return null;
  const lossOf = (candidate) => measure.loss(candidate[measure.figure]);
  const allowed = budget[measure.limit] === null ? null : measure.loss(budget[measure.limit]);

  const losses = [
    ...shown.map(lossOf).filter((loss) => loss > ROUNDING_NOISE),
    ...(allowed > 0 ? [allowed] : []),
  ];
  const highest = Math.ceil(
    Math.log10(1.5 * Math.max(...losses, SHADED_SPAN * allowed, measure.leastSpan ?? ROUNDING_NOISE)),
  );
  const lowest = Math.max(
    Math.floor(Math.log10(Math.min(...losses, 10 ** highest) / 2)) - 1,
    highest - MOST_DECADES,
  );
  const across = (loss) => Math.max((Math.log10(Math.max(loss, 0)) - lowest) / (highest - lowest), 0);

  const unit = baseline.latency_ms ?? candidates[0].latency_ms;
  const reference = baseline.latency_ms === null ? candidates[0].label : "ONNX Runtime";
  const top = Math.ceil(1.1 * Math.max(1, ...shown.map((its) => unit / its.latency_ms)));

  // Candidates with the very same layers share a point, which bears the name of the first.
  const distinct = [...Map.groupBy(shown, (its) => `${its.latency_ms} ${lossOf(its)}`).values()].map(
    (same) => same.find((its) => its.label === best) ?? same[0],
  );
  const marks = distinct.map((candidate) => {
    const { label, fits, latency_ms: ms } = candidate;
    const place = { "--x": across(lossOf(candidate)), "--y": unit / ms / top };
    const title = `${label}: ${format.time(ms)}. ${measure.axis}: ${format.error(lossOf(candidate))}`;
    return {
      leader: h("span.leader", place),
      point: h("span.point", { ...place, title, "data-winner": label === best, "data-over": !fits }),
      label: h("span.point-label", label === best ? h("strong.good", `${label} (winner)`) : label),
      prefersLeft: fits, // So it keeps to its point's side of the budget.
    };
  });
  const ticks = Array.from({ length: highest - lowest + 1 }, (_, step) => {
    const loss = 10 ** (lowest + step);
    return h("span", { "--x": across(loss) }, `${step ? "" : "≤"}${format.error(loss)}`);
  });
  // No loss at all is drawn at the left edge, and is within any budget, even one that allows none.
  const budgetEdge = across(Math.max(allowed, 10 ** (lowest + 0.5)));
  const plot = h(
    "div.plot",
    allowed !== null && h("div.over-budget", { "--x": budgetEdge }, h("span.caption", "Over budget")),
    h("div.reference", { "--y": 1 / top }, h("span.caption", reference)),
    ["leader", "point", "label"].map((part) => marks.map((mark) => mark[part])),
  );
  new ResizeObserver(() => {
    if (!plot.isConnected) return;
    placeLabels(plot, marks, plot.querySelectorAll(".caption"));
    thinTicks(ticks);
  }).observe(plot);
  return h(
    "figure.chart.trade-off",
    { role: "img", "aria-label": "Speed against error. The table has the same figures." },
    h(
      "div.scale",
      [top, top / 2, 0].map((level) => h("span", `${level}×`)),
    ),
    plot,
    h("div.ticks", ticks),
    h(
      "figcaption",
      `${measure.axis}, against speed as a multiple of ${reference}'s. Higher and further left is better.`,
    ),
  );
}
