// The files of an upload. Each stays in the list, with its role or the reason that it has none, until removed.

import { haveSameBytes } from "../contents.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { assignRoles, unused } from "../roles.js";
import { takeDrops } from "./drops.js";
import { droppedFolder, pickedFolder } from "./folder.js";
import { failure, warnings } from "./widgets.js";

const ROLES = {
  model: "Model",
  samples: "Sample",
  data: "External data",
  text: "Model's settings",
  unused: "Not used",
};

const NOTHING_READ =
  "is empty, or holds only links, which browsers do not follow. For Hugging Face's cache, use `narrowcast optimize FOLDER`";
const MOST_SAMPLES_UNFOLDED = 8;

/** Part by part, as the command line orders a folder's samples. Their order is part of a network's id. */
const byPath = ([one], [other]) => (one.replaceAll("/", "\0") < other.replaceAll("/", "\0") ? -1 : 1);

/** "sample (2).npz", if "sample.npz" is `taken`. */
function distinctLabel(path, taken) {
  let label = path;
  for (let copy = 2; taken.has(label); copy++) label = path.replace(/(\.[^./]*)?$/, ` (${copy})$1`);
  taken.add(label);
  return label;
}

async function hasTwin({ path, file, folder }, items) {
  for (const other of items)
    if (other.path === path && other.folder?.name === folder?.name && (await haveSameBytes(other.file, file)))
      return true;
  return false;
}

