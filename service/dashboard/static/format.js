// Numbers and options in the words that the page uses.

import { abilities } from "./abilities.js";

export const MISSING = "–";

/** What the forms call each option that is no precision. */
export const LABELS = {
  max_error: "Largest error",
  min_cosine: "Least cosine",
  min_top1_agreement: "Least top-1 agreement",
  max_kl: "Largest KL",
  scope: "Scope",
  pooling: "Pooling",
  max_tokens: "Longest text",
  prompts: "Prompts",
  default_prompt: "Default prompt",
  truncate: "Cut long texts",
  replace: "Replace it anyway",
  backends: "Backends",
  keep_fp32: "Keep in float32",
  pin_backends: "Pin to backends",
};
// `option "scope"`, `"pooling" (--pooling)`, or a bare `max_error` that is no part of a user's or a model's name.
const OPTION = /option "(\w+)"|"(\w+)" \(--[\w-]+\)|(?<![\w/."])([a-z]+_\w+)(?![\w/"])/g;

const labelOf = (option) =>
  Object.hasOwn(LABELS, option)
    ? LABELS[option]
    : abilities.precisions.find((its) => its.option === option)?.name;

const digits = (value, maximumSignificantDigits) => value.toLocaleString("en", { maximumSignificantDigits });

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

export const count = (value, noun) => `${number(value)}\u00a0${noun}${value === 1 ? "" : "s"}`;

export function size(bytes) {
  if (bytes == null) return MISSING;
  const units = ["B", "kB", "MB", "GB", "TB"];
  let step = 0;
  for (; bytes >= 999.5 && step < units.length - 1; step++) bytes /= 1000;
  return `${digits(bytes, 3)}\u00a0${units[step]}`;
}

export function time(ms) {
  if (ms == null) return MISSING;
  if (ms > 0 && ms < 0.9995) return `${digits(ms * 1000, ms < 0.01 ? 2 : 3)}\u00a0µs`;
  return ms < 999.5 ? `${digits(ms, 3)}\u00a0ms` : `${digits(ms / 1000, 3)}\u00a0s`;
}

export function error(value) {
  if (value == null) return MISSING;
  return value > 0 && value < 1e-4 ? value.toExponential(1) : digits(value, 2);
}

/** The figure that a network's budget is about. */
export const loss = (accuracy) =>
  accuracy?.divergence ? `KL ${error(accuracy.divergence.kl)}` : error(accuracy?.relative_error);

export function percent(fraction) {
  if (fraction == null) return MISSING;
  // Nearly all is not all.
  return `${number(100 * (fraction < 1 ? Math.min(fraction, 0.999) : fraction))}%`;
}

/** A share by which something rose or fell. */
export const change = (share) =>
  share?.toLocaleString("en", { style: "percent", maximumFractionDigits: 2, signDisplay: "exceptZero" }) ??
  MISSING;

export function duration(seconds) {
  const spans = [
    ["d", 86_400],
    ["h", 3600],
    ["min", 60],
  ];
  const [unit, span] = spans.find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(seconds / span)} ${unit}`;
}

export function age(moment) {
  const seconds = (Date.now() - Date.parse(moment)) / 1000;
  return seconds < 60 ? "just now" : `${duration(seconds)} ago`;
}

export const shape = (dimensions) =>
  dimensions ? `[${dimensions.map((length) => length ?? "?").join(", ")}]` : "any shape";

/** The server's messages begin in lower case, to follow "error:". An option's or input's name keeps its case. */
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]*\s)/, (letter) => letter.toUpperCase());

/** As `sentence`, with each option under the label that the forms give it. */
export const message = (text) =>
  sentence(
    text.replace(OPTION, (found, quoted, flagged, bare) => {
      const label = labelOf(quoted ?? flagged ?? bare);
      return label ? `“${label}”` : found;
    }),
  );

export const speedup = (ratio) => (ratio == null ? MISSING : `${ratio.toFixed(2)}×`);

export const speed = (measured) => (measured?.machine_was_busy ? "unsure" : speedup(measured?.speedup));

/** Nearly 1 is not 1. */
export const cosine = (value) =>
  value == null ? MISSING : (Math.floor(value * 1e5 + 1e-6) / 1e5).toFixed(5);

/** For a network that this server has not built, and whose weights it therefore does not know. */
export function askedPrecision(options) {
  const asked = abilities.precisions.filter(({ option }) => options[option]);
  return `asked for ${asked.map(({ name }) => name).join("+") || "no lowering"}`;
}

export const nameOf = (version) => version.split(":")[0];

/** Each of its names, with the newest version that points here. The server lists a name's versions in order. */
export const title = ({ refs, network_id: id }) =>
  [...new Map(refs.map((ref) => [nameOf(ref), ref])).values()].join(", ") || id.slice(0, 12);

/** An input or output, by its signature's name too if it has one. */
export const portName = ({ name, signature_name }) =>
  signature_name && signature_name !== name ? `${signature_name} (${name})` : name;
