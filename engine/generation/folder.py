"""Reads what a decoder's folder says about generating."""

import numpy as np
from pydantic import BaseModel

from engine.description import TaskInfo
from engine.encoding.folder import Folder
from engine.errors import InvalidModel, InvalidOptions
from engine.generation.model import Decoder, Decoding
from engine.generation.vocabulary import Vocabulary
from engine.ir import step
from engine.options import Options
from engine.text.settings import TOKENIZER, TOKENIZER_CONFIG, Settings

_TEMPLATE_FILE = "chat_template.jinja"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class _Ends(BaseModel):
    eos_token_id: int | list[int] | None = None

    @property
    def tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _Token(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None


def context_of(settings: Settings, options: Options) -> int:
    if (options.max_tokens or 0) > (settings.table_tokens or np.inf):
        raise InvalidOptions(
            f'"max_tokens" is {options.max_tokens}, and the model has {settings.table_tokens} positions.'
        )
    return max(options.max_tokens or settings.max_tokens, 2)


def read_decoder(folder: Folder, settings: Settings, context: int, size: int, cached_values: int) -> Decoder:
    """`size` is the number of logits. Its cache is float32."""
    config = folder.config(TOKENIZER_CONFIG, _TokenizerConfig)
    given = ((role, getattr(config, role)) for role in _ROLES)
    named = {role: token if isinstance(token, str) else token.content for role, token in given if token}
    try:
        vocabulary = Vocabulary.of(settings.tokenizer, size)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InvalidModel(f'"{TOKENIZER}" cannot be used: {error!s:.200}') from None
    ends = folder.config("generation_config.json", _Ends).tokens or folder.config("config.json", _Ends).tokens
    closing = named.get("eos_token", "").encode()
    ends += [token for token in vocabulary.special if vocabulary.spelling(token) == closing]
    template = _template(folder, config)
    info = TaskInfo(
        tasks=["chat"] * bool(template) + ["complete"], output=step.LOGITS, size=size, max_tokens=context
    )
    decoding = Decoding(cached_values, 4, sorted(set(ends)), template, named)
    return Decoder(info, decoding, vocabulary, np.frombuffer(settings.tokenizer, np.uint8))


def _template(folder: Folder, config: _TokenizerConfig) -> str | None:
    if folder.has(_TEMPLATE_FILE):
        try:
            return folder.content(_TEMPLATE_FILE).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            raise InvalidModel(f'"{_TEMPLATE_FILE}" is not UTF-8 text.') from None
    if isinstance(config.chat_template, list):
        return next((each.template for each in config.chat_template if each.name == "default"), None)
    return config.chat_template
