"""A server that starts with its models, and the clients of Text Embeddings Inference that it then answers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import onnx
import pytest
from huggingface_hub import InferenceClient
from numpy.testing import assert_allclose

from service.errors import CannotStart
from service.settings import Settings
from service.startup.entries import Entry, read_entries
from tests.engine.text.folders import bert, embeddings_of, output_of, write_folder
from tests.service import models
from tests.service.harness import ROOT, Server, wait_for

LISTED = """
- name: embedder
  source: embedder
  options: {prompts: {query: "Q: ", passage: "P: "}, max_error: 1e-3}
  samples: texts.txt
- source: reranker
- {name: mood, source: classifier, precision: FP16}
"""


def ready(server):
    wait_for(lambda: server.http.get("/health/ready").is_success, seconds=120)
    return server


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    root = tmp_path_factory.mktemp("startup")
    write_folder(root / "embedder")
    write_folder(root / "reranker", bert(1), {})
    write_folder(root / "classifier", bert(3), {"config.json": {"id2label": {0: "a", 1: "b", 2: "c"}}})
    (root / "texts.txt").write_text("a cat\n")
    (root / "models.yaml").write_text(LISTED)
    return root / "models.yaml"


@pytest.fixture(scope="module")
def started(listed):
    server = Server(listed.parent / "data", "--models", listed, "--default-model", "mood")
    try:
        yield ready(server)
    finally:
        server.stop()


@pytest.fixture(scope="module")
def pair(listed):
    server = Server(
        listed.parent / "pair", *(f"--model={listed.parent / name}" for name in ("embedder", "reranker"))
    )
    try:
        yield ready(server)
    finally:
        server.stop()


def test_a_restart_builds_nothing_and_a_changed_entry_rolls_its_name_forward(launch, tmp_path):
    (tmp_path / "net.onnx").write_bytes(models.dense())

    def start(*flags):
        server = ready(launch("--model", tmp_path / "net.onnx", *flags, data_dir=tmp_path / "fresh"))
        found = server.client.network("net").version, server.metric("builds_total")
        fetched = any("being fetched" in line["message"] for line in server.log())
        server.stop()
        server.log_path.unlink()
        return *found, fetched

    assert start() == (1, 1, True)
    assert start() == (1, 0, False)
    assert start("--precision", "bf16") == (2, 1, True)
    assert start() == (3, 0, True)


def test_an_entry_changes_with_its_files_content_and_not_with_their_times(tmp_path):
    model, weights = tmp_path / "net[1].onnx", tmp_path / "weights.bin"
    onnx.save(bert(), model, save_as_external_data=True, location=weights.name)
    for entry in (Entry(source=str(model)), Entry(source=str(tmp_path))):
        for file in (model, weights):
            before = entry.digest()
            os.utime(file, (0, 0))
            assert entry.digest() == before
            file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
            os.utime(file, (0, 0))
            assert entry.digest() != before


def test_a_default_model_is_never_passed_over_and_a_prompt_stays_on_its_side(launch, tmp_path):
    write_folder(tmp_path / "embedder")
    write_folder(tmp_path / "two", bert(2), {})
    server = launch(data_dir=tmp_path / "data")
    options = {"prompts": {"query": "Q: "}, "default_prompt": "query"}
    wanted = server.client.optimize(tmp_path / "embedder", options).network_id
    for name in ("embedder", "two"):
        server.client.optimize(tmp_path / name, name=name)
    server.stop()

    server = launch("--default-model", wanted, data_dir=tmp_path / "data")
    for kind, text in (("search_query", "Q: no"), ("search_document", "no"), ("clustering", "Q: no")):
        reply = server.http.post("/v2/embed", json={"texts": ["no"], "input_type": kind}).json()
        assert_allclose(reply["embeddings"]["float"], embeddings_of(bert(), [text]), atol=1e-5)
    assert len(server.http.post("/", json={"query": "q", "texts": ["a", "b", "c"]}).json()) == 3
    server.client.delete(wanted)
    assert server.http.post("/embed", json={"inputs": "no"}).status_code == 404


def test_replicas_that_start_together_publish_one_version(launch, tmp_path):
    (tmp_path / "net.onnx").write_bytes(models.dense())
    flags = (
        "--model",
        f"shared={tmp_path / 'net.onnx'}",
        "--precision",
        "auto",
        "--store",
        tmp_path / "store",
    )
    with ThreadPoolExecutor(2) as pool:
        replicas = list(pool.map(lambda name: ready(launch(*flags, data_dir=tmp_path / name)), "ab"))
    assert [replica.client.network("shared").version for replica in replicas] == [1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- name: a\n source: [", "not valid YAML.*line 2"),
        ("name: a", "must be a list"),
        ("- name: a\n  source: hf://o/a\n  name: b", 'the key "name" is given twice'),
        ("- {name: a, sourc: x}", r'entry 1 .*\(a\).*unknown key "sourc". Did you mean "source"'),
        ("- {source: hf://o/a, max_error: 0.1}", 'belongs under "options"'),
        ("- hf://o/a\n- {name: b, source: absent.onnx}", r"entry 2 .*\(b\): there is no file"),
        ("- {source: hf://o/a, samples: [absent.txt]}", "there is no file .*absent.txt"),
        ("- {source: hf://o/a, options: {int8: true}}", 'unknown option "int8"'),
        ("- {source: hf://o/a, precision: int9}", '"int9" is not one of'),
        ("- hf://o/a\n- hf://p/a@main", 'has the name "a" too'),
    ],
)
def test_a_faulty_list_names_the_entry_and_the_cause(tmp_path, content, message):
    (tmp_path / "models.yaml").write_text(content)
    with pytest.raises(CannotStart, match=message):
        read_entries(Settings(models=tmp_path / "models.yaml"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--model", "mine=hf://nobody/nothing"],
            'the model "mine" (hf://nobody/nothing): "nobody/nothing" is not in the cache',
        ),
        (["--model", "README.md"], 'the model "README"'),
        (["--preload", "hf://nobody/nothing"], "use --model"),
    ],
)
def test_a_source_that_is_wrong_ends_the_start(tmp_path, flags, message):
    command = [sys.executable, "-m", "service", "serve", "--port=0", f"--data-dir={tmp_path}", *flags]
    ended = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 1
    assert message in ended.stderr.splitlines()[-1]


def test_a_request_without_a_model_goes_to_the_one_with_its_task_or_to_the_default(started):
    assert started.client.embed(None, "a cat").model == "embedder"
    assert started.client.rerank(None, "q", ["a"]).model == "reranker"
    assert started.client.classify(None, "a cat").model == "mood"
    assert started.metric("requests_total", model="embedder", route="/v1/embeddings", outcome="ok") >= 1
    started.http.post("/v1/embeddings", json={"model": "invented", "input": "a"})
    assert "invented" not in started.http.get("/metrics").text


def test_the_hubs_client_gets_vectors_and_similarities(started):
    expected = embeddings_of(bert(), ["Q: a cat", "a cat", "no"])
    found = InferenceClient(f"{started.url}/embed").feature_extraction(
        "a cat", prompt_name="query", truncation_direction="left"
    )
    assert_allclose(found, expected[:1], atol=1e-5)
    similar = InferenceClient(f"{started.url}/similarity").sentence_similarity("a cat", ["no"])
    assert_allclose(similar, [expected[1] @ expected[2]], atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        # As recorded from LlamaIndex's integrations 0.6, and then from Haystack's 3.1.
        ("/embed", {"inputs": ["a", "b"], "truncate": True}),
        ("/rerank", {"query": "q", "texts": ["a", "b"]}),
        ("/", {"inputs": "a", "normalize": False, "truncate": True}),
        ("/", {"inputs": ["a", "b"], "normalize": False, "truncate": True}),
        ("/rerank", {"query": "q", "texts": ["a", "b"], "raw_scores": False}),
        ("/", {"query": "q", "texts": ["a", "b"]}),
    ],
)
def test_one_server_answers_the_frameworks_embedders_and_rerankers(pair, path, body):
    found = pair.http.post(path, json=body).json()
    if "query" in body:
        scores = 1 / (1 + np.exp([-output_of(bert(1), "q", text)[0] for text in "ab"]))
        assert {each["index"]: each["score"] for each in found} == pytest.approx(
            dict(enumerate(scores)), abs=1e-4
        )
    elif body.get("normalize", True):
        assert_allclose(found, embeddings_of(bert(), body["inputs"]), atol=1e-5)
    else:
        assert_allclose(found, [output_of(bert(), text).mean(0) for text in body["inputs"]], atol=1e-5)


def test_coheres_input_type_chooses_the_prompt(started):
    with cohere.ClientV2(base_url=started.url, api_key="unused") as client:
        for kind, text in (("search_query", "Q: no"), ("search_document", "P: no"), ("clustering", "no")):
            reply = client.embed(model="embedder", texts=["no"], input_type=kind, embedding_types=["float"])
            assert_allclose(reply.embeddings.float_, embeddings_of(bert(), [text]), atol=1e-5)
    refused = started.http.post("/v2/embed", json={"texts": ["no"], "embedding_types": ["binary"]})
    assert (refused.status_code, "embedding_types" in refused.json()["message"]) == (400, True)


def test_the_routes_answer_in_their_own_shapes(started):
    def post(path, **body):
        return started.http.post(path, json=body).json()

    tokens = output_of(bert(), "no")
    assert_allclose(post("/embed", inputs=["no"], normalize=False), [tokens.mean(0)], atol=1e-5)
    assert_allclose(post("/embed_all", inputs="no"), [tokens], atol=1e-4)
    assert post("/", model="embedder", inputs="no") == post("/embed", inputs="no")
    assert post("/embed", inputs="no", layers=True)["layers"]

    logits = [output_of(bert(1), "q", text)[0] for text in ("a", "b")]
    ranked = post("/rerank", query="q", texts=["a", "b"], raw_scores=True, return_text=True)
    assert ranked == [
        {"index": at, "score": pytest.approx(logits[at], abs=1e-4), "text": "ab"[at]}
        for at in np.argsort(logits)[::-1]
    ]

    single, [first, pair] = post("/predict", inputs="no"), post("/predict", inputs=[["no"], ["a", "b"]])
    assert (single, pair) == (first, post("/predict", inputs=["a", "b"])) and single == post("/", inputs="no")
    assert [each["label"] for each in single] == ["abc"[at] for at in np.argsort(-output_of(bert(3), "no"))]

    [spelt] = post("/tokenize", inputs="éa")
    assert [(each["text"], each["special"], each["stop"]) for each in spelt] == [
        ("[CLS]", True, None),
        ("é", False, 2),
        ("a", False, 3),
        ("[SEP]", True, None),
    ]
    assert started.http.get("/info").json()["model_type"]["classifier"]["label2id"] == {
        "a": 0,
        "b": 1,
        "c": 2,
    }
    refused = post("/embed", inputs="x" * 99)
    assert (refused["error_type"], "truncate" in refused["error"]) == ("Validation", True)
