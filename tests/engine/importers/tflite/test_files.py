"""Names, shapes, and what happens to files that are damaged or ask for too much."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from engine import optimize
from engine.errors import EngineError, InvalidModel, TooLarge, UnsupportedLayer
from engine.importers.tflite import convert
from engine.importers.tflite.operators import RULES
from tests.engine.importers.tflite.files import VALID, Fused, Model, floats, i32
from tests.engine.importers.tflite.oracle import assert_matches


def small_network():
    model = Model()
    x = model.input(floats(2, 5, 7, 3), dynamic=[0], name="serving_default_image:0")
    x = model.conv(x, 2, 3, size=1, fusedActivationFunction=Fused.RELU, out=model.tensor(name="stem"))
    x = model.op("MEAN", x, i32([1, 2]), keepDims=False, out=model.tensor(name="pool"))
    weights = model.constant(np.int8([[1, 2], [3, 4], [5, 6]]), scale=[0.1, 0.2, 0.3])
    return model.returns(
        model.op("FULLY_CONNECTED", x, weights, floats(3), out=model.tensor(name="logits:0"))
    )


def sizes(info):
    return [
        size.dim_value if size.HasField("dim_value") else None for size in info.type.tensor_type.shape.dim
    ]


def test_inputs_and_outputs_keep_their_names_layout_and_dynamic_sizes():
    graph = convert(bytes(small_network())).graph
    assert [(info.name, sizes(info)) for info in (*graph.input, *graph.output)] == [
        ("serving_default_image:0", [None, 5, 7, 3]),
        ("logits:0", [None, 3]),
    ]


def test_the_node_that_does_the_work_is_named_after_the_operators_output():
    names = {node.op_type: node.name for node in convert(bytes(small_network())).graph.node}
    assert (names["Conv"], names["GlobalAveragePool"], names["MatMul"]) == ("stem", "pool", "logits:0")
    assert names["Relu"] == "stem/Relu"


def test_outputs_that_no_node_computes():
    model = Model()
    x = model.input(floats(3, 5))
    negated = model.op("NEG", x)
    unchanged = [model.op("RESHAPE", source, i32([3, 5])) for source in (x, negated, negated)]
    assert_matches(model.returns(x, *unchanged, negated, model.op("RANK", x, out=np.int32)))


def test_tensors_that_share_a_name_or_have_none():
    model = Model()
    x = model.op("NEG", model.input(floats(3), name="x"), out=model.tensor(name="y"))
    nameless = model.op("ABS", x)
    model.table.tensors[nameless].name = None
    assert_matches(model.returns(model.op("EXP", nameless, out=model.tensor(name="y"))))


def test_an_operator_code_in_either_of_its_two_fields():
    for field in ("builtinCode", "deprecatedBuiltinCode"):
        model = Model()
        model.returns(model.op("MUL", model.input(floats(3)), floats(3, seed=1)))
        setattr(model.file.operatorCodes[0], field, 0)
        assert_matches(model)


def test_weights_stored_behind_the_flatbuffer():
    model, weights = Model(), floats(3, seed=1)
    model.returns(model.op("MUL", model.input(floats(3), name="x"), weights, out=model.tensor(name="y")))
    buffer = model.file.buffers[-1]
    buffer.data, buffer.offset, buffer.size = None, 1024, weights.nbytes
    data = bytes(model).ljust(1024, b"\0") + weights.tobytes()
    np.testing.assert_array_equal(optimize(data).run(model.feed)["y"], floats(3) * weights)
    with pytest.raises(InvalidModel, match="cut short"):
        convert(data[:-1])


def test_one_error_lists_everything_that_is_unsupported():
    model = Model()
    branch = model.subgraph()
    branch.returns(branch.op("MATRIX_DIAG", branch.input(floats(3))))
    x = model.input(floats(3, 5))
    x = model.op("FlexErf", x, out=model.tensor(shape=(3, 5), name="erf"))
    x = model.op("SUM", x, model.input(i32(0)), out=model.tensor(shape=[5], name="total"), keepDims=False)
    x = model.op("ADD", x, x, fusedActivationFunction=Fused.SIGN_BIT)
    x = model.op("IF", model.input(True), x, thenSubgraphIndex=1, elseSubgraphIndex=1)
    words = model.op("GATHER", model.tensor("STRING", [3]), i32([0]), out="STRING")
    model.op("NEG", x)
    model.file.operatorCodes[-1].builtinCode = 9999
    with pytest.raises(UnsupportedLayer) as refusal:
        convert(bytes(model.returns(x, words)))
    for part in (
        'custom operator "FlexErf" (at "erf")',
        'SUM with axes computed at run time (at "total")',
        "ADD with the fused activation SIGN_BIT",
        "MATRIX_DIAG",
        "GATHER with STRING tensors",
        "builtin operator 9999",
    ):
        assert part in str(refusal.value)


def test_a_subgraph_that_nothing_calls_may_hold_anything():
    model = small_network()
    training = model.subgraph()
    training.returns(training.op("FlexSave", training.input(floats(3))))
    assert convert(bytes(model)) == convert(bytes(small_network()))


def set_on(path, **fields):
    return lambda model: vars(path(model)).update(fields)


def conv(model):
    return model.table.operators[0]


def kernel(model):
    return model.table.tensors[conv(model).inputs[1]]


def quantization(model):
    return next(tensor.quantization for tensor in model.table.tensors if tensor.quantization)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (set_on(lambda model: model.file, version=2), "schema version is 2"),
        (set_on(lambda model: model.file, subgraphs=[]), "no outputs"),
        (set_on(conv, opcodeIndex=9), "operator code 9 but has 3"),
        (set_on(conv, inputs=[0, 99]), "tensor 99"),
        (set_on(conv, inputs=[0]), 'CONV_2D "stem" is not valid: input 1 is missing'),
        (set_on(conv, outputs=[0]), "written twice"),
        (set_on(kernel, buffer=99), "buffer 99"),
        (set_on(kernel, buffer=0), "has no data"),
        (set_on(kernel, shape=[2**30, 2**30, 1, 3]), "bytes but has 24"),
        (set_on(kernel, shape=[3, 1, 1, 2]), "filters of depth 2 do not fit 3 input channels"),
        (set_on(lambda model: conv(model).builtinOptions, strideW=0), "stride_w is 0"),
        (set_on(quantization, scale=[1.0, 1.0], zeroPoint=[0, 0]), "2 scales along axis 0"),
        (set_on(quantization, scale=[1.0, float("nan"), 1.0]), "not finite"),
        (lambda model: model.table.operators.reverse(), "no earlier operator writes it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(damage, message):
    model = small_network()
    damage(model)
    with pytest.raises(InvalidModel, match=message):
        convert(bytes(model))


def test_operands_that_do_not_fit_name_their_operator():
    model = Model()
    model.returns(model.op("ADD", model.input(floats(3, 5)), floats(4), out=model.tensor(name="sum")))
    with pytest.raises(InvalidModel, match=r'ADD "sum" is not valid: .*float32 \[3, 5\], float32 \[4\]'):
        convert(bytes(model))


def test_a_window_larger_than_its_input():
    model = Model()
    with pytest.raises(InvalidModel, match=r"window of \[3, 3\] does not fit in \[2, 7\]"):
        convert(bytes(model.returns(model.conv(model.input(floats(1, 2, 7, 3)), 2, 3, padding=VALID))))


def test_subgraphs_may_not_recurse_or_nest_without_end():
    def calls(depth, last):
        model = Model()
        for subgraph in [model, *(model.subgraph() for _ in range(depth))]:
            callee = subgraph.index + 1 if subgraph.index < depth else last
            x = subgraph.input(floats(3))
            subgraph.returns(subgraph.op("STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=callee))
        return bytes(model)

    with pytest.raises(InvalidModel, match="calls itself"):
        convert(calls(2, last=1))
    with pytest.raises(InvalidModel, match="subgraph 7 but has 3"):
        convert(calls(2, last=7))
    with pytest.raises(TooLarge, match="over 16 deep"):
        convert(calls(20, last=0))


def test_every_truncation_is_refused():
    data = bytes(small_network())
    for length in range(0, len(data) - 8, 7):
        with pytest.raises(InvalidModel):
            convert(data[:length])


def test_a_changed_byte_gives_an_engine_error_or_a_valid_model():
    data, random = bytes(small_network()), np.random.default_rng(0)
    refused = 0
    for _ in range(400):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.choice([0, 1, 2, 4, 127, 128, 255])
        try:
            onnx.checker.check_model(convert(bytes(changed)), full_check=True)
        except EngineError:
            refused += 1
    assert 50 < refused < 350


def test_the_manual_lists_exactly_the_supported_operators():
    manual = (Path(__file__).parents[4] / "docs" / "models.md").read_text()
    table = manual.split("### TFLite operators")[1].split("\n#")[0]
    rows = "".join(line for line in table.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`([A-Z0-9_]+)`", rows)) == sorted(RULES)
