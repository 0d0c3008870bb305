"""Entities, zero-shot labels, sparse vectors and token vectors, on tiny models."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from service.client import ClientError
from tests.engine.models import Model, weights
from tests.engine.text.folders import (
    POSITIONS,
    VOCABULARY,
    WIDTH,
    bert,
    feed_of,
    modules,
    output_of,
    tokenizer,
    write_folder,
)

TAGS = ["O", "B-NAME", "I-NAME", "I-NUMBER"]


def tagger(space_begins_name=False):
    """A capital begins a name, the letter a goes on with one, and digits are numbers."""
    table = np.zeros((len(VOCABULARY), len(TAGS)), np.float32)
    for letter, index in VOCABULARY.items():
        table[
            index, 0 if len(letter) > 1 else letter.isupper() + 2 * (letter == "a") + 3 * letter.isdigit()
        ] = 9
    table[VOCABULARY[" "], 1] = 18 * space_begins_name
    model = Model()
    logits = model.Gather(table, model.input("input_ids", ["batch", "seq"], np.int64))
    model.nodes.append(onnx.helper.make_node("Identity", [logits], ["logits"]))
    return model.build("logits")


@pytest.fixture(scope="module")
def tagging(server, tmp_path_factory):
    config = {"id2label": dict(enumerate(TAGS)), "max_position_embeddings": POSITIONS}
    write_folder(folder := tmp_path_factory.mktemp("tagger"), tagger(), {"config.json": config})
    return server.client.optimize(folder).network_id


def test_entities_have_their_places_in_characters(server, tagging):
    text = "é🙂 AaaBa, 42"
    found, none = server.client.entities(tagging, [text, "no"]).data
    assert [(each.label, each.text) for each in found.entities] == [
        ("NAME", "Aaa"),
        ("NAME", "Ba"),
        ("NUMBER", "42"),
    ]
    assert all(text[each.start : each.end] == each.text and each.score > 0.99 for each in found.entities)
    assert none.entities == []
    [apart] = server.client.entities(tagging, "Aa", aggregation="none").data
    assert [each.label for each in apart.entities] == ["B-NAME", "I-NAME"]


def test_words_are_told_apart_where_the_tokenizer_takes_a_whole_text_for_one(server, tmp_path):
    model = {
        "type": "BPE",
        "vocab": {letter.replace("7", "東"): at for letter, at in VOCABULARY.items()},
        "merges": [],
        "unk_token": "[UNK]",
    }
    whole = tokenizer() | {"pre_tokenizer": None, "model": model}
    write_folder(
        tmp_path,
        tagger(space_begins_name=True),
        {"config.json": {"id2label": dict(enumerate(TAGS))}, "tokenizer.json": whole},
    )
    [found] = server.client.entities(server.client.optimize(tmp_path).network_id, "no東東x Bob").data
    assert [(each.label, each.text) for each in found.entities] == [("NUMBER", "東東"), ("NAME", "Bob")]


@pytest.mark.parametrize(
    ("model", "files", "options", "message"),
    [
        (tagger(), {"config.json": {"id2label": dict(enumerate(TAGS))}}, {"prompts": {"a": "A"}}, "prompts"),
        (bert(1), {}, {"prompts": {"query": "Q: "}}, "default_prompt"),
        (
            tagger(),
            {"config_sentence_transformers.json": {"max_active_dims": 2}},
            {"pooling": "splade"},
            "max_active_dims",
        ),
    ],
    ids=["entities", "reranker", "sparse"],
)
def test_a_setting_that_the_task_would_ignore_is_refused(server, tmp_path, model, files, options, message):
    write_folder(tmp_path, model, files)
    with pytest.raises(ClientError, match=message):
        server.client.optimize(tmp_path, options)


def test_a_long_text_loses_no_entity_and_has_none_twice(server, tagging):
    [found] = server.client.entities(tagging, "Aaaaaaa 123 " * 300).data
    assert [each.text for each in found.entities] == ["Aaaaaaa", "123"] * 300


def test_a_request_may_bring_its_own_labels_to_an_nli_model(server, tmp_path):
    write_folder(
        tmp_path, bert(3), {"config.json": {"id2label": {0: "CONTRADICTION", 1: "ENTAILMENT", 2: "NEUTRAL"}}}
    )
    network, labels = server.client.optimize(tmp_path).network_id, ["pets", "tax"]
    logits = np.array([output_of(bert(3), "a cat", f"On {label}.") for label in labels])
    for fields, expected in (
        ({}, np.exp(logits[:, 1]) / np.exp(logits[:, 1]).sum()),
        ({"multi_label": True}, 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))),
    ):
        [item] = server.client.classify(network, "a cat", labels=labels, template="On {}.", **fields).data
        assert item.scores == pytest.approx(dict(zip(labels, expected, strict=True)), abs=1e-4)
    [item] = server.client.classify(network, "a cat", labels=labels, template="On {}.", top_k=1).data
    assert list(item.scores) == [item.label] == [labels[logits[:, 1].argmax()]]
    for model, fields, message in (
        ("classifier", {"labels": labels}, "need an NLI model"),
        (network, {"labels": labels, "template": "On it."}, "needs {}"),
        (network, {"labels": labels, "template": "{} or {}"}, "only once"),
        (network, {"multi_label": True}, 'go with "labels"'),
    ):
        with pytest.raises(ClientError, match=message):
            server.client.classify(model, "a cat", **fields)
    texts, fields = ["a cat", "x" * 99], {"labels": labels, "template": "On {}."}
    with pytest.raises(ClientError, match="text 1 "):
        server.client.classify(network, texts, **fields)
    assert (
        server.client.classify(network, texts, truncate=True, **fields)
        .warnings[0]
        .startswith("text 1 was cut")
    )


@pytest.mark.parametrize("strategy", ["max", "sum"])
def test_a_sparse_vector_has_only_the_weights_above_zero(server, tmp_path, strategy):
    model, head = bert(), Model(prefix="head.")
    head.nodes.append(
        onnx.helper.make_node(
            "Sub", [head.MatMul("last_hidden_state", weights(WIDTH, 100)), head.constant(1.0)], ["logits"]
        )
    )
    model.graph.node.extend(head.nodes)
    model.graph.initializer.extend(head.constants)
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="logits"))
    files = {
        "modules.json": modules("SpladePooling"),
        "1_SpladePooling/config.json": {"pooling_strategy": strategy},
    }
    write_folder(tmp_path, model, files)
    network = server.client.optimize(tmp_path).network_id
    expected = getattr(np, strategy)(np.log1p(output_of(model, "a cat").clip(0)), axis=0)

    [item] = server.client.embed_sparse(network, "a cat").data
    assert item.indices == np.flatnonzero(expected).tolist() != list(range(100))
    assert_allclose(item.values, expected[item.indices], atol=1e-4)
    [theirs] = server.http.post("/embed_sparse", json={"model": network, "inputs": "a cat"}).json()
    assert theirs == [
        {"index": at, "value": value} for at, value in zip(item.indices, item.values, strict=True)
    ]


def test_token_vectors_are_the_models_own_output(server):
    for item, text in zip(
        server.client.embed_tokens("embedder", ["no", "a cat"]).data, ["no", "a cat"], strict=True
    ):
        assert np.shape(item.vectors) == (len(text) + 2, WIDTH)
        [tokens] = server.client.infer("embedder", feed_of(text)).outputs["last_hidden_state"]
        assert_allclose(item.vectors, tokens, atol=1e-6)
