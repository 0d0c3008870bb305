"""Requests for a network, as JSON that POST /infer takes: made up, an uploaded sample, or from a NumPy file."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Response

from service.errors import NotFound, over_limit
from service.http.exchange import CurrentExchange, CurrentService
from service.http.replies import JSON, errors
from service.http.routes.networks import Ref
from service.storage.records import Record, text_suffix
from service.storage.threads import in_store_thread
from service.wire.documents import dump_json
from service.wire.numpy_files import Arrays, as_json_inputs, read_bounded
from service.wire.schemas import FilledRequest

router = APIRouter(tags=["Inference"])

_NUMPY_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.get(
    "/networks/{ref}/request.json", response_model=FilledRequest, responses=errors(404, 413, 422, 507)
)
async def get_request(service: CurrentService, ref: Ref) -> Response:
    """A made-up request that the network accepts. It holds nothing of the uploaded samples."""
    record = (await service.networks.resolve(ref)).record
    example = await service.networks.example_inputs(record)
    if example is None:
        raise NotFound("no request could be made up for this network.")
    return await _reply(ref, record, "the request", lambda: example)


@router.post(
    "/networks/{ref}/request.json",
    response_model=FilledRequest,
    responses=errors(400, 404, 413, 422),
    openapi_extra={"requestBody": {"required": True, "content": _NUMPY_FILE}},
)
async def convert_request(exchange: CurrentExchange, ref: Ref) -> Response:
    """The request that an .npz or .npy file stands for. Nothing is run or kept."""
    service = exchange.service
    record = (await service.networks.resolve(ref)).record
    read = partial(read_bounded, await exchange.body(), "the file", service.settings.max_body_bytes)
    return await _reply(ref, record, "the file", read)


@router.get(
    "/networks/{ref}/samples/{index}", response_model=FilledRequest, responses=errors(400, 404, 413, 422, 507)
)
async def get_sample(
    service: CurrentService, ref: Ref, index: Annotated[int, Path(ge=0, examples=[0])]
) -> Response:
    """An uploaded sample as a request. The first is number 0."""
    record = (await service.networks.resolve(ref)).record
    samples, limit = record.files.samples, service.settings.max_body_bytes
    if index >= len(samples):
        raise NotFound(f"there is no sample {index}: the network has {len(samples)}, counted from 0.")
    if text_suffix(samples[index]) or (record.modality == "image" and ".np" not in samples[index].name):
        raise NotFound(f"sample {index} is a file of texts, a table or an image. It is in samples.zip.")
    if samples[index].size > limit:
        raise over_limit("the sample's size in bytes", limit, "max_body_bytes")
    folder = service.admission.open_folder()
    try:
        path = await in_store_thread(service.store.fetch_sample, record, index, folder)
        return await _reply(
            ref, record, "the sample", lambda: read_bounded(path.read_bytes(), "the sample", limit)
        )
    finally:
        await service.admission.close_folder(folder)


async def _reply(ref: str, record: Record, label: str, read: Callable[[], Arrays]) -> Response:
    def encode() -> bytes:
        return dump_json({"network": ref, "inputs": as_json_inputs(read(), record.inputs, label)})

    return Response(await asyncio.to_thread(encode), media_type=JSON)
