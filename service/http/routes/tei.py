"""Text Embeddings Inference's routes, each a translation to and from one of the tasks."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from fastapi import APIRouter, Response

import engine
from engine import InvalidInput, TextModel
from engine.tasks.base import Answers, Limits, Reading
from engine.tasks.classification import CLASSIFY, ClassifyRequest
from engine.tasks.embedding import EMBED, EMBED_TOKENS, EmbeddingsRequest, TokenVectorsRequest
from engine.tasks.inputs import texts_in
from engine.tasks.reranking import RERANK, RerankRequest
from engine.tasks.sparse import EMBED_SPARSE
from service.errors import MalformedRequest
from service.http.exchange import CurrentExchange, Exchange
from service.http.replies import JSON, BytesReply, errors
from service.http.routes.tasks import answer, inference_route, resolve
from service.monitoring.version import installed_version
from service.serving.tasks import TaskCall, TokenBatcher
from service.wire.documents import dump_json, validate_request
from service.wire.task_schemas import TeiProblem
from service.wire.tei_schemas import (
    TeiEmbedRequest,
    TeiInfo,
    TeiPrediction,
    TeiPredictRequest,
    TeiRank,
    TeiRequest,
    TeiRerankRequest,
    TeiSimilarityRequest,
    TeiSparseValue,
    TeiTextsRequest,
    TeiToken,
    TeiTokenizeRequest,
)

router = APIRouter(tags=["Text Embeddings Inference"])

Request = TypeVar("Request", bound=TeiRequest)
Translation = Callable[[Exchange, Any], Awaitable[Response]]
_TEXT = {"inputs": "A text."}
_BY_PATH: dict[str, tuple[type[TeiRequest], Translation]] = {}
_PATH_OF_TASK = {
    "embed": "/embed",
    "embed_sparse": "/embed_sparse",
    "rerank": "/rerank",
    "classify": "/predict",
}


def _route(
    path: str, kind: type[TeiRequest], reply: Any, example: object = _TEXT
) -> Callable[[Translation], None]:
    def add(translate: Translation) -> None:
        async def run(exchange: CurrentExchange) -> Response:
            return await translate(exchange, _checked(kind, await _document(exchange)))

        _BY_PATH[path] = kind, translate
        inference_route(
            router, path, kind, reply, example, name=f"tei_{path[1:]}", description=translate.__doc__
        )(run)

    return add


async def _document(exchange: Exchange) -> dict[str, Any]:
    return await exchange.parse_object(await exchange.body("max_text_bytes"))


def _checked(kind: type[Request], document: dict[str, Any]) -> Request:
    parameters = document.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise MalformedRequest('"parameters" must be an object.')
    return validate_request(kind, parameters | document)


def _fields(request: TeiRequest, *others: str) -> dict[str, Any]:
    """Those that a task's request has under the same names."""
    return request.model_dump(include={*TeiRequest.model_fields, *others} - {"parameters"})


@_route("/embed", TeiEmbedRequest, list[list[float | None]])
async def _embed(exchange: Exchange, given: TeiEmbedRequest) -> Response:
    """A vector for each text."""
    request = EmbeddingsRequest(
        input=given.inputs, **_fields(given, "prompt_name", "normalize", "dimensions")
    )
    return await answer(
        exchange,
        EMBED,
        request,
        lambda found: [item["embedding"] for item in EMBED.finish(request, found)["data"]],
    )


@_route(
    "/similarity",
    TeiSimilarityRequest,
    list[float | None],
    {"inputs": {"source_sentence": "A.", "sentences": ["B."]}},
)
async def _similarity(exchange: Exchange, given: TeiSimilarityRequest) -> Response:
    """The cosine of each sentence to the source."""
    match given.inputs:
        case {"source_sentence": str(source), "sentences": [*sentences], **others} if (
            sentences and not others
        ):
            request = EmbeddingsRequest(
                input=[source, *sentences], normalize=True, **_fields(given, "prompt_name")
            )
        case _:
            raise InvalidInput('"inputs" must have a "source_sentence" and a list of "sentences".')

    def encode(found: Answers) -> object:
        source, *rest = (item["embedding"] for item in EMBED.finish(request, found)["data"])
        return np.einsum("ij,j->i", rest, source)

    return await answer(exchange, EMBED, request, encode)


