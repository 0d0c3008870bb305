"""Replies, and the one place where an error code gets its HTTP status."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from service.errors import INTERNAL_ERROR, Problem
from service.http.connection import BODY_FOLLOWS
from service.http.dialects import DIALECTS
from service.http.exchange import Exchange
from service.wire.task_schemas import CohereProblem, OpenAiError, OpenAiProblem, TeiProblem

STATUS_BY_CODE = {
    "malformed_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "in_use": 409,
    "meaning_changed": 409,
    "too_large": 413,
    "conflicting_precision": 422,
    "invalid_options": 422,
    "no_backend": 422,
    "invalid_model": 422,
    "unsupported_layer": 422,
    "invalid_input": 422,
    "build_failed": 422,
    "client_gone": 499,
    INTERNAL_ERROR: 500,
    "overloaded": 503,
    "store_unavailable": 503,
    "deadline_exceeded": 504,
    "storage_full": 507,
}
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
JSON = "application/json"
PROBLEMS: dict[str, type[BaseModel]] = {"openai": OpenAiProblem, "cohere": CohereProblem, "tei": TeiProblem}


class BytesReply(Response):
    """For inference, where even Starlette's way of preparing headers shows."""

    background = None

    def __init__(self, body: bytes, media_type: bytes, *headers: tuple[bytes, bytes]) -> None:
        self.status_code = 200
        self.body = body
        self.raw_headers = [(b"content-length", b"%d" % len(body)), (b"content-type", media_type), *headers]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[BODY_FOLLOWS] = True
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body})


def document_reply(
    document: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(document.model_dump_json(), status, headers, JSON)


def problem_reply(
    exchange: Exchange, problem: Problem, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    exchange.error_code = problem.code
    status = status or STATUS_BY_CODE[problem.code]
    document = _as_its_clients_read_it(problem, status, exchange.path)
    return document_reply(document, status, {**_HEADERS_BY_STATUS.get(status, {}), **(headers or {})})


def _as_its_clients_read_it(problem: Problem, status: int, path: str) -> BaseModel:
    dialect = DIALECTS.get(path) or (
        "tei" if path == "/info" else "openai" if path.startswith("/v1/") else None
    )
    if dialect == "cohere":
        return CohereProblem(message=problem.error, code=problem.code)
    if dialect == "tei":
        error_type: Any = "Validation" if status < 500 else "Overloaded" if status == 503 else "Backend"
        return TeiProblem(error=problem.error, error_type=error_type, code=problem.code)
    if dialect == "openai":
        kind = "invalid_request_error" if status < 500 else "server_error"
        return OpenAiProblem(error=OpenAiError(message=problem.error, type=kind, code=problem.code))
    return problem


def errors(*statuses: int, model: type[BaseModel] = Problem) -> dict[int | str, dict[str, Any]]:
    """For the schema: these, and the statuses that every route behind a key can give."""
    return {
        status: {
            "model": model,
            "description": ", ".join(f"`{code}`" for code, its in STATUS_BY_CODE.items() if its == status),
        }
        for status in sorted({401, 403, 503, *statuses})
    }
