"""uvicorn's HTTP/1.1 connection, with limits on what happens before a request reaches the application."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.errors import ClientGone, MalformedRequest, as_problem

MAX_HEADER_BYTES = 64 << 10
BODY_ARRIVED = "narrowcast.body_arrived"
"""In a request's scope once one `receive` will give all the rest of its body."""
CROWDED = "narrowcast.crowded"
"""In a request's scope: whether other requests were in progress when it arrived."""
BODY_FOLLOWS = "narrowcast.body_follows"
"""Set in a request's scope by a reply that sends its whole body straight after its head."""
_CANCELLED_ON_HANG_UP = "narrowcast.cancelled_on_hang_up"
Result = TypeVar("Result")


async def while_connected(scope: Scope, work: Awaitable[Result]) -> Result:
    """Cancels `work` if the request's client hangs up."""
    task, watched = asyncio.current_task(), scope.get(_CANCELLED_ON_HANG_UP, set())
    assert task is not None
    watched.add(task)
    try:
        return await work
    except asyncio.CancelledError:
        if task in watched:  # The server is shutting down.
            raise
        task.uncancel()
        raise ClientGone("the client hung up before its reply.") from None
    finally:
        watched.discard(task)


class _OneWrite:
    """A transport that sends a head with its body. Each write is a system call that holds Python's lock."""

    def __init__(self, transport: asyncio.Transport, scope: Scope) -> None:
        self._transport, self._scope = transport, scope
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._scope.pop(BODY_FOLLOWS, False):
            self._head = data
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    _header_bytes: int | None = None
    """Received so far of an unfinished head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watched: set[asyncio.Task[Any]] = set()
        self._close_if_silent()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        while self._watched:
            self._watched.pop().cancel()

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"its headers are over {MAX_HEADER_BYTES:,} bytes.")
        if self.cycle is None or self.cycle.response_complete:
            self._close_if_silent()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        cast(Scope, self.scope)[_CANCELLED_ON_HANG_UP] = self._watched
        super().on_headers_complete()
        if self.cycle and self.cycle.scope is self.scope:
            self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport, cast(Scope, self.scope)))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        scope = cast(Scope, self.scope)
        scope[BODY_ARRIVED], scope[CROWDED] = True, len(self.tasks) > 1
        if not self.pipeline:
            self.flow.resume_reading()  # A large body pauses it, and a paused socket shows no hang-up.

    def send_400_response(self, msg: str) -> None:
        body = as_problem(MalformedRequest(f"the request cannot be read: {msg}")).model_dump_json().encode()
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
        self.transport.close()

    def _close_if_silent(self) -> None:
        # uvicorn starts this timer only after a reply, and any byte stops it for good.
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
