// Which inputs of two networks are the same thing, though their names and dtypes differ, as they do
// between a model's float32 file and its quantized one.

const INTEGER_RANGES = { int8: [-128, 127], uint8: [0, 255], int16: [-32768, 32767] };

function kindOf({ dtype, quantization }) {
  if (quantization || /^b?float/.test(dtype)) return "real";
  return /^u?int/.test(dtype) ? "integer" : dtype;
}

function areAlike(a, b) {
  if (kindOf(a) !== kindOf(b)) return false;
  if (!a.shape || !b.shape) return true;
  const agree = (one, other) => typeof one !== "number" || typeof other !== "number" || one === other;
  return a.shape.length === b.shape.length && a.shape.every((size, axis) => agree(size, b.shape[axis]));
}

/** For each of `ports`, its like among `others`: by name if it can be, else by order. Null if one has none. */
export function matchPorts(ports, others) {
  if (ports.length !== others.length) return null;
  const named = ports.map((port) =>
    others.find((other) => other.name === port.name && areAlike(port, other)),
  );
  const free = new Set(others.filter((other) => !named.includes(other)));
  const matches = ports.map((port, index) => {
    const match = named[index] ?? free.values().find((other) => areAlike(port, other));
    free.delete(match);
    return match;
  });
  return matches.every(Boolean) ? matches : null;
}

/** A `feed` for the network `from`, in the names and dtypes of `to`. */
export function translateFeed(feed, from, to) {
  const matches = matchPorts(from.inputs, to.inputs);
  return new Map(
    [...feed].map(([name, text]) => {
      const index = from.inputs.findIndex((input) => input.name === name);
      return [matches[index].name, requantized(text, from.inputs[index], matches[index])];
    }),
  );
}

function requantized(text, from, to) {
  if (!from.quantization && !to.quantization) return text;
  const real = (value) =>
    from.quantization ? from.quantization.scale * (value - from.quantization.zero_point) : value;
  const stored = (value) => {
    if (!to.quantization) return value;
    const [least, most] = INTEGER_RANGES[to.dtype] ?? [-Infinity, Infinity];
    const rounded = Math.round(value / to.quantization.scale) + to.quantization.zero_point;
    return Math.min(Math.max(rounded, least), most);
  };
  const convert = (value) => (Array.isArray(value) ? value.map(convert) : stored(real(value)));
  return JSON.stringify(convert(JSON.parse(text)));
}
