"""Tiny decoders with random weights, exported as a user's would be. Their tokens are single bytes."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import engine
from service.client.folders import model_files

CONTEXT = 600
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'raise' %}{{ raise_exception('not that') }}{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_SHARED = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": 257, "initializer_range": 0.15}
_LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
FAMILIES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT},
    "mistral": _LLAMA | {"sliding_window": 20},
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 32, "attention_bias": True},
}


@cache
def original(family):
    torch = pytest.importorskip("torch", reason="it needs PyTorch: scripts/install --dev --gpu")
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHARED, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weights in model.parameters():  # Norms start as ones, and biases as zeros.
        weights += 0.2 * torch.randn_like(weights) * (weights.ndim == 1)
    return model


@cache
def folder(family):
    model = original(family)
    import transformers

    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    splitter = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    splitter.pre_tokenizer, splitter.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    splitter.add_special_tokens(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="</s>")
    tokenizer.chat_template = None if family == "gpt2" else TEMPLATE
    tokenizer.save_pretrained(root / "weights")
    model.save_pretrained(root / "weights")
    with model_files(str(root / "weights"), None) as files:
        (root / "onnx").mkdir()
        for name, path in {"model.onnx": files.model, **files.text}.items():
            shutil.copyfile(path, root / "onnx" / name)
    return root / "onnx"


def build(family="llama", samples=None, model=None, **options):
    return engine.optimize(
        model or folder(family) / "model.onnx", options, samples, text=folder(family), threads=2
    )


def expected_logits(family, ids):
    model = original(family)
    import torch

    return model(torch.as_tensor(ids)).logits.numpy()


def completion(network, prompt, max_tokens=8, temperature=0, seed=None, owner=None, **wishes):
    tokens = network.encoder.prompt(prompt) if isinstance(prompt, str) else prompt
    sampling = engine.Sampling(temperature, seed=seed)
    made = engine.Completion(
        network.encoder, tokens, engine.Wishes(max_tokens, sampling, ignore_eos=True, **wishes)
    )
    made.owner = owner
    return made


def logprobs(sequence):
    return [scored.logprob for piece in sequence.pieces for _, scored in piece.scored]
