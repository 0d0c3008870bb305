// The part that each chosen file has in an upload. It follows from the whole list, and never from its order.
//
// An item has a `file`, a `label` for the user, a `path` in its `folder` (null if it came alone), and any
// `chosenRole`. Its verdict has a `role`, the `name` to send it by, and perhaps a `note`. A verdict that is
// `inDoubt` needs the user's decision.

import * as api from "./api.js";
import { dataLocations } from "./contents.js";

const MODEL = /\.(onnx|tflite|zip)$/i;
const ARRAYS = /\.np[yz]$/i;
const EXAMPLES = /\.(txt|tsv|csv|jsonl|jpe?g|png|webp)$/i;
const PAPERWORK = /(^|\/)(readme\.|licen[cs]e\.|~\$)[^/]*$/i;
const STRUCTURE = /(^|\/)(modules|config)\.json$/;
const LARGEST_STRUCTURE_BYTES = 2 ** 20;
const TABLE = /\.(json|xlsx?|parquet)$/i;

export const unused = (note, inDoubt = false) => ({ role: "unused", note, inDoubt });

/** The server says which of a folder's files it wants. */
async function askServer(items, model) {
  const telling = items.filter(
    ({ path, file }) => STRUCTURE.test(path) && file.size <= LARGEST_STRUCTURE_BYTES,
  );
  const contents = await Promise.all(telling.map(async ({ path, file }) => [path, await file.text()]));
  return api.chooseFiles({
    paths: items.map(({ path }) => path),
    contents: Object.fromEntries(contents),
    model,
  });
}

/** A model that the user named comes first, then one that came alone, then each folder's own. */
async function modelCandidates(items, inFolders) {
  const named = items.filter(({ chosenRole }) => chosenRole === "model");
  const alone = items.filter(({ chosenRole, folder, path }) => !chosenRole && !folder && MODEL.test(path));
  if (named.length || alone.length) return named.length ? named : alone;
  return inFolders.flatMap(({ members, choice }) =>
    members.filter(({ path }) => choice.models.includes(path)),
  );
}

/** A Map from each item to its verdict. */
export async function assignRoles(items) {
  const verdicts = new Map();
  const isOpenTo = (item, role) => !verdicts.has(item) && (item.chosenRole ?? role) === role;
  const wanted = items.filter(({ chosenRole }) => chosenRole !== "unused");
  const groups = Map.groupBy(wanted, ({ folder }) => folder);
  const alone = groups.get(null) ?? [];
  groups.delete(null);
  const folders = await Promise.all(
    groups.values().map(async (members) => ({ members, choice: await askServer(members) })),
  );
  const ofModels = folders.filter(({ choice }) =>
    [choice.models, choice.tokenizer, Object.keys(choice.text)].some(({ length }) => length),
  );

  /** Gives the place `name` to the one item that can have it. One that came alone outranks a folder's. */
  function award(role, name, candidates) {
    const open = candidates.filter((item) => isOpenTo(item, role));
    const rivals = open.some(({ folder }) => !folder) ? open.filter(({ folder }) => !folder) : open;
    const doubt = `${rivals.length} files could be ${role === "model" ? "the model" : `"${name}"`}`;
    for (const item of rivals)
      verdicts.set(
        item,
        rivals.length > 1
          ? unused(`${doubt}. Keep one${role === "model" ? ", or give it that role" : ""}.`, true)
          : { role, name: name ?? item.file.name },
      );
    return rivals.length === 1 ? rivals[0] : null;
  }

  const model = award("model", null, await modelCandidates(wanted, ofModels));
  const home = model?.folder ? groups.get(model.folder) : ofModels.flatMap(({ members }) => members);
  const beside = [...alone, ...home];
  const choice = await askServer(
    beside,
    model?.folder && !/\.zip$/i.test(model.path) ? model.path : undefined,
  );
  for (const [name, path] of Object.entries(choice.text))
    award(
      "text",
      name,
      beside.filter((item) => item.path === path),
    );

  const directory = model?.path.replace(/[^/]*$/, "");
  for (const location of model ? await dataLocations(model.file) : []) {
    const isIt = ({ folder, path }) => path === (folder ? directory + location : location.split("/").at(-1));
    award("data", location, beside.filter(isIt));
  }

  const modelsFiles = new Set(ofModels.flatMap(({ members }) => members));
  const tokenizer = new Set(beside.filter(({ path }) => choice.tokenizer.includes(path)));
  for (const item of items.filter((item) => !verdicts.has(item))) {
    verdicts.set(
      item,
      tokenizer.has(item) && !item.chosenRole
        ? unused(tokenizerNote(choice))
        : verdictByName(item, model, modelsFiles.has(item)),
    );
  }
  return verdicts;
}

const tokenizerNote = ({ text }) =>
  text["tokenizer.json"]
    ? "Part of the tokenizer, and not needed beside tokenizer.json."
    : "Part of a tokenizer. Without a tokenizer.json, the network will take only tensors.";

function verdictByName({ chosenRole, label, path, folder }, model, isInModelsFolder) {
  if (chosenRole) return { role: chosenRole, name: chosenRole === "samples" ? label : path };
  // A model's folder has label lists, figures and training logs, which must not calibrate it.
  const mayBeSamples = (!isInModelsFolder || /sample/i.test(path)) && !PAPERWORK.test(path);
  if (ARRAYS.test(path) || (EXAMPLES.test(path) && mayBeSamples)) return { role: "samples", name: label };
  if (folder) return unused();
  if (model && MODEL.test(path)) return unused(`An upload has one model, and that is "${model.label}".`);
  if (TABLE.test(path))
    return unused("Samples are .npz, .npy, .csv, .tsv, .txt, .jsonl, JPEG, PNG or WebP files.");
  return unused(
    `It is no model or sample, and ${model ? `"${model.label}" does not name it` : "no model names it yet"}.`,
  );
}
