"""Texts through a whole network, against ONNX Runtime on each text alone."""

import math

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from engine import InvalidInput, Options, optimize
from tests.engine.models import FP16, Model, normal, onnx_runtime, weights
from tests.engine.text.folders import (
    MEAN_NORMALIZED,
    POSITIONS,
    PROMPTS,
    TEXTS,
    WIDTH,
    bert,
    embeddings_of,
    feed_of,
    modules,
    output_of,
    unit,
    with_huge_embedding,
    write_folder,
)

FEW = TEXTS[:2]


def build(folder, model=None, files=MEAN_NORMALIZED, samples=FEW, **options):
    return optimize(write_folder(folder, model, files), Options(**options), samples, text=folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return build(tmp_path_factory.mktemp("embedder"), samples=None, **FP16)


def test_vectors_agree_with_the_model_on_each_text_alone(embedder):
    assert_allclose(embedder.run_texts(TEXTS), embeddings_of(bert(), TEXTS), atol=2e-3)


def test_pooling_and_normalizing_are_layers_with_a_backend_and_a_precision(embedder):
    ran = {layer.name: (layer.backend, layer.dtype) for layer in embedder.layers}
    assert ran["pooling/ReduceMean"] == ran["normalize/Div"] == ("CpuAcc", "float32")


def test_tensor_requests_still_get_the_models_own_outputs(embedder, tmp_path):
    feed = feed_of("a cat")
    outputs = embedder.run(feed)
    assert [info.name for info in embedder.outputs] == list(outputs) == ["last_hidden_state"]
    assert_allclose(outputs["last_hidden_state"][0], output_of(bert(), "a cat"), atol=0.02)
    embedder.export_onnx(tmp_path / "exported.onnx")
    assert [output.name for output in onnx.load(tmp_path / "exported.onnx").graph.output] == list(outputs)


def test_without_samples_built_in_texts_are_measured(embedder):
    assert embedder.accuracy.samples == "synthetic"
    assert any("built-in texts" in warning for warning in embedder.warnings)
    assert len(embedder.accuracy.inputs["input_ids"].shapes) > 5
    assert embedder.run(embedder.example_inputs())


def test_a_saved_network_keeps_its_tokenizer(embedder, tmp_path):
    embedder.save(tmp_path)
    loaded = engine.load(tmp_path)
    assert loaded.text.info == embedder.text.info == engine.read_description(tmp_path).text
    assert_array_equal(loaded.run_texts(TEXTS), embedder.run_texts(TEXTS))


def test_both_the_vectors_and_the_models_own_outputs_have_the_budget(tmp_path):
    network = build(tmp_path, samples=TEXTS, hybrid_int8=True)
    expected = embeddings_of(bert(), TEXTS)
    error = np.linalg.norm(network.run_texts(TEXTS) - expected) / np.linalg.norm(expected)
    assert network.accuracy.outputs["embedding"].overall_error == pytest.approx(error, rel=0.01)
    assert network.text.info.tensor_accuracy["last_hidden_state"].relative_error > 1.2 * error

    within = build(tmp_path, samples=TEXTS, hybrid_int8=True, max_error=1.1 * float(error))
    assert within.text.info.tensor_accuracy["last_hidden_state"].relative_error <= 1.1 * error


def test_tensor_samples_are_measured_without_their_padding(tmp_path):
    padded = {name: np.pad(value, [(0, 0), (0, 5)]) for name, value in feed_of("a cat").items()}
    from_tensors, from_text = (build(tmp_path, samples=[sample], **FP16) for sample in (padded, "a cat"))
    assert from_tensors.accuracy == from_text.accuracy


@pytest.mark.parametrize("options", [{}, FP16, {"hybrid_int8": True, **FP16}, {"reduce_fp32_to_bf16": True}])
def test_a_texts_answer_does_not_depend_on_its_company(tmp_path, options):
    network = build(tmp_path, **options)
    assert_array_equal(network.run_texts(TEXTS), [network.run_texts([text])[0] for text in TEXTS])


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuOrt"])
def test_nor_does_it_in_a_model_that_ignores_its_mask_and_mixes_its_rows(tmp_path, backend):
    model = Model()
    ids, _, _ = (model.input(name, ["batch", "seq"], np.int64) for name in feed_of(""))
    x = model.MatMul(model.Gather(normal(100, WIDTH), ids), weights(WIDTH, WIDTH))
    built = model.build(model.Tanh(model.Sub(x, model.ReduceMax(x, axes=[0, 1]))))
    network = build(tmp_path, built, backends=[backend])
    assert not network.batching.safe
    assert_allclose(network.run_texts(TEXTS), embeddings_of(built, TEXTS), atol=1e-5)


def test_only_the_text_that_overflows_is_run_again_in_float32(tmp_path):
    model = with_huge_embedding(bert(), "Z")
    network = build(tmp_path, model, **FP16)
    texts = ["a cat", "a Zoo", "no"]
    result = network.execute_texts(network.text.tokenize(texts))
    answers = result.outputs["embedding"]
    assert result.overflowed
    assert "run again in float32" in result.warnings[0]
    assert_allclose(answers[1], embeddings_of(model, texts)[1], atol=1e-5)
    assert_array_equal(answers[[0, 2]], network.run_texts(["a cat", "no"]))


POOLINGS = {
    "cls": lambda tokens, first: tokens[first],
    "lasttoken": lambda tokens, first: tokens[-1],
    "max": lambda tokens, first: tokens.max(axis=0),
    "mean": lambda tokens, first: tokens[first:].mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens, first: tokens[first:].sum(axis=0) / math.sqrt(len(tokens) - first),
    "weightedmean": lambda tokens, first: np.average(tokens[first:], 0, range(first + 1, len(tokens) + 1)),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_and_without_the_prompt(tmp_path, include_prompt, opset):
    modes = [mode for mode in POOLINGS if include_prompt or mode != "max"]
    pooling = {"pooling_mode": modes, "include_prompt": include_prompt}
    files = {"modules.json": modules("Pooling"), "1_Pooling/config.json": pooling, **PROMPTS}
    network, tokens = build(tmp_path, bert(opset=opset), files), output_of(bert(), "Q: a cat")
    expected = np.concatenate([POOLINGS[mode](tokens, 0 if include_prompt else 4) for mode in modes])
    assert_allclose(network.run_texts(["a cat"], prompt_name="query")[0], expected, atol=2e-5)
    assert_allclose(network.run(feed_of("Q: a cat"))["last_hidden_state"][0], tokens, atol=2e-5)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("torch.nn.modules.activation.Tanh", np.tanh),
        ("torch.nn.modules.linear.Identity", lambda x: x),
        ("torch.nn.modules.activation.GELU", lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    ],
)
def test_dense_steps_follow_the_pooling(tmp_path, activation, function):
    first, bias, second = weights(8, WIDTH), normal(8), np.float16(weights(8, 8))
    files = MEAN_NORMALIZED | {
        "modules.json": modules("Pooling", "Dense", "Dense", "Normalize"),
        "2_Dense/config.json": {"activation_function": activation},
        "2_Dense/model.safetensors": {"linear.weight": first, "linear.bias": bias},
        "3_Dense/config.json": {"activation_function": "Identity", "use_residual": True},
        "3_Dense/model.safetensors": {"linear.weight": second},
    }
    hidden = function(first @ output_of(bert(), "a cat").mean(axis=0) + bias)
    assert_allclose(
        build(tmp_path, files=files).run_texts("a cat")[0], unit(second @ hidden + hidden), atol=1e-5
    )


@pytest.mark.parametrize(("option", "mode"), [("mean", "mean"), ("cls", "cls"), ("last", "lasttoken")])
def test_a_folder_that_does_not_say_is_pooled_by_the_option(tmp_path, option, mode):
    network = build(tmp_path, files={}, pooling=option)
    assert_allclose(network.run_texts("no")[0], unit(POOLINGS[mode](output_of(bert(), "no"), 0)), atol=1e-5)


def test_a_model_that_pools_for_itself_is_left_to_it(tmp_path):
    model = bert()
    pooling = onnx.helper.make_node(
        "ReduceMin", ["last_hidden_state"], ["sentence_embedding"], axes=[1], keepdims=0
    )
    model.graph.node.append(pooling)
    model.graph.output.add(name="sentence_embedding")
    expected = onnx_runtime(model, feed_of("no"))["sentence_embedding"]
    assert_allclose(build(tmp_path, model, files={}).run_texts("no"), expected, atol=1e-5)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("problem", "function"),
    [(None, softmax), ("multi_label_classification", sigmoid), ("regression", np.array)],
)
def test_a_classifier_gives_scores(tmp_path, problem, function):
    config = {"id2label": {"1": "b", "0": "a", "2": "c"}, "problem_type": problem}
    network = build(tmp_path, bert(3), {"config.json": config})
    assert (network.text.info.tasks, network.text.info.labels) == (["classify"], ["a", "b", "c"])
    assert_allclose(network.run_texts(FEW), [function(output_of(bert(3), text)) for text in FEW], atol=1e-5)
    assert network.accuracy.outputs["scores"].top1_agreement == 1


