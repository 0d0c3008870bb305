"""Decoders and embedders as ONNX Runtime's model builder writes them, against ONNX Runtime itself."""

import shutil

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import engine
from engine.importers import import_model
from engine.passes.decoder import Ports
from service.client.folders import model_files
from tests.engine.generation.decoders import folder

HEADS, GROUPS, DEPTH, WIDTH = 4, 2, 32, 64
IDS = np.random.default_rng(0).integers(256, size=90)


class Builder:
    def __init__(self):
        self.nodes, self.constants, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, scale=0.15):
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def bytes(self, *shape):
        return self.constant(self.random.integers(256, size=shape, dtype=np.uint8))

    def add(self, op, *inputs, outputs=None, **attributes):
        domain, _, op = op.rpartition(".")
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def product(self, x, depth, columns, *, is_quantized=False, **more):
        if not is_quantized:
            return self.add("MatMul", x, self.weights(depth, columns), **more)
        parts = self.bytes(columns, depth // 32, 16), self.weights(columns, depth // 32, scale=0.03)
        return self.add("com.microsoft.MatMulNBits", x, *parts, K=depth, N=columns, bits=4, block_size=32)


def built(
    *,
    fused=False,
    packed=False,
    interleaved=0,
    half=DEPTH // 2,
    window=-1,
    q4=False,
    groups=GROUPS,
    head=True,
):
    """With as many groups as heads, it has MultiHeadAttention."""
    new, ms = Builder(), "com.microsoft."
    angles = np.arange(600, dtype=np.float32)[:, None] * 1000 ** -np.linspace(0, 1, half, dtype=np.float32)
    tables = [new.constant(function(angles)) for function in (np.cos, np.sin)]
    counts = new.add("ReduceSum", "attention_mask", new.constant([1]), keepdims=0)
    total = new.add("Gather", new.add("Shape", "attention_mask"), new.constant(1))
    lengths = [
        new.add("Cast", each, to=TensorProto.INT32)
        for each in (new.add("Sub", counts, new.constant(1)), total)
    ]
    if q4:
        parts = new.bytes(264, WIDTH // 2), "input_ids", new.weights(264, WIDTH // 32)
        x = new.add(ms + "GatherBlockQuantized", *parts, block_size=32)
    else:
        x = new.add("Gather", new.weights(264, WIDTH), "input_ids")
    normal = new.add("SimplifiedLayerNormalization", x, new.weights(WIDTH, scale=1), axis=-1, epsilon=1e-6)
    sizes = [(HEADS + 2 * groups) * DEPTH] if packed else [HEADS * DEPTH, groups * DEPTH, groups * DEPTH]
    operands = [*(new.product(normal, WIDTH, size, is_quantized=q4) for size in sizes), "", ""][:3]
    if not fused:
        turn = ms + "RotaryEmbedding"
        operands[:2] = (
            new.add(turn, each, "position_ids", *tables, interleaved=interleaved) for each in operands[:2]
        )
    pasts, presents = (
        [f"{when}.0.{part}" for part in ("key", "value")] for when in ("past_key_values", "present")
    )
    shared = {"outputs": ["mixed", *presents], "num_heads": HEADS}
    if groups == HEADS:
        new.add(ms + "MultiHeadAttention", *operands, "", "", "", *pasts, unidirectional=1, **shared)
    else:
        own = {"do_rotary": int(fused), "rotary_interleaved": interleaved, "local_window_size": window}
        new.add(
            ms + "GroupQueryAttention",
            *operands,
            *pasts,
            *lengths,
            *tables * fused,
            kv_num_heads=groups,
            **own,
            **shared,
        )
    added, result = new.product("mixed", HEADS * DEPTH, WIDTH), "logits" if head else "last_hidden_state"
    last = new.add(
        ms + "SkipSimplifiedLayerNormalization", added, x, new.weights(WIDTH, scale=1), epsilon=1e-6
    )
    new.product(last, WIDTH, 264, outputs=[result])

    port = helper.make_tensor_value_info
    inputs = [
        port(name, TensorProto.INT64, ["batch", "sequence"])
        for name in ("input_ids", "attention_mask", "position_ids")
    ]
    caches = [port(name, TensorProto.FLOAT, ["batch", groups, name[:4], DEPTH]) for name in pasts + presents]
    outputs = [port(result, TensorProto.FLOAT, ["batch", "sequence", 264]), *caches[2:]]
    graph = helper.make_graph(new.nodes, "decoder", inputs + caches[:2], outputs, new.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def on_onnx_runtime(model, ids):
    feed = Ports(import_model(model, engine.ModelLimits()).inputs).feed(ids)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


FORMS = [
    {},
    {"interleaved": 1},
    {"fused": True},
    {"fused": True, "packed": True, "interleaved": 1},
    {"groups": HEADS},
]


@pytest.mark.parametrize("form", [*FORMS, {"fused": True, "half": 8}, {"window": 10}, {"q4": True}], ids=str)
def test_a_decoder_gives_the_logits_of_onnx_runtime(form):
    network = engine.optimize(model := built(**form), {"max_kl": 0.1}, ["A sample."], text=folder("llama"))
    found = network.run({"input_ids": IDS[None]})["logits"]
    np.testing.assert_allclose(found, on_onnx_runtime(model, IDS), atol=1e-3)
    assert ("int4" in network.summary.precision) == ("q4" in form)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_an_embedder_needs_no_cache_and_packs(form):
    model, texts = built(head=False, **form), ["One text.", "And a longer one after it."]
    network = engine.optimize(model, {"pooling": "last"}, texts, text=folder("llama"))
    expected = [on_onnx_runtime(model, tokens.ids)[0, -1] for tokens in network.text.tokenize(texts)]
    np.testing.assert_allclose(unit(network.run_texts(texts)), unit(np.array(expected)), atol=1e-4)
    assert network.text_batching == "packed"


@pytest.mark.parametrize("kind", ["qwen3", "modernbert"])
def test_an_exported_embedder_with_rotary_positions_packs(kind, tmp_path):
    shutil.copytree(folder("llama"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.onnx"))
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    own = {"head_dim": 8, "num_key_value_heads": 2} if kind == "qwen3" else {"local_attention": 8}
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 257
    )
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=264, initializer_range=0.3, **sizes, **own, **tokens
    )
    (original := transformers.AutoModel.from_config(config).eval().requires_grad_(False)).save_pretrained(
        tmp_path
    )
    texts = ["One text.", "And a longer one after it, which outgrows the window."]
    with model_files(str(tmp_path), None) as files:
        network = engine.optimize(files.model, {"pooling": "mean"}, texts, text=tmp_path)
    expected = [
        original(torch.tensor(each.ids[None]).long())[0][0].mean(0) for each in network.text.tokenize(texts)
    ]
    np.testing.assert_allclose(unit(network.run_texts(texts)), unit(np.array(expected)), atol=1e-4)
    assert network.text_batching == "packed", {
        (each.op, each.reason) for each in network.layers if each.reason
    }


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
