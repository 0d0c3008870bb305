import * as api from "../api.js";
import { companions, versionsByName } from "../catalog.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import {
  besideLink,
  empty,
  listedPrecision,
  networkLink,
  pageHead,
  servedTag,
  table,
  warnings,
  weightsBar,
} from "../parts/widgets.js";

export async function networksView() {
  const { networks, unreadable } = await api.networks();
  const damage = warnings(Object.entries(unreadable).map(([id, why]) => `${id} cannot be read: ${why}`));
  const upload = h("a.button.primary.manage", { href: "#/upload" }, "Upload a model");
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
  const versions = versionsByName(networks);
  const known = new Map();
  const cells = (network) =>
    known.get(network) ?? known.set(network, row(network, networks, versions)).get(network);
  const list = (text) => {
    const matches = (network) =>
      [network.network_id, network.summary?.precision ?? "", ...network.refs].some((its) =>
        its.toLowerCase().includes(text),
      );
    const rows = families.flatMap((family) =>
      family
        .filter(matches)
        .map((network, index) => ({ cells: cells(network), "data-continues": index > 0 })),
    );
    fill(
      listing,
      rows.length
        ? table(["Network", "Precision", ">Weights", ">Error", ">Speed", ">Created", ""], rows)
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

function row(network, networks, versions) {
  const { summary, accuracy, speed, refs } = network;
  const [companion] = companions(network, networks);
  const link = (text) => h("a.title", { href: networkLink(network) }, text);
  const version = (ref) => {
    const [served, ...older] = versions.get(format.nameOf(ref));
    return [link(ref), older.length > 0 && served.ref === ref && servedTag(format.nameOf(ref))];
  };
  return [
    [
      h(
        "div.row",
        refs.length ? refs.map(version) : link("Unnamed"),
        network.loaded && h("span.tag", "loaded"),
      ),
      h("div.muted.name", network.network_id),
    ],
    listedPrecision(network),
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
    format.loss(accuracy),
    format.speed(speed),
    h(
      "time",
      { datetime: network.created, title: new Date(network.created).toLocaleString() },
      format.age(network.created),
    ),
    companion &&
      h("div.row.end", h("a.button.small", { href: besideLink(network, companion) }, "Side by side")),
  ];
}
