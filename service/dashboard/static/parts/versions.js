// A name's versions, and the questions before a version is retired or a network deleted.

import * as api from "../api.js";
import { versionsByName } from "../catalog.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { replaceOffer } from "./publish.js";
import {
  actionButton,
  ask,
  card,
  listedPrecision,
  networkLink,
  openNetwork,
  servedTag,
  table,
} from "./widgets.js";

/** Where requests will go without the versions `refs`, by what the server has now. */
async function effectOfRetiring(refs) {
  const versions = versionsByName((await api.networks()).networks);
  const effects = [...Map.groupBy(refs, format.nameOf)].map(([name, retired]) => {
    const live = (versions.get(name) ?? []).map(({ ref }) => ref);
    const next = live.find((ref) => !retired.includes(ref));
    if (!next) return `This is the last version of ${name}, so requests for ${name} then fail.`;
    if (next !== live[0]) return `Requests for ${name} then go to ${next}.`;
    return `Requests for ${retired.join(", ")} then fail, and those for ${name} stay with ${next}.`;
  });
  return effects.join(" ");
}

/** `work(replace)` runs only if the effect that the user read still holds when they confirm. */
async function askToRetire(refs, { title, action, consequence }, work) {
  const effect = h("strong", await effectOfRetiring(refs));
  const offer = replaceOffer();
  const body = [h("p", effect, " ", h("span.muted", consequence)), offer.element];
  ask({ title, body, action, danger: true }, async () => {
    const current = await effectOfRetiring(refs);
    if (current === effect.textContent) return offer.watch(work(offer.isTaken()));
    effect.textContent = current;
    offer.withdraw();
    throw new Error("the versions have changed meanwhile, so nothing was done. Read the effect again.");
  });
}

export function deleteButton(network, outlet) {
  const { network_id: id, refs } = network;
  const retires = refs.length ? `retires ${refs.join(", ")}, and ` : "";
  const question = {
    title: `Delete ${format.title(network)}?`,
    action: "Delete",
    consequence: `This ${retires}removes the network with its upload. It cannot be undone.`,
  };
  return actionButton("button.small.danger.manage", "Delete…", outlet, () =>
    askToRetire(refs, question, async (replace) => {
      await api.remove(id, refs, replace);
      if (outlet.isConnected) location.hash = "#/networks";
    }),
  );
}

export function versionsCard(name, versions, shown) {
  const outlet = h("div.outlet");
  function retireButton(ref) {
    const question = {
      title: `Retire ${ref}?`,
      action: "Retire",
      consequence: "The network stays stored, and the number is never used again.",
    };
    const button = actionButton("button.small.manage", "Retire…", outlet, () =>
      askToRetire([ref], question, async (replace) => {
        await api.retire(ref, replace);
        if (outlet.isConnected) openNetwork(shown);
      }),
    );
    button.ariaLabel = `Retire ${ref}`;
    return button;
  }
  const row = ({ ref, network }, index) => [
    h(
      "div.row",
      network.network_id === shown.network_id
        ? h("strong", ref)
        : h("a", { href: networkLink(network) }, ref),
      index === 0 && servedTag(name),
    ),
    listedPrecision(network),
    format.loss(network.accuracy),
    format.speed(network.speed),
    h("div.row.end", retireButton(ref)),
  ];
  return card(
    `Versions of ${name}`,
    null,
    table(["Version", "Precision", ">Error", ">Speed", ""], versions.map(row)),
    outlet,
  );
}
