// The form for each task that the server lists. A task with no entry here gets its example as JSON to edit.

import * as format from "../format.js";
import * as answers from "./answers.js";
import {
  choiceControl,
  imagesControl,
  jsonControl,
  labelsControl,
  passageControl,
  promptControl,
  textsControl,
  truncateControl,
} from "./controls.js";
import { chatPanel, completionPanel } from "./generation.js";

const QUERY = "I was billed twice";
const TEXTS = [
  "If you were billed twice, we refund one payment.",
  "What a wonderful day!",
  "The parcel never came.",
];
const LABELS = ["billing", "delivery", "praise"];
const PASSAGE = "Ada Lovelace met Charles Babbage in London, and wrote for the Royal Society.";
const AGGREGATIONS = {
  "": "By each word's first token",
  average: "By its tokens' average",
  max: "By its surest token",
  simple: "Token by token",
  none: "Token by token, not joined",
};

const inputs = (info, examples, ...forTexts) =>
  info.modality === "image"
    ? [imagesControl()]
    : [textsControl("input", examples), ...forTexts, truncateControl(info)];

const describeVector = ({ size, pooling, normalized }) =>
  [format.count(size, "number"), pooling && `${pooling} pooling`, normalized && "normalised"]
    .filter(Boolean)
    .join(", ");

/**
 * `controls(info)` make the request. `show(reply, {request, head, tokens})` gives the
 * answer's nodes, and has `tokens` only if the form `needsTokens`. A form that streams makes its whole `panel`.
 */
const FORMS = {
  chat: { title: "Chat", panel: chatPanel },
  complete: { title: "Completion", panel: completionPanel },
  embed: {
    title: "Vectors",
    action: "Embed",
    gives: describeVector,
    controls: (info) => inputs(info, [QUERY, ...TEXTS], promptControl(info)),
    show: answers.vectors,
  },
  embed_sparse: {
    title: "Sparse vectors",
    action: "Embed",
    gives: ({ size }) => `a weight for each of ${format.count(size, "token")}`,
    controls: (info) => inputs(info, [QUERY], promptControl(info)),
    needsTokens: true,
    show: answers.sparseVectors,
  },
  embed_tokens: {
    title: "Token vectors",
    action: "Embed",
    gives: () => "a vector for each token",
    controls: (info) => inputs(info, [QUERY], promptControl(info)),
    needsTokens: true,
    show: answers.tokenVectors,
  },
  rerank: {
    title: "Ranking",
    action: "Rerank",
    gives: () => "a score for each text",
    controls: (info) => [
      passageControl("query", "Query", QUERY, 1),
      textsControl("documents", TEXTS),
      truncateControl(info),
    ],
    show: answers.relevance,
  },
  classify: {
    title: "Labels",
    action: "Classify",
    gives: ({ size, entailment }) =>
      entailment === null ? format.count(size, "score") : "a score for each label",
    controls: (info) =>
      inputs(info, [QUERY, ...TEXTS], ...(info.entailment === null ? [] : [labelsControl(LABELS)])),
    show: answers.classes,
  },
  entities: {
    title: "Entities",
    action: "Find entities",
    controls: () => [
      passageControl("input", "Text", PASSAGE, 5),
      choiceControl("aggregation", "Label words", AGGREGATIONS),
    ],
    show: answers.entities,
  },
};

/** `task` is an entry of GET /tasks. */
export const formFor = (task) =>
  Object.hasOwn(FORMS, task.name)
    ? FORMS[task.name]
    : { title: task.name, action: "Send", controls: () => [jsonControl(task.example)], show: answers.json };
