"""The service's routes from Python, with NumPy arrays in and out."""

import io
import json
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx2
import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from engine import BackendInfo, Options
from service.client.repositories import UnusableFolder
from service.client.tasks import TaskRoutes
from service.client.uploads import ExternalData, File, Progress, ReportingStream, Sample, file_parts
from service.wire.documents import dump_json
from service.wire.schemas import (
    BackendList,
    Comparison,
    Goal,
    Health,
    Job,
    LayerRun,
    Network,
    NetworkEntry,
    NetworkPage,
    Timing,
)
from service.wire.values import decode_value, encode_tensor

__all__ = ["Client", "ClientError", "File", "InferResult", "Sample", "Unreachable", "UnusableFolder"]

_Document = TypeVar("_Document", bound=BaseModel)
_JOB_POLL_SECONDS = 0.1
_OUTAGE_SECONDS = 15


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
    timing: Timing
    warnings: list[str]
    _layers: list[dict[str, Any]] = field(repr=False)

    @cached_property
    def layers(self) -> list[LayerRun]:
        """What ran. Parsed on first use, since that can take longer than a small network does."""
        return [LayerRun.model_validate(layer) for layer in self._layers]


class Client(TaskRoutes):
    """Safe to share between threads. `timeout` is in seconds; by default a reply may take any time."""

    def __init__(
        self, url: str = "http://127.0.0.1:8000", key: str | None = None, timeout: float | None = None
    ) -> None:
        key = (key or "").strip()
        if not key.isprintable():  # Or the error about the header would quote the key.
            raise ValueError("the key holds a control character.")
        self._http = httpx2.Client(
            base_url=_base_url(url),
            headers={b"authorization": f"Bearer {key}".encode()} if key else None,
            timeout=httpx2.Timeout(timeout, connect=timeout or 10),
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
        samples: Sequence[Sample] | Sample = (),
        data: ExternalData = (),
        file: str | None = None,
        name: str | None = None,
        replace: bool = False,
        source: str | None = None,
        progress: Progress | None = None,
    ) -> Network:
        """Uploads `model`, or builds again from the network `source`.

        `model` may be a model's folder or "hf://OWNER/NAME", in which `file` picks one of several models.
        `data` is the model's external data: files under their own names, or by the name that the model
        gives each. `progress` is called with a stage and a fraction: of the upload in the stage "upload",
        and after that of the build. With `progress` the build is a job, which Ctrl-C cancels.
        `replace` lets `name` move to a network with another task or another vector space.
        """
        texts = {"options": _options_text(options), "source": source, **_naming(name, replace)}
        reply = self._upload("/optimize", texts, model, file, data, samples, progress)
        if progress is None:
            return _parse(Network, reply)
        network = self._follow(_parse(Job, reply), progress).network
        assert network is not None
        return network

    def compare(
        self,
        model: File | None = None,
        options: Options | Mapping[str, Any] | None = None,
        *,
        goal: Goal = "latency",
        seconds: float | None = None,
        samples: Sequence[Sample] | Sample = (),
        data: ExternalData = (),
        file: str | None = None,
        name: str | None = None,
        replace: bool = False,
        source: str | None = None,
        progress: Progress | None = None,
    ) -> Comparison:
        """Finds the fastest, or the smallest, network within the budget: `max_error` in `options`.

        The winner is stored, and `name` publishes it. The other arguments are those of `optimize`.
        Ctrl-C stops the work on the server.
        """
        texts = {"options": _options_text(options), "source": source, **_naming(name, replace), "goal": goal}
        timing = {} if seconds is None else {"seconds": str(seconds)}
        reply = self._upload("/compare", texts | timing, model, file, data, samples, progress)
        if progress is None:
            return _parse(Comparison, reply)
        comparison = self._follow(_parse(Job, reply), progress).comparison
        assert comparison is not None
        return comparison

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
        body: dict[str, Any] = {
            "network": network,
            "inputs": {name: _encode_input(name, value) for name, value in inputs.items()},
            "encoding": "base64",
            "layers": layers,
            "profile": profile,
            "debug": debug,
        }
        if outputs is not None:
            body["outputs"] = [outputs] if isinstance(outputs, str) else list(outputs)
        if timeout_ms is not None:
            body["timeout_ms"] = timeout_ms
        headers = {"content-type": "application/json"}
        reply = self._call("POST", "/infer", content=_as_json(body), headers=headers)
        try:
            return _infer_result(orjson.loads(reply.content))
        except (ValueError, KeyError, TypeError) as error:
            raise _unexpected(reply) from error

    def networks(self) -> list[NetworkEntry]:
        """All of them, newest first."""
        found: list[NetworkEntry] = []
        cursor: str | None = ""
        while cursor is not None:
            page = _parse(NetworkPage, self._call("GET", "/networks", params={"cursor": cursor}))
            found += page.networks
            cursor = page.next
        return found

    def network(self, ref: str) -> Network:
        return _parse(Network, self._call("GET", _network_path(ref)))

    def samples(self, ref: str) -> list[dict[str, NDArray[Any]] | NDArray[Any] | bytes]:
        """Those uploaded with the network: each a dict by input name, an array, or a file of texts."""
        reply = self._call("GET", f"{_network_path(ref)}/samples.zip")
        if not zipfile.is_zipfile(content := io.BytesIO(reply.content)):
            raise _unexpected(reply)
        with zipfile.ZipFile(content) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        loaded = [np.load(io.BytesIO(its)) if ".np" in name else its for name, its in files.items()]
        return [sample if isinstance(sample, np.ndarray | bytes) else dict(sample) for sample in loaded]

    def publish(self, ref: str, name: str, *, replace: bool = False) -> Network:
        """Makes a stored network the name's next version. `replace` allows another task or vector space."""
        return self._ask(f"{_network_path(ref)}/publish", {"name": name, "replace": replace}, Network)

    def delete(self, ref: str, *, replace: bool = False) -> None:
        """`replace` lets a name fall back to a version with another task or vector space."""
        self._call("DELETE", _network_path(ref), params={"replace": "true"} if replace else None)

    def graph_dot(self, ref: str) -> str:
        return self._call("GET", f"{_network_path(ref)}/graph.dot").text

    def download_onnx(self, ref: str, path: str | PathLike[str]) -> Path:
        """Returns the file written: `path`, or for a model over 2 GB a zip beside it."""
        with self._reaching(), self._http.stream("GET", f"{_network_path(ref)}/model.onnx") as reply:
            _raise_for_error(reply)
            is_zip = reply.headers["content-type"] == "application/zip"
            written = Path(path).with_suffix(".zip") if is_zip else Path(path)
            unfinished = written.with_name(f"{written.name}.partial")
            try:
                with unfinished.open("wb") as file:
                    file.writelines(reply.iter_bytes())
                unfinished.replace(written)
            finally:
                unfinished.unlink(missing_ok=True)
        return written

    def job(self, job_id: str) -> Job:
        return _parse(Job, self._call("GET", _job_path(job_id)))

    def cancel(self, job_id: str) -> Job:
        """Stops a job. It then reads as failed with the code `cancelled`, unless it had finished."""
        return _parse(Job, self._call("DELETE", _job_path(job_id)))

    def backends(self) -> list[BackendInfo]:
        return _parse(BackendList, self._call("GET", "/backends")).backends

    def health(self) -> Health:
        return _parse(Health, self._call("GET", "/health"))

    def _upload(
        self,
        path: str,
        texts: Mapping[str, str | bytes | None],
        model: File | None,
        file: str | None,
        data: ExternalData,
        samples: Sequence[Sample] | Sample,
        progress: Progress | None,
    ) -> httpx2.Response:
        if model is None and texts["source"] is None:
            raise ValueError("give a model to upload, or a source to build from.")
        with ExitStack() as opened:
            # Text first, so that the server can refuse bad options before the model has arrived.
            parts = [(part, (None, text)) for part, text in texts.items() if text is not None]
            is_sparse = b'"splade"' in (options if isinstance(options := texts["options"], bytes) else b"")
            parts += file_parts(model, file, data, samples, opened, is_sparse=is_sparse)
            request = self._http.build_request("POST", path, files=parts)
            if progress is not None:
                request.headers["prefer"] = "respond-async"
                request.stream = ReportingStream(request, progress)
            return self._send(request)

    def _ask(self, path: str, body: dict[str, Any], document: type[_Document]) -> _Document:
        headers = {"content-type": "application/json"}
        return _parse(document, self._call("POST", path, content=_as_json(body), headers=headers))

    def _events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Closing the iterator hangs up, which stops the work."""
        how: dict[str, Any] = {"content": _as_json(body), "headers": {"content-type": "application/json"}}
        with self._reaching(), self._http.stream("POST", path, **how) as reply:
            _raise_for_error(reply)
            rest = b""
            for chunk in reply.iter_bytes():  # `iter_lines` would also split at a line separator in the text.
                *events, rest = (rest + chunk).split(b"\n\n")
                for data in (event.removeprefix(b"data: ") for event in events):
                    if data == b"[DONE]":
                        return
                    if error := (event := orjson.loads(data)).get("error"):
                        raise ClientError(error["message"], error["code"])
                    yield event
            raise _unexpected(reply)

    def _follow(self, job: Job, progress: Progress) -> Job:
        try:
            while job.status == "running":
                progress(job.stage, job.progress)
                job = self._poll(job.job_id)
        except ClientError:
            raise
        except BaseException as interruption:
            interruption.add_note(self._abandon(job.job_id))
            raise
        if job.status == "failed":
            raise ClientError(job.error or "", job.code or "")
        progress(job.stage, job.progress)
        return job

    def _poll(self, job_id: str) -> Job:
        """Outlasts a dropped connection or a busy proxy, since the job does."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            time.sleep(_JOB_POLL_SECONDS)
            try:
                return self.job(job_id)
            except ClientError as error:
                if (error.status or 500) < 500 or time.monotonic() > deadline:
                    raise

    def _abandon(self, job_id: str) -> str:
        """Cancels the job, and says what became of it."""
        try:
            job = self.cancel(job_id)
        except ClientError as error:
            return f"job {job_id} could not be cancelled, and may still finish: {error}"
        if job.network is not None:
            return f"the job finished before it could be stopped, and made network {job.network.network_id}."
        return job.error or f"job {job_id} was asked to stop, and has not yet."

    def _call(self, method: str, path: str, **arguments: Any) -> httpx2.Response:
        return self._send(self._http.build_request(method, path, **arguments))

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        with self._reaching():
            reply = self._http.send(request)
        _raise_for_error(reply)
        return reply

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            why = str(error) or type(error).__name__
            raise Unreachable(f"no reply from {_shown(self._http.base_url)}: {why}", "unreachable") from error


