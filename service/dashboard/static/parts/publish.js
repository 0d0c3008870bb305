// Giving a network a name, which sends that name's requests to it.

import { h } from "../dom.js";
import { LABELS } from "../format.js";
import { ask, field, openNetwork, progress } from "./widgets.js";

/** A checkbox that appears once the server has refused to move a name to another task or vector space. */
export function replaceOffer() {
  const box = h("input", { type: "checkbox" });
  const element = h("label.check", { hidden: true }, box, `${LABELS.replace}, though its clients may break`);
  return {
    element,
    isTaken: () => box.checked,
    withdraw: () => ([element.hidden, box.checked] = [true, false]),
    watch: (work) =>
      work.catch((error) => {
        if (error.code === "meaning_changed") element.hidden = false;
        throw error;
      }),
  };
}

/** `parts()` gives a request's `name` and `replace`. Work that uses them goes through `offer.watch`. */
export function nameField(attributes, hint) {
  const offer = replaceOffer();
  const input = h("input", {
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,62}",
    title: "Up to 63 letters, digits, dots, dashes and underscores, beginning with a letter or digit",
    autocomplete: "off",
    spellcheck: "false",
    oninput: offer.withdraw,
    ...attributes,
  });
  return {
    element: h("div.stack", field("Name", input, hint), offer.element),
    parts: () => ({ name: input.value, replace: offer.isTaken() }),
    offer,
  };
}

/**
 * Asks for a name, and opens the network that `publish(parts, outlet, report, signal)` gives it to.
 * Publishing that `builds` shows its progress, and can be cancelled.
 */
export function askToPublish({ what, suggestedName, builds = false }, publish) {
  const name = nameField({ required: true, value: suggestedName });
  const { element: meter, report } = progress("Build");
  meter.hidden = true;
  const body = [
    h("p.muted", "It becomes the name's next version, and serves that name's requests from then on."),
    name.element,
    meter,
  ];
  ask({ title: `Publish ${what}`, body, action: "Publish", canStop: builds }, async (signal) => {
    meter.hidden = !builds;
    const work = publish(name.parts(), meter, report, signal);
    const network = await name.offer.watch(work).finally(() => (meter.hidden = true));
    if (meter.isConnected) openNetwork(network);
  });
}
