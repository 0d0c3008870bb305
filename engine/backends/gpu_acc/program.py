"""A partition as lists of steps: fused, to run; wary, with more tests for large values; and one a layer, to inspect."""

from collections.abc import Callable

from engine.backends.base import Compiled, Partition, snake_case
from engine.backends.gpu_acc.fusion import fuse
from engine.backends.gpu_acc.magnitudes import Magnitudes
from engine.backends.gpu_acc.steps import DOWNLOAD, UPLOAD, Step, lay_out
from engine.backends.gpu_acc.survey import Survey
from engine.backends.gpu_acc.watching import LARGEST_FP16, USUAL_FP16, with_watches
from engine.ir.dtypes import SHORT_NAMES
from engine.ir.graph import BIAS, WEIGHTS, Graph

_COPIES = {UPLOAD: "host_to_device", DOWNLOAD: "device_to_host"}


def compile_partition(
    partition: Partition,
    graph: Graph,
    survey: Survey,
    magnitudes: Magnitudes,
    place: str,
    fuses_conv: Callable[[str], bool],
) -> Compiled:
    layers, steps = zip(*lay_out(partition, graph, survey), strict=True)
    fused, parts = fuse(steps, graph, magnitudes, fuses_conv)
    on_device = dict.fromkeys(
        name for step in steps for name in step.device_inputs if name in graph.constants
    )
    on_host = dict.fromkeys(
        name
        for step in steps
        for name in (step.inputs if step.on_host else step.host_inputs)
        if name in graph.constants
    )
    filters = {step.inputs[WEIGHTS] for step in steps if step.kind in ("Conv", "ConvTranspose")}
    program = {
        "opset": graph.opset,
        "inputs": partition.inputs,
        "outputs": partition.outputs,
        "fused": [vars(step) for step in with_watches(fused, magnitudes, USUAL_FP16)],
        "wary": [vars(step) for step in with_watches(fused, magnitudes, LARGEST_FP16)],
        "separate": [vars(step) for step in steps],
        "host_constants": [(name, graph.constants[name]) for name in on_host],
        "device_constants": [
            (name, graph.constants[name], name in filters and graph.rank(name) == 4) for name in on_device
        ],
    }
    reads = {layer.name: layer.reads[0] for layer in layers}
    running = {step.layer: parts.get(step.layer, step) for step in steps}
    return Compiled(
        program, {name: _kernel(step, reads[step.layer], place) for name, step in running.items()}, layers
    )


def _kernel(step: Step, reads: str, place: str) -> str:
    if step.kind in _COPIES:
        return _COPIES[step.kind]
    words = [step.kind.rpartition(".")[2]]
    if activation := step.attributes.get("activation"):
        words += ["Add", activation] if len(step.inputs) > BIAS + 1 else [activation]
    name = snake_case("_".join(words))
    dtype = reads if reads in SHORT_NAMES and step.dtype in ("float32", "bool") else step.dtype
    return f"{name}_host" if step.on_host else f"{name}_{SHORT_NAMES.get(dtype, dtype)}_{place}"