@_route("/embed_all", TeiTextsRequest, list[list[list[float | None]]])
async def _embed_all(exchange: Exchange, given: TeiTextsRequest) -> Response:
    """A vector for each token."""
    request = TokenVectorsRequest(input=given.inputs, **_fields(given, "prompt_name"))
    return await answer(
        exchange,
        EMBED_TOKENS,
        request,
        lambda found: [item["vectors"] for item in EMBED_TOKENS.finish(request, found)["data"]],
    )


@_route("/embed_sparse", TeiTextsRequest, list[list[TeiSparseValue]])
async def _embed_sparse(exchange: Exchange, given: TeiTextsRequest) -> Response:
    """A sparse vector for each text."""
    request = TokenVectorsRequest(input=given.inputs, **_fields(given, "prompt_name"))

    def encode(found: Answers) -> object:
        pairs = (
            zip(item["indices"], item["values"], strict=True)
            for item in EMBED_SPARSE.finish(request, found)["data"]
        )
        return [[{"index": index, "value": value} for index, value in vector] for vector in pairs]

    return await answer(exchange, EMBED_SPARSE, request, encode)


@_route("/rerank", TeiRerankRequest, list[TeiRank], {"query": "refund", "texts": ["We pay you back."]})
async def _rerank(exchange: Exchange, given: TeiRerankRequest) -> Response:
    """Every text, by how well it answers the query."""
    request = RerankRequest(
        documents=[*given.texts] if isinstance(given.texts, list) else given.texts,
        **_fields(given, "query", "raw_scores"),
    )

    def encode(found: Answers) -> object:
        return [
            {"index": item["index"], "score": item["relevance_score"]}
            | ({"text": given.texts[item["index"]]} if given.return_text else {})
            for item in RERANK.finish(request, found)["results"]
        ]

    if not (isinstance(given.texts, list) and all(isinstance(text, str) for text in given.texts)):
        raise InvalidInput('"texts" must be a list of strings.')
    return await answer(exchange, RERANK, request, encode)


@_route("/predict", TeiPredictRequest, list[TeiPrediction] | list[list[TeiPrediction]])
async def _predict(exchange: Exchange, given: TeiPredictRequest) -> Response:
    """Every label of a text or a pair, the best first. For a batch, a list of those."""
    inputs: Any = given.inputs
    is_batch = isinstance(inputs, list) and all(isinstance(item, list) for item in inputs)
    if isinstance(inputs, list) and not is_batch and len(inputs) > 2:
        raise InvalidInput(
            'a list of strings in "inputs" is one pair. For a batch, send [["a"], ["b"], ["c"]].'
        )
    texts = [
        item[0] if isinstance(item, list) and len(item) == 1 else item
        for item in (inputs if is_batch else [inputs])
    ]
    request = ClassifyRequest(input=texts, top_k=given.top_k or 2**31, **_fields(given, "raw_scores"))

    def encode(found: Answers) -> object:
        scores = (item["scores"].items() for item in CLASSIFY.finish(request, found)["data"])
        batch = [[{"label": label, "score": score} for label, score in each] for each in scores]
        return batch if is_batch else batch[0]

    return await answer(exchange, CLASSIFY, request, encode)


