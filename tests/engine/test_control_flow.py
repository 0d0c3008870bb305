"""Layers inside If, Loop and Scan are lowered, guarded, placed, shown and exported like any other."""

import threading

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from engine import Options, RunControl, load, optimize
from engine.backends.cpu_ort import session
from engine.errors import Cancelled, InvalidInput, TooLarge
from tests.engine.accuracy.decoders import decoder
from tests.engine.models import BF16, FP16, Model, distance, named, normal, only, onnx_runtime, weights

WIDTH = 32
NATIVE, STEPPED = {"backends": ["CpuAcc", "CpuRef"]}, {"backends": ["CpuRef"]}
either_way = pytest.mark.parametrize("placement", [NATIVE, STEPPED], ids=["native", "stepped"])
TRUE, FALSE = np.array(True), np.array(False)


def typed(body, *outputs):
    """The body as a graph. Outputs are float32 unless given as (name, dtype)."""
    pairs = (output if isinstance(output, tuple) else (output, np.float32) for output in outputs)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in pairs
    ]
    return helper.make_graph(body.nodes, "body", body.inputs, ports, body.constants)


def choice(then, otherwise, model=None):
    """An If between two functions of a body and the input `x`."""
    model = model or Model()
    x, flag = model.input("x", ["batch", WIDTH]), model.input("flag", [], bool)
    one, other = Model(prefix="then/"), Model(prefix="else/")
    branches = {"then_branch": typed(one, then(one, x)), "else_branch": typed(other, otherwise(other, x))}
    return model.build(model.If(flag, name="choice", **branches))


def dense(seed):
    return lambda body, x: body.MatMul(x, weights(WIDTH, WIDTH, seed), name=f"{body.prefix}dense")


def loop(step, *, stacks=True, condition=None):
    """A Loop of `trips` trips that carries a state from the input `x`."""
    model, body = Model(), Model(prefix="body/")
    x, trips = model.input("x", ["batch", WIDTH]), model.input("trips", [], np.int64)
    trip, going = body.input("trip", [], np.int64), body.input("going", [], bool)
    state = step(body, body.input("state", None), trip)
    going = condition(body, state) if condition else body.Identity(going)
    outputs = [(going, bool), state, *[body.Neg(state)] * stacks]
    results = model.Loop(trips, TRUE, x, body=typed(body, *outputs), outputs=1 + stacks, name="loop")
    return model.build(*(results if stacks else [results]))


def recurrence(body, state, trip):
    return body.Tanh(body.Add(body.MatMul(state, weights(WIDTH, WIDTH), name="dense"), "x"))


def scan(**attributes):
    model, body = Model(), Model(prefix="body/")
    start, steps = model.input("start", [3, WIDTH]), model.input("steps", [None, None, WIDTH])
    state, step = body.input("state", None), body.input("step", None)
    state = body.Tanh(body.Add(body.MatMul(state, weights(WIDTH, WIDTH), name="dense"), step))
    graph = typed(body, state, body.Neg(state))
    return model.build(*model.Scan(start, steps, body=graph, num_scan_inputs=1, outputs=2, **attributes))


def nested():
    """An If inside a Loop, whose branches reach two levels out for a weight and an input."""

    def step(body, state, trip):
        one, other = Model(prefix="then/"), Model(prefix="else/")
        return body.If(
            body.Less(trip, np.array(2)),
            then_branch=typed(one, one.Tanh(one.MatMul(state, "outer", name="dense"))),
            else_branch=typed(other, other.Sigmoid(other.Add(other.MatMul(state, "outer"), "x"))),
        )

    model = loop(step)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(WIDTH, WIDTH), "outer"))
    return model


def counted(trips):
    return {"x": normal(2, WIDTH), "trips": np.array(trips)}


def flagged(flag, scale=1.0):
    return {"x": normal(2, WIDTH, scale=scale), "flag": np.array(flag)}


def stops_early(body, state):
    return body.Less(body.Gather(body.Shape(state), np.array(0)), np.array(9))


