"""ONNX Runtime's rotary positions, and its grouped attention over whole texts, spelt out."""

import numpy as np

from engine.passes.ready_made.fused_attention import WHOLE_TEXTS, attend, width_of
from engine.passes.ready_made.spelling import Speller, Spelling, expect


def _rotary_embedding(new: Spelling) -> str:
    new.knows("interleaved num_heads" + " scale" * (new.attributes.get("scale") == 1))
    x, positions, *tables = new.inputs(4)
    new.shape(positions, 2)
    heads = new.attributes.get("num_heads")
    expect(not heads or width_of(new, x) == heads * 2 * new.array(tables[0]).shape[1])
    return _rotated(new, x, positions, tables, new.attributes.get("interleaved"))


def _rotated(new: Spelling, x: str, positions: str, tables: list[str], is_interleaved: object) -> str:
    """Each value is mixed with its partner's. `x` is [batch, sequence, heads * depth]."""
    half, width, dtype = new.array(tables[0]).shape[1], width_of(new, x), new.dtype(x)
    expect(half and width % (2 * half) == 0)
    order = np.arange(2 * half)
    pairs, is_second = (order // 2, order % 2) if is_interleaved else (order % half, order // half)
    spread = [
        new.add("Gather", new.add("Gather", table, positions), new.constant(pairs), axis=-1)
        for table in tables
    ]
    cosine, sine = (new.along("Unsqueeze", each, [-2]) for each in spread)
    heads = new.add("Reshape", x, new.constant([0, 0, width // (2 * half), 2 * half]))
    partners = new.add(
        "Gather", heads, new.constant(order ^ 1 if is_interleaved else np.roll(order, half)), axis=3
    )
    turned = new.add("Mul", partners, new.add("Mul", sine, new.constant(2 * is_second - 1, dtype)))
    return new.add(
        "Reshape", new.add("Add", new.add("Mul", heads, cosine), turned), new.constant([0, 0, width])
    )


def _grouped_attention(new: Spelling) -> str:
    expect(WHOLE_TEXTS in new.layer.metadata)
    unset = " ".join(
        name for name in ("local_window_size", "smooth_softmax") if new.attributes.get(name) == -1
    )
    new.knows(f"do_rotary kv_num_heads num_heads rotary_interleaved scale {unset}")
    query, key, value, _, _, _, _, *tables = new.inputs(9)
    heads, groups = new.attributes["num_heads"], new.attributes["kv_num_heads"]
    depth = width_of(new, query) // (heads if key else heads + 2 * groups)
    if not key:
        ends = np.cumsum([0, heads, groups, groups]) * depth
        query, key, value = (
            new.add("Slice", query, *(new.constant([each]) for each in (ends[at], ends[at + 1], 2)))
            for at in range(3)
        )
    if new.attributes.get("do_rotary"):
        expect(2 * new.array(tables[0]).shape[1] == depth)
        positions, is_interleaved = new.positions(query, 1), new.attributes.get("rotary_interleaved")
        query, key = (_rotated(new, each, positions, tables, is_interleaved) for each in (query, key))

    def repeated(tensor: str) -> str:
        apart = new.add("Reshape", tensor, new.constant([0, 0, groups, depth]))
        shared = new.add("Gather", apart, new.constant(np.arange(heads) // (heads // groups)), axis=2)
        return new.add("Reshape", shared, new.constant([0, 0, heads * depth]))

    new.attributes = {**new.attributes, "unidirectional": 1}
    return attend(new, [query, repeated(key), repeated(value)], "", "")


SPELLERS: dict[str, Speller] = {
    "com.microsoft.GroupQueryAttention": _grouped_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
