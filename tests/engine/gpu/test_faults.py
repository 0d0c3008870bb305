"""Overflow, bad input, cancelling, and a device that is full or lost."""

import threading

import numpy as np
import pytest

import engine
from engine import Options, RunControl, optimize
from tests.engine.gpu.models import in_every_way
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    distance,
    literal,
    mlp,
    named,
    normal,
    only,
    onnx_runtime,
)

ONES = np.ones((8, 8), np.float32)
ZEROS = np.zeros(8, np.float32)
# Each makes an infinity vanish, so that the output alone shows nothing.
ENDINGS = {
    "sigmoid": lambda model, x: model.Sigmoid(model.Mul(x, 1e-2)),
    "fused relu": lambda model, x: model.Relu(model.Gemm(x, np.float32(np.eye(8) - 0.1), ZEROS)),
    "relu": lambda model, x: model.Relu(model.Sub(ZEROS + 1, x)),
    "moved, then clipped": lambda model, x: model.Clip(model.Transpose(x), 0.0, 6.0),
    "norm": lambda model, x: model.LayerNormalization(x, ZEROS + 1),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("size", "layer"), [(1e4, "sum"), (1e5, "x/ConvertFp32ToFp16")])
def test_an_overflow_is_named_and_answered_in_float32_on_the_gpu(device, ending, size, layer):
    model = Model()
    x = model.MatMul(model.input("x", [2, 8]), np.triu(ONES), name="sum")
    proto, tame = model.build(ENDINGS[ending](model, x)), {"x": normal(2, 8)}
    network, wild = optimize(proto, Options(**FP16), [tame]), {"x": ONES[:2] * size}
    results = [network.execute(wild)]
    assert not any(result.overflowed for result in in_every_way(network, tame))
    for result in [*results, *in_every_way(network, wild)]:
        assert f'overflowed 16 bits in layer "{layer}"' in result.warnings[0]
        assert {(ran.backend, ran.dtype) for ran in result.layers} == {("GpuAcc", "float32")}
        assert distance(result.outputs, onnx_runtime(proto, wild)) < 1e-5


@pytest.mark.parametrize("spoilt", ["query", "key"])
def test_an_overflow_that_makes_every_score_minus_infinity_is_run_again(device, spoilt):
    model = Model()
    given = {role: model.input(role, [1, 2, 8, 8]) for role in ("query", "key", "value")}
    given[spoilt] = model.MatMul(given[spoilt], ONES, name="sum")
    shares = model.Softmax(model.MatMul(given["query"], given["key"]), axis=-1)
    proto, tame = model.build(model.MatMul(shares, given["value"])), dict.fromkeys(given, normal(1, 2, 8, 8))
    network = optimize(proto, Options(**FP16), [tame])
    assert [layer.dtype for layer in network.layers if layer.op == "Attention"] == ["float16"]
    ones = np.ones((1, 2, 8, 8), np.float32)
    wild = tame | {"query": ones, "key": ones} | {spoilt: ones * -1e4}
    in_every_way(network, tame)
    for result in in_every_way(network, wild):
        assert 'overflowed 16 bits in layer "sum"' in result.warnings[0]
        assert distance(result.outputs, onnx_runtime(proto, wild)) < 1e-5


def test_bfloat16_overflows_as_it_is_converted(device):
    model = Model()
    proto = model.build(model.Tanh(model.MatMul(model.input("x", [1, 8]), ONES / 16)))
    network = optimize(proto, Options(**BF16))
    assert all(
        result.overflowed for result in in_every_way(network, {"x": ONES[:1] * np.finfo(np.float32).max})
    )


def test_a_size_that_overflows_on_the_host_is_noticed(device):
    model = Model()
    x = model.input("x", ["rows"])
    network = optimize(model.build(model.Div(x, model.Cast(model.Size(x), to=1))), literal(**FP16))
    assert [network.execute({"x": normal(rows)}).overflowed for rows in (9, 70000, 70000)] == [
        False,
        True,
        True,
    ]


