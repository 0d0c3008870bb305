"""Makes the ONNX file and the tokenizer.json that a model's folder lacks. It needs the `export` extra."""

import importlib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from service.client.decoder_export import check_supported, trace_decoder
from service.client.repositories import Repository, UnusableFolder
from service.wire.folder_layout import is_decoder

TOWERS = {"text_model.onnx": "text", "vision_model.onnx": "image"}
"""What --file calls the halves of a model such as CLIP."""

_OPSET = 17
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_ENCODER_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
# Tracing would drop a mask that hides nothing, so the texts differ in length.
_TRACED = ["A text to trace the model with.", "Another."]
_CHECKED = [
    "Short.",
    "These differ from the traced ones, in number as well as in their lengths.",
    "And a third.",
]
_LARGEST_ERROR = 1e-3


@dataclass(frozen=True)
class _Recipe:
    loader: str
    """The name of transformers' class."""
    output: str
    has_token_axis: bool = False
    method: str = "__call__"


_DECODER = _Recipe("AutoModelForCausalLM", "logits", has_token_axis=True)
_BY_ENDING = {
    "ForSequenceClassification": _Recipe("AutoModelForSequenceClassification", "logits"),
    "ForTokenClassification": _Recipe("AutoModelForTokenClassification", "logits", has_token_axis=True),
    "ForImageClassification": _Recipe("AutoModelForImageClassification", "logits"),
    "ForImageClassificationWithTeacher": _Recipe("AutoModelForImageClassification", "logits"),
}


def export_model(
    folder: Repository,
    subfolder: str,
    scratch: Path,
    steps: Collection[str],
    file: str | None,
    *,
    takes_texts: bool,
) -> tuple[Path, dict[str, Path]]:
    """The model's path, beside which lies only its external data; and files to use in place of the folder's."""
    path = scratch / "onnx" / "model.onnx"
    path.parent.mkdir()
    own = folder.json(folder.first("config.json", subfolder))
    own = own if isinstance(own, dict) else {}
    is_timm = "pretrained_cfg" in own
    with _exporting(folder.place, "ONNX file", "torch", *["timm"] * is_timm, "transformers") as (
        torch,
        *_,
        transformers,
    ):
        if own.get("auto_map"):  # The library would run a class of its own in its place, or none.
            raise ValueError(
                'its "auto_map" asks for its own code, which is never run. Export it to ONNX yourself'
            )
        origin = _origin(folder, subfolder)
        config = transformers.AutoConfig.from_pretrained(folder.place, **origin)
        tower = _tower(config, file)
        takes_texts = takes_texts if tower is None else tower == "text"
        recipe = _recipe(config, steps, tower, takes_texts=takes_texts)
        model, loading = getattr(transformers, recipe.loader).from_pretrained(
            folder.place, dtype=torch.float32, use_kernels=False, output_loading_info=True, **origin
        )
        recipe = _without_missing_weights(recipe, loading["missing_keys"])
        if recipe is _DECODER:
            model.set_attn_implementation("eager")
            trace_decoder(torch, transformers, model, path, _OPSET, _check)
            return path, {}
        model.config.use_cache = False
        if takes_texts:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder.place, **origin)
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            encoded = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (_TRACED, _CHECKED))
            traced, checked = ({name: each[name] for name in _INPUTS if name in each} for each in encoded)
        else:
            size = _image_size(transformers, folder, origin, own)
            random = torch.Generator().manual_seed(0)
            traced, checked = (
                {"pixel_values": torch.randn(count, 3, *size, generator=random)} for count in (2, 3)
            )
        _trace(torch, model, recipe, traced, checked, path)
    if not (is_timm and recipe.output == "logits"):
        return path, {}
    # timm's folders leave their labels to the library.
    (labelled := scratch / "config.json").write_text(json.dumps(own | {"id2label": model.config.id2label}))
    return path, {"config.json": labelled}


def export_tokenizer(folder: Repository, subfolder: str, scratch: Path) -> Path:
    path = scratch / "tokenizer.json"
    with _exporting(folder.place, "tokenizer.json", "transformers") as (transformers,):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.place, **_origin(folder, subfolder))
        tokenizer.backend_tokenizer.save(str(path))
    return path


def _origin(folder: Repository, subfolder: str) -> dict[str, Any]:
    return {"revision": folder.commit, "subfolder": subfolder, "trust_remote_code": False}


def _tower(config: Any, file: str | None) -> str | None:
    has_towers = hasattr(config, "text_config") and hasattr(config, "vision_config")
    if has_towers and file is None:
        raise ValueError(
            f"it has two towers, and each is a network. Pick one with --file {' or --file '.join(TOWERS)}"
        )
    if file and not has_towers:
        raise ValueError(f'it has no tower "{file}". Leave --file out')
    return TOWERS[file] if file else None


