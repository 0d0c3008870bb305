"""Inference by the Open Inference Protocol."""

import gzip
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from service.errors import MalformedRequest, quoted
from service.http.exchange import CurrentExchange, Exchange
from service.http.openapi import json_body, with_example
from service.http.replies import JSON, BytesReply, errors
from service.http.routes import examples
from service.http.routes.protocol_models import ModelName, ModelVersion, model_version, resolve_model
from service.serving.calls import Call, Outcome
from service.serving.inference import BULKY_BYTES
from service.wire import protocol
from service.wire.protocol_schemas import V2InferReply, V2InferRequest

router = APIRouter(tags=["Open Inference Protocol"])

LATEST_PATH = "/v2/models/{name}/infer"
VERSION_PATH = "/v2/models/{name}/versions/{version}/infer"
_HEADER_LENGTH = b"inference-header-content-length"
_BINARY = "application/octet-stream"
_RAW_REQUEST = V2InferRequest(inputs=[], parameters={"binary_data_output": True})
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": partial(gzip.compress, compresslevel=1),
    "deflate": partial(zlib.compress, level=1),
}


def _documented() -> dict[str, Any]:
    reply = with_example("The outputs; binary ones follow the JSON.", V2InferReply, examples.V2_REPLY)
    reply["content"][_BINARY] = {"schema": {"type": "string", "format": "binary"}}
    return {
        "responses": {200: reply, **errors(400, 404, 413, 422, 504, 507)},
        "openapi_extra": json_body(V2InferRequest, {"json": examples.V2_REQUEST}),
    }


@router.post(LATEST_PATH, **_documented())
async def v2_infer(exchange: CurrentExchange, name: ModelName) -> Response:
    """Run the latest version. With `Inference-Header-Content-Length`, binary tensors follow the JSON."""
    return await _infer(exchange, name, None)


@router.post(VERSION_PATH, **_documented())
async def v2_infer_version(exchange: CurrentExchange, name: ModelName, version: ModelVersion) -> Response:
    """Run one version."""
    return await _infer(exchange, name, version)


async def _infer(exchange: Exchange, name: str, version: str | None) -> Response:
    service = exchange.service
    service.pool.check_capacity((await resolve_model(service, name, version)).record.network_id)
    body = await exchange.body()
    json_bytes = _json_length(exchange, len(body))
    binary = memoryview(b"") if json_bytes is None else memoryview(body)[json_bytes:]
    if json_bytes == 0:
        request = _RAW_REQUEST
        call = Call(decode=partial(protocol.decode_raw_input, binary))
    else:
        request = await exchange.parse(V2InferRequest, body[:json_bytes])
        protocol.refuse_unimplemented(request)
        call = Call(
            decode=lambda _: protocol.decode_inputs(request.inputs, binary),
            outputs=tuple(dict.fromkeys(wanted.name for wanted in request.outputs))
            if request.outputs
            else None,
            timeout_seconds=protocol.timeout_seconds(request.parameters),
        )
    call.bulky, call.crowded = len(body) > BULKY_BYTES, exchange.crowded
    # Again, since the name may have moved on while the body arrived.
    target = await resolve_model(service, name, version)
    exchange.network_id, exchange.model = target.record.network_id, target.name or ""

    def encode(outcome: Outcome) -> Response:
        head = {"model_name": name, "model_version": model_version(target)}
        header, blobs = protocol.encode_reply(head, request, target.record.outputs, outcome)
        return _reply(header, blobs, exchange.header(b"accept-encoding"))

    return await service.inference.run(target.record, call, encode)


def _json_length(exchange: Exchange, body_bytes: int) -> int | None:
    text = exchange.header(_HEADER_LENGTH)
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_bytes):
        raise MalformedRequest(
            f"Inference-Header-Content-Length is {quoted(text)}, but the body has {body_bytes} bytes."
        )
    return int(text)


def _reply(header: bytes, blobs: list[bytes], accept_encoding: str) -> Response:
    content = b"".join([header, *blobs])
    headers = [(_HEADER_LENGTH, b"%d" % len(header))] if blobs else []
    # HTTP libraries list several encodings unasked, so only a lone one is a request. Go's asks for gzip
    # alone, though, and binary tensors barely shrink.
    if (compress := _COMPRESSORS.get(accept_encoding)) and not (blobs and accept_encoding == "gzip"):
        content = compress(content)
        headers.append((b"content-encoding", accept_encoding.encode()))
    return BytesReply(content, (_BINARY if blobs else JSON).encode(), *headers)
