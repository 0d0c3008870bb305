"""Attention and rotary positions as files spell them: traced, or as ONNX's and ONNX Runtime's operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.ir import dtypes, step
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.graph import ATTENTION, Layer
from engine.passes.decoder.rows import NotFollowed, Row, StepWriter

_HIDDEN = -1e4  # The mildest value by which exporters mask a key.


@dataclass(frozen=True)
class Cached:
    """Keys or values: a cache input, and once they are joined to it, the token's own."""

    new: Row | None = None


Value = Row | Cached | Array | None


def window_of(layer: Layer, mask: Value) -> int:
    """From the mask of a text's last possible token. 0 if it sees all the others."""
    if mask is None:
        return 0
    if isinstance(mask, np.ndarray) and mask.ndim:
        rows = np.where(mask, 0, _HIDDEN) if mask.dtype == bool else dtypes.convert(mask, FLOAT32)
        rows = rows.reshape(-1, mask.shape[-1])
        hidden = int((rows[0] <= _HIDDEN).sum())
        if hidden < rows.shape[1] and (rows[:, :hidden] <= _HIDDEN).all() and not rows[:, hidden:].any():
            return rows.shape[1] - hidden if hidden else 0
    raise NotFollowed(f'the mask of "{layer.name}" is neither causal nor a sliding window')


def _rows(layer: Layer, *values: Value) -> list[Row]:
    rows = [value for value in values if isinstance(value, Row)]
    if len(rows) < len(values):
        raise NotFollowed(f'"{layer.name}" does not attend over the cache and the new token')
    return rows


def _knows(layer: Layer, names: str, unused: Sequence[Value] = ()) -> None:
    known = names.split()
    if other := next((name for name, value in layer.attributes.items() if value and name not in known), None):
        raise NotFollowed(f'"{layer.name}" sets "{other}"')
    if any(value is not None for value in unused):
        raise NotFollowed(f'"{layer.name}" has an input that is not supported')


def _padded(values: Sequence[Value], count: int) -> list[Value]:
    return [*values, *[None] * (count - len(values))]


def _traced(writer: StepWriter, layer: Layer, values: Sequence[Value]) -> Row:
    query, keys, cached, mask = _padded(values, 4)
    query, key, value = _rows(
        layer, query, *(each.new if isinstance(each, Cached) else None for each in (keys, cached))
    )
    settings = layer.attributes
    query = query.moved(lambda array: array.transpose(settings["query_order"]))
    mixed = writer.attended(query, key, value, settings["scale"], window_of(layer, mask))
    return mixed.moved(lambda array: array.transpose(settings["output_order"]))


def _attend_flat(writer: StepWriter, layer: Layer, rows: Sequence[Row], depth: int, window: int) -> Row:
    query, key, value = (row.reshaped(-1, depth) for row in rows)
    scale = layer.attributes.get("scale") or depth**-0.5
    return writer.attended(query, key, value, scale, window).reshaped(*rows[0].shape)


def _grouped(writer: StepWriter, layer: Layer, values: Sequence[Value]) -> Row:
    query, key, value, _, _, _, _, cosines, sines, *others = _padded(values, 9)
    known = "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale"
    _knows(layer, known + " smooth_softmax" * (layer.attributes.get("smooth_softmax") == -1), others[1:])
    heads, groups = layer.attributes["num_heads"], layer.attributes["kv_num_heads"]
    if key is None and isinstance(query, Row):
        packed, ends = query.reshaped(heads + 2 * groups, -1), (0, heads, heads + groups, heads + 2 * groups)
        query, key, value = (
            packed.moved(lambda array, at=at: array[ends[at] : ends[at + 1]].reshape(1, 1, -1))
            for at in range(3)
        )
    rows = _rows(layer, query, key, value)
    depth = rows[0].places.size // heads
    if layer.attributes.get("do_rotary"):
        positions = next((each for each in others[:1] if isinstance(each, Row)), None)
        angles = _angles(writer, layer, cosines, sines, positions or writer.column(step.POSITIONS, [1]))
        rows[:2] = (
            _rotate(writer, row, depth, angles, layer.attributes.get("rotary_interleaved"))
            for row in rows[:2]
        )
    return _attend_flat(writer, layer, rows, depth, max(layer.attributes.get("local_window_size", 0), 0))


