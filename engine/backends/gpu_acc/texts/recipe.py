"""Rewrites a partition's steps so that many texts, laid end to end, pass through them as one long text.

It walks the steps for one text of a given length. What depends on that length alone, such as positions, masks and
sizes, is computed on the host as the model says. Every other tensor is `Long`, and each step that reads one must
have a rule here, which shows that it keeps tokens or texts apart. So no text can reach another's answer.

    ids [1, T] -> Gather -> [1, T, W] -> FullyConnected ... -> Attention within each text -> pooling -> [N, W]
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.backends.gpu_acc.interpreter import computed_on_host
from engine.backends.gpu_acc.kernels.call import axis_of, single
from engine.backends.gpu_acc.kernels.ragged import (
    PACKED_ATTENTION,
    PACKED_CUM_SUM,
    PACKED_PICK,
    PACKED_POOL,
    POOLS,
)
from engine.backends.gpu_acc.steps import DOWNLOAD, UPLOAD, Step
from engine.backends.gpu_acc.tensors import as_array, from_array, torch_dtype
from engine.backends.gpu_acc.texts.batches import Unjoinable, upload
from engine.ir import traits
from engine.ir.dtypes import FLOATS, HALVES, Array
from engine.ir.graph import ATTENTION, DATA, FULLY_CONNECTED, MASK, WEIGHTS

# The inputs that say where the texts lie. packed.py makes them.
OFFSETS, LONGEST, SLOTS, FIRSTS, LASTS, STARTS = (
    f"packed/{name}" for name in ("offsets", "longest", "slots", "firsts", "lasts", "starts")
)
_HIDDEN = -6e4  # A mask at or under this leaves a key no share.
_HEAD_MULTIPLE, _WIDEST_HEAD = 8, 256


@dataclass(frozen=True)
class Long:
    """A tensor as one text has it. In a packed run, `axis` holds the tokens of all texts, or else the texts."""

    shape: tuple[int, ...]
    axis: int
    dtype: str
    by_token: bool = True


@dataclass
class Recipe:
    steps: list[Step] = field(default_factory=list)
    fixed: dict[str, Tensor] = field(default_factory=dict)
    """Sizes and small tables that the host worked out, and that must be the same for every length."""
    sides: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The inputs that differ by length, such as positions: each with its long axis, and `by_token`."""
    outputs: dict[str, bool] = field(default_factory=dict)
    """Whether each is by token."""

    def is_like(self, other: "Recipe") -> bool:
        same = (self.steps, self.sides, self.fixed.keys()) == (other.steps, other.sides, other.fixed.keys())
        return same and all(torch.equal(value, other.fixed[name]) for name, value in self.fixed.items())


