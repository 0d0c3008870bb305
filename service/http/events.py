"""A reply of server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from service.errors import as_problem
from service.http.connection import while_connected
from service.http.exchange import Exchange
from service.http.replies import problem_reply

Emit = Callable[[bytes], None]
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class EventStream(Response):
    """It begins with its first event, so an earlier error gets its own status. A later one is the last event."""

    background = None

    def __init__(self, exchange: Exchange, work: Callable[[Emit], Awaitable[None]]) -> None:
        """`work` may emit from any thread. It never waits for the client, so a slow one holds no cache."""
        self._exchange, self._work = exchange, work
        self._waiting: list[bytes] = []
        self._has_begun = self._has_ended = False
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, sender = asyncio.get_running_loop(), asyncio.create_task(self._send_all(send))

        def emit(data: bytes) -> None:
            self._has_begun = True
            self._waiting.append(b"data: " + data + b"\n\n")
            loop.call_soon_threadsafe(self._news.set)

        try:
            try:
                await while_connected(scope, self._work(emit))
                emit(b"[DONE]")
            except Exception as error:
                if not self._has_begun:
                    raise
                emit(bytes(problem_reply(self._exchange, as_problem(error)).body))
            self._has_ended = True
            await sender
        finally:
            sender.cancel()

    async def _send_all(self, send: Send) -> None:
        await self._news.wait()
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        more = True
        while more:
            await self._news.wait()
            self._news.clear()
            more, count = not self._has_ended, len(self._waiting)
            body = b"".join(self._waiting[:count])
            del self._waiting[:count]
            await send({"type": "http.response.body", "body": body, "more_body": more})