def _recipe(config: Any, steps: Collection[str], tower: str | None, *, takes_texts: bool) -> _Recipe:
    if tower:
        return _Recipe("AutoModel", f"{tower}_embeds", method=f"get_{tower}_features")
    if "SpladePooling" in steps:
        return _Recipe("AutoModelForMaskedLM", "logits", has_token_axis=True)
    architecture = (config.architectures or ["Model"])[0]
    if config.model_type == "timm_wrapper":
        architecture = "ForImageClassification" if config.num_labels else "Model"
    if "Pooling" not in steps:
        if recipe := next(
            (found for ending, found in _BY_ENDING.items() if architecture.endswith(ending)), None
        ):
            return recipe
        if is_decoder([architecture]):
            check_supported(config)
            return _DECODER
        if not architecture.endswith(_ENCODER_ENDINGS):
            raise ValueError(f"it is a {architecture}, which is not an encoder, a decoder or a classifier")
    if not takes_texts:
        return _Recipe("AutoModel", "pooler_output")
    loader = "AutoModelForTextEncoding" if config.is_encoder_decoder else "AutoModel"
    return _Recipe(loader, "last_hidden_state", has_token_axis=True)


def _without_missing_weights(recipe: _Recipe, missing: Collection[str]) -> _Recipe:
    """The library fills those with random numbers. Only a pooler can be done without."""
    is_unused = recipe.output in ("last_hidden_state", "pooler_output")
    if needed := sorted(name for name in missing if not (is_unused and name.startswith("pooler."))):
        more = f" and {len(needed) - 3} more" if len(needed) > 3 else ""
        raise ValueError(f"its checkpoint lacks weights that the model needs: {', '.join(needed[:3])}{more}")
    return (
        _Recipe(recipe.loader, "last_hidden_state")
        if missing and recipe.output == "pooler_output"
        else recipe
    )


def _image_size(
    transformers: Any, folder: Repository, origin: Mapping[str, Any], own: Mapping[str, Any]
) -> tuple[int, ...]:
    from PIL import Image

    if "pretrained_cfg" in own:
        return tuple(own["pretrained_cfg"]["input_size"][1:])
    processor = transformers.AutoImageProcessor.from_pretrained(folder.place, **origin)
    return tuple(processor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[2:])


def _trace(
    torch: Any, model: Any, recipe: _Recipe, traced: Mapping[str, Any], checked: Mapping[str, Any], path: Path
) -> None:
    call: Callable[..., Any] = getattr(model, recipe.method)

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            found = call(**dict(zip(traced, tensors, strict=True)), return_dict=True)
            if recipe.output in ("logits", "last_hidden_state"):
                return found[recipe.output]
            return found["pooler_output"].flatten(1)

    wrapped, batch, tokens = Positional().eval(), {0: "batch"}, {0: "batch", 1: "sequence"}
    axes = {name: tokens if name in _INPUTS else batch for name in traced}
    with torch.no_grad():
        expected = wrapped(*checked.values()).numpy()
        torch.onnx.export(
            wrapped,
            tuple(traced.values()),
            str(path),
            input_names=list(traced),
            output_names=[recipe.output],
            dynamic_axes=axes | {recipe.output: tokens if recipe.has_token_axis else batch},
            opset_version=_OPSET,
            dynamo=False,
        )
    _check(path, {name: tensor.numpy() for name, tensor in checked.items()}, expected)


def _check(path: Path, feed: Mapping[str, Any], expected: Any) -> None:
    """A trace holds only the path that its own inputs took through the code."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [found] = session.run(
        [session.get_outputs()[0].name], {port.name: feed[port.name] for port in session.get_inputs()}
    )
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error <= _LARGEST_ERROR:
        raise ValueError(f"on other inputs the export differs from the model, by {error:.2g}")


@contextmanager
def _exporting(place: str, lacking: str, *libraries: str) -> Iterator[list[Any]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer's, about the library's own code.
        try:
            modules = [importlib.import_module(name) for name in libraries]
        except ImportError as error:
            raise UnusableFolder(
                f'"{place}" has no {lacking}. To have one made, install the export extra: '
                f"pip install '.[export]' in Narrowcast's checkout, or the image's target \"export\". ({error!s:.200})"
            ) from None
        modules[-1].logging.set_verbosity_error()
        modules[-1].logging.disable_progress_bar()
        try:
            yield modules
        except Exception as error:
            cause = " ".join(str(error).split())[:500].rstrip(".")
            raise UnusableFolder(f'"{place}" has no {lacking}, and none could be made: {cause}.') from None
