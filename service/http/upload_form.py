"""The form of POST /optimize and POST /compare, streamed to disk part by part."""

import asyncio
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args
from urllib.parse import parse_qsl

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

import engine
from engine.errors import did_you_mean
from service.builds.candidates import DEFAULT_SECONDS, Question, pose_question
from service.builds.uploads import BlobWriter, Upload, data_writer, text_writer, unpack_if_zip
from service.catalog.refs import check_name
from service.errors import MalformedRequest, over_limit, quoted
from service.http.exchange import Exchange
from service.settings import MIB, Settings
from service.storage.records import MODEL_PATH, Blob, Manifest, sample_path
from service.wire.documents import parse_json
from service.wire.schemas import Goal

_REPEATED_PARTS = ("data", "samples", "text")
_FILE_PARTS = ("model", *_REPEATED_PARTS)
_TEXT_PARTS = ("source", "options", "name", "replace")
_COMPARISON_PARTS = ("goal", "seconds", "store")
_EXAMPLE = "as in: curl -F model=@model.onnx -F 'options={\"reduce_fp32_to_bf16\": true}'"


@dataclass
class _Form:
    settings: Settings
    text_parts: tuple[str, ...] = _TEXT_PARTS
    model: Blob | None = None
    data: list[Blob] = field(default_factory=list)
    samples: list[Blob] = field(default_factory=list)
    text: list[Blob] = field(default_factory=list)
    source: str | None = None
    options: engine.Options | None = None
    name: str | None = None
    goal: Goal | None = None
    seconds: float | None = None
    store: bool | None = None
    replace: bool | None = None

    def check_part(self, part: str) -> None:
        if part not in _FILE_PARTS + self.text_parts:
            is_option = part in engine.Options.model_fields
            hint = ' It belongs in the JSON of the part "options".' if is_option else ""
            raise engine.InvalidOptions(
                f"unknown part {quoted(part)}.{hint or did_you_mean(part, _FILE_PARTS + self.text_parts)}"
            )
        if part not in _REPEATED_PARTS and getattr(self, part) is not None:
            hint = ' External data goes in parts called "data".' if part == "model" else ""
            raise engine.InvalidOptions(f'the part "{part}" is given twice.{hint}')

    def add_text(self, part: str, content: bytes) -> None:
        text = content.decode("utf-8-sig", errors="replace").strip()
        if not text:
            return  # Browsers send the fields that were left blank.
        if part == "name":
            self.name = check_name(text)
        elif part == "source":
            self.source = text
        elif part == "goal":
            self.goal = _goal(text)
        elif part == "seconds":
            self.seconds = _seconds(text, self.settings)
        elif part in ("store", "replace"):
            setattr(self, part, _boolean(part, text))
        else:
            try:
                given = parse_json(content, self.settings.max_json_depth, 'the part "options"')
            except MalformedRequest as error:
                raise engine.InvalidOptions(str(error)) from None
            self.options = engine.Options.model_validate(given)


