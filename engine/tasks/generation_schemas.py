"""OpenAI's requests and replies for completions."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from engine.errors import InvalidInput
from engine.tasks.base import Schema, TaskRequest

# Fields that are not supported, each with the values at which it asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "n": (1,),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
}
_WITHOUT_EFFECT = ("annotations", "metadata", "prompt_cache_key", "safety_identifier", "service_tier", "user")

_Count = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Likeliest = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(Schema):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, given: Any) -> Any:
        """A null is a field that was left out."""
        if not isinstance(given, dict):
            return given
        given = {
            name: value for name, value in given.items() if value is not None and name not in _WITHOUT_EFFECT
        }
        for name in sorted(given.keys() & _NEUTRAL.keys()):
            if given.pop(name) not in _NEUTRAL[name]:
                raise InvalidInput(
                    f'the field "{name}" is not supported, and would change the answer. Leave it out.'
                )
        return given


class StreamOptions(_Strict):
    include_usage: bool = False
    """Adds a last chunk without choices, which has `usage`, `timing`, `warnings` and any `layers`."""
    include_obfuscation: Literal[False] = False


class GenerationRequest(_Strict, TaskRequest):
    max_tokens: _Count | None = None
    """By default 16 for a prompt, and for a chat what the context leaves."""
    max_completion_tokens: _Count | None = None
    """The same."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    """0 or -1 for no limit."""
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class TextPart(_Strict):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type", "text")) != "text":
            raise InvalidInput(f'content of the type "{kind!s:.80}" is not supported. Send only text.')
        return given


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _Likeliest = 0


class CompletionRequest(GenerationRequest):
    prompt: SkipValidation[str | list[str]]
    logprobs: _Likeliest | None = None
    """How many of the likeliest tokens to give beside each one."""
    echo: bool = False
    """With `logprobs` and `max_tokens: 0`, this scores the prompt."""


class Likely(Schema):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Likely):
    top_logprobs: list[Likely]


class ChatLogprobs(Schema):
    content: list[ChatToken]


class Answer(Schema):
    role: Literal["assistant"]
    content: str


class ChatChoice(Schema):
    index: int
    message: Answer
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length"]


class TextLogprobs(Schema):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Schema):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]


class PromptDetails(Schema):
    cached_tokens: int
    """Reused from an earlier request with the same key and address."""


class GenerationUsage(Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Generated(Schema):
    id: str
    created: int
    usage: GenerationUsage


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextCompletion(_Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]
