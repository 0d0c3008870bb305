"""Whatever the graph, the options and the backends' moods, the network is well formed and within budget."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from engine import Options, load, optimize
from engine.backends import BACKENDS
from tests.engine.fallbacks import fallbacks
from tests.engine.models import BF16, FP16, Model, distance, normal, onnx_runtime, weights
from tests.engine.placement.toys import install, toy

PRECISIONS = [
    *(half | {"scope": scope} for half in (FP16, BF16) for scope in ("network", "matmul", "weights")),
    FP16 | {"hybrid_int8": True},
    {"hybrid_int8": True},
]


@st.composite
def graphs(draw):
    model = Model()
    tensors = [model.input(name, ["rows", 8]) for name in "xy"]
    matrices = [model.constant(weights(8, 8, seed)) for seed in range(2)]
    vector = model.constant(normal(8))
    for index in range(draw(st.integers(1, 10))):
        first, second = (draw(st.sampled_from(tensors[::-1])) for _ in range(2))
        op = draw(st.sampled_from(["Gemm", "MatMul", "Add", "Mul", "Tanh", "Relu", "Softmax", "Atan", "Sin"]))
        matrix = draw(st.sampled_from(matrices))
        others = {
            "Gemm": [matrix, vector],
            "MatMul": [matrix],
            "Add": [second],
            "Mul": [draw(st.sampled_from([second, vector]))],
        }
        tensors.append(getattr(model, op)(first, *others.get(op, []), name=f"n{index}"))
    outputs = {tensors[-1], *draw(st.lists(st.sampled_from([*tensors, vector]), max_size=3))}
    return model.build(*sorted(outputs))


def moody(backend_id, mood):
    def refuses(layer):
        return zlib.crc32(f"{mood} {backend_id} {layer.name} {layer.reads}".encode()) % 3 == 0

    return toy(backend_id, refuses)


def check_structure(network, constants):
    dtype_of, partition_of, converter_of = {info.name: info.dtype for info in network.inputs}, {}, {}
    conversions = set()
    for layer in network.layers:
        variable = [name for name in layer.inputs if not name.startswith(constants)]
        assert all(name in dtype_of for name in variable), "a layer runs before its input exists"
        assert {dtype_of[name] for name in variable} <= {layer.dtype}, (
            "a layer reads a dtype that it does not report"
        )
        assert all(partition_of.get(name, 0) <= layer.partition for name in variable), (
            "partitions form a cycle"
        )
        if layer.op.startswith("Convert"):
            assert layer.inputs[0] not in converter_of, "a converter undoes another"
            assert (layer.inputs[0], layer.op) not in conversions, "a conversion is made twice"
            conversions.add((layer.inputs[0], layer.op))
            converter_of[layer.outputs[0]] = layer
        dtype_of |= dict.fromkeys(layer.outputs, layer.output_dtype)
        partition_of |= dict.fromkeys(layer.outputs, layer.partition)
    partitions = [(layer.partition, layer.backend) for layer in network.layers]
    assert partitions == sorted(partitions)
    assert len(set(partitions)) == network.summary.partitions


@settings(max_examples=120)
@given(model=graphs(), precision=st.sampled_from(PRECISIONS), toys=st.booleans(), data=st.data())
def test_random_graphs(model, precision, toys, data):
    names, ids = st.sampled_from([node.name for node in model.graph.node]), ["CpuAcc", "CpuOrt", "CpuRef"]
    options = Options(
        **precision,
        backends=data.draw(st.none() | st.permutations(ids)),
        pin_backends=data.draw(st.dictionaries(names, st.sampled_from(ids), max_size=3)),
        keep_fp32=data.draw(st.lists(names, max_size=2)),
        max_error=data.draw(st.sampled_from([None, 3e-3, 3e-4])),
    )
    feed, mood = {"x": normal(5, 8), "y": normal(5, 8, seed=1)}, data.draw(st.integers(0, 99))
    with pytest.MonkeyPatch.context() as patch:
        install(patch, *([moody("CpuAcc", mood), moody("CpuOrt", mood), toy("CpuRef")] if toys else BACKENDS))
        network = optimize(model, options, [feed])
        outputs = network.run(feed)

    assert fallbacks(network) == []
    check_structure(network, "constant")
    error = distance(outputs, onnx_runtime(model, feed))
    assert error <= network.accuracy.max_error + 1e-6
    assert error == pytest.approx(
        max(found.overall_error for found in network.accuracy.outputs.values()), abs=2e-6
    )
    assert {value.dtype.name for value in outputs.values()} == {"float32"}
    for layer in network.layers:
        if (
            options.effective_scope == "network"
            and layer.dtype == "float32"
            and not layer.op.startswith("Convert")
        ):
            assert layer.reason, f"{layer.name} is float32 without a reason"


def grow(draw, model, tensors, matrices, depth):
    """Adds layers, some with bodies that read any tensor around them. Sibling bodies use the same names."""
    matrices = [*matrices, model.constant(weights(8, 8, draw(st.integers(0, 2))))]
    tensors = list(tensors)

    def pick(among):
        return draw(st.sampled_from(among[::-1]))

    def body(*formals):
        inner = Model(prefix=f"{model.prefix}in/")
        own = [inner.input(f"{inner.prefix}{name}", shape, dtype) for name, shape, dtype in formals]
        made = grow(draw, inner, [*tensors, *own[2:]], matrices, depth + 1)
        results = [(inner.Identity(name), TensorProto.BOOL) for name in own[1:2]]
        results += [(inner.Identity(name), TensorProto.FLOAT) for name in (made[-1], pick(made))]
        ports = [helper.make_tensor_value_info(name, code, None) for name, code in results]
        return helper.make_graph(inner.nodes, "body", inner.inputs, ports, inner.constants)

    for _ in range(draw(st.integers(0 if depth else 2, 4))):
        op = draw(st.sampled_from([*["If", "Loop"] * (depth < 2), "MatMul", "MatMul", "Add", "Tanh", "Atan"]))
        if op == "If":
            flag = pick(["flag", "flag", model.Not("flag"), np.array(True)])
            tensors += model.If(flag, then_branch=body(), else_branch=body(), outputs=2)
        elif op == "Loop":
            formals = [
                ("trip", [], np.int64),
                ("going", [], bool),
                *((name, None, np.float32) for name in "ab"),
            ]
            trips = np.array(draw(st.integers(0, 2)))
            tensors += model.Loop(trips, "", pick(tensors), pick(tensors), body=body(*formals), outputs=2)
        else:
            other = {"MatMul": [pick(matrices)], "Add": [pick(tensors)]}.get(op, [])
            tensors.append(getattr(model, op)(pick(tensors), *other))
    return tensors


@settings(max_examples=25)
@given(precision=st.sampled_from([{}, *PRECISIONS]), toys=st.booleans(), data=st.data())
def test_random_control_flow(tmp_path_factory, precision, toys, data):
    model, folder = Model(), tmp_path_factory.mktemp("network")
    model.input("flag", [], bool)
    tensors = grow(data.draw, model, [model.input("x", ["rows", 8])], [], 0)
    proto = model.build(*tensors[-2:])
    feeds = [{"x": normal(5, 8), "flag": np.array(flag)} for flag in (True, False)]
    backends = data.draw(st.none() | st.permutations(["CpuAcc", "CpuOrt", "CpuRef"]))
    mood = data.draw(st.integers(0, 99))
    with pytest.MonkeyPatch.context() as patch:
        install(patch, *([moody("CpuAcc", mood), *BACKENDS[2:]] if toys else BACKENDS))
        optimize(proto, Options(**precision, backends=backends), feeds).save(folder)
        network = load(folder)
        answers = [network.run(feed) for feed in feeds]
        network.export_onnx(folder / "export.onnx")

    assert fallbacks(network) == []
    assert len({layer.name for layer in network.layers}) == len(network.layers)
    for feed, outputs in zip(feeds, answers, strict=True):
        limit = 2 * (network.accuracy.max_error or 1e-5)
        assert distance(outputs, onnx_runtime(proto, feed)) <= limit
        if "reduce_fp32_to_bf16" not in precision:
            assert distance(onnx_runtime(folder / "export.onnx", feed), outputs) <= limit
