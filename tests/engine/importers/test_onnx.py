"""Whatever ONNX Runtime runs is served; whatever is broken is named."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import engine
from engine import ModelLimits, Options, optimize
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    bfloat16,
    distance,
    encoder,
    literal,
    mlp,
    named,
    normal,
    only,
    onnx_runtime,
    ops,
    weights,
)


def loop(model, x):
    body = Model(prefix="body.")
    body.input("turn", [], np.int64)
    going, state = body.input("going", [], bool), body.input("state", None)
    step = body.graph(body.Identity(going), body.Tanh(body.Add(state, x)))
    return model.Loop(np.int64(3), "", x, body=step)


def scan(model, x):
    body = Model(prefix="body.")
    total = body.Add(body.input("total", [8]), body.input("row", [8]))
    return model.Scan(normal(8), x, body=body.graph(total, body.Neg(total)), num_scan_inputs=1, outputs=2)[1]


def nested_if(model, x):
    def branch(prefix, inner):
        part = Model(prefix=prefix)
        return part.graph(inner(part))

    def choice(part):
        then, otherwise = (
            branch(f"{part.prefix}{op}.", lambda leaf, op=op: getattr(leaf, op)(x)) for op in ("Abs", "Neg")
        )
        return part.If(flag, then_branch=then, else_branch=otherwise)

    flag = model.given(np.bool_(True))
    return model.If(flag, then_branch=branch("a.", choice), else_branch=branch("b.", choice))


def sequence(model, x):
    return model.ConcatFromSequence(model.SequenceInsert(model.SplitToSequence(x), x), axis=0)


def contrib(model, x):
    return model.BiasGelu(x, normal(8), domain="com.microsoft")


def classical(model, x):
    return model.Scaler(x, scale=[2.0], offset=[0.5], domain="ai.onnx.ml")


def strings(model, x):
    words = model.given(np.array(["one", "twö", "?", "one"], object))
    numbers = model.LabelEncoder(words, classes_strings=["one", "twö"], default_int64=3, domain="ai.onnx.ml")
    return model.Add(x, model.Unsqueeze(model.Cast(numbers, to=TensorProto.FLOAT), [1]))


def scalar_and_empty(model, x):
    return model.Concat(model.Mul(x, model.given(np.float32(2))), model.given(normal(0, 8)), axis=0)


def quantized(model, x):
    scale, zero = model.constant(0.05), model.constant(np.int8(0))
    steps = np.random.default_rng(0).integers(-63, 64, (8, 8)).astype(np.int8)
    shared = model.constant(steps)
    for per_column in (False, False, True):
        data = model.DequantizeLinear(model.QuantizeLinear(x, scale, zero), scale, zero)
        matrix = model.DequantizeLinear(
            *([steps, np.full(8, 0.008, np.float32)] if per_column else [shared, 0.008, zero])
        )
        x = model.MatMul(data, matrix)
    return x


def constant_nodes(model, x):
    matrix = model.Constant(value=numpy_helper.from_array(weights(8, 8, 5)))
    return model.Mul(model.MatMul(x, matrix), model.Constant(value_float=2.0))


def doubles(model, x):
    return model.Cast(model.Sqrt(model.Abs(model.Cast(x, to=TensorProto.DOUBLE))), to=TensorProto.FLOAT)


def recurrent(model, x):
    states = model.LSTM(
        model.Unsqueeze(x, [1]),
        normal(1, 32, 8, scale=0.3),
        normal(1, 32, 8, seed=1, scale=0.3),
        hidden_size=8,
    )
    return model.Reshape(states, [-1, 8])


MIDDLES = [
    loop,
    scan,
    nested_if,
    sequence,
    contrib,
    classical,
    strings,
    scalar_and_empty,
    quantized,
    constant_nodes,
    doubles,
    recurrent,
]


@pytest.mark.parametrize("backends", [None, ["CpuRef", "CpuOrt"]])
@pytest.mark.parametrize("precision", [{}, FP16, BF16 | {"scope": "network"}])
@pytest.mark.parametrize("middle", MIDDLES)
def test_any_construct_runs_between_lowered_layers_and_survives_saving(middle, precision, backends, tmp_path):
    model = Model()
    x = model.MatMul(model.given(normal(4, 8)), weights(8, 8))
    proto = model.build(model.MatMul(middle(model, x), weights(8, 3), name="last"))
    options = Options(**precision, backends=backends)
    optimize(proto, options, [model.feed]).save(tmp_path)
    network = engine.load(tmp_path)
    result = network.execute(model.feed, debug=True)

    expected = onnx_runtime(proto, model.feed)
    for outputs in (result.outputs, network.run(model.feed)):
        assert distance(outputs, expected) < (options.tolerance.default_max_error or 1e-5)
    assert named(network, "last").dtype == (options.target or "float32")
    assert result.measurements.keys() == {layer.name for layer in network.layers}
    assert not network.warnings


def test_a_quantised_product_does_not_saturate():
    model = Model()
    rows = model.given(np.full((2, 64), 255, np.uint8))
    assert (
        only(optimize(model.build(model.MatMulInteger(rows, np.full((64, 4), 127, np.int8)))).run(model.feed))
        == 64 * 255 * 127
    ).all()


def test_a_classifier_with_zipmap_and_string_labels():
    model = Model()
    scores = model.Softmax(model.MatMul(model.given(normal(3, 8)), weights(8, 2), name="fc"))
    label = model.Gather(np.array(["cat", "dog"], object), model.ArgMax(scores, axis=1, keepdims=0))
    proto = model.build(label, model.ZipMap(scores, classlabels_strings=["cat", "dog"], domain="ai.onnx.ml"))
    network = optimize(proto, Options(**BF16))
    (labels, maps), (expected_labels, expected_maps) = (
        network.run(model.feed).values(),
        onnx_runtime(proto, model.feed).values(),
    )
    assert [info.dtype for info in network.outputs] == ["string", "sequence<map<string,float32>>"]
    assert labels.tolist() == expected_labels.tolist()
    assert maps == [pytest.approx(row, abs=0.01) for row in expected_maps]
    assert named(network, "fc").dtype == "bfloat16"


def test_local_functions_sparse_weights_unsorted_nodes_and_repeated_names():
    twice = helper.make_function(
        "own",
        "Twice",
        ["a"],
        ["b"],
        [helper.make_node("Add", ["a", "a"], ["b"])],
        [helper.make_opsetid("", 17)],
    )
    model = Model()
    proto = model.build(
        model.Neg(model.Twice(model.MatMul(model.given(normal(2, 3)), "sparse"), domain="own"))
    )
    proto.functions.append(twice)
    values, places = (
        numpy_helper.from_array(np.float32([2, 3]), "sparse"),
        numpy_helper.from_array(np.int64([0, 5])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 2]))
    proto.graph.node.reverse()
    for node in proto.graph.node:
        node.name = "same"
    network = optimize(proto)
    assert ops(network) == ["FullyConnected", "Add", "Neg"]
    assert len({layer.name for layer in network.layers}) == 3
    assert distance(only(network.run(model.feed)), -2 * only(model.feed)[:, ::2] * [2, 3]) < 1e-6


def test_a_function_with_a_default_attribute_and_an_opset_of_its_own():
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    defaults = [helper.make_attribute("alpha", 0.5)]
    model = Model()
    proto = model.build(model.Leak(model.given(np.float32([-4])), domain="own"))
    opsets = [helper.make_opsetid("", 16)]
    proto.functions.append(
        helper.make_function("own", "Leak", ["a"], ["b"], [leaky], opsets, attribute_protos=defaults)
    )
    assert only(optimize(proto).run(model.feed)) == -2


def test_operators_that_exporters_write_ahead_of_their_opset():
    model = Model(14)
    proto = model.build(model.LayerNormalization(model.given(normal(2, 8)), normal(8), normal(8)))
    assert distance(optimize(proto).run(model.feed), onnx_runtime(proto, model.feed)) < 1e-5

    model = Model(17)
    proto = model.build(model.Conv(model.given(np.ones((1, 3, 2), bfloat16)), np.ones((1, 3, 2), bfloat16)))
    result = only(optimize(proto).run(model.feed))
    assert (result.dtype, result.item()) == (bfloat16, 6)


@pytest.mark.parametrize("opset", [6, 7, 9, 13, onnx.defs.onnx_opset_version()])
def test_old_and_new_opsets(opset):
    model, x, matrix = Model(opset), normal(2, 8), weights(8, 8)
    network = optimize(model.build(model.Softplus(model.MatMul(model.given(x), matrix))), Options(**BF16))
    assert [layer.dtype for layer in network.layers] == ["float32", "bfloat16", "float32"]
    assert distance(only(network.run(model.feed)), np.log1p(np.exp(x @ matrix))) < 0.01


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "scale"), [("Upsample", 9, 2.5), ("Resize", 10, 2.0), ("Resize", 10, 0.6)]
)
def test_cpu_ref_gives_the_first_resizes_their_own_meaning(op, opset, scale, mode):
    model = Model(opset)
    proto = model.build(
        getattr(model, op)(model.given(normal(1, 2, 5, 7)), np.float32([1, 1, scale, scale]), mode=mode)
    )
    assert (
        distance(
            optimize(proto, literal(backends=["CpuRef"])).run(model.feed), onnx_runtime(proto, model.feed)
        )
        < 1e-6
    )


def resize_to_computed_sizes(model, x):
    sizes = model.Concat(model.Slice(model.Shape(x), [0], [2]), [9, 9], axis=0)
    return model.Resize(x, normal(0), normal(0), sizes)


def test_the_size_after_a_pool_that_rounds_up_is_the_real_one():
    model = Model(11)
    x = model.input("x", [1, 1, 5, 5])
    pooled = model.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    result, size = (
        optimize(model.build(pooled, model.Shape(pooled)), literal()).run({"x": normal(1, 1, 5, 5)}).values()
    )
    assert size.tolist() == list(result.shape) == [1, 1, 3, 3]


def pool_larger_than_its_input(model, x):
    return model.MaxPool(x, kernel_shape=[6, 6], strides=[2, 2])


def joined_to_an_empty_tensor(model, x):
    return model.Concat(x, model.given(normal(0, 0, 0, 0)), axis=0)


def reversed_to_the_end(model, x):
    return model.Slice(x, [-1], [np.iinfo(np.int64).max], [3], [-1])


@pytest.mark.parametrize(
    "last",
    [resize_to_computed_sizes, pool_larger_than_its_input, reversed_to_the_end, joined_to_an_empty_tensor],
)
def test_where_onnx_runtime_settles_what_the_specification_leaves_open(last):
    model = Model(11)
    proto = model.build(last(model, model.Conv(model.given(normal(1, 2, 5, 5)), normal(2, 2, 1, 1))))
    network = optimize(proto, Options(**FP16, backends=["CpuAcc", "CpuOrt"]), [model.feed])
    assert network.warnings == []
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) < 0.01


def test_outputs_that_are_inputs_or_weights_are_the_callers_own_copies():
    model = Model()
    x, constant = model.given(normal(3)), model.constant(normal(4))
    network = optimize(model.build(x, model.Identity(x), constant), Options(**FP16))
    for value in network.run(model.feed).values():
        value[:] = 0
    assert [value.tolist() for value in network.run(model.feed).values()] == [
        normal(size).tolist() for size in (3, 3, 4)
    ]


@pytest.fixture
def external(tmp_path):
    """A model in its own folder, whose weights, those of a subgraph too, are in a second file."""
    model, branch = Model(), Model(prefix="branch.")
    x = model.MatMul(model.given(normal(2, 8)), weights(8, 8))
    body = branch.graph(branch.MatMul(x, weights(8, 8, 2)))
    proto = model.build(model.If(np.bool_(True), then_branch=body, else_branch=body))
    expected = onnx_runtime(proto, model.feed)
    path = tmp_path / "upload" / "model.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=8)
    return path, model.feed, expected


def test_external_data_is_read_once_and_no_longer_needed(external):
    path, feed, expected = external
    network = optimize(path)
    path.with_name("weights.bin").write_bytes(b"")
    assert distance(network.run(feed), expected) < 1e-6


def test_missing_and_truncated_external_data(external):
    path, data = external[0], external[0].with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(engine.InvalidModel, match=r'"weights\.bin" is truncated'):
        optimize(path)
    data.unlink()
    with pytest.raises(engine.InvalidModel, match=r'"weights\.bin" is missing'):
        optimize(path)
    with pytest.raises(engine.InvalidModel, match="by its path"):
        optimize(path.read_bytes())


@pytest.mark.parametrize("in_subgraph", [False, True])
@pytest.mark.parametrize("location", ["../secret.bin", "..\\secret.bin", "{folder}/secret.bin", "link.bin"])
def test_external_data_cannot_leave_the_models_folder(external, tmp_path, location, in_subgraph):
    path = external[0]
    (tmp_path / "secret.bin").write_bytes(bytes(4096))
    path.with_name("link.bin").symlink_to(tmp_path / "secret.bin")
    proto = onnx.load(path, load_external_data=False)
    graph = proto.graph.node[-1].attribute[0].g if in_subgraph else proto.graph
    graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(engine.InvalidModel, match="outside the model's folder"):
        optimize(path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "empty"),
        (mlp().SerializeToString()[:3000], "truncated"),
        (mlp().SerializeToString()[:-6], "truncated"),
        (b"<html>404</html>", "not an ONNX or TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"PK\x03\x04 checkpoint", "zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(content, complaint):
    with pytest.raises(engine.InvalidModel, match=complaint):
        optimize(content)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: graph.node[0].input.__setitem__(0, "ghost"), '"ghost", which nothing produces'),
        (lambda graph: graph.node[0].input.__setitem__(0, "fc1.out"), "cycle"),
        (lambda graph: graph.node[1].output.__setitem__(0, "fc0.out"), "defined twice"),
        (lambda graph: graph.initializer[0].dims.__setitem__(0, 33), "does not fit its type and shape"),
        (
            lambda graph: graph.initializer[0].dims.__setitem__(slice(None), [16, 64]),
            'node "fc0" .* is not valid',
        ),
        (lambda graph: graph.output.pop(), "no outputs"),
        (lambda graph: graph.input[0].ClearField("type"), "lacks a name or a type"),
    ],
)
def test_a_broken_graph_is_explained(damage, complaint):
    model = mlp()
    damage(model.graph)
    with pytest.raises(engine.InvalidModel, match=complaint):
        optimize(model)


def test_every_unknown_operator_is_listed():
    model = Model()
    proto = model.build(
        model.Frob(model.Relu(model.Twiddle(model.input("x", [1]), domain="acme")), domain="acme")
    )
    with pytest.raises(engine.UnsupportedLayer, match=r"acme\.Twiddle.*acme\.Frob"):
        optimize(proto)


def test_limits_on_nodes_and_depth():
    model = Model()
    proto = model.build(nested_if(model, model.input("x", [1])))
    with pytest.raises(engine.TooLarge, match="7 nodes"):
        optimize(proto, limits=ModelLimits(max_nodes=6))
    with pytest.raises(engine.TooLarge, match="more than 1 deep"):
        optimize(proto, limits=ModelLimits(max_subgraph_depth=1))


SMALL = encoder(width=4, heads=2, blocks=1).SerializeToString()


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_a_damaged_file_builds_or_raises_an_engine_error(seed):
    random, content = np.random.default_rng(seed), bytearray(SMALL)
    for place in random.integers(0, len(content), 2):
        content[place] = random.choice([0, 1, 2, 7, 127, 255, content[place] ^ 1])
    try:
        network = optimize(bytes(content), Options(**FP16, max_error=1.0))
    except engine.EngineError as error:
        assert str(error)
    else:
        assert network.description.model_dump_json()
