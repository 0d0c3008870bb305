"""For each layer that only a decoder's build writes: its attributes, its constants, and the feeds of some steps."""

import numpy as np

from engine import TensorInfo
from engine.ir.graph import OWN_DOMAIN, Graph, Layer, TensorType
from engine.ir.operators.cached_attention import PAGE_TOKENS, values_per_head


def graph_of(op, attributes, feed, constants):
    types = {name: TensorType(array.dtype.name, (None, *array.shape[1:])) for name, array in feed.items()}
    inputs = tuple(
        TensorInfo(name=name, dtype=kind.dtype, shape=list(kind.shape)) for name, kind in types.items()
    )
    types |= {name: TensorType("float32", array.shape) for name, array in constants.items()}
    return Graph(
        layers=(Layer(op, op, (*feed, *constants), ("y",), attributes, OWN_DOMAIN),),
        inputs=inputs,
        outputs=(TensorInfo(name="y", dtype="float32", shape=inputs[0].shape),),
        results=("y",),
        constants=constants,
        types=types | {"y": types[inputs[0].name]},
        opsets={"": 20},
    )


def rms_norm(d):
    size = d.size(least=1)
    x = d.values([d.size(least=1), size * d.pick(1, 3)]) * np.float32(d.pick(1, 1e-3, 1e3))
    return {"epsilon": d.pick(1e-6, 1e-2), "size": size}, {"scale": d.values([size])}, [{"x": x}]


def rotary(d):
    tokens, depth = d.size(least=1), 2 * d.size(least=1)
    feed = {"x": d.values([tokens, depth * d.pick(1, 3)])}
    return {"depth": depth}, {}, [feed | {name: d.values([tokens, depth]) for name in ("cosines", "sines")}]


def cached_attention(d):
    """Two sequences on shuffled pages: their prompts, then more of each, then a token of each."""
    depth, heads, group, start = d.pick(64, 8, 24, 34), d.pick(2, 1), d.pick(3, 1), d.pick(32, 0)
    attributes = {"depth": depth, "scale": 0.25 / depth**0.5, "window": d.pick(0, 5, 70), "start": start}
    page_bytes = 4 * PAGE_TOKENS * (start + heads * values_per_head(depth))
    cache, pages = np.zeros((6, page_bytes), np.uint8), d.random.permutation(6).reshape(2, 3).astype(np.int32)
    steps, lengths = [], np.zeros(2, np.int64)
    for counts in ([d.pick(63, 64, 130, 1), d.size(least=1)], [d.size(), d.size(least=1)], [1, 1]):
        steps.append(
            {
                "query": d.values([sum(counts), group * heads * depth]),
                **{name: d.values([sum(counts), heads * depth]) for name in ("key", "value")},
                "cache": cache,
                "pages": pages,
                "owners": np.repeat([0, 1], counts),
                "positions": np.concatenate([*map(np.arange, lengths, lengths + counts)]),
            }
        )
        lengths = lengths + counts
    return attributes, {}, steps


OWN_CASES = {"CachedAttention": cached_attention, "RMSNorm": rms_norm, "Rotary": rotary}
