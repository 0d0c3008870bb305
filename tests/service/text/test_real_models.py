"""Public models, from hf:// to an answer in fp16, against the libraries that they were published for.

These take several minutes and several GB of downloads.
"""

import os
import re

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


def upload(client, repository, **options):
    network = client.optimize(f"hf://{repository}", FP16 | options)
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
    reply = client.embed(upload(client, repository), TEXTS, truncate=True)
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
    reply = client.embed(upload(client, repository, pooling="mean"), TEXTS, truncate=True)
    expected = SentenceTransformer(repository, device="cpu").encode(TEXTS, normalize_embeddings=True)
    error = np.linalg.norm(np.array([item.embedding for item in reply.data]) - expected, axis=1).max()
    print(f"the largest relative error is {error:.2g}")
    assert error < 0.01


def test_a_cross_encoders_scores_agree_with_transformers(client):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    results = client.rerank(upload(client, repository), QUERY, TEXTS, truncate=True).results
    expected = logits_of(repository, [QUERY] * len(TEXTS), TEXTS)[1][:, 0].sigmoid().numpy()
    assert [result.index for result in results[:3]] == np.argsort(-expected)[
        :3
    ].tolist()  # The rest nearly tie.
    scores = [result.relevance_score for result in sorted(results, key=lambda result: result.index)]
    print(f"the largest relative error of a score is {np.abs(scores / expected - 1).max():.2g}")
    assert_allclose(scores, expected, rtol=0.03)


def test_a_classifiers_labels_and_scores_agree_with_transformers(client):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = client.classify(upload(client, repository), TEXTS, truncate=True).data
    config, logits = logits_of(repository, TEXTS)
    assert [item.label for item in found] == [config.id2label[index] for index in logits.argmax(1).tolist()]
    error = np.abs([list(item.scores.values()) for item in found] - logits.softmax(1).numpy()).max()
    print(f"the largest error of a score is {error:.2g}")
    assert error < 0.01


def test_a_converted_repository_pools_and_cuts_as_its_origin_does(client):
    from sentence_transformers import SentenceTransformer

    reply = client.embed(upload(client, "Xenova/all-MiniLM-L6-v2"), TEXTS, truncate=True)
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(TEXTS)
    assert np.linalg.norm([item.embedding for item in reply.data] - expected, axis=1).max() < 0.01


@pytest.fixture(scope="module")
def ner(client):
    return upload(client, "dslim/bert-base-NER")


@pytest.mark.parametrize("aggregation", ["first", "simple", "average", "max", "none"])
def test_entities_have_the_spans_of_transformers_pipeline(client, ner, aggregation):
    import transformers

    repository = "dslim/bert-base-NER"
    texts = [
        "Déjà vu 🙂👎🏽: Wolfgang Schäuble met Ada Lovelace in São Paulo, at Kyndryl's office.",
        "Nothing here.",
    ]
    pipeline = transformers.pipeline(
        "ner", repository, aggregation_strategy=aggregation, device="cpu", model_kwargs={"use_kernels": False}
    )
    for text, item in zip(texts, client.entities(ner, texts, aggregation=aggregation).data, strict=True):
        expected = pipeline(text)
        labels = [each.get("entity_group") or each["entity"] for each in expected]
        assert [(each.start, each.end) for each in item.entities] == [
            (each["start"], each["end"]) for each in expected
        ]
        assert [each.label for each in item.entities] == labels
        assert_allclose(
            [each.score for each in item.entities], [each["score"] for each in expected], atol=0.01
        )


def test_entities_are_found_to_the_end_of_a_long_text(client, ner):
    people = ["Ada Lovelace", "Alan Turing", "Grace Hopper", "Emmy Noether", "Niels Bohr"] * 8
    text = " ".join(f"{' '.join(TEXTS[:2])} Then {name} asked: {QUERY}" for name in people)
    reply = client.entities(ner, text)
    assert reply.usage.prompt_tokens > 3 * 512
    # The model itself parts some names in two, in transformers as well.
    starts = {each.start for each in reply.data[0].entities if each.label == "PER"}
    assert starts >= {found.end() for found in re.finditer("Then ", text)}


def test_zero_shot_scores_agree_with_transformers_pipeline(client):
    import transformers

    repository, labels = "cross-encoder/nli-MiniLM2-L6-H768", ["billing", "cinema", "the weather"]
    network = upload(client, repository)
    pipeline = transformers.pipeline(
        "zero-shot-classification", repository, device="cpu", model_kwargs={"use_kernels": False}
    )
    for multi_label in (False, True):
        found = client.classify(network, TEXTS[:5], labels=labels, multi_label=multi_label).data
        for item, expected in zip(found, pipeline(TEXTS[:5], labels, multi_label=multi_label), strict=True):
            assert item.scores == pytest.approx(
                dict(zip(expected["labels"], expected["scores"], strict=True)), abs=0.01
            )


def test_sparse_vectors_agree_with_sentence_transformers(client):
    from sentence_transformers import SparseEncoder

    repository = "distilbert/distilbert-base-uncased"
    found = client.embed_sparse(upload(client, repository, pooling="splade"), TEXTS[:6]).data
    for item, expected in zip(
        found, SparseEncoder(repository, device="cpu").encode(TEXTS[:6]).to_dense().numpy(), strict=True
    ):
        vector = np.zeros_like(expected)
        vector[item.indices] = item.values
        assert np.linalg.norm(vector - expected) < 0.01 * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    folder = tmp_path_factory.mktemp("photographs")
    for index, pixels in enumerate(load_sample_images().images):
        Image.fromarray(pixels).save(folder / f"{index}.jpg")
        Image.fromarray(pixels[:, 150:451]).save(folder / f"{index}.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "repository", ["microsoft/resnet-50", "google/vit-base-patch16-224", "timm/resnet18.a1_in1k"]
)
def test_images_get_the_labels_of_transformers_pipeline(client, photographs, repository):
    import transformers

    if repository.startswith("timm/"):
        pytest.importorskip("timm", reason="it needs timm")
    network = client.optimize(f"hf://{repository}", FP16, samples=photographs[0].parent)
    assert "fp16" in network.summary.precision
    pipeline = transformers.pipeline(
        "image-classification", repository, device="cpu", model_kwargs={"use_kernels": False}
    )
    found = client.classify(network.network_id, photographs, top_k=3).data
    for item, expected in zip(found, pipeline(list(map(str, photographs)), top_k=3), strict=True):
        assert item.label == expected[0]["label"]
        assert_allclose(list(item.scores.values()), [each["score"] for each in expected], atol=0.02)


def test_image_vectors_agree_with_transformers(client, photographs):
    import transformers

    repository = "facebook/dinov2-small"
    found = np.array([item.embedding for item in client.embed(upload(client, repository), photographs).data])
    pipeline = transformers.pipeline(
        "image-feature-extraction", repository, device="cpu", pool=True, model_kwargs={"use_kernels": False}
    )
    expected = np.array(pipeline(list(map(str, photographs))))[:, 0]
    cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"the least cosine is {cosines.min():.6f}")
    assert cosines.min() > 0.999
