"""A worker imports the runtimes once, and forks a process for each task that arrives on standard input.

Only those forks parse a user's model, and each may die of it.
"""

import ctypes
import faulthandler
import importlib
import math
import os
import re
import signal
import sys
import traceback
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

import engine
from engine.errors import OutOfResources
from service.builds.samples import Samples
from service.builds.tasks import (
    EXPORT_FOLDER,
    TIMINGS_FILE,
    VECTORS_FILE,
    Build,
    Embed,
    Export,
    Report,
    Task,
    Time,
)
from service.errors import Problem, as_problem, is_disk_full, quoted
from service.storage.records import MODEL_FILE, MODEL_PATH, TEXT_FOLDER

_PR_SET_PDEATHSIG = 1


def build(task: Task, work: Build, progress: Callable[[str, float], None]) -> None:
    samples = Samples(task.folder, work.files, work.edition)
    try:
        network = engine.optimize(
            task.folder / MODEL_PATH,
            engine.Options(**work.options),
            samples.read,
            text=task.folder / TEXT_FOLDER if work.files.text else None,
            threads=task.threads,
            raised=work.raised,
            edition=work.edition,
            limits=engine.ModelLimits(max_nodes=work.max_nodes, max_subgraph_depth=work.max_subgraph_depth),
            progress=progress,
        )
    except engine.EngineError as error:
        raise type(error)(samples.naming_the_file(str(error))) from None
    progress("save", 1)
    network.save(task.folder / work.into)


def time_networks(task: Task, work: Time, progress: Callable[[str, float], None]) -> None:
    networks = [engine.load(task.folder / name, threads=task.threads) for name in work.networks]
    timings = engine.time_networks(
        networks,
        Samples(task.folder, work.files, work.edition).read(networks[0].inputs, networks[0].description.task),
        model=task.folder / MODEL_PATH if work.with_baseline else None,
        seconds=work.seconds,
        min_rounds=work.min_rounds,
        threads=task.threads,
        progress=lambda fraction: progress("timing", fraction),
    )
    (task.folder / TIMINGS_FILE).write_bytes(TypeAdapter(engine.Timings).dump_json(timings))


def embed(task: Task, work: Embed) -> None:
    network = engine.load(work.network, threads=task.threads)
    encoder = network.encoder
    assert encoder is not None
    items = encoder.sample_items(encoder.built_in_samples(), network.inputs)
    [rows] = network.execute_items(items, [encoder.info.output]).outputs.values()
    np.save(task.folder / VECTORS_FILE, np.array(rows, np.float32))


def export(task: Task, work: Export) -> None:
    folder = task.folder / EXPORT_FOLDER
    folder.mkdir(exist_ok=True)
    engine.load(work.cache_entry, threads=task.threads).export_onnx(folder / "model.onnx")
    if len(files := sorted(folder.iterdir())) > 1:
        with zipfile.ZipFile(folder / "model.zip", "w") as archive:
            for path in files:
                archive.write(path, path.name)
                path.unlink()


def _explain(error: Exception, task: Task) -> Problem:
    if not (isinstance(error, engine.EngineError) or is_disk_full(error)):
        traceback.print_exception(error)
        error = engine.BuildFailed(f"the build failed with {type(error).__name__}: {error!s:.500}")
    elif isinstance(error, OutOfResources):  # Its code would make the server drop a sound cache entry.
        error = engine.BuildFailed(str(error))
    problem = as_problem(error)
    # The client knows its files by its own names.
    message = problem.error.replace(f"{task.folder / MODEL_PATH.parent}/", "")
    if isinstance(task.work, Build):
        message = message.replace(MODEL_FILE, task.work.files.model.name)
        named = quoted(task.work.files.model.name)  # The engine knows its model only as "the file".
        message = re.sub(
            r"^the (ONNX |TFLite |model )?file(?= [a-z])", lambda found: f"{found[0]} {named}", message
        )
        if task.work.files.outside and "external data" in message:
            message += f" Note that {task.work.files.outside_note()}"
    return Problem(error=message[:20_000], code=problem.code)


def _die_with_parent() -> None:
    """The kernel sees to it, so it works even while native code holds the interpreter."""
    parent = os.getppid()
    with suppress(AttributeError):  # Only Linux has it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _perform(task: Task, report: Callable[..., None]) -> None:
    _die_with_parent()
    signal.alarm(min(math.ceil(task.timeout_seconds) + 10, 2**31 - 1))

    def progress(stage: str, fraction: float) -> None:
        report(stage=stage, progress=fraction)

    try:
        if isinstance(task.work, Build):
            build(task, task.work, progress)
        elif isinstance(task.work, Time):
            time_networks(task, task.work, progress)
        elif isinstance(task.work, Embed):
            embed(task, task.work)
        else:
            export(task, task.work)
    except Exception as error:
        report(finished=True, problem=_explain(error, task))
    else:
        report(finished=True)


def main() -> None:
    _die_with_parent()
    faulthandler.enable()
    # Inference comes first, for the CPU and when the kernel must end a process for memory.
    os.nice(5)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(OSError):  # Where Linux shares the CPU between sessions, `nice` counts only within one.
        Path("/proc/self/autogroup").write_text("5")
    # Libraries print, so reports get standard output to themselves.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(**fields: Any) -> None:
        # On a line of its own, even after a library's stray output or a report that a crash cut short.
        print(f"\n{Report(**fields).model_dump_json()}", file=reports, flush=True)

    for runtime in ("onnx", "onnxruntime"):
        importlib.import_module(runtime)
    _ = engine.optimize  # Imported on first use, which would otherwise be in every fork.
    engine.fingerprint()  # It is computed once, and so describes the engine that was imported.
    for line in sys.stdin.buffer:
        task = Task.model_validate_json(line)
        if (fork := os.fork()) == 0:
            try:
                _perform(task, report)
            finally:
                os._exit(0)  # Tearing down the runtimes takes time and serves nobody.
        report(exit_status=os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))


if __name__ == "__main__":
    main()
