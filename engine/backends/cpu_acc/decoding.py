"""Steps for a decoder's own layers, and for weights in scaled blocks."""

import numpy as np

from engine.backends.cpu_acc._native import ProductKernel
from engine.backends.cpu_acc.kernels import choose_kernel
from engine.backends.cpu_acc.packing import PANEL_WIDTH, pack_panels
from engine.backends.cpu_acc.steps import Prepared, Rule, Step, filled
from engine.ir.dtypes import FLOAT32, SHORT_NAMES, Array
from engine.ir.formats.blocks import INT4_BLOCKS, INT8_BLOCKS
from engine.ir.graph import BIAS, DATA, SCALES, WEIGHTS, Graph, Layer
from engine.ir.operators.cached_attention import CACHED_ATTENTION, KEY
from engine.ir.operators.rms_norm import RMS_NORM
from engine.ir.operators.rotary import ROTARY


def _fully_connected(layer: Layer, graph: Graph) -> Step:
    name, transposed, alpha = layer.inputs[WEIGHTS], layer.attributes["transposed"], layer.attributes["alpha"]
    steps = graph.constants[name].T if transposed else graph.constants[name]
    kernel = choose_kernel(layer.weight_format, FLOAT32)
    panels = Prepared(
        f"panels {kernel.number} {transposed} of {name}",
        lambda: _pack(steps, graph.constants[layer.inputs[SCALES]], kernel),
    )
    scale = "" if alpha == 1 else filled(alpha, FLOAT32)
    return Step(
        "fully_connected",
        [layer.inputs[DATA], panels, layer.input(BIAS), scale, "", layer.input(SCALES + 1)],
        {"depth": len(steps), "columns": steps.shape[1], "asymmetric": 0, "kernel": kernel.number},
        kernel=f"fully_connected_{kernel.format}",
        isa=kernel.isa,
    )


def _pack(steps: Array, scales: Array, kernel: ProductKernel) -> Array:
    """Each panel starts with its scales, as [block, column]."""
    panels, columns = pack_panels(steps.astype(np.int8, copy=False), kernel), steps.shape[1]
    table = np.pad(scales.reshape(-1, columns), [(0, 0), (0, -columns % PANEL_WIDTH)])
    by_panel = table.reshape(len(table), -1, PANEL_WIDTH).swapaxes(0, 1).reshape(-1, len(table) * PANEL_WIDTH)
    panels.view(np.float16).reshape(len(by_panel), -1)[:, : by_panel.shape[1]] = by_panel
    return panels


def tied_head(lookup: Layer, graph: Graph) -> Layer | None:
    """The product whose packed weights can serve as this lookup's table."""
    if not (name := lookup.metadata.get("tied_to")):
        return None
    head = next((layer for layer in graph.layers if layer.name == name), None)
    is_shared = head and graph.constants[head.inputs[WEIGHTS]] is graph.constants[lookup.inputs[0]]
    return head if is_shared else None


def lookup_in(product: Step, lookup: Layer) -> Step:
    sizes = {name: product.integers[name] for name in ("depth", "columns", "kernel")}
    return Step("gather_columns", [product.inputs[WEIGHTS], lookup.inputs[1]], sizes)


def _cached_attention(layer: Layer, graph: Graph) -> Step:
    integers = {name: layer.attributes[name] for name in ("depth", "start", "window")}
    kernel = f"attention_{SHORT_NAMES[layer.reads[KEY]]}_cache"
    return Step("cached_attention", layer.inputs, integers, {"scale": layer.attributes["scale"]}, kernel)


FORMAT_RULES: dict[str, Rule] = {form.name: _fully_connected for form in (INT4_BLOCKS, INT8_BLOCKS)}
RULES: dict[str, Rule] = {
    CACHED_ATTENTION: _cached_attention,
    RMS_NORM: lambda layer, _: Step("rms_norm", layer.inputs, numbers={"epsilon": layer.epsilon}),
    ROTARY: lambda layer, _: Step("rotary", layer.inputs),
}
