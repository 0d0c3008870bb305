"""The routes that start work on an upload, and those that follow and stop it."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response

from engine import Options
from service.builds.candidates import DEFAULT_SECONDS
from service.builds.processes import ignore_progress
from service.catalog.refs import NAME_PATTERN
from service.http.accepted import Work, accept
from service.http.exchange import CurrentExchange, CurrentService
from service.http.openapi import schema_of, with_example
from service.http.redaction import redacted_job
from service.http.replies import JSON, document_reply, errors
from service.http.routes import examples
from service.http.upload_form import read_comparison, read_upload
from service.wire.schemas import Comparison, Job, Network

router = APIRouter(tags=["Networks"])

Prefer = Annotated[str, Header(description="`respond-async` gives 202 and a job to poll.")]

_FILE = {"type": "string", "format": "binary"}
# Without a default, the API explorer fills a list in with the word "string", and sends that.
_FILES = {"type": "array", "items": _FILE, "default": []}
_PARTS: dict[str, Any] = {
    "model": _FILE
    | {"description": "An ONNX or TFLite file, or a zip of an ONNX file and its external data."},
    "data": _FILES | {"description": "External data, named as the model names it."},
    "text": _FILES
    | {"description": "The files of the model's folder, such as `tokenizer.json`, under their paths in it."},
    "source": {
        "type": "string",
        "default": "",
        "description": "Instead of `model`: a network whose upload is used again, and its `options` and "
        "`samples` unless they are given.",
    },
    "options": schema_of(Options) | {"example": {"reduce_fp32_to_bf16": True}},
    "samples": _FILES
    | {
        "description": "Each an .npz of one realistic request, or an .npy for a model with one input. "
        "Also a .csv or .tsv table. With `text`, also a .txt or .jsonl file of texts, or an image."
    },
    "name": {
        "type": "string",
        "pattern": f"^{NAME_PATTERN}$",
        "examples": ["iris"],
        "description": "Publishes the network as this name's next version.",
    },
    "replace": {
        "type": "boolean",
        "default": False,
        "description": "Lets the name move to a network with another task or another vector space.",
    },
}
_COMPARISON_PARTS = _PARTS | {
    "options": schema_of(Options) | {"example": {"max_error": 0.01}},
    "goal": {"type": "string", "enum": ["latency", "memory"], "default": "latency"},
    "seconds": {
        "type": "number",
        "minimum": 0,
        "default": DEFAULT_SECONDS,
        "description": "How long the candidates are timed for.",
    },
    "store": {
        "type": "boolean",
        "default": True,
        "description": "With false, the winner is only described, and the comparison leaves nothing behind.",
    },
}
_JOB_BEGUN = with_example("A job has begun; `Location` points to it.", Job, examples.JOB)


def _form(parts: dict[str, Any]) -> dict[str, Any]:
    form = {
        "schema": {"type": "object", "properties": parts, "additionalProperties": False},
        "encoding": {"options": {"contentType": JSON}},
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}


@router.post(
    "/optimize",
    status_code=201,
    response_model=Network,
    responses={
        200: {"model": Network, "description": "The same upload and options were built before."},
        201: with_example("Built.", Network, examples.NETWORK),
        202: _JOB_BEGUN,
        **errors(400, 404, 409, 413, 422, 507),
    },
    openapi_extra=_form(_PARTS),
)
async def optimize(exchange: CurrentExchange, prefer: Prefer = "") -> Response:
    """Upload a model, lower it, place its layers, and keep the result."""

    async def read(folder: Path) -> Work[Network]:
        return partial(exchange.service.networks.optimize, await read_upload(exchange, folder))

    work = await accept(exchange, read)
    if "respond-async" in prefer.lower():
        return await work.as_job()
    # This goes on if the client leaves, so that one who timed out finds the network on trying again.
    network = await work.run(ignore_progress)
    return document_reply(
        network, 200 if network.cached else 201, {"location": f"/networks/{network.network_id}"}
    )


@router.post(
    "/compare",
    response_model=Comparison,
    responses={202: _JOB_BEGUN, **errors(400, 404, 409, 413, 422, 507)},
    openapi_extra=_form(_COMPARISON_PARTS),
)
async def compare(exchange: CurrentExchange, prefer: Prefer = "") -> Response:
    """Build a model at each precision, time them, and keep the best within the budget, `options.max_error`."""

    async def read(folder: Path) -> Work[Comparison]:
        return partial(exchange.service.networks.compare, *await read_comparison(exchange, folder))

    work = await accept(exchange, read)
    if "respond-async" in prefer.lower():
        return await work.as_job()
    return document_reply(await work.while_the_client_waits())


@router.get("/jobs/{job_id}", responses={200: with_example("The job.", Job, examples.JOB), **errors(404)})
async def get_job(exchange: CurrentExchange, job_id: str) -> Job:
    """A build's or a comparison's stage and progress, and then its result or its error."""
    job = await exchange.service.jobs.get(job_id)
    return job if exchange.has_full_key else redacted_job(job)


@router.delete(
    "/jobs/{job_id}",
    response_model=Job,
    responses={
        200: {"description": "The job as it ended: `cancelled`, unless it had finished first."},
        202: {"model": Job, "description": "The job's server has been asked, and has not yet stopped it."},
        **errors(404, 507),
    },
)
async def cancel_job(service: CurrentService, job_id: str) -> Response:
    """Stop a build or a comparison, on whichever server runs it."""
    job = await service.jobs.cancel(job_id)
    return document_reply(job, 202 if job.status == "running" else 200)
