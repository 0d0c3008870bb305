// Reads .npy and .npz files as `{dtype, shape, data}`, with flat row-major data.

const NPY_MAGIC = "\x93NUMPY";
const ZIP_END = 0x06054b50;
const ZIP64 = 0xffffffff;

const ELEMENTS = {
  b1: ["bool", (view, at) => view.getUint8(at) !== 0],
  i1: ["int8", (view, at) => view.getInt8(at)],
  u1: ["uint8", (view, at) => view.getUint8(at)],
  i2: ["int16", (view, at, little) => view.getInt16(at, little)],
  u2: ["uint16", (view, at, little) => view.getUint16(at, little)],
  i4: ["int32", (view, at, little) => view.getInt32(at, little)],
  u4: ["uint32", (view, at, little) => view.getUint32(at, little)],
  i8: ["int64", (view, at, little) => view.getBigInt64(at, little)],
  u8: ["uint64", (view, at, little) => view.getBigUint64(at, little)],
  f2: ["float16", (view, at, little) => widenHalf(view.getUint16(at, little))],
  f4: ["float32", (view, at, little) => view.getFloat32(at, little)],
  f8: ["float64", (view, at, little) => view.getFloat64(at, little)],
};

const latin1 = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");

/** "npy", "npz" (or any other zip), or null. */
export async function numpyKind(blob) {
  const head = latin1(new Uint8Array(await blob.slice(0, NPY_MAGIC.length).arrayBuffer()));
  return head === NPY_MAGIC ? "npy" : head.startsWith("PK") ? "npz" : null;
}

/** A Map by name. An .npy file's one array has the name `unnamed`. */
export async function readArrays(blob, unnamed) {
  try {
    if ((await numpyKind(blob)) === "npy") return new Map([[unnamed, await readNpy(blob)]]);
    const arrays = new Map();
    for (const entry of await zipEntries(blob)) {
      arrays.set(entry.name.replace(/\.npy$/, ""), await readNpy(await entry.read()));
    }
    return arrays;
  } catch (error) {
    if (error instanceof RangeError || error instanceof TypeError)
      throw new Error("the NumPy file is cut short or damaged.");
    throw error;
  }
}

/** Each has a `name`, and `read()` for its Blob. */
export async function zipEntries(blob) {
  const buffer = await blob.arrayBuffer();
  const view = new DataView(buffer);
  const short = (at) => view.getUint16(at, true);
  const long = (at) => view.getUint32(at, true);
  let end = buffer.byteLength - 22;
  while (long(end) !== ZIP_END) end--;
  const entries = [];
  for (let left = short(end + 10), at = long(end + 16); left > 0; left--) {
    const [isDeflated, length, header] = [short(at + 10) === 8, long(at + 20), long(at + 42)];
    if (length === ZIP64 || header === ZIP64) throw new Error("the file is too large for a browser.");
    const start = header + 30 + short(header + 26) + short(header + 28);
    const stored = blob.slice(start, start + length);
    entries.push({
      name: new TextDecoder().decode(new Uint8Array(buffer, at + 46, short(at + 28))),
      read: async () =>
        isDeflated
          ? new Response(stored.stream().pipeThrough(new DecompressionStream("deflate-raw"))).blob()
          : stored,
    });
    at += 46 + short(at + 28) + short(at + 30) + short(at + 32);
  }
  return entries;
}

async function readNpy(blob) {
  const buffer = await blob.arrayBuffer();
  const view = new DataView(buffer);
  const [headerStart, headerLength] =
    view.getUint8(6) === 1 ? [10, view.getUint16(8, true)] : [12, view.getUint32(8, true)];
  const header = latin1(new Uint8Array(buffer, headerStart, headerLength));
  const [, order, kind, width] = header.match(/'descr':\s*'([<>|=])([a-zA-Z])(\d*)'/);
  const shape =
    header
      .match(/'shape':\s*\(([^)]*)\)/)[1]
      .match(/\d+/g)
      ?.map(Number) ?? [];
  const stride = kind === "U" ? 4 * width : Number(width);
  const [dtype, read] = "US".includes(kind)
    ? ["string", stringReader(kind, stride)]
    : (ELEMENTS[kind + width] ?? []);
  if (!read) throw new Error(`the page cannot read NumPy's dtype "${kind}${width}".`);

  const start = headerStart + headerLength;
  const length = shape.reduce((product, size) => product * size, 1);
  if (start + length * stride > buffer.byteLength) throw new RangeError();
  const place = /'fortran_order':\s*True/.test(header)
    ? (index) => columnMajor(index, shape)
    : (index) => index;
  const data = Array.from({ length }, (_, index) => read(view, start + place(index) * stride, order !== ">"));
  return { dtype, shape, data };
}

function stringReader(kind, stride) {
  return (view, at, little) => {
    const text =
      kind === "S"
        ? new TextDecoder().decode(new Uint8Array(view.buffer, at, stride))
        : Array.from({ length: stride / 4 }, (_, index) =>
            String.fromCodePoint(view.getUint32(at + 4 * index, little)),
          ).join("");
    return text.replace(/\0+$/, "");
  };
}

function columnMajor(rowMajor, shape) {
  let place = 0;
  for (const size of shape.toReversed()) {
    place = place * size + (rowMajor % size);
    rowMajor = Math.floor(rowMajor / size);
  }
  return place;
}

function widenHalf(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 1024 + fraction : 2 * fraction) * 2 ** (exponent - 25);
}
