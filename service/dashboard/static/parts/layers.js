// A network's layers: the map, one layer's details and the table, under one search.

import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { sum } from "../measure.js";
import { isConverter, layerMap, shownDtype } from "./layer-map.js";
import { actionButton, backendTag, bar, card, dtypeTag, empty, facts, ranking, table } from "./widgets.js";

const PAGE_ROWS = 12;
const OPERATORS_SHOWN = 8;

/** `element`, and `clearTimes()`. `measureTimes(signal)` resolves to a Map from a layer's name to its ms. */
export function layersCard(layers, measureTimes) {
  if (!layers.length) {
    const note = empty("This network has no layers: its outputs are its inputs or constants.");
    return { element: card("Layers", null, note), clearTimes() {} };
  }
  const state = { words: [], chip: null, selected: null, times: null, slowestFirst: false, rows: PAGE_ROWS };
  const searched = layers.map((layer) =>
    [
      layer.name,
      layer.op,
      layer.backend,
      layer.dtype,
      layer.weight_dtype,
      layer.kernel,
      layer.parent,
      layer.body,
      layer.reason && format.message(layer.reason),
      ...layer.sources,
    ]
      .join("\n")
      .toLowerCase(),
  );
  const depths = new Map();
  for (const { name, parent } of layers) depths.set(name, parent === null ? 0 : depths.get(parent) + 1);
  const msOf = (index) => state.times?.get(layers[index].name);
  const matches = (index) =>
    state.words.every((word) => searched[index].includes(word)) && (state.chip?.test(layers[index]) ?? true);

  const map = layerMap(layers, { onSelect: select, onPoint: (index) => inspect(index ?? state.selected) });
  const inspector = h("div.inspector", { role: "region", "aria-label": "Layer details", tabindex: 0 });
  const listing = h("div");
  const tally = h("span.muted", { role: "status" });
  const outlet = h("div.outlet");
  const chips = legend(layers, (chip) => filter({ chip }));
  const search = h("input", {
    type: "search",
    placeholder: "Search names, operators, reasons",
    "aria-label": "Search layers",
    oninput: () => filter({ words: search.value.toLowerCase().split(/\s+/) }),
  });
  const colourBy = (mode) => {
    map.element.dataset.colour = mode;
    for (const button of modes.children)
      button.ariaPressed = String(button.textContent.toLowerCase() === mode);
  };
  const modes = h(
    "div.segments",
    { role: "group", "aria-label": "Colour by" },
    h("button", { type: "button", onclick: () => colourBy("dtype") }, "Dtype"),
    h("button", { type: "button", onclick: () => colourBy("backend") }, "Backend"),
    actionButton("button", "Time", outlet, measure),
  );

  let measuring = null;

  function clearTimes() {
    measuring?.abort();
    if (!state.times) return;
    state.times = null;
    if (map.element.dataset.colour === "time") colourBy("dtype");
    filter({ slowestFirst: false });
    inspect(state.selected);
  }

  async function measure() {
    const { signal } = (measuring = new AbortController());
    state.times = await measureTimes(signal);
    const slowest = [...state.times.values()].reduce((most, ms) => Math.max(most, ms), 0) || 1;
    // The root keeps the many quick layers apart from those that take no time at all.
    map.heat((index) => Math.sqrt((msOf(index) ?? 0) / slowest));
    colourBy("time");
    filter({ slowestFirst: true });
    inspect(state.selected);
  }

  function filter(changes) {
    Object.assign(state, { rows: PAGE_ROWS }, changes);
    map.mark("dimmed", (index) => !matches(index));
    list();
  }

  function select(index) {
    state.selected = index;
    map.select(index);
    inspect(index);
  }

  function inspect(index) {
    const layer = layers[index];
    const [reads, writes] = [new Set(layer?.inputs), new Set(layer?.outputs)];
    map.mark(
      "linked",
      (other) =>
        layers[other].outputs.some((name) => reads.has(name)) ||
        layers[other].inputs.some((name) => writes.has(name)),
    );
    fill(inspector, layer ? details(layer, index, msOf(index)) : overview(layers, state.times));
  }

  function list() {
    const found = [...layers.keys()].filter(matches);
    if (state.slowestFirst) found.sort((a, b) => (msOf(b) ?? -1) - (msOf(a) ?? -1));
    tally.textContent =
      found.length < layers.length
        ? `${format.number(found.length)} of ${format.count(layers.length, "layer")}`
        : format.count(layers.length, "layer");
    const slowest = found.reduce((most, index) => Math.max(most, msOf(index) ?? 0), 0);
    const reveal = (index) => {
      select(index);
      map.element.focus({ preventScroll: true });
      inspector.scrollIntoView({ block: "center" });
    };
    const row = (index) => {
      const layer = layers[index];
      return [
        h("span.muted", index + 1),
        h(
          layer.parent === null ? "div" : "div.nested",
          { "--depth": depths.get(layer.name) },
          layer.body && h("span.muted", { title: `In ${layer.parent}` }, `${layer.body} `),
          h("button.link.name", { type: "button", onclick: () => reveal(index) }, layer.name),
          layer.reason && h("div.reason", format.message(layer.reason)),
        ),
        layer.op,
        backendTag(layer.backend),
        h("span.tags", dtypeTag(layer.dtype), isConverter(layer) && ["→", dtypeTag(layer.output_dtype)]),
        dtypeTag(layer.weight_dtype),
        ...(state.times ? [h("span.measured", format.time(msOf(index)), bar(msOf(index) / slowest))] : []),
      ];
    };
    const showMore = () => {
      const firstNew = state.rows;
      filter({ rows: 10 * state.rows });
      listing.querySelectorAll("tbody button")[firstNew].focus({ preventScroll: true });
    };
    const headings = [
      ">#",
      "Layer",
      "Operator",
      "Backend",
      "Dtype",
      "Weights",
      ...(state.times ? [">Time"] : []),
    ];
    fill(
      listing,
      found.length ? table(headings, found.slice(0, state.rows).map(row)) : empty("No layer matches."),
      found.length > state.rows &&
        h(
          "div.more",
          h(
            "button",
            { type: "button", onclick: showMore },
            `Show more (${format.number(found.length - state.rows)} left)`,
          ),
        ),
    );
    order.hidden = !state.times;
    order.firstChild.checked = state.slowestFirst;
  }

  const order = h(
    "label.check",
    h("input", { type: "checkbox", onchange: (event) => filter({ slowestFirst: event.target.checked }) }),
    "Slowest first",
  );
  colourBy("dtype");
  inspect(null);
  list();
  const element = card(
    "Layers",
    h("div.row", search, modes),
    outlet,
    h(
      "div.layers",
      h("div.stack", chips, map.element),
      inspector,
      h("div.listing", h("div.row.between", tally, order), listing),
    ),
  );
  return { element, clearTimes };
}

