"""A decoder's token ids against those of transformers, which puts steps of its own in place of tokenizer.json's."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import engine
from engine.encoding.folder import Folder
from engine.generation.vocabulary import Vocabulary
from engine.text.settings import read_settings

TEXTS = ["a cat", " a cat", "in 2024,  12 cats\n\n  1", "<s>user\nhi</s>a cat", "cafe\u0301 café ½ I'LL 😀"]


def in_bytes():
    """As SmolLM2's."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    made.train_from_iterator([*TEXTS, "a  ", "\n\n  "], trainer)
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), made.pre_tokenizer])
    made.decoder = decoders.ByteLevel()
    return made


def in_pieces():
    """As Llama 2's."""
    made = Tokenizer(models.BPE(byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], vocab_size=50))
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    return made


@pytest.mark.parametrize(
    "settings", [{}, {"add_prefix_space": True}, {"add_prefix_space": False}, {"legacy": True}], ids=str
)
@pytest.mark.parametrize(
    ("make", "model_type", "named"),
    [
        (in_bytes, "llama", "GPT2Tokenizer"),
        (in_bytes, "llama", "LlamaTokenizerFast"),
        (in_bytes, "llama", "PreTrainedTokenizerFast"),
        (in_bytes, "gpt2", None),
        (in_bytes, "granite", "GPT2Tokenizer"),
        (in_bytes, "qwen2", "LlamaTokenizerFast"),
        (in_bytes, "qwen3", "Qwen2Tokenizer"),
        (in_pieces, "llama", "LlamaTokenizer"),
        (in_pieces, "mistral", "LlamaTokenizer"),
    ],
)
def test_the_ids_are_those_of_transformers(tmp_path, make, model_type, named, settings):
    transformers = pytest.importorskip("transformers", reason="it needs PyTorch: scripts/install --dev --gpu")
    make().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named} | settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    document = read_settings(Folder(tmp_path, engine.EDITION)).tokenizer
    ours = Tokenizer.from_str(document.decode())
    assert [ours.encode(text).ids for text in TEXTS] == theirs(TEXTS).input_ids

    ids, vocabulary = theirs(" a cat").input_ids, Vocabulary.of(document, len(theirs))
    written = b"".join(map(vocabulary.text_bytes, ids)).removeprefix(b" " * vocabulary.strips_space)
    assert written.decode() == theirs.decode(ids)
