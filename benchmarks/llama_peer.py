"""llama.cpp in this process, on a Llama model's own weights. pip compiles llama-cpp-python for this CPU."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

CONTEXT = 2560
_TYPES = {
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def gguf_file(model: Path, folder: Path, kind: str) -> Path:
    """Without a vocabulary, so that its size is that of the weights."""
    if (path := folder / f"{kind}.gguf").exists():
        return path
    if kind == "F16":
        _write(model, path)
        return path
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = _TYPES[kind]
    source = gguf_file(model, folder, "F16")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not make {kind}")
    return path


def _write(model: Path, path: Path) -> None:
    from safetensors.torch import load_file

    config = json.loads((model / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model / "model.safetensors").items():
        array = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp turns neighbours, not halves.
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        stored = array.astype(np.float16) if array.ndim > 1 else array
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    """Through the C interface, as llama-bench does, with no tokenizer and no sampler."""

    def __init__(self, path: Path, threads: int, *, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, threads, threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self._size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def logits(self, tokens: Sequence[int], start: int = 0, *, for_all: bool = False) -> np.ndarray:
        batch = self._batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, start + index, 1
            batch.seq_id[index][0], batch.logits[index] = 0, for_all or index == len(tokens) - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp failed")
        rows = len(tokens) if for_all else 1
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._size))

    def generate(self, token: int, count: int, start: int = 0) -> None:
        for position in range(start, start + count):
            token = int(self.logits([token], position).argmax())


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    pass


llama_cpp.llama_log_set(_silence, None)
