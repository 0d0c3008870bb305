// The chat form and the completion form, whose replies are streamed.

import * as api from "../api.js";
import { fill, h, printable } from "../dom.js";
import * as format from "../format.js";
import { curlPanel } from "../parts/try.js";
import { empty, failure, field, submitOnCtrlEnter, warnings } from "../parts/widgets.js";
import { pace } from "./pace.js";

const STREAMED = { stream: true, stream_options: { include_usage: true } };
const USUAL_TOKENS = 256;
const USUAL_TEMPERATURE = 0.7;
const NEAR_THE_END_PX = 40;

/** Enter sends and Shift+Enter begins a line, as in other chats. */
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export function chatPanel(target) {
  const messages = [];
  const placeholder = empty("The conversation appears here.");
  const log = h("div.transcript", { role: "log", tabindex: 0, "aria-label": "Conversation" }, placeholder);
  const editor = h(
    "textarea.prose",
    { rows: 2, required: true, onkeydown: submitOnEnter },
    "Why is the sky blue?",
  );
  const system = h("textarea.prose", { rows: 2, placeholder: "The model's own" });
  const newChat = h("button", { type: "button", onclick: forget }, "New chat");

  const read = () => ({
    messages: [
      ...(system.value.trim() ? [{ role: "system", content: system.value }] : []),
      ...messages,
      { role: "user", content: editor.value },
    ],
  });

  async function converse(generate) {
    const content = editor.value;
    const reply = replyView(log);
    const turn = h("div.turn", h("p.said", printable(content)), reply.element);
    const generating = generate(reply);
    editor.value = "";
    newChat.disabled = true;
    placeholder.remove();
    log.append(turn);
    log.scrollTop = log.scrollHeight;
    const { text, isWhole } = await generating;
    newChat.disabled = false;
    if (text || isWhole)
      return messages.push({ role: "user", content }, { role: "assistant", content: text });
    // Nothing answered it, so it goes back to be changed or sent again.
    editor.value = [content, editor.value].filter(Boolean).join("\n");
    turn.remove();
    if (!messages.length) fill(log, placeholder);
  }

  function forget() {
    messages.length = 0;
    fill(log, placeholder);
    panel.reset();
    editor.focus();
  }

  const panel = streamingForm(target, {
    action: "Send",
    fields: field("Message", editor),
    buttons: newChat,
    settings: field("System message", system),
    read,
    run: converse,
  });
  return [h("div.stack", log, panel.form), panel.curl];
}

export function completionPanel(target) {
  const editor = h("textarea.prose", { rows: 5, required: true }, "The sky is blue because");
  const placeholder = empty("The text appears here.");
  const log = h("div.transcript", { role: "log", tabindex: 0, "aria-label": "Completion" }, placeholder);

  async function complete(generate) {
    const reply = replyView(log, h("span.muted", editor.value));
    fill(log, reply.element);
    const { text, isWhole } = await generate(reply);
    if (!text && !isWhole) fill(log, placeholder);
  }

  const { form, curl } = streamingForm(target, {
    action: "Complete",
    fields: field("Prompt", editor),
    read: () => ({ prompt: editor.value }),
    run: complete,
  });
  return [h("div.halves", form, log), curl];
}

/** A reply that grows, after any `opening`. `log` follows it, unless the user has scrolled back. */
function replyView(log, opening) {
  const words = h("span.generated");
  const figures = h("p.hint.pace", "Waiting for the first token…");
  const element = h("div.reply", { "aria-busy": "true" }, h("p", opening, words), figures);
  let [unshown, facts, frame] = ["", () => [], 0];

  function draw() {
    cancelAnimationFrame(frame);
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PX;
    words.append(printable(unshown)); // What is there stays, and so does a selection in it.
    fill(figures, format.sentence(facts().filter(Boolean).join(" · ")));
    if (follows) log.scrollTop = log.scrollHeight;
    [unshown, frame] = ["", 0];
  }

  /** Draws, and calls `latestFacts()`, once a frame, or a fast model would keep the page too busy to hear Stop. */
  function add(text, latestFacts) {
    unshown += text;
    facts = latestFacts;
    frame ||= requestAnimationFrame(draw);
  }

  function end() {
    draw();
    element.ariaBusy = null;
  }
  return { element, add, end };
}

/**
 * What both forms share. `read()` gives the request's own fields. `run(generate)` calls `generate(reply)`, which
 * sends them, streams into that view, and resolves to its `text` and whether it `isWhole`.
 */
function streamingForm({ route, info, id, ref, signal }, { action, fields, buttons, settings, read, run }) {
  const number = (attributes) => h("input", { type: "number", required: true, ...attributes });
  // The server refuses a prompt that leaves no room for them.
  const length = number({ min: 1, value: Math.min(USUAL_TOKENS, Math.ceil(info.max_tokens / 4)) });
  const temperature = number({ min: 0, max: 2, step: "any", value: USUAL_TEMPERATURE });
  const send = h("button.primary", action);
  const stop = h("button", { type: "button", disabled: true, onclick: () => asking.abort() }, "Stop");
  const outlet = h("div.outlet.stack");
  const curl = h("div.curl");
  let asking = null;

  const requestTo = (model) => ({
    model,
    ...read(),
    max_tokens: length.valueAsNumber,
    temperature: temperature.valueAsNumber,
  });
  const showCurl = () => fill(curl, curlPanel(JSON.stringify(requestTo(ref)), route));

  async function generate(reply) {
    const request = { ...requestTo(id), ...STREAMED };
    const { tick, figures } = pace();
    let [text, reason] = ["", null];
    try {
      for await (const event of api.events(route, request, AbortSignal.any([signal, asking.signal]))) {
        for (const choice of event.choices) {
          const piece = choice.text ?? choice.delta.content;
          text += piece;
          reason = choice.finish_reason;
          tick();
          reply.add(piece, figures);
        }
        if (!event.usage) continue;
        reply.add("", () => [...figures(event.usage), reason === "length" && "cut at the limit"]);
        fill(outlet, warnings(event.warnings));
      }
      return { text, isWhole: true };
    } catch (error) {
      const isStopped = error.name === "AbortError";
      reply.add("", () => [...figures(), isStopped ? "stopped" : "broken off"]);
      if (!isStopped) fill(outlet, failure(error));
      return { text, isWhole: false };
    } finally {
      reply.end();
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (asking) return;
    asking = new AbortController();
    [send.ariaDisabled, stop.disabled] = ["true", false];
    fill(outlet);
    await run(generate);
    if (document.activeElement === stop) send.focus();
    [asking, send.ariaDisabled, stop.disabled] = [null, null, true];
    showCurl();
  }

  const more = h(
    "details",
    h("summary", "Settings"),
    h(
      "div.stack",
      h(
        "div.halves",
        field(
          "Most new tokens",
          length,
          `The context holds ${format.count(info.max_tokens, "token")} in all.`,
        ),
        field("Temperature", temperature, "At 0, the likeliest token is always taken."),
      ),
      settings,
    ),
  );
  // A browser cannot point at a faulty field that is folded away.
  more.addEventListener("invalid", () => (more.open = true), true);
  const form = h(
    "form.stack",
    { onsubmit, oninput: showCurl, onkeydown: (event) => event.defaultPrevented || submitOnCtrlEnter(event) },
    fields,
    h("div.row", send, stop, buttons),
    outlet,
    more,
  );

  function reset() {
    fill(outlet);
    showCurl();
  }
  reset();
  return { form, curl, reset };
}
