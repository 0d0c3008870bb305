"""Runs texts of different lengths together: packed end to end where the graph allows, or else padded in buckets.

Each way is used only after it has given the samples the answers that they get alone.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch

from engine.backends.base import Feed, JoinedTexts, Texts
from engine.backends.gpu_acc.runner import Runner
from engine.backends.gpu_acc.tensors import torch_dtype
from engine.backends.gpu_acc.texts.batches import Unjoinable, Way
from engine.backends.gpu_acc.texts.packed import Packed
from engine.backends.gpu_acc.texts.padded import Padded
from engine.control import Run
from engine.errors import EngineError
from engine.ir.dtypes import FLOATS, Array

log = logging.getLogger(__name__)

_LONGEST = 1024  # A longer text keeps a GPU busy alone.
# Kernels that are chosen by shape differ by a few roundings, and a wrong layout by far more.
_ROUNDINGS, _LEAST_TOLERANCE = 10, 1e-3


def join_texts(runner: Runner, texts: Texts) -> JoinedTexts | None:
    expected = [runner.answer(feed, Run()) for feed in texts.samples]
    ways, faults = list[Way](), list[str]()
    kinds: Sequence[Callable[[Runner, Texts], Way]] = (Packed, Padded)
    for kind in kinds:
        try:
            _check(way := kind(runner, texts), texts, expected, _tolerance(runner))
            ways.append(way)
        except (Unjoinable, EngineError) as fault:
            faults.append(f"not {kind.__name__.lower()}, since {str(fault).rstrip('.')}")
    if not ways:
        log.warning("texts run on the GPU one length at a time: %s", "; ".join(faults))
        return None
    log.info("texts run %s on the GPU%s", ways[0].name, "".join(f"; {fault}" for fault in faults))

    def run(feeds: Sequence[Feed], wanted: Sequence[str], state: Run) -> list[dict[str, Array] | None]:
        found: dict[int, dict[str, Array]] = {}
        left = {at: feed for at, feed in enumerate(feeds) if _is_plain_text(feed, texts)}
        for way in ways:
            if taken := {at: left.pop(at) for at in list(left) if way.takes(left[at])}:
                found |= way.run(taken, wanted, state)
        return [found.get(at) for at in range(len(feeds))]

    return JoinedTexts(ways[0].name, run)


def _is_plain_text(feed: Feed, texts: Texts) -> bool:
    shape, *others = {array.shape for array in feed.values()}
    return (
        not others
        and len(shape) == 2
        and 0 < shape[1] <= min(_LONGEST, texts.max_tokens)
        and (shape[0] == 1 or (shape[0] > 1 and texts.has_independent_rows))
        and all(np.count_nonzero(feed[name]) == feed[name].size for name in texts.masks)
    )


def _tolerance(runner: Runner) -> float:
    dtypes = {torch_dtype(step.dtype) for step in runner.steps if step.dtype in FLOATS}
    return max([_LEAST_TOLERANCE, *(_ROUNDINGS * float(torch.finfo(dtype).eps) for dtype in dtypes)])


def _check(way: Way, texts: Texts, expected: Sequence[Feed], tolerance: float) -> None:
    """The first run is plain and the second is recorded. The third replays that, with the texts in another order."""
    samples = list(enumerate(texts.samples))
    for order in (samples, samples, samples[::-1]):
        found = way.run({at: feed for at, feed in order if way.takes(feed)}, texts.outputs, Run())
        if len(found) < len(samples):
            raise Unjoinable("a trial gave no answer")
        for name in texts.outputs:
            pairs = [(found[at][name], expected[at][name]) for at, _ in samples]
            if any(ours.shape != alone.shape for ours, alone in pairs):
                raise Unjoinable(f'a trial gave "{name}" another shape')
            ours, alone = (
                np.concatenate(side, axis=None).astype(np.float64) for side in zip(*pairs, strict=True)
            )
            if not np.linalg.norm(ours - alone) <= tolerance * np.linalg.norm(alone):
                raise Unjoinable(f'a trial gave other values in "{name}"')