@pytest.mark.parametrize(
    "naming",
    [
        lambda path: {"config_sentence_transformers.json": {"activation_fn": path}},
        lambda path: {"config.json": {"sentence_transformers": {"activation_fn": path}}},
        lambda path: {"config.json": {"sbert_ce_default_activation_function": path}},
    ],
)
def test_a_cross_encoders_activation_is_followed_or_refused(tmp_path, naming):
    for classes, name in ((3, "activation.Sigmoid"), (1, "linear.Identity")):
        network = build(tmp_path / name, bert(classes), naming(f"torch.nn.modules.{name}"))
        expected = [sigmoid(output_of(bert(classes), text)) for text in FEW]
        assert_allclose(network.run_texts(FEW), expected, atol=1e-5)
    with pytest.raises(engine.InvalidModel, match=r"activation_f.*Tanh"):
        build(tmp_path, bert(1), naming("torch.nn.modules.activation.Tanh"))
    stored = optimize(tmp_path / "onnx/model.onnx", text=tmp_path, edition=engine.FIRST_EDITION)
    assert stored.text.info.function == "sigmoid"


def test_a_cross_encoder_scores_pairs_in_float32(tmp_path):
    network = build(tmp_path, bert(1), {}, samples=None, **FP16)
    pairs = [("cat?", text) for text in TEXTS]
    assert "rerank" in network.text.info.tasks
    assert network.accuracy.inputs["token_type_ids"].max == 1
    assert_allclose(
        network.run_texts(pairs), [sigmoid(output_of(bert(1), *pair)) for pair in pairs], atol=5e-3
    )
    assert next(layer.dtype for layer in network.layers if layer.op == "Sigmoid") == "float32"


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, POSITIONS),
        ({"tokenizer_config.json": {"model_max_length": 20}}, 20),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, POSITIONS),
        (
            {
                "tokenizer_config.json": {"model_max_length": 20},
                "sentence_bert_config.json": {"max_seq_length": 30},
            },
            30,
        ),
        ({"sentence_bert_config.json": {"max_seq_length": 999}}, POSITIONS),
        ({"config.json": None}, POSITIONS),
    ],
)
def test_a_long_text_is_cut_where_the_folder_or_the_position_table_says(tmp_path, files, limit):
    network, text = build(tmp_path, files=MEAN_NORMALIZED | files), "abcdefg " * 10
    assert network.text.info.max_tokens == limit
    expected = embeddings_of(bert(), [text[: limit - 2]])
    assert_allclose(network.run_texts(text, truncate=True), expected, atol=1e-5)
    with pytest.raises(InvalidInput, match=f'more than the {limit} tokens.*"truncate"'):
        network.run_texts(text)


def test_a_network_without_a_folder_says_what_it_lacks():
    with pytest.raises(InvalidInput, match="no tokenizer"):
        optimize(bert(), samples=[feed_of("no")]).run_texts(["no"])


def test_texts_can_be_timed_beside_the_model(embedder, tmp_path):
    timings = engine.time_networks([embedder], TEXTS, model=write_folder(tmp_path), seconds=0)
    assert timings.baseline.latency_ms > 0
