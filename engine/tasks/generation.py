"""Text from a decoder, for a chat or after a prompt, as OpenAI's clients ask for it."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from engine.encoding.encoder import Encoder
from engine.errors import InvalidInput
from engine.generation.model import Decoder
from engine.generation.sampling import Sampling
from engine.generation.sequence import Completion, Wishes
from engine.generation.transcript import Piece
from engine.tasks.base import Answers, Limits, Reading, Task
from engine.tasks.generation_schemas import (
    ChatCompletion,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Message,
    TextCompletion,
)
from engine.tasks.inputs import listed
from engine.text.reading import is_one_step

_DEFAULT_COMPLETION_TOKENS = 16
_MOST_PROMPTS = 128


def _wishes(request: GenerationRequest, default_tokens: int | None, **own: Any) -> Wishes:
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InvalidInput('"max_tokens" and "max_completion_tokens" differ. Send one of them.')
    sampling = Sampling(**request.model_dump(include=set(Sampling.__dataclass_fields__)))
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    return Wishes(limits.pop() if limits else default_tokens, sampling, stops, request.ignore_eos, **own)


def _plain(message: Message) -> dict[str, str]:
    content = (
        message.content if isinstance(message.content, str) else "\n".join(p.text for p in message.content)
    )
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def _read_chat(request: ChatRequest, model: Encoder, limits: Limits) -> Reading:
    assert isinstance(model, Decoder)
    if request.top_logprobs and not request.logprobs:
        raise InvalidInput('"top_logprobs" needs "logprobs": true.')
    wishes = _wishes(
        request, None, logprobs=request.top_logprobs if request.logprobs else None, starts_text=True
    )
    messages = list(map(_plain, listed("messages", request.messages, limits)))

    def steps() -> Iterator[list[Completion]]:
        yield [Completion(model, model.chat_prompt(messages), wishes)]

    return Reading(steps(), is_one_step([message["content"] for message in messages]))


def _read_prompts(request: CompletionRequest, model: Encoder, limits: Limits) -> Reading:
    assert isinstance(model, Decoder)
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    if not (isinstance(prompts, list) and prompts and all(isinstance(prompt, str) for prompt in prompts)):
        raise InvalidInput(
            '"prompt" must be a text, or a list of texts. Token ids would depend on the tokenizer.'
        )
    if len(listed("prompt", prompts, limits)) > _MOST_PROMPTS:
        raise InvalidInput(f'"prompt" has {len(prompts):,} texts, and a request may have {_MOST_PROMPTS}.')

    def steps() -> Iterator[list[Completion]]:
        for index, text in enumerate(prompts):
            tokens = model.prompt(text)
            default = min(_DEFAULT_COMPLETION_TOKENS, max(model.context - len(tokens), 1))
            wishes = _wishes(request, default, logprobs=request.logprobs, echo=request.echo)
            yield [Completion(model, tokens, wishes, index)]

    return Reading(steps(), is_one_step(prompts))


def _ready(sequence: Completion) -> Piece:
    """Takes what has come since the last time."""
    pieces = [sequence.pieces.popleft() for _ in range(len(sequence.pieces))]
    return Piece("".join(piece.text for piece in pieces), [each for piece in pieces for each in piece.scored])


def _shown(token: bytes) -> str:
    """OpenAI's way to show a part of a character."""
    try:
        return token.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _chat_choice(piece: Piece, is_scored: bool, is_chunk: bool) -> dict[str, Any]:
    def likely(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _shown(token), "logprob": logprob, "bytes": list(token)}

    tokens = [
        likely(each.token, each.logprob) | {"top_logprobs": [likely(*other) for other in each.likeliest]}
        for _, each in piece.scored
    ]
    return {
        "delta" if is_chunk else "message": {"role": "assistant", "content": piece.text},
        "logprobs": {"content": tokens} if is_scored else None,
    }


def _text_choice(piece: Piece, is_scored: bool, is_chunk: bool) -> dict[str, Any]:
    logprobs = {
        "tokens": [_shown(each.token) for _, each in piece.scored],
        "token_logprobs": [each.logprob for _, each in piece.scored],
        "top_logprobs": [
            None
            if each.logprob is None
            else {_shown(token): logprob for token, logprob in (*each.likeliest, (each.token, each.logprob))}
            for _, each in piece.scored
        ],
        "text_offset": [start for start, _ in piece.scored],
    }
    return {"text": piece.text, "logprobs": logprobs if is_scored else None}


class Replies:
    """Writes one request's reply, whole or in chunks."""

    def __init__(self, request: GenerationRequest) -> None:
        self._is_chat, self._is_streamed = isinstance(request, ChatRequest), request.stream
        self._choice: Callable[[Piece, bool, bool], dict[str, Any]] = (
            _chat_choice if self._is_chat else _text_choice
        )
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion",
            "created": int(time.time()),
        }
        self._begun, self._ended = set[int](), set[int]()

    def chunks(self, sequences: Sequence[Completion]) -> list[dict[str, Any]]:
        """For what is new. The sequences may be advancing meanwhile."""
        return [{**self._head, "choices": [choice]} for each in sequences for choice in self._news(each)]

    def whole(self, sequences: Sequence[Completion]) -> dict[str, Any]:
        """After chunks, it has only the usage."""
        choices = [] if self._is_streamed else [choice for each in sequences for choice in self._news(each)]
        prompt, completion = sum(map(len, sequences)), sum(each.completion_tokens for each in sequences)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in sequences)},
        }
        return {**self._head, "choices": choices, "usage": usage}

    def _news(self, sequence: Completion) -> Iterator[dict[str, Any]]:
        index, reason = sequence.source, sequence.finish_reason  # Read first, so that no piece can follow it.
        if index in self._ended or not (reason or sequence.pieces):
            return
        choice = self._choice(_ready(sequence), sequence.wishes.logprobs is not None, self._is_streamed)
        if index in self._begun and "delta" in choice:
            del choice["delta"]["role"]  # Clients join what each chunk has.
        (self._ended if reason else self._begun).add(index)
        yield {"index": index, **choice, "finish_reason": reason}


def _finish(request: GenerationRequest, answers: Answers) -> dict[str, Any]:
    return Replies(request).whole(answers.items)


CHAT = Task(
    name="chat",
    summary="The assistant's next message, by the model's own chat template.",
    routes=("/v1/chat/completions",),
    request=ChatRequest,
    reply=ChatCompletion,
    example={
        "model": "smol",
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 64,
    },
    read=_read_chat,
    finish=_finish,
)
COMPLETE = Task(
    name="complete",
    summary="The text that follows a prompt, or the prompt's own likelihood.",
    routes=("/v1/completions",),
    request=CompletionRequest,
    reply=TextCompletion,
    example={"model": "smol", "prompt": "The sky is blue because", "max_tokens": 32},
    read=_read_prompts,
    finish=_finish,
)
