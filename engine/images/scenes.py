"""The samples for an upload that brings no photographs.

Overlapping discs whose radii follow a power law have the edges, the flat regions and the spectrum of natural
images. Noise has none of those, and would give int8 the wrong ranges.
"""

from functools import lru_cache

import numpy as np

from engine.ir.dtypes import Array

_SCENES, _DISCS = 24, 500


@lru_cache(1)
def made_up_scenes(height: int, width: int) -> list[Array]:
    random = np.random.default_rng(0)
    return [_scene(random, height, width) for _ in range(_SCENES)]


def _scene(random: np.random.Generator, height: int, width: int) -> Array:
    from PIL import Image, ImageDraw, ImageFilter

    # A photograph has few hues, at many levels of brightness.
    palette = 128 + random.uniform(10, 60) * random.standard_normal((5, 3)) + random.uniform(-50, 50)
    contrast, side = random.uniform(25, 70), max(height, width)
    canvas = Image.new("RGB", (2 * width, 2 * height))
    draw = ImageDraw.Draw(canvas)
    for radius in sorted(2 * side * 0.005 ** (random.random(_DISCS) ** 0.4), reverse=True):
        x, y, stretch = random.uniform(0, 2 * width), random.uniform(0, 2 * height), random.lognormal(0, 0.6)
        colour = palette[random.integers(len(palette))] + contrast * random.standard_normal()
        box = (x - radius * stretch, y - radius / stretch, x + radius * stretch, y + radius / stretch)
        draw.ellipse(box, tuple(colour.clip(0, 255).astype(int).tolist()))
    soft = canvas.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 2))).resize((width, height))
    grain = random.uniform(1, 8) * random.standard_normal((height, width, 1))
    return np.asarray((np.asarray(soft) + grain).clip(0, 255).astype(np.uint8))
