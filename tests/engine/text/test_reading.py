"""How much of a long text is read, and the windows of a long document."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import TooLarge
from engine.tasks.reranking import _relevant_label as relevant_label
from engine.text.reading import Documents, Reader
from engine.text.tokenizer import Tokenizer
from engine.text.windows import windows
from tests.engine.text.folders import tokenizer

LIMIT = 16


class Counting(Tokenizer):
    """A token for each word."""

    def __init__(self, in_child=False, **stages):
        document = json.dumps(tokenizer() | {"pre_tokenizer": {"type": "BertPreTokenizer"}} | stages).encode()
        super().__init__(np.frombuffer(document, np.uint8), in_child=in_child)
        self.characters = 0

    def split(self, texts, threads=1):
        self.characters += sum(map(len, texts))
        return super().split(texts)


def read(words, texts, *, truncate=True, cuts_left=False, documents=None, limit=LIMIT):
    reader = Reader(words, limit, truncate, "", True, False, cuts_left, documents)
    return [tokens.ids.tolist() for step in reader.steps(texts) for tokens in step]


def test_texts_that_are_framed_all_at_once_are_as_the_library_frames_each():
    framing = tokenizer()["post_processor"]
    for part, type_id in zip(framing["single"], (2, 1, 3), strict=True):
        next(iter(part.values()))["type_id"] = type_id
    words, texts = Counting(post_processor=framing), ["a b", "c", "a b", "d " * (LIMIT - 2)]
    [found] = Reader(words, LIMIT, False, "", True, False, False, None).steps(texts, per_source=2)
    assert [(each.ids.tolist(), each.types.tolist()) for each in found] == [
        words.call("framed", text) for text in texts
    ]
    assert [(each.source, each.is_cut) for each in found] == [(0, False), (0, False), (1, False), (1, False)]


@pytest.mark.parametrize(
    ("stages", "prompt", "texts", "expected"),
    [
        ({}, "", ["a" * 200], True),
        ({}, "", ["a" * 400], False),
        ({}, "", ["\ud55c" * 200], False),
        ({}, "", ["a"] * 20, False),
        ({}, "a" * 200, ["a" * 200], False),
        ({"in_child": True}, "", ["a"], False),
        ({"pre_tokenizer": tokenizer()["pre_tokenizer"]}, "", ["a"], False),
        ({"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "a b"}}, "", ["a"], False),
    ],
)
def test_only_a_short_text_for_a_plain_tokenizer_is_instant(stages, prompt, texts, expected):
    reader = Reader(Counting(**stages), LIMIT, True, prompt, True, False, False, None)
    assert reader.is_instant(texts) == expected


@pytest.mark.parametrize("cuts_left", [False, True])
def test_a_vast_text_is_read_only_as_far_as_it_is_kept(cuts_left):
    words, blank = Counting(), " " * 1000
    texts = ["a b c d e " * 100_000, f"a{blank}b c{blank}d e", "b"]
    found, kept = (
        read(words, texts, cuts_left=cuts_left),
        slice(2 - LIMIT, None) if cuts_left else slice(LIMIT - 2),
    )
    assert words.characters < 5000
    assert [ids[1:-1] for ids in found] == [ids[kept] for ids in words.split([texts[0][:1000], *texts[1:]])]


@pytest.mark.parametrize(
    "text", [" " * 2_000_000 + "." * 6_000_000, "a" * 1_000_000], ids=["spaces", "letters"]
)
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("documents", [None, Documents(max_tokens=100)])
def test_a_text_with_hardly_any_tokens_is_given_up_early(text, truncate, documents):
    words = Counting()
    with pytest.raises(TooLarge, match=r"text 1 gave only \d tokens"):
        read(
            words,
            [("q", "a"), ("q", text)] if documents else ["a", text],
            truncate=truncate,
            documents=documents,
        )
    assert words.characters < 100_000


def test_cutting_on_the_left_keeps_the_end_of_the_tokens_that_count():
    words, document = Counting(), "a " * 20_000 + "b c d " + "e " * 1000
    [ids] = read(words, [("q", document)], cuts_left=True, documents=Documents(max_tokens=20_003))
    assert [ids[3:-1]] == words.split(["a " * 9 + "b c d"])


def test_a_document_of_several_segments_has_the_tokens_of_the_whole():
    words = Counting()
    document = " ".join(np.random.default_rng(0).choice(["a", "b", "unknown", "c,"], 12_000))
    found = read(words, [("q", document)], truncate=False, documents=Documents(), limit=1004)
    [whole] = words.split([document])
    assert [ids[3:-1] for ids in found] == [whole[span] for span in windows(len(whole), 1000, 250)]


@given(st.integers(0, 60), st.integers(1, 20), st.data())
def test_windows_are_full_and_hold_every_run_as_long_as_their_overlap(length, size, data):
    overlap = data.draw(st.integers(0, size - 1))
    found = [range(length)[span] for span in windows(length, size, overlap)]
    assert {len(window) for window in found} == {min(size, length)} and len(set(found)) == len(found)
    for start in range(length - overlap):
        assert any(start in window and start + overlap in window for window in found)


@pytest.mark.parametrize("labels", [["NEGATIVE", "POSITIVE"], ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_other_classifiers_are_no_rerankers(labels):
    assert relevant_label(labels) is None
