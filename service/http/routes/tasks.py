"""A route for each of the engine's tasks, and the other routes that OpenAI's and Cohere's clients call."""

import base64
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import APIRouter, Path, Response
from pydantic import BaseModel

from engine import Encoder, InvalidInput
from engine.precisions import PRECISIONS
from engine.tasks import TASKS
from engine.tasks.base import Answers, Limits, Reading, Task, TaskRequest
from engine.tasks.embedding import EMBED, EmbeddingsRequest
from engine.tasks.generation import Replies
from engine.tasks.generation_schemas import GenerationRequest
from engine.tasks.reranking import cohere_meta
from service.errors import NotFound, StoreUnavailable, over_limit, quoted
from service.http.dialects import COHERE_EMBED, DIALECTS
from service.http.events import Emit, EventStream
from service.http.exchange import CurrentExchange, CurrentService, Exchange
from service.http.openapi import json_body
from service.http.replies import JSON, PROBLEMS, BytesReply, errors
from service.serving.tasks import TaskCall, TaskOutcome
from service.storage.records import Record
from service.wire.documents import dump_json, items_as_sent
from service.wire.task_schemas import (
    CohereEmbeddings,
    CohereEmbedRequest,
    ListedModel,
    ListedPrecision,
    ListedTask,
    ModelList,
    OpenAiProblem,
    TaskList,
    reply_of,
)

router = APIRouter(tags=["Tasks"])
INFERENCE_ROUTES: list[tuple[str, Callable[[Exchange], Awaitable[Response]]]] = []

Request = TypeVar("Request", bound=TaskRequest)
Handler = TypeVar("Handler", bound=Callable[[Exchange], Awaitable[Response]])
_FOR_QUERIES, _FOR_DOCUMENTS = ("search_query", "query"), ("search_document", "document", "passage", "corpus")
# By input type: the names of its own prompts, and of those that it must never get.
_PROMPT_NAMES: dict[str | None, tuple[Sequence[str], Sequence[str]]] = {
    "search_query": (_FOR_QUERIES, _FOR_DOCUMENTS),
    "search_document": (_FOR_DOCUMENTS, _FOR_QUERIES),
}


def inference_route(
    on: APIRouter, path: str, request: type[BaseModel], reply: Any, example: object, **details: Any
) -> Callable[[Handler], Handler]:
    """Documents a handler, and lists it among those that the gateway calls itself."""

    def add(handler: Handler) -> Handler:
        responses = errors(400, 404, 413, 422, 504, 507, model=PROBLEMS[DIALECTS[path]])
        body = json_body(request, {"texts": example})
        on.post(path, response_model=reply, responses=responses, openapi_extra=body, **details)(handler)
        INFERENCE_ROUTES.append((path, handler))
        return handler

    return add


async def read_request(exchange: Exchange, kind: type[Request]) -> tuple[Request, bytes]:
    """Only where there is a network for images may a body be larger than one of texts."""
    may_hold_images = not kind.model_fields.keys().isdisjoint(("modality", "images"))
    is_roomy = may_hold_images and any(
        record.modality == "image" for record in exchange.service.registry.records()
    )
    body = await exchange.body("max_image_bytes" if is_roomy else "max_text_bytes")
    request = await exchange.parse(kind, body)
    if len(body) > (limit := exchange.service.settings.max_text_bytes) and request.takes == "text":
        raise over_limit(f"a body of {len(body):,} bytes", limit, "max_text_bytes")
    return request, body


async def resolve(
    exchange: Exchange, ref: str | None, task: Task[Any] | None, modality: str = "text"
) -> Record:
    service = exchange.service
    ref = ref or await service.networks.default_for(
        task.name if task else None, modality, service.settings.default_model
    )
    return _with_folder(ref, await exchange.resolve(ref))


