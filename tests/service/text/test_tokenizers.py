"""What tokenizers and large documents cost a server."""

import json

import psutil
import pytest
from numpy.testing import assert_allclose

from tests.engine.text.folders import (
    MEAN_NORMALIZED,
    VOCABULARY,
    bert,
    embeddings_of,
    tokenizer,
    write_folder,
)
from tests.service.harness import Server, wait_for


def large_tokenizer():
    unused = {f"unused-word-{index}": index for index in range(len(VOCABULARY), 60_000)}
    return tokenizer() | {"model": tokenizer()["model"] | {"vocab": VOCABULARY | unused}}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its limits on a request are the default ones. Two networks have the same large tokenizer."""
    root = tmp_path_factory.mktemp("tokenizers")
    server = Server(root / "data")
    try:
        for name, classes in (("embedder", 0), ("reranker", 1)):
            steps = {} if classes else MEAN_NORMALIZED
            write_folder(root / name, bert(classes), steps | {"tokenizer.json": large_tokenizer()})
            server.client.optimize(root / name, name=name)
        yield server
    finally:
        server.stop()


def tokenizer_processes(server):
    children = psutil.Process(server.process.pid).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if any(word.endswith("splitter.py") for word in child.cmdline())]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "extra",
    [json.dumps([[0.25] * 40_000] * 2), f"[NaN, {10**30}]", f"{10**30}", '{"a": ["],\\"", {}], "é": 1.10}'],
    ids=["numbers", "nan", "integer", "marks"],
)
def test_documents_come_back_as_they_were_sent(roomy, extra, encoding):
    document = f'{{"extra": {extra}, "text": "a, [cat]"}}'
    body = f"""{{"rank_fields": ["text"], "documents": [1], "query": "documents", "documents" : ["no",{document}],
        "model": "reranker", "return_documents": true}}"""
    reply = roomy.http.post("/v1/rerank", content=body.encode(encoding))
    assert f'"document":{document}' in reply.text
    returned = {result["index"]: result["document"] for result in reply.json()["results"]}
    assert returned[0] == {"text": "no"}


def test_a_long_list_that_is_not_json_is_not_sent_back(roomy):
    document = f'{{"text": "a", "extra": [{"1," * 200_000}oops]}}'
    body = f'{{"model": "reranker", "query": "q", "return_documents": true, "documents": [{document}]}}'
    assert roomy.http.post("/v1/rerank", content=body).status_code == 400


def test_a_large_tokenizer_is_shared_counted_restarted_and_returned(roomy):
    def embed():
        return roomy.http.post("/v1/embeddings", json={"model": "embedder", "input": "a cat"})

    roomy.client.rerank("reranker", "q", ["a"])
    assert embed().status_code == 200
    [process] = tokenizer_processes(roomy)
    assert 0.7 < roomy.metric("network_memory_bytes") / process.memory_info().rss < 1.4

    process.kill()
    assert embed().status_code == 503
    assert_allclose(embed().json()["data"][0]["embedding"], embeddings_of(bert(), ["a cat"])[0], atol=1e-5)

    for name in ("embedder", "reranker"):
        assert len(tokenizer_processes(roomy)) == 1
        for ref in (name, roomy.client.network(name).network_id):
            roomy.client.delete(ref)
    wait_for(lambda: not tokenizer_processes(roomy), seconds=5)
    assert roomy.metric("network_memory_bytes") == 0
