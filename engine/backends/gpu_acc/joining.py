"""Runs products that read the same data, as those for query, key and value do, as one wider product."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from engine.backends.gpu_acc.steps import Step
from engine.ir.dtypes import Array
from engine.ir.graph import DATA, FULLY_CONNECTED, WEIGHTS

_COLUMN_MULTIPLE = 8  # So that each part of the result starts on a whole vector.
_MOST_SIBLINGS = 4  # All of their results are alive at once.


@dataclass
class Joined:
    steps: list[Step] = field(default_factory=list)
    parts: dict[str, Step] = field(default_factory=dict)
    """For each layer that is part of a joined step, that step."""
    constants: dict[str, Array] = field(default_factory=dict)
    views: dict[str, tuple[str, int, int, int]] = field(default_factory=dict)
    """Where the model's own constants lie in the joined ones: the name, the axis, the start and the size."""


def join_siblings(
    steps: Sequence[Step],
    constants: Mapping[str, Array],
    made: MutableMapping[str, Array],
    works: Callable[[str], bool],
) -> Joined:
    """`made` keeps the joined constants for the model's next trial."""
    alike: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        names = list(filter(None, step.inputs[WEIGHTS:]))
        if (
            step.kind == FULLY_CONNECTED
            and "activation" not in step.attributes
            and constants.keys() >= set(names)
        ):
            axis = 0 if step.attributes["transposed"] else 1
            columns = constants[names[0]].shape[axis]
            if columns % _COLUMN_MULTIPLE == 0 and all(
                constants[bias].shape == (columns,) for bias in names[1:]
            ):
                forms = (constants[names[0]].shape[1 - axis], *(constants[name].dtype for name in names))
                alike[step.inputs[DATA], step.dtype, axis, step.attributes["alpha"], forms].append(step)

    result = Joined()
    for first, *others in alike.values():
        if not (0 < len(others) < _MOST_SIBLINGS and works(first.dtype)):
            continue
        members, inputs = [first, *others], [first.inputs[DATA]]
        for slot, axis in zip(
            (WEIGHTS, WEIGHTS + 1), (0 if first.attributes["transposed"] else 1, 0), strict=True
        ):
            if slot < len(first.inputs) and first.inputs[slot]:
                names = [member.inputs[slot] for member in members]
                widths = [constants[name].shape[axis] for name in names]
                inputs.append(whole := f"{' and '.join(names)}, joined along {axis}")
                if whole not in made:
                    made[whole] = np.concatenate([constants[name] for name in names], axis)
                result.constants[whole] = made[whole]
                for name, start, width in zip(names, accumulate(widths, initial=0), widths, strict=False):
                    result.views[name] = (whole, axis, start, width)
        outputs = [member.outputs[0] for member in members]
        joined = replace(
            first, inputs=inputs, outputs=outputs, attributes={**first.attributes, "joined": widths}
        )
        result.parts |= {member.layer: joined for member in members}
    running = (result.parts.get(step.layer, step) for step in steps)
    result.steps = [ran for ran, step in zip(running, steps, strict=True) if ran.layer == step.layer]
    return result
