"""What each quantized layer saves, and what a trial costs: the search spends its budget and its time by these."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from engine.accuracy.baseline import Baseline
from engine.accuracy.ladder import Ladder
from engine.ir import traits
from engine.ir.graph import FULLY_CONNECTED
from engine.runtime.plan import Plan


def multiplications(ladder: Ladder, plan: Plan, baseline: Baseline) -> Counter[str]:
    """Those of each lowered product, on the samples."""
    sizes, work = ladder.half_sizes | ladder.quantized_sizes, Counter[str]()

    def observe(name: str, ms: float, tensors: Mapping[str, Any]) -> None:
        if name in sizes and (kind := ladder.layers[name].kind) in traits.WEIGHTED:
            for output in tensors.values():
                width = output.shape[-1 if kind == FULLY_CONNECTED else 1] if output.ndim else 1
                work[name] += sizes[name] * (output.size // (width or 1))

    if sizes:
        baseline.run(plan, observe)
    return work


def savings(ladder: Ladder, work: Counter[str]) -> dict[str, float]:
    """Each layer's share of the quantized weights, plus its share of their multiplications.

    The two differ: an embedding table multiplies nothing, and a first convolution uses each weight for every pixel.
    """
    sizes = ladder.quantized_sizes
    all_weights, all_work = sum(sizes.values()) or 1, sum(work[name] for name in sizes) or 1
    return {name: sizes[name] / all_weights + work[name] / all_work for name in sizes}
