"""Folders that sentence-transformers and transformers saved, each with a setting, against those libraries' answers."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from service.client import ClientError, UnusableFolder
from tests.engine.text.folders import unit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat Cat dog ##s café cafe the The 東 京 ##京 : query".split()  # noqa: SIM905
TEXTS = ["The Cat", "the café [SEP] cats", "東京 [PAD] dogs", " ".join(["a cat", "the dog", "cafe"] * 12)]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY = SIZES | {"vocab_size": len(WORDS), "initializer_range": 0.5, "max_position_embeddings": 40}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("sentence_transformers", reason="it needs scripts/install --dev --gpu --models")
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


def save(transformers, folder, model):
    model.save_pretrained(folder)
    transformers.BertTokenizer(
        {word: index for index, word in enumerate(WORDS)}, do_lower_case=False
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    root = tmp_path_factory.mktemp("makers")
    encoder = save(transformers, root / "encoder", transformers.BertModel(transformers.BertConfig(**TINY)))
    SentenceTransformer(str(encoder), device="cpu").save(str(root / "saved"))
    return root / "saved"


def change(path, settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


SETTINGS = [
    ("tokenizer_config.json", {"do_lower_case": True}),
    ("tokenizer_config.json", {"strip_accents": True, "tokenize_chinese_chars": False}),
    ("tokenizer_config.json", {"do_lower_case": True, "tokenizer_class": "PreTrainedTokenizerFast"}),
    ("tokenizer_config.json", {"additional_special_tokens": ["cat"], "extra_special_tokens": ["cat"]}),
    ("tokenizer_config.json", {"model_max_length": 9, "truncation_side": "left"}),
    ("sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 11}),
    ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 12}}}),
    ("sentence_bert_config.json", {"processing_kwargs": {"common": {"max_length": 7}}}),
    (
        "sentence_bert_config.json",
        {"tokenizer_args": {"model_max_length": 8, "do_lower_case": True}, "max_seq_length": 20},
    ),
    ("sentence_bert_config.json", {"query_length": 6}),
    ("sentence_roberta_config.json", {"max_seq_length": 10}),
    ("config_sentence_transformers.json", {"truncate_dim": 5}),
    ("config_sentence_transformers.json", {"prompts": {"query": "query: "}}),
]


@pytest.mark.parametrize(("file", "settings"), SETTINGS, ids=str)
def test_a_setting_gives_the_librarys_vectors(server, saved, tmp_path, file, settings):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(saved, tmp_path / "model")
    if "roberta" in file:
        (folder / "sentence_bert_config.json").unlink()
    change(folder / file, settings)
    network, model = server.client.optimize(folder).network_id, SentenceTransformer(str(folder), device="cpu")
    for prompt, encode in ((None, model.encode), ("query", model.encode_query)):
        found = server.client.embed(network, TEXTS, truncate=True, prompt_name=prompt).data
        assert_allclose([item.embedding for item in found], encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("names", [None, ["input_ids", "attention_mask"]])
def test_a_pair_has_token_types_only_if_the_tokenizer_gives_them(server, transformers, tmp_path, names):
    from service.client.folders import model_files

    model = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY)).eval()
    with model_files(
        str(save(transformers, tmp_path, model)), None
    ) as exported:  # With an input for the types.
        shutil.copy(exported.model, tmp_path)
    change(tmp_path / "tokenizer_config.json", {"model_input_names": names} if names else {})
    feed = transformers.AutoTokenizer.from_pretrained(tmp_path)("a cat", "the dogs", return_tensors="pt")
    [item] = server.client.classify(
        server.client.optimize(tmp_path).network_id, [("a cat", "the dogs")], raw_scores=True
    ).data
    assert_allclose(list(item.scores.values()), model(**feed).logits[0].detach(), atol=1e-4)


def test_a_checkpoint_that_lacks_weights_or_needs_its_own_code_is_refused(server, transformers, tmp_path):
    config = transformers.BertConfig(**TINY)
    save(transformers, tmp_path, transformers.BertModel(config, add_pooling_layer=False))
    with pytest.raises(ClientError, match="does not say how token vectors"):
        server.client.optimize(tmp_path)
    assert server.client.optimize(tmp_path, {"pooling": "cls"}).text.pooling == "cls"
    for settings, message in (
        ({"architectures": ["BertForSequenceClassification"]}, "lacks weights .* classifier.bias"),
        ({"architectures": ["BertModel"], "num_hidden_layers": 2}, "lacks weights .* encoder.layer.1"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "its own code"),
    ):
        change(tmp_path / "config.json", settings)
        with pytest.raises(UnusableFolder, match=message):
            server.client.optimize(tmp_path, {"pooling": "cls"})


def test_each_tower_of_a_clip_model_is_a_network(server, transformers, tmp_path):
    from PIL import Image

    text = TINY | {"eos_token_id": WORDS.index("[SEP]")}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=SIZES | {"image_size": 32, "patch_size": 8}, projection_dim=8
    )
    save(transformers, tmp_path, model := transformers.CLIPModel(config).eval())
    change(tmp_path / "tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]})
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    transformers.CLIPProcessor(processor, tokenizer).save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)).resize((75, 50))
    image.save(tmp_path / "image.png")
    with pytest.raises(UnusableFolder, match="two towers"):
        server.client.optimize(tmp_path)

    feed = transformers.AutoTokenizer.from_pretrained(tmp_path)("a cat", return_tensors="pt")
    expected = model(**feed, **processor(image, return_tensors="pt"))
    for file, given, wanted in (
        ("text_model.onnx", "a cat", expected.text_embeds),
        ("vision_model.onnx", tmp_path / "image.png", expected.image_embeds),
    ):
        [item] = server.client.embed(server.client.optimize(tmp_path, file=file).network_id, given).data
        assert_allclose(unit(np.array(item.embedding)), wanted[0].detach(), atol=5e-3)
