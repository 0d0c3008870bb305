"""What a run's limits cover besides tensors of numbers: text, loops that do nothing, and memory that is kept."""

import threading
import time
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import engine
from engine import Options, RunControl, optimize
from tests.engine.models import Model, only, onnx_runtime

LIMIT = 32 << 20
TEXT_OPSET = 20


def strings(*texts):
    return np.array(texts, object)


def indices(model, count):
    return model.Expand(np.int64([0]), count)


def blanks(model, count):
    return model.Expand(strings(""), count)


def trips(model, count, *initial, step):
    body = Model(prefix="body.")
    body.input("trip", [], np.int64)
    going = body.Identity(body.input("going", [], bool))
    carried = [body.input(f"carried{slot}", [None], object) for slot in range(len(initial))]
    graph = body.graph(going, step(body, *carried))
    return model.Loop(model.Squeeze(count), np.bool_(True), *initial, body=graph)


def in_a_branch(model, text, count):
    tiled, plain = Model(prefix="then."), Model(prefix="else.")
    branches = {
        "then_branch": tiled.graph(tiled.Tile(text, count)),
        "else_branch": plain.graph(plain.Identity(text)),
    }
    return model.If(model.Cast(count, to=TensorProto.BOOL), **branches)


def scanned(model, text, count):
    body = Model(prefix="body.")
    body.input("index", [], np.int64)
    return model.Scan(indices(model, count), body=body.graph(body.Identity(text)), num_scan_inputs=1)


def scanned_with_state(model, text, count):
    body = Model(prefix="body.")
    state, _ = body.input("state", [1], object), body.input("index", [], np.int64)
    graph = body.graph(body.Identity(state), body.Identity(state))
    return model.Scan(text, indices(model, count), body=graph, num_scan_inputs=1, outputs=2)[1]


def listed(model, text, count):
    body = Model(prefix="body.")
    body.input("trip", [], np.int64)
    going = body.Identity(body.input("going", [], bool))
    body.inputs.append(helper.make_tensor_sequence_value_info("so_far", TensorProto.STRING, None))
    graph = body.graph(going, body.SequenceInsert("so_far", text))
    items = model.Loop(model.Squeeze(count), np.bool_(True), model.SequenceConstruct(text), body=graph)
    return model.ConcatFromSequence(items, axis=0)


