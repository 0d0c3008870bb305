"""A text model's samples, which may be texts, pairs of texts, or requests of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from engine.description import TensorInfo
from engine.errors import InvalidInput
from engine.runtime.feeds import check_feed
from engine.text.model import TextModel, Tokens

MOST_TEXTS = 512


def sample_tokens(model: TextModel, inputs: Sequence[TensorInfo], samples: Sequence[Any]) -> list[Tokens]:
    """An embedding model takes a pair as two texts."""
    found: list[Tokens] = []
    samples = [samples] if isinstance(samples, str | Mapping) else samples
    for index in _some_of(len(samples)):
        sample = samples[index]
        try:
            if isinstance(sample, Mapping | np.ndarray):
                named = sample if isinstance(sample, Mapping) else {inputs[0].name: sample}
                found += model.tokens_in(check_feed(inputs, named))
            else:
                are_two = isinstance(sample, tuple | list) and "embed" in model.info.tasks
                found += model.tokenize(sample if are_two else [sample])
        except InvalidInput as error:
            raise InvalidInput(f"sample {index}: {error}") from error
    if not found:
        raise InvalidInput("the samples hold no tokens.")
    return [found[index] for index in _some_of(len(found))]


def _some_of(count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(count)[:MOST_TEXTS].tolist())
