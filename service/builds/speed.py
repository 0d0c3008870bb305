"""A built network's speed. It depends on the machine, so it is kept beside the build, in the cache."""

import asyncio
import logging
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from engine import BuildFailed, Timing, Timings
from service.builds.flights import uninterrupted
from service.builds.processes import Progress, Turn, ignore_progress
from service.builds.tasks import BUILT_FOLDER, TIMINGS_FILE, Time
from service.builds.uploads import Upload
from service.errors import Reported
from service.wire.schemas import Speed

log = logging.getLogger(__name__)

_NOTE_FILE = "speed.json"
# A warning must not come and go with the machine's load, and a request's own overhead dwarfs a few microseconds.
_CLEARLY_SLOWER, _CLEARLY_SLOWER_IN_FEW_ROUNDS, _FEW_ROUNDS = 1.1, 2, 3
_LEAST_LOSS_MS = 0.1
# Timing must add little to a build, however slow the model is.
_SECONDS, _ROUNDS, _SLOW_BUILD_SECONDS = 0.05, 5, 20


class SpeedNote(BaseModel):
    speed: Speed | None = None
    warnings: list[str] = []


async def measure_speed(turn: Turn, upload: Upload, edition: int, build_seconds: float) -> None:
    """Leaves a note in the upload's built network. One that cannot be timed is still a good network."""
    rounds = _ROUNDS if build_seconds < _SLOW_BUILD_SECONDS else _FEW_ROUNDS
    work = Time(
        files=upload.files, networks=[BUILT_FOLDER], seconds=_SECONDS, min_rounds=rounds, edition=edition
    )
    patience = max(_SLOW_BUILD_SECONDS, 2 * build_seconds)
    try:
        timings = await take_timings(turn, upload.folder, work, ignore_progress, patience)
        note = note_of(timings.networks[0], timings.baseline)
        await uninterrupted(asyncio.to_thread(write_note, upload.folder / BUILT_FOLDER, note))
    except (BuildFailed, Reported, OSError) as error:
        log.warning("a network was built, but could not be timed: %s", error)


async def take_timings(
    turn: Turn, folder: Path, work: Time, progress: Progress, timeout_seconds: float | None = None
) -> Timings:
    try:
        await turn.run(folder, work, progress, timeout_seconds)
    except BuildFailed as error:
        # ONNX Runtime crashes on some models that the engine keeps away from it.
        log.info("timing again without ONNX Runtime: %s", error)
        await turn.run(folder, work.model_copy(update={"with_baseline": False}), progress, timeout_seconds)
    return TypeAdapter(Timings).validate_json(await asyncio.to_thread((folder / TIMINGS_FILE).read_bytes))


def speed_of(timing: Timing, baseline: Timing | None) -> Speed:
    return Speed(
        latency_ms=round(timing.latency_ms, 4),
        baseline_ms=round(baseline.latency_ms, 4) if baseline else None,
        speedup=float(f"{baseline.latency_ms / timing.latency_ms:.3g}") if baseline else None,
        machine_was_busy=timing.machine_was_busy,
    )


def note_of(timing: Timing, baseline: Timing | None) -> SpeedNote:
    note = SpeedNote(speed=speed_of(timing, baseline))
    factor = _CLEARLY_SLOWER if len(timing.rounds_ms) > _FEW_ROUNDS else _CLEARLY_SLOWER_IN_FEW_ROUNDS
    if (
        baseline
        and not timing.machine_was_busy
        and timing.is_slower_than(baseline, factor)
        and timing.latency_ms - baseline.latency_ms > _LEAST_LOSS_MS
    ):
        note.warnings.append(
            f"this network is slower than the model as it came: {timing.latency_ms:,.2f} ms, against "
            f"{baseline.latency_ms:,.2f} ms on ONNX Runtime."
        )
    return note


def write_note(built: Path, note: SpeedNote) -> None:
    (built / _NOTE_FILE).write_text(note.model_dump_json())


def read_note(built: Path) -> SpeedNote:
    try:
        return SpeedNote.model_validate_json((built / _NOTE_FILE).read_bytes())
    except (OSError, ValidationError):
        return SpeedNote()
