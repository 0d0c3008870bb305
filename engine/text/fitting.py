"""Fits a tokenizer to a model: which inputs it fills, and how long a text may be."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from engine.description import TaskInfo, TensorInfo
from engine.encoding.encoder import Input, Item
from engine.encoding.folder import Folder, Pooling
from engine.errors import InvalidInput, InvalidModel, InvalidOptions, did_you_mean
from engine.ir import dtypes
from engine.options import Options
from engine.text.model import Conventions, TextModel
from engine.text.reading import Tokens
from engine.text.settings import read_settings

_CONTENTS = {
    "input_ids": "ids",
    "attention_mask": "ones",
    "input_mask": "ones",
    "token_type_ids": "types",
    "segment_ids": "types",
    "position_ids": "positions",
}
_LONGEST_PROBE = 1024


def unfillable(inputs: Sequence[TensorInfo]) -> str | None:
    """Why the model takes no texts, whatever its folder holds."""
    for info in inputs:
        if info.name not in _CONTENTS or len(info.shape or "  ") != 2 or not dtypes.is_tensor(info.dtype):
            return f'no tokenizer can fill the input "{info.name}" {info.shape}'
    return None if any(info.name == "input_ids" for info in inputs) else 'the model has no input "input_ids"'


def text_model(
    inputs: Sequence[TensorInfo], added: Sequence[Input], info: TaskInfo, folder: Folder, options: Options
) -> TextModel:
    settings = read_settings(folder)
    for port in inputs:
        batch, length = port.shape or (None, None)
        if isinstance(length, int) or (isinstance(batch, int) and batch != 1):
            raise InvalidModel(
                f'input "{port.name}" has the fixed shape {port.shape}, and texts differ in length. '
                "Export the model with dynamic axes."
            )
    if (options.max_tokens or 0) > (settings.table_tokens or np.inf):
        raise InvalidOptions(
            f'"max_tokens" is {options.max_tokens}, and the model has {settings.table_tokens} positions.'
        )
    by_prompt = {
        name: min(count, settings.table_tokens or count)
        for name, count in settings.tokens_by_prompt.items()
        if not options.max_tokens
    }
    prompts = dict.fromkeys(by_prompt, "") | prompts_of(folder, options)
    default = options.default_prompt or folder.pipeline_config.default_prompt_name
    if options.default_prompt not in (None, *prompts):
        raise InvalidOptions(
            f'"default_prompt" is "{default!s:.80}", and no prompt has that name.{did_you_mean(str(default), prompts)}'
        )
    if default not in (None, *prompts):
        raise InvalidModel(
            f'"config_sentence_transformers.json" lacks its default prompt, "{default!s:.80}".'
        )
    facts = {
        "max_tokens": options.max_tokens or settings.max_tokens,
        "truncate": options.truncate or not folder.is_current,
        "prompts": prompts,
        "default_prompt_name": default,
    }
    conventions = Conventions(
        lowercases=settings.lowercases,
        cuts_left=settings.cuts_left,
        pools_prompt=all(step.include_prompt for step in folder.steps if isinstance(step, Pooling)),
        first_position=settings.first_position,
        padding_id=settings.padding_id,
        tokens_by_prompt=by_prompt,
    )
    contents = (
        _CONTENTS if settings.has_types else _CONTENTS | {"token_type_ids": "zeros", "segment_ids": "zeros"}
    )
    own = [Input(port.name, port.dtype, contents[port.name]) for port in inputs]
    document = np.frombuffer(settings.tokenizer, np.uint8)
    return TextModel(info.model_copy(update=facts), [*own, *added], conventions, document)


def prompts_of(folder: Folder, options: Options) -> dict[str, str]:
    return {
        name: prompt or "" for name, prompt in (folder.pipeline_config.prompts or {}).items()
    } | options.prompts


def probe(model: TextModel, length: int | None = None) -> Tokens:
    """A text of that many tokens. By default, the shortest that every model must take."""
    tokenizer = model.tokenizer
    shortest, [[word, *_]] = tokenizer.pair.length + 2, tokenizer.split(["a"])
    if (model.info.max_tokens or 0) < shortest:
        raise InvalidModel(f"a limit of {model.info.max_tokens} tokens leaves no room for a text.")
    return Tokens(*tokenizer.single.fill([[word] * ((length or shortest) - tokenizer.single.length)]))


def longest_text(model: TextModel, run: Callable[[Item], object], options: Options) -> int:
    """Only running the model tells where a position table ends that its config does not state."""

    def fails(length: int) -> bool:
        try:
            run(probe(model, length))
        except InvalidInput:
            return True
        return False

    stated = model.info.max_tokens or 0
    if not fails(longest := min(stated, _LONGEST_PROBE)):
        return stated
    limit = bisect.bisect_left(range(longest), True, len(probe(model)), key=fails) - 1
    if options.max_tokens:
        raise InvalidOptions(f'"max_tokens" is {stated}, and the model fails on more than {limit} tokens.')
    return limit