async def answer(
    exchange: Exchange,
    task: Task[Request],
    request: Request,
    encode: Callable[[Answers], Any] | None = None,
    *,
    body: bytes = b"",
    adjust: Callable[[Encoder], Request] | None = None,
) -> Response:
    """`encode` makes a dialect's own reply. `adjust` completes the request from what the network says."""
    return BytesReply(await _run(exchange, task, request, encode, body, adjust), JSON.encode())


def _streamed(exchange: Exchange, task: Task[Any], request: GenerationRequest) -> Response:
    replies = Replies(request)

    async def work(emit: Emit) -> None:
        def emit_news(sequences: Sequence[Any]) -> None:
            for chunk in replies.chunks(sequences):
                emit(dump_json(chunk | {"model": request.model or exchange.model or exchange.network_id}))

        def last_chunk(answers: Answers) -> dict[str, Any]:
            emit_news(answers.items)
            return replies.whole(answers.items)

        last = await _run(exchange, task, request, last_chunk, on_step=emit_news)
        if request.stream_options.include_usage or request.layers:
            emit(last)

    return EventStream(exchange, work)


async def _run(
    exchange: Exchange,
    task: Task[Request],
    request: Request,
    encode: Callable[[Answers], Any] | None,
    body: bytes = b"",
    adjust: Callable[[Encoder], Request] | None = None,
    on_step: Callable[[Sequence[Any]], None] | None = None,
) -> bytes:
    settings = exchange.service.settings
    limits = Limits(settings.max_texts, settings.max_images, settings.max_image_pixels)
    record = await resolve(exchange, request.model, task, request.takes)

    def read(encoder: Encoder) -> Reading:
        info = encoder.info
        if task.name not in info.tasks:
            routes = " or ".join(
                each.routes[-1] for name in info.tasks for each in TASKS if each.name == name
            )
            raise InvalidInput(f"this model cannot {task.name}. Send its {info.modality}s to {routes}.")
        if request.takes != info.modality:
            raise InvalidInput(
                f'this model takes {info.modality}s. Send them with "modality": "{info.modality}"'
                f"{', or with --image' * (info.modality == 'image')}."
            )
        return task.read(adjust(encoder) if adjust else request, encoder, limits)

    def as_sent(field: str) -> list[orjson.Fragment]:
        return list(map(orjson.Fragment, items_as_sent(body, field)))

    def reply(outcome: TaskOutcome) -> bytes:
        answers = replace(outcome.answers, route=exchange.path, as_sent=as_sent)
        own = encode(answers) if encode else task.finish(request, answers)
        if not (isinstance(own, dict) or request.layers):
            return dump_json(own)
        own = own if isinstance(own, dict) else {"result": own}
        document = own | {
            "model": request.model or exchange.model,
            "network_id": record.network_id,
            "usage": own.get("usage")
            or {"prompt_tokens": (tokens := answers.tokens), "total_tokens": tokens},
            "timing": outcome.timing(),
            "warnings": answers.warnings,
        }
        return dump_json(document | {"layers": outcome.layers.brief_json} if request.layers else document)

    call = TaskCall(read, request.timeout_ms and request.timeout_ms / 1000, len(body), on_step)
    return await exchange.service.inference.run_task(record, call, reply)


def _add_routes(task: Task[Any]) -> None:
    async def run(exchange: CurrentExchange) -> Response:
        request, body = await read_request(exchange, task.request)
        if isinstance(request, GenerationRequest) and request.stream:
            return _streamed(exchange, task, request)
        return await answer(exchange, task, request, body=body if request.takes == "text" else b"")

    for path in task.routes:
        name = task.name if path == task.routes[-1] else f"{task.name}_{path.split('/')[1]}"
        inference_route(
            router,
            path,
            task.request,
            reply_of(task.reply),
            task.example,
            name=name,
            description=task.summary,
        )(run)


for _task in TASKS:
    _add_routes(_task)


