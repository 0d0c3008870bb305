"""The Conv of `reduce_fp32_to_int8`: int8 filters, times an image that is quantized as a whole.

Its parts are the steps and a scale for each filter. Calibration adds two: `multipliers` for the input's
channels, and the `bounds` of their products: low, high and the least span. An image's 256 steps cover its own values
and, unless those span less than the least, low and high too. So nothing clips, a weak image keeps its digits, no
image affects another, and nearly always the step is known before the image is.
A model that came with its own range has the attribute `clips`, and saturates at the bounds.
"""

import math
from collections.abc import Sequence

import numpy as np

from engine.ir import dtypes
from engine.ir.dtypes import FLOAT32, INT8, Array
from engine.ir.formats.base import Attributes, Calibrator, NodeWriter, Parts, QuantizedFormat
from engine.ir.formats.fitting import Moments, balance
from engine.ir.formats.pairs import in_steps, with_safe_pairs
from engine.ir.formats.steps import asymmetric_steps, product_obstacle, write_bytes, write_product
from engine.ir.sliding import convolve, windows

# An image beyond the bounds costs a layer a second pass, so they leave room. It costs one bit.
_HEADROOM = 2
# An image that would use fewer of the bounds' 256 steps is worth that second pass.
_FEWEST_STEPS = 32
# A channel's peak is half trusted after so many pixels. Trusted too soon, it makes many images outgrow the bounds.
_PIXELS_TO_TRUST = 10_000
_WINDOWS_PER_IMAGE, _MOST_WINDOWS = 256, 8192
_MOST_RANGES = 64
_WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


class Int8Filters(QuantizedFormat):
    kind = "Conv"

    def obstacle(self, weights: Array, attributes: Attributes) -> str | None:
        groups = attributes.get("group", 1)
        if weights.ndim < 3 or groups < 1 or len(weights) % groups:
            return "its weights do not suit its groups"
        if groups > 1 and weights.shape[1] == 1:
            return "a depthwise Conv has few weights, and gains nothing from int8"
        return product_obstacle(weights, math.prod(weights.shape[1:]))

    def calibrator(self, layers: Sequence[tuple[Array, Attributes]]) -> Calibrator:
        return _Calibrator(layers)

    def encode(self, weights: Array, attributes: Attributes) -> Parts:
        exact, scales = in_steps(dtypes.convert(weights, FLOAT32))
        return with_safe_pairs(np.rint(exact).clip(-127, 127)), scales

    def decode(self, parts: Parts, attributes: Attributes) -> Array:
        weights = parts[0] * _along(parts[1], 0, parts[0].ndim)
        return np.asarray(weights * _per_weight(parts[2], weights, attributes) if parts[2:] else weights)

    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        low, high, least_span = parts[3] if parts[2:] else np.zeros(3, np.float32)
        if parts[2:] and data.shape[1:2] == parts[2].shape:
            data = data * _along(parts[2], 1, data.ndim)
        if attributes.get("clips"):
            data = data.clip(low, high)
        images = data.reshape(len(data), math.prod(data.shape[1:]))
        steps, scales = asymmetric_steps(images, float(low), float(high))
        is_weak = images.max(axis=1, initial=0) - images.min(axis=1, initial=0) < least_span
        if not attributes.get("clips"):
            steps[is_weak], scales[is_weak] = asymmetric_steps(images[is_weak])
        # Float64 holds these integer sums exactly.
        sums = convolve(attributes, steps.reshape(data.shape).astype(np.float64), parts[0].astype(np.float64))
        return np.asarray(
            sums.astype(np.float32) * (_along(scales, 0, data.ndim) * _along(parts[1], 1, data.ndim))
        )

    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        rank = len(attributes["kernel_shape"]) + 2

        def by_channel(vector: str) -> str:
            return writer.add("Reshape", vector, writer.constant([-1] + [1] * (rank - 2), "int64"))

        def further(bound: str, value: str, sign: str) -> str:
            """Before opset 8, Max and Min do not broadcast."""
            ends = (value, bound) if sign == "Add" else (bound, value)
            return writer.add(sign, bound, writer.add("Relu", writer.add("Sub", *ends)))

        low = high = least_span = zero = writer.constant(0, FLOAT32)
        if parts[2:]:
            data = writer.add("Mul", data, by_channel(parts[2]))
            low, high, least_span = (
                writer.add("Gather", parts[3], writer.constant(index, "int64")) for index in range(3)
            )
        if not attributes.get("clips"):
            own_low = further(zero, writer.reduce("ReduceMin", data, range(1, rank)), "Sub")
            own_high = further(zero, writer.reduce("ReduceMax", data, range(1, rank)), "Add")
            is_weak = writer.add("Less", writer.add("Sub", own_high, own_low), least_span)
            is_strong = writer.cast(writer.add("Not", is_weak), FLOAT32)
            low = further(writer.add("Mul", low, is_strong), own_low, "Sub")
            high = further(writer.add("Mul", high, is_strong), own_high, "Add")
        image = write_bytes(writer, data, low, high)
        window = {name: attributes[name] for name in _WINDOW_ATTRIBUTES if name in attributes}
        grouped = window | {"group": attributes.get("group", 1)}
        sums = write_product(writer, "Conv", image.bytes, parts[0], grouped)
        # ONNX has one zero point for a whole batch. So each image's own is convolved apart, as one channel.
        zeros = writer.add("Mul", writer.reduce("ReduceMax", image.bytes, [1]), writer.constant(0, FLOAT32))
        totals = writer.reduce("ReduceSum", writer.cast(parts[0], FLOAT32), [1])
        missing = writer.add("Conv", writer.add("Add", zeros, image.lowest), totals, **window)
        scales = writer.add("Mul", image.step, by_channel(parts[1]))
        return writer.add("Mul", writer.add("Add", sums, missing), scales)


