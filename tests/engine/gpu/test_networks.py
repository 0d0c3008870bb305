"""Whole networks on GpuAcc: their answers, and what they say of themselves."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import engine
from engine import Options, optimize
from tests.engine.accuracy import test_cases as hard_cases
from tests.engine.gpu.models import cnn, image, in_every_way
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
    rounded,
    tokens,
    weights,
)

BF16_NETWORK = BF16 | {"scope": "network"}
PRECISIONS = [
    ({}, 2e-5),
    (FP16, 4e-3),
    (BF16, 2e-2),
    (BF16_NETWORK, 4e-2),
    (FP16 | {"scope": "weights"}, 2e-3),
]


@pytest.mark.parametrize(("precision", "limit"), PRECISIONS)
@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (encoder(), [tokens(7, 3), tokens(2, 7), tokens(7, 5), tokens(4), tokens(0, 7)]),
        (cnn(), [image(2, seed) for seed in range(3)] + [image(1)]),
    ],
    ids=["transformer", "cnn"],
)
def test_a_network_runs_whole_on_the_gpu(device, model, feeds, precision, limit):
    options = Options(**precision)
    network = optimize(model, options, feeds[:1])
    assert (network.summary.partitions, network.warnings, network.batching.safe) == (1, [], True)
    assert {layer.backend for layer in network.layers} == {"GpuAcc"}
    products = [layer for layer in network.layers if layer.op in ("FullyConnected", "Conv")]
    assert {layer.weight_dtype for layer in products} == {options.target or "float32"}
    for feed in feeds:
        assert distance(network.run(feed), onnx_runtime(model, feed)) < limit
    assert device.recordings.kept


@pytest.mark.parametrize("precision", [FP16, BF16_NETWORK])
@pytest.mark.parametrize("name", hard_cases.NAMES)
def test_the_models_that_break_other_converters_are_within_budget(device, name, precision):
    path, feed, expected = hard_cases.load(name)
    options = Options(**precision)
    network = optimize(path, options)
    assert not [warning for warning in network.warnings if "as it was written" in warning]
    for result in in_every_way(network, feed):
        assert distance(result.outputs, expected) <= options.tolerance.default_max_error
        assert not result.overflowed


def test_float32_keeps_the_digits_that_tf32_drops_whatever_the_process_has_set(device, request):
    import torch

    for owner in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = "tf32"
    model, x = Model(), normal(4, 64, 16, 16)
    given = model.given(x)
    proto = model.build(model.Conv(given, normal(64, 64, 3, 3)), model.MatMul(given, normal(16, 64)))
    for result in in_every_way(optimize(proto, Options(backends=["GpuAcc"]), [model.feed]), model.feed):
        assert distance(result.outputs, onnx_runtime(proto, model.feed)) < 5e-5  # TF32 rounds by up to 5e-4.
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_in_matmul_scope_a_conv_says_that_it_rounds_and_a_fully_connected_does_not_round(device):
    model = Model()
    x = model.given(normal(1, 8, 4, 8))
    outputs = (
        model.Conv(x, normal(8, 8, 1, 1), normal(8), name="conv"),
        model.MatMul(x, normal(8, 8), name="fc"),
    )
    network = optimize(model.build(*outputs), literal(**BF16), [model.feed])
    conv, dense, found = named(network, "conv"), named(network, "fc"), network.run(model.feed)
    assert (conv.dtype, conv.output_dtype, dense.dtype, dense.output_dtype) == (*["bfloat16"] * 3, "float32")
    assert ("cuDNN" in conv.reason, dense.reason) == (True, None)
    assert [np.array_equal(found[name], rounded(found[name], bfloat16)) for name in outputs] == [True, False]


def test_bias_residual_and_activation_are_named_for_the_kernel_that_runs_them(simulated):
    network = optimize(cnn(), Options(**FP16), [image(1)])
    assert [named(network, name).kernel for name in ("stem", "inner", "inner/relu", "outer", "skip")] == [
        "conv_fp16_cpu",
        *["conv_relu_fp16_cpu"] * 2,
        *["conv_add_relu_fp16_cpu"] * 2,
    ]
    in_every_way(network, image(1))
    fused = ("cudnn_convolution_relu", "cudnn_convolution_add_relu", "_addmm_activation", "relu", "add")
    assert [simulated.last_capture.count(operator) for operator in fused] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("kernel", ["add_norm", "conv", "joined", "peak"])
def test_each_fused_kernel_passes_its_trial(device, kernel):
    from engine.backends.gpu_acc.trials import works

    assert [dtype for dtype in engine.list_backends()[0].dtypes if not works(device, kernel, dtype)] == []


@pytest.mark.parametrize("add_norm", ["sound", "missing", "wrong"])
def test_a_transformers_block_has_four_products_and_adds_in_its_norms_if_the_device_can(simulated, add_norm):
    if add_norm != "sound":
        simulated.add_norm = lambda x, *rest: None if add_norm == "missing" else x
    model, feed = encoder(blocks=1), tokens(6, 3)
    network = optimize(model, Options(**FP16), [feed])
    kernels = [layer.kernel for layer in network.layers]
    assert kernels.count("fully_connected_joined_fp16_cpu") == 3
    assert kernels.count("add_layer_normalization_fp16_cpu") == 4 * (add_norm == "sound")
    for result in in_every_way(network, feed):
        assert distance(result.outputs, onnx_runtime(model, feed)) < 4e-3
    assert simulated.last_capture.count("addmm") == 4


@pytest.mark.parametrize("fault", ["wrong", "missing", "missing for this shape"])
def test_a_fused_conv_that_does_not_work_is_not_used(simulated, fault):
    import torch

    operator = torch.ops.aten.cudnn_convolution_add_relu.default
    works = simulated.kernels[operator]

    def broken(x, *rest):
        if fault == "missing" or (fault != "wrong" and x.shape[1] == 16):
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return works(x, *rest) + (fault == "wrong")

    simulated.kernels[operator] = broken
    network = optimize(cnn(), samples=[image(1)])
    assert ("relu" in named(network, "outer").kernel) == (fault == "missing for this shape")
    assert distance(network.run(image(2)), onnx_runtime(cnn(), image(2))) < 1e-5


def test_a_residual_that_broadcasts_is_added_apart(device):
    model = Model()
    conv = model.Conv(model.given(normal(2, 8, 3, 3)), normal(8, 8, 1, 1), normal(8))
    proto = model.build(model.Relu(model.Add(conv, model.given(normal(1, 8, 1, 1)))))
    for result in in_every_way(optimize(proto, literal(), [model.feed]), model.feed):
        assert distance(result.outputs, onnx_runtime(proto, model.feed)) < 1e-5


@pytest.mark.parametrize(("precision", "limit"), [({}, 1e-5), (FP16, 3e-3), (BF16_NETWORK, 2e-2)])
@pytest.mark.parametrize("hidden", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_a_row_that_is_masked_whole_gets_what_float32_gives_it(device, precision, limit, hidden):
    model = Model()
    query, key, value = (model.given(normal(1, 2, 8, 8, seed=seed)) for seed in range(3))
    mask = model.given(np.where(np.tri(8, k=-2), 0, hidden).astype(np.float32))
    shares = model.Softmax(model.Add(model.MatMul(query, key), mask), axis=-1)
    proto = model.build(model.MatMul(model.Where(model.IsNaN(shares), 0.0, shares), value))
    network = optimize(proto, Options(**precision, max_error=1), [model.feed])
    assert [layer.dtype for layer in network.layers if layer.op == "Attention"] == [
        network.options.target or "float32"
    ]
    for result in in_every_way(network, model.feed):
        # At -1e4 float32 itself keeps three digits of a score.
        assert distance(result.outputs, onnx_runtime(proto, model.feed)) < max(limit, 1e-3 * (hidden == -1e4))


def test_a_network_split_with_cpu_acc_has_a_mem_copy_wherever_a_tensor_changes_device(device, tmp_path):
    model, feed = mlp(depth=3), {"x": normal(4, 32)}
    network = optimize(model, Options(**FP16, pin_backends={"fc1": "CpuAcc"}), [feed])
    assert [layer.kernel if layer.op == "MemCopy" else layer.backend for layer in network.layers] == [
        *["host_to_device", *["GpuAcc"] * 3, "device_to_host"],
        "CpuAcc",
        *["host_to_device", *["GpuAcc"] * 3, "device_to_host"],
    ]
    assert [layer.dtype for layer in network.layers if layer.op == "MemCopy"] == [
        *("float32", "float16", "float16", "float32")
    ]
    assert network.to_dot().count("->") == len(network.layers) + 1  # One unbroken chain.
    network.save(tmp_path)
    for result in in_every_way(engine.load(tmp_path), feed):
        assert distance(result.outputs, onnx_runtime(model, feed)) < 3e-3
    network.export_onnx(tmp_path / "lowered.onnx")
    assert distance(onnx_runtime(tmp_path / "lowered.onnx", feed), network.run(feed)) < 3e-3


def test_a_tensor_that_two_partitions_copy_gives_each_copy_its_own_name(simulated):
    model = Model()
    x = model.input("x", [2, 8])
    first = model.Atan(model.MatMul(x, weights(8, 8)))
    network = optimize(model.build(model.MatMul(model.Add(first, x), weights(8, 8))))
    assert [layer.inputs for layer in network.layers].count(["x"]) == 2
    assert len({layer.name for layer in network.layers}) == len(network.layers)
    assert len({layer.outputs[0] for layer in network.layers}) == len(network.layers)


def test_what_it_does_not_take_goes_on_and_its_small_partitions_go_with_that(simulated):
    model = Model()
    x = model.Atan(model.MatMul(model.input("x", [2, 8]), weights(8, 8), name="fc"), name="first")
    proto = model.build(model.Atan(model.Relu(x, name="small")))
    network = optimize(proto, Options(**FP16))
    assert [(layer.backend, layer.partition) for layer in network.layers[-3:]] == [("CpuOrt", 1)] * 3
    assert "GpuAcc: it has no Atan kernel" in named(network, "first").reason
    assert "too small to pay for the copies" in named(network, "small").reason
    assert named(optimize(proto, Options(backends=["GpuAcc", "CpuOrt"])), "small").backend == "GpuAcc"


def test_a_converter_between_layers_on_the_cpu_stays_there(simulated):
    network = optimize(mlp(depth=1), Options(**FP16, pin_backends={"fc0": "CpuAcc"}))
    assert [layer.backend for layer in network.layers] == ["CpuAcc"] * 3


def test_sizes_are_worked_out_on_the_host_and_a_replay_waits_once(simulated):
    model = Model()
    x = model.input("x", ["rows", 4])
    half = model.Div(model.Shape(x, end=1), [2])
    network = optimize(model.build(model.Neg(model.Slice(x, [0], half))), samples=[{"x": normal(4, 4)}])
    kernels = [layer.kernel for layer in network.layers if layer.op != "MemCopy"]
    assert kernels == ["shape_host", "div_host", "slice_fp32_cpu", "neg_fp32_cpu"]
    in_every_way(network, {"x": normal(6, 4)})
    simulated.counts.clear()
    np.testing.assert_array_equal(only(network.run({"x": normal(6, 4, seed=1)})), -normal(6, 4, seed=1)[:3])
    assert simulated.counts == {"replays": 1, "waits": 1}


def test_a_transformer_in_fp16_is_tested_for_overflow_only_at_its_output(simulated):
    network = optimize(encoder(), Options(**FP16))
    in_every_way(network, tokens(6, 3))
    assert simulated.last_capture.count("sum") == 1


def test_a_size_that_the_device_computes_with_is_copied_once_for_each_shape(device):
    model = Model()
    x = model.input("x", ["rows", 2])
    rows = model.Gather(model.Shape(x), 0)
    proto = model.build(model.Div(x, model.Cast(rows, to=1)), rows)
    network = optimize(proto)
    assert ops(network).count("MemCopy") == 3
    for feed in [{"x": normal(count, 2)} for count in (3, 5)] * 3:
        assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-6


def test_a_layer_whose_size_is_computed_from_values_goes_to_the_next_backend(simulated):
    model = Model()
    count = model.ReduceSum(model.given(np.array([1, 1, 0])))
    proto = model.build(model.Slice(model.given(normal(3)), [0], count, name="slice"))
    network = optimize(proto, Options(backends=["GpuAcc", "CpuAcc"]), [model.feed])
    assert "come from computed values" in named(network, "slice").reason
    np.testing.assert_array_equal(only(network.run(model.feed)), normal(3)[:2])


def test_debug_gives_the_range_and_time_of_every_layer_copies_included(device):
    model = Model()
    network = optimize(model.build(model.Log(model.Neg(model.input("x", [4])))))
    found = network.execute({"x": [-1, -np.e, 0, 2]}, debug=True).measurements
    assert list(found) == [layer.name for layer in network.layers]
    assert [(each.max, each.non_finite) for each in found.values()] == [
        (2, 0),
        (pytest.approx(np.e), 0),
        *[(pytest.approx(1), 2)] * 2,
    ]
    assert all(each.ms > 0 for each in found.values())


def test_concurrent_requests_get_their_own_answers_while_shapes_are_recorded_and_evicted(device, monkeypatch):
    monkeypatch.setattr(device.recordings, "max_count", 3)
    models = [mlp(depth=depth) for depth in (2, 3)]
    networks = [optimize(model) for model in models]
    jobs = [(seed % 2, {"x": normal(1 + seed % 5 % 3, 32, seed=seed)}) for seed in range(120)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda job: networks[job[0]].run(job[1]), jobs))
    oracles = [optimize(model, Options(backends=["CpuRef"])) for model in models]
    assert (
        max(
            distance(answer, oracles[which].run(feed))
            for answer, (which, feed) in zip(answers, jobs, strict=True)
        )
        < 1e-5
    )
    assert len(device.recordings.kept) == 3