@inference_route(
    router,
    COHERE_EMBED,
    CohereEmbedRequest,
    reply_of(CohereEmbeddings),
    {"model": "minilm", "input_type": "search_query", "texts": ["A text."]},
)
async def embed_v2(exchange: CurrentExchange) -> Response:
    """A vector for each text or image, for Cohere's clients."""
    given, _ = await read_request(exchange, CohereEmbedRequest)
    if (given.texts is None) == (given.images is None):
        raise InvalidInput('send either "texts" or "images".')
    request = EmbeddingsRequest(
        **given.model_dump(include=set(TaskRequest.model_fields)),
        input=given.images or given.texts or [],
        modality="image" if given.images else "text",
        dimensions=given.output_dimension,
        truncate=None if given.truncate is None else given.truncate != "NONE",
        truncation_direction="left" if given.truncate == "START" else "right" if given.truncate else None,
    )

    def with_prompt(encoder: Encoder) -> EmbeddingsRequest:
        names, unfit = _PROMPT_NAMES.get(given.input_type, ([given.input_type or ""], ()))
        known = [name for name in names if name in encoder.info.prompts]
        # sentence-transformers saves an empty "document" beside a model's own "passage".
        name = max(known, key=lambda name: bool(encoder.info.prompts[name]), default=None)
        if name is None and encoder.info.default_prompt_name in unfit:
            name = ""  # As in BGE, only one side has a prompt.
        return request.model_copy(update={"prompt_name": name})

    def encode(answers: Answers) -> dict[str, Any]:
        rows = [item["embedding"] for item in EMBED.finish(request, answers)["data"]]
        forms = {
            kind: rows
            if kind == "float"
            else [base64.b64encode(row.astype("<f4").data).decode() for row in rows]
            for kind in given.embedding_types or ["float"]
        }
        billed = {"images": len(rows)} if given.images else {"input_tokens": answers.tokens}
        head = {"id": str(uuid.uuid4()), "response_type": "embeddings_by_type"}
        return head | {
            "embeddings": forms,
            "texts": given.texts or [],
            "meta": cohere_meta(answers, **billed),
        }

    return await answer(exchange, EMBED, request, encode, adjust=with_prompt)


@router.get("/tasks", responses=errors())
async def list_tasks() -> TaskList:
    """What networks can do with texts and images, where to ask for it, and the precisions to build them in."""
    return TaskList(
        precisions=[
            ListedPrecision(
                name=each.name,
                option=each.option,
                summary=each.summary,
                dtype=each.dtype,
                is_half=bool(each.half),
            )
            for each in PRECISIONS
        ],
        tasks=[
            ListedTask(
                name=task.name, summary=task.summary, route=task.routes[-1], example=dict(task.example)
            )
            for task in TASKS
        ],
    )


@router.get("/v1/models", responses=errors(model=OpenAiProblem))
async def list_text_models(service: CurrentService) -> ModelList:
    """The names whose latest version has a task, and the ids of such networks that have no name."""
    registry, refs = service.registry, service.registry.refs()
    unnamed = (record.network_id for record in registry.records() if record.network_id not in refs)
    listed = []
    for ref in (*registry.names(), *sorted(unnamed)):
        try:
            record = registry.resolve(ref).record
        except (NotFound, StoreUnavailable):
            continue
        listed += [_listed(ref, record)] if record.has_tasks else []
    return ModelList(data=listed)


@router.get("/v1/models/{ref}", responses=errors(400, 404, model=OpenAiProblem))
async def get_text_model(
    service: CurrentService, ref: Annotated[str, Path(examples=["minilm"])]
) -> ListedModel:
    """One network that has a task."""
    return _listed(ref, _with_folder(ref, (await service.networks.resolve(ref)).record))


def _with_folder(ref: str, record: Record) -> Record:
    if not record.has_tasks:
        raise InvalidInput(
            f"the network {quoted(ref)} has no tokenizer or image processor that suits it, so it takes only tensors, "
            "at /infer. Upload the model's folder: narrowcast optimize FOLDER."
        )
    return record


def _listed(ref: str, record: Record) -> ListedModel:
    return ListedModel(id=ref, created=int(record.created.timestamp()))
