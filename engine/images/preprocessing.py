"""What a folder says about bringing an image to its model, read as transformers and timm read it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from engine.encoding.folder import Folder, unsupported
from engine.errors import InvalidModel

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers.
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": _BILINEAR, "bicubic": _BICUBIC, "box": 4, "hamming": 5}
_LARGEST_SIDE = 8192
_CONVNEXT_SQUASHES_FROM = 384

_CLIP = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOBILENET = {"size": {"shortest_edge": 256}, "do_center_crop": True, "resample": _BILINEAR}
# Each processor's own defaults. One whose size is a shortest edge reads a bare number as that too.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "beit": {},
    "bit": _CLIP,
    "chineseclip": _CLIP,
    "clip": _CLIP,
    "convnext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "deit": {"size": 256, "do_center_crop": True},
    "mobilenetv1": _MOBILENET,
    "mobilenetv2": _MOBILENET,
    "siglip": {},
    "vit": {"resample": _BILINEAR},
}
_HARMLESS = {
    "processor_class",
    "do_convert_rgb",
    "data_format",
    "device",
    "input_data_format",
    "return_tensors",
}


@dataclass(frozen=True)
class Preprocessing:
    """An image is scaled, and its centre is cut out. Then each value is multiplied and shifted."""

    scaled: tuple[int, int] | int
    """A height and a width, or the length of the shorter side."""
    size: tuple[int, int]
    resample: int
    scales: list[float]
    shifts: list[float]
    rounds_margins: bool = False
    """timm rounds half a pixel of margin to even, and transformers rounds it down."""

    def frame(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """An image's width and height once it is scaled, and the left, top, right and bottom of what is then kept."""
        if isinstance(self.scaled, int):
            scaled = [int(self.scaled * side / min(height, width)) for side in (height, width)]
        else:
            scaled = list(self.scaled)
        margins = ((whole - kept) / 2 for whole, kept in zip(scaled, self.size, strict=True))
        top, left = (round(margin) if self.rounds_margins else math.floor(margin) for margin in margins)
        return (scaled[1], scaled[0]), (left, top, left + self.size[1], top + self.size[0])


_Channels = float | list[float]


class _Processor(BaseModel, extra="allow"):
    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_resize: bool = True
    size: PositiveInt | dict[str, PositiveInt | None] = 224
    default_to_square: bool | None = None
    resample: int = Field(_BICUBIC, ge=0, le=5)
    do_center_crop: bool | None = False
    crop_size: PositiveInt | dict[str, PositiveInt | None] | None = 224
    crop_pct: float | None = Field(None, gt=0, le=1)
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _Channels = 0.5
    image_std: _Channels = 0.5


class _Processors(BaseModel):
    """What transformers saves for a model that has a tokenizer too. It beats an image processor's own file."""

    image_processor: _Processor | None = None


class _Timm(BaseModel):
    input_size: tuple[Literal[3], PositiveInt, PositiveInt]
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    crop_pct: float = Field(0.875, gt=0, le=1)
    crop_mode: Literal["center", "squash"] = "center"
    mean: _Channels = [0.485, 0.456, 0.406]
    std: _Channels = [0.229, 0.224, 0.225]


def describes_images(folder: Folder) -> bool:
    is_timm = "pretrained_cfg" in (folder.model_config.model_extra or {})
    return is_timm or folder.has(_processor_file(folder))


def _processor_file(folder: Folder) -> str:
    return PROCESSOR if folder.config(PROCESSOR, _Processors).image_processor else PREPROCESSOR


def read_preprocessing(folder: Folder) -> Preprocessing:
    timm = (folder.model_config.model_extra or {}).get("pretrained_cfg")
    try:
        found = _of_timm(_Timm.model_validate(timm)) if timm else _of_transformers(folder)
    except ValidationError as error:
        fault = error.errors()[0]
        raise unsupported(
            "config.json", f"pretrained_cfg: {''.join(map(str, fault['loc'][:1]))}", fault["input"]
        ) from None
    scaled = (found.scaled,) * 2 if isinstance(found.scaled, int) else found.scaled
    if max(scaled) > _LARGEST_SIDE or any(
        kept > whole for kept, whole in zip(found.size, scaled, strict=True)
    ):
        raise unsupported(
            "config.json" if timm else _processor_file(folder), "size", f"{found.scaled}, cut to {found.size}"
        )
    return found


def _of_timm(config: _Timm) -> Preprocessing:
    _, height, width = config.input_size
    if height != width and config.crop_mode == "center":
        raise unsupported("config.json", "pretrained_cfg: input_size", config.input_size)
    scaled = math.floor(height / config.crop_pct), math.floor(width / config.crop_pct)
    return Preprocessing(
        scaled if config.crop_mode == "squash" else scaled[0],
        (height, width),
        _FILTERS[config.interpolation],
        *_normalizing(1 / 255, config.mean, config.std),
        rounds_margins=True,
    )


def _of_transformers(folder: Folder) -> Preprocessing:
    file = _processor_file(folder)
    given = folder.config(PROCESSOR, _Processors).image_processor or folder.config(PREPROCESSOR, _Processor)
    named = given.image_processor_type or given.feature_extractor_type or folder.model_config.model_type or ""
    kind = named.lower().partition("imageprocessor")[0].partition("featureextractor")[0]
    if kind not in _PROCESSORS:
        raise unsupported(file, "image_processor_type", named)
    for name, value in (given.model_extra or {}).items():
        if value and name not in _HARMLESS and not name.startswith("_"):
            raise unsupported(file, name, value)
    if not given.do_resize:
        raise unsupported(file, "do_resize", False)
    defaults = _PROCESSORS[kind]
    config = _Processor.model_validate(defaults | given.model_dump(exclude_unset=True, exclude_none=True))
    is_square = (
        not isinstance(defaults.get("size"), dict)
        if config.default_to_square is None
        else config.default_to_square
    )
    scaled = size = _size(file, "size", config.size, is_square)
    if kind == "convnext" and isinstance(scaled, int):
        size = scaled, scaled
        scaled = size if scaled >= _CONVNEXT_SQUASHES_FROM else int(scaled / (config.crop_pct or 1))
    elif config.do_center_crop:
        size = _size(file, "crop_size", config.crop_size or 0, True)
    if isinstance(size, int):  # Each image would have a shape of its own.
        raise unsupported(file, "do_center_crop", False)
    mean, deviation = (config.image_mean, config.image_std) if config.do_normalize else (0, 1)
    factor = config.rescale_factor if config.do_rescale else 1
    return Preprocessing(scaled, size, config.resample, *_normalizing(factor, mean, deviation))


def _size(file: str, name: str, given: int | dict[str, int | None], is_square: bool) -> tuple[int, int] | int:
    if isinstance(given, int):
        return (given, given) if is_square else given
    sides = {key: side for key, side in given.items() if side}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    if sides.keys() == {"shortest_edge"}:
        return sides["shortest_edge"]
    raise unsupported(file, name, given)


def _normalizing(factor: float, mean: _Channels, deviation: _Channels) -> tuple[list[float], list[float]]:
    means, deviations = (each if isinstance(each, list) else [each] * 3 for each in (mean, deviation))
    if len(means) != 3 or len(deviations) != 3 or 0 in deviations:
        raise InvalidModel(
            f"an image's mean and deviation need three numbers each, not {mean!s:.80} and {deviation!s:.80}."
        )
    return [factor / each for each in deviations], [-a / b for a, b in zip(means, deviations, strict=True)]
