"""Causal attention with grouped heads, for the new tokens of any number of sequences.

It writes each token's key and value into the cache, and attends over that token's own sequence up to its position.

Inputs: query, key and value as [tokens, heads * depth]; the cache as [pages, bytes]; each sequence's pages; each
token's sequence; each token's position. The cache holds the dtype in which the layer reads its keys.
Attributes: `depth`; `scale`; `window`, how many keys a query sees, or 0 for all; and `start`, how many values the
earlier layers keep for each token.
"""

import numpy as np

from engine.errors import UnsupportedLayer
from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import OWN_DOMAIN, Layer
from engine.ir.operators.base import OwnOperator, Trait

CACHED_ATTENTION = f"{OWN_DOMAIN}.CachedAttention"
QUERY, KEY, VALUE, CACHE = range(4)
PAGE_TOKENS = 64


def values_per_head(depth: int) -> int:
    """That a token takes in the cache: its key, and its value padded to whole vectors."""
    return depth + -(-depth // 16) * 16


def compute(
    attributes: Attributes,
    query: Array,
    key: Array,
    value: Array,
    cache: Array,
    pages: Array,
    owners: Array,
    positions: Array,
) -> Array:
    """With a float32 cache."""
    depth, window = attributes["depth"], attributes["window"]
    heads, start, size = key.shape[1] // depth, attributes["start"], values_per_head(depth)
    own = cache.view(np.float32)[:, PAGE_TOKENS * start : PAGE_TOKENS * (start + heads * size)]
    own = own.reshape(len(cache), heads, -1)
    keys = own[..., : depth * PAGE_TOKENS].reshape(len(cache), heads, depth, -1).swapaxes(2, 3)
    values = own[..., depth * PAGE_TOKENS :].reshape(len(cache), heads, PAGE_TOKENS, -1)[..., :depth]
    places = pages[owners, positions // PAGE_TOKENS], slice(None), positions % PAGE_TOKENS
    keys[places], values[places] = key.reshape(-1, heads, depth), value.reshape(-1, heads, depth)

    result = np.empty_like(query)
    for token, (owner, position) in enumerate(zip(owners, positions, strict=True)):
        seen = np.arange(position + 1)[-window:]
        places = pages[owner, seen // PAGE_TOKENS], slice(None), seen % PAGE_TOKENS
        scores = (
            query[token].reshape(heads, -1, depth) @ keys[places].transpose(1, 2, 0) * attributes["scale"]
        )
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[token] = (
            weights / weights.sum(axis=-1, keepdims=True) @ values[places].swapaxes(0, 1)
        ).ravel()
    return result


def write(writer: NodeWriter, layer: Layer) -> None:
    raise UnsupportedLayer("ONNX has no operator that writes a cache in place.")


OPERATOR = OwnOperator(
    CACHED_ATTENTION,
    Trait.SATURATING,
    compute,
    write,
    mixes=lambda mixing, layer: mixing.across(mixing.input(QUERY), 0),
)
