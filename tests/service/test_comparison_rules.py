from dataclasses import replace
from types import SimpleNamespace

import pytest

from engine import Options, Timing
from service.builds import candidates
from service.builds.candidates import RECIPES, Trial, choose, is_clouded_by_noise, over_budget, pose_question
from service.builds.speed import note_of
from service.wire.schemas import Budget

BY_LABEL = {recipe.label: recipe for recipe in RECIPES}
STEADY = [1, 1.01, 0.99] * 7
NOISY = [0.7, 1.05, 1.3] * 7


def timing(ms, pattern=STEADY):
    return Timing([0] * len(pattern), [ms * factor for factor in pattern])


def trial(label, error, timed, weight_bytes=100, reason=None):
    accuracy, summary = (
        SimpleNamespace(divergence=None, relative_error=error),
        SimpleNamespace(weight_bytes_after=weight_bytes),
    )
    description = SimpleNamespace(accuracy=accuracy, summary=summary)
    return Trial(BY_LABEL[label], Options(), description, not reason, reason, timing=timed)


@pytest.mark.parametrize(
    ("int8", "winner", "words"),
    [
        (trial("int8", 0.009, timing(8)), "int8", "the fastest"),
        (trial("int8", 0.009, timing(9, NOISY)), "fp16", "within the noise"),
        (trial("int8", 0.009, timing(9.9)), "fp16", "within the noise"),
        (trial("int8", 0.02, timing(5), reason="error over 0.01"), "fp16", "the fastest"),
    ],
)
def test_only_a_real_gain_within_the_budget_beats_the_more_accurate(int8, winner, words):
    chosen, why = choose([trial("float32", 0, timing(15)), trial("fp16", 0.001, timing(10)), int8], "latency")
    assert (chosen.recipe.label, words in why) == (winner, True)


def test_a_tie_that_noise_made_asks_for_more_rounds():
    fp16 = trial("fp16", 0.001, timing(10))
    rivals = [timing(8), timing(8.8, NOISY), timing(9.9)]
    assert [is_clouded_by_noise([fp16, trial("int8", 0.009, its)], "latency") for its in rivals] == [
        False,
        True,
        False,
    ]


def test_the_memory_goal_takes_the_smallest_however_slow():
    trials = [trial("float32", 0, timing(1), 400), trial("bf16", 0.008, timing(2), 200)]
    assert choose([*trials, trial("fp16", 0.001, timing(9), 201)], "memory")[0].recipe.label == "fp16"


def test_when_nothing_fits_the_most_accurate_is_kept_and_that_is_said():
    trials = [
        trial(label, error, timing(1), reason="over") for label, error in (("float32", 1e-7), ("fp16", 1))
    ]
    chosen, why = choose(trials, "latency")
    assert (chosen.recipe.label, why.startswith("nothing is within the budget")) == ("float32", True)


@pytest.mark.parametrize(
    ("error", "cosine", "agreement", "budget", "excess"),
    [
        (0.01, 0.5, 0.9, {"max_error": 0.01}, None),
        (0.011, 1, 1, {"max_error": 0.01}, "error over 0.01"),
        (0.001, 1, 0.89, {"max_error": 0.01}, "top-1 under 90%"),
        (None, None, None, {"max_error": 0.01}, "its error is not finite"),
        (0.5, 0.999, None, {"min_cosine": 0.999}, None),
        (0, 0.998, None, {"min_cosine": 0.999}, "cosine under 0.999"),
        (0.5, 0, 0.85, {"min_top1_agreement": 0.8}, None),
        (0, 1, 0.98, {"min_top1_agreement": 0.99}, "top-1 under 99%"),
    ],
)
def test_what_is_over_the_budget(error, cosine, agreement, budget, excess):
    accuracy = SimpleNamespace(
        divergence=None,
        relative_error=error,
        cosine=cosine,
        top1_agreement=agreement,
        outputs={"y": SimpleNamespace(least_max_error=error)},
    )
    assert over_budget(accuracy, Budget(**budget)) == excess


def test_a_source_lends_its_pins_but_not_its_precision_or_its_limit():
    of_source = {
        "hybrid_int8": True,
        "max_error": 0.5,
        "guard": False,
        "keep_fp32": ["a"],
        "backends": ["CpuRef"],
    }
    question = pose_question(Options(keep_fp32=["b"]), of_source, "latency", 0)
    assert question.budget == Budget(max_error=candidates.DEFAULT_MAX_ERROR)
    assert question.options_for(BY_LABEL["float32"]).changed() == {"keep_fp32": ["b"], "backends": ["CpuRef"]}


@pytest.mark.parametrize(
    ("own", "baseline", "warns"),
    [
        (timing(12), timing(10), True),
        (timing(10.5), timing(10), False),
        (timing(11.5, NOISY), timing(10), False),
        (timing(0.02), timing(0.01), False),
        (timing(12), None, False),
        (replace(timing(12), machine_was_busy=True), timing(10), False),
    ],
)
def test_a_build_says_when_it_is_clearly_slower_than_the_model_as_it_came(own, baseline, warns):
    assert ["slower than the model as it came" in text for text in note_of(own, baseline).warnings] == [
        True
    ] * warns
