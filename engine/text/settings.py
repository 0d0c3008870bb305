"""Reads a folder's tokenizer and its lengths as transformers and sentence-transformers do."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from engine.encoding.folder import Folder, unsupported
from engine.errors import InvalidModel

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_ENCODER_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_NO_LIMIT = 10**7  # transformers writes 1e30 for a tokenizer without one.
_USUAL_MAX_TOKENS = 512

# transformers builds these tokenizers from tokenizer_config.json, and takes only the vocabulary from tokenizer.json.
_LIKE_BERT = {
    "bert",
    "convbert",
    "distilbert",
    "electra",
    "funnel",
    "layoutlm",
    "mobilebert",
    "mpnet",
    "squeezebert",
}
_BYTE_LEVEL = {"bart", "deberta", "gpt2", "longformer", "roberta"}
# Other types of model may name one of those tokenizers, and still keep all that tokenizer.json says.
_REBUILDING_MODELS = {
    "codegen",
    "gpt2",
    "gpt_neo",
    "gptj",
    "llama",
    "opt",
    "phi",
    "qwen2",
    "qwen3",
    "starcoder2",
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LIKE_XLM_R = {"camembert", "xlmroberta"}
_MAY_LOWER_CASE = {"albert", "debertav2", "fnet", "rembert", "xlnet"}
_WITHOUT_TYPES = {"albert", "distilbert", "mpnet", "pretrained", "tokenizersbackend", *_LIKE_XLM_R, "roberta"}
_SKIP_PADDING_POSITIONS = {"camembert", "mpnet", "roberta", "xlm-roberta"}
_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_BERT_TOKENS = ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")
_HARMLESS = {
    *("add_pooling_layer", "attn_implementation", "device_map", "dtype", "torch_dtype", "trust_remote_code"),
    *("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "use_cache", "use_fast"),
}


class _TokenizerConfig(BaseModel, extra="allow"):
    tokenizer_class: str | None = None
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: list[str] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool = False
    added_tokens_decoder: dict[int, dict[str, Any]] = {}
    additional_special_tokens: list[Any] | None = None
    extra_special_tokens: list[Any] | dict[str, Any] | None = None


class _EncoderConfig(BaseModel, extra="allow"):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class _LaterEncoderConfig(_EncoderConfig):
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    query_expansion: Any = None
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    tokenizer_args: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    config_args: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class Settings:
    tokenizer: bytes
    stated_tokens: int | None
    """The longest input that the folder asks for."""
    table_tokens: int | None
    """The longest that the model has positions for."""
    tokens_by_prompt: Mapping[str, int]
    cuts_left: bool
    has_types: bool
    padding_id: int | None
    """Given if positions count from after it, and skip it."""
    first_position: int
    lowercases: bool = False

    @property
    def max_tokens(self) -> int:
        return min(filter(None, (self.stated_tokens, self.table_tokens)), default=_USUAL_MAX_TOKENS)


def read_settings(folder: Folder) -> Settings:
    model, content = folder.model_config, folder.content(TOKENIZER)
    config = folder.config(TOKENIZER_CONFIG, _TokenizerConfig)
    skips, table = (
        model.model_type in _SKIP_PADDING_POSITIONS,
        model.max_position_embeddings or model.n_positions,
    )
    if not folder.is_current:
        plain, first = folder.config(_ENCODER_CONFIGS[0], _EncoderConfig), 2 * skips
        stated, room = _limit(plain.max_seq_length or config.model_max_length), _limit((table or 0) - first)
        cuts_left = config.truncation_side == "left"
        return Settings(content, stated, room, {}, cuts_left, True, None, first, plain.do_lower_case)

    file = next(filter(folder.has, _ENCODER_CONFIGS), _ENCODER_CONFIGS[0])
    encoder = folder.config(file, _LaterEncoderConfig)
    _check_supported(file, encoder)
    given = encoder.tokenizer_args | encoder.processor_kwargs
    try:
        config = _TokenizerConfig.model_validate(config.model_dump() | given)
    except ValidationError as error:
        raise unsupported(file, str(error.errors()[0]["loc"][0]), error.errors()[0]["input"]) from None
    if config.split_special_tokens:
        raise unsupported(TOKENIZER_CONFIG, "split_special_tokens", True)
    named = config.tokenizer_class or model.tokenizer_class or model.model_type or ""
    kind = named.lower().removesuffix("fast").removesuffix("tokenizer").replace("-", "")
    try:
        document = json.loads(content)
        original = json.dumps(document)
        if folder.has(TOKENIZER_CONFIG):
            _lay_over(document, config, kind)
            if model.model_type in _REBUILDING_MODELS:
                document |= _decoders_steps(
                    document, config, "qwen2" if model.model_type == "qwen2" else kind
                )
        if encoder.do_lower_case:
            _lower_case(document)
        direction = (document.get("truncation") or {}).get("direction", "right").lower()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidModel(f'"{TOKENIZER}" cannot be used: {error!s:.200}') from None

    for_each_call = _call_settings(encoder).get("max_length")
    stated_length = for_each_call or given.get("model_max_length") or encoder.max_seq_length
    by_prompt = {"query": encoder.query_length, "document": encoder.document_length}
    padding_id = (
        (1 if model.pad_token_id is None or model.model_type == "mpnet" else model.pad_token_id)
        if skips
        else None
    )
    first = 0 if padding_id is None else padding_id + 1
    names = config.model_input_names
    return Settings(
        tokenizer=content if (changed := json.dumps(document)) == original else changed.encode(),
        stated_tokens=_limit(stated_length or config.model_max_length),
        table_tokens=_limit((table or 0) - first),
        tokens_by_prompt={name: count for name, count in by_prompt.items() if count and not for_each_call},
        cuts_left=(config.truncation_side or direction) == "left",
        has_types=kind not in _WITHOUT_TYPES if names is None else "token_type_ids" in names,
        padding_id=padding_id,
        first_position=first,
    )


def _limit(count: float | None) -> int | None:
    return int(count) if count and 0 < count < _NO_LIMIT else None


def _call_settings(encoder: _LaterEncoderConfig) -> dict[str, Any]:
    return encoder.processing_kwargs.get("text", {}) | encoder.processing_kwargs.get("common", {})


def _check_supported(file: str, encoder: _LaterEncoderConfig) -> None:
    if encoder.query_expansion:
        raise unsupported(file, "query_expansion", encoder.query_expansion)
    if encoder.transformer_task not in ("feature-extraction", "sequence-classification", "fill-mask"):
        raise unsupported(file, "transformer_task", encoder.transformer_task)
    if "message" in encoder.modality_config:
        raise unsupported(file, "modality_config", "a chat template")
    if (text := encoder.modality_config.get("text")) and (
        text.get("method") != "forward"
        or text.get("method_output_name") not in ("last_hidden_state", "logits")
    ):
        raise unsupported(file, "modality_config", text)
    for name, value in _call_settings(encoder).items():
        is_usual = {
            "max_length": value is None or type(value) is int,
            "truncation": value in (True, False, "longest_first"),
            "add_special_tokens": value is True,
        }
        if not is_usual.get(name, name in _HARMLESS):
            raise unsupported(file, f"processing_kwargs: {name}", value)
    for group in (
        "tokenizer_args",
        "processor_kwargs",
        "model_args",
        "model_kwargs",
        "config_args",
        "config_kwargs",
    ):
        read = _TokenizerConfig.model_fields if group.startswith(("tokenizer", "processor")) else ()
        for name, value in getattr(encoder, group).items():
            if name not in _HARMLESS and name not in read:
                raise unsupported(file, f"{group}: {name}", value)


def _lay_over(document: dict[str, Any], config: _TokenizerConfig, kind: str) -> None:
    model, splitter = document["model"], document.get("pre_tokenizer") or {}
    is_bert = kind in _LIKE_BERT and "continuing_subword_prefix" in model and "merges" not in model
    if is_bert:
        document["pre_tokenizer"] = {"type": "BertPreTokenizer"}
        document["normalizer"] = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.tokenize_chinese_chars,
            "strip_accents": config.strip_accents,
            "lowercase": config.do_lower_case is not False,
        }
    elif kind in _BYTE_LEVEL and splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = bool(config.add_prefix_space)
    elif kind in _LIKE_XLM_R and isinstance(model["vocab"], list):
        kept = (each for each in _normalizers(document) if each["type"] == "Precompiled")
        scheme = "never" if config.add_prefix_space is False else "always"
        steps = [
            {"type": "WhitespaceSplit"},
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme},
        ]
        document |= {
            "normalizer": next(kept, None),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        }
    elif kind in _MAY_LOWER_CASE and config.do_lower_case:
        _lower_case(document)

    added = document.setdefault("added_tokens", [])
    known, vocabulary = {token["content"] for token in added}, model["vocab"]
    named = ((config.model_extra or {}).get(f"{role}_token") for role in _SPECIAL_TOKENS)
    special = [token["content"] if isinstance(token, dict) else token for token in named if token]
    wanted = [{"id": number, **token} for number, token in sorted(config.added_tokens_decoder.items())] + [
        {"id": vocabulary[content], "content": content, "special": True}
        for content in (*special, *_BERT_TOKENS * (is_bert and not special))
        if isinstance(vocabulary, dict) and content in vocabulary
    ]
    for extras in filter(None, (config.extra_special_tokens, config.additional_special_tokens)):
        for token in extras.values() if isinstance(extras, dict) else extras:
            content = token["content"] if isinstance(token, dict) else token
            wanted.append({"id": 0, "content": content, "special": True})  # The library finds the id itself.
    for token in wanted:
        if token["content"] not in known:
            known.add(token["content"])
            plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
            added.append({**plain, "normalized": not token.get("special"), **token})


def _decoders_steps(document: Mapping[str, Any], config: _TokenizerConfig, kind: str) -> dict[str, Any]:
    """Those that transformers puts in place of the file's own."""
    in_bytes = {"type": "ByteLevel", "add_prefix_space": bool(config.add_prefix_space), "trim_offsets": True}
    is_in_bytes = '"ByteLevel"' in json.dumps([document.get("pre_tokenizer"), document.get("decoder")])
    if kind == "gpt2" and is_in_bytes:
        return {"normalizer": None, "pre_tokenizer": in_bytes}
    if kind == "qwen2" and is_in_bytes:
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        steps = [words, in_bytes | {"use_regex": False}]
        return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if kind == "llama" and not is_in_bytes:
        scheme = "never" if config.add_prefix_space is False else "always" if config.legacy else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        steps = [{"type": "ByteFallback"}, spaces]
        return {
            "normalizer": None,
            "pre_tokenizer": spaces,
            "decoder": {"type": "Sequence", "decoders": steps},
        }
    return {}


def _normalizers(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    normalizer = document.get("normalizer")
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def _lower_case(document: dict[str, Any]) -> None:
    """In the tokenizer, which finds its special tokens first."""
    steps = _normalizers(document)
    if not any(step["type"] == "Lowercase" or step.get("lowercase") for step in steps):
        document["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
