// Small pieces that several views use.

import { dtypeOf } from "../abilities.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";

const STAGES = {
  upload: "Uploading",
  queued: "Waiting for a builder",
  start: "Starting",
  fetch: "Fetching the model",
  import: "Reading the model",
  simplify: "Simplifying",
  lower: "Lowering",
  reference: "Running the original",
  compile: "Compiling",
  verify: "Checking accuracy",
  save: "Saving",
  timing: "Timing",
  store: "Storing",
  stopping: "Stopping",
  outage: "Waiting for the server",
  done: "Done",
};

export const networkLink = (network) => `#/networks/${network.network_id}`;

export const besideLink = (left, right) => `${networkLink(left)}/beside/${right.network_id}`;

export const servedTag = (name) =>
  h("span.tag.served", { title: `Requests for ${name} go to this version` }, "served");

export const pageHead = (title, subtitle, ...actions) =>
  h(
    "div.page-head",
    h("div", h("h1", title), subtitle && h("div.subtitle", subtitle)),
    h("div.row", actions),
  );

export const card = (title, extra, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), extra), body);

export const tile = (label, value, ...detail) =>
  h(
    "div.tile",
    { role: "group", "aria-label": label },
    h("div.label", label),
    h("div.value", value),
    h("div.detail", detail),
  );

export const empty = (text, ...actions) => h("div.empty", h("p", text), actions);

export const failure = (error) =>
  h(
    "p.notice.bad",
    { role: "alert", "data-outage": error.isOutage },
    format.message(error.message),
    error.code && [" ", h("code", String(error.code))],
  );

export const warnings = (texts) => texts.map((text) => h("p.notice.warn", format.message(text)));

export const dtypeTag = (dtype, text = dtype) => dtype && h("span.tag", { "data-dtype": dtype }, text);

export const backendTag = (backend) => h("span.backend", { "data-backend": backend }, backend);

/** `precision` is what the weights are, such as "int8+fp16". */
export const precisionTags = (precision) =>
  h("span.tags", precision?.split("+").map((word) => dtypeTag(dtypeOf(word), word)) ?? format.MISSING);

export const listedPrecision = ({ summary, options }) =>
  summary ? precisionTags(summary.precision) : h("span.muted", format.askedPrecision(options));

export const field = (label, input, hint) =>
  h("div.field", h("label.field", label, input), hint && h("span.hint", hint));

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs
      .filter(([, value]) => value != null && value !== "")
      .map(([term, value]) => [h("dt", term), h("dd", value)]),
  );

export const bar = (fraction, dtype) =>
  h(
    "span.meter",
    { "aria-hidden": "true" },
    h("span", { "--part": Math.min(fraction || 0, 1), "data-dtype": dtype }),
  );

/** Each of `rows` is a label, the fraction of its bar, and its figure. */
export const ranking = (rows) =>
  h(
    "div.ranking",
    rows.map(([label, fraction, figure]) => [
      h("span", { title: label }, label),
      bar(fraction),
      h("span.number", figure),
    ]),
  );

/** Bytes by dtype, against `whole`. */
export const weightsBar = (byDtype, whole) =>
  h(
    "span.meter",
    { "aria-hidden": "true" },
    Object.entries(byDtype)
      .sort()
      .map(([dtype, bytes]) =>
        h("span", {
          "--part": bytes / (whole || 1),
          "data-dtype": dtype,
          title: `${dtype}: ${format.size(bytes)}`,
        }),
      ),
  );

/** A heading that begins with ">" is a column of numbers. On a narrow screen, a row becomes a list of labelled cells. */
export function table(headings, rows) {
  const labels = headings.map((heading) => (typeof heading === "string" ? heading.replace(/^>/, "") : ""));
  const cell = (tag, column) => (String(headings[column]).startsWith(">") ? `${tag}.number` : tag);
  const line = ({ cells, ...attributes }) =>
    h(
      "tr",
      attributes,
      cells.map((content, column) => h(cell("td", column), { "data-label": labels[column] }, content)),
    );
  return h(
    "div.scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headings.map((heading, column) =>
            h(cell("th", column), { scope: "col" }, labels[column] || heading),
          ),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => line(Array.isArray(row) ? { cells: row } : row)),
      ),
    ),
  );
}

/** `element`, and `report(stage, fraction)` to move it. */
export function progress(label) {
  const meter = h("progress", { value: 0, max: 1, "aria-label": label });
  const doing = h("span.muted");
  const report = (stage, fraction) => {
    meter.value = fraction;
    doing.textContent = STAGES[stage] ?? stage.replace(/^build /, "Building ");
  };
  return { element: h("div.progress", h("strong", label), meter, doing), report };
}

/** Shows the progress of `work(report, signal)` in `outlet`, with a button to cancel it. `signal` cancels it too. */
export function withProgress(outlet, label, signal, work) {
  const { element, report } = progress(label);
  const button = new AbortController();
  const cancel = h("button.small", { type: "button", onclick: () => button.abort() }, "Cancel");
  fill(outlet, h("div.card.working", element, cancel));
  outlet.scrollIntoView({ block: "nearest" });
  return work(report, AbortSignal.any([button.signal, signal].filter(Boolean)));
}

const cancelled = () => h("p.notice.warn", { role: "status" }, "Cancelled. Nothing was published.");

/** Runs `work` with the button marked busy, and shows its failure in `outlet`. A busy button keeps the focus. */
export async function attempt(button, outlet, work) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  outlet.querySelector(":scope > .notice.bad")?.remove();
  try {
    await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    fill(outlet, error.code === "cancelled" ? cancelled() : failure(error));
    outlet.scrollIntoView({ block: "nearest" });
  } finally {
    button.ariaDisabled = null;
  }
}

export function submitOnCtrlEnter(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  event.currentTarget.requestSubmit();
}

export function actionButton(selector, label, outlet, work) {
  const button = h(selector, { type: "button", onclick: () => attempt(button, outlet, work) }, label);
  return button;
}

/**
 * A question in a dialog, which stays open to show a failure of `work(signal)`. If the work `canStop`,
 * Cancel and Escape fire that signal; otherwise they are off while it runs. The dialog goes only when the work
 * has ended, so that it never hides work that goes on.
 */
export function ask({ title, body, action, danger = false, canStop = false }, work) {
  const outlet = h("div.outlet");
  const button = h(danger ? "button.danger" : "button.primary", action);
  let working = null;
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(button, outlet, async () => {
      cancel.disabled = !canStop;
      try {
        await work((working = new AbortController()).signal);
      } catch (error) {
        if (error.code !== "cancelled") throw error;
      } finally {
        working = null;
        cancel.disabled = false;
      }
      dialog.close();
    });
  };
  const oncancel = (event) => {
    event.preventDefault();
    if (working) working.abort();
    else dialog.close();
  };
  // A second Escape closes a dialog whatever its page says.
  const onclose = () => (working && dialog.isConnected ? dialog.showModal() : dialog.remove());
  const cancel = h("button", { type: "button", onclick: oncancel }, "Cancel");
  const dialog = h(
    "dialog",
    { "aria-label": title, oncancel, onclose },
    h("form.stack", { onsubmit }, h("h2", title), body, outlet, h("div.row.end", cancel, button)),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

/** Shows the view afresh. */
export const reload = () => dispatchEvent(new HashChangeEvent("hashchange"));

export function openNetwork(network) {
  if (location.hash === networkLink(network)) reload();
  else location.hash = networkLink(network);
}
