"""Which file of a model's folder is what. The client reads this itself, and the dashboard asks the server."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

HUB_PREFIX = "hf://"
TOKENIZER, PREPROCESSOR, MODULES = "tokenizer.json", "preprocessor_config.json", "modules.json"
PROCESSOR = "processor_config.json"
SENTENCE_FILES = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

_USUAL_MODELS = ("onnx/model.onnx", "model.onnx")
_ENCODER_FILES = (TOKENIZER, "tokenizer_config.json", "config.json", PREPROCESSOR, PROCESSOR, *SENTENCE_FILES)
_DECODER_FILES = ("generation_config.json", "chat_template.jinja")
_PIPELINE_FILES = (MODULES, "config_sentence_transformers.json")
_STEP_FILES = ("config.json", "model.safetensors")
_OLDER_TOKENIZERS = ("vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model")
_TOKENIZER_EXTRAS = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "tokenizer_config.json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def names_in(root: Path) -> set[str]:
    """The paths of a folder on disk, as deep as a model's files lie and without the hidden ones."""
    paths = (path.relative_to(root) for pattern in ("*", "*/*", "*/*/*") for path in root.glob(pattern))
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return {path.as_posix() for path in visible if (root / path).is_file()}


def is_decoder(architectures: object) -> bool:
    endings = ("ForCausalLM", "LMHeadModel")
    return isinstance(architectures, list) and any(str(name).endswith(endings) for name in architectures)


class Layout(ABC):
    names: Collection[str]
    """The path of each file in the folder."""

    @abstractmethod
    def read(self, name: str) -> bytes | str: ...

    def first(self, name: str, *subfolders: str) -> str | None:
        paths = (str(PurePosixPath(subfolder, name)) for subfolder in subfolders)
        return next((path for path in paths if path in self.names), None)

    def json(self, name: str | None) -> Any:
        """None if the file is absent or faulty. A build names the fault."""
        with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
            return json.loads(self.read(name)) if name and name in self.names else None
        return None

    @cached_property
    def steps(self) -> list[tuple[str, str]]:
        """The type and the path of each step in modules.json."""
        with suppress(TypeError, KeyError, AttributeError):  # A build names the fault.
            return [(str(module["type"]), str(module.get("path", ""))) for module in self.json(MODULES)]
        return []

    @cached_property
    def encoder(self) -> str:
        """The subfolder of the step that the model is."""
        return next((path for kind, path in self.steps if kind.endswith("Transformer")), "")

    @property
    def has_weights(self) -> bool:
        """Of PyTorch, from which a model can be exported."""
        return any(self.first(name, self.encoder) for name in _WEIGHTS)

    @property
    def models(self) -> list[str]:
        return sorted(name for name in self.names if name.lower().endswith((".onnx", ".tflite")))

    @property
    def preferred_onnx(self) -> list[str]:
        """The usual file, or else all that could be meant."""
        onnx = [name for name in self.models if name.lower().endswith(".onnx")]
        return [name for name in _USUAL_MODELS if name in onnx][:1] or onnx

    @property
    def tokenizer_files(self) -> list[str]:
        """Wherever they lie, and whether or not an upload needs them."""
        known = {TOKENIZER, *_OLDER_TOKENIZERS, *_TOKENIZER_EXTRAS}
        return sorted(name for name in self.names if PurePosixPath(name).name in known)

    @property
    def has_older_tokenizer(self) -> bool:
        """One from which a tokenizer.json can be exported."""
        return any(self.first(each, self.encoder) for each in _OLDER_TOKENIZERS)

    def encoder_files(self, model: str | None) -> dict[str, str]:
        """Paths, by the names under which an upload has them."""
        homes = (self.encoder, "", str(PurePosixPath(model or "").parent))
        config = self.json(self.first("config.json", *homes))
        generates = isinstance(config, dict) and is_decoder(config.get("architectures")) and not self.steps
        names = _ENCODER_FILES + _DECODER_FILES * generates
        return {each: path for each in names if (path := self.first(each, *homes))}

    @property
    def pipeline_files(self) -> dict[str, str]:
        """Likewise, for the steps after the encoder."""
        steps = (path for kind, path in self.steps if path and not kind.endswith("Transformer"))
        names = (*_PIPELINE_FILES, *(self.first(each, step) for step in steps for each in _STEP_FILES))
        return {name: name for name in names if name and name in self.names}

    def takes_images(self, model: str | None) -> bool:
        found = self.encoder_files(model)
        config = self.json(found.get("config.json"))
        return (
            PREPROCESSOR in found
            or PROCESSOR in found
            or (isinstance(config, dict) and "pretrained_cfg" in config)
        )
