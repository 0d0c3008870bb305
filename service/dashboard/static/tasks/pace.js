// How fast a streamed reply comes, as the browser sees it.

import * as format from "../format.js";

// Over less time than this, the gaps between chunks say more about buffers than about the model.
const SHORTEST_SPAN_MS = 100;

/** Its clock starts now. Call `tick()` for each chunk that has a choice. */
export function pace() {
  const start = performance.now();
  let [first, last, chunks] = [0, 0, 0];

  function tick() {
    last = performance.now();
    if (!chunks++) first = last;
  }

  /** Only the last event has `usage`. Until then chunks are counted, and one may hold several tokens. */
  function figures(usage) {
    if (!chunks) return [];
    const tokens = usage?.completion_tokens ?? chunks;
    const about = usage ? "" : "about ";
    const perMs = last - first < SHORTEST_SPAN_MS ? tokens / (last - start) : (tokens - 1) / (last - first);
    const cached = usage?.prompt_tokens_details.cached_tokens;
    return [
      tokens > 1 && `${about}${format.number(1000 * perMs)}\u00a0tokens/s`,
      `first token in ${format.time(first - start)}`,
      about + format.count(tokens, "token"),
      cached > 0 && `${format.count(cached, "prompt token")} reused`,
    ].filter(Boolean);
  }

  return { tick, figures };
}