CASES = {
    "if": (choice(dense(1), dense(2)), [flagged(True), flagged(False)]),
    "if that passes its input on": (
        choice(dense(1), lambda body, x: body.Identity(x)),
        [flagged(True), flagged(False)],
    ),
    "loop": (loop(recurrence), [counted(1), counted(4)]),
    "loop whose state grows until a condition": (
        loop(
            lambda body, state, trip: body.Concat(state, body.Tanh(dense(1)(body, state)), axis=0),
            stacks=False,
            condition=stops_early,
        ),
        [counted(0), counted(2), counted(100)],
    ),
    "nested": (nested(), [counted(4)]),
    "scan": (scan(), [{"start": normal(3, WIDTH), "steps": normal(5, 3, WIDTH)}]),
    "scan backwards along another axis": (
        scan(
            scan_input_axes=[-2], scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1]
        ),
        [{"start": normal(3, WIDTH), "steps": normal(3, 5, WIDTH)}],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{}, NATIVE, STEPPED], ids=str)
def test_float32_gives_the_models_own_answers(case, options):
    model, feeds = CASES[case]
    network = optimize(model, Options(**options), feeds)
    assert any(layer.parent and layer.op == "FullyConnected" for layer in network.layers)
    for feed in feeds:
        assert distance(network.run(feed), onnx_runtime(model, feed)) < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_inner_products_run_in_fp16_and_survive_saving_and_export(case, tmp_path):
    model, feeds = CASES[case]
    optimize(model, Options(**FP16), feeds).save(tmp_path)
    network = load(tmp_path)
    products = [layer for layer in network.layers if layer.op == "FullyConnected"]
    assert {(layer.backend, layer.weight_dtype, bool(layer.parent)) for layer in products} == {
        ("CpuAcc", "float16", True)
    }
    network.export_onnx(tmp_path / "export.onnx")
    for feed in feeds:
        assert distance(network.run(feed), onnx_runtime(model, feed)) < 3e-3
        assert distance(onnx_runtime(tmp_path / "export.onnx", feed), network.run(feed)) < 3e-3


def test_a_bf16_export_computes_what_the_network_does(tmp_path):
    model, feeds = CASES["if"]
    network = optimize(model, Options(**BF16), feeds)
    network.export_onnx(tmp_path / "export.onnx")
    exported = onnx.load(tmp_path / "export.onnx")
    onnx.checker.check_model(exported)
    assert {tensor.data_type for tensor in exported.graph.initializer} == {onnx.TensorProto.BFLOAT16}
    for feed in feeds:
        assert distance(ReferenceEvaluator(exported).run(None, feed)[0], only(network.run(feed))) < 1e-5


def test_a_merged_decoder_stores_each_weight_once_in_fp16():
    network = optimize(decoder(merged=True), Options(**FP16))
    summary, alone = network.summary, optimize(decoder(), Options(**FP16)).summary
    assert summary.weight_bytes_after == alone.weight_bytes_after <= 0.6 * alone.weight_bytes_before
    products = {(layer.body, layer.backend) for layer in network.layers if layer.op == "FullyConnected"}
    assert products == {("then_branch", "CpuAcc"), ("else_branch", "CpuAcc")}
    assert not any("no sample ran" in warning for warning in network.warnings)


def test_both_branches_are_calibrated_for_int8():
    model, feeds = CASES["if"]
    network = optimize(model, Options(reduce_fp32_to_int8=True, max_error=0.1, backends=["CpuRef"]), feeds)
    assert [layer.weight_dtype for layer in network.layers if layer.parent] == ["int8", "int8"]
    assert not any("uncalibrated" in warning for warning in network.warnings)
    for feed in feeds:
        assert distance(network.run(feed), onnx_runtime(model, feed)) < 0.03