def test_an_infinity_that_was_given_is_no_overflow(device):
    network = optimize(mlp(), Options(**FP16))
    assert not any(result.overflowed for result in in_every_way(network, {"x": normal(1, 32) * np.inf}))


@pytest.mark.parametrize("precision", [{}, FP16, {**BF16, "scope": "network"}])
@pytest.mark.parametrize(("first", "value"), [("Neg", np.nan), ("Sqrt", -1), ("Log", -1)])
def test_a_fused_relu_does_not_hide_a_nan(device, precision, first, value):
    model = Model()
    x = getattr(model, first)(model.input("x", [2, 8]))
    network = optimize(
        model.build(model.Relu(model.Gemm(x, ONES, ZEROS + 1), name="relu")), literal(**precision)
    )
    assert named(network, "relu").kernel.startswith("fully_connected_relu")
    in_every_way(network, {"x": ONES[:2]})
    for result in in_every_way(network, {"x": np.float32([[1] * 8, [value] * 8])}):
        assert np.isnan(only(result.outputs)).tolist() == [[False] * 8, [True] * 8]


def spoilt(array, value):
    array = array.copy()
    array.flat[0] = value
    return array


SIGNS = np.float32([1, -1] * 4)[:, None] * ONES
HIDDEN_NANS = {
    "a weight": (lambda model, x: model.Gemm(x, spoilt(ONES, np.nan), ZEROS), 1),
    "a bias": (lambda model, x: model.Gemm(x, ONES, spoilt(ZEROS, np.nan)), 1),
    "zero times an infinite weight": (lambda model, x: model.Gemm(x, spoilt(ONES, np.inf), ZEROS), 0),
    "a constant before it": (
        lambda model, x: model.Gemm(model.Add(x, spoilt(ZEROS, np.nan)), ONES, ZEROS),
        1,
    ),
    "an overflow before it": (lambda model, x: model.Gemm(model.Exp(x), SIGNS, ZEROS), 100),
    "an overflow, many products on": (lambda model, x: model.Gemm(grown(model, x), SIGNS, ZEROS), 1e3),
    "a softmax of nothing": (lambda model, x: model.Gemm(model.Softmax(model.Log(x)), ONES, ZEROS), 0),
}


def grown(model, x):
    for _ in range(12):
        x = model.Relu(model.Gemm(x, ONES * 128, ZEROS))
    return x


@pytest.mark.parametrize("precision", [{}, {**BF16, "scope": "network"}])
@pytest.mark.parametrize("source", HIDDEN_NANS)
def test_a_fused_relu_hides_no_nan_wherever_it_comes_from(device, precision, source):
    model, (product, value) = Model(), HIDDEN_NANS[source]
    proto, feed = model.build(model.Relu(product(model, model.input("x", [2, 8])))), {"x": ONES[:2] * value}
    expected = np.isnan(only(optimize(proto, literal(backends=["CpuRef"])).run(feed)))
    assert expected.any()
    for result in in_every_way(optimize(proto, literal(backends=["GpuAcc"], **precision)), feed):
        np.testing.assert_array_equal(np.isnan(only(result.outputs)), expected)


def test_a_tensor_under_its_ceiling_vouches_for_the_next_until_a_request_shows_larger_values(simulated):
    proto, feed = mlp(depth=7), {"x": normal(2, 32)}
    network, tests = optimize(proto, literal(**FP16)), []
    for scale in (1, 1000):
        scaled = {"x": feed["x"] * scale}
        for result in [network.execute(scaled) for _ in range(20)]:
            assert not result.overflowed
            assert distance(result.outputs, onnx_runtime(proto, scaled)) < 5e-3
        simulated.counts.clear()
        network.run(scaled)
        assert simulated.counts == {"replays": 1, "waits": 1}
        tests.append(simulated.last_capture.count("linalg_vector_norm"))
    assert tests == [2, 6]


