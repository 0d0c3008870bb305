"""Reads what a Hugging Face or sentence-transformers folder says about its model."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors
from pydantic import BaseModel, PositiveInt, RootModel, ValidationError

from engine.editions import FIRST_EDITION
from engine.errors import InvalidModel
from engine.ir import dtypes
from engine.ir.dtypes import Array

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# In the order in which their results are joined.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WEIGHT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_POOLED = "sentence_embedding"


class _CrossEncoderConfig(BaseModel):
    activation_fn: str | None = None


class ModelConfig(BaseModel, extra="allow"):
    model_type: str | None = None
    architectures: list[str] | None = None
    tokenizer_class: str | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    pad_token_id: int | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    sentence_transformers: _CrossEncoderConfig | None = None
    sbert_ce_default_activation_function: str | None = None

    def is_a(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.architectures or ())


class PipelineConfig(_CrossEncoderConfig):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    max_active_dims: Any = None


class _Module(BaseModel):
    type: str
    path: str = ""


class _Modules(RootModel[list[_Module]]):
    pass


class _PoolingConfig(BaseModel, extra="allow"):
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True


class _StepConfig(BaseModel):
    module_input_name: str = _POOLED
    module_output_name: str | None = None


class _DenseConfig(_StepConfig):
    activation_function: str = "Tanh"
    use_residual: bool = False


Config = TypeVar("Config", bound=BaseModel)


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...]
    include_prompt: bool = True


@dataclass(frozen=True)
class Dense:
    weights: Array
    """Of shape [outputs, inputs]."""
    bias: Array | None
    activation: str
    has_residual: bool
    residual_weights: Array | None


@dataclass(frozen=True)
class Normalize:
    pass


class Splade(BaseModel):
    pooling_strategy: Literal["max", "sum"] = "max"
    activation_function: Literal["relu", "log1p_relu"] = "relu"


Step = Pooling | Dense | Normalize | Splade


class Folder:
    def __init__(self, path: str | PathLike[str], edition: int) -> None:
        self._root = Path(path)
        self.is_current = edition > FIRST_EDITION
        """False for a network that was stored when fewer of a folder's settings were read."""
        self.model_config = self.config("config.json", ModelConfig)
        self.pipeline_config = self.config("config_sentence_transformers.json", PipelineConfig)
        self.steps = tuple(_steps(self._root)) if self.has("modules.json") else ()
        """What follows the encoder."""

    def asks_for_sigmoids(self) -> bool:
        """A cross-encoder's `Identity` only says that the library leaves the logits to its caller."""
        model, own = self.model_config, self.model_config.sentence_transformers or _CrossEncoderConfig()
        for file, setting, path in (  # In the library's order.
            ("config_sentence_transformers.json", "activation_fn", self.pipeline_config.activation_fn),
            ("config.json", "activation_fn", own.activation_fn),
            (
                "config.json",
                "sbert_ce_default_activation_function",
                model.sbert_ce_default_activation_function,
            ),
        ):
            if path and self.is_current:
                name = path.rpartition(".")[2]
                if not path.startswith("torch.") or name not in ("Identity", "Sigmoid"):
                    raise unsupported(file, setting, path)
                return name == "Sigmoid"
        return False

    def has(self, name: str) -> bool:
        return _inside(self._root, name).exists()

    def content(self, name: str) -> bytes:
        return _content(self._root, name)

    def config(self, name: str, kind: type[Config]) -> Config:
        """With its defaults, if the folder lacks the file."""
        return _optional(self._root, name, kind)


def unsupported(file: str, setting: str, value: object) -> InvalidModel:
    return InvalidModel(
        f'"{file}" sets "{setting:.80}" to {value!r:.80}, which would change the answers and is not supported. '
        "Remove it if the model does not need it, or upload the model file alone to serve its tensors."
    )


def _steps(root: Path) -> Iterator[Step]:
    for module in _required(root, "modules.json", _Modules).root:
        kind, config = module.type.rpartition(".")[2], str(PurePosixPath(module.path, "config.json"))
        if kind == "Pooling":
            yield _pooling(_required(root, config, _PoolingConfig))
        elif kind == "Dense":
            yield _dense(root, module.path, _on_pooled(_required(root, config, _DenseConfig), config))
        elif kind == "Normalize":
            if module.path:
                _on_pooled(_optional(root, config, _StepConfig), config)
            yield Normalize()
        elif kind == "SpladePooling":
            yield _optional(root, config, Splade)
        elif kind not in ("Transformer", "MLMTransformer", "Dropout"):
            raise InvalidModel(
                f'"modules.json" has the step "{kind:.80}". '
                "Only Pooling, SpladePooling, Dense and Normalize can follow the encoder."
            )


def _pooling(config: _PoolingConfig) -> Pooling:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if (config.model_extra or {}).get(flag)]
    modes = config.pooling_mode or flagged or "mean"  # The library's own default.
    return Pooling((modes,) if isinstance(modes, str) else tuple(modes), config.include_prompt)


Checked = TypeVar("Checked", bound=_StepConfig)


def _on_pooled(config: Checked, name: str) -> Checked:
    if {config.module_input_name, config.module_output_name or _POOLED} != {_POOLED}:
        raise InvalidModel(
            f'the step in "{name}" does not work on the pooled vector, so it cannot be served.'
        )
    return config


def _dense(root: Path, folder: str, config: _DenseConfig) -> Dense:
    name = str(PurePosixPath(folder, "model.safetensors"))
    try:
        stored = safetensors.deserialize(_content(root, name))
    except safetensors.SafetensorError as error:
        raise InvalidModel(f'"{name}" cannot be read: {error}.') from None
    tensors = {key: _in_float32(tensor, name) for key, tensor in stored}
    if "linear.weight" not in tensors:
        raise InvalidModel(f'"{name}" has no tensor "linear.weight".')
    return Dense(
        tensors["linear.weight"],
        tensors.get("linear.bias"),
        config.activation_function.rpartition(".")[2],
        config.use_residual,
        tensors.get("residual.weight"),
    )


def _in_float32(tensor: dict[str, Any], file: str) -> Array:
    if tensor["dtype"] not in _WEIGHT_DTYPES:
        raise InvalidModel(f'"{file}" holds {tensor["dtype"]} weights, and only floats can be used.')
    values = np.frombuffer(tensor["data"], dtypes.numpy_dtype(_WEIGHT_DTYPES[tensor["dtype"]]))
    return dtypes.convert(values.reshape(tensor["shape"]), dtypes.FLOAT32)


def _optional(root: Path, name: str, kind: type[Config]) -> Config:
    return _required(root, name, kind) if _inside(root, name).exists() else kind()


def _required(root: Path, name: str, kind: type[Config]) -> Config:
    try:
        return kind.model_validate(json.loads(_content(root, name)))
    except ValidationError as error:
        fault = error.errors()[0]
        field = next((f'"{part}"' for part in fault["loc"] if isinstance(part, str)), "its content")
        raise InvalidModel(f'in "{name}", {field} is not valid: {fault["msg"]}.') from None
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f'"{name}" is not JSON: {error!s:.200}.') from None


def _content(root: Path, name: str) -> bytes:
    try:
        return _inside(root, name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidModel(f'the model\'s folder has no "{name}".') from None
    except OSError as error:
        raise InvalidModel(f'"{name}" cannot be read: {error.strerror}.') from None


def _inside(root: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name or len(name.encode(errors="replace")) > 255:
        raise InvalidModel(
            f'"modules.json" names {name!r:.80}, which is not a path inside the model\'s folder.'
        )
    return root / path
