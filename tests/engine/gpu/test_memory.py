"""The limits on the GPU's memory and on pinned host memory."""

import gc

import pytest

import engine
from engine import optimize
from tests.engine.gpu.conftest import offer
from tests.engine.gpu.models import in_every_way
from tests.engine.models import Model, distance, normal, only, onnx_runtime

FEED = {"x": normal(1, 256)}


def products(count, seed=0):
    """Each is a partition of its own."""
    model = Model()
    x = model.input("x", ["rows", 256])
    for index in range(count):
        x = model.MatMul(
            model.Atan(x) if index else x, normal(256, 256, seed=seed + index), name=f"fc{index}"
        )
    return model.build(x)


@pytest.fixture
def small(simulated, monkeypatch):
    """A device that the setting limits to two matrices, and a little for runs."""
    monkeypatch.setenv("NARROWCAST_GPU_MEMORY_BYTES", "640KiB")
    return offer(monkeypatch, type(simulated)())


def test_the_least_recently_used_weights_leave_and_come_back_with_their_answers(small):
    models = [products(1, seed) for seed in range(3)]
    first, second = (optimize(model, samples=[FEED]) for model in models[:2])
    for network in (second, first):
        in_every_way(network, FEED)
    networks = [first, second, optimize(models[2], samples=[FEED])]

    uploads, upload = [], small.upload
    small.upload = lambda tensor: uploads.append(upload(tensor)) or uploads[-1]
    restored = []
    for which in (0, 2, 1, 2, 0):
        uploads.clear()
        answer = networks[which].run(FEED)
        restored.append(sum(tensor.shape == (256, 256) for tensor in uploads))
        assert distance(answer, onnx_runtime(models[which], FEED)) < 1e-5
    assert restored == [0, 0, 1, 0, 1]
    assert {layer.backend for network in networks for layer in network.layers} == {"GpuAcc"}


def test_a_network_does_not_evict_its_own_weights(small):
    network = optimize(products(3), samples=[FEED])
    assert [layer.backend for layer in network.layers if layer.op == "FullyConnected"] == [
        *("GpuAcc", "GpuAcc", "CpuAcc")
    ]
    assert "NARROWCAST_GPU_MEMORY_BYTES" in network.warnings[0]


def test_a_request_over_the_limit_fails_alone(small):
    networks = [optimize(products(1, seed), samples=[FEED]) for seed in range(2)]
    with pytest.raises(engine.TooLarge):
        networks[0].run({"x": normal(512, 256)})
    for seed, network in enumerate(networks):
        assert distance(network.run(FEED), onnx_runtime(products(1, seed), FEED)) < 1e-5


def test_pinned_memory_is_given_back_over_its_limit_and_when_a_network_goes(device, monkeypatch):
    monkeypatch.setattr(device, "max_staging_bytes", 2**20)
    network = optimize(products(1), samples=[FEED])
    network.run({"x": normal(2048, 256)})
    assert device.staging_bytes() < 2**20
    network.run({"x": normal(64, 256)})
    kept = device.staging_bytes()
    assert kept >= 2 * 64 * 256 * 4  # For the next request.
    del network
    gc.collect()
    assert device.staging_bytes() < kept


def test_a_large_output_is_not_copied_again_unless_callers_hold_too_many(device, monkeypatch):
    monkeypatch.setattr(device, "max_staging_bytes", 2**20)
    network = optimize(products(1), samples=[FEED])
    feeds = [{"x": normal(100, 256, seed=seed)} for seed in range(4)]
    held = [only(network.run(feed)) for feed in feeds]
    assert [answer.flags.owndata for answer in held] == [False, False, True, True]
    for answer, feed in zip(held, feeds, strict=True):  # No later run has written over one.
        assert distance(answer, only(onnx_runtime(products(1), feed))) < 1e-5
    row, held[:] = held[0][3], []
    assert [answer.flags.owndata for answer in [only(network.run(feed)) for feed in feeds[:2]]] == [
        False,
        True,
    ]
    assert row.shape == (256,)
