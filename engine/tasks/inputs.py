"""Takes the texts or the images out of a request."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from engine.encoding.encoder import Encoder
from engine.errors import InvalidInput, TooLarge
from engine.images.decoding import from_base64
from engine.images.model import ImageModel, Picture
from engine.tasks.base import CuttingRequest, Limits, Reading
from engine.text.model import TextModel
from engine.text.reading import Text, is_one_step

_STEP_SECONDS = 0.025


def read_input(
    request: CuttingRequest,
    given: object,
    encoder: Encoder,
    limits: Limits,
    *outputs: str,
    takes_pairs: bool = False,
    **how: Any,
) -> Reading:
    """`given` is the field "input". `how` is for `TextModel.reader`."""
    if not isinstance(encoder, ImageModel):
        return read_texts(request, texts_in(given, limits, takes_pairs=takes_pairs), encoder, *outputs, **how)
    if any(how.values()):
        raise InvalidInput("a prompt goes with a text, not with an image.")
    images = texts_in(given, Limits(max_texts=limits.max_images), kind="image")

    def steps() -> Iterator[list[Picture]]:
        # Steps start small, so that the runs can start, and grow, since each costs a trip to the event loop.
        step: list[Picture] = []
        for index, text in enumerate(images):
            if not step:
                due = time.thread_time() + _STEP_SECONDS
            label = f"image {index}"
            step.append(encoder.read(from_base64(str(text), label), label, index, limits.max_image_pixels))
            earlier = index + 1 - len(step)
            if len(step) >= 2 * earlier or time.thread_time() >= due or index == len(images) - 1:
                yield step
                step = []

    return Reading(steps(), is_brief=False, outputs=outputs, count=len(images))


def read_texts(
    request: CuttingRequest,
    texts: Sequence[Text],
    encoder: Encoder,
    *outputs: str,
    per_source: int = 1,
    **how: Any,
) -> Reading:
    assert isinstance(encoder, TextModel)
    cuts_left = None if request.truncation_direction is None else request.truncation_direction == "left"
    reader = encoder.reader(truncate=request.truncate, cuts_left=cuts_left, **how)
    is_instant = reader.is_instant(texts)
    return Reading(reader.steps(texts, per_source), is_instant or is_one_step(texts), outputs, is_instant)


def texts_in(given: object, limits: Limits, *, takes_pairs: bool = False, kind: str = "text") -> list[Text]:
    if _holds_token_ids(given):
        raise InvalidInput(
            '"input" holds token ids, which would mean other words to this model. Send the texts. '
            "In LangChain, set check_embedding_ctx_length=False."
        )
    if given == []:
        raise InvalidInput(f'"input" is empty. Send at least one {kind}.')
    texts: list[Text] = []
    for index, item in enumerate(listed("input", [given] if isinstance(given, str) else given, limits, kind)):
        match item:
            case "":
                raise InvalidInput(f'{kind} {index} of "input" is empty. Leave it out.')
            case str():
                texts.append(item)
            case [str(first), str(second)] if takes_pairs:
                texts.append((first, second))
            case _:
                wanted = "a string or a pair of them" if takes_pairs else "a string"
                raise InvalidInput(f'item {index} of "input" is not {wanted}.')
    return texts


def listed(field: str, given: object, limits: Limits, kind: str = "text") -> list[Any]:
    if not isinstance(given, list):
        raise InvalidInput(f'"{field}" must be a list of {kind}s.')
    if len(given) > limits.max_texts:
        raise TooLarge(
            f'"{field}", with {len(given):,} items, is over the limit of {limits.max_texts:,} '
            f"(the server's --max-{kind}s)."
        )
    return given


def _holds_token_ids(given: object) -> bool:
    match given:
        case [int(), *_] | [[int(), *_], *_]:
            return True
    # A long list of numbers arrives unparsed, as none of JSON's types.
    return not isinstance(given, str | list | dict | int | float | None)
