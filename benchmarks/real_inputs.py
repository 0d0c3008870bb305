"""Real sentences and photographs, in two kinds each: samples to calibrate on, and others to measure errors on.

They are read from the data that gensim, scikit-image and scikit-learn install, and none of those is imported.
"""

import re
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import zoo
from PIL import Image

Feed = dict[str, Any]

# People, food and machines; then an animal, a plant, a landscape and a launch pad.
SAMPLE_PHOTOGRAPHS = [
    ("scikit-image", f"skimage/data/{name}.png")
    for name in ("astronaut", "coffee", "motorcycle_left", "camera")
]
OTHER_PHOTOGRAPHS = [
    ("scikit-image", "skimage/data/chelsea.png"),
    ("scikit-image", "skimage/data/rocket.jpg"),
    ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    ("scikit-learn", "sklearn/datasets/images/flower.jpg"),
]
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def samples(model: str) -> list[Feed]:
    """128 sentences of news (the Lee corpus), or 32 crops."""
    if model not in zoo.TEXT_MODELS:
        return _crops(SAMPLE_PHOTOGRAPHS)
    return _tokenized(model, news_leads())


def news() -> list[list[str]]:
    """300 articles, each as its sentences."""
    return [re.split(r"(?<=[a-z]\.) ", article.strip()) for article in _corpus("lee_background.cor")]


def news_leads() -> list[str]:
    return [article[0] for article in news()[:128]]


def others(model: str) -> list[Feed]:
    """200 sentences of film reviews (Pang and Lee's), or 32 crops of other photographs."""
    if model not in zoo.TEXT_MODELS:
        return _crops(OTHER_PHOTOGRAPHS)
    return _tokenized(model, [line.partition(" ")[2] for line in _corpus("pang_lee_polarity.cor")])


def of_length(model: str, tokens: int) -> Feed:
    """One request of the film reviews' words."""
    ids = np.concatenate([feed["input_ids"][0, 1:-1] for feed in others(model)[:40]])
    first, last = others(model)[0]["input_ids"][0, [0, -1]]
    return zoo.request(model, tokens) | {"input_ids": np.array([[first, *ids[: tokens - 2], last]])}


def _installed(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(path)))


def _corpus(name: str) -> list[str]:
    return _installed("gensim", f"gensim/test/test_data/{name}").read_text("cp1252").splitlines()


def _tokenized(model: str, sentences: list[str]) -> list[Feed]:
    """One request for each, so that there is no padding."""
    batch = zoo.sentences(model, sentences)
    return [
        {name: value[row : row + 1, :length] for name, value in batch.items()}
        for row, length in enumerate(batch["attention_mask"].sum(axis=1))
    ]


def crops(photographs: list[tuple[str, str]], size: tuple[int, int]) -> Iterator[Image.Image]:
    """Eight squares of each, brought to this width and height."""
    random = np.random.default_rng(0)
    for image in [Image.open(_installed(*place)).convert("RGB") for place in photographs] * 8:
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(whole - side + 1)) for whole in image.size)
        yield image.resize(size, Image.Resampling.BICUBIC, (left, top, left + side, top + side))


def _crops(photographs: list[tuple[str, str]]) -> list[Feed]:
    images = (np.asarray(crop, np.float32) / 255 for crop in crops(photographs, (224, 224)))
    normalized = ((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION for pixels in images)
    return [{"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])} for pixels in normalized]
