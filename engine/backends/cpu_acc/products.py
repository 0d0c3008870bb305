"""Steps for the layers that multiply matrices, and for pooling, which shares Conv's windows."""

from collections.abc import Sequence

import numpy as np

from engine.backends.cpu_acc._native import ProductKernel
from engine.backends.cpu_acc.kernels import choose_for_int8_matrix, choose_for_int16_attention, choose_kernel
from engine.backends.cpu_acc.packing import PANEL_WIDTH, pack_filters, pack_panels, pack_taps, spread_filters
from engine.backends.cpu_acc.steps import Prepared, Refusal, Rule, Step, constant_input, require
from engine.ir.dtypes import BFLOAT16, FLOAT32, SHORT_NAMES, Array
from engine.ir.formats import INT8_MATRIX
from engine.ir.formats.steps import DEEPEST
from engine.ir.graph import ATTENTION, BIAS, DATA, FULLY_CONNECTED, SCALES, WEIGHTS, Graph, Layer
from engine.ir.precision import quantized_format
from engine.ir.windows import AUTO_PADS, WINDOW_SETTING_LIMIT, Window

# Groups of so few channels would leave most of a panel empty. They run as a depthwise Conv does.
_SMALL_GROUPS = (1, 4, 8)


def fully_connected(layer: Layer, graph: Graph) -> Step:
    name, transposed, alpha = layer.inputs[WEIGHTS], layer.attributes["transposed"], layer.attributes["alpha"]
    quantized = quantized_format(layer)
    scales: str | Prepared = ""
    if quantized or alpha != 1:
        own = layer.input(SCALES) if quantized else ""
        count = graph.constants[name].shape[1 - transposed] if quantized else 1
        scales = Prepared(
            f"{count} of {own} times {alpha}",
            lambda: np.full(count, alpha, np.float32) * graph.constants.get(own, 1),
        )
    rest = [layer.input(BIAS), scales]
    dtype = SHORT_NAMES[layer.reads[WEIGHTS]]
    if name not in graph.constants:
        inputs = [layer.inputs[DATA], name, *rest]
        return Step(
            "fully_connected_general",
            inputs,
            {"transposed": transposed},
            kernel=f"fully_connected_general_{dtype}",
        )

    weights = graph.constants[name].T if transposed else graph.constants[name]
    depth, columns = weights.shape
    require(
        not quantized or depth <= DEEPEST,
        f"its int8 sums could overflow at a depth of {depth}",
    )
    kernel = choose_for_int8_matrix(weights) if quantized else choose_kernel(dtype, layer.reads[DATA])
    panels = Prepared(f"panels {kernel.number} {transposed} of {name}", lambda: pack_panels(weights, kernel))
    if multipliers := layer.input(SCALES + 1):
        rest += ["", multipliers]
    return Step(
        "fully_connected",
        [layer.inputs[DATA], panels, *rest],
        {
            "depth": depth,
            "columns": columns,
            "asymmetric": 1 if quantized is INT8_MATRIX else layer.attributes["asymmetric"],
            "kernel": kernel.number,
        },
        kernel=f"fully_connected_{quantized.kernel if quantized else kernel.format}",
        isa=kernel.isa,
    )


def attention(layer: Layer, graph: Graph) -> Step:
    integers = {name: value for name, value in layer.attributes.items() if name != "scale"}
    numbers = {"scale": layer.attributes["scale"]}
    if layer.product_dtype and (kernel := choose_for_int16_attention()):
        integers["kernel"] = kernel.number
        return Step("int16_attention", layer.inputs, integers, numbers, "attention_int16", kernel.isa)
    return Step("attention", layer.inputs, integers, numbers)


def conv_settings(layer: Layer, graph: Graph) -> tuple[Array, dict[str, int | Sequence[int]]]:
    """With its weights."""
    weights, groups = constant_input(layer, graph, WEIGHTS, "weights"), layer.attributes.get("group", 1)
    require(
        weights.ndim > 2 and weights.size and groups > 0 and len(weights) % groups == 0,
        "its weights do not suit its groups",
    )
    return weights, {
        **_window(layer, weights.shape[2:]),
        "channels": weights.shape[1] * groups,
        "columns": len(weights),
    }


