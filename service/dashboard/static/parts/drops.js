// Files may be dropped anywhere on the page: a near miss would otherwise make the browser leave it.

const takers = new WeakMap();

/** While `zone` is on show, `onDrop` gets the DataTransfer of each drop. */
export function takeDrops(zone, onDrop) {
  takers.set(zone, onDrop);
}

function onDrag(event) {
  const zone = document.querySelector(".drop");
  if (!takers.has(zone) || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  zone.classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") takers.get(zone)(event.dataTransfer);
}

for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
