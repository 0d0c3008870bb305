"""What happens around every request: its id, access, admission, the error shape, metrics and the log."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from time import perf_counter

from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.errors import InvalidInput
from service.core import Service
from service.errors import MalformedRequest, as_problem
from service.http.access import PROBES, Access
from service.http.connection import while_connected
from service.http.exchange import SCOPE_KEY, Exchange
from service.http.replies import problem_reply
from service.monitoring import logs
from service.serving.calls import caller

InferenceHandler = Callable[..., Awaitable[Response]]

_REQUEST_ID = re.compile(rb"[A-Za-z0-9._:/+=-]{1,128}")
_MONITORING = PROBES | {"/health", "/metrics"}


class Gateway:
    """Wraps the FastAPI application.

    It calls the inference handlers itself, with the exchange and the path's parameters: FastAPI's routing
    and dependency solving would take longer than a small network does.
    """

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        inference_routes: Sequence[tuple[str, InferenceHandler]],
        request_log: logs.JsonLog | None,
    ) -> None:
        self._app = app
        self._service = service
        self._access = Access(service.settings)
        self._plain = {path: handler for path, handler in inference_routes if "{" not in path}
        self._inference = [
            (compile_path(path)[0], path, handler) for path, handler in inference_routes if "{" in path
        ]
        self._request_log = request_log
        self._id_prefix = secrets.token_hex(6)
        self._id_counter = itertools.count(1)
        # `labels` checks its arguments and takes a lock, which shows in the time of a small request.
        self._requests = cache(service.metrics.requests.labels)
        self._request_seconds = cache(service.metrics.request_seconds.labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = perf_counter()
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # A copy, so that uvicorn still drops the body.
        method, path, admission = scope["method"], scope["path"], self._service.admission
        exchange = scope[SCOPE_KEY] = Exchange(self._service, scope, receive)
        request_id = self._request_id(exchange)
        route, handler, parameters = self._match_inference(method, path)
        added_headers = [(b"x-request-id", request_id.encode())]
        if method == "GET":  # Only what a browser can be sent to could be taken for a page.
            added_headers.append((b"x-content-type-options", b"nosniff"))
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added_headers]
            await send(message)

        counted = path not in _MONITORING
        admission.requests += counted
        context = logs.request_id.set(request_id)
        caller.set((exchange.headers.get(b"authorization"), (scope.get("client") or "-")[0]))
        try:
            self._access.check(method, path, exchange.headers)
            if counted:
                admission.check_requests()
            reply = await while_connected(scope, handler(exchange, **parameters)) if handler else self._app
            await reply(scope, receive, send_with_id)
        except Exception as error:
            if status:
                raise
            if isinstance(error, InvalidInput) and path.startswith(("/v1/", "/v2/")):
                error = MalformedRequest(str(error))
            await problem_reply(exchange, as_problem(error))(scope, receive, send_with_id)
        finally:
            logs.request_id.reset(context)
            admission.requests -= counted
            admission.release_bytes(exchange.held_bytes)
            # The loop sends the reply only when this returns, so the bookkeeping comes after that.
            asyncio.get_running_loop().call_soon(
                self._account, scope, request_id, route, status, perf_counter() - started
            )

    def _account(
        self, scope: Scope, request_id: str, inference_route: str | None, status: int, seconds: float
    ) -> None:
        exchange: Exchange = scope.pop(SCOPE_KEY)
        if inference_route:
            self._service.traffic.record(seconds, succeeded=status == 200)
        route: str = inference_route or getattr(scope.get("route"), "path", "other")
        self._requests(route, exchange.error_code or "ok", exchange.model).inc()
        self._request_seconds(route, exchange.model).observe(seconds)
        if self._request_log and (status != 200 or scope["path"] not in _MONITORING):
            fields = {
                "request_id": request_id,
                "method": scope["method"],
                "path": scope["path"][:200],
                "status": status,
                "ms": round(seconds * 1e3, 3),
                "code": exchange.error_code,
                "network_id": exchange.network_id,
            }
            self._request_log.add("info", "request", fields)

    def _match_inference(
        self, method: str, path: str
    ) -> tuple[str | None, InferenceHandler | None, dict[str, str]]:
        if method == "POST":
            if plain := self._plain.get(path):
                return path, plain, {}
            for pattern, route, handler in self._inference:
                if match := pattern.match(path):
                    return route, handler, match.groupdict()
        return None, None, {}

    def _request_id(self, exchange: Exchange) -> str:
        given = exchange.headers.get(b"x-request-id")
        if given and _REQUEST_ID.fullmatch(given):
            return given.decode()
        return f"{self._id_prefix}-{next(self._id_counter)}"
