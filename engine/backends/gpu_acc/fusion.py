"""Folds an activation, and for Conv a residual Add, into the product before it, where cuBLAS or cuDNN can."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.backends.gpu_acc.magnitudes import Magnitudes
from engine.backends.gpu_acc.steps import Step
from engine.ir.dtypes import HALVES
from engine.ir.graph import BIAS, DATA, FULLY_CONNECTED, WEIGHTS, Graph

# cuDNN's fused engines load 16 bytes of channels at a time.
_CHANNEL_MULTIPLE = 8


def fuse(
    steps: Sequence[Step], graph: Graph, magnitudes: Magnitudes, fuses_conv: Callable[[str], bool]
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
        if step.kind == FULLY_CONNECTED and _has_constants_of_its_dtype(step, graph):
            activation = follower(step, "Relu", "Gelu")
            # cuBLAS has only the tanh form, and that too coarsely for float32.
            if activation and activation.kind == "Gelu":
                suits = activation.attributes.get("approximate") == "tanh" and step.dtype in HALVES
                activation = activation if suits else None
        elif step.kind == "Conv" and _has_constants_of_its_dtype(step, graph) and _suits_cudnn(step, graph):
            add = follower(step, "Add")
            activation = follower(add or step, "Relu") if fuses_conv(step.dtype) else None
        residual = [name for name in add.inputs if name != step.outputs[0]] if add else []
        if activation is None or step.inputs[DATA] in residual:
            continue
        # No test of a run would see a NaN that comes from constants, and a fused Relu would hide it.
        if not (
            magnitudes.has_tame_weights(step)
            and graph.constants.keys().isdisjoint([step.inputs[DATA], *residual])
        ):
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


def _suits_cudnn(step: Step, graph: Graph) -> bool:
    shape = graph.constants[step.inputs[WEIGHTS]].shape
    whole_vectors = all(channels % _CHANNEL_MULTIPLE == 0 for channels in shape[:2])
    return len(shape) == 4 and whole_vectors and step.attributes.get("group", 1) == 1
