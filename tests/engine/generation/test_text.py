import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.generation import chat_template
from engine.generation.sampling import Sampler, Sampling
from engine.generation.transcript import Scored, Transcript
from engine.generation.vocabulary import Vocabulary

LETTERS = st.sampled_from("abé語😀")


@given(
    st.text(LETTERS, min_size=1),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2),
    st.integers(1, 5),
)
def test_neither_a_character_nor_a_stop_string_leaks_in_part(text, stops, size):
    content, transcript, pieces = text.encode(), Transcript(stops), []
    for end in range(size, len(content) + size, size):
        token = content[end - size : end]
        pieces.append(transcript.add(token, Scored(token, 0), is_last=end >= len(content)))
        if transcript.is_stopped:
            break
    seen = content[:end].decode(errors="ignore")
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=len(text))]
    assert "".join(piece.text for piece in pieces) == expected
    assert expected.encode().startswith(b"".join(each.token for piece in pieces for _, each in piece.scored))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.25, 0.15]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.181, 0.065]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 5 / 9, 2.5 / 9, 1.5 / 9]),
        ({"top_p": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(settings, expected):
    logits, tokens = np.full(1000, -99, np.float32), [0, 255, 256, 999]
    logits[tokens] = np.log([0.1, 0.5, 0.25, 0.15])
    sampler = Sampler(Sampling(seed=-1, **settings))
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=1000)
    np.testing.assert_allclose(counts[tokens] / 2000, expected, atol=0.035)


@pytest.mark.parametrize(
    ("penalty", "expected"), [("presence_penalty", [0, 1, 0, 0, 0]), ("frequency_penalty", [0, 1, 0, 1, 2])]
)
def test_penalties_count_what_was_written(penalty, expected):
    sampler = Sampler(Sampling(temperature=0, **{penalty: 1}))
    assert [sampler.choose(np.array([2, 1.5, 0.2], np.float32)) for _ in expected] == expected


def test_sentencepiece_tokens_are_spelt_as_text():
    steps = [{"type": kind} for kind in ("Replace", "ByteFallback", "Fuse", "Strip")]
    tokenizer = {"decoder": {"decoders": steps}, "model": {"vocab": {"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2}}}
    vocabulary = Vocabulary.of(json.dumps(tokenizer).encode(), 4)
    transcript = Transcript(strips_space=vocabulary.strips_space)
    assert [transcript.add(vocabulary.text_bytes(token)).text for token in (0, 1, 2, 3, 0)] == [
        "caf",
        "",
        "é",
        "",
        " caf",
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "took over"),
        ("{{ messages[0].role * 2 ** 28 }}", "took over"),
    ],
)
def test_a_template_stays_within_its_sandbox_and_its_limits(source, cause, monkeypatch):
    monkeypatch.setattr(chat_template, "_MOST_SECONDS", 0.3 if "range" in source else 30)
    with pytest.raises(engine.InvalidInput, match=cause):
        chat_template.ChatTemplate(source, {}, isolated=True).render([{"role": "user", "content": "a"}])