def test_layers_say_where_they_are_and_who_stepped_them():
    model, feeds = CASES["if"]
    placements = (STEPPED, {}, {"pin_backends": {"If": "CpuOrt"}})
    stepped, native, whole = (optimize(model, Options(**options), feeds) for options in placements)
    assert [(layer.name, layer.parent, layer.body) for layer in stepped.layers] == [
        ("choice", None, None),
        ("then/dense", "choice", "then_branch"),
        ("else/dense", "choice", "else_branch"),
    ]
    assert stepped.layers[0].kernel == "stepped_if"
    assert stepped.to_dot().count("style=dashed") == 2
    assert {(layer.backend, layer.kernel) for layer in whole.layers} == {("CpuOrt", "onnxruntime")}
    assert (native.layers[0].kernel, native.summary.partitions) == ("native_if", 1)
    assert named(native, "then/dense").kernel.startswith("fully_connected")


def test_a_light_body_that_cpu_acc_cannot_take_whole_goes_to_onnx_runtime():
    network = optimize(choice(dense(1), lambda body, x: body.Softsign(x)))
    assert {layer.backend for layer in network.layers} == {"CpuOrt"}
    assert "too few weights" in named(network, "then/dense").reason


def test_a_light_branch_among_layers_of_onnx_runtime_joins_them():
    model = choice(dense(1), dense(2))
    model.graph.node.append(helper.make_node("Softsign", ["choice.out"], ["y"]))
    model.graph.output[0].name = "y"
    assert optimize(model).summary.partitions == 1


@either_way
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_of_no_trips_gives_its_first_state_and_an_empty_stack(placement, axis):
    model = scan(scan_input_axes=[axis], scan_output_axes=[axis], scan_output_directions=[1])
    feed = {"start": normal(3, WIDTH), "steps": normal(3, 3, WIDTH)}
    network, nothing = optimize(model, Options(**placement), [feed]), np.take(feed["steps"], [], axis)
    state, stacked = network.run(feed | {"steps": nothing}).values()
    assert np.array_equal(state, feed["start"]) and stacked.shape == nothing.shape


@either_way
def test_a_fault_inside_a_body_names_the_inner_layer(placement):
    model = loop(lambda body, state, trip: body.Gather(state, body.Expand(trip, [2]), name="lookup"))
    with pytest.raises(InvalidInput, match=r'^(?!.*"loop").*"lookup"'):
        optimize(model, Options(**placement), [counted(1)]).run(counted(3))


def test_branches_may_use_the_same_names_for_different_things():
    model = choice(dense(1), dense(2))
    for branch in model.graph.node[0].attribute:
        text = branch.g.SerializeToString().replace(b"else/", b"then/")
        branch.g.ParseFromString(text)
    network = optimize(model, Options(**FP16))
    assert len({layer.name for layer in network.layers}) == len(network.layers)
    for feed in flagged(True), flagged(False):
        assert distance(network.run(feed), onnx_runtime(model, feed)) < 2e-3


def test_an_if_on_a_constant_becomes_its_branch():
    model = choice(dense(1), dense(2))
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(FALSE, "flag"))
    network, feed = optimize(model), {"x": normal(2, WIDTH)}
    assert [layer.name for layer in network.layers] == ["else/dense"]
    assert distance(network.run(feed), onnx_runtime(model, feed)) < 1e-5


def test_pins_and_keep_fp32_reach_inside_and_the_nearest_wins():
    model, feeds = CASES["if"]
    pins = {"If": "CpuRef", "else/dense": "CpuAcc"}
    network = optimize(model, Options(**FP16, pin_backends=pins, keep_fp32=["then/*"]), feeds)
    found = [named(network, name) for name in ("then/dense", "else/dense")]
    assert [(layer.backend, layer.dtype) for layer in found] == [("CpuRef", "float32"), ("CpuAcc", "float16")]


def test_the_guard_raises_an_inner_layer_that_the_samples_overflow():
    model = choice(lambda body, x: body.MatMul(x, weights(WIDTH, WIDTH) * 300, name="loud"), dense(2))
    network = optimize(model, Options(**FP16), [flagged(True, 300), flagged(False)])
    assert [layer.name for layer in network.accuracy.raised] == ["loud"]
    assert named(network, "else/dense").weight_dtype == "float16"


