"""Turns images into pixels, and pixels into feeds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from engine.description import TaskInfo, TensorInfo
from engine.encoding.encoder import Encoder, Input
from engine.errors import InvalidInput, InvalidModel
from engine.images.decoding import MOST_PIXELS, decode
from engine.images.preprocessing import Preprocessing
from engine.images.scenes import made_up_scenes
from engine.ir import dtypes
from engine.ir.dtypes import Array
from engine.runtime.feeds import check_feed

_COST_IN_TOKENS = 256  # So that a run has an image for each thread.


@dataclass(frozen=True, slots=True)
class Picture:
    pixels: Array
    """Of the shape [height, width, 3], from 0 to 255."""
    source: int = 0
    is_cut: bool = False

    def __len__(self) -> int:
        return _COST_IN_TOKENS


def takes_images(inputs: Sequence[TensorInfo]) -> bool:
    return len(inputs) == 1 and inputs[0].dtype == dtypes.FLOAT32 and len(inputs[0].shape or ()) == 4


class ImageModel(Encoder):
    """The network's first layers multiply and shift the pixels by two added inputs.

    A request of tensors comes normalised already, and gets ones and zeros for them.
    """

    modality = "image"

    def __init__(self, info: TaskInfo, inputs: Sequence[Input], how: Preprocessing) -> None:
        """`inputs` are for the pixels, the scales and the shifts."""
        self.info = info.model_copy(update={"image_size": how.size})
        self.inputs = inputs
        self._how = how
        self._scales, self._shifts = (
            np.array(each, np.float32).reshape(1, 3, 1, 1) for each in (how.scales, how.shifts)
        )

    def check_fits(self, port: TensorInfo) -> None:
        wanted = (1, 3, *self._how.size)
        if any(
            isinstance(size, int) and size != its for size, its in zip(port.shape or (), wanted, strict=True)
        ):
            raise InvalidModel(
                f'input "{port.name}" has the shape {port.shape}, and the folder makes images of {list(wanted)}.'
            )

    def read(self, content: bytes, label: str, source: int = 0, max_pixels: int = MOST_PIXELS) -> Picture:
        return Picture(decode(content, label, self._how, max_pixels), source)

    def feed(self, items: Sequence[Picture]) -> dict[str, Array]:
        pixels = np.empty((len(items), 3, *self._how.size), np.float32)
        for row, item in zip(pixels, items, strict=True):
            row[...] = item.pixels.transpose(2, 0, 1)
        return self._with_added(pixels, self._scales, self._shifts)

    def own_feed(self, item: Picture) -> dict[str, Array]:
        name = self.inputs[0].name
        return {name: self.feed([item])[name] * self._scales + self._shifts}

    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._with_added(feed[self.inputs[0].name], *self.neutral_inputs.values())

    @property
    def neutral_inputs(self) -> Mapping[str, Array]:
        return {
            self.inputs[1].name: np.ones_like(self._scales),
            self.inputs[2].name: np.zeros_like(self._shifts),
        }

    def items_in(self, sample: Any, inputs: Sequence[TensorInfo]) -> list[Picture]:
        if isinstance(sample, Picture):
            return [sample]
        if isinstance(sample, bytes):
            return [self.read(sample, "it")]
        if not isinstance(sample, Mapping | np.ndarray):
            raise InvalidInput("it is neither an image file's bytes nor a request of tensors.")
        [values] = check_feed(
            inputs, sample if isinstance(sample, Mapping) else {inputs[0].name: sample}
        ).values()
        if values.shape[1:] != (3, *self._how.size):
            raise InvalidInput(
                f"its images have the shape {list(values.shape[1:])}, not {[3, *self._how.size]}."
            )
        return [Picture(image.transpose(1, 2, 0)) for image in (values - self._shifts) / self._scales]

    def built_in_samples(self) -> Sequence[Picture]:
        return list(map(Picture, made_up_scenes(*self._how.size)))

    def to_document(self) -> dict[str, Any]:
        return {"inputs": [asdict(wanted) for wanted in self.inputs], "how": asdict(self._how)}

    @classmethod
    def from_document(cls, document: Mapping[str, Any], info: TaskInfo, *, isolated: bool) -> Self:
        how = Preprocessing(**document["how"] | {"size": tuple(document["how"]["size"])})
        return cls(info, [Input(**wanted) for wanted in document["inputs"]], how)

    def _with_added(self, pixels: Array, scales: Array, shifts: Array) -> dict[str, Array]:
        values = (pixels, *(each.repeat(len(pixels), axis=0) for each in (scales, shifts)))
        return {wanted.name: value for wanted, value in zip(self.inputs, values, strict=True)}
