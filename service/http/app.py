"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp

from service import dashboard
from service.core import Service
from service.errors import MalformedRequest, NotFound, as_problem, quoted
from service.http.exchange import SCOPE_KEY
from service.http.gateway import Gateway, InferenceHandler
from service.http.openapi import build_schema
from service.http.replies import problem_reply
from service.http.routes import (
    folders,
    infer,
    networks,
    optimize,
    protocol_infer,
    protocol_models,
    requests,
    status,
    tasks,
    tei,
)
from service.monitoring.logs import JsonLog

# Of the interface, not of the package, so that a release which changes no route leaves the schema alone.
API_VERSION = "1"
_DESCRIPTION = (
    "Upload a model, lower it to fp16, bf16 or integers, serve it, and see which backend ran each "
    'layer in which dtype. Every error is `{"error": "...", "code": "..."}`, except on the routes of tasks, '
    "whose errors have the form that their clients read."
)
_EXPLORER_FILES = f"{dashboard.STATIC_PREFIX}docs"
_INFERENCE_ROUTES: tuple[tuple[str, InferenceHandler], ...] = (
    ("/infer", infer.infer),
    (protocol_infer.LATEST_PATH, protocol_infer.v2_infer),
    (protocol_infer.VERSION_PATH, protocol_infer.v2_infer_version),
    *tasks.INFERENCE_ROUTES,
)


def create_api() -> FastAPI:
    """The routes and their schema, with nothing behind them."""
    app = FastAPIOffline(
        title="Narrowcast",
        version=API_VERSION,
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        static_url=_EXPLORER_FILES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            HTTPException: _routing_error,
            RequestValidationError: _parameter_error,
            Exception: _pass_on,
        },
        lifespan=_lifespan,
    )
    own = (optimize, folders, infer, tasks, tei, requests, networks, status)
    for module in (*own, protocol_infer, protocol_models):
        app.include_router(module.router)
    dashboard.mount(app)
    app.get("/docs", include_in_schema=False)(_explorer)
    app.openapi = cache(lambda: build_schema(app))  # type: ignore[method-assign]
    return app


def create_app(service: Service, request_log: JsonLog | None = None) -> ASGIApp:
    api = create_api()
    api.state.service = service
    return Gateway(api, service, _INFERENCE_ROUTES, request_log)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    await app.state.service.start()
    try:
        yield
    finally:
        await app.state.service.close()


async def _explorer() -> Response:
    """Every address is relative, so that the page works under a proxy's path prefix."""
    files = _EXPLORER_FILES.removeprefix("/")
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Narrowcast API",
        swagger_js_url=f"{files}/swagger-ui-bundle.js",
        swagger_css_url=f"{files}/swagger-ui.css",
        swagger_favicon_url="favicon.ico",
        # Without this, the page sends the schema's address to a validator.
        swagger_ui_parameters={"validatorUrl": None},
    )


async def _pass_on(request: Request, error: Exception) -> Response:
    """To the gateway, before Starlette can answer with a plain-text 500."""
    raise error


async def _routing_error(request: Request, error: HTTPException) -> Response:
    path = quoted(request.scope["path"])
    if error.status_code == 405:
        allowed = ", ".join(_methods_of(request))
        fault: Exception = MalformedRequest(f"{path} does not take {request.method}. Use {allowed}.")
        return problem_reply(request.scope[SCOPE_KEY], as_problem(fault), 405, {"allow": allowed})
    raise NotFound(f"there is no route {path}. /docs lists them.")


def _methods_of(request: Request) -> list[str]:
    """Starlette names only those of the first route that has the path."""
    matches = (
        method
        for method in ("DELETE", "GET", "POST")
        for route in request.app.routes
        if route.matches({**request.scope, "method": method})[0] == Match.FULL
    )
    return list(dict.fromkeys(matches)) or ["GET"]


async def _parameter_error(request: Request, error: RequestValidationError) -> Response:
    faults = (f'the parameter "{fault["loc"][-1]}" is wrong: {fault["msg"]}.' for fault in error.errors())
    raise MalformedRequest(" ".join(faults))
