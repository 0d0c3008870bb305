// Reads folders that were picked or dropped. Each becomes a `name`, and `files`: a Map from path to file.

const MOST_FILES = 10_000;

const isHidden = (path) => /(^|\/)\./.test(path);

function checkSize({ name, files }) {
  if (files.size > MOST_FILES)
    throw new Error(
      `"${name}" holds over ${MOST_FILES.toLocaleString("en")} files. Choose the model's own folder.`,
    );
}

export function pickedFolder(picked) {
  const folder = { name: picked[0].webkitRelativePath.split("/")[0], files: new Map() };
  for (const file of picked) {
    const path = file.webkitRelativePath.slice(folder.name.length + 1);
    if (!isHidden(path)) folder.files.set(path, file);
  }
  checkSize(folder);
  return folder;
}

export async function droppedFolder(root) {
  const folder = { name: root.name, files: new Map() };
  async function read(directory, prefix) {
    const reader = directory.createReader();
    for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
      for (const entry of entries.filter(({ name }) => !isHidden(name))) {
        const path = prefix + entry.name;
        if (entry.isFile) folder.files.set(path, await new Promise((...ends) => entry.file(...ends)));
        else await read(entry, `${path}/`);
        checkSize(folder);
      }
    }
  }
  await read(root, "");
  return folder;
}