class Walk:
    def __init__(
        self,
        opset: int,
        constants: Mapping[str, Array],
        sample: Mapping[str, Array],
        masks: Sequence[str],
        length: int,
    ) -> None:
        self.recipe = Recipe()
        self.sides: dict[str, Array] = {}
        self.bytes_per_token = 1
        """Of its widest tensor, in float32."""
        self._opset, self._constants, self._length = opset, constants, length
        self._known = {name: from_array(np.ones((1, length), sample[name].dtype)) for name in masks}
        self._long = {
            name: Long((1, length), 1, array.dtype.name)
            for name, array in sample.items()
            if name not in masks
        }
        self._is_causal: dict[str, bool] = {"": False}

    def through(self, steps: Sequence[Step]) -> "Walk":
        for step in steps:
            try:
                self._take(step)
            except Unjoinable as fault:
                raise Unjoinable(f'layer "{step.layer}" {fault}') from None
            except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
                raise Unjoinable(f'layer "{step.layer}" fails on {self._length} tokens: {error}') from None
        return self

    def _take(self, step: Step) -> None:
        source = step.inputs[DATA]
        if step.kind in traits.MEASURES or (
            self._long.keys().isdisjoint(step.inputs) and not self._is_lookup(step)
        ):
            results = [self._host(source)] if step.kind in (UPLOAD, DOWNLOAD) else self._on_host(step)
            if (step.watched and not step.masked) or step.kind == DOWNLOAD:
                _require(all(result.isfinite().all() for result in results), "is not finite")
            self._known.update(zip(step.outputs, results, strict=True))
            return
        reads_sizes = any(name in self._long for slot, name in enumerate(step.inputs) if slot in step.values)
        _require(not (step.on_host or reads_sizes), "takes a size from the tokens")
        rule = _RULES.get(step.kind, Walk._each_alone)
        step, results = rule(self, step)
        for slot in step.values:
            if slot < len(step.inputs) and (name := step.inputs[slot]) in self._known:
                self.recipe.fixed[name] = self._known[name]
        self.recipe.steps.append(step)
        for name, result in zip(step.outputs, results, strict=True):
            _require(
                result.shape[result.axis] == (self._length if result.by_token else 1), "changes the length"
            )
            self._long[name] = replace(result, dtype=step.dtype)
            self.bytes_per_token = max(self.bytes_per_token, 4 * math.prod(result.shape) // self._length)

    # What the host knows.

    def _host(self, name: str) -> Tensor:
        """Of a long tensor, only the shape is real."""
        if name in self._long:
            return torch.zeros((), dtype=torch_dtype(self._long[name].dtype)).expand(self._long[name].shape)
        return self._known[name] if name in self._known else from_array(self._constants[name])

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple((self._long.get(name) or self._known.get(name, self._constants.get(name))).shape)  # type: ignore[union-attr]

    def _value(self, step: Step, slot: int, attribute: str = "") -> Any:
        name = step.inputs[slot] if slot < len(step.inputs) else ""
        return self._host(name).tolist() if name else step.attributes.get(attribute)

    def _on_host(self, step: Step) -> list[Tensor]:
        arguments = [
            self._value(step, slot) if slot in step.values or not name else self._host(name)
            for slot, name in enumerate(step.inputs)
        ]
        return computed_on_host(step, self._opset, arguments)

    def _is_lookup(self, step: Step) -> bool:
        """Of a row for each position. Sending the positions to the device costs less than sending the rows."""
        if step.kind != "Gather" or step.on_host or step.inputs[1] not in self._known:
            return False
        is_table = step.inputs[DATA] in self._constants and step.dtype in FLOATS
        return is_table and self._shape(step.inputs[1]) in ((self._length,), (1, self._length))

    def _data(self, step: Step, slot: int = DATA) -> Long:
        _require(step.inputs[slot] in self._long, "has the tokens in an input that is not its data")
        return self._long[step.inputs[slot]]

    def _uploaded(self, name: str, dtype: str) -> str:
        if (step := upload(name, dtype)) not in self.recipe.steps:
            self.recipe.steps.append(step)
        return step.outputs[0]

    def _as_side(self, step: Step, slot: int, values: Tensor, axis: int, by_token: bool) -> str:
        name = f"{step.layer}/input_{slot}"
        self.sides[name], self.recipe.sides[name] = as_array(values.contiguous()), (axis, by_token)
        return self._uploaded(name, self.sides[name].dtype.name)

    def _as_table(self, name: str) -> str:
        if name in self._constants:
            return name
        _require(name in self._known, "looks up one token by another")
        self.recipe.fixed[own := f"{name}/fixed"] = self._known[name].contiguous()
        return self._uploaded(own, as_array(self.recipe.fixed[own]).dtype.name)

    def _with_sizes(self, step: Step, kind: str, sizes: Sequence[int]) -> Step:
        self.recipe.fixed[name := f"{step.layer}/sizes"] = torch.tensor(sizes)
        return replace(step, kind=kind, inputs=(step.inputs[DATA], name), attributes={}, values=(1,))

    # The rules. Each gives the step as it runs, and its results.

    def _each_alone(self, step: Step) -> tuple[Step, list[Long]]:
        """For the layers that `ir.rows` knows: the long axis must be none of those that they mix."""
        _require(step.mixes is not None, "is not known to treat each token alone")
        longs = [self._long[name] for name in step.inputs if name in self._long]
        from_end, by_token = longs[0].axis - len(longs[0].shape), longs[0].by_token
        _require(
            all((each.axis - len(each.shape), each.by_token) == (from_end, by_token) for each in longs),
            "pairs each token with others",
        )
        operands = [
            (slot, name) for slot, name in enumerate(step.inputs) if name and slot not in step.values
        ][: 1 if step.kind == FULLY_CONNECTED else None]
        shape = list(np.broadcast_shapes(*(self._shape(name) for _, name in operands)))
        mixed = [axis_of(axis, len(shape)) for axis in step.mixes or ()]
        _require((axis := len(shape) + from_end) not in mixed, "works along the tokens")
        spanned = np.broadcast_shapes((1,) * len(shape), *(each.shape for each in longs))
        inputs = list(step.inputs)
        for slot, name in operands:
            if name in self._known:
                values = _compact(self._known[name], spanned, axis)
                inputs[slot] = self._as_side(step, slot, values, axis, by_token)
            elif name in self._constants:
                _require(
                    (self._shape(name)[::-1][-from_end - 1 :] or (1,))[0] == 1,
                    "has a constant for each position",
                )
        if step.kind in traits.REDUCTIONS:
            shape = [1 if index in mixed else size for index, size in enumerate(shape)]
        widths = shape[-1:]
        if step.kind == FULLY_CONNECTED:
            columns = self._shape(step.inputs[WEIGHTS])[0 if step.attributes["transposed"] else 1]
            widths = step.attributes.get("joined", [columns])
        results = [Long((*shape[:-1], width), axis, step.dtype, by_token) for width in widths]
        return replace(step, inputs=tuple(inputs)), results * (len(step.outputs) // len(results))

    def _copy(self, step: Step) -> tuple[Step, list[Long]]:
        data = self._data(step)
        if step.kind == DOWNLOAD:
            _require((data.shape[0], data.axis) == (1, int(data.by_token)), "has no row for each text")
            self.recipe.outputs[step.outputs[0]] = data.by_token
        return step, [data]

    def _reshape(self, step: Step) -> tuple[Step, list[Long]]:
        data, shape = self._data(step), tuple(self._on_host(step)[0].shape)
        place = math.prod(data.shape[: data.axis]), data.shape[data.axis]
        axes = [axis for axis, size in enumerate(shape) if (math.prod(shape[:axis]), size) == place]
        _require(axes, "folds the tokens into another axis")
        sizes = [-1 if axis == axes[0] else size for axis, size in enumerate(shape)]
        return self._with_sizes(step, "Reshape", sizes), [replace(data, shape=shape, axis=axes[0])]

    def _expand(self, step: Step) -> tuple[Step, list[Long]]:
        data, shape = self._data(step), tuple(self._on_host(step)[0].shape)
        long = data.axis + len(shape) - len(data.shape)
        sizes = [1 if axis == long else size for axis, size in enumerate(shape)]
        return self._with_sizes(step, "Expand", sizes), [replace(data, shape=shape, axis=long)]

    def _transpose(self, step: Step) -> tuple[Step, list[Long]]:
        data = self._data(step)
        return step, [_permuted(data, step.attributes.get("perm", range(len(data.shape))[::-1]))]

    def _concat(self, step: Step) -> tuple[Step, list[Long]]:
        first, *_ = parts = [self._data(step, slot) for slot in range(len(step.inputs))]
        axis = axis_of(step.attributes.get("axis", 0), len(first.shape))
        alike = all((part.axis, part.by_token) == (first.axis, first.by_token) for part in parts)
        _require(alike and axis != first.axis, "works along the tokens")
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        return step, [replace(first, shape=shape)]

    def _split(self, step: Step) -> tuple[Step, list[Long]]:
        data = self._data(step)
        _require(
            axis_of(step.attributes.get("axis", 0), len(data.shape)) != data.axis, "works along the tokens"
        )
        return step, [replace(data, shape=tuple(part.shape)) for part in self._on_host(step)]

    def _slice(self, step: Step) -> tuple[Step, list[Long]]:
        data, shape = self._data(step), tuple(self._on_host(step)[0].shape)
        starts = self._value(step, 1, "starts")
        axes = [axis_of(axis, len(shape)) for axis in self._value(step, 3, "axes") or range(len(starts))]
        if data.axis not in axes:
            return step, [replace(data, shape=shape)]
        _require(len(axes) == 1 and shape[data.axis] == 1, "works along the tokens")
        return self._pick(step, data, starts[0], shape)

    def _gather(self, step: Step) -> tuple[Step, list[Long]]:
        table, indices = step.inputs
        shape, own = self._shape(table), self._shape(indices)
        axis = axis_of(step.attributes.get("axis", 0), len(shape))
        shape = (*shape[:axis], *own, *shape[axis + 1 :])
        if data := self._long.get(table):
            if axis == data.axis:
                _require(indices in self._constants and own in ((), (1,)), "works along the tokens")
                return self._pick(step, data, single(self._value(step, 1)), shape)
            long = data.axis if data.axis < axis else data.axis + len(own) - 1
            return replace(step, inputs=(table, self._as_table(indices))), [
                replace(data, shape=shape, axis=long)
            ]
        if (data := self._long.get(indices)) is None:
            data = Long(own, len(own) - 1, step.dtype)
            indices = self._as_side(step, 1, self._known[indices], data.axis, by_token=True)
        inputs = (self._as_table(table), indices)
        return replace(step, inputs=inputs), [replace(data, shape=shape, axis=axis + data.axis)]

    def _gather_elements(self, step: Step) -> tuple[Step, list[Long]]:
        indices = self._data(step, 1)
        axis = axis_of(step.attributes.get("axis", 0), len(indices.shape))
        _require(axis == indices.axis, "has a constant for each position")
        return replace(step, inputs=(self._as_table(step.inputs[DATA]), step.inputs[1])), [indices]

    def _cumulative_sum(self, step: Step) -> tuple[Step, list[Long]]:
        data = self._data(step)
        if axis_of(single(self._value(step, 1)), len(data.shape)) != data.axis:
            return step, [data]
        # Only whole numbers give back exactly what the earlier texts added.
        _require(data.by_token and step.dtype not in FLOATS, "works along the tokens")
        return self._within_texts(step, PACKED_CUM_SUM, [STARTS], axis=data.axis), [data]

    def _reduce(self, step: Step) -> tuple[Step, list[Long]]:
        data = self._data(step)
        if [axis_of(axis, len(data.shape)) for axis in self._value(step, 1, "axes") or ()] != [data.axis]:
            return self._each_alone(step)
        _require(step.dtype in FLOATS, "works along the tokens")
        shape = (
            *data.shape[: data.axis],
            *[1] * step.attributes.get("keepdims", 1),
            *data.shape[data.axis + 1 :],
        )
        settings = {"axis": data.axis, "row": shape[1:], "function": POOLS[step.kind]}
        return self._within_texts(step, PACKED_POOL, [OFFSETS, SLOTS], **settings), [_by_text(data, shape)]

    def _pick(self, step: Step, data: Long, position: int, shape: tuple[int, ...]) -> tuple[Step, list[Long]]:
        _require(position in (0, -1), "takes a token other than the first or the last")
        places = [FIRSTS if position == 0 else LASTS]
        return self._within_texts(step, PACKED_PICK, places, axis=data.axis, row=shape[1:]), [
            _by_text(data, shape)
        ]

    def _within_texts(self, step: Step, kind: str, layout: Sequence[str], **attributes: Any) -> Step:
        inputs = (step.inputs[DATA], *(self._uploaded(name, "int32") for name in layout))
        return replace(step, kind=kind, inputs=inputs, attributes=attributes, values=())

    def _attention(self, step: Step) -> tuple[Step, list[Long]]:
        query, key, value = (
            _permuted(self._data(step, slot), step.attributes[f"{role}_order"])
            for slot, role in enumerate(("query", "key", "value"))
        )
        rank, size = len(query.shape), query.shape[-1]
        key = _permuted(key, [*range(rank - 2), rank - 1, rank - 2])
        _require(
            query == key == value and query.by_token and query.axis == rank - 2,
            "is not a text's own attention",
        )
        _require(query.dtype in HALVES, "is not in 16 bits")
        _require(size % _HEAD_MULTIPLE == 0 and size <= _WIDEST_HEAD, f"has heads of size {size}")
        _require(step.attributes["scale"] > 0, "has a negative scale")
        mask = step.inputs[MASK] if len(step.inputs) > MASK else ""
        if mask not in self._is_causal:
            _require(mask not in self._long, "has a mask that depends on the tokens")
            self._is_causal[mask] = _is_causal(self._host(mask), self._length)
        scores = (*query.shape[:-1], self._length)
        _require(
            not mask or np.broadcast_shapes(scores, self._shape(mask)) == scores, "is broadcast by its mask"
        )
        packed = replace(
            step,
            kind=PACKED_ATTENTION,
            inputs=(*step.inputs[:MASK], self._uploaded(OFFSETS, "int32"), LONGEST),
            attributes={**step.attributes, "causal": self._is_causal[mask]},
            values=(MASK + 1,),
        )
        return packed, [_permuted(query, step.attributes["output_order"])]


_RULES: dict[str, Callable[[Walk, Step], tuple[Step, list[Long]]]] = {
    **dict.fromkeys((UPLOAD, DOWNLOAD), Walk._copy),
    **dict.fromkeys(traits.RESHAPES, Walk._reshape),
    **dict.fromkeys(POOLS, Walk._reduce),
    ATTENTION: Walk._attention,
    "Concat": Walk._concat,
    "CumSum": Walk._cumulative_sum,
    "Expand": Walk._expand,
    "Gather": Walk._gather,
    "GatherElements": Walk._gather_elements,
    "Slice": Walk._slice,
    "Split": Walk._split,
    "Transpose": Walk._transpose,
}


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise Unjoinable(fault)


def _permuted(data: Long, order: Sequence[int]) -> Long:
    order = [axis_of(axis, len(data.shape)) for axis in order]
    return replace(data, shape=tuple(data.shape[axis] for axis in order), axis=order.index(data.axis))


def _by_text(tokens: Long, shape: tuple[int, ...]) -> Long:
    _require(tokens.by_token and tokens.axis > 0 and shape[0] == 1, "has no row for each text")
    return Long(shape, 0, tokens.dtype, by_token=False)


def _compact(values: Tensor, spanned: Sequence[int], long: int) -> Tensor:
    """With the whole long axis, and without the repeats that broadcasting against `spanned` makes again."""
    values = values[(None,) * (len(spanned) - values.ndim)]
    for axis, size in enumerate(spanned):
        if axis != long and values.stride(axis) == 0 and values.shape[axis] == size:
            values = values.narrow(axis, 0, 1)
    return values.expand([spanned[long] if axis == long else -1 for axis in range(values.ndim)])


def _is_causal(mask: Tensor, length: int) -> bool:
    """False if it hides nothing."""
    if not mask.any():
        return False
    earlier = torch.ones(length, length, dtype=torch.bool).tril()
    _require(torch.where(earlier, mask == 0, mask <= _HIDDEN).all(), "has a window or a bias in its mask")
    return True
