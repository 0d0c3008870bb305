"""One request as the routes see it: its headers, the service, and a body that is read within limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.types import Receive, Scope

from service.core import Service
from service.errors import ClientGone, MalformedRequest, over_limit, quoted
from service.http.access import Access, Role
from service.http.connection import BODY_ARRIVED, CROWDED, while_connected
from service.serving.inference import BULKY_BYTES
from service.storage.records import Record
from service.wire.documents import Model, parse_object, parse_request
from service.wire.pacing import Spool

SCOPE_KEY = "narrowcast.exchange"
_INFLATE_STEP_BYTES = 1 << 20
Parsed = TypeVar("Parsed")


class Exchange:
    __slots__ = (
        "_receive",
        "_scope",
        "error_code",
        "headers",
        "held_bytes",
        "model",
        "network_id",
        "service",
    )

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service = service
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.held_bytes = 0
        self.network_id: str | None = None
        self.model = ""
        """The published name that was asked for."""
        self.error_code: str | None = None
        self._scope = scope
        self._receive = receive

    @property
    def crowded(self) -> bool:
        return bool(self._scope.get(CROWDED))

    @property
    def path(self) -> str:
        return str(self._scope["path"])

    @property
    def has_full_key(self) -> bool:
        return Access(self.service.settings).role_of(self.headers.get(b"authorization", b"")) == Role.FULL

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def announced_bytes(self, setting: str) -> int:
        """Content-Length, or 0 without one. It must be within the named setting."""
        length = int(self.headers.get(b"content-length", 0))
        if length > (limit := getattr(self.service.settings, setting)):
            raise over_limit(f"a body of {length:,} bytes", limit, setting)
        return length

    async def body(self, setting: str = "max_body_bytes") -> bytes:
        """The whole body, inflated. It counts against the server's buffer until the reply is sent."""
        announced = self.announced_bytes(setting)
        if announced and BODY_ARRIVED in self._scope and b"content-encoding" not in self.headers:
            # The usual case, which needs no timer and no counting.
            return self._held((await self._receive()).get("body", b""))
        self.service.admission.check_bytes(announced)
        is_exact = announced and b"content-encoding" not in self.headers
        body = Spool(announced if is_exact else getattr(self.service.settings, setting))
        async for chunk in self.chunks(setting):
            body.write(self._held(chunk))
        return body.finish()

    async def parse(self, model: type[Model], text: bytes) -> Model:
        """A JSON request, within the server's limits. Its large tensors are left for `service.wire.tensors`."""
        settings = self.service.settings
        parse = partial(parse_request, model, text, settings.max_json_depth, settings.max_json_values)
        return await parse_body(parse, len(text))

    async def parse_object(self, text: bytes) -> dict[str, Any]:
        settings = self.service.settings
        return await parse_body(
            partial(parse_object, text, settings.max_json_depth, settings.max_json_values), len(text)
        )

    async def resolve(self, ref: str) -> Record:
        """What should answer this request. The log and the metrics get to know it."""
        target = await self.service.rollover.resolve(ref)
        self.network_id, self.model = target.record.network_id, target.name or ""
        return target.record

    async def chunks(self, setting: str) -> AsyncIterator[bytes]:
        """The body as it arrives, inflated, up to the number of bytes in the named setting."""
        limit = getattr(self.service.settings, setting)
        inflater = _inflater(self.header(b"content-encoding"))
        received = inflated = 0
        more = True
        while more:
            chunk, more = await self._next_chunk()
            received += len(chunk)
            if received > limit:
                raise over_limit("the body's size in bytes", limit, setting)
            if inflater is None:
                yield chunk
                continue
            for piece in inflater.feed(chunk, last=not more):
                inflated += len(piece)
                if inflated > limit:
                    raise over_limit("the body's inflated size in bytes", limit, setting)
                yield piece
                await asyncio.sleep(0)

    async def while_connected(self, work: Awaitable[Parsed]) -> Parsed:
        return await while_connected(self._scope, work)

    async def check_connected(self) -> None:
        """Only for a request whose body has been read."""
        if await Request(self._scope, self._receive).is_disconnected():
            raise ClientGone("the client hung up before its reply.")

    def _held(self, chunk: bytes) -> bytes:
        self.service.admission.hold_bytes(len(chunk))
        self.held_bytes += len(chunk)
        return chunk

    async def _next_chunk(self) -> tuple[bytes, bool]:
        patience = self.service.settings.stall_timeout_seconds
        try:
            async with asyncio.timeout(patience):
                message = await self._receive()
        except TimeoutError:
            raise MalformedRequest(
                f"the body stalled for {patience:g} seconds (the server's --stall-timeout-seconds)."
            ) from None
        if message["type"] != "http.request":
            raise MalformedRequest("the client went away before the end of its body.")
        return message.get("body", b""), message.get("more_body", False)


class _Inflater:
    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With a gzip or a zlib header.

    def feed(self, chunk: bytes, last: bool) -> Iterator[bytes]:
        try:
            while True:
                if self._stream.eof and chunk:  # gzip allows several members in a row.
                    self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
                piece = self._stream.decompress(chunk, _INFLATE_STEP_BYTES)
                chunk = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                if not piece and not chunk:
                    break
                yield piece
        except zlib.error as error:
            raise MalformedRequest(
                f"Content-Encoding says {self._encoding}, but the body is not: {error}."
            ) from None
        if last and not self._stream.eof:
            raise MalformedRequest(f"the body ends in the middle of its {self._encoding} stream.")


def _inflater(encoding: str) -> _Inflater | None:
    encoding = encoding.lower()
    if encoding in ("", "identity"):
        return None
    if encoding in ("gzip", "x-gzip", "deflate"):
        return _Inflater(encoding)
    raise MalformedRequest(
        f"Content-Encoding {quoted(encoding)} is not supported. Use gzip, deflate or none."
    )


async def parse_body(parse: Callable[[], Parsed], size: int) -> Parsed:
    return await asyncio.to_thread(parse) if size > BULKY_BYTES else parse()


async def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.scope[SCOPE_KEY]
    return exchange


async def _service(request: Request) -> Service:
    return (await _exchange(request)).service


CurrentExchange = Annotated[Exchange, Depends(_exchange)]
CurrentService = Annotated[Service, Depends(_service)]
