// How each task's reply is shown. `head(index)` stands for an input: its text, or its picture.

import { h } from "../dom.js";
import * as format from "../format.js";
import { ranking, table } from "../parts/widgets.js";

const NUMBERS_SHOWN = 3;
const LABELS_SHOWN = 5;
const WEIGHTS_SHOWN = 8;
const TOKENS_SHOWN = 40;
const LONGEST_JSON = 20_000;
const GOLDEN_ANGLE = 137.5; // Hues that step by it stay apart, however many there are.

const dot = (one, other) => one.reduce((total, value, index) => total + value * other[index], 0);
const cosine = (one, other) => dot(one, other) / Math.sqrt(dot(one, one) * dot(other, other));
const score = (value) => (Number.isFinite(value) ? value.toFixed(4) : format.MISSING);
const isTiny = (value) => value > 0 && value < 1e-4; // Four decimals would show these as a tie.
const scores = (rows, whole = 1) =>
  ranking(
    rows.map(([label, value]) => [
      label,
      Math.max(value, 0) / whole,
      isTiny(value) ? format.error(value) : score(value),
    ]),
  );
const firstNumbers = (vector) => `${vector.slice(0, NUMBERS_SHOWN).map(score).join(", ")}, …`;
const highestFirst = (a, b) => b[1] - a[1];

/** Each input beside the one that is most like it. The closest pair of all is marked. */
export function vectors({ data }, { head }) {
  const nearest = data.map(({ embedding }, own) =>
    data
      .map((other, index) => ({ index, likeness: cosine(embedding, other.embedding) }))
      .reduce(
        (best, other) => (other.index === own || best?.likeness >= other.likeness ? best : other),
        null,
      ),
  );
  const closest = data.length > 2 ? Math.max(...nearest.map(({ likeness }) => likeness)) : null;
  const row = ({ embedding }, own) => {
    const { index, likeness } = nearest[own] ?? {};
    const isClosest = likeness === closest;
    const cells = [
      h("span.muted", `#${own + 1}`),
      [head(own), h("div.muted.name", firstNumbers(embedding))],
      index === undefined ? format.MISSING : `#${index + 1}`,
      h(isClosest ? "strong.good" : "span", score(likeness)),
    ];
    return { cells, "data-best": isClosest };
  };
  return [
    table(["", "Input and vector", ">Most like", ">Cosine"], data.map(row)),
    closest !== null && h("p.hint", "The closest pair is marked."),
  ];
}

export const relevance = ({ results }, { request }) =>
  h("div.result", scores(results.map((result) => [request.documents[result.index], result.relevance_score])));

export const classes = ({ data }, { head }) =>
  data.map((item) =>
    h(
      "div.result",
      head(item.index),
      scores(Object.entries(item.scores).sort(highestFirst).slice(0, LABELS_SHOWN)),
    ),
  );

/** The text, with its entities marked in it. */
export function entities({ data: [{ entities: found }] }, { request }) {
  const letters = [...request.input]; // The server counts code points, and a string's indices do not.
  const labels = [...new Set(found.map(({ label }) => label))].sort();
  const marked = [];
  let done = 0;
  for (const { label, score: sureness, start, end } of found) {
    const from = Math.max(start, done); // Tokens may share a character.
    const attributes = {
      "--hue": 230 + GOLDEN_ANGLE * labels.indexOf(label),
      title: `Score ${score(sureness)}`,
    };
    marked.push(
      letters.slice(done, from).join(""),
      h("mark", attributes, letters.slice(from, end).join(""), h("small", label)),
    );
    done = Math.max(done, end);
  }
  const row = ({ text, label, score: sureness }) => [text, label, score(sureness)];
  return [
    h("p.marked", marked, letters.slice(done).join("")),
    found.length ? table(["Entity", "Label", ">Score"], found.map(row)) : h("p.muted", "It has no entities."),
  ];
}

/** The heaviest weights. The server spells only the tokens that a text holds. */
export function sparseVectors({ data }, { head, tokens }) {
  const words = new Map(tokens.flat().map(({ id, text }) => [id, text]));
  return data.map(({ index, indices, values }) => {
    const weights = indices.map((id, at) => [
      words.has(id) ? `${words.get(id)} (${id})` : `Token ${id}`,
      values[at],
    ]);
    weights.sort(highestFirst);
    return h(
      "div.result",
      head(index),
      scores(weights.slice(0, WEIGHTS_SHOWN), weights[0]?.[1]),
      h("span.hint", `${format.count(indices.length, "weight")} above zero.`),
    );
  });
}

export const tokenVectors = ({ data }, { head, tokens }) =>
  data.map(({ index, vectors: rows }) => {
    // Tokens of a text that was cut cannot be told by their places.
    const words = tokens[index].length === rows.length ? tokens[index] : [];
    const row = (vector, at) => [words[at]?.text ?? `#${at + 1}`, h("code.muted", firstNumbers(vector))];
    return h(
      "div.result",
      head(index),
      table(["Token", "Vector"], rows.slice(0, TOKENS_SHOWN).map(row)),
      rows.length > TOKENS_SHOWN &&
        h("span.hint", `The first ${TOKENS_SHOWN} of ${format.count(rows.length, "token")}.`),
    );
  });

/** The task's own fields, without those that every reply has. */
export function json({ model, network_id, usage, timing, warnings, ...own }) {
  const text = JSON.stringify(own, null, 2);
  const shown = text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}…` : text;
  return h("pre", { tabindex: 0, role: "group", "aria-label": "Reply" }, shown);
}
