// The frame around the views: routing, the status light and the theme.

import { abilities } from "./abilities.js";
import * as api from "./api.js";
import { fill, h } from "./dom.js";
import { resumeBuilds } from "./outcomes.js";
import { empty, failure } from "./parts/widgets.js";
import { poll, watchHealth } from "./pulse.js";
import { healthView } from "./views/health.js";
import { networkView } from "./views/network.js";
import { networksView } from "./views/networks.js";
import { sideBySideView } from "./views/side-by-side.js";
import { uploadView } from "./views/upload.js";

// A view takes a signal that fires when it is left, then the parts of its address, and returns its nodes.
const ROUTES = [
  [/^\/?$/, "#/", healthView],
  [/^\/networks$/, "#/networks", networksView],
  [/^\/networks\/([^/]+)$/, "#/networks", networkView],
  [/^\/networks\/([^/]+)\/beside\/([^/]+)$/, "#/networks", sideBySideView],
  [/^\/upload$/, "#/upload", uploadView],
];
const STATUS_WORDS = {
  ok: "Healthy",
  starting: "Starting",
  degraded: "Degraded",
  draining: "Shutting down",
  silent: "Not answering",
  unreachable: "Unreachable",
};
const SLOW_NETWORK =
  "The server may be building it again, as it does after an upgrade. That can take minutes.";
const THEME_ITEM = "narrowcast-theme";

const main = document.querySelector("main");
let visit = null;
let awaitsServer = false;

async function route() {
  const isFirst = !visit;
  visit?.abort();
  const { signal } = (visit = new AbortController());
  const path = location.hash.slice(1);
  const [pattern, section, view] = ROUTES.find(([candidate]) => candidate.test(path)) ?? [
    /^/,
    null,
    noSuchPage,
  ];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === section ? "page" : null;
  }
  fill(main, h("p.loading", "Loading…", view === networkView && h("span", SLOW_NETWORK)));
  awaitsServer = false;
  let content;
  try {
    if (!abilities.tasks.length) Object.assign(abilities, await api.abilities());
    content = await view(signal, ...path.match(pattern).slice(1).map(decodeURIComponent));
  } catch (error) {
    awaitsServer = error.isOutage && !signal.aborted;
    content = [
      h("h1", "This page cannot be shown"),
      failure(error),
      h("p", h("a", { href: "#/networks" }, "See all networks")),
    ];
  }
  if (signal.aborted) return;
  fill(main, content);
  document.title = `${main.querySelector("h1").textContent} · Narrowcast`;
  if (!isFirst) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

function noSuchPage() {
  return [
    h("h1", "No such page"),
    empty("Nothing lives at this address.", h("a.button", { href: "#/" }, "Go to Health")),
  ];
}

function showStatus({ health, failure }) {
  document.body.classList.toggle("may-manage", Boolean(health?.may_manage));
  if (awaitsServer && !failure) route();
  const light = document.querySelector("#status");
  const state = failure ? (failure.code === "silent" ? "silent" : "unreachable") : health.status;
  if (light.dataset.state === state) return;
  if (!failure) for (const notice of document.querySelectorAll("[data-outage]")) notice.remove();
  light.dataset.state = state;
  light.textContent = STATUS_WORDS[state] ?? state;
}

/** Choosing the system's own theme goes back to following the system. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME_ITEM) ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem(THEME_ITEM);
  else localStorage.setItem(THEME_ITEM, next);
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_ITEM) ?? "";
}

applyTheme();
document.querySelector("#theme").addEventListener("click", switchTheme);
addEventListener("hashchange", route);
watchHealth(showStatus);
route();
poll();
resumeBuilds();
