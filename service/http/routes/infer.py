from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from service.http.exchange import CurrentExchange
from service.http.openapi import json_body, with_example
from service.http.replies import JSON, BytesReply, errors
from service.http.routes import examples
from service.serving.calls import Call, Outcome
from service.serving.inference import BULKY_BYTES
from service.storage.records import Record
from service.wire.documents import dump_json
from service.wire.schemas import InferReply, InferRequest
from service.wire.values import declared_dtypes, decode_inputs, encode_value

router = APIRouter(tags=["Inference"])


@router.post(
    "/infer",
    responses={
        200: with_example("The outputs, and the layers that ran.", InferReply, examples.INFER_REPLY),
        **errors(400, 404, 413, 422, 504, 507),
    },
    openapi_extra=json_body(InferRequest, examples.INFER_REQUESTS),
)
async def infer(exchange: CurrentExchange) -> Response:
    """Run a network. The body is read as JSON whatever its Content-Type."""
    service = exchange.service
    body = await exchange.body()
    request = await exchange.parse(InferRequest, body)
    call = Call(
        decode=partial(decode_inputs, request.inputs),
        bulky=len(body) > BULKY_BYTES,
        crowded=exchange.crowded,
        outputs=tuple(dict.fromkeys(request.outputs)) if request.outputs else None,
        profile=request.profile,
        debug=request.debug,
        timeout_seconds=request.timeout_ms and request.timeout_ms / 1000,
    )
    record = await exchange.resolve(request.network)
    reply = await service.inference.run(record, call, partial(_encode, record, request))
    return BytesReply(reply, JSON.encode())


def _encode(record: Record, request: InferRequest, outcome: Outcome) -> bytes:
    declared = declared_dtypes(record.outputs)
    as_base64 = request.encoding == "base64"
    reply: dict[str, Any] = {
        "network_id": record.network_id,
        "outputs": {
            name: encode_value(name, value, declared[name], as_base64, outcome.warnings)
            for name, value in outcome.outputs.items()
        },
    }
    if request.profile or request.debug:
        reply["layers"] = _measured_layers(request, outcome)
    elif request.layers:
        reply["layers"] = outcome.layers.brief_json
    reply["timing"] = outcome.timing()
    reply["warnings"] = outcome.warnings
    return dump_json(reply)


def _measured_layers(request: InferRequest, outcome: Outcome) -> list[dict[str, Any]]:
    wanted = ("ms",) * request.profile + ("min", "max", "non_finite") * request.debug
    layers = outcome.layers.brief()
    for layer in layers:
        measured = outcome.measurements.get(layer["name"])
        layer.update({key: getattr(measured, key, None) for key in wanted})
    return layers
