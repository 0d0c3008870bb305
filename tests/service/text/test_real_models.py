"""Public models, from hf:// to an answer in fp16, against the libraries that they were published for.

These take several minutes and 2.5 GB of downloads.
"""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

from service.client import Client
from tests.engine.models import FP16
from tests.service.harness import Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TEXTS = [
    "I was billed twice for one order.",
    "An absolute joy to watch.",
    "Le garçon a déjà mangé sa crème brûlée à São Paulo.",
    "東京の天気は明日から崩れるそうです。",
    "worst purchase ever 😡👎🏽",
    "  Spaces,\ttabs\nand a literal [SEP] or </s>.  ",
    "Duplicate payments are refunded within five working days, unless the bank objects. " * 200,
]
QUERY = "How do I get my money back for a double payment?"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    pytest.importorskip("sentence_transformers", reason="it needs scripts/install --dev --gpu --models")
    server = Server(tmp_path_factory.mktemp("real") / "data")
    with Client(server.url) as patient:
        yield patient
    server.stop()


def upload(client, repository):
    network = client.optimize(f"hf://{repository}", FP16)
    products = [layer for layer in network.layers if layer.op == "FullyConnected"]
    assert sum(layer.weight_dtype == "float16" for layer in products) >= 0.9 * len(products)
    return network.network_id


def logits_of(repository, *texts):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    feed = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
    return model.config, model.eval()(**feed).logits.detach()


@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_vectors_agree_with_sentence_transformers(client, name):
    from sentence_transformers import SentenceTransformer

    repository = f"sentence-transformers/{name}"
    reply = client.embed(upload(client, repository), TEXTS)
    expected = SentenceTransformer(repository, device="cpu").encode(TEXTS)
    differences = np.array([item.embedding for item in reply.data]) - expected
    errors = np.linalg.norm(differences, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{name}: the largest relative error is {errors.max():.2g}")
    assert errors.max() < 0.01
    assert reply.warnings[0].startswith("text 6 was cut")


def test_xlm_roberta_agrees_with_sentence_transformers(client):
    """It has no pooling of its own, so both take the mean."""
    from sentence_transformers import SentenceTransformer

    repository = "FacebookAI/xlm-roberta-base"
    reply = client.embed(upload(client, repository), TEXTS)
    expected = SentenceTransformer(repository, device="cpu").encode(TEXTS, normalize_embeddings=True)
    error = np.linalg.norm(np.array([item.embedding for item in reply.data]) - expected, axis=1).max()
    print(f"the largest relative error is {error:.2g}")
    assert error < 0.01


def test_a_cross_encoders_scores_agree_with_transformers(client):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    results = client.rerank(upload(client, repository), QUERY, TEXTS).results
    expected = logits_of(repository, [QUERY] * len(TEXTS), TEXTS)[1][:, 0].sigmoid().numpy()
    assert [result.index for result in results[:3]] == np.argsort(-expected)[
        :3
    ].tolist()  # The rest nearly tie.
    scores = [result.relevance_score for result in sorted(results, key=lambda result: result.index)]
    print(f"the largest relative error of a score is {np.abs(scores / expected - 1).max():.2g}")
    assert_allclose(scores, expected, rtol=0.03)


def test_a_classifiers_labels_and_scores_agree_with_transformers(client):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = client.classify(upload(client, repository), TEXTS).data
    config, logits = logits_of(repository, TEXTS)
    assert [item.label for item in found] == [config.id2label[index] for index in logits.argmax(1).tolist()]
    error = np.abs([list(item.scores.values()) for item in found] - logits.softmax(1).numpy()).max()
    print(f"the largest error of a score is {error:.2g}")
    assert error < 0.01
