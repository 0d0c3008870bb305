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
from service.client.repositories import Repository, UnusableFolder, open_repository
from service.wire.folder_layout import HUB_PREFIX, MODULES, SENTENCE_FILES, TOKENIZER
from service.wire.locations import external_data_names, may_take_tokens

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
    name = _choose_model(folder, file)
    found = folder.encoder_files(name)
    takes_texts, takes_images = TOKENIZER in found or folder.has_older_tokenizer, folder.takes_images(name)
    if not (name or takes_texts or takes_images):
        raise UnusableFolder(
            f'"{place}" has no ONNX file, and only models of texts or images can be exported for you.'
        )
    text = _fetched(folder, found) if takes_texts or takes_images else {}
    text |= _fetched(folder, folder.pipeline_files) if text else {}
    may_be_converted = takes_texts and MODULES not in text and not folder.has_weights
    if may_be_converted and (origin := _origin(folder, folder.json(found.get("config.json")))):
        sentence_files = {each: each for each in SENTENCE_FILES if each in origin.names}
        text = _fetched(origin, sentence_files | origin.pipeline_files) | text

    with tempfile.TemporaryDirectory() as scratch:
        if name is None:
            steps = [kind.rpartition(".")[2] for kind, _ in folder.steps] + ["SpladePooling"] * is_sparse
            model, written = export_model(
                folder, folder.encoder, Path(scratch), steps, file, takes_texts=takes_texts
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
        # A speech model has a vocabulary too, for what it writes.
        if takes_texts and TOKENIZER not in text and may_take_tokens(model):
            text[TOKENIZER] = export_tokenizer(folder, folder.encoder, Path(scratch))
        yield ModelFiles(model, data, text)


def _fetched(folder: Repository, paths: dict[str, str]) -> dict[str, Path]:
    return {name: folder.fetch(path) for name, path in paths.items()}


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


def _choose_model(folder: Repository, file: str | None) -> str | None:
    """None if it must be exported from PyTorch's weights."""
    models, has_weights = folder.models, folder.has_weights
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
    choices = folder.preferred_onnx
    if not choices and has_weights:
        return None
    if len(choices := choices or models) > 1:
        raise UnusableFolder(f'"{folder.place}" has several models: {listed}. Pick one with --file.')
    if not choices:
        raise UnusableFolder(f'"{folder.place}" has no ONNX or TFLite file, and no PyTorch weights.')
    return choices[0]