# Each repeats the one string in `text`, by `count`.
REPEATS = {
    "Tile": lambda model, text, count: model.Tile(text, count),
    "Expand": lambda model, text, count: model.Expand(text, count),
    "Gather": lambda model, text, count: model.Gather(text, indices(model, count)),
    "GatherElements": lambda model, text, count: model.GatherElements(text, indices(model, count)),
    "GatherND": lambda model, text, count: model.GatherND(text, model.Unsqueeze(indices(model, count), [1])),
    "Where": lambda model, text, count: model.Where(model.Expand([True], count), text, strings("")),
    "StringConcat": lambda model, text, count: model.StringConcat(text, blanks(model, count)),
    "joined, then Tile": lambda model, text, count: model.Tile(model.StringConcat(text, text), count),
    "split, then Tile": lambda model, text, count: model.Tile(
        model.Reshape(model.StringSplit(text, outputs=2)[0], [-1]), count
    ),
}
ONLY_IN_ONNX_RUNTIME = {
    "ArrayFeatureExtractor": lambda model, text, count: model.ArrayFeatureExtractor(
        text, indices(model, count), domain="ai.onnx.ml"
    ),
    "OneHot": lambda model, text, count: model.OneHot(
        indices(model, count), np.int64(1), model.Concat(strings(""), text, axis=0)
    ),
    "If": in_a_branch,
    "Scan": scanned,
    "Scan with a state": scanned_with_state,
    "Loop that lists": listed,
    "Loop that emits": lambda model, text, count: trips(model, count, step=lambda body: body.Identity(text)),
    "Loop that doubles a string": lambda model, text, count: trips(
        model, count, text, step=lambda body, so_far: body.StringConcat(so_far, so_far)
    ),
    "Loop that doubles a tensor": lambda model, text, count: trips(
        model, count, text, step=lambda body, so_far: body.Concat(so_far, so_far, axis=0)
    ),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "CpuOrt") for name in REPEATS | ONLY_IN_ONNX_RUNTIME] + [(name, "CpuRef") for name in REPEATS],
)
def test_repeated_text_meets_the_memory_limit(name, backend):
    model = Model(TEXT_OPSET)
    text, count = model.input("text", [1], object), model.input("count", [1], np.int64)
    proto = model.build((REPEATS | ONLY_IN_ONNX_RUNTIME)[name](model, text, count))
    small = {"text": strings("größe"), "count": np.int64([3])}
    network = optimize(proto, Options(backends=[backend]), [small])
    large = {"text": strings("a" * 100_000), "count": [11 if "doubles" in name else 2000]}
    if name in REPEATS:
        assert only(network.execute(small | {"count": [0]}, control=RunControl(LIMIT)).outputs).size == 0
    for profile in (False, True):
        with pytest.raises(engine.TooLarge, match="needs more memory"):
            network.execute(large, control=RunControl(LIMIT), profile=profile)
        result = network.execute(small, control=RunControl(LIMIT), profile=profile)
        # ONNX Runtime alone leaves all but the first of those empty.
        expected = (
            np.tile(small["text"], (3, 1)) if name == "Loop that emits" else only(onnx_runtime(proto, small))
        )
        assert only(result.outputs).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "length", "count"), [*((name, 100_000, 2000) for name in REPEATS), ("Tile", 1, LIMIT // 10)]
)
def test_by_default_repeated_text_is_refused_before_it_is_copied(name, length, count):
    model = Model(TEXT_OPSET)
    text, times = model.input("text", [1], object), model.input("count", [1], np.int64)
    small = {"text": strings("größe"), "count": np.int64([3])}
    network = optimize(model.build(REPEATS[name](model, text, times)), samples=[small])
    assert network.layers[-1].backend == "CpuRef"  # So all that it allocates is traced.
    tracemalloc.start()
    try:
        with pytest.raises(engine.TooLarge, match="needs more memory"):
            network.execute({"text": strings("a" * length), "count": [count]}, control=RunControl(LIMIT))
        assert tracemalloc.get_traced_memory()[1] < LIMIT / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_repeated_text_is_limited_in_old_opsets_and_from_a_vocabulary(opset):
    model = Model(opset)
    proto = model.build(model.Gather(strings("a" * 100_000, "b"), model.given([0, 1])))
    network = optimize(proto, Options(backends=["CpuOrt"]), [model.feed])
    assert only(network.execute({"input0": [1] * 2000}, control=RunControl(LIMIT)).outputs).size == 2000
    with pytest.raises(engine.TooLarge):
        network.execute({"input0": [0] * 2000}, control=RunControl(LIMIT))


def test_one_long_string_does_not_count_against_the_repeats_of_a_short_one():
    model = Model()
    proto = model.build(model.Gather(model.given(strings("a", "b")), model.given([0, 1])))
    network = optimize(proto, Options(backends=["CpuOrt"]), [model.feed])
    feed = {"input0": strings("a" * 100_000, "b"), "input1": [1] * 2000}
    assert only(network.execute(feed, control=RunControl(LIMIT)).outputs).tolist() == ["b"] * 2000


@pytest.mark.parametrize("backend", ["CpuOrt", "CpuRef"])
def test_the_padding_of_split_text_meets_the_memory_limit(backend):
    model = Model(TEXT_OPSET)
    proto = model.build(model.StringSplit(model.given(strings("a b", "c")), outputs=2)[0])
    network = optimize(proto, Options(backends=[backend]), [model.feed])
    with pytest.raises(engine.TooLarge):
        network.execute({"input0": ["a " * 5000] + ["a"] * 5000}, control=RunControl(LIMIT))


@pytest.mark.parametrize("backends", [None, ["CpuOrt"], ["CpuRef"]])
@pytest.mark.parametrize("through_identity", [False, True])
def test_a_loop_that_does_nothing_can_be_cancelled(backends, through_identity):
    model, body = Model(), Model(prefix="body.")
    body.input("trip", [], np.int64)
    carried = [body.input("going", [], bool), body.input("state", [1])]
    results = [body.Identity(name) if through_identity else name for name in carried]
    count = model.input("trips", [], np.int64)
    proto = model.build(model.Loop(count, np.bool_(True), np.float32([7]), body=body.graph(*results)))
    network, control = optimize(proto, Options(backends=backends), [{"trips": 2}]), RunControl()
    assert only(network.run({"trips": 5})).tolist() == [7]
    threading.Timer(0.05, control.cancel).start()
    with pytest.raises(engine.Cancelled):
        network.execute({"trips": 2**62}, control=control)


def test_an_empty_loop_that_reaches_onnx_runtime_as_written_can_be_cancelled():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        carries_a_sequence (int64 trips) => (int64 length) <bool yes = {1}, float[1] seven = {7}> {
            items = SequenceConstruct(seven)
            last = Loop(trips, yes, items) <body = empty (int64 trip, bool go, seq(float[1]) state) => (
                bool go, seq(float[1]) state) {}>
            length = SequenceLength(last)
        }""")
    network, control = optimize(proto, Options(backends=["CpuOrt"]), [{"trips": 2}]), RunControl()
    assert network.run({"trips": 5})["length"] == 1
    threading.Timer(0.05, control.cancel).start()
    with pytest.raises(engine.Cancelled):
        network.execute({"trips": 2**62}, control=control)


@pytest.fixture
def filling():
    """Makes `size` ones, and returns only one."""
    model = Model()
    ones = model.Expand(np.float32([1]), model.input("size", [1], np.int64))
    return optimize(model.build(model.ReduceMax(ones)), Options(backends=["CpuOrt"]), [{"size": [2]}])


def test_onnx_runtime_gives_back_the_memory_of_a_large_run(filling):
    filling.execute({"size": [1]}, control=RunControl(1 << 30))
    before, deadline = engine.worker_bytes(), time.monotonic() + 20
    assert only(filling.execute({"size": [40 << 20]}, control=RunControl(1 << 30)).outputs) == 1
    while engine.worker_bytes() > before + (40 << 20):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_what_earlier_runs_left_does_not_count_against_a_run(filling):
    for share in (0.6, 0.7, 0.8):
        assert (
            only(filling.execute({"size": [int(LIMIT * share / 4)]}, control=RunControl(LIMIT)).outputs) == 1
        )
