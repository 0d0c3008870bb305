import shutil
from datetime import datetime
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import engine
from engine.generation import chat_template
from engine.generation.sampling import log_softmax
from engine.importers import import_model
from engine.passes.decoder import Ports
from engine.pipeline.decoders.texts import Texts
from engine.text.builtin_texts import TEXTS
from tests.engine.generation.decoders import (
    FAMILIES,
    TEMPLATE,
    build,
    completion,
    expected_logits,
    folder,
    original,
)
from tests.engine.models import FP16
from tests.service.models import dense

IDS = np.random.default_rng(0).integers(256, size=(2, 300))
SAMPLES = sorted(TEXTS, key=len)[-12:]
INT8, INT4 = {"reduce_fp32_to_int8": True}, {"reduce_fp32_to_int4": True}


def logits(network, ids=IDS):
    return network.run({"input_ids": ids})["logits"]


def divergence(expected, found):
    return (np.exp(log_softmax(expected)) * (log_softmax(expected) - log_softmax(found))).sum(-1).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_gives_the_logits_of_transformers(family):
    np.testing.assert_allclose(logits(build(family)), expected_logits(family, IDS), atol=2e-4)


def test_a_block_is_its_own_layers():
    ops = [layer.op for layer in build().layers]
    assert " ".join(ops[ops.index("RMSNorm") :][:17]) == (
        "RMSNorm FullyConnected FullyConnected FullyConnected Rotary Rotary CachedAttention FullyConnected Add "
        "RMSNorm FullyConnected Sigmoid Mul FullyConnected Mul FullyConnected Add"
    )


@pytest.mark.parametrize(
    ("options", "precision"),
    [(FP16, "fp16"), ({"reduce_fp32_to_bf16": True}, "bf16"), (INT8, "int8"), (INT4, "int4+int8")],
)
def test_the_report_is_the_divergence_from_transformers(options, precision, tmp_path):
    text = " ".join(SAMPLES)[:400]
    build(samples=[text], guard=False, **options).save(tmp_path)
    network = engine.load(tmp_path)
    ids = np.array([network.encoder.prompt(text)[:-1]])
    measured = divergence(expected_logits("llama", ids), logits(network, ids))
    assert network.summary.precision == precision
    assert network.accuracy.divergence.kl == pytest.approx(measured, rel=0.02, abs=1e-7)
    assert 0 < measured < {"fp16": 1e-4, "bf16": 5e-3, "int8": 1e-2, "int4+int8": 0.4}[precision]
    [cache] = {layer.kernel.split("_")[1] for layer in network.layers if layer.op == "CachedAttention"}
    assert cache == ("bf16" if precision == "bf16" else "fp16")


def test_a_tied_table_is_stored_once():
    body = 2 * (2 * 96 * 96 + 2 * 96 * 32 + 3 * 96 * 112)
    network = build(samples=SAMPLES, guard=False, **INT8)
    assert network.summary.weight_bytes_by_dtype["int8"] == body + 264 * 96
    assert any(layer.kernel.startswith("gather_columns") for layer in network.layers)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_before_are_the_models_own_with_a_tied_table_once(family):
    own = sum(each.nbytes for each in original(family).parameters())
    assert build(family).summary.weight_bytes_before == pytest.approx(own, rel=0.001)


