"""Steps for a model that arrived quantized: its roundings, and the products of its own integer weights."""

from dataclasses import replace

import numpy as np

from engine.backends.cpu_acc import int8_conv
from engine.backends.cpu_acc.kernels import choose_kernel
from engine.backends.cpu_acc.packing import PANEL_WIDTH, aligned, pack_panels
from engine.backends.cpu_acc.steps import Prepared, Refusal, Rule, Step, filled, grid_input, require
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.formats import HYBRID_INT8
from engine.ir.formats.exact import INT4_WEIGHTS, INT8_WEIGHTS, OWN_FILTERS, OWN_MATRIX
from engine.ir.graph import BIAS, DATA, Graph, Layer
from engine.ir.grids import grid_of
from engine.ir.precision import stored_format, weight_parts

_BYTES = ("int8", "uint8")
_DEPTHS_PER_WORD = 8


def _quantizer(op: str, floats: str, steps: str, layer: Layer, graph: Graph) -> Step:
    require((floats, layer.reads[1]) == (FLOAT32, FLOAT32), f"its {layer.op} is for float32 only")
    require(steps in _BYTES, f"it has no {layer.op} for {steps}")
    require(
        all(graph.types[name].shape in ((), (1,)) for name in layer.inputs[1:] if name),
        f"its {layer.op} has one scale for the whole tensor",
    )
    require(not layer.attributes.get("precision"), f"its {layer.op} divides in float32")
    return Step(op, [*layer.inputs[:2], layer.input(2) or filled(0, steps)])


def _dynamic_quantizer(layer: Layer, graph: Graph) -> Step:
    require(layer.reads == (FLOAT32,), f"its {layer.op} is for float32 only")
    return Step("quantize_dynamically", layer.inputs)


def _fully_connected(layer: Layer, graph: Graph) -> Step:
    transposed, alpha = layer.attributes["transposed"], np.float32(layer.attributes["alpha"])
    names = weight_parts(layer, layer.inputs)
    steps, *tables = (graph.constants[name] for name in names)
    steps = steps.T if transposed else steps
    depth, columns = steps.shape
    tables = [table.repeat(columns) if table.size == 1 else table for table in tables]
    block = layer.attributes.get("block", depth)
    require(
        block >= depth or block % _DEPTHS_PER_WORD == 0, f"it has no kernel for blocks of {block} weights"
    )
    # Without a grid, as in a part of a network, widened weights give the same product.
    grid = grid_of(graph, layer.inputs[DATA]) if layer.weight_format == OWN_MATRIX.name else None
    form = HYBRID_INT8 if grid else INT4_WEIGHTS if stored_format(layer) is INT4_WEIGHTS else INT8_WEIGHTS
    kernel, key = choose_kernel(form.kernel, FLOAT32), f"{columns} of {names[1:]} times {alpha}"
    panels = Prepared(
        f"panels {kernel.number} {transposed} of {names[0]}",
        lambda: pack_panels(steps.astype(np.int8), kernel),
    )
    rest: list[str | Prepared]
    if grid:
        rest = [Prepared(key, lambda: tables[0] * alpha), "", "", "", grid_input(grid)]
    else:
        rest = [
            "",
            "",
            "",
            Prepared(f"blocks of {key}", lambda: _block_table(columns, tables[0] * alpha, *tables[1:])),
        ]
    return Step(
        "fully_connected",
        [layer.inputs[DATA], panels, layer.input(BIAS), *rest],
        {"depth": depth, "columns": columns, "asymmetric": 1, "block": block, "kernel": kernel.number},
        kernel=f"fully_connected_{OWN_MATRIX.kernel if grid else form.kernel}",
        isa=kernel.isa,
    )


def _block_table(columns: int, scales: Array, zeros: Array | None = None) -> Array:
    """[panel, block, scale and perhaps offset, 16]."""
    entries = np.stack([scales] if zeros is None else [scales, -zeros * scales], axis=-1)
    entries = np.pad(
        entries.reshape(columns, -1, entries.shape[-1]), [(0, -columns % PANEL_WIDTH), (0, 0), (0, 0)]
    )
    return aligned(np.moveaxis(entries.reshape(-1, PANEL_WIDTH, *entries.shape[1:]), 1, -1))


def _conv(layer: Layer, graph: Graph) -> Step:
    grid = grid_of(graph, layer.inputs[DATA])
    if grid is None or grid.is_dynamic:
        raise Refusal("its integer Conv needs data that the model rounds to a fixed scale")
    bounds = {"low": grid.lowest * grid.step, "high": (grid.lowest + 255) * grid.step, "clips": 1}
    step = int8_conv.conv(layer, graph)
    return replace(step, numbers={**step.numbers, **bounds})


FORMAT_RULES: dict[str, Rule] = {
    **{form.name: _fully_connected for form in (INT4_WEIGHTS, INT8_WEIGHTS, OWN_MATRIX)},
    OWN_FILTERS.name: _conv,
}
RULES: dict[str, Rule] = {
    "DequantizeLinear": lambda layer, graph: _quantizer(
        "dequantize", layer.writes[0], layer.reads[0], layer, graph
    ),
    "DynamicQuantizeLinear": _dynamic_quantizer,
    "QuantizeLinear": lambda layer, graph: _quantizer(
        "quantize", layer.reads[0], layer.writes[0], layer, graph
    ),
}
