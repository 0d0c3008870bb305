"""Chooses the tensors that a plain run tests.

The libraries round as they store and report nothing, and each test reads a whole tensor. But an infinity stays
infinite or NaN through most layers, so it is enough to look where one could vanish. And a tensor that is found to
be under a ceiling vouches for those after it, for as long as their weights cannot carry them out of range.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.backends.gpu_acc.magnitudes import Bound, Magnitudes
from engine.backends.gpu_acc.steps import CONVERT, DOWNLOAD, UPLOAD, Step
from engine.ir import traits
from engine.ir.dtypes import FLOAT16
from engine.ir.graph import ATTENTION, BIAS, DATA

LARGEST_FP16 = 65504.0
USUAL_FP16 = 256.0
"""The activations of most networks stay under this."""
_WIDE_CEILING = 2.0**40
_SAFE_FP16, _SAFE_WIDE = 60000.0, 2.0**127  # With room for rounding.

_BOUNDED = traits.BOUNDED | {DOWNLOAD, UPLOAD}
# Their input may have any range. Any other layer overflows bfloat16 about where it would overflow float32.
_NARROWING = traits.DTYPE_BOUND | {CONVERT, "Range"}


def with_watches(steps: Sequence[Step], magnitudes: Magnitudes, fp16_ceiling: float) -> list[Step]:
    if not any(step.dtype == FLOAT16 or _hides_nan(step) for step in steps):
        ceilings, bounds = dict[str, float](), dict[str, Bound]()
    else:
        ceilings, bounds = _ceilings(steps, magnitudes, fp16_ceiling)
    exposed = {name for step in steps for name in _inputs_that_may_vanish(step, bounds)}
    suspects: set[str] = set()
    result = []
    for step in steps:
        may_overflow = step.dtype == FLOAT16 and step.kind not in _BOUNDED and step.outputs[0] not in bounds
        suspect = may_overflow or not suspects.isdisjoint(step.device_inputs)
        ceiling = max(ceilings.get(name, 0) for name in step.outputs)
        watched = (
            ceiling > 0
            or (step.narrows and step.kind in _NARROWING)
            or (suspect and not exposed.isdisjoint(step.outputs))
        )
        if suspect and not watched:
            suspects.update(step.outputs)
        result.append(replace(step, watched=watched or (step.narrows and step.on_host), ceiling=ceiling))
    return result


def _hides_nan(step: Step) -> bool:
    """A library's Relu may turn a NaN into zero, and so into an answer that looks sound."""
    return step.attributes.get("activation") == "Relu"


def _ceilings(
    steps: Sequence[Step], magnitudes: Magnitudes, fp16_ceiling: float
) -> tuple[dict[str, float], dict[str, Bound]]:
    """The tests which show that no fused Relu meets a NaN, and the bounds that hold if they pass."""
    dtypes = {name: step.dtype for step in steps for name in step.outputs}
    naturals = {step.outputs[0] for step in steps if _hides_nan(step) or step.kind == "Relu"}
    ceilings: dict[str, float] = {}
    bounds: dict[str, Bound] = {}

    def test(name: str) -> None:
        ceiling = fp16_ceiling if dtypes[name] == FLOAT16 else _WIDE_CEILING
        known = bounds.get(name, Bound())
        if known.norm or known.size > ceiling:
            ceilings[name], bounds[name] = (
                ceiling,
                Bound(ceiling, is_natural=name in naturals or known.is_natural),
            )

    for step in steps:
        safe = _SAFE_FP16 if step.dtype == FLOAT16 else _SAFE_WIDE
        if _hides_nan(step):
            computed = [step.inputs[DATA], *step.inputs[BIAS + 1 :]]
            for name in computed:
                if name not in bounds or bounds[name].norm:
                    test(name)
            # Its sums must not overflow, or infinities of both signs could meet. Its result may, at the price
            # of a test, but a smaller tensor costs less to test.
            for name in computed:
                may_overflow = magnitudes.widens(step) and magnitudes.of_result(step, bounds).size > safe
                if may_overflow or magnitudes.of_sums(step, bounds).size > _SAFE_WIDE:
                    test(name)
        if not step.on_host and (bound := magnitudes.of_result(step, bounds)).size <= safe:
            bounds |= dict.fromkeys(step.outputs, bound)
    return ceilings, bounds


def _inputs_that_may_vanish(step: Step, bounds: Mapping[str, Bound]) -> Sequence[str]:
    if step.kind not in traits.KEEPING_NON_FINITE or step.dtype != FLOAT16 or "activation" in step.attributes:
        return step.device_inputs
    if step.kind == ATTENTION:
        # A score of minus infinity gets no share, and PyTorch answers a whole row of them with zeros. But a
        # query or key that can only be spoilt by a norm has a spoilt value beside it, and that carries.
        query, key, value, *mask = step.device_inputs
        norms = {bounds.get(name, Bound()).norm for name in (query, key, value)}
        return mask if len(norms) == 1 and all(norms) else [query, key, *mask]
    return ()