@_route("/tokenize", TeiTokenizeRequest, list[list[TeiToken]])
async def _tokenize(exchange: Exchange, given: TeiTokenizeRequest) -> Response:
    """Each text's tokens. No text is cut."""
    service = exchange.service
    texts = texts_in(given.inputs, Limits(service.settings.max_texts))
    record = await resolve(exchange, given.model, None)
    tokens: list[bytes] = []

    def steps(model: TextModel) -> Iterator[Sequence[Any]]:
        reader, template = model.reader(prompt_name=given.prompt_name), model.tokenizer.single
        before, after = (
            [
                {"id": number, "text": text, "special": True, "start": None, "stop": None}
                for number, text in zip(ids, model.tokenizer.call("spelling", ids), strict=True)
                if given.add_special_tokens
            ]
            for ids in template.ids
        )
        for at, text in enumerate(reader.prompt + str(text) for text in texts):
            pieces = yield from reader.pieces(text, at)
            offsets = list(
                accumulate(
                    (len(letter.encode()) for letter in text[: pieces[-1][3] if pieces else 0]), initial=0
                )
            )
            own = [
                {
                    "id": number,
                    "text": text[start:end],
                    "special": False,
                    "start": offsets[start],
                    "stop": offsets[end],
                }
                for number, _, start, end, _ in pieces
            ]
            tokens.append(dump_json([*before, *own, *after]))

    def read(encoder: Any) -> Reading:
        if not isinstance(encoder, TextModel):
            raise InvalidInput("this model takes images, and has no tokenizer.")
        return Reading(steps(encoder), is_brief=sum(map(len, texts)) < 4096)

    call = TaskCall(read, given.timeout_ms and given.timeout_ms / 1000)
    return BytesReply(
        await service.inference.run_task(record, call, lambda _: b"[%b]" % b",".join(tokens)), JSON.encode()
    )


@inference_route(router, "/", TeiTextsRequest, list[Any], _TEXT, name="tei_own_task")
async def own_task(exchange: CurrentExchange) -> Response:
    """Whichever of these routes the model was made for."""
    service, document = exchange.service, await _document(exchange)
    if "query" in document:  # A reranker with two labels looks as if it were made to classify.
        return await _BY_PATH["/rerank"][1](exchange, _checked(TeiRerankRequest, document))
    named = document.get("model")
    if not isinstance(named, str):
        made_for = [task for task in _PATH_OF_TASK if task != "rerank"]
        named = await service.networks.default_for(None, "text", service.settings.default_model, made_for)
    info = (await service.networks.built(await resolve(exchange, named, None))).description.task
    assert info is not None
    if (path := _PATH_OF_TASK.get(info.tasks[0])) is None:
        raise InvalidInput(
            f"this model's task is {info.tasks[0]}, which Text Embeddings Inference has no route for."
        )
    kind, translate = _BY_PATH[
        "/similarity" if path == "/embed" and isinstance(document.get("inputs"), dict) else path
    ]
    return await translate(exchange, _checked(kind, {"model": exchange.model or named} | document))


@router.get("/info", responses=errors(400, 404, model=TeiProblem))
async def tei_info(exchange: CurrentExchange, model: str = "") -> TeiInfo:
    """The model that requests without a `model` go to, or the one that is named."""
    service, record = exchange.service, await resolve(exchange, model, None)
    description = (await service.networks.built(record)).description
    info = description.task
    assert info is not None
    if info.generates:
        raise InvalidInput("this model generates text, which Text Embeddings Inference cannot describe.")
    labels = {
        "id2label": dict(enumerate(info.labels)),
        "label2id": {label: at for at, label in enumerate(info.labels)},
    }
    kind = "reranker" if info.tasks[0] == "rerank" else "classifier"
    return TeiInfo(
        model_id=exchange.model or record.network_id,
        model_sha=record.network_id,
        model_dtype=description.summary.precision or "float32",
        model_type={kind: labels} if info.labels else {"embedding": {"pooling": info.pooling}},
        max_concurrent_requests=service.settings.max_queue,
        max_input_length=info.max_tokens,
        max_batch_tokens=TokenBatcher.of(
            service.settings, service.threads, on_device=engine.uses_a_device(description.layers)
        ).max_tokens,
        max_client_batch_size=service.settings.max_texts,
        auto_truncate=info.truncate,
        version=installed_version(),
    )
