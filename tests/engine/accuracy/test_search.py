"""The search, and the segments that spare it from compiling the whole graph for each trial."""

import math

import numpy as np
import pytest

from engine import Options, optimize
from engine.accuracy import segments
from engine.accuracy.search import search
from engine.runtime.compiler import Compiler
from tests.engine.models import FP16, Model, distance, encoder, normal, onnx_runtime, tokens, weights


def adding_as_squares(harm):
    return lambda lowered: math.hypot(*(harm[name] for name in lowered))


def test_the_most_bytes_stay_lowered_and_a_small_layer_fills_the_rest():
    harm = {"large": 3, "small": 2, "medium": 3, "tiny": 1}
    sizes = {"large": 240, "small": 30, "medium": 200, "tiny": 10}
    assert search(list(harm), adding_as_squares(harm), 3.3, savings=sizes) == {"small": 2, "medium": 3}


@pytest.mark.parametrize("savings", [None, 1])
def test_with_few_trials_the_answer_is_coarser_and_still_within_the_budget(savings):
    harm = {f"layer{index}": 1.0 + index % 7 for index in range(2000)}
    tried, error_of = [], adding_as_squares(harm)
    worth = savings and dict.fromkeys(harm, savings)
    raised = search(
        list(harm), lambda lowered: tried.append(1) or error_of(lowered), 150, savings=worth, trials=8
    )
    assert 140 < error_of(harm.keys() - raised.keys()) <= 150
    assert len(tried) < 30


def chain(blocks):
    model = Model()
    x = model.input("x", ["rows", 16])
    for block in range(blocks):
        x = model.Sub(model.Tanh(model.MatMul(x, weights(16, 16, block) / 100)), x)
    return model.build(x)


def test_a_long_chain_is_compiled_a_few_times_over_in_all_of_its_trials(monkeypatch):
    compiled, build, stages = [], Compiler.build, []

    def counting(self, graph, *arguments):
        compiled.append(len(graph.layers))
        return build(self, graph, *arguments)

    monkeypatch.setattr(Compiler, "build", counting)
    model, feed = chain(80), {"x": normal(4, 16)}
    network = optimize(
        model, Options(**FP16, max_error=0.001), [feed], progress=lambda *told: stages.append(told)
    )
    assert distance(network.run(feed), onnx_runtime(model, feed)) <= 0.001
    assert 0 < len(network.accuracy.raised) < 240
    assert len(stages) > 50
    assert sum(compiled) < len(stages) * 240 / 4


def in_half():
    """Its tensors are declared in fp16, and the sums need more."""
    model = Model()
    x = model.input("x", ["rows", 16], np.float16)
    kept = model.Relu(x)
    for _ in range(4):
        x = model.Sub(model.Add(x, np.float16(50)), np.float16(50))
    return model.build(x, kept, model.constant(np.ones(2, np.float32))), {"x": np.float16(normal(4, 16))}


@pytest.mark.parametrize(
    "case", [lambda: (encoder(blocks=1), tokens(9, 5)), in_half], ids=["encoder", "fp16 model"]
)
def test_segments_give_the_answers_of_the_whole_graph(case, monkeypatch):
    proto, feed = case()
    options = Options(**FP16, max_error=0.0005, backends=["CpuRef"])
    whole = []
    for size in (10_000, 3):
        monkeypatch.setattr(segments, "_FEWEST_LAYERS", size)
        whole.append(optimize(proto, options, [feed]).accuracy)
    assert whole[0].raised
    assert whole[0] == whole[1]
