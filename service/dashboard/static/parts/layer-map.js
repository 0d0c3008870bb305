// Every layer as a cell, in execution order: filled with its dtype's colour, and underlined with its backend's.

import { h } from "../dom.js";

const CONVERTER = /^ConvertFp32To|^Convert.+ToFp32$/;
const DENSITIES = [
  [32, "named"],
  [150, "large"],
  [400, "lettered"],
  [2500, "small"],
  [Infinity, "tiny"],
];
const SHORT_NAMES = {
  Conv: "Cv",
  Concat: "Ct",
  Cast: "Cs",
  Relu: "Rl",
  Reshape: "Rs",
  Softmax: "Sm",
  Squeeze: "Sq",
};
const CONVERTED = { float16: "fp16", bfloat16: "bf16", float32: "fp32" };

export const isConverter = (layer) => CONVERTER.test(layer.op);

/** Converters and copies between devices follow from where the model's own layers run. */
export const isOfTheModel = (layer) => !isConverter(layer) && layer.op !== "MemCopy";

/** The narrowest type that a layer computes with: its weights', if those were lowered. */
export function shownDtype(layer) {
  return layer.weight_dtype && layer.weight_dtype !== "float32" ? layer.weight_dtype : layer.dtype;
}

function initials(op) {
  if (Object.hasOwn(SHORT_NAMES, op)) return SHORT_NAMES[op];
  const capitals = op.replace(/[^A-Z]/g, "");
  return (capitals.length > 1 ? capitals : op).slice(0, 2);
}

function cellText(layer, density) {
  if (density === "named")
    return isConverter(layer) ? `→ ${CONVERTED[layer.output_dtype] ?? layer.output_dtype}` : layer.op;
  return ["large", "lettered"].includes(density) && !isConverter(layer) ? initials(layer.op) : "";
}

let maps = 0;

/** With `onSelect` it is a list box; `onPoint` then hears of the layer under the pointer. `crowd` sets the cells' size. */
export function layerMap(layers, { onSelect, onPoint, crowd = layers.length } = {}) {
  const prefix = `map${maps++}-`;
  const [, density] = DENSITIES.find(([most]) => crowd <= most);
  const cells = layers.map((layer, index) =>
    h(
      isConverter(layer) ? "div.cell.converter" : "div.cell",
      {
        id: prefix + index,
        role: onSelect && "option",
        [onSelect ? "aria-label" : "title"]:
          `${layer.name}: ${layer.op}, ${shownDtype(layer)} on ${layer.backend}`,
        "data-index": index,
        "data-dtype": isConverter(layer) ? layer.output_dtype : shownDtype(layer),
        "data-backend": layer.backend,
        "data-reason": Boolean(layer.reason),
      },
      h("span", cellText(layer, density)),
    ),
  );
  const element = h(
    "div.map",
    { "data-density": density, role: "img", "aria-label": "Map of the layers" },
    cells,
  );
  let selected = null;

  function select(index) {
    if (selected !== null) cells[selected].ariaSelected = null;
    selected = index;
    if (index === null) return element.removeAttribute("aria-activedescendant");
    cells[index].ariaSelected = "true";
    element.setAttribute("aria-activedescendant", cells[index].id);
  }

  /** The cell nearest to the selected one in the row above or below. */
  function across(step) {
    const { offsetTop: top, offsetLeft: left } = cells[selected];
    const start = cells[step > 0 ? "find" : "findLast"]((cell) => Math.sign(cell.offsetTop - top) === step);
    if (!start) return selected;
    const distance = (cell) => Math.abs(cell.offsetLeft - left);
    const row = cells.filter((cell) => cell.offsetTop === start.offsetTop);
    return cells.indexOf(row.reduce((best, cell) => (distance(cell) < distance(best) ? cell : best)));
  }

  const moves = {
    ArrowLeft: () => Math.max(selected - 1, 0),
    ArrowRight: () => Math.min(selected + 1, cells.length - 1),
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
    Home: () => 0,
    End: () => cells.length - 1,
    Escape: () => null,
  };

  if (onSelect) {
    const indexOf = (event) => (event.target.dataset.index ? Number(event.target.dataset.index) : null);
    Object.assign(element, { role: "listbox", tabIndex: 0 });
    element.addEventListener("click", (event) =>
      onSelect(indexOf(event) === selected ? null : indexOf(event)),
    );
    element.addEventListener("pointerover", (event) => indexOf(event) !== null && onPoint(indexOf(event)));
    element.addEventListener("pointerleave", () => onPoint(null));
    element.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
      event.preventDefault();
      onSelect(selected === null && event.key.startsWith("Arrow") ? 0 : moves[event.key]());
      cells[selected]?.scrollIntoView({ block: "nearest" });
    });
  }

  return {
    element,
    select,
    /** Gives `className` to the cells whose index passes `test`, and takes it from the rest. */
    mark: (className, test) => cells.forEach((cell, index) => cell.classList.toggle(className, test(index))),
    heat: (fractionOf) => cells.forEach((cell, index) => cell.style.setProperty("--heat", fractionOf(index))),
  };
}