export function fileChooser(onChange) {
  let items = [];
  let changing = Promise.resolve();
  const opened = { samples: new WeakSet(), unused: new WeakSet() }; // Folders whose folds are open.
  const notices = h("div.stack.outlet");
  const listing = h("div.files");
  const picker = h("input.unseen", { type: "file", multiple: true, onchange: () => add([...picker.files]) });
  const folderPicker = h("input", {
    type: "file",
    hidden: true,
    webkitdirectory: true,
    "aria-label": "Model folder",
    onchange: () => {
      const picked = [...folderPicker.files];
      if (picked.length) add([], () => [pickedFolder(picked)]);
    },
  });
  const folderRow = h(
    "div.row",
    h("button.small", { type: "button", onclick: () => folderPicker.click() }, "Choose a folder…"),
    folderPicker,
    h("span.hint", "With its folder, a model takes texts or images."),
  );
  const zone = h(
    "label.drop",
    picker,
    h("strong", "Drop a model and samples here, or browse"),
    h(
      "span.muted",
      "ONNX, TFLite, a zip or a model's folder. Samples are realistic requests, on which the error is measured: " +
        ".npz, .npy or .csv files, texts in .txt or .jsonl, images, or a folder of them.",
    ),
  );

  /** Edits take turns. `edit` may give remarks for the user. */
  function change(edit) {
    changing = changing
      .then(async () => {
        const before = items;
        fill(notices, warnings((await edit()) ?? []));
        if (items === before) return;
        onChange();
        show(await assignRoles(items));
      })
      .catch((error) => {
        fill(notices, failure(error));
        if (error.code) show(new Map(items.map((item) => [item, unused("Its role is not known yet.")])));
      });
    return changing;
  }

  function add(files, readFolders = () => []) {
    picker.value = folderPicker.value = "";
    change(async () => {
      const arrivals = [
        ...files.map((file) => [file.name, [{ file, path: file.name, folder: null }]]),
        ...(await readFolders()).map((folder) => [
          folder.name,
          [...folder.files].sort(byPath).map(([path, file]) => ({ file, path, folder })),
        ]),
      ];
      const [remarks, labels] = [[], new Set(items.map(({ label }) => label))];
      for (const [name, members] of arrivals) {
        const twins = await Promise.all(members.map((member) => hasTwin(member, items)));
        if (twins.every(Boolean))
          remarks.push(`"${name}" ${members.length ? "is in the list already" : NOTHING_READ}.`);
        else
          items = [
            ...items,
            ...members.map((item) => ({ ...item, label: distinctLabel(item.path, labels) })),
          ];
      }
      return remarks;
    });
  }

  function remove(isUnwanted) {
    change(() => void (items = items.filter((item) => !isUnwanted(item))));
    picker.focus();
  }

  async function giveRole(item, role) {
    await change(() => {
      for (const other of items) if (role === "model" && other.chosenRole === role) delete other.chosenRole;
      item.chosenRole = role;
      items = [...items];
    });
    [...listing.querySelectorAll("select")]
      .find(({ ariaLabel }) => ariaLabel === `Role of ${item.label}`)
      ?.focus();
  }

  const removeButton = (label, isUnwanted) =>
    h(
      "button.quiet.icon",
      { type: "button", "aria-label": `Remove ${label}`, onclick: () => remove(isUnwanted) },
      "×",
    );

  const row = (item, { role, note, inDoubt }) =>
    h(
      "li",
      { "data-role": role },
      h("span.name", item.label),
      h("span.muted", format.size(item.file.size)),
      h(
        "select",
        { "aria-label": `Role of ${item.label}`, onchange: (event) => giveRole(item, event.target.value) },
        Object.entries(ROLES).map(([value, label]) =>
          h("option", { value, selected: value === role }, label),
        ),
      ),
      removeButton(item.label, (other) => other === item),
      note && h(inDoubt ? "div.note.poor" : "div.note.muted", note),
    );

  function show(verdicts) {
    const rows = (members) => members.map((item) => row(item, verdicts.get(item)));
    const fold = (folder, role, members, summary) => {
      const list = h("ul", opened[role].has(folder) && rows(members));
      const ontoggle = ({ target }) => {
        if (target.open === opened[role].has(folder)) return;
        opened[role][target.open ? "add" : "delete"](folder);
        fill(list, target.open && rows(members));
      };
      const attributes = { open: opened[role].has(folder), ontoggle };
      return members.length > 0 && h("details", attributes, h("summary.muted", summary), list);
    };
    const folderSection = (folder, members) => {
      const having = (role) => members.filter((item) => verdicts.get(item).role === role);
      const samples = having("samples").length > MOST_SAMPLES_UNFOLDED ? having("samples") : [];
      const others = having("unused").filter((item) => !verdicts.get(item).note);
      const folded = new Set([...samples, ...others]);
      return [
        h(
          "div.row.between",
          h("strong.folder", `${folder.name}/`),
          removeButton(`the folder ${folder.name}`, (item) => item.folder === folder),
        ),
        h("ul", rows(members.filter((item) => !folded.has(item)))),
        fold(folder, "samples", samples, format.count(samples.length, "sample")),
        fold(folder, "unused", others, `${format.count(others.length, "other file")}, not used`),
      ];
    };
    fill(
      listing,
      [...Map.groupBy(items, ({ folder }) => folder)].map(([folder, members]) =>
        h("div", folder ? folderSection(folder, members) : h("ul", rows(members))),
      ),
    );
  }

  takeDrops(zone, (transfer) => {
    const dropped = [...transfer.items].filter(({ kind }) => kind === "file");
    const { true: folders = [], false: files = [] } = Object.groupBy(dropped, (item) =>
      Boolean(item.webkitGetAsEntry()?.isDirectory),
    );
    const roots = folders.map((item) => item.webkitGetAsEntry());
    add(
      files.map((item) => item.getAsFile()),
      () => Promise.all(roots.map(droppedFolder)),
    );
  });

  /** The file parts of the request. */
  async function upload() {
    await changing;
    const verdicts = await assignRoles(items);
    show(verdicts);
    const doubt = verdicts.values().find(({ inDoubt }) => inDoubt);
    if (doubt) throw new Error(doubt.note);
    const having = (role) =>
      items
        .filter((item) => verdicts.get(item).role === role)
        .map((item) => new File([item.file], verdicts.get(item).name));
    const [model] = having("model");
    if (!model)
      throw new Error(
        items.some(({ folder }) => folder)
          ? "there is no ONNX or TFLite file. `narrowcast optimize FOLDER` can export one."
          : "choose a model file first.",
      );
    return { model, samples: having("samples"), data: having("data"), text: having("text") };
  }

  return { element: h("div.chooser", zone, folderRow, listing, notices), upload };
}
