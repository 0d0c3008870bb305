// The fields for a build's options, and the options that they hold.

import { abilities } from "../abilities.js";
import { h } from "../dom.js";
import { LABELS } from "../format.js";
import { dtypeTag, field } from "./widgets.js";

const SCOPES = { "": "Default", network: "Whole network", matmul: "Matrix layers", weights: "Weights only" };
const POOLINGS = {
  "": "As the folder says",
  mean: "Mean",
  cls: "First token",
  last: "Last token",
  splade: "Sparse (SPLADE)",
};
const GOALS = { latency: "The fastest", memory: "The smallest" };
const LIMITS = ["max_error", "min_cosine", "min_top1_agreement", "max_kl"];

const text = (name, placeholder, hint) =>
  field(LABELS[name], h("input", { name, placeholder, autocomplete: "off", spellcheck: "false" }), hint);

const choice = (name, labels) =>
  h(
    "select",
    { name },
    Object.entries(labels).map(([value, label]) => h("option", { value }, label)),
  );

const limit = (name, max, placeholder, hint) =>
  field(LABELS[name], h("input", { name, type: "number", min: 0, max, step: "any", placeholder }), hint);

export const goalField = () => field("A comparison finds", choice("goal", GOALS));

/** Only the limits that suit the model, if it is known whether it `isDecoder`. */
export function budgetFields(isDecoder) {
  const error = limit(
    "max_error",
    null,
    "Default",
    "The relative error that the network may have. Layers are kept wider until it holds. " +
      "The default is 0.01, or what suits the precision that you optimize for.",
  );
  const kl = limit(
    "max_kl",
    null,
    "Default",
    "The budget of a model that generates text: how far its odds for the next token may move, in nats. " +
      "The default is 0.01, or what suits the precision that you optimize for.",
  );
  const agreement = limit("min_top1_agreement", 1, "Such as 0.99");
  if (isDecoder) return [kl, agreement];
  return [
    error,
    h("div.halves", limit("min_cosine", 1, "Such as 0.999"), agreement),
    isDecoder === undefined && kl,
  ];
}

export function optionFields(backends, nameField) {
  const halves = abilities.precisions.filter((its) => its.is_half).map(({ name }) => name);
  const precision = ({ option, name, dtype, summary }) =>
    h(
      "label.choice",
      h("input", { type: "checkbox", name: option }),
      dtypeTag(dtype, name),
      h("span.muted", summary),
    );
  return h(
    "div.stack",
    h(
      "fieldset",
      h("legend", "Precision ", h("span.muted", "(float32 if none is ticked)")),
      abilities.precisions.map(precision),
      h(
        "span.hint",
        `${halves.join(" or ")} may be ticked with one of the others, and then takes the remaining layers.`,
      ),
    ),
    budgetFields(),
    nameField,
    h(
      "details",
      h("summary", "More options"),
      h(
        "div.stack",
        h("div.halves", field(LABELS.scope, choice("scope", SCOPES)), goalField()),
        text("backends", backends.join(", "), "In order of preference."),
        text("keep_fp32", "Softmax, /head/*", "Operators, or globs on layer names."),
        text("pin_backends", `Conv=${backends[0]}`),
        h(
          "label.check",
          h("input", { type: "checkbox", name: "guard", checked: true }),
          "Guard accuracy by keeping harmful layers wider",
        ),
      ),
    ),
    h("details", h("summary", "Options for texts"), textFields()),
  );
}

function textFields() {
  const tokens = h("input", {
    name: "max_tokens",
    type: "number",
    min: 1,
    placeholder: "As the folder says",
  });
  const prompts = h("textarea", {
    name: "prompts",
    rows: 2,
    placeholder: "query=query: ",
    spellcheck: "false",
  });
  return h(
    "div.stack",
    h(
      "div.halves",
      field(LABELS.pooling, choice("pooling", POOLINGS)),
      field(`${LABELS.max_tokens}, in tokens`, tokens),
    ),
    field(LABELS.prompts, prompts, "NAME=TEXT on each line. A space at the end counts."),
    text("default_prompt", "None", "The one for requests that name no prompt."),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "truncate" }),
      `${LABELS.truncate} for requests that do not say, instead of refusing them`,
    ),
  );
}

function readTextOptions(fields) {
  const prompt = (line) => {
    const [, name, prefix] = line.match(/^([^=]+)=(.*)$/) ?? [];
    if (!name?.trim()) throw new Error(`a prompt is a name, "=" and its text, not "${line}".`);
    return [name.trim(), prefix];
  };
  const prompts = fields
    .get("prompts")
    .split(/\r?\n/)
    .filter((line) => line.trim())
    .map(prompt);
  const options = {
    pooling: fields.get("pooling"),
    max_tokens: Number(fields.get("max_tokens")),
    prompts: prompts.length && Object.fromEntries(prompts),
    default_prompt: fields.get("default_prompt").trim(),
    truncate: fields.has("truncate"),
  };
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value));
}

export const readBudget = (fields) =>
  Object.fromEntries(
    LIMITS.filter((name) => fields.get(name)).map((name) => [name, Number(fields.get(name))]),
  );

export const readPrecision = (fields) =>
  Object.fromEntries(
    abilities.precisions.filter(({ option }) => fields.has(option)).map(({ option }) => [option, true]),
  );

/** Only what was chosen, the precision aside. The server judges the combination. */
export function readOptions(fields) {
  const list = (name) =>
    fields
      .get(name)
      .split(",")
      .map((item) => item.trim())
      .filter(Boolean);
  const pin = (item) => {
    const [, selector, backend] = item.match(/^(.+)=([^=]+)$/) ?? [];
    if (!selector) throw new Error(`a pin is a selector, "=" and a backend, not "${item}".`);
    return [selector.trim(), backend.trim()];
  };
  const options = { ...readBudget(fields), ...readTextOptions(fields) };
  for (const name of ["backends", "keep_fp32"]) if (list(name).length) options[name] = list(name);
  if (list("pin_backends").length) options.pin_backends = Object.fromEntries(list("pin_backends").map(pin));
  if (fields.get("scope")) options.scope = fields.get("scope");
  if (!fields.has("guard")) options.guard = false;
  return options;
}
