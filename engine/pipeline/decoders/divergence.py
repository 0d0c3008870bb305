"""How far a plan's next-token distributions are from the original's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.control import Run
from engine.description import Divergence, OutputAccuracy
from engine.generation.model import Decoder
from engine.generation.sampling import log_softmax
from engine.ir import step
from engine.ir.dtypes import Array
from engine.runtime.plan import Plan

_LOGITS_PER_TOKEN = 52_000  # Of a larger vocabulary, only some positions are kept.
_ROWS_AT_ONCE = 4  # So that the passes over them stay in the cache.


@dataclass(frozen=True)
class Measured:
    divergence: Divergence | None
    """None if a value overflowed."""
    logits: OutputAccuracy

    @property
    def kl(self) -> float:
        return self.divergence.kl if self.divergence else np.inf


class Judge:
    """Keeps the original's logits for some texts."""

    def __init__(self, model: Decoder, original: Plan, texts: Sequence[Array]) -> None:
        self._model, self._texts = model, texts
        self._stride = -(-model.info.size // _LOGITS_PER_TOKEN)
        self._expected = list(self._logits(original, texts, Run()))

    def measure(self, plan: Plan, most_tokens: float = np.inf) -> Measured:
        count = max(int(np.searchsorted(np.cumsum([len(text) for text in self._texts]), most_tokens)), 1)
        run, texts = Run(), self._texts[:count]
        with np.errstate(all="ignore"):
            found = [
                compare(expected, logits, text[1 :: self._stride])
                for text, expected, logits in zip(
                    texts, self._expected, self._logits(plan, texts, run), strict=False
                )
            ]
            kl, agrees, rise, missed, size, _ = (rows := np.concatenate(found)).mean(axis=0)
            worst = int(np.argmax([each[:, 0].mean() for each in found]))
        if run.overflows or not np.isfinite(rows).all():
            return Measured(None, OutputAccuracy(worst_sample=worst))
        error = float(np.sqrt(missed / (size or 1)))
        return Measured(
            Divergence(
                kl=max(kl, 0), top1_agreement=agrees, perplexity_rise=np.expm1(rise), tokens=len(rows)
            ),
            OutputAccuracy(
                relative_error=error,
                overall_error=error,
                max_abs_error=rows[:, -1].max(),
                worst_sample=worst,
                top1_agreement=agrees,
            ),
        )

    def _logits(self, plan: Plan, texts: Sequence[Array], run: Run) -> Iterator[Array]:
        for text in texts:
            feed = self._model.completed({step.IDS: text[None, :-1]})
            feed[step.WANTED] = feed[step.WANTED][:, :: self._stride]
            yield plan.run(feed, run)[step.LOGITS][0]


def compare(expected: Array, found: Array, following: Array) -> Array:
    """For each position: the KL divergence, whether the top token is the same, the rise in the following token's
    loss, and the logits' squared error, squared size and largest error."""
    figures = np.empty((len(expected), 6))
    for first in range(0, len(expected), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        theirs, ours, errors = (
            log_softmax(expected[rows]),
            log_softmax(found[rows]),
            found[rows] - expected[rows],
        )
        gaps = theirs - ours
        figures[rows].T[:] = (
            np.vecdot(np.exp(theirs), gaps),
            theirs.argmax(axis=1) == ours.argmax(axis=1),
            gaps[np.arange(len(gaps)), following[rows]],
            np.vecdot(errors, errors),
            np.vecdot(expected[rows], expected[rows]),
            np.abs(errors).max(axis=1),
        )
    return figures
