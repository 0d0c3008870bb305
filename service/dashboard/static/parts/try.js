// A form to send a request, its answer, and the same request as a curl command.

import * as api from "../api.js";
import { download, fill, h } from "../dom.js";
import * as format from "../format.js";
import { storedKey } from "../key.js";
import { curlCommand, exampleFeed, feedFromFile, isJson, requestBody, tensorText } from "../requests.js";
import { attempt, card, dtypeTag, empty, ranking, submitOnCtrlEnter, warnings } from "./widgets.js";

const LONGEST_EDITABLE = 20_000;
const VALUES_SHOWN = 256;
const CLASSES_SHOWN = 5;

/** `element`, and `feed()` for what the form holds, whose changes `onChange` hears of. curl calls `ref`. */
export function tryCard(network, ref, onChange) {
  const values = new Map();
  const fields = h("div.stack");
  const origin = h("span.muted");
  const answer = h("div.stack.answer", { "aria-live": "polite" });
  const curl = h("div.curl");
  const run = h("button.primary", { title: "Ctrl+Enter" }, "Run");
  const picker = h("input", {
    type: "file",
    hidden: true,
    accept: ".npy,.npz,.json",
    "aria-label": "Request file",
    onchange: loadFile,
  });
  const load = h("button", { type: "button", onclick: () => picker.click() }, "Load a file…");
  const filled = exampleFeed(network).then(
    (example) => show(example.feed, `Filled in from ${example.origin}.`),
    (error) => show([], `Not filled in: ${error.message}`),
  );
  let edits = 0;

  const given = () => new Map([...values].filter(([, text]) => text.trim()));

  async function feed() {
    await filled;
    for (const [name, text] of given()) {
      if (!isJson(text))
        throw new Error(`input "${name}" is not valid JSON. Write a nested list, such as [[1, 2]].`);
    }
    return given();
  }

  function show(loaded, from) {
    for (const [name, text] of loaded) values.set(name, text);
    origin.textContent = network.inputs.length ? from : "This network takes no inputs.";
    fill(fields, network.inputs.map(field));
    onEdit();
  }

  /** An answer stands only beside the inputs that it answers. */
  function onEdit() {
    edits++;
    onChange();
    fill(answer, empty("The answer appears here."));
    fill(curl, curlPanel(requestBody(ref, given()), "infer"));
  }

  function field(input) {
    const { name, dtype, shape } = input;
    const text = values.get(name) ?? "";
    const oninput = (event) => {
      values.set(name, event.target.value);
      origin.textContent = "";
      onEdit();
    };
    const rows = Math.min(Math.max(text.split("\n").length, 2), network.inputs.length > 1 ? 3 : 6);
    const editor =
      text.length > LONGEST_EDITABLE
        ? h(
            "div.bulk",
            h("code", text.slice(0, 200)),
            h(
              "span.muted",
              `${format.size(text.length)} of JSON, too much to edit here. Load a file to replace it.`,
            ),
          )
        : h("textarea", { rows, spellcheck: "false", "aria-label": name, oninput }, text);
    return h("div.field", tensorHead(format.portName(input), dtype, shape), editor);
  }

  function loadFile() {
    const [file] = picker.files;
    picker.value = "";
    attempt(load, answer, async () => {
      await filled;
      show(await feedFromFile(file, network), `Filled in from ${file.name}.`);
    });
  }

  function onsubmit(event) {
    event.preventDefault();
    attempt(run, answer, async () => {
      const body = requestBody(network.network_id, await feed(), { layers: false });
      const asked = edits;
      const reply = await api.infer(body).finally(() => {
        if (edits !== asked) throw new DOMException("The inputs have changed since.", "AbortError");
      });
      const took = `Computed in ${format.time(reply.timing.compute_ms)}, after ${format.time(reply.timing.queue_ms)} of waiting.`;
      fill(
        answer,
        warnings(reply.warnings),
        Object.entries(reply.outputs).map(([name, value]) => output(name, value, network)),
        h("p.muted", took),
      );
    });
  }

  const form = h(
    "form.stack",
    { onsubmit, onkeydown: submitOnCtrlEnter },
    fields,
    h("div.row", run, load, picker, origin),
  );
  return { element: card("Try a request", null, h("div.halves", form, answer), curl), feed };
}

export function curlPanel(body, route) {
  const { command, needsFile } = curlCommand(body, Boolean(storedKey()), route);
  const text = h("pre", { tabindex: 0, role: "group", "aria-label": "curl command" }, command);
  const save = () => download(new Blob([body], { type: "application/json" }), "request.json");
  const buttons = [
    needsFile && h("button.small", { type: "button", onclick: save }, "Save request.json"),
    copyButton(text),
  ];
  return [h("div.row.between", h("span.label", "The same from a shell"), h("div.row", buttons)), text];
}

const tensorHead = (name, dtype, shape) =>
  h("div.row.tensor", h("strong.name", name), dtypeTag(dtype), h("span.muted.name", format.shape(shape)));

function output(name, value, network) {
  if (value === null) return h("div.field", h("strong.name", name), h("span.muted", "Empty"));
  const { dtype, shape, data } = value;
  const head = tensorHead(format.portName(network.outputs.find((port) => port.name === name)), dtype, shape);
  if (!data || dtype.includes("<")) {
    const text = JSON.stringify(data ?? value.base64, (_, item) =>
      typeof item === "bigint" ? String(item) : item,
    );
    return h(
      "div.field",
      head,
      h(
        "pre",
        { tabindex: 0 },
        text.length > LONGEST_EDITABLE ? `${text.slice(0, LONGEST_EDITABLE)}…` : text,
      ),
    );
  }
  const isCut = data.length > VALUES_SHOWN;
  const text = tensorText(
    isCut ? { dtype, shape: [VALUES_SHOWN], data: data.slice(0, VALUES_SHOWN) } : value,
  );
  const isOneRowOfScores =
    network.accuracy.outputs[name]?.top1_agreement != null && shape.includes(data.length);
  return h(
    "div.field",
    head,
    h("pre", { tabindex: 0, role: "group", "aria-label": name }, isCut ? `${text.slice(0, -1)}, …]` : text),
    isCut && h("span.hint", `The first ${VALUES_SHOWN} of ${format.count(data.length, "value")}.`),
    isOneRowOfScores && topClasses(data),
  );
}

function topClasses(scores) {
  const ranked = [...scores.entries()]
    .filter(([, score]) => typeof score === "number")
    .sort((a, b) => b[1] - a[1]);
  // Probabilities are drawn against 0 and 1, and other scores against their own range.
  const [floor, ceiling] = [Math.min(ranked.at(-1)?.[1], 0), Math.max(ranked[0]?.[1], 1)];
  const row = ([index, score]) => [
    `Class ${index}`,
    (score - floor) / (ceiling - floor),
    score.toPrecision(3),
  ];
  return ranking(ranked.slice(0, CLASSES_SHOWN).map(row));
}

/** The clipboard is closed to pages served over plain HTTP, where the text is selected instead. */
function copyButton(source) {
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source);
      button.textContent = "Selected: press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const button = h("button.small", { type: "button", onclick }, "Copy");
  return button;
}