/** Chips that name the colours. Pressing one shows only its layers. */
function legend(layers, onChoose) {
  const distinct = (keyOf, among = layers) => [...new Set(among.map(keyOf))].sort();
  const chips = [
    ...distinct(
      shownDtype,
      layers.filter((layer) => !isConverter(layer)),
    ).map((dtype) => ({
      label: dtype,
      swatch: h("span.swatch", { "data-dtype": dtype }),
      test: (layer) => !isConverter(layer) && shownDtype(layer) === dtype,
    })),
    { label: "converter", swatch: h("span.swatch.converter"), test: isConverter },
    ...distinct((layer) => layer.backend).map((backend) => ({
      label: backend,
      swatch: h("span.swatch.line", { "data-backend": backend }),
      test: (layer) => layer.backend === backend,
    })),
    { label: "has a reason", swatch: h("span.swatch.dot"), test: (layer) => Boolean(layer.reason) },
  ];
  const buttons = chips
    .filter((chip) => layers.some(chip.test))
    .map((chip) => {
      const onclick = () => {
        const choosing = button.ariaPressed !== "true";
        for (const other of buttons) other.ariaPressed = String(choosing && other === button);
        onChoose(choosing ? chip : null);
      };
      const total = h("span.muted", format.number(layers.filter(chip.test).length));
      const button = h(
        "button.chip",
        { type: "button", "aria-pressed": "false", onclick },
        chip.swatch,
        chip.label,
        total,
      );
      return button;
    });
  return h("div.chips", { role: "group", "aria-label": "Show only" }, buttons);
}

function details(layer, index, ms) {
  const names = (list) => (list.length ? list.map((name) => h("div.name", { title: name }, name)) : null);
  const converts = layer.output_dtype !== layer.dtype;
  return [
    h("div.label", `Layer ${format.number(index + 1)} · partition ${layer.partition}`),
    h("h3", layer.op),
    h("div.name", layer.name),
    layer.reason && h("p.notice.warn", format.message(layer.reason)),
    facts([
      ["Inside", layer.parent && [`${layer.body} of `, h("span.name", layer.parent)]],
      ["Backend", backendTag(layer.backend)],
      ["Dtype", h("span.tags", dtypeTag(layer.dtype), converts && ["→", dtypeTag(layer.output_dtype)])],
      ["Weights", dtypeTag(layer.weight_dtype)],
      ["Time", ms === undefined ? null : format.time(ms)],
      ["Kernel", h("span.name", layer.kernel)],
      ["Reads", names(layer.inputs)],
      ["Writes", names(layer.outputs)],
      ["Made from", names(layer.sources)],
    ]),
  ];
}

/** Operators by their number, or by their time once that is known. */
function overview(layers, times) {
  const groups = Map.groupBy(layers, (layer) => layer.op);
  const amounts = [...groups].map(([op, its]) => [
    op,
    times ? sum(its.map((layer) => times.get(layer.name) ?? 0)) : its.length,
  ]);
  amounts.sort((a, b) => b[1] - a[1]);
  const rest = amounts.splice(OPERATORS_SHOWN);
  if (rest.length) amounts.push([format.count(rest.length, "other"), sum(rest.map(([, amount]) => amount))]);
  const most = Math.max(...amounts.map(([, amount]) => amount));
  return [
    h("div.label", times ? "Time by operator" : "Operators"),
    ranking(
      amounts.map(([op, amount]) => [op, amount / most, times ? format.time(amount) : format.number(amount)]),
    ),
    h(
      "p.hint",
      times ? "Redder is slower. Timing adds a little to each." : "Point at a layer, or use the arrow keys.",
    ),
  ];
}
