"""Traces a decoder with its cache as inputs and outputs, under the names that published ONNX files use."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
# With these, a position's angles depend on the length of the whole text, and a trace would fix that.
_BY_LENGTH = ("dynamic", "longrope")


def check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f'it is a decoder of the type "{config.model_type}", and only these can be exported for you: '
            f"{', '.join(FAMILIES)}. Export it to ONNX yourself, with its cache"
        )
    if (kind := (getattr(config, "rope_parameters", None) or {}).get("rope_type")) in _BY_LENGTH:
        raise ValueError(f'its "rope_type" is "{kind}", whose positions change as a text grows')


def trace_decoder(
    torch: Any,
    transformers: Any,
    model: Any,
    path: Path,
    opset: int,
    check: Callable[[Path, Mapping[str, Any], Any], None],
) -> None:
    config = model.config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    pasts, presents = ([f"{when}.{part}" for part in parts] for when in ("past_key_values", "present"))
    random = torch.Generator().manual_seed(0)

    def feed(batch: int, past: int, new: int) -> dict[str, Any]:
        mask = torch.ones(batch, past + new, dtype=torch.int64)
        mask[0, 0] = 0  # Tracing would drop a mask that hides nothing.
        return {
            "input_ids": torch.randint(config.vocab_size, (batch, new), generator=random),
            "attention_mask": mask,
            "position_ids": torch.arange(past, past + new).repeat(batch, 1),
            **{name: torch.randn(batch, heads, past, size, generator=random) for name in pasts},
        }

    class WithCache(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache()  # Without a config, no layer drops what leaves its window.
            for index in range(config.num_hidden_layers):
                cache.layers.append(layer := transformers.DynamicLayer())
                layer.lazy_initialization(past[2 * index], past[2 * index + 1])
                layer.keys, layer.values = past[2 * index : 2 * index + 2]
            found = model(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
            )
            return found.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    wrapped, traced, checked = WithCache().eval(), feed(2, 3, 4), feed(3, 7, 2)
    lengths = {
        "attention_mask": "total",
        "input_ids": "sequence",
        "position_ids": "sequence",
        "logits": "sequence",
    }
    axes = {name: {0: "batch", 1: length} for name, length in lengths.items()}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts} | {
        name: {0: "batch", 2: "total"} for name in presents
    }
    with torch.no_grad():
        expected = wrapped(*checked.values())[0].numpy()
        torch.onnx.export(
            wrapped,
            tuple(traced.values()),
            str(path),
            input_names=list(traced),
            output_names=["logits", *presents],
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    check(path, {name: tensor.numpy() for name, tensor in checked.items()}, expected)
