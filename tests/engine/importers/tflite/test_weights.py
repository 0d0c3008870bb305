"""fp16, sparse, dynamic-range and fully quantised files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper

from engine import Options, optimize
from engine.importers.tflite import convert
from tests.engine.importers.tflite.files import SAME, Fused, Model, floats, i32, integers
from tests.engine.importers.tflite.oracle import (
    REFERENCE,
    LiteRT,
    assert_matches,
    node_counts,
    relative_error,
)


def int8(*shape, seed=0):
    return integers(*shape, low=-127, high=128, dtype=np.int8, seed=seed)


def scales(count):
    return floats(count, low=1) / 300


def test_fp16_weights_become_float32_constants():
    model = Model()
    kernel, bias = (
        model.op("DEQUANTIZE", floats(*shape).astype(np.float16)) for shape in ((4, 3, 3, 2), (4,))
    )
    x = model.input(floats(1, 5, 7, 2))
    assert_matches(model.returns(model.op("CONV_2D", x, kernel, bias, padding=SAME, strideH=1, strideW=1)))
    assert node_counts(model) == {"Conv": 1, "Transpose": 2}


def compressed(segments, indices):
    level = schema.DimensionMetadataT()
    level.format = schema.DimensionType.SPARSE_CSR
    level.arraySegmentsType, level.arraySegments = (
        schema.SparseIndexVector.Uint16Vector,
        schema.Uint16VectorT(),
    )
    level.arrayIndicesType, level.arrayIndices = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT()
    level.arraySegments.values, level.arrayIndices.values = segments, indices
    return level


def dense(size):
    level = schema.DimensionMetadataT()
    level.denseSize = size
    return level


@pytest.mark.parametrize("block", [None, (1, 3), (2, 2)], ids=str)
def test_sparse_weights(block):
    rows = 4 // block[0] if block else 4
    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = ([0, 1, 2, 3], [0, 1]) if block else ([0, 1], [])
    columns = compressed([0, 2, *[2] * (rows - 2), 3], [0, 1, 1])
    sparsity.dimMetadata = [dense(rows), columns, *map(dense, block or ())]
    model = Model()
    stored = model.constant(floats(3, *block or ()), shape=(4, 6), sparsity=sparsity)
    weights = model.op("DENSIFY", stored, out=model.tensor(shape=(4, 6)))
    assert_matches(model.returns(model.op("ADD", model.input(floats(4, 6)), weights)))


def hybrid_fully_connected(weights, scale, **options):
    model = Model()
    x = model.input(floats(2, 3, weights.shape[1]))
    stored = model.constant(weights, scale=scale)
    return model.returns(model.op("FULLY_CONNECTED", x, stored, floats(len(weights)), **options))


@pytest.mark.parametrize("scale", [np.float32(0.01), scales(9)], ids=["per tensor", "per channel"])
def test_dynamic_range_fully_connected_keeps_the_files_integers_and_scales(scale):
    network = optimize(bytes(hybrid_fully_connected(int8(9, 37), scale, keepNumDims=True)))
    assert [(layer.op, layer.weight_dtype) for layer in network.layers] == [("FullyConnected", "int8")]
    summary = network.description.summary
    assert summary.weight_bytes_after == summary.weight_bytes_before == 9 * 37 + 4 * 9 * (1 + scale.ndim)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"reduce_fp32_to_fp16": True},
        {"reduce_fp32_to_bf16": True, "scope": "network"},
        {"max_error": 1e-4},
        {"reduce_fp32_to_int4": True, "max_error": 1e-4},
        {"reduce_fp32_to_int4": True, "reduce_fp32_to_fp16": True, "max_error": 1e-4, "backends": ["CpuAcc"]},
    ],
    ids=["nothing", "fp16", "bf16", "a tight budget", "int4 that is undone", "and fp16"],
)
def test_dynamic_range_layers_stay_as_they_came_and_are_measured_against_the_files_answer(asked, asymmetric):
    model = Model()
    x = model.input(floats(4, 37))
    for shape in (24, 37), (9, 24):
        x = model.op(
            "FULLY_CONNECTED",
            x,
            model.constant(int8(*shape), scale=0.01),
            floats(shape[0]),
            asymmetricQuantizeInputs=asymmetric,
            fusedActivationFunction=Fused.RELU if shape[0] == 24 else Fused.NONE,
        )
    data = bytes(model.returns(x))
    network = optimize(data, Options(**asked))
    assert [(layer.op, layer.dtype) for layer in network.layers] == [
        (op, "float32") for op in ("FullyConnected", "Relu", "FullyConnected")
    ]
    assert all("hybrid" in layer.kernel for layer in network.layers)
    assert network.accuracy.relative_error < 1e-6
    feed = network.example_inputs()
    for name, expected in LiteRT(data, REFERENCE).run(feed).items():
        assert relative_error(network.run(feed)[name], expected) < 1e-5


def test_a_dynamic_range_layer_that_int8_changes_too_much_goes_back_to_the_files_rounding():
    data = bytes(hybrid_fully_connected(int8(9, 37), 0.01, keepNumDims=True))
    network = optimize(data, Options(reduce_fp32_to_int8=True, max_error=1e-4, backends=["CpuAcc"]))
    assert "hybrid" in network.layers[0].kernel
    assert [(layer.dtype, layer.weight_dtype) for layer in network.accuracy.raised] == [("float32", "int8")]
    assert network.accuracy.relative_error < 1e-6


@pytest.mark.parametrize("scale", [0.01, scales(9)], ids=["per tensor", "per channel"])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_fully_connected(scale, keep, asymmetric):
    model = hybrid_fully_connected(int8(9, 37), scale, keepNumDims=keep, asymmetricQuantizeInputs=asymmetric)
    assert_matches(model, tolerance=1e-4)


def test_hybrid_weights_under_the_old_unsigned_type():
    assert_matches(hybrid_fully_connected(int8(9, 37).view(np.uint8), 0.01), tolerance=1e-4)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_batch_matmul(adjoint, asymmetric):
    model = Model()
    weights = model.constant(int8(9, 37) if adjoint else int8(37, 9), scale=0.01)
    model.returns(
        model.op(
            "BATCH_MATMUL",
            model.input(floats(2, 3, 37)),
            weights,
            adjY=adjoint,
            asymmetricQuantizeInputs=asymmetric,
        )
    )
    assert_matches(model, tolerance=1e-4)


@pytest.mark.parametrize("zero_point", [0, 5])
def test_hybrid_fully_connected_after_a_dequantised_lookup(zero_point):
    model, quantization = Model(), {"scale": 0.02, "zero_point": zero_point}
    table, indices = model.constant(int8(9, 37), **quantization), model.input(i32([8, 0, 3]))
    rows = model.op(
        "DEQUANTIZE", model.op("GATHER", table, indices, out=model.tensor(np.int8, **quantization))
    )
    model.returns(model.op("FULLY_CONNECTED", rows, model.constant(int8(5, 37), scale=scales(5)), None))
    assert_matches(model, tolerance=1e-4)
    assert optimize(bytes(model)).layers[-1].weight_dtype == "int8"


def test_hybrid_conv_is_a_float_conv():
    model = Model()
    kernel = model.constant(int8(4, 3, 3, 5), scale=scales(4))
    x = model.input(floats(1, 5, 7, 5))
    model.returns(model.op("CONV_2D", x, kernel, floats(4), padding=SAME, strideH=1, strideW=1))
    assert node_counts(model) == {"Conv": 1, "Transpose": 2}
    [actual], [expected] = (runner(bytes(model)).run(model.feed).values() for runner in (optimize, LiteRT))
    assert relative_error(actual, expected) < 0.01  # LiteRT also rounds the input to 8 bits.


@pytest.mark.parametrize("scale", [0.01, scales(9)], ids=["per tensor", "per row"])
def test_quantised_embedding_table_stays_int8(scale):
    model = Model()
    table = model.constant(int8(9, 5), scale=scale)
    assert_matches(model.returns(model.op("EMBEDDING_LOOKUP", model.input(i32([8, 0, 3])), table)))
    stored = [numpy_helper.to_array(tensor) for tensor in convert(bytes(model)).graph.initializer]
    assert [array.dtype for array in stored if array.shape == (9, 5)] == [np.int8]


def test_int4_weights():
    model = Model()
    packed = model.constant(
        integers(27, low=0, high=256, dtype=np.uint8), dtype="INT4", shape=(9, 6), scale=0.1
    )
    assert_matches(model.returns(model.op("EMBEDDING_LOOKUP", model.input(i32([8, 0, 3])), packed)))


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -7), (np.uint8, 120), (np.int16, 0)])
def test_quantize_and_dequantize(dtype, zero_point):
    model = Model()
    stored = model.tensor(dtype, scale=0.0173, zero_point=zero_point)
    model.op("QUANTIZE", model.input(floats(3, 5, 7) * 2), out=stored)
    assert_matches(model.returns(stored, model.op("DEQUANTIZE", stored)))


def int8_input(model, seed=0):
    return model.input(int8(2, 5, 7, 3, seed=seed), scale=0.02 + seed / 100, zero_point=-5)


def int8_result(model):
    return model.tensor(np.int8, scale=0.06, zero_point=11)


@pytest.mark.parametrize(
    ("name", "shape", "axis"), [("CONV_2D", (6, 3, 2, 3), 0), ("DEPTHWISE_CONV_2D", (1, 3, 2, 6), 3)]
)
def test_int8_convolution(name, shape, axis):
    model = Model()
    kernel = model.constant(int8(*shape), scale=scales(6), axis=axis)
    bias = model.constant(integers(6, low=-9000, high=9000), scale=scales(6) * np.float32(0.02))
    options = {"padding": SAME, "strideH": 2, "strideW": 1, "fusedActivationFunction": Fused.RELU6}
    model.returns(model.op(name, int8_input(model), kernel, bias, out=int8_result(model), **options))
    assert_matches(model, steps=1)


def test_int8_fully_connected_is_not_taken_for_a_hybrid_one():
    model = Model()
    weights, bias = model.constant(int8(9, 21), scale=0.004), model.constant(integers(9) * 999, scale=0.00008)
    model.returns(model.op("FULLY_CONNECTED", int8_input(model), weights, bias, out=int8_result(model)))
    assert_matches(model, steps=1)
    nodes = convert(bytes(model)).graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    assert [producers[node.input[0]] for node in nodes if node.op_type == "MatMul"] == ["DequantizeLinear"]


@pytest.mark.parametrize("name", ["ADD", "MUL", "SUB"])
def test_int8_arithmetic(name):
    model = Model()
    model.returns(model.op(name, int8_input(model), int8_input(model, 1), out=int8_result(model)))
    assert_matches(model, steps=1)


def test_int8_padding_is_the_zero_point():
    model = Model()
    result = model.tensor(np.int8, scale=0.02, zero_point=-5)
    assert_matches(model.returns(model.op("PAD", int8_input(model), i32([[0, 1]] * 4), out=result)))


def test_quantised_inputs_and_outputs_show_their_scale_and_zero_point():
    model = Model()
    x = model.input(integers(3, 5, low=0, high=256, dtype=np.uint8), scale=0.25, zero_point=128)
    assert_matches(
        model.returns(model.op("QUANTIZE", x, out=model.tensor(np.int8, scale=0.125, zero_point=-3)))
    )
    graph = convert(bytes(model)).graph
    shown = [
        {entry.key: entry.value for entry in info.metadata_props} for info in (*graph.input, *graph.output)
    ]
    assert shown == [{"scale": "0.25", "zero_point": "128"}, {"scale": "0.125", "zero_point": "-3"}]


def test_tied_weights_are_stored_once():
    model = Model()
    weights, x = model.constant(floats(7, 7)), model.input(floats(3, 7))
    for _ in range(2):
        x = model.op("FULLY_CONNECTED", x, weights, None)
    assert len(convert(bytes(model.returns(x))).graph.initializer) == 1


def test_tied_dynamic_range_weights():
    model = Model()
    weights, x = model.constant(int8(3, 3), scale=scales(3)), model.input(floats(5, 3))
    for _ in range(2):
        x = model.op("FULLY_CONNECTED", x, weights, None)
    assert_matches(model.returns(x), tolerance=1e-4)
