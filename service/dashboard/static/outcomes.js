// Tells how work ended that the user did not stay to watch. A build is followed even across a reload.

import { h } from "./dom.js";
import { title } from "./format.js";
import * as jobs from "./jobs.js";
import { failure, networkLink } from "./parts/widgets.js";

// Servers under one host's path prefixes share its storage.
const ITEM_PREFIX = `narrowcast-build ${location.pathname} `;

function announce(notice) {
  const row = h(
    "div.outcome",
    { onclick: (event) => event.target.closest("a, button") && row.remove() },
    notice,
    h("button.quiet.icon", { type: "button", "aria-label": "Dismiss" }, "×"),
  );
  document.querySelector("#outcomes").append(row);
}

/** Resolves as `work` does. If `outlet` is out of view by then, says so over the page, with `link(result)`. */
export async function announcing(what, outlet, work, link) {
  try {
    const result = await work;
    if (!outlet?.isConnected) announce(h("p.notice.fine", `The ${what} has finished: `, link(result)));
    return result;
  } catch (error) {
    const { code } = error;
    // With no outlet, the job is an earlier page's, and the server keeps a job only for a while.
    if (!outlet && code === "not_found")
      announce(h("p.notice.warn", `The server no longer knows how the ${what} ended. Look under Networks.`));
    else if (!outlet?.isConnected && code !== "cancelled")
      announce(failure({ message: `the ${what} failed: ${error.message}`, code }));
    throw error;
  }
}

const announcingBuild = (subject, outlet, work) =>
  announcing(`build of "${subject}"`, outlet, work, (network) =>
    h("a", { href: networkLink(network) }, title(network)),
  );

/** As `jobs.optimize`. `outlet` is where its progress is on show. */
export function build(request, outlet, report, signal) {
  const subject = request.model?.name ?? request.name ?? request.source;
  let item = null;
  const remember = (jobId) => localStorage.setItem((item = ITEM_PREFIX + jobId), subject);
  const work = jobs.optimize(request, report, signal, remember);
  return announcingBuild(subject, outlet, work).finally(() => localStorage.removeItem(item));
}

/** Follows the builds that were under way when the page was last closed. */
export function resumeBuilds() {
  for (const [item, subject] of Object.entries(localStorage)) {
    if (!item.startsWith(ITEM_PREFIX)) continue;
    const forget = () => localStorage.removeItem(item);
    const work = jobs.resume(item.slice(ITEM_PREFIX.length));
    announcingBuild(subject, null, work).then(forget, forget);
  }
}
