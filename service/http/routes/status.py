from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from service.errors import Problem
from service.http.exchange import CurrentExchange, CurrentService
from service.http.health import health
from service.http.replies import document_reply, errors, problem_reply
from service.wire.schemas import BackendList, Health, Liveness, Readiness

router = APIRouter(tags=["Status"])


class NotLive(Problem, Liveness):
    """An error, which also reads as a liveness document."""


class NotReady(Problem, Readiness):
    """An error, which also reads as a readiness document."""


@router.get("/backends", responses=errors())
async def list_backends(service: CurrentService) -> BackendList:
    """Each backend, and why it is unavailable if it is."""
    return BackendList(backends=await service.backends())


@router.get("/health", responses=errors())
async def get_health(exchange: CurrentExchange) -> Health:
    """Status, traffic, queues, builds, cache and memory, for people and dashboards."""
    return await health(exchange.service, may_manage=exchange.has_full_key)


_NOT_LIVE = {"model": NotLive, "description": "The server needs a restart."}
_NOT_READY = {"model": NotReady, "description": "Preloading, shutting down, or in need of a restart."}
_NEEDS_RESTART = "the server needs a restart; GET /health says why."


@router.get("/health/live", response_model=Liveness, responses={503: _NOT_LIVE})
@router.get("/v2/health/live", response_model=Liveness, responses={503: _NOT_LIVE}, operation_id="v2_live")
async def live(exchange: CurrentExchange) -> Response:
    """200 unless the server needs a restart: a run goes on long after it was told to stop, or a GPU is lost."""
    if exchange.service.fatal_problems:
        return problem_reply(exchange, NotLive(live=False, error=_NEEDS_RESTART, code="overloaded"))
    return document_reply(Liveness(live=True))


@router.get("/health/ready", response_model=Readiness, responses={503: _NOT_READY})
@router.get(
    "/v2/health/ready", response_model=Readiness, responses={503: _NOT_READY}, operation_id="v2_ready"
)
async def ready(exchange: CurrentExchange) -> Response:
    """200 once every preloaded network is loaded, until the server begins to shut down."""
    if exchange.service.ready:
        return document_reply(Readiness(ready=True))
    if exchange.service.draining:
        why = "the server is shutting down."
    elif exchange.service.preloading:
        why = "the server is loading its networks; GET /health says which."
    else:
        why = _NEEDS_RESTART
    return problem_reply(exchange, NotReady(ready=False, error=why, code="overloaded"))


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}, **errors()},
)
async def get_metrics(service: CurrentService) -> Response:
    """Prometheus metrics."""
    status = await health(service)
    schedulers = [slot.scheduler for slot in service.pool.loaded().values() if slot.scheduler]
    layers = [layer for scheduler in schedulers for layer in scheduler.network.layers]
    return Response(service.metrics.render(status, layers), media_type=CONTENT_TYPE_PLAIN_0_0_4)
