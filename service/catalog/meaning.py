"""What a name promises its clients, and whether another network would keep that promise."""

import numpy as np
from numpy.typing import NDArray

from engine import TEXT_OPTIONS, Description, TaskInfo
from service.storage.records import Record, source_id

_ERROR_MARGIN = 2  # The probes are not the texts on which the errors were measured.
_LEAST_TOLERANCE = 0.005
# Both are shares of the usual distance between the vectors of unrelated texts.
_QUANTIZED_FILE_TOLERANCE, _MOST_TOLERANCE = 0.25, 0.35
_SAME_FILE_SIZE = 0.9


def is_same_model(served: Record, wanted: Record) -> bool:
    """Whether they have the same weights, folder and options for texts. Their precision may differ."""

    def identity(record: Record) -> object:
        reading = [record.options.get(name) for name in TEXT_OPTIONS if name != "truncate"]
        folder = {blob.name: blob.sha256 for blob in record.files.text}
        return source_id(record.files), folder, reading

    return identity(served) == identity(wanted)


def declared_change(served: TaskInfo, wanted: TaskInfo) -> str | None:
    """What the descriptions alone show. A reranker or a classifier may be retrained, since nobody stores its scores."""
    if served.modality != wanted.modality:
        return f"it would take {wanted.modality}s in place of {served.modality}s"
    if served.tasks[0] not in wanted.tasks:
        return f"its task would change from {served.tasks[0]} to {wanted.tasks[0]}"
    if served.generates:
        return None
    if served.labels:
        # One logit may rank, but if it has a name, such as "toxic", clients read it by that.
        if served.labels != ["LABEL_0"] and set(served.labels) != set(wanted.labels):
            return f"its labels would change from {served.labels!s:.200} to {wanted.labels!s:.200}"
        return None
    before, after = _vector_settings(served), _vector_settings(wanted)
    changed = next((name for name in before if before[name] != after[name]), None)
    return (
        changed
        and f"its vectors' {changed} would change from {before[changed]!s:.200} to {after[changed]!s:.200}"
    )


def measured_change(
    served: Description, wanted: Description, before: NDArray[np.float32], after: NDArray[np.float32]
) -> str | None:
    """From both networks' vectors for their built-in samples. They may differ by what their precisions explain.

    A cosine cannot decide this: many models put all texts, related or not, within a narrow cone.
    """
    length = _root_mean_square(before)
    spread = _root_mean_square(before - before.mean(axis=0)) * 2**0.5
    errors = sum(description.accuracy.relative_error or 0 for description in (served, wanted))
    tolerance = (_ERROR_MARGIN * errors + _LEAST_TOLERANCE) * length
    smaller, larger = sorted(description.summary.weight_bytes_before for description in (served, wanted))
    if (
        smaller < _SAME_FILE_SIZE * larger
    ):  # One came quantized, so its error against the original is unknown.
        tolerance += _QUANTIZED_FILE_TOLERANCE * spread
    moved = _root_mean_square(after - before)
    if moved <= min(tolerance, _MOST_TOLERANCE * spread):
        return None
    return (
        f"it would give other vectors: a text's would move by {moved / max(spread, 1e-30):.0%} of the distance "
        "between unrelated texts"
    )


def _vector_settings(info: TaskInfo) -> dict[str, object]:
    return {
        "size": info.size,
        "max_tokens": info.max_tokens,
        "prompts": {name: prompt for name, prompt in info.prompts.items() if prompt},
        "default prompt": repr(info.prompts.get(info.default_prompt_name or "", "")),
    }


def _root_mean_square(vectors: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1).mean()))
