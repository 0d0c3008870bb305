import pytest

import engine
from engine import Options
from tests.engine.models import BF16, FP16


def test_fp16_with_bf16_is_refused():
    with pytest.raises(engine.ConflictingPrecision):
        Options(**FP16, **BF16)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (
            {"reduce_fp32_to_pf16": True},
            r'unknown option "reduce_fp32_to_pf16". Did you mean "reduce_fp32_to_[bf]+p?16"',
        ),
        ({"backends": []}, "is empty"),
        ({"backends": ["CpuAc"]}, 'Did you mean "CpuAcc"'),
        ({"pin_backends": {"Conv": "Tpu"}}, 'unknown backend "Tpu"'),
        ({"scope": "all"}, "'network', 'matmul' or 'weights'"),
        ({"guard": "no"}, 'option "guard"'),
        ({"max_error": -1}, 'option "max_error"'),
        ([], "JSON object"),
    ],
)
def test_bad_options_are_named(given, complaint):
    with pytest.raises(engine.InvalidOptions, match=complaint):
        Options.model_validate(given)


@pytest.mark.parametrize(
    ("given", "scope", "budget"),
    [
        ({}, None, None),
        (FP16, "network", 0.01),
        (BF16, "matmul", 0.05),
        (FP16 | {"hybrid_int8": True}, "network", 0.15),
    ],
)
def test_defaults_and_that_spelling_them_out_changes_nothing(given, scope, budget):
    options = Options(**given)
    assert (options.effective_scope, options.tolerance.default_max_error) == (scope, budget)
    assert Options(**given, scope=scope, max_error=budget, guard=True, keep_fp32=[]).changed() == given