def test_a_mask_of_minus_infinity_does_not_slow_every_run(simulated):
    model = Model()
    masked = model.Where(np.tri(8, dtype=bool), model.MatMul(model.input("x", [8, 8]), ONES), -np.inf)
    network = optimize(model.build(model.Softmax(masked, name="softmax")), literal(**FP16))
    in_every_way(network, {"x": normal(8, 8)})
    simulated.counts.clear()
    network.run({"x": normal(8, 8)})
    assert (named(network, "softmax").dtype, simulated.counts) == ("float16", {"replays": 1, "waits": 1})
    assert network.execute({"x": ONES * 1e4}).overflowed


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
def test_a_bad_index_is_the_same_error_as_on_the_cpu_and_leaves_the_device_working(device, op, index):
    model = Model()
    proto = model.build(getattr(model, op)(normal(5, 1), model.input("ids", [2, 1], np.int64), name="lookup"))
    good, bad = {"ids": [[-5], [4]]}, {"ids": [[1], [index]]}
    with pytest.raises(engine.InvalidInput) as on_cpu:
        optimize(proto, Options(backends=["CpuAcc"]), [good]).run(bad)
    network = optimize(proto, samples=[good])
    for _ in range(2):  # Before and after it is recorded.
        with pytest.raises(engine.InvalidInput) as on_gpu:
            network.run(bad)
        assert str(on_gpu.value) == str(on_cpu.value)
        for result in in_every_way(network, good):
            np.testing.assert_array_equal(only(result.outputs).ravel(), normal(5, 1).ravel()[[0, 4]])


def test_integers_divide_by_anything_but_zero(device):
    model = Model()
    network = optimize(model.build(model.Div(*(model.input(name, [3], np.int64) for name in "ab"))))
    for result in in_every_way(network, {"a": [-7, 7, -(2**63)], "b": [2, -1, -1]}):
        assert only(result.outputs).tolist() == [-3, -7, -(2**63)]
    with pytest.raises(engine.InvalidInput, match="divided by zero"):
        network.run({"a": [1, 2, 3], "b": [1, 0, 1]})


@pytest.mark.parametrize(
    ("last", "shape", "complaint"),
    [
        (lambda model, x: model.Conv(x, normal(8, 8, 3, 3), ZEROS), (1, 7, 4, 4), "does not have 8 channels"),
        (lambda model, x: model.Conv(x, normal(8, 8, 3, 3), ZEROS), (1, 8, 2, 4), "smaller than its window"),
        (lambda model, x: model.MatMul(x, normal(4, 4)), (1, 8, 4, 5), "does not suit weights"),
        (lambda model, x: model.Add(x, normal(4)), (1, 8, 4, 5), "must match"),
    ],
)
def test_a_bad_shape_names_its_layer(device, last, shape, complaint):
    model = Model()
    proto = model.build(model.Relu(last(model, model.given(normal(1, 8, 4, 4)))))
    with pytest.raises(engine.InvalidInput, match=rf'do not suit layer "\w+0": .*{complaint}'):
        optimize(proto, samples=[model.feed]).run({"input0": normal(*shape)})


def test_a_run_meets_its_memory_limit_whether_or_not_it_is_replayed(device):
    model = Model()
    network = optimize(model.build(model.Expand(normal(1), model.input("size", [1], np.int64))))
    in_every_way(network, {"size": [1000]})
    for size in (1000, 1001, 2**40):
        with pytest.raises(engine.TooLarge, match="over its limit of 3999"):
            network.execute({"size": [size]}, control=RunControl(max_bytes=3999))


def test_a_request_that_waits_for_the_device_can_be_cancelled(device):
    network, control = optimize(mlp()), RunControl()
    threading.Timer(0.05, control.cancel).start()
    with device.turn(), pytest.raises(engine.Cancelled):
        network.execute({"x": normal(1, 32)}, control=control)
    for _ in range(2):
        with pytest.raises(engine.Cancelled):
            network.execute({"x": normal(1, 32)}, control=control)
        in_every_way(network, {"x": normal(1, 32)})


