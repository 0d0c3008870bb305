// A form to try each of a network's tasks, and the same request as a curl command.

import { abilities } from "../abilities.js";
import * as api from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { formFor } from "../tasks/forms.js";
import { curlPanel } from "./try.js";
import { attempt, card, empty, submitOnCtrlEnter, warnings } from "./widgets.js";

/** The curl command calls the network `ref`. `signal` fires when the page is left. */
export function taskCard(network, ref, signal) {
  const info = network.text ?? network.image;
  const tasks = info.tasks.flatMap((name) => abilities.tasks.filter((task) => task.name === name));
  const panels = tasks.map((task) => {
    const route = task.route.slice(1); // Relative, for a proxy's path prefix.
    return (formFor(task).panel ?? taskPanel)({ task, route, info, id: network.network_id, ref, signal });
  });
  const body = h("div");
  const tabs = tasks.map((task, index) =>
    h("button", { type: "button", title: task.summary, onclick: () => open(index) }, formFor(task).title),
  );
  function open(index) {
    tabs.forEach((tab, at) => (tab.ariaPressed = String(at === index)));
    fill(body, panels[index]);
  }
  open(0);
  const switcher = tabs.length > 1 && h("div.segments", { role: "group", "aria-label": "Task" }, tabs);
  return card(`Try ${info.modality}s`, switcher, body);
}

function taskPanel({ task, route, info, id, ref }) {
  const { action, gives, needsTokens, show, ...form } = formFor(task);
  const controls = form.controls(info);
  const inputs = controls.find(({ name }) => name);
  const answer = h("div.stack.answer", { "aria-live": "polite" });
  const curl = h("div.curl");
  const send = h("button.primary", { title: "Ctrl+Enter" }, action);
  const requestTo = (model) => Object.assign({ model }, ...controls.map((control) => control.read()));
  let asking = new AbortController();
  let answering = Promise.resolve();

  /** An answer stands only beside the inputs that it answers. */
  function oninput() {
    asking.abort();
    asking = new AbortController();
    fill(answer, empty("The answer appears here."));
    try {
      fill(curl, curlPanel(JSON.stringify(requestTo(ref)), route));
    } catch {
      fill(curl); // Sending it says what is wrong.
    }
  }

  /** The server counts inputs from 0, and knows no file's name. */
  const inUsersWords = (text) =>
    inputs
      ? text.replace(/\b(?:text|image|document) (\d+)\b/g, (_, index) => inputs.name(Number(index)))
      : text;

  async function ask(signal) {
    const request = requestTo(id);
    const { input, prompt_name } = request;
    const reply = await api.post(route, request, signal).catch((error) => {
      if (error.code && !signal.aborted) error.message = inUsersWords(error.message);
      throw error;
    });
    const tokens =
      needsTokens && (await api.post("tokenize", { model: id, inputs: input, prompt_name }, signal));
    signal.throwIfAborted();
    const head = (index) =>
      inputs.picture ? thumbnail(inputs.picture(index)) : h("div.input", input[index]);
    const amount = reply.usage.total_tokens ? ` ${format.count(reply.usage.total_tokens, "token")}` : "";
    fill(
      answer,
      warnings(reply.warnings.map(inUsersWords)),
      show(reply, { request, head, tokens }),
      h("p.muted", `Computed${amount} in ${format.time(reply.timing.compute_ms)}.`),
    );
  }

  async function onsubmit(event) {
    event.preventDefault();
    const { signal } = asking;
    await answering; // New pictures are sent while the request for the old ones is still ending.
    answering = attempt(send, answer, () => ask(signal));
  }

  oninput();
  const fields = h(
    "form.stack",
    { onsubmit, oninput, onkeydown: submitOnCtrlEnter },
    controls.map(({ element }) => element),
    h("div.row", send, h("span.muted", gives ? `Gives ${gives(info)}` : task.summary)),
  );
  return [h("div.halves", fields, answer), curl];
}

const thumbnail = ({ name, uri }) => h("div.picture", h("img", { src: uri, alt: "" }), h("span.input", name));
