import asyncio
import pathlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from service.catalog.refs import check_name
from service.core import Service
from service.http.exchange import CurrentExchange, CurrentService
from service.http.openapi import json_body, with_example
from service.http.redaction import redacted_graph, redacted_network, redacted_page
from service.http.replies import errors
from service.http.routes import examples
from service.settings import MIB
from service.wire.schemas import Network, NetworkPage, Publication

router = APIRouter(tags=["Networks"])

Ref = Annotated[
    str, Path(description="An id, a name (its latest version) or `name:version`.", examples=["iris"])
]
Retire = Annotated[
    tuple[str, ...],
    Query(description="With an id: versions to retire with it. If any other points to it, nothing changes."),
]
Replace = Annotated[bool, Query(description="Lets a name fall back to another task or another vector space.")]
_BUILD_ERRORS = errors(404, 413, 422, 507)
_DOT = "text/vnd.graphviz"
_MODEL_TYPES = {".onnx": "application/octet-stream", ".zip": "application/zip"}


@router.get("/networks", responses=errors(400))
async def list_networks(
    exchange: CurrentExchange,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    cursor: Annotated[str, Query(pattern="^([0-9a-f]{36})?$", description="A page's `next`.")] = "",
) -> NetworkPage:
    """The stored networks, without their layers."""
    page = await exchange.service.networks.page(limit, cursor)
    return page if exchange.has_full_key else redacted_page(page)


@router.get(
    "/networks/{ref}",
    responses={200: with_example("The network.", Network, examples.NETWORK), **_BUILD_ERRORS},
)
async def get_network(exchange: CurrentExchange, ref: Ref) -> Network:
    """One network with its layers. If this server's cache lacks it, it is built again first."""
    network = await exchange.service.networks.describe(ref)
    return network if exchange.has_full_key else await asyncio.to_thread(redacted_network, network)


@router.post(
    "/networks/{ref}/publish",
    responses={
        200: with_example("The network.", Network, examples.NETWORK),
        **errors(400, 409),
        **_BUILD_ERRORS,
    },
    openapi_extra=json_body(Publication, {"iris": {"name": "iris"}}),
)
async def publish_network(exchange: CurrentExchange, ref: Ref) -> Network:
    """Make a stored network a name's next version, unless it is the latest already."""
    service = exchange.service
    asked = await exchange.parse(Publication, await exchange.body())
    network = await service.networks.publish(ref, check_name(asked.name), asked.replace)
    service.rollover.release(asked.name)
    exchange.network_id = network.network_id
    return network


@router.delete("/networks/{ref}", status_code=204, responses=errors(400, 404, 409, 507))
async def delete_network(
    service: CurrentService, ref: Ref, retire: Retire = (), replace: Replace = False
) -> None:
    """Retire `name:version` or all of `name`; or remove an id to which no version points."""
    await service.networks.delete(ref, retire, replace)


@router.get(
    "/networks/{ref}/graph.dot",
    response_class=Response,
    responses={200: {"content": {_DOT: {"schema": {"type": "string"}}}}, **_BUILD_ERRORS},
)
async def get_graph(exchange: CurrentExchange, ref: Ref) -> Response:
    """The optimized graph, for Graphviz."""
    service = exchange.service
    network = await service.pool.load((await service.networks.resolve(ref)).record)
    dot = await asyncio.to_thread(network.to_dot)
    return Response(dot if exchange.has_full_key else redacted_graph(dot), media_type=_DOT)


@router.get(
    "/networks/{ref}/model.onnx",
    response_class=Response,
    responses={
        200: {
            "content": {
                kind: {"schema": {"type": "string", "format": "binary"}} for kind in _MODEL_TYPES.values()
            }
        },
        **_BUILD_ERRORS,
    },
)
async def get_model(service: CurrentService, ref: Ref) -> Response:
    """The optimized graph as standard ONNX; over 2 GB, a zip of it and its external data."""
    return await _download(service, partial(service.networks.export, ref))


@router.get(
    "/networks/{ref}/samples.zip",
    response_class=Response,
    responses={
        200: {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}},
        **errors(404, 507),
    },
)
async def get_samples(service: CurrentService, ref: Ref) -> Response:
    """The samples as they were uploaded, in order. The zip is empty if there were none."""
    return await _download(service, partial(service.networks.export_samples, ref))


async def _download(service: Service, write: Callable[[pathlib.Path], Awaitable[pathlib.Path]]) -> Response:
    folder = service.admission.open_folder()
    try:
        path = await write(folder)
        size, file = path.stat().st_size, path.open("rb")
    finally:
        await service.admission.close_folder(folder)  # The open file outlives its name.
    headers = {"content-length": str(size), "content-disposition": f'attachment; filename="{path.name}"'}
    return _FileReply(file, headers, _MODEL_TYPES[path.suffix])


class _FileReply(StreamingResponse):
    """Closes its file however the download ends."""

    def __init__(self, file: BinaryIO, headers: dict[str, str], media_type: str) -> None:
        super().__init__(iter(lambda: file.read(MIB), b""), headers=headers, media_type=media_type)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)
