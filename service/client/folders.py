"""Finds the model, and what describes its inputs and its pooling, in a folder or a Hugging Face repository."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import yaml

from service.client.exporting import TOWERS, export_model, export_tokenizer
from service.client.locations import external_data_names
from service.client.repositories import HUB_PREFIX, Repository, UnusableFolder, open_repository

TOKENIZER, PREPROCESSOR, MODULES = "tokenizer.json", "preprocessor_config.json", "modules.json"

_USUAL_MODELS = ("onnx/model.onnx", "model.onnx")
_SENTENCE_FILES = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_ENCODER_FILES = (TOKENIZER, "tokenizer_config.json", "config.json", PREPROCESSOR, *_SENTENCE_FILES)
_PIPELINE_FILES = (MODULES, "config_sentence_transformers.json")
_STEP_FILES = ("config.json", "model.safetensors")
_OLDER_TOKENIZERS = ("vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_SIZES = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    data: dict[str, Path]
    text: dict[str, Path]
    """Empty for a model with neither a tokenizer nor an image processor."""


def is_folder(model: object) -> bool:
    if not isinstance(model, str | os.PathLike):
        return False
    return str(model).startswith(HUB_PREFIX) or Path(model).is_dir()


@contextmanager
def model_files(place: str, file: str | None, *, is_sparse: bool = False) -> Iterator[ModelFiles]:
    """What had to be exported is deleted at the end of the block."""
    folder = open_repository(place)
    encoder = next((path for kind, path in _modules(folder) if kind.endswith("Transformer")), "")
    has_weights = any(folder.first(name, encoder) for name in _WEIGHTS)
    name = _choose_model(folder, file, has_weights)
    homes = (encoder, "", str(PurePosixPath(name or "").parent))
    found = {each: path for each in _ENCODER_FILES if (path := folder.first(each, *homes))}
    config = folder.json(found.get("config.json"))
    takes_texts = TOKENIZER in found or any(folder.first(each, encoder) for each in _OLDER_TOKENIZERS)
    takes_images = PREPROCESSOR in found or (isinstance(config, dict) and "pretrained_cfg" in config)
    if not (name or takes_texts or takes_images):
        raise UnusableFolder(
            f'"{place}" has no ONNX file, and only models of texts or images can be exported for you.'
        )
    text = {each: folder.fetch(path) for each, path in found.items() if takes_texts or takes_images}
    text |= _pipeline_files(folder) if text else {}
    if takes_texts and MODULES not in text and not has_weights and (origin := _origin(folder, config)):
        sentence_files = {each: origin.fetch(each) for each in _SENTENCE_FILES if each in origin.names}
        text = sentence_files | _pipeline_files(origin) | text

    with tempfile.TemporaryDirectory() as scratch:
        if name is None:
            steps = [kind.rpartition(".")[2] for kind, _ in _modules(folder)] + ["SpladePooling"] * is_sparse
            model, written = export_model(
                folder, encoder, Path(scratch), steps, file, takes_texts=takes_texts
            )
            data = {path.name: path for path in model.parent.iterdir() if path != model}
            text |= written
        else:
            model = folder.fetch(name)
            beside = {
                each: posixpath.join(posixpath.dirname(name), posixpath.normpath(each))
                for each in external_data_names(model)
            }
            data = {each: folder.fetch(path) for each, path in beside.items() if path in folder.names}
        if takes_texts and TOKENIZER not in text:
            text[TOKENIZER] = export_tokenizer(folder, encoder, Path(scratch))
        yield ModelFiles(model, data, text)


def _modules(folder: Repository) -> list[tuple[str, str]]:
    """Each step's type and path."""
    with suppress(TypeError, KeyError, AttributeError):  # The server names the fault.
        return [(str(module["type"]), str(module.get("path", ""))) for module in folder.json(MODULES)]
    return []


def _pipeline_files(folder: Repository) -> dict[str, Path]:
    steps = (path for kind, path in _modules(folder) if path and not kind.endswith("Transformer"))
    names = (*_PIPELINE_FILES, *(folder.first(each, step) for step in steps for each in _STEP_FILES))
    return {name: folder.fetch(name) for name in names if name and name in folder.names}


def _origin(folder: Repository, config: object) -> Repository | None:
    """The sentence-transformers model that a repository on the hub was converted from, by its card."""
    if folder.commit is None or "README.md" not in folder.names or not isinstance(config, dict):
        return None
    try:
        card = yaml.safe_load(folder.fetch("README.md").read_bytes().split(b"---")[1])
        [base] = [card["base_model"]] if isinstance(card["base_model"], str) else card["base_model"]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return None
    is_classifier = any("Classification" in str(name) for name in config.get("architectures") or ())
    if is_classifier or card.get("base_model_relation", "quantized") != "quantized":
        return None
    with suppress(UnusableFolder):  # The server then refuses to guess, and names the options.
        origin = open_repository(f"{HUB_PREFIX}{base}")
        theirs = origin.json("config.json")
        if (
            MODULES in origin.names
            and isinstance(theirs, dict)
            and all(config.get(key) == theirs.get(key) for key in _SIZES)
        ):
            return origin
    return None


def _choose_model(folder: Repository, file: str | None, has_weights: bool) -> str | None:
    """None if it must be exported from PyTorch's weights."""
    models = sorted(name for name in folder.names if name.lower().endswith((".onnx", ".tflite")))
    listed = ", ".join(f'"{name}"' for name in models[:20]) or "none"
    if file is not None:
        wanted = PurePosixPath(file.replace("\\", "/"))
        matches = (
            [str(wanted)]
            if str(wanted) in models
            else [name for name in models if name.endswith(f"/{wanted}")]
        )
        if not matches and has_weights and file in TOWERS:
            return None
        if len(matches) != 1:
            raise UnusableFolder(
                f'"{file}" is not one of the models in "{folder.place}", which are {listed}.'
            )
        return matches[0]
    onnx = [name for name in models if name.lower().endswith(".onnx")]
    choices = [name for name in _USUAL_MODELS if name in onnx][:1] or onnx
    if not choices and has_weights:
        return None
    if len(choices := choices or models) > 1:
        raise UnusableFolder(f'"{folder.place}" has several models: {listed}. Pick one with --file.')
    if not choices:
        raise UnusableFolder(f'"{folder.place}" has no ONNX or TFLite file, and no PyTorch weights.')
    return choices[0]
