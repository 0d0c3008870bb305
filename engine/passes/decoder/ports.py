"""The inputs of a decoder that was exported with its cache, by the names that exporters agree on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine.description import TensorInfo
from engine.ir.dtypes import Array, numpy_dtype
from engine.ir.graph import Graph, TensorType
from engine.ir.step import IDS, LOGITS
from engine.passes.decoder.rows import NotFollowed

POSITION_INPUTS = ("position_ids", "cache_position")
_PAST = "past_key_values."


def is_past(name: str) -> bool:
    return name.startswith(_PAST)


@dataclass(frozen=True)
class Ports:
    inputs: tuple[TensorInfo, ...]

    @classmethod
    def of(cls, source: Graph) -> Self | None:
        """None for a model that is no such decoder."""
        names = {info.name for info in source.inputs}
        is_decoder = (
            IDS in names and any(map(is_past, names)) and any(o.name == LOGITS for o in source.outputs)
        )
        return cls(source.inputs) if is_decoder else None

    def feed(self, ids: Array, past: int = 0) -> dict[str, Array]:
        """For one text, after `past` tokens whose cache is zeros."""
        positions = np.arange(past, past + len(ids))
        values = {
            IDS: ids[None],
            "attention_mask": np.ones((1, past + len(ids))),
            "position_ids": positions[None],
            "cache_position": positions,
            "num_logits_to_keep": np.array(0),
            "use_cache_branch": np.array([past > 0]),
        }
        return {info.name: self._value(info, values, past) for info in self.inputs}

    def for_one_token(self, source: Graph, position: int) -> Graph:
        """The model's way to its logits, with every size fixed, so that shapes and masks fold away."""
        feed = self.feed(np.zeros(1, np.int64), position)
        varying = [info for info in self.inputs if info.name in (IDS, *POSITION_INPUTS) or is_past(info.name)]
        fixed = feed.keys() - {info.name for info in varying}
        [(output, result)] = [
            each for each in zip(source.outputs, source.results, strict=True) if each[0].name == LOGITS
        ]
        return replace(
            source,
            inputs=tuple(varying),
            outputs=(output,),
            results=(result,),
            constants={**source.constants, **{name: feed[name] for name in fixed}},
            types={**source.types, **{i.name: TensorType(i.dtype, feed[i.name].shape) for i in self.inputs}},
        ).pruned()

    @staticmethod
    def _value(info: TensorInfo, values: dict[str, Array], past: int) -> Array:
        dtype = numpy_dtype(info.dtype)
        if info.name in values:
            return values[info.name].astype(dtype)
        match info.shape:
            case [_, int(heads), _, int(depth)] if is_past(info.name):
                return np.broadcast_to(np.zeros((), dtype), (1, heads, past, depth))
        raise NotFollowed(f'nothing can fill its input "{info.name}" {info.shape}')
