"""The service's routes from Python, with NumPy arrays in and out."""

import io
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote

import httpx
import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray

from engine.description import BackendInfo
from engine.options import Options
from service.schemas import BackendList, Health, Job, LayerRun, Network, NetworkEntry, NetworkPage, Timing
from service.wire.documents import dump_json
from service.wire.values import decode_value, encode_tensor

__all__ = ["Client", "ClientError", "InferResult", "Unreachable"]

File = str | PathLike[str] | bytes
Sample = File | Mapping[str, ArrayLike] | NDArray[Any]

_JOB_POLL_SECONDS = 0.1


class ClientError(Exception):
    """A request failed. The message is the server's own."""

    def __init__(
        self, message: str, code: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        """The HTTP status; None for a failed job, or when no reply came."""
        self.retry_after = retry_after


class Unreachable(ClientError):
    """No reply came."""


@dataclass(frozen=True)
class InferResult:
    network_id: str
    outputs: dict[str, Any]
    """Arrays; lists for sequences and dicts for maps."""
    layers: list[LayerRun]
    timing: Timing
    warnings: list[str]


class Client:
    """Safe to share between threads. `timeout` is in seconds; by default a reply may take any time."""

    def __init__(
        self, url: str = "http://127.0.0.1:8000", key: str | None = None, timeout: float | None = None
    ) -> None:
        self._http = httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=httpx.Timeout(timeout, connect=timeout or 10),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def optimize(
        self,
        model: File | None = None,
        options: Options | Mapping[str, Any] | None = None,
        *,
        samples: Sequence[Sample] = (),
        data: Sequence[str | PathLike[str]] | Mapping[str, File] = (),
        name: str | None = None,
        source: str | None = None,
        progress: Callable[[str, float], None] | None = None,
    ) -> Network:
        """Uploads `model`, or builds again from the network `source`.

        `data` is the model's external data: files under their own names, or by the name that the model
        gives each. `progress` is called with a stage and a fraction: of the upload in the stage "upload",
        and after that of the build.
        """
        if isinstance(options, Options):
            options = options.changed()
        texts = {
            "options": None if options is None else dump_json(dict(options)),
            "name": name,
            "source": source,
        }
        named_data = data if isinstance(data, Mapping) else {Path(path).name: path for path in data}
        with ExitStack() as opened:
            # Text first, so that the server can refuse bad options before the model has arrived.
            parts: list[Any] = [(part, (None, text)) for part, text in texts.items() if text is not None]
            if model is not None:
                parts.append(("model", _file_part(model, "model", opened)))
            parts += [("data", (its, _file_part(file, its, opened)[1])) for its, file in named_data.items()]
            parts += [
                ("samples", _sample_part(sample, index, opened)) for index, sample in enumerate(samples)
            ]
            request = self._http.build_request("POST", "/optimize", files=parts)
            if progress is None:
                return Network.model_validate_json(self._send(request).content)
            request.headers["prefer"] = "respond-async"
            request.stream = _ReportingStream(request, progress)
            job = Job.model_validate_json(self._send(request).content)
        return self._follow(job, progress)

    def infer(
        self,
        network: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        layers: bool = True,
        profile: bool = False,
        debug: bool = False,
        timeout_ms: float | None = None,
    ) -> InferResult:
        body = {
            "network": network,
            "inputs": {name: _encode_input(name, value) for name, value in inputs.items()},
            "outputs": None if outputs is None else list(outputs),
            "encoding": "base64",
            "layers": layers,
            "profile": profile,
            "debug": debug,
            "timeout_ms": timeout_ms,
        }
        headers = {"content-type": "application/json"}
        reply = orjson.loads(self._call("POST", "/infer", content=dump_json(body), headers=headers).content)
        return InferResult(
            network_id=reply["network_id"],
            outputs={
                name: value and decode_value(f'output "{name}"', value, value["dtype"])
                for name, value in reply["outputs"].items()
            },
            layers=[LayerRun.model_validate(layer) for layer in reply.get("layers", ())],
            timing=Timing.model_validate(reply["timing"]),
            warnings=reply["warnings"],
        )

    def networks(self) -> list[NetworkEntry]:
        """All of them, newest first."""
        found: list[NetworkEntry] = []
        cursor: str | None = ""
        while cursor is not None:
            page = NetworkPage.model_validate_json(
                self._call("GET", "/networks", params={"cursor": cursor}).content
            )
            found += page.networks
            cursor = page.next
        return found

    def network(self, ref: str) -> Network:
        return Network.model_validate_json(self._call("GET", _network_path(ref)).content)

    def delete(self, ref: str) -> None:
        self._call("DELETE", _network_path(ref))

    def graph_dot(self, ref: str) -> str:
        return self._call("GET", f"{_network_path(ref)}/graph.dot").text

    def download_onnx(self, ref: str, path: str | PathLike[str]) -> Path:
        """Returns the file written: `path`, or for a model over 2 GB a zip beside it."""
        with self._reaching(), self._http.stream("GET", f"{_network_path(ref)}/model.onnx") as reply:
            _raise_for_error(reply)
            is_zip = reply.headers["content-type"] == "application/zip"
            written = Path(path).with_suffix(".zip") if is_zip else Path(path)
            with written.open("wb") as file:
                file.writelines(reply.iter_bytes())
        return written

    def job(self, job_id: str) -> Job:
        return Job.model_validate_json(self._call("GET", f"/jobs/{quote(job_id, safe='')}").content)

    def backends(self) -> list[BackendInfo]:
        return BackendList.model_validate_json(self._call("GET", "/backends").content).backends

    def health(self) -> Health:
        return Health.model_validate_json(self._call("GET", "/health").content)

    def _follow(self, job: Job, progress: Callable[[str, float], None]) -> Network:
        while job.status == "running":
            progress(job.stage, job.progress)
            time.sleep(_JOB_POLL_SECONDS)
            job = self.job(job.job_id)
        if job.network is None:
            raise ClientError(job.error or "", job.code or "")
        progress(job.stage, job.progress)
        return job.network

    def _call(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        return self._send(self._http.build_request(method, path, **arguments))

    def _send(self, request: httpx.Request) -> httpx.Response:
        with self._reaching():
            reply = self._http.send(request)
        _raise_for_error(reply)
        return reply

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            why = str(error) or type(error).__name__
            raise Unreachable(f"no reply from {self._http.base_url}: {why}", "unreachable") from error


class _ReportingStream(httpx.SyncByteStream):
    def __init__(self, request: httpx.Request, progress: Callable[[str, float], None]) -> None:
        assert isinstance(request.stream, httpx.SyncByteStream)
        self._stream = request.stream
        self._total = max(int(request.headers.get("content-length", 0)), 1)
        self._progress = progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._stream:
            yield chunk
            sent += len(chunk)
            self._progress("upload", min(sent / self._total, 1))


def _raise_for_error(reply: httpx.Response) -> None:
    if reply.is_success:
        return
    try:
        problem = orjson.loads(reply.read())
        message, code = problem["error"], problem["code"]
    except (ValueError, KeyError, TypeError):
        message, code = f"{reply.url} answered {reply.status_code} {reply.reason_phrase}.", "unexpected_reply"
    retry_after = reply.headers.get("retry-after", "")
    raise ClientError(message, code, reply.status_code, float(retry_after) if retry_after.isdigit() else None)


def _network_path(ref: str) -> str:
    return f"/networks/{quote(ref, safe=':')}"


def _file_part(file: File, unnamed: str, opened: ExitStack) -> tuple[str, IO[bytes] | bytes]:
    if isinstance(file, bytes):
        return unnamed, file
    return Path(file).name, opened.enter_context(Path(file).open("rb"))


def _sample_part(sample: Sample, index: int, opened: ExitStack) -> tuple[str, IO[bytes] | bytes]:
    if isinstance(sample, str | PathLike | bytes):
        return _file_part(sample, f"sample-{index}", opened)
    content = io.BytesIO()
    if isinstance(sample, np.ndarray):
        np.save(content, _saveable(sample))
        return f"sample-{index}.npy", content.getvalue()
    # Not np.savez, whose own parameters would clash with an input called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(sample):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, _saveable(sample[name]))
    return f"sample-{index}.npz", content.getvalue()


def _saveable(value: ArrayLike) -> NDArray[Any]:
    """The .npy format holds objects only by pickling, and has no name for bfloat16."""
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _encode_input(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        if value and not isinstance(value[0], str) and hasattr(value[0], "__array__") and np.ndim(value[0]):
            return [_encode_input(name, item) for item in value]
        return value
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    array = (
        array.astype(str)
        if array.dtype.kind == "S"
        else array.astype(array.dtype.newbyteorder("="), copy=False)
    )
    return encode_tensor(name, array, as_base64=True, warnings=[])
