"""A partition as lists of steps: fused, to run; wary, with more tests for large values; and one a layer, to inspect."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from engine.backends.base import Compiled, Partition, snake_case
from engine.backends.gpu_acc.fusion import fuse
from engine.backends.gpu_acc.joining import join_siblings
from engine.backends.gpu_acc.magnitudes import Magnitudes
from engine.backends.gpu_acc.steps import DOWNLOAD, UPLOAD, Step, lay_out
from engine.backends.gpu_acc.survey import Survey
from engine.backends.gpu_acc.watching import LARGEST_FP16, USUAL_FP16, with_watches
from engine.ir.dtypes import SHORT_NAMES, Array
from engine.ir.graph import BIAS, WEIGHTS, Graph

_COPIES = {UPLOAD: "host_to_device", DOWNLOAD: "device_to_host"}


@dataclass(frozen=True)
class Derived:
    """What compiling has made of one model's constants, by their names, for its next trial."""

    joined: dict[str, Array] = field(default_factory=dict)
    sums: dict[Hashable, float] = field(default_factory=dict)


def compile_partition(
    partition: Partition,
    graph: Graph,
    survey: Survey,
    derived: Derived,
    place: str,
    works: Callable[[str, str], bool],
) -> Compiled:
    """`works` says whether the device has a fused kernel, by its name and dtype."""
    layers, steps = zip(*lay_out(partition, graph, survey), strict=True)
    constants = dict(graph.constants)
    magnitudes = Magnitudes(constants, derived.sums)
    fused, parts = fuse(steps, graph, magnitudes, works)
    joined = join_siblings(fused, graph.constants, derived.joined, partial(works, "joined"))
    constants |= joined.constants
    on_device = dict.fromkeys(
        name
        for step in joined.steps
        for name in step.device_inputs
        if name in constants and name not in joined.views
    )
    on_host = dict.fromkeys(
        name
        for step in steps
        for name in (step.inputs if step.on_host else step.host_inputs)
        if name in constants
    )
    filters = {step.inputs[WEIGHTS] for step in steps if step.kind in ("Conv", "ConvTranspose")}
    program = {
        "opset": graph.opset,
        "inputs": partition.inputs,
        "outputs": partition.outputs,
        "fused": [vars(step) for step in with_watches(joined.steps, magnitudes, USUAL_FP16)],
        "wary": [vars(step) for step in with_watches(joined.steps, magnitudes, LARGEST_FP16)],
        "separate": [vars(step) for step in steps],
        "host_constants": [(name, constants[name]) for name in on_host],
        "device_constants": [
            (name, constants[name], name in filters and graph.rank(name) == 4) for name in on_device
        ],
        "views": [(name, *place) for name, place in joined.views.items()],
    }
    reads, parts = {layer.name: layer.reads[0] for layer in layers}, parts | joined.parts
    running = {step.layer: parts.get(step.layer, step) for step in steps}
    return Compiled(
        program, {name: _kernel(step, reads[step.layer], place) for name, step in running.items()}, layers
    )


def _kernel(step: Step, reads: str, place: str) -> str:
    if step.kind in _COPIES:
        return _COPIES[step.kind]
    words, adds = [step.kind.rpartition(".")[2]], ["Add"] * (len(step.inputs) > BIAS + 1)
    if activation := step.attributes.get("activation"):
        words += [*adds, activation]
    elif step.kind == "LayerNormalization":
        words = [*adds, *words]
    elif "joined" in step.attributes:
        words += ["Joined"]
    name = snake_case("_".join(words))
    dtype = reads if reads in SHORT_NAMES and step.dtype in ("float32", "bool") else step.dtype
    return f"{name}_host" if step.on_host else f"{name}_{SHORT_NAMES.get(dtype, dtype)}_{place}"