def test_an_overflow_inside_a_branch_is_run_again_in_float32():
    model, feeds = CASES["if"]
    result = optimize(model, Options(**FP16), feeds).execute(flagged(True, 1e6))
    assert result.overflowed
    assert distance(result.outputs, onnx_runtime(model, flagged(True, 1e6))) < 1e-5


def test_a_rule_follows_a_value_into_a_branch():
    model = Model()
    angle = model.Mul("x", 3.0, name="angle")
    network = optimize(choice(lambda body, x: body.Sin(angle), dense(2), model), Options(**FP16, **NATIVE))
    assert named(network, "angle").dtype == "float32"
    assert "an angle" in named(network, "angle").reason


def test_a_sum_over_trips_keeps_counting_past_fp16s_whole_numbers():
    model = loop(lambda body, state, trip: body.Add(state, body.Sigmoid(dense(1)(body, "x"))), stacks=False)
    network = optimize(model, Options(**FP16), [counted(2)])
    assert named(network, "body/dense").weight_dtype == "float16"
    assert distance(network.run(counted(5000)), onnx_runtime(model, counted(5000))) < 1e-3


def test_a_branch_that_no_sample_ran_is_not_lowered():
    network = optimize(CASES["if"][0], Options(**FP16), [flagged(True)])
    weighted = {layer.body: layer for layer in network.layers if layer.op == "FullyConnected" and layer.body}
    assert (weighted["then_branch"].weight_dtype, weighted["else_branch"].weight_dtype) == (
        "float16",
        "float32",
    )
    assert 'no sample ran the else_branch of "choice"' in weighted["else_branch"].reason


@either_way
def test_a_profile_covers_every_trip_and_only_the_branch_that_ran(placement):
    model = loop(lambda body, state, trip: body.Add(state, 1.0, name="count"), stacks=False)
    feed = {"x": np.zeros((1, WIDTH), np.float32), "trips": np.array(5)}
    found = optimize(model, Options(**placement), [feed]).execute(feed, debug=True).measurements["count"]
    assert (found.min, found.max) == (1, 5)
    branching = optimize(CASES["if"][0], Options(**placement))
    times = branching.execute(flagged(False), profile=True).measurements
    assert {name: time.ms > 0 for name, time in times.items()} == {
        "choice": True,
        "then/dense": False,
        "else/dense": True,
    }


def test_a_profile_opens_no_session_for_each_trip(monkeypatch):
    options = Options(pin_backends={"Tanh": "CpuOrt"}, **NATIVE)
    network, opened = optimize(loop(recurrence), options, [counted(1)]), []
    monkeypatch.setattr(
        session, "open_session", lambda *given, own=session.open_session: opened.append(1) or own(*given)
    )
    result = network.execute(counted(50), profile=True)
    assert len(opened) == 2
    assert distance(result.outputs, onnx_runtime(loop(recurrence), counted(50))) < 1e-5


@either_way
def test_the_outputs_of_a_loop_of_no_trips_belong_to_the_caller(placement):
    feed = counted(0)
    state, stacked = optimize(loop(recurrence), Options(**placement), [counted(1)]).run(feed).values()
    assert np.array_equal(state, feed["x"]) and not np.shares_memory(state, feed["x"])
    assert len(stacked) == 0


@either_way
def test_a_loop_obeys_the_runs_limits(placement):
    endless = optimize(
        loop(lambda body, state, trip: state, stacks=False), Options(**placement), [counted(1)]
    )
    control = RunControl()
    threading.Timer(0.05, control.cancel).start()
    with pytest.raises(Cancelled):
        endless.execute(counted(2**62), control=control)
    stacking = optimize(loop(recurrence), Options(**placement), [counted(1)])
    with pytest.raises(TooLarge, match='"loop"'):
        stacking.execute(counted(2**62), control=RunControl(2**20))


@either_way
def test_trips_that_cannot_be_stacked_are_refused_by_name(placement):
    model = loop(lambda body, state, trip: body.Concat(state, state, axis=0))
    with pytest.raises(InvalidInput, match=r'"loop".*\[4, 32\] and then \[8, 32\]'):
        optimize(model, Options(**placement), [counted(1)]).run(counted(2))
