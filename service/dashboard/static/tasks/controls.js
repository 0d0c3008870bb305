// The fields of the tasks' forms. A control has an `element`, and `read()` for its part of the request.
// One that holds the inputs also has `name(index)`, for the user's word for what the server only counts.

import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { takeDrops } from "../parts/drops.js";
import { field } from "../parts/widgets.js";

const lines = (text) => text.split("\n").filter((line) => line.trim());

export function textsControl(key, examples, label = "Texts, one on each line") {
  const editor = h("textarea.prose", { rows: 5 }, examples.join("\n"));
  return {
    element: field(label, editor),
    read: () => ({ [key]: lines(editor.value) }),
    name: (index) => `text ${index + 1}`,
  };
}

export function passageControl(key, label, example, rows) {
  const editor = h("textarea.prose", { rows }, example);
  return { element: field(label, editor), read: () => ({ [key]: editor.value }) };
}

/** `choices` are labels by value. The empty value leaves the field out. */
export function choiceControl(key, label, choices) {
  const options = Object.entries(choices).map(([value, text]) => h("option", { value }, text));
  const select = h("select", options);
  return {
    element: options.length > 1 && field(label, select),
    read: () => (select.value ? { [key]: select.value } : {}),
  };
}

export const promptControl = ({ prompts, default_prompt_name: usual }) =>
  choiceControl("prompt_name", "Prompt", {
    "": usual ? `Default (${usual})` : "None",
    ...Object.fromEntries(Object.entries(prompts).map(([name, text]) => [name, `${name}: "${text}"`])),
  });

export function truncateControl({ truncate, max_tokens: most }) {
  const box = h("input", { type: "checkbox", checked: truncate });
  return {
    element: h("label.check", box, `Cut texts that have over ${format.count(most, "token")}`),
    read: () => ({ truncate: box.checked }),
  };
}

/** For an NLI model, which can score labels that it was not trained on. */
export function labelsControl(examples) {
  const labels = h("input", { value: examples.join(", "), autocomplete: "off" });
  const template = h("input", { placeholder: "This example is {}.", autocomplete: "off" });
  const isMulti = h("input", { type: "checkbox" });
  function read() {
    const own = lines(labels.value.replaceAll(",", "\n")).map((label) => label.trim());
    return {
      ...(own.length && { labels: own }),
      ...(template.value && { template: template.value }),
      ...(isMulti.checked && { multi_label: true }),
    };
  }
  const element = [
    field("Labels", labels, "Your own, with commas between. With none, the model gives its own."),
    field("Template", template),
    h("label.check", isMulti, "Score each label alone"),
  ];
  return { element, read };
}

const dataUri = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`"${file.name}" cannot be read. Is it a folder?`));
    reader.readAsDataURL(file);
  });

/** Pictures are sent as soon as they are chosen, or dropped anywhere on the page. */
export function imagesControl() {
  let [pictures, choices, fault] = [[], 0, null];
  const picker = h("input.unseen", {
    type: "file",
    multiple: true,
    accept: "image/jpeg,image/png,image/webp",
    onchange: () => take([...picker.files]),
  });
  const chosen = h("span.muted", "JPEG, PNG or WebP");
  const zone = h("label.drop", picker, h("strong", "Drop pictures here, or browse"), chosen);
  takeDrops(zone, ({ files }) => take([...files]));

  async function take(files) {
    picker.value = "";
    if (!files.length) return;
    const choice = ++choices;
    const read = await Promise.allSettled(files.map(dataUri));
    if (choice !== choices) return;
    fault = read.find(({ reason }) => reason)?.reason;
    pictures = fault ? [] : files.map(({ name }, index) => ({ name, uri: read[index].value }));
    fill(chosen, files.length > 1 ? format.count(files.length, "picture") : files[0].name);
    picker.dispatchEvent(new Event("input", { bubbles: true }));
    picker.form.requestSubmit();
  }

  return {
    element: zone,
    read() {
      if (!pictures.length) throw fault ?? new Error("choose a picture first.");
      return { modality: "image", input: pictures.map(({ uri }) => uri) };
    },
    name: (index) => `"${pictures[index].name}"`,
    picture: (index) => pictures[index],
  };
}

/** The whole request, for a task that has no form of its own. */
export function jsonControl({ model, ...example }) {
  const editor = h("textarea", { rows: 8, spellcheck: "false" }, JSON.stringify(example, null, 2));
  function read() {
    try {
      return JSON.parse(editor.value);
    } catch (error) {
      throw new Error(`the request is not valid JSON: ${error.message}`);
    }
  }
  return { element: field("Request", editor), read };
}