class _MultipartReader:
    """Blocks on the disk, so it is fed from a thread."""

    def __init__(self, boundary: bytes, form: _Form, folder: Path) -> None:
        self.finished = False
        self._form = form
        self._folder = folder
        self._parts = 0
        self._header = [b"", b""]
        self._part = ""
        self._filename = ""
        self._text = bytearray()
        self._writer: BlobWriter | None = None
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._extend_header(0, data[start:end]),
                "on_header_value": lambda data, start, end: self._extend_header(1, data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_content,
                "on_part_data": self._extend_content,
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "finished", True),
            },
        )

    def feed(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            self._parser.write(chunk)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > (limit := self._form.settings.max_upload_files):
            raise over_limit("the number of parts", limit, "max_upload_files")
        self._part, self._filename, self._text = "", "", bytearray()

    def _extend_header(self, half: int, piece: bytes) -> None:
        self._header[half] += piece

    def _end_header(self) -> None:
        (name, value), self._header = self._header, [b"", b""]
        if name.lower() == b"content-disposition":
            parameters = parse_options_header(value)[1]
            self._part = parameters.get(b"name", b"").decode(errors="replace")
            self._filename = parameters.get(b"filename", b"").decode(errors="replace")

    def _begin_content(self) -> None:
        self._form.check_part(self._part)
        if self._part in _FILE_PARTS and self._filename:
            self._writer = self._open_file()

    def _extend_content(self, data: bytes, start: int, end: int) -> None:
        if self._part in self._form.text_parts:
            self._text += data[start:end]
            if len(self._text) > MIB:
                raise engine.TooLarge(f'the part "{self._part}" is over 1 MiB. Is it the right file?')
        elif end > start:
            self._writer = self._writer or self._open_file()
            self._writer.write(memoryview(data)[start:end])

    def _end_part(self) -> None:
        if self._part in self._form.text_parts:
            if self._filename and not self._text.strip():
                raise engine.InvalidOptions(f'the "{self._part}" file {quoted(self._filename)} is empty.')
            self._form.add_text(self._part, bytes(self._text))
        elif self._writer is not None:
            blob, self._writer = self._writer.close(), None
            if self._part == "model":
                self._form.model = blob
            else:
                getattr(self._form, self._part).append(blob)

    def _open_file(self) -> BlobWriter:
        if self._part == "model":
            return BlobWriter(self._folder / MODEL_PATH, self._filename[-255:] or "model")
        if self._part == "samples":
            index = len(self._form.samples)
            return BlobWriter(
                self._folder / sample_path(index), self._filename[-255:] or f"number {index + 1}"
            )
        if not self._filename:
            name = (
                "its path in the model's folder"
                if self._part == "text"
                else "the file name by which the model refers to it"
            )
            raise engine.InvalidModel(f'a "{self._part}" part needs {name}.')
        return (text_writer if self._part == "text" else data_writer)(self._folder, self._filename)


async def read_upload(exchange: Exchange, folder: Path) -> Upload:
    return await _read_form(exchange, _Form(exchange.service.settings), folder)


async def read_comparison(exchange: Exchange, folder: Path) -> tuple[Upload, Question]:
    form = _Form(exchange.service.settings, _TEXT_PARTS + _COMPARISON_PARTS)
    upload = await _read_form(exchange, form, folder)
    if form.store is False and form.name is not None:
        raise engine.InvalidOptions(
            'a winner that is not stored cannot have a "name". Send one or the other.'
        )
    question = pose_question(
        form.options or engine.Options(),
        upload.origin.options if upload.origin else {},
        form.goal or "latency",
        DEFAULT_SECONDS if form.seconds is None else form.seconds,
    )
    return upload, replace(question, stores_winner=form.store is not False)


async def _read_form(exchange: Exchange, form: _Form, folder: Path) -> Upload:
    service = exchange.service
    media_type, parameters = parse_options_header(exchange.header(b"content-type"))
    if media_type.lower() == b"multipart/form-data" and parameters.get(b"boundary"):
        await _read_multipart(exchange, parameters[b"boundary"], form, folder)
    elif (
        media_type.lower() == b"application/x-www-form-urlencoded"
        and exchange.announced_bytes("max_upload_bytes") < MIB
    ):
        _read_urlencoded(await exchange.body(), form)
    else:
        raise MalformedRequest(f"the body must be multipart/form-data with a boundary, {_EXAMPLE}")

    if form.source is not None:
        if form.model or form.data or form.text:
            raise engine.InvalidOptions(
                '"source" stands for a model with its data and folder. Send one or the other.'
            )
        origin = await service.networks.current(form.source)
        files = origin.files.model_copy(update={"samples": form.samples or origin.files.samples})
        options = form.options or engine.Options(**origin.options)
        # How a text is read is a fact about the model, which a change of precision must not lose.
        inherited = {name: value for name, value in origin.options.items() if name in engine.TEXT_OPTIONS}
        options = options.model_copy(
            update={name: inherited[name] for name in inherited.keys() - options.model_fields_set}
        )
        upload = Upload(folder, files, options, form.name, origin)
    else:
        files = Manifest(
            model=_checked_model(form.model, folder), data=form.data, samples=form.samples, text=form.text
        )
        files = await asyncio.to_thread(unpack_if_zip, folder, files, service.settings)
        upload = Upload(folder, files, form.options or engine.Options(), form.name)
    await asyncio.to_thread(engine.check_backends, upload.options)
    return replace(upload, replaces=bool(form.replace))


async def _read_multipart(exchange: Exchange, boundary: bytes, form: _Form, folder: Path) -> None:
    reader = None
    try:
        reader = _MultipartReader(boundary, form, folder)
        pending: list[bytes] = []
        pending_bytes = 0
        async for chunk in exchange.chunks("max_upload_bytes"):
            pending.append(chunk)
            pending_bytes += len(chunk)
            if pending_bytes >= MIB:
                await asyncio.to_thread(reader.feed, pending)
                pending, pending_bytes = [], 0
        await asyncio.to_thread(reader.feed, pending)
    except FormParserError as error:
        raise MalformedRequest(f"the body is not valid multipart/form-data: {error!s:.200}.") from None
    finally:
        if reader is not None:
            reader.close()
    if not reader.finished:
        raise MalformedRequest("the form ends before its closing boundary. Was the upload cut short?")


def _read_urlencoded(body: bytes, form: _Form) -> None:
    """What `curl -d source=emb:1 -d name=emb` sends. It cannot carry files."""
    fields = parse_qsl(body.decode(errors="replace"))
    if not any(part == "source" for part, _ in fields) or any(part in _FILE_PARTS for part, _ in fields):
        raise MalformedRequest(f"a model must be sent as multipart/form-data, {_EXAMPLE}")
    for part, text in fields:
        form.check_part(part)
        form.add_text(part, text.encode())


def _boolean(part: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise engine.InvalidOptions(f'the part "{part}" is {quoted(text)}. Give true or false.')
    return text.lower() == "true"


def _goal(text: str) -> Goal:
    goals: tuple[Goal, ...] = get_args(Goal)
    for goal in goals:
        if goal == text.lower():
            return goal
    raise engine.InvalidOptions(f'the goal {quoted(text)} is unknown. Use "latency" or "memory".')


def _seconds(text: str, settings: Settings) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    most = settings.build_timeout_seconds / 2
    if not 0 <= seconds <= most:
        raise engine.InvalidOptions(
            f'"seconds" is {quoted(text)}. Give a number from 0 to {most:g} '
            "(half of the server's --build-timeout-seconds)."
        )
    return seconds


def _checked_model(model: Blob | None, folder: Path) -> Blob:
    if model is None:
        raise engine.InvalidModel(f'the form has neither a "model" nor a "source". Send one, {_EXAMPLE}')
    if model.size == 0:
        raise engine.InvalidModel(f"the model {quoted(model.name)} is empty: it has 0 bytes.")
    if model.size < 1024:
        text = (folder / MODEL_PATH).read_bytes().decode(errors="replace")
        if text.isprintable() and text.endswith((".onnx", ".tflite", ".zip")):
            raise engine.InvalidModel(
                f'the part "model" holds the text {quoted(text)}, not that file. Send it {_EXAMPLE}'
            )
    return model
