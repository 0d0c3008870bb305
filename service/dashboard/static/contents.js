// What the page must know of a chosen file's bytes. Files are read in pieces, since a model may be gigabytes.

const PIECE_BYTES = 2 ** 23;
const LONGEST_LOCATION = 1024;
// ONNX stores a tensor's external file as this key, the tag of its value, a varint length, and the path.
const LOCATION_KEY = new TextEncoder().encode("\n\x08location\x12");

const piece = async (file, start, extra = 0) =>
  new Uint8Array(await file.slice(start, start + PIECE_BYTES + extra).arrayBuffer());

export async function haveSameBytes(a, b) {
  if (a.size !== b.size) return false;
  for (let start = 0; start < a.size; start += PIECE_BYTES) {
    const [one, other] = await Promise.all([piece(a, start), piece(b, start)]);
    if (one.some((byte, index) => byte !== other[index])) return false;
  }
  return true;
}

async function findLocations(model) {
  const found = new Set();
  for (let start = 0; start < model.size; start += PIECE_BYTES) {
    const bytes = await piece(model, start, LOCATION_KEY.length + 2 + LONGEST_LOCATION);
    for (let at = -1; (at = bytes.indexOf(LOCATION_KEY[0], at + 1)) >= 0 && at < PIECE_BYTES;) {
      if (!LOCATION_KEY.every((byte, index) => bytes[at + index] === byte)) continue;
      let from = at + LOCATION_KEY.length;
      let length = bytes[from++];
      if (length >= 128) length += 128 * (bytes[from++] - 1);
      const path = new TextDecoder().decode(bytes.subarray(from, from + length));
      found.add(path.replaceAll("\\", "/").replace(/^(\.\/)+/, ""));
    }
  }
  return [...found];
}

const locations = new WeakMap();

/** The paths, from the model's own folder, of the external data that it names. */
export function dataLocations(model) {
  if (!locations.has(model)) locations.set(model, findLocations(model));
  return locations.get(model);
}
