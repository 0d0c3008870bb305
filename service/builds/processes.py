"""Runs tasks in child processes, a few at a time, each under a time and a memory limit."""

import asyncio
import logging
import math
import os
import re
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import ValidationError

from engine.errors import BuildFailed
from service.builds.tasks import Report, Task, Work
from service.errors import Overloaded, Reported
from service.settings import Settings

log = logging.getLogger(__name__)

Progress = Callable[[str, float], None]
_MEMORY_POLL_SECONDS = 0.05
_WORKER_IDLE_SECONDS = 30
_LOG_TAIL_BYTES = 4000
_STACK_FRAME = re.compile(r'^(?:  File ".*", line \d+,? in \S+|Fatal Python error: .*)$', re.MULTILINE)


def ignore_progress(stage: str, fraction: float) -> None:
    pass


class _Worker:
    """A process of `service.builds.worker`, leading a process group with its forks."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._log_tail = b""
        self._log_reader = asyncio.create_task(self._keep_log_tail())
        self.busy = False

    @classmethod
    async def start(cls) -> "_Worker":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "service.builds.worker"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=_child_environment(),
            limit=1 << 20,
            start_new_session=True,  # Also keeps Ctrl-C for the server, which lets its builds finish.
        )
        return cls(process)

    @property
    def usable(self) -> bool:
        return self._process.returncode is None and not self.busy

    async def perform(self, task: Task, progress: Progress) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        self.busy, self._log_tail = True, b""
        with suppress(RuntimeError):  # uvloop's word for a child that is dead already.
            self._process.stdin.write(task.model_dump_json().encode() + b"\n")
        stage, result = "start", None
        async for line in self._process.stdout:
            try:
                report = Report.model_validate_json(line)
            except ValidationError:
                continue
            if report.exit_status is not None:
                self.busy, status = False, report.exit_status
                break
            if report.finished:
                result = report
            elif report.stage is not None:
                progress(stage := report.stage, report.progress)
        else:
            status = await self._process.wait()
        if (result is None or result.problem) and self._log_tail:
            written = self._log_tail.decode(errors="replace")
            # An exception's message may quote a sample or a weight. Where it was raised does not.
            if frames := _STACK_FRAME.findall(written):
                log.warning("a build failed at:\n%s", "\n".join(frames))
            log.debug("a failed build wrote: %s", written)
        if result is None:
            raise BuildFailed(_explain_death(status, stage))
        if result.problem:
            raise Reported(result.problem)

    def private_bytes(self) -> int:
        """Polled, because an address-space limit also counts mapped files and what CUDA merely reserves."""
        try:
            uses = [fork.memory_info() for fork in psutil.Process(self._process.pid).children()]
        except psutil.Error:
            return 0
        return sum(use.rss - getattr(use, "shared", 0) for use in uses)

    async def stop(self) -> None:
        assert self._process.stdin is not None
        if self._process.returncode is None or self.busy:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self._log_reader  # It ends when the fork has gone too.
        await self._process.wait()
        self._process.stdin.close()

    async def _keep_log_tail(self) -> None:
        assert self._process.stderr is not None
        while chunk := await self._process.stderr.read(1 << 16):
            self._log_tail = (self._log_tail + chunk)[-_LOG_TAIL_BYTES:]


@dataclass(frozen=True)
class Turn:
    """The right to run tasks, one after another, without queueing for each."""

    run: Callable[[Path, Work, Progress, float | None], Awaitable[None]]
    """Takes the folder, the work, its progress, and a time limit if that is to be under the server's."""


class ChildProcesses:
    """A worker stays for a while after its task, since starting one takes longer than a small build."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self.running = 0
        self.waiting = 0
        self._settings = settings
        self._threads = threads
        self._memory: dict[_Worker, int] = {}  # Of the tasks in progress, oldest first.
        self._turns = asyncio.Semaphore(settings.max_builds)
        self._idle_since: dict[_Worker, float] = {}

    async def run(self, folder: Path, work: Work, progress: Progress = ignore_progress) -> None:
        async with self.turn() as turn:
            await turn.run(folder, work, progress, None)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Turn]:
        self.waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            yield Turn(self._run)
        finally:
            self.running -= 1
            self._turns.release()

    async def stop_idle(self, for_seconds: float = _WORKER_IDLE_SECONDS) -> None:
        for worker, since in list(self._idle_since.items()):
            if time.monotonic() - since >= for_seconds and self._idle_since.get(worker) == since:
                del self._idle_since[worker]
                await worker.stop()

    async def _run(self, folder: Path, work: Work, progress: Progress, timeout_seconds: float | None) -> None:
        progress("start", 0)
        timeout = min(timeout_seconds or math.inf, self._settings.build_timeout_seconds)
        task = Task(folder=folder, threads=self._threads, timeout_seconds=timeout, work=work)
        await self._supervise(await self._take_worker(), task, progress)

    async def _take_worker(self) -> _Worker:
        while self._idle_since:
            worker, _ = self._idle_since.popitem()
            if worker.usable:
                return worker
            await worker.stop()
        return await _Worker.start()

    async def _supervise(self, worker: _Worker, task: Task, progress: Progress) -> None:
        performing = asyncio.create_task(worker.perform(task, progress))
        deadline = time.monotonic() + task.timeout_seconds
        self._memory[worker] = 0
        try:
            while not (await asyncio.wait([performing], timeout=_MEMORY_POLL_SECONDS))[0]:
                if time.monotonic() > deadline:
                    raise _stopped(f"{task.timeout_seconds:g} seconds", "--build-timeout-seconds")
                self._check_memory(worker)
            performing.result()
        finally:
            del self._memory[worker]
            if performing.done() and worker.usable:
                self._idle_since[worker] = time.monotonic()
            else:
                performing.cancel()
                await worker.stop()

    def _check_memory(self, worker: _Worker) -> None:
        self._memory[worker] = worker.private_bytes()
        if self._memory[worker] > (limit := self._settings.build_memory_bytes):
            raise _stopped(f"{limit:,} bytes of memory", "--build-memory-bytes")
        is_newest = worker is next(reversed(self._memory))
        if is_newest and sum(self._memory.values()) > self._settings.all_builds_bytes:
            raise Overloaded("an earlier build needs the memory that builds share. Try again shortly.")


def _stopped(at: str, flag: str) -> BuildFailed:
    return BuildFailed(f"the build was stopped at {at} (the server's {flag}).")


def _child_environment() -> dict[str, str]:
    secret = ("NARROWCAST_API_KEYS", "NARROWCAST_INFER_KEYS", "AWS_")
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(secret)}
    return inherited | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def _explain_death(status: int, stage: str) -> str:
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
    return f'the build crashed in stage "{stage}" with {how}.{hint} Nothing was stored.'