def _multi_head(writer: StepWriter, layer: Layer, values: Sequence[Value]) -> Row:
    query, key, value, bias, _, mask, past, *others = _padded(values, 8)
    _knows(layer, "mask_filter_value num_heads scale unidirectional", [bias, *others[1:]])
    if not isinstance(past, Cached):  # Grouped heads are joined to their cache and repeated outside.
        key, value = (each.new if isinstance(each, Cached) else None for each in (key, value))
    rows = _rows(layer, query, key, value)
    depth = rows[0].places.size // layer.attributes["num_heads"]
    return _attend_flat(writer, layer, rows, depth, window_of(layer, mask))


def _standard(writer: StepWriter, layer: Layer, values: Sequence[Value]) -> Row:
    query, key, value, mask, past, *others = _padded(values, 6)
    _knows(layer, "is_causal kv_num_heads q_num_heads scale softmax_precision", others[1:])
    if not isinstance(past, Cached):
        key, value = (each.new if isinstance(each, Cached) else None for each in (key, value))
    rows = _rows(layer, query, key, value)
    depth = rows[0].shape[-1] // (layer.attributes["q_num_heads"] if len(rows[0].shape) == 3 else 1)
    return _attend_flat(writer, layer, rows, depth, window_of(layer, mask))


def _angles(writer: StepWriter, layer: Layer, cosines: Value, sines: Value, positions: Value) -> list[Row]:
    """One of each for each pair."""
    if isinstance(cosines, Row) and isinstance(sines, Row) and positions is None:
        return [cosines.reshaped(-1), sines.reshaped(-1)]
    if not (isinstance(cosines, np.ndarray) and isinstance(sines, np.ndarray) and isinstance(positions, Row)):
        raise NotFollowed(f'the angles of "{layer.name}" do not come from the token\'s position')
    return [writer.looked_up(table, positions).reshaped(-1) for table in (cosines, sines)]


def _rotate(writer: StepWriter, x: Row, depth: int, angles: Sequence[Row], is_interleaved: object) -> Row:
    heads, size = x.reshaped(-1, depth), 2 * angles[0].places.size
    order = np.arange(size).reshape(-1, 2).T.ravel() if is_interleaved else np.arange(size)
    cosines, sines = (each.moved(lambda array: np.tile(array, 2)) for each in angles)
    rotated = writer.rotated(heads.moved(lambda array: array[:, order]), cosines, sines)
    parts = [
        rotated.moved(lambda array: array[:, np.argsort(order)]),
        heads.moved(lambda array: array[:, size:]),
    ]
    return writer.joined(parts[: 1 + (size < depth)], 1).reshaped(*x.shape)


def _rotary(writer: StepWriter, layer: Layer, values: Sequence[Value]) -> Row:
    x, *rest = _padded(values, 4)
    positions, cosines, sines = rest if layer.domain else (rest[2], *rest[:2])
    _knows(
        layer, "interleaved num_heads rotary_embedding_dim" + " scale" * (layer.attributes.get("scale") == 1)
    )
    [x], angles = _rows(layer, x), _angles(writer, layer, cosines, sines, positions)
    heads = layer.attributes.get("num_heads")
    depth = x.shape[-1] if len(x.shape) == 4 else x.shape[-1] // heads if heads else 2 * angles[0].places.size
    return _rotate(writer, x, depth, angles, layer.attributes.get("interleaved"))


RULES: dict[str, Callable[[StepWriter, Layer, Sequence[Value]], Row]] = {
    ATTENTION: _traced,
    "Attention": _standard,
    "RotaryEmbedding": _rotary,
    "com.microsoft.GroupQueryAttention": _grouped,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.RotaryEmbedding": _rotary,
}
