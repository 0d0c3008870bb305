import * as api from "../api.js";
import { fill, h } from "../dom.js";
import { build } from "../outcomes.js";
import { showComparison } from "../parts/comparison.js";
import { fileChooser } from "../parts/files.js";
import { optionFields, readOptions, readPrecision } from "../parts/options.js";
import { nameField } from "../parts/publish.js";
import { ask, attempt, card, empty, openNetwork, pageHead, reload, withProgress } from "../parts/widgets.js";
import { mayManage } from "../pulse.js";

// The page as it was left, with its files, its work and its results, until it has made its network.
let draft = null;

export async function uploadView() {
  if (!(await mayManage()))
    return [
      pageHead("Upload"),
      h("div.card", empty("This key is for inference. Uploading needs a full key.")),
    ];
  const backends = (await api.backends()).filter(({ available }) => available).map(({ id }) => id);
  return (draft ??= newDraft(backends));
}

function newDraft(backends) {
  const outlet = h("div.outlet");
  // Neither submits the form, or Enter in any field would press the first, which may publish.
  const optimizeButton = h("button.primary", { type: "button", onclick: optimize }, "Optimize");
  const compareButton = h("button", { type: "button", onclick: compare }, "Compare precisions");
  const isBusy = () => [optimizeButton, compareButton].some((button) => button.ariaDisabled === "true");
  const name = nameField(
    { placeholder: "Optional" },
    "Optimize publishes the network as this name's next version. A comparison asks first.",
  );
  let wasCompared = false;

  // What is under way, or on show, is about the files that were chosen then. It ends when they change.
  let choice = new AbortController();
  const files = fileChooser(() => {
    choice.abort();
    choice = new AbortController();
    name.offer.withdraw();
    if (!isBusy()) fill(outlet);
  });

  function discard() {
    if (draft === nodes) draft = null;
  }

  function startOver() {
    choice.abort();
    discard();
    reload();
  }

  function start(button, work) {
    if (isBusy() || !form.reportValidity()) return;
    wasCompared = button === compareButton;
    attempt(button, outlet, async () => work(await files.upload(), new FormData(form)));
  }

  function optimize() {
    start(optimizeButton, async (upload, fields) => {
      const options = { ...readPrecision(fields), ...readOptions(fields) };
      const network = await withProgress(outlet, "Build", choice.signal, (report, stop) =>
        name.offer.watch(build({ ...upload, options, ...name.parts() }, outlet, report, stop)),
      );
      discard();
      if (outlet.isConnected) openNetwork(network);
    });
  }

  function compare() {
    start(compareButton, (upload, fields) => {
      const question = { upload, options: readOptions(fields), goal: fields.get("goal") };
      const publishing = { suggestName: () => name.parts().name, onPublished: discard };
      return showComparison(outlet, question, publishing, choice.signal);
    });
  }

  /** Enter never publishes unasked. */
  function onkeydown(event) {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("input:not([type=file])")) return;
    event.preventDefault();
    const { name: published } = name.parts();
    if (wasCompared) return compare();
    if (!published || isBusy()) return optimize();
    const body = h("p.muted", `It becomes the next version of ${published}, and serves its requests.`);
    ask({ title: `Optimize, and publish as ${published}?`, body, action: "Publish" }, optimize);
  }

  const form = h(
    "form.sections",
    { onkeydown, onsubmit: (event) => event.preventDefault() },
    h(
      "div.halves",
      card("Files", null, files.element),
      card("Options", null, optionFields(backends, name.element)),
    ),
    h(
      "div.row",
      optimizeButton,
      compareButton,
      h(
        "span.muted",
        "Not sure? Compare tries every precision, and mixtures, and finds the best within your limits.",
      ),
    ),
  );
  const head = pageHead(
    "Upload",
    "Lower a model, place its layers on backends, and serve it.",
    h("button", { type: "button", onclick: startOver }, "Start over"),
  );
  const nodes = [head, form, outlet];
  return nodes;
}
