import * as api from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import {
  empty,
  networkLink,
  pageHead,
  precisionTags,
  table,
  warnings,
  weightsBar,
} from "../parts/widgets.js";

export async function networksView() {
  const { networks, unreadable } = await api.networks();
  const damage = warnings(Object.entries(unreadable).map(([id, why]) => `${id} cannot be read: ${why}`));
  const upload = h("a.button.primary", { href: "#/upload" }, "Upload a model");
  if (!networks.length) {
    return [
      pageHead("Networks"),
      damage,
      h("div.card", empty("No networks yet. Each model that you upload appears here.", upload)),
    ];
  }

  // Networks of one model stay together, so that they can be compared at a glance.
  const families = [...Map.groupBy(networks, (network) => network.source_id).values()];
  const listing = h("div.card.flush");
  const list = (text) => {
    const matches = (network) =>
      [network.network_id, format.precision(network.options), ...network.refs].some((its) =>
        its.toLowerCase().includes(text),
      );
    const rows = families.flatMap((family) =>
      family.filter(matches).map((network, index) => row(network, family, index === 0)),
    );
    fill(
      listing,
      rows.length
        ? table(["Network", "Precision", ">Weights", ">Error", ">Created", ""], rows)
        : empty("No network matches."),
    );
  };
  const oninput = (event) => list(event.target.value.trim().toLowerCase());
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search networks",
    oninput,
  });
  list("");
  return [
    pageHead(
      "Networks",
      `${format.count(networks.length, "network")} of ${format.count(families.length, "model")}`,
      search,
      upload,
    ),
    damage,
    listing,
  ];
}

function row(network, family, opensFamily) {
  const { summary, accuracy, refs } = network;
  const sibling = family.find((other) => other !== network);
  const cells = [
    [
      h(
        "div.row",
        h("a.title", { href: networkLink(network) }, refs.length ? refs.join(", ") : "Unnamed"),
        network.loaded && h("span.tag", "loaded"),
      ),
      h("div.muted.name", network.network_id),
    ],
    precisionTags(network.options),
    summary
      ? h(
          "span.measured",
          format.size(summary.weight_bytes_after),
          weightsBar(
            summary.weight_bytes_by_dtype,
            Math.max(summary.weight_bytes_before, summary.weight_bytes_after),
          ),
        )
      : format.MISSING,
    format.error(accuracy?.relative_error),
    h(
      "time",
      { datetime: network.created, title: new Date(network.created).toLocaleString() },
      format.age(network.created),
    ),
    sibling &&
      h(
        "div.row.end",
        h("a.button.small", { href: `${networkLink(network)}/beside/${sibling.network_id}` }, "Side by side"),
      ),
  ];
  return { cells, "data-continues": !opensFamily };
}
