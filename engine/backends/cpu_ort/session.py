"""Runs a partition in an ONNX Runtime session."""

import json
import re
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from engine.control import Observer, Run, RunControl
from engine.errors import EngineError, InvalidInput, TooLarge
from engine.ir import dtypes
from engine.onnx_io.runtime_messages import explain
from engine.workers import is_worker

_FATAL_ONLY = 4
EMPTY_INPUT = ".empty_input"
"""Ends the name of a node that fails in place of one that would crash."""
_OUT_OF_MEMORY = re.compile(
    "Available memory of|Failed to allocate|bad_alloc|[Ii]nteger overflow|size overflow"
)


def session_options(threads: int, *, optimized: bool = False) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # It goes by inferred sizes, which a run may contradict.
    # By default a product with int8 weights has its float input quantised too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if is_worker():  # Its heap is the arena, under one limit.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # Idle threads that spin on after a run would fight the next partition's for the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The byte products that its rewrites make would saturate on AVX2, which can put a model 100% off.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def _run_options() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


_UNSTOPPED = _run_options()


def open_session(
    model: bytes, options: onnxruntime.SessionOptions, skipped_rewrites: Sequence[str] = ()
) -> onnxruntime.InferenceSession:
    settings: dict[str, Any] = {
        "providers": ["CPUExecutionProvider"],
        "enable_fallback": False,
        "disabled_optimizers": set(skipped_rewrites),
    }
    # Otherwise each session that is opened draws the same random numbers as the one before it.
    onnxruntime.set_seed(secrets.randbits(31))
    try:
        return onnxruntime.InferenceSession(model, options, **settings)
    except Exception as error:
        # The rewrite that avoids saturation trips on shared int8 constants. Unfused, they are exact too.
        if "Attempt to replace the existing tensor" not in str(error):
            raise
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model, options, **settings)


class Session:
    def __init__(self, program: Mapping[str, Any], threads: int) -> None:
        self._program = program
        self._threads = threads
        self._owners = dict(program["owners"])
        self._weights = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            for name, array in program["weights"]
        }
        options = session_options(threads, optimized=program["optimized"])
        self._session = self._open(program["model"].tobytes(), options)

    def __call__(self, inputs: Sequence[Any], run: Run) -> list[Any]:
        values = dict(zip(self._program["inputs"], inputs, strict=True))
        if run.observer:
            values |= self._inspect(values, run, run.observer)
        else:
            values |= self._run(self._session, self._program["fetches"], values, run.control)
        for layer, wide, narrow in self._program["narrowings"]:
            if dtypes.overflowed(values[wide], values[narrow]):
                run.overflows.append(layer)
        return [values[name] for name in self._program["outputs"]]

    def _open(self, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        return open_session(model, options, self._program["skipped_rewrites"])

    def _run(
        self,
        session: onnxruntime.InferenceSession,
        fetches: Sequence[str],
        feed: Mapping[str, Any],
        control: RunControl | None,
    ) -> dict[str, Any]:
        options = _run_options() if control else _UNSTOPPED
        try:
            with (
                control.stopped_by(lambda: setattr(options, "terminate", True)) if control else nullcontext()
            ):
                given = {name: value for name, value in feed.items() if value is not None}
                return dict(zip(fetches, session.run(fetches, given, options), strict=True))
        except (EngineError, MemoryError):
            raise
        except Exception as error:
            raise self._translated(error) from error

    def _translated(self, error: Exception) -> EngineError:
        node = re.search(r"Name:'(.*?)' Status Message: (.*)", str(error), re.DOTALL)
        layer = self._owners.get(node[1], node[1]) if node else self._program["layers"][0][0]
        if f"{EMPTY_INPUT}' Status Message" in str(error):
            return InvalidInput(f'layer "{layer}": its input is empty, which ONNX Runtime cannot run it on')
        if _OUT_OF_MEMORY.search(str(error)):
            return TooLarge(f'layer "{layer}": the run needs more memory than its limit allows.')
        return InvalidInput(f'layer "{layer}": {explain(Exception(node[2]) if node else error)}')

    def _inspect(self, feed: Mapping[str, Any], run: Run, observer: Observer) -> dict[str, Any]:
        """Runs in a session of its own that fuses nothing and returns every tensor.

        A session can be profiled only once. So a loop's later trips share one that is not, and their time is
        divided among the layers as the first trip's was.
        """
        tensors = [tensor for _, outputs in self._program["layers"] for tensor in outputs]
        if self in run.kept:
            times, session = run.kept[self]
            session = session or self._open_exposing(tensors, session_options(self._threads))
            run.kept[self], started = (times, session), time.perf_counter()
            values = self._run(session, tensors, feed, run.control)
            scale = (time.perf_counter() - started) * 1e3 / (sum(times.values()) or 1)
        else:
            values, times = self._profile(tensors, feed, run)
            run.kept[self], scale = (times, None), 1
        for layer, outputs in self._program["layers"]:
            observer(layer, times[layer] * scale, {name: values[name] for name in outputs})
        return values

    def _profile(
        self, tensors: Sequence[str], feed: Mapping[str, Any], run: Run
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The tensors, and each layer's time in milliseconds."""
        options = session_options(self._threads)
        with tempfile.TemporaryDirectory(prefix="narrowcast-profile-") as folder:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "run")
            session = self._open_exposing(tensors, options)
            try:
                values = self._run(session, tensors, feed, run.control)
            finally:
                profile = Path(session.end_profiling()).read_text(errors="replace")
        times: dict[str, float] = defaultdict(float)
        for event in json.loads(profile, strict=False):
            node = event["name"].removesuffix("_kernel_time")
            if node != event["name"] and node in self._owners:
                times[self._owners[node]] += event["dur"] / 1e3
        return values, times

    def _open_exposing(
        self, tensors: Sequence[str], options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        import onnx

        model = onnx.ModelProto.FromString(self._program["model"].tobytes())
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
        return self._open(model.SerializeToString(), options)