def conv(layer: Layer, graph: Graph) -> Step:
    weights, settings = conv_settings(layer, graph)
    name, groups = layer.inputs[WEIGHTS], layer.attributes.get("group", 1)
    bias: str | Prepared = layer.input(BIAS)
    stride = layer.attributes.get("strides", [1])[-1]
    kernel = _conv_kernel(layer, weights, groups)
    settings["kernel"], isa = kernel.number, kernel.isa
    members = weights.shape[1]
    if groups > 1 and len(weights) == groups * members and members in _SMALL_GROUPS:
        isa, settings["members"] = "", members
        op, filters = "depthwise_conv", Prepared(f"taps of {name}", lambda: pack_taps(weights))
    elif (spread := _spread(layer, graph, weights, stride)) > 1:
        op, settings["spread"] = "narrow_conv", spread
        filters = Prepared(
            f"spread {kernel.number} {stride} of {name}",
            lambda: pack_filters(spread_filters(weights, spread, stride), 1, kernel),
        )
        if own := layer.input(BIAS):
            bias = Prepared(f"{spread} copies of {own}", lambda: np.tile(graph.constants[own], spread))
    else:
        op, even_rows = "conv", groups == 1 and _needs_even_rows(layer, weights, kernel)
        filters = Prepared(
            f"filters {kernel.number} {groups} {even_rows} of {name}",
            lambda: pack_filters(weights, groups, kernel, even_rows=even_rows),
        )
        settings |= {"even_rows": 1} if even_rows else {}
        settings |= {"group": groups} if groups > 1 else {}
    shown = "grouped_conv" if op == "depthwise_conv" and members > 1 else op
    return Step(
        op,
        [layer.inputs[DATA], filters, bias, ""],
        settings,
        kernel=f"{shown}_{SHORT_NAMES[layer.reads[WEIGHTS]]}",
        isa=isa,
    )


def _needs_even_rows(layer: Layer, weights: Array, kernel: ProductKernel) -> bool:
    """A bf16 kernel reads pairs. With an odd number of channels, windows start at one only if the stride is even."""
    stride, dilation = (layer.attributes.get(name, [1])[-1] for name in ("strides", "dilations"))
    reads_pairs = kernel.reads_windows and kernel.rows.name == BFLOAT16
    return (
        reads_pairs
        and weights.shape[1] % 2 == 1
        and weights.shape[-1] > 1
        and stride % 2 == 0
        and dilation == 1
    )


def _conv_kernel(layer: Layer, weights: Array, groups: int) -> ProductKernel:
    # Groups are read where they lie, so each must be whole 32-bit words.
    rows = FLOAT32 if groups > 1 and weights.shape[1] % 2 else layer.reads[DATA]
    return choose_kernel(SHORT_NAMES[layer.reads[WEIGHTS]], rows, windows=groups > 1)


def conv_transpose(layer: Layer, graph: Graph) -> Step:
    weights, name = constant_input(layer, graph, WEIGHTS, "weights"), layer.inputs[WEIGHTS]
    require(weights.ndim > 2 and weights.size, "its weights are malformed")
    require(layer.attributes.get("group", 1) == 1, "its ConvTranspose has no groups")
    window, spatial = _window(layer, weights.shape[2:]), weights.ndim - 2
    require(
        not window["padding"] and "output_shape" not in layer.attributes,
        "its ConvTranspose needs explicit pads",
    )
    extra = layer.attributes.get("output_padding", [0] * spatial)
    require(
        len(extra) == spatial and all(0 <= size < WINDOW_SETTING_LIMIT for size in extra),
        "its window is malformed",
    )
    kernel = choose_kernel(SHORT_NAMES[layer.reads[WEIGHTS]], layer.reads[DATA])
    panels = Prepared(
        f"transposed filters {kernel.number} of {name}",
        lambda: pack_panels(np.moveaxis(weights, 1, -1).reshape(len(weights), -1), kernel),
    )
    settings = {**window, "output_padding": extra, "channels": len(weights), "columns": weights.shape[1]}
    return Step(
        "conv_transpose",
        [layer.inputs[DATA], panels, layer.input(BIAS)],
        settings | {"kernel": kernel.number},
        isa=kernel.isa,
    )


def _spread(layer: Layer, graph: Graph, weights: Array, stride: int) -> int:
    """How many neighbouring pixels one panel should compute."""
    plain = layer.attributes.get("group", 1) == 1 and layer.attributes.get("dilations", [1])[-1] == 1
    if not plain or (layer.input(BIAS) and layer.inputs[BIAS] not in graph.constants):
        return 1
    # Windows that do not overlap share no work.
    return max(1, PANEL_WIDTH // len(weights)) if weights.shape[-1] >= 2 * stride else 1


def pool(layer: Layer, graph: Graph) -> Step:
    kernel = layer.attributes["kernel_shape"]
    pads = layer.attributes.get("pads", ())
    require(
        all(pad < size for pad, size in zip(pads, kernel * 2, strict=False)),
        "its padding is as large as its window",
    )
    settings = {**_window(layer, kernel), "count_include_pad": layer.attributes.get("count_include_pad", 0)}
    return Step("max_pool" if layer.op == "MaxPool" else "average_pool", layer.inputs, settings)


def _window(layer: Layer, kernel: Sequence[int]) -> dict[str, int | Sequence[int]]:
    require(len(kernel) <= 2, f"its {layer.op} has at most two spatial dimensions")
    window = Window.of(layer.attributes, kernel)
    if refusal := window.refusal():
        raise Refusal(refusal)
    return {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.pads,
        "padding": AUTO_PADS.index(window.auto_pad),  # The enum in window.h has the same order.
        "ceil_mode": int(window.ceil_mode),
    }


RULES: dict[str, Rule] = {
    ATTENTION: attention,
    FULLY_CONNECTED: fully_connected,
    "AveragePool": pool,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": lambda layer, _: Step("global_average_pool", layer.inputs),
    "MatMul": lambda layer, _: Step("matmul", layer.inputs),
    "MaxPool": pool,
}