def _raise_for_error(reply: httpx2.Response) -> None:
    if reply.is_success:
        return
    try:
        problem = orjson.loads(reply.read())
        if isinstance(problem.get("error"), dict):  # The text routes answer as their usual clients expect.
            problem = problem["error"]
        message, code = problem.get("error") or problem["message"], problem["code"]
    except (ValueError, KeyError, AttributeError):
        raise _unexpected(reply) from None
    raise ClientError(message, code, reply.status_code, _retry_after(reply))


def _unexpected(reply: httpx2.Response) -> ClientError:
    status = f"{reply.status_code} {reply.reason_phrase}"
    message = (
        f"{_shown(reply.url)} answered {status}, but not as a Narrowcast server does. Check the address."
    )
    return ClientError(message, "unexpected_reply", reply.status_code, _retry_after(reply))


def _retry_after(reply: httpx2.Response) -> float | None:
    seconds = reply.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else None


def _shown(url: httpx2.URL) -> httpx2.URL:
    return url.copy_with(userinfo=b"")


def _base_url(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        parsed = httpx2.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16:
            return parsed
    raise ValueError(f'"{url}" is not a server\'s address, such as http://127.0.0.1:8000.')


def _parse(document: type[_Document], reply: httpx2.Response) -> _Document:
    try:
        return document.model_validate_json(reply.content)
    except ValidationError as error:
        raise _unexpected(reply) from error


def _infer_result(reply: dict[str, Any]) -> InferResult:
    return InferResult(
        network_id=reply["network_id"],
        outputs={
            name: value and decode_value(f'output "{name}"', value, value["dtype"])
            for name, value in reply["outputs"].items()
        },
        timing=Timing.model_validate(reply["timing"]),
        warnings=reply["warnings"],
        _layers=reply.get("layers", []),
    )


def _options_text(options: Options | Mapping[str, Any] | None) -> bytes | None:
    if isinstance(options, Options):
        options = options.model_dump(exclude_unset=True)
    return None if options is None else _as_json(dict(options))


def _naming(name: str | None, replace: bool) -> dict[str, str | None]:
    return {"name": name, "replace": "true" if replace else None}


def _job_path(job_id: str) -> str:
    return f"/jobs/{quote(job_id, safe='')}"


def _as_json(document: object) -> bytes:
    """orjson is faster, but writes NaN and infinity as null, and refuses what the server should judge."""
    with suppress(orjson.JSONEncodeError):
        if b"null" not in (content := dump_json(document)):
            return content
    return json.dumps(document, default=_as_list).encode()


def _as_list(value: object) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON.")
    return value.tolist()


def _network_path(ref: str) -> str:
    return f"/networks/{quote(ref, safe=':', errors='replace')}"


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
