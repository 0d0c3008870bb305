"""The text routes, through OpenAI's and Cohere's own clients, against ONNX Runtime on each text alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from engine.tasks.embedding import Embeddings
from service.client import ClientError
from service.wire.task_schemas import reply_of
from tests.engine.text.folders import (
    POSITIONS,
    TEXTS,
    bert,
    embeddings_of,
    feed_of,
    output_of,
    unit,
    write_folder,
)
from tests.service.text.conftest import FOLDERS, INFER_KEY

EMBEDDER = FOLDERS["embedder"][0]
LONG = "abcdefg " * 10


@pytest.fixture(scope="module")
def open_ai(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=INFER_KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module", params=[cohere.Client, cohere.ClientV2])
def co(server, request):
    with request.param(api_key=INFER_KEY, base_url=server.url) as client:
        yield client


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_openais_client_gets_each_texts_vector(open_ai, encoding):
    reply = open_ai.embeddings.create(model="embedder", input=TEXTS, encoding_format=encoding, user="u")
    assert_allclose(vectors(reply), embeddings_of(EMBEDDER, TEXTS), atol=2e-3)
    assert reply.usage.prompt_tokens == sum(len(text) + 2 for text in TEXTS)
    assert (reply.model, reply.warnings) == ("embedder", [])


def test_dimensions_shortens_a_vector_and_keeps_its_length(open_ai):
    reply = open_ai.embeddings.create(model="embedder", input="a cat", dimensions=8)
    assert_allclose(vectors(reply), unit(embeddings_of(EMBEDDER, ["a cat"])[:, :8]), atol=4e-3)
    assert "first 8 of 32" in reply.warnings[0]


def test_a_long_text_is_cut_on_request_and_layers_are_listed_on_request(server):
    reply = server.http.post(
        "/v1/embeddings", json={"model": "embedder", "input": ["no", LONG], "layers": True, "truncate": True}
    )
    document = reply_of(Embeddings).model_validate(reply.json())
    assert_allclose(vectors(document)[1:], embeddings_of(EMBEDDER, [LONG[: POSITIONS - 2]]), atol=2e-3)
    assert document.warnings == [f"text 1 was cut to the {POSITIONS} tokens that the model takes."]
    assert "pooling/ReduceMean" in [layer.name for layer in document.layers]


def test_answers_depend_neither_on_other_texts_nor_on_other_requests(server):
    texts = [f"{'ab ' * (index % 11)}{index}" for index in range(120)]
    alone = np.concatenate([vectors(server.client.embed("embedder", text)) for text in texts[:40]])
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(
            lambda count: server.client.embed("embedder", texts[:count]), [120, 1, 40, 2, 3, 90]
        )
        for found in map(vectors, replies):
            assert_allclose(found[:40], alone[: len(found)], atol=1e-6)


def test_a_text_that_overflows_is_run_again_in_float32(server):
    before = server.metric("float32_reruns_total")
    reply = server.client.embed("embedder", ["a cat"], prompt_name="query", layers=True)
    assert_allclose(vectors(reply), embeddings_of(EMBEDDER, ["Q: a cat"]), atol=1e-5)
    assert "run again in float32" in reply.warnings[0]
    assert "float16" not in {layer.dtype for layer in reply.layers}
    assert server.metric("float32_reruns_total") == before + 1


def test_models_are_those_that_take_texts(open_ai):
    listed = {model.id for model in open_ai.models.list()}
    assert listed >= set(FOLDERS) and "dense" not in listed
    assert open_ai.models.retrieve("embedder:1").id == "embedder:1"


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"input": []}, openai.BadRequestError, '"input" is empty'),
        ({"input": ["a", ""]}, openai.BadRequestError, 'text 1 of "input" is empty'),
        ({"input": [1, 2]}, openai.BadRequestError, "check_embedding_ctx_length=False"),
        ({"input": [[1, 2], [3]]}, openai.BadRequestError, "token ids"),
        ({"input": ["a", None]}, openai.BadRequestError, "item 1"),
        ({"input": ["a"] * 201}, openai.APIStatusError, "--max-texts"),
        ({"input": "a" * 100_000}, openai.APIStatusError, "--max-text-bytes"),
        (
            {"input": ["a" * 40] * 2 + [LONG]},
            openai.BadRequestError,
            "text 2 has more",
        ),
        ({"dimensions": 33}, openai.BadRequestError, "the vectors have 32"),
        ({"model": "dense"}, openai.BadRequestError, "no tokenizer"),
        ({"model": "classifier"}, openai.BadRequestError, "/v1/classify"),
        ({"model": "embeder"}, openai.NotFoundError, 'Did you mean "embedder"'),
        ({"extra_body": {"timeout_ms": 1e-6}}, openai.InternalServerError, "deadline passed"),
        (
            {"extra_headers": {"Authorization": "Bearer no"}},
            openai.AuthenticationError,
            "not one of this server's",
        ),
    ],
)
def test_openais_client_reads_the_cause_of_an_error(open_ai, fields, kind, message):
    with pytest.raises(kind) as raised:
        open_ai.embeddings.create(**{"model": "embedder", "input": "a cat"} | fields)
    assert message in raised.value.body["message"]
    assert raised.value.code and raised.value.type


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def test_coheres_client_gets_the_best_documents_first(co):
    expected = [sigmoid(output_of(bert(1), "cat?", text)[0]) for text in TEXTS]
    results = co.rerank(model="reranker", query="cat?", documents=TEXTS, top_n=3).results
    assert [result.index for result in results] == np.argsort(expected)[::-1][:3].tolist()
    assert_allclose([result.relevance_score for result in results], sorted(expected)[:-4:-1], atol=5e-3)


def test_documents_may_be_objects_and_may_be_shortened(server):
    with cohere.Client(api_key=INFER_KEY, base_url=server.url) as co:
        reply = co.rerank(model="reranker", query="q", documents=[{"text": "a cat"}], return_documents=True)
    assert reply.results[0].document.text == "a cat"
    [shortened] = server.client.rerank("reranker", "q", ["a cat naps"], max_tokens_per_doc=5).results
    assert shortened.relevance_score == pytest.approx(reply.results[0].relevance_score)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"documents": [], "model": "embedder"}, cohere.BadRequestError, "/v1/embeddings"),
        (
            {"query": "q" * 40, "documents": ["a", LONG]},
            cohere.BadRequestError,
            "too little room for document 1",
        ),
        ({"documents": ["a" * 40_000]}, cohere.core.ApiError, "max_tokens_per_doc"),
        ({"documents": ["a" * 10_000] * 3}, cohere.core.ApiError, "more than 800 windows"),
        ({"query": ""}, cohere.BadRequestError, '"query" is empty'),
        ({"documents": [{"title": "a"}]}, cohere.BadRequestError, "document 0"),
        ({"model": "embedder"}, cohere.BadRequestError, "/v1/embeddings"),
        ({"model": "absent"}, cohere.NotFoundError, "absent"),
    ],
)
def test_coheres_client_reads_the_cause_of_an_error(co, fields, kind, message):
    with pytest.raises(kind) as raised:
        co.rerank(**{"model": "reranker", "query": "q", "documents": ["a"]} | fields)
    assert message in raised.value.body["message"]


def test_no_documents_give_no_results_and_a_reply_has_coheres_id_and_meta(co):
    none, one = (co.rerank(model="reranker", query="q", documents=given) for given in ([], ["a cat"]))
    assert none.results == [] and none.id != one.id
    assert one.meta.api_version.version == ("2" if isinstance(co, cohere.ClientV2) else "1")
    assert (one.meta.tokens.input_tokens, one.meta.billed_units.search_units) == (9, 1)


def logit_of(document):
    return output_of(bert(1), "q", document)[0]


@pytest.mark.parametrize(
    ("fields", "spans"),
    [
        ({}, [(0, 44), (33, 77), (46, 90)]),
        ({"truncate": False}, [(0, 44), (33, 77), (46, 90)]),
        ({"truncate": True}, [(0, 44)]),
        ({"max_tokens_per_doc": 50}, [(0, 44), (6, 50)]),
        ({"max_chunks_per_doc": 2}, [(0, 44), (33, 77)]),
    ],
)
def test_a_long_document_gets_the_score_of_its_best_window(server, fields, spans):
    documents = [letters * 30 + rest * 60 for letters, rest in ("ab", "ba", "xy", "yx")]
    reply = server.client.rerank("reranker", "q", ["no", *documents], raw_scores=True, **fields)
    expected = [logit_of("no"), *(max(logit_of(text[slice(*span)]) for span in spans) for text in documents)]
    found = {result.index: result.relevance_score for result in reply.results}
    assert found == pytest.approx(dict(enumerate(expected)), abs=0.03)
    assert reply.usage.total_tokens == 6 + len(documents) * len(spans) * POSITIONS
    assert bool(reply.warnings) == bool(fields.get("truncate"))


def test_rank_fields_choose_what_is_scored(server):
    document = {"title": "Cats", "text": "they nap", "year": 2020}
    for names, text in ((["title"], "Cats"), (["title", "text"], "Cats\nthey nap")):
        [result] = server.client.rerank(
            "reranker", "q", [document], rank_fields=names, raw_scores=True
        ).results
        assert result.relevance_score == pytest.approx(logit_of(text), abs=0.03)
    with pytest.raises(ClientError, match='document 0 has no string "year"'):
        server.client.rerank("reranker", "q", [document], rank_fields=["year"])


def test_an_upload_may_say_truncate_for_requests_that_do_not(server, tmp_path):
    write_folder(tmp_path)
    network = server.client.optimize(tmp_path, {"truncate": True}).network_id
    expected = embeddings_of(bert(), [LONG[: POSITIONS - 2]])
    assert_allclose(vectors(server.client.embed(network, LONG)), expected, atol=1e-5)
    with pytest.raises(ClientError, match="text 0 has more"):
        server.client.embed(network, LONG, truncate=False)


def test_saturated_scores_are_ordered_by_their_logits(server):
    folder = Path(__file__).parents[2] / "faults/saturated-scores"
    [case] = json.loads(folder.with_suffix(".json").read_text())["requests"]
    body = case["body"] | {"model": server.client.optimize(folder).network_id}
    scored, raw = (
        server.http.post(case["route"], json=body | {"raw_scores": raw}).json() for raw in (False, True)
    )
    assert [result["index"] for result in scored["results"]] == case["expected"]
    assert {result["relevance_score"] for result in scored["results"]} == {1}
    assert [result["relevance_score"] for result in raw["results"]] == pytest.approx(
        sorted(case["logits"], reverse=True), abs=1e-3
    )


@pytest.mark.parametrize(("labels", "relevant"), [(None, 1), ({"0": "Relevant", "1": "Not relevant"}, 0)])
def test_a_reranker_with_two_labels_reranks(server, tmp_path, labels, relevant):
    write_folder(tmp_path, bert(2), {"config.json": {"id2label": labels}})
    results = server.client.rerank(server.client.optimize(tmp_path).network_id, "q", TEXTS).results
    odds = np.exp([output_of(bert(2), "q", text) for text in TEXTS])
    expected = odds[:, relevant] / odds.sum(axis=1)
    assert [result.index for result in results] == np.argsort(-expected).tolist()
    assert_allclose([result.relevance_score for result in results], sorted(expected)[::-1], atol=1e-4)


def test_a_classifier_gives_its_logits_on_request(server):
    [item] = server.client.classify("classifier", "a cat", raw_scores=True).data
    assert_allclose(list(item.scores.values()), output_of(bert(3), "a cat"), atol=0.03)


def test_texts_and_pairs_get_labels_and_scores(server):
    reply = server.client.classify("classifier", ["a cat", ("no", "a dog")])
    for item, parts in zip(reply.data, [["a cat"], ["no", "a dog"]], strict=True):
        expected = np.exp(output_of(bert(3), *parts))
        assert item.scores == pytest.approx(
            dict(zip("abc", expected / expected.sum(), strict=True)), abs=5e-3
        )
        assert item.label == "abc"[expected.argmax()]
    with pytest.raises(ClientError, match="a string or a pair"):
        server.client.classify("classifier", [["a", "b", "c"]])


def test_text_requests_are_counted_like_others(server):
    before = server.metric("requests_total", route="/v1/classify", outcome="ok")
    runs = server.metric("batch_size_count")
    server.client.classify("classifier", "no")
    assert server.metric("requests_total", route="/v1/classify", outcome="ok") == before + 1
    assert server.metric("batch_size_count") == runs + 1


def test_tensors_still_get_the_models_own_outputs(server):
    outputs = server.client.infer("classifier", feed_of("a cat")).outputs
    assert list(outputs) == ["logits"]
    assert_allclose(outputs["logits"][0], output_of(bert(3), "a cat"), atol=0.03)
