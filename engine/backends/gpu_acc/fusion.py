"""Folds an activation, and for Conv a residual Add, into the product before it, where cuBLAS or cuDNN can.

Likewise an Add into the norm after it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.backends.gpu_acc.magnitudes import Magnitudes
from engine.backends.gpu_acc.steps import Step
from engine.ir.dtypes import HALVES
from engine.ir.graph import BIAS, DATA, FULLY_CONNECTED, WEIGHTS, Graph

# cuDNN's fused engines load 16 bytes of channels at a time.
_CHANNEL_MULTIPLE = 8
_WIDEST_NORM = 8192  # A row must fit in one block's registers.


def fuse(
    steps: Sequence[Step], graph: Graph, magnitudes: Magnitudes, works: Callable[[str, str], bool]
) -> tuple[list[Step], dict[str, Step]]:
    """The steps that run, and for each layer that is part of a fused step, that step."""
    readers = defaultdict(list)
    for step in steps:
        for name in step.inputs:
            readers[name].append(step)
    parts: dict[str, Step] = {}
    by_last_layer: dict[str, Step] = {}

    def follower(step: Step, *kinds: str) -> Step | None:
        match readers[step.outputs[0]]:
            case [reader] if (
                reader.kind in kinds and reader.dtype == step.dtype and reader.layer not in parts
            ):
                return reader
        return None

    for step in reversed(steps):
        add = activation = None
        norm = follower(step, "LayerNormalization") if step.kind == "Add" and not step.on_host else None
        if norm and _takes_a_residual(norm, graph) and works("add_norm", step.dtype):
            inputs = [step.inputs[0], *norm.inputs[WEIGHTS:], step.inputs[1]]
            parts[step.layer] = parts[norm.layer] = by_last_layer[norm.layer] = replace(norm, inputs=inputs)
        if step.kind == FULLY_CONNECTED and _has_constants_of_its_dtype(step, graph):
            activation = follower(step, "Relu", "Gelu")
            # cuBLAS has only the tanh form, and that too coarsely for float32.
            if activation and activation.kind == "Gelu":
                suits = activation.attributes.get("approximate") == "tanh" and step.dtype in HALVES
                activation = activation if suits else None
        elif step.kind == "Conv" and _has_constants_of_its_dtype(step, graph) and _suits_cudnn(step, graph):
            add = follower(step, "Add")
            activation = follower(add or step, "Relu") if works("conv", step.dtype) else None
        residual = [name for name in add.inputs if name != step.outputs[0]] if add else []
        if activation is None or step.inputs[DATA] in residual:
            continue
        # No test of a run would see a NaN that comes from constants, and a fused Relu would hide it.
        if not (
            magnitudes.has_tame_weights(step)
            and graph.constants.keys().isdisjoint([step.inputs[DATA], *residual])
        ):
            continue
        if activation.kind == "Relu" and not works("peak", step.dtype):
            continue
        fused = by_last_layer[activation.layer] = replace(
            step,
            inputs=[*step.inputs[: BIAS + 1], *residual],
            outputs=activation.outputs,
            attributes={**step.attributes, "activation": activation.kind},
        )
        parts |= {part.layer: fused for part in (step, add, activation) if part}

    running = [step for step in steps if step.layer in by_last_layer or step.layer not in parts]
    return [by_last_layer.get(step.layer, step) for step in running], parts


def _has_constants_of_its_dtype(step: Step, graph: Graph) -> bool:
    names = step.inputs[WEIGHTS : BIAS + 1]
    return len(names) == 2 and all(
        name in graph.constants and graph.dtype(name) == step.dtype for name in names
    )


def _takes_a_residual(norm: Step, graph: Graph) -> bool:
    if norm.attributes.get("axis", -1) != -1 or not _has_constants_of_its_dtype(norm, graph):
        return False
    scale, bias = (graph.constants[name] for name in norm.inputs[WEIGHTS:])
    return scale.shape == bias.shape == (scale.size,) and scale.size <= _WIDEST_NORM


def _suits_cudnn(step: Step, graph: Graph) -> bool:
    shape = graph.constants[step.inputs[WEIGHTS]].shape
    whole_vectors = all(channels % _CHANNEL_MULTIPLE == 0 for channels in shape[:2])
    return len(shape) == 4 and whole_vectors and step.attributes.get("group", 1) == 1