INT8_FILTERS = Int8Filters("int8_filters", INT8, bits=8, max_error=0.15, kernel="int8", rounds_input=True)


def without_least_span(parts: Parts) -> tuple[Array, ...]:
    """Calibrated parts under which even the weakest image keeps the bounds' step."""
    return *parts[:3], parts[3] * np.array([1, 1, 0], np.float32)


class _Calibrator:
    def __init__(self, layers: Sequence[tuple[Array, Attributes]]) -> None:
        self._layers = layers
        self._seen = [Moments(weights[0].size, attributes.get("group", 1)) for weights, attributes in layers]
        channels = layers[0][0].shape[1] * layers[0][1].get("group", 1)
        self._lows, self._highs = np.zeros((2, channels), np.float32)
        self._pixels, self._energies = 0, np.zeros(channels)
        self._ranges: list[Array] = []  # Of the first images: each channel's lowest and highest value.
        self._random = np.random.default_rng(0)

    def see(self, data: Array) -> None:
        for image in data:
            pixels = image.reshape(len(image), -1)
            lows, highs = pixels.min(axis=1, initial=0), pixels.max(axis=1, initial=0)
            if not np.isfinite(highs - lows).all():
                continue
            self._lows, self._highs = np.minimum(self._lows, lows), np.maximum(self._highs, highs)
            self._pixels += pixels.shape[1]
            self._energies += np.square(pixels, dtype=np.float64).sum(axis=1)
            if len(self._ranges) < _MOST_RANGES:
                self._ranges.append(np.stack([lows, highs]))
            for (weights, attributes), seen in zip(self._layers, self._seen, strict=True):
                if seen.count < _MOST_WINDOWS:
                    seen.add(self._some_windows(image, weights.shape[2:], attributes))

    def _some_windows(self, image: Array, kernel: Sequence[int], attributes: Attributes) -> Array:
        found = np.moveaxis(windows(attributes, image[None], kernel, 0)[0], 0, len(kernel))
        places = found.shape[: len(kernel)]
        chosen = self._random.permutation(math.prod(places))[:_WINDOWS_PER_IMAGE]
        return np.reshape(found[np.unravel_index(chosen, places)], (len(chosen), -1))

    def _bounds(self, multipliers: Array) -> Array:
        low, high = (
            (self._lows * multipliers).min() * _HEADROOM,
            (self._highs * multipliers).max() * _HEADROOM,
        )
        return np.array([low, high, (high - low) * _FEWEST_STEPS / 255], np.float32)

    def _noise(self, multipliers: Array, weight_squares: Array) -> float:
        """In proportion to the squared error that rounding the data and the weights gives the median image."""
        low, high, least_span = self._bounds(multipliers).tolist()
        own = float(np.median(np.ptp(np.array(self._ranges) * multipliers, axis=(1, 2))))
        step = (own if own < least_span else high - low) / 255
        squares = np.square(multipliers, dtype=np.float64)
        noise = step * step * (weight_squares / squares).sum()
        for weights, attributes in self._layers:
            groups = attributes.get("group", 1)
            largest = (
                np.abs(weights / _per_weight(multipliers, weights, attributes))
                .reshape(groups, -1, weights[0].size)
                .max(axis=2)
            )
            energies = (self._energies / self._pixels * squares).reshape(groups, -1).sum(axis=1)
            noise += np.square(largest / 127, dtype=np.float64).sum(axis=1) @ energies * weights[0, 0].size
        return float(noise)

    def encode(self) -> Sequence[Parts] | None:
        if not all(seen.is_usable() for seen in self._seen):
            return None
        squares = np.sum([_squares_by_channel(*layer) for layer in self._layers], axis=0)
        peaks, trust = np.maximum(self._highs, -self._lows), self._pixels / (self._pixels + _PIXELS_TO_TRUST)
        multipliers = min(
            (balance(peaks, np.sqrt(squares), lean) for lean in np.linspace(0, trust, 4)),
            key=lambda each: self._noise(each, squares),
        )
        shared = multipliers, self._bounds(multipliers)
        encoded = []
        for (weights, attributes), seen in zip(self._layers, self._seen, strict=True):
            exact, scales = in_steps(weights / _per_weight(multipliers, weights, attributes))
            groups, depth = attributes.get("group", 1), weights[0].size
            columns = exact.reshape(groups, -1, depth).transpose(0, 2, 1).reshape(groups * depth, -1)
            steps = seen.round(columns, np.repeat(multipliers, weights[0, 0].size))
            steps = steps.reshape(groups, depth, -1).transpose(0, 2, 1).reshape(weights.shape)
            encoded.append((with_safe_pairs(steps), scales, *shared))
        return encoded


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([vector.size if each == axis else 1 for each in range(rank)])


def _per_weight(per_channel: Array, weights: Array, attributes: Attributes) -> Array:
    groups = attributes.get("group", 1)
    repeated = np.repeat(per_channel.reshape(groups, -1), len(weights) // groups, axis=0)
    return repeated.reshape(*weights.shape[:2], *[1] * (weights.ndim - 2))


def _squares_by_channel(weights: Array, attributes: Attributes) -> Array:
    grouped = weights.reshape(attributes.get("group", 1), -1, weights.shape[1], weights[0, 0].size)
    return np.asarray(np.square(grouped, dtype=np.float64).sum(axis=(1, 3)).ravel())
