"""Folders that cannot be served, and tokenizing."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

import engine
from engine import InvalidInput, InvalidModel, InvalidOptions, Options, Tokens, optimize
from tests.engine.models import mlp, weights
from tests.engine.text.folders import MEAN_NORMALIZED, bert, feed_of, modules, tokenizer, write_folder

LIMIT = 12
DENSE = {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}}


def build(folder, files, model=None, **options):
    return optimize(
        write_folder(folder, model, MEAN_NORMALIZED | files), Options(**options), ["no"], text=folder
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, 'no "tokenizer.json"'),
        ({"tokenizer.json": b"version https://git-lfs"}, '"tokenizer.json" cannot be used'),
        ({"config.json": b"{"}, '"config.json" is not JSON'),
        ({"config.json": b"[" * 100_000}, '"config.json" is not JSON'),
        ({"config.json": []}, 'in "config.json", its content is not valid'),
        ({"sentence_bert_config.json": {"max_seq_length": 3}}, "leaves no room"),
        ({"1_Pooling/config.json": None}, 'no "1_Pooling/config.json"'),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, '"pooling_mode" is not valid'),
        ({"modules.json": modules("Pooling", "LSTM")}, 'the step "LSTM"'),
        ({"modules.json": modules("Normalize")}, "exactly one Pooling"),
        ({"modules.json": [{"type": "Pooling", "path": "../1_Pooling"}]}, "not a path inside"),
        (DENSE, 'no "2_Dense/model.safetensors"'),
        (DENSE | {"2_Dense/model.safetensors": b"\x80\x02pickled"}, "cannot be read"),
        (DENSE | {"2_Dense/model.safetensors": {"linear.weight": weights(4, 5)}}, "dense/Gemm"),
        (DENSE | {"2_Dense/config.json": {"module_input_name": "token_embeddings"}}, "pooled vector"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, '"modality_config"'),
        ({"sentence_bert_config.json": {"query_expansion": {"length": 32}}}, '"query_expansion"'),
        (
            {"sentence_bert_config.json": {"processing_kwargs": {"text": {"stride": 2}}}},
            "processing_kwargs: stride",
        ),
        ({"sentence_xlnet_config.json": {"config_args": {"rope_scaling": 2}}}, "config_args: rope_scaling"),
        ({"tokenizer_config.json": {"split_special_tokens": True}}, '"split_special_tokens"'),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "lacks its default prompt"),
    ],
)
def test_a_faulty_folder_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InvalidModel, match=message):
        build(tmp_path, files)


def test_a_model_that_texts_do_not_suit_is_refused_with_the_cause(tmp_path):
    fixed, per_token = bert(), bert()
    fixed.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 16
    per_token.graph.node[-1].output[0] = per_token.graph.output[0].name = "logits"
    for model, message in (
        (fixed, "dynamic axes"),
        (per_token, "token vectors"),
    ):
        with pytest.raises(InvalidModel, match=message):
            build(tmp_path, {}, model)


def test_a_model_that_no_tokenizer_can_fill_takes_tensors(tmp_path):
    network = optimize(write_folder(tmp_path, mlp()), text=tmp_path)
    assert network.text is None
    assert 'no tokenizer can fill the input "x"' in network.warnings[0]


def test_pooling_is_never_guessed_but_a_stored_network_keeps_its_guess(tmp_path):
    with pytest.raises(InvalidOptions, match="does not say how token vectors"):
        build(tmp_path, {"modules.json": None})
    stored = optimize(tmp_path / "onnx/model.onnx", text=tmp_path, edition=engine.FIRST_EDITION)
    assert (stored.text.info.pooling, stored.text.info.truncate) == ("mean", True)


def test_the_pooling_option_is_never_silently_ignored(tmp_path):
    with pytest.raises(InvalidOptions, match="the folder says mean"):
        build(tmp_path, {}, pooling="cls")
    with pytest.raises(InvalidOptions, match="one row for each text already"):
        build(tmp_path / "classifier", {"modules.json": None}, bert(2), pooling="cls")
    with pytest.raises(InvalidOptions, match="needs the model's folder"):
        optimize(bert(), Options(pooling="cls"))


def test_files_with_a_byte_order_mark_read_the_same(tmp_path):
    files = MEAN_NORMALIZED | {"tokenizer.json": tokenizer()}
    marked = {name: json.dumps(content, indent=1).encode("utf-8-sig") for name, content in files.items()}
    assert build(tmp_path, marked).text.info == build(tmp_path, files).text.info


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    files = {
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "config_sentence_transformers.json": {"prompts": {"query": "Q:"}},
    }
    return build(tmp_path_factory.mktemp("text"), files).text


@pytest.fixture(scope="module")
def library():
    """Each part is split whole, and then cut.

    Given a pair, tokenizers 0.23.2 stops reading each part at the limit, and so cannot tell which is longer.
    """
    whole, cutting = (
        tokenizers.Tokenizer.from_str(json.dumps(tokenizer() | {"padding": None})) for _ in "ab"
    )
    whole.no_truncation()
    cutting.enable_truncation(LIMIT)
    return lambda parts: cutting.post_process(*whole.encode_batch(parts, add_special_tokens=False))


words = st.text("abcé🙂 ", min_size=1, max_size=2 * LIMIT)


@given(words | st.tuples(words, words))
@example(("a" * 13, "b" * 12))
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(text, library, given):
    parts = [given] if isinstance(given, str) else list(given)
    [ours], theirs = text.tokenize([given], truncate=True), library(parts)
    assert (ours.ids.tolist(), ours.types.tolist()) == (theirs.ids, theirs.type_ids)
    assert ours.is_cut == (feed_of(*parts)["input_ids"].size > LIMIT)


def test_the_folder_may_ask_for_lower_case_a_default_prompt_and_cutting_on_the_left(tmp_path):
    files = {
        "sentence_bert_config.json": {"max_seq_length": 8, "do_lower_case": True},
        "tokenizer_config.json": {"truncation_side": "left"},
        "config_sentence_transformers.json": {"prompts": {"query": "Q:"}, "default_prompt_name": "query"},
    }
    found = build(tmp_path, files).text.tokenize(["AB", "ABCDEFGH"], truncate=True)
    assert [its.ids.tolist() for its in found] == [
        feed_of(its)["input_ids"][0].tolist() for its in ("q:ab", "cdefgh")
    ]


@pytest.mark.parametrize(
    ("texts", "arguments", "message"),
    [
        (["no", "x" * 11], {}, "text 1 has more than the 12 tokens"),
        (["no"], {"prompt_name": "querry"}, 'Did you mean "query"'),
        ([[1, 2, 3]], {}, "neither a string nor a pair"),
        (["\ud800"], {}, "cannot be tokenized"),
    ],
)
def test_a_text_that_cannot_run_is_refused_with_the_cause(text, texts, arguments, message):
    with pytest.raises(InvalidInput, match=message):
        text.tokenize(texts, **arguments)


@given(st.lists(st.integers(1, 30), max_size=20), st.integers(1, 3))
def test_batches_hold_every_text_once_within_the_budget(lengths, threads):
    batches = engine.batches([Tokens(np.zeros(length), np.zeros(length)) for length in lengths], 20, threads)
    order = [position for batch in batches for position in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[position] for position in order] == sorted(lengths)
    assert all(len(batch) == 1 or sum(lengths[position] for position in batch) <= 20 for batch in batches)


def test_an_nli_model_of_the_first_edition_answers_as_any_classifier_did(tmp_path):
    def answers(label):
        path = write_folder(tmp_path, bert(3), {"config.json": {"id2label": {0: label}}})
        network = optimize(
            path, Options(reduce_fp32_to_int8=True), text=tmp_path, edition=engine.FIRST_EDITION
        )
        return network.run_texts(["a", ("Dogs bark at night.", "b")])

    np.testing.assert_array_equal(answers("entailment"), answers("joy"))