def test_a_rebuild_on_another_day_has_the_same_weights(tmp_path, monkeypatch):
    """Without samples it is fitted on its own chats, and Llama 3's template tells the date."""
    own, found = shutil.copytree(folder("llama"), tmp_path / "dated"), []
    (own / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    for threads, day in ((1, 1), (2, 29)):
        monkeypatch.setattr(chat_template, "datetime", Mock(now=Mock(return_value=datetime(2026, 3, day))))
        network = engine.optimize(own / "model.onnx", INT4 | {"guard": False}, text=own, threads=threads)
        prompt = network.encoder.chat_prompt([{"role": "user", "content": "a"}])
        assert prompt[:6] == network.encoder.prompt(f"{day:02} Mar")
        found.append(logits(network))
    np.testing.assert_array_equal(*found)


def test_a_tighter_budget_raises_some_layers_to_int8_and_a_rebuild_raises_the_same():
    loose = build(samples=SAMPLES, max_kl=9.0, **INT4).accuracy
    options = INT4 | {"max_kl": loose.divergence.kl / 2}
    tight = build(samples=SAMPLES, **options).accuracy
    assert not loose.raised
    assert {layer.dtype for layer in tight.raised} == {"int8"}
    assert len(tight.raised) < 14
    assert tight.divergence.kl < 0.65 * loose.divergence.kl
    again = engine.optimize(
        folder("llama") / "model.onnx", options, SAMPLES, text=folder("llama"), raised=tight.raised
    )
    assert again.accuracy.raised == tight.raised


def test_the_budget_also_holds_on_the_texts_that_were_held_out(monkeypatch):
    easy, hard = [np.zeros(40, np.int64)], list(IDS)
    monkeypatch.setattr(Texts, "divided", lambda _: Texts(easy, easy, hard))
    limit = 0.99 * build(samples=SAMPLES, guard=False, **INT4).accuracy.divergence.kl
    network = build(samples=SAMPLES, max_kl=limit, **INT4)
    assert network.accuracy.divergence.kl <= limit
    assert "needed the held-out texts" in network.warnings[-1]


def test_a_budget_that_int8_cannot_keep_goes_on_to_16_bits():
    network = build(samples=SAMPLES, max_kl=5e-5, **INT4)
    assert "float16" in {layer.dtype for layer in network.accuracy.raised}
    assert network.accuracy.divergence.kl < 1e-4


def test_without_samples_it_writes_its_own():
    network = build(**FP16)
    assert (network.accuracy.samples, network.accuracy.max_kl) == ("synthetic", 0.001)
    assert network.accuracy.divergence.tokens > 900
    assert "wrote itself" in network.warnings[0]


@pytest.mark.parametrize(("family", "options"), [("mistral", {}), ("gpt2", FP16), ("llama", INT4)])
def test_an_export_runs_on_onnx_runtime_and_comes_back_as_a_decoder(family, options, tmp_path):
    network, path, ids = build(family, SAMPLES, guard=False, **options), tmp_path / "model.onnx", IDS[0, :50]
    network.export_onnx(path)
    feed = Ports.of(import_model(path, engine.ModelLimits())).feed(ids)
    exported = onnxruntime.InferenceSession(path).run(["logits"], feed)[0]
    limit = 1e-2 if options == INT4 else 1e-5
    assert divergence(logits(network, ids[None]), exported) < limit
    if not options:
        assert divergence(logits(build(family, model=path, max_kl=0.1), ids[None]), exported) < limit
    assert ("MatMulNBits" in {node.op_type for node in onnx.load(path).graph.node}) == (options == INT4)


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ({"max_error": 0.1}, "max_kl"),
        ({"hybrid_int8": True}, "reduce_fp32_to_int8"),
        ({"truncate": True}, "Leave it out"),
        ({"backends": ["CpuOrt"]}, "wholly on CpuAcc"),
        ({"max_tokens": 601}, "600 positions"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, way_out):
    with pytest.raises(engine.EngineError, match=way_out):
        build(**options)


def test_max_kl_is_refused_for_other_models():
    with pytest.raises(engine.InvalidOptions, match="max_error"):
        engine.optimize(dense(), {"max_kl": 0.1})


def test_a_layer_that_mixes_tokens_is_never_served_as_a_decoder():
    model = onnx.load(folder("llama") / "model.onnx")
    lookup = next(node for node in model.graph.node if "embed_tokens" in node.name)
    model.graph.initializer.append(numpy_helper.from_array(np.array(1), "along"))
    model.graph.node.append(onnx.helper.make_node("CumSum", ["looked_up", "along"], [lookup.output[0]]))
    lookup.output[0] = "looked_up"
    with pytest.raises(engine.InvalidModel, match="CumSum"):
        build(model=model, max_kl=0.1)
    network = build(model=model)
    assert network.generator is None
    assert "cannot generate" in network.warnings[0]


def test_an_overflow_of_the_cache_goes_on_in_float32():
    model = onnx.load(folder("qwen3") / "model.onnx")
    [bias] = (
        each for each in model.graph.initializer if each.name.endswith("layers.0.self_attn.v_proj.bias")
    )
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * np.float32(1e6), bias.name))
    networks = [build("qwen3", SAMPLES, model, guard=False, **options) for options in ({}, FP16)]
    exact, lowered = sequences = [completion(network, "abc") for network in networks]
    for network, sequence in zip(networks, sequences, strict=True):
        network.generator.complete([sequence])
    assert (lowered.is_wide, lowered.tokens) == (True, exact.tokens)
    guarded = build("qwen3", SAMPLES, model, **FP16)
    assert [layer.reason for layer in guarded.accuracy.raised] == ["with it lowered too, a value overflowed"]