def test_a_request_that_is_larger_than_the_gpu_fails_alone(device):
    if device.place.type == "cpu":
        device.free_bytes = 2**20
    model = Model()
    network = optimize(model.build(model.Neg(model.Expand(normal(1), model.input("size", [1], np.int64)))))
    with pytest.raises(engine.TooLarge, match="the GPU has too little free memory for this request"):
        network.run({"size": [2**40 if device.place.type == "cuda" else 2**20]})
    assert all(only(result.outputs).shape == (3,) for result in in_every_way(network, {"size": [3]}))


def test_recordings_make_way_for_a_request(simulated):
    network, feed = optimize(mlp()), {"x": normal(65, 32)}
    in_every_way(network, {"x": normal(64, 32)})
    simulated.free_bytes = 2 * feed["x"].nbytes
    assert distance(network.run(feed), onnx_runtime(mlp(), feed)) < 1e-5
    assert not simulated.recordings.kept


def test_weights_that_do_not_fit_go_to_the_cpu_in_a_build_and_are_a_clear_error_in_a_load(
    simulated, tmp_path
):
    optimize(mlp()).save(tmp_path)
    simulated.free_bytes = 1000
    network = optimize(mlp())
    assert {layer.backend for layer in network.layers} == {"CpuAcc"}
    assert "too little free memory for this network's weights" in network.warnings[0]
    with pytest.raises(engine.TooLarge, match="raise NARROWCAST_GPU_MEMORY_BYTES"):
        engine.load(tmp_path)


def fail_products(simulated, message):
    import torch

    def fail(*arguments, **options):
        raise RuntimeError(message)

    aten = torch.ops.aten
    simulated.kernels |= dict.fromkeys((aten.addmm.default, aten._addmm_activation.default), fail)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cuDNN Frontend error: No execution plans support the graph.",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_a_librarys_failure_is_the_servers_and_does_not_lose_the_device(simulated, message):
    network, working = optimize(mlp()), dict(simulated.kernels)
    fail_products(simulated, message)
    for profile in (False, True):
        with pytest.raises(engine.EngineError, match="the GPU failed") as caught:
            network.execute({"x": normal(3, 32)}, profile=profile)
        assert (caught.value.code, engine.backend_failures()) == ("overloaded", [])
    simulated.kernels = working
    assert distance(network.run({"x": normal(3, 32)}), onnx_runtime(mlp(), {"x": normal(3, 32)})) < 1e-5


@pytest.mark.parametrize("pins", [{}, {"fc0": "GpuAcc"}])
def test_a_librarys_failure_in_a_build_leaves_the_model_to_the_cpu(simulated, pins):
    fail_products(simulated, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")
    network = optimize(mlp(), Options(pin_backends=pins, **FP16))
    assert (named(network, "fc0").backend, named(network, "fc0").dtype) == ("CpuAcc", "float16")
    assert "passed over: the GPU failed: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED" in network.warnings[0]


@pytest.mark.parametrize("lost", [False, True])
def test_a_failure_in_a_build_with_no_other_backend_is_the_servers(simulated, lost):
    fail_products(simulated, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")
    simulated.lost = lost
    with pytest.raises(engine.EngineError, match=r"the GPU (has )?failed") as caught:
        optimize(mlp(), Options(backends=["GpuAcc"]))
    assert caught.value.code == "overloaded"


@pytest.mark.parametrize("first_to_fail", ["the run", "staging"])
def test_a_lost_device_is_not_blamed_on_the_request_and_is_reported(simulated, first_to_fail):
    network = optimize(mlp())
    assert engine.backend_failures() == []
    simulated.lost = True
    if first_to_fail == "staging":
        simulated.staging = lambda shape, dtype: simulated.wait()
    with pytest.raises(engine.EngineError, match=r"the GPU has failed .* Restart the server") as caught:
        network.run({"x": normal(1, 32)})
    assert caught.value.code == "overloaded"
    assert engine.backend_failures() == [f"GpuAcc: {caught.value}"]
    assert {layer.backend for layer in optimize(mlp()).layers} == {"CpuAcc"}
