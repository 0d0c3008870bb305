// Elements are built from nodes and never from markup, so a name from a model can only ever be text.

const SVG_TAGS = new Set(["svg", "path", "line"]);
// Control characters and changes of writing direction would hide or reorder the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** A character as JSON would escape it. */
export const escaped = (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;

export const printable = (text) => text.replace(UNPRINTABLE, escaped);

/** `h("a.button", {href, onclick}, "text", child)`. Attributes are optional; absent children are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child == null || child === false || child === "") continue;
    fragment.append(typeof child === "string" ? printable(child) : child);
  }
  element.replaceChildren(fragment);
  return element;
}

/** Like `fill`, but an unchanged element keeps its focus and selection. */
export function refresh(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

export function download(blob, name) {
  const link = h("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
