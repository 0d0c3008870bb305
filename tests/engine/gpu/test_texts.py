"""Texts of many lengths share a run on the GPU, and each gets the answer that it gets alone."""

import numpy as np
import onnx
import pytest
from onnx import helper

import engine
from engine import Options, optimize
from tests.engine.models import BF16, FP16, Model, distance, normal, onnx_runtime, weights
from tests.engine.text.folders import (
    MEAN_NORMALIZED,
    TEXTS,
    WIDTH,
    bert,
    embeddings_of,
    feed_of,
    output_of,
    with_huge_embedding,
    write_folder,
)

SAMPLES = ["a cat", "Dogs bark."]
LONG = "It was the best of times, it was the worst."


def build(folder, model=None, files=MEAN_NORMALIZED, **options):
    return optimize(write_folder(folder, model, files), Options(**options), SAMPLES, text=folder)


def alone(network, texts, output="embedding"):
    feeds = (network.text.feed([tokens]) for tokens in network.text.tokenize(texts))
    return [network._plan.run(feed, engine.control.Run())[output][0] for feed in feeds]


def assert_as_alone(network, texts, output="embedding", limit=3e-3):
    rows = network.execute_items(network.text.tokenize(texts), [output]).outputs[output]
    assert max(map(distance, rows, alone(network, texts, output))) < limit


def attending(mask=None, before=lambda model, x, ids: x, heads=4):
    """One attention. `mask` is made from each query's distance behind each key, and `before` changes the tokens."""
    model = Model()
    ids, ones = (model.input(name, ["batch", "seq"], np.int64) for name in ("input_ids", "attention_mask"))
    x = before(model, model.Gather(normal(100, WIDTH), ids), ids)
    query, key, value = (
        model.Transpose(
            model.Reshape(model.MatMul(x, weights(WIDTH, WIDTH, seed)), [0, 0, heads, -1]), perm=order
        )
        for seed, order in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    addend = model.Where(model.Cast(model.Unsqueeze(ones, [1, 2]), to=9), 0.0, -1e9)
    if mask:
        positions = model.Range(0, model.Gather(model.Shape(ids), 1), 1)
        addend = model.Add(addend, mask(model, model.Sub(model.Unsqueeze(positions, [1]), positions)))
    shares = model.Softmax(model.Add(model.Mul(model.MatMul(query, key), 0.3), addend), axis=-1)
    mixed = model.Reshape(model.Transpose(model.MatMul(shares, value), perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    proto = model.build(mixed)
    proto.graph.node.append(
        helper.make_node("Identity", [proto.graph.output.pop().name], ["last_hidden_state"])
    )
    shape = ["batch", "seq", WIDTH]
    proto.graph.output.append(
        helper.make_tensor_value_info("last_hidden_state", onnx.TensorProto.FLOAT, shape)
    )
    return proto


def counted_positions(model, x, ids):
    """As RoBERTa has them."""
    positions = model.CumSum(model.Cast(model.Greater(ids, 0), to=7), 1)
    return model.Add(x, model.Gather(normal(64, WIDTH), positions))


def rotated(model, x, ids):
    positions = model.Cast(model.Range(0, model.Gather(model.Shape(ids), 1), 1), to=1)
    angles = model.Mul(model.Unsqueeze(positions, [1]), normal(WIDTH, scale=0.1))
    halves = model.Neg(model.Slice(x, [WIDTH // 2], [WIDTH], [2])), model.Slice(x, [0], [WIDTH // 2], [2])
    return model.Add(
        model.Mul(x, model.Cos(angles)), model.Mul(model.Concat(*halves, axis=2), model.Sin(angles))
    )


def by_length(model, x, ids):
    return model.Mul(x, model.Div(20.0, model.Cast(model.Gather(model.Shape(ids), 1), to=1)))


def smoothed(model, x, ids):
    """It reads its neighbours, padding or not, and so faintly that no tolerance would notice."""
    filters = np.float32(np.eye(WIDTH)[:, :, None] * [0, 1, 0.004])
    return model.Transpose(
        model.Conv(model.Transpose(x, perm=[0, 2, 1]), filters, pads=[1, 1]), perm=[0, 2, 1]
    )


MODELS = {
    "causal": ({"mask": lambda model, behind: model.Where(model.Less(behind, 0), -1e9, 0.0)}, "packed"),
    "counted positions": ({"before": counted_positions}, "packed"),
    "rotary": ({"before": rotated}, "packed"),
    "scaled by its length": ({"before": by_length}, "packed"),
    "a window that only long texts meet": (
        {"mask": lambda model, behind: model.Where(model.Greater(model.Abs(behind), 30), -1e9, 0.0)},
        "packed",
    ),
    "a bias": (
        {"mask": lambda model, behind: model.Mul(model.Cast(model.Abs(behind), to=1), -0.1)},
        "padded",
    ),
    "narrow heads": ({"heads": 8}, "padded"),
    "narrow heads, scaled by its length": ({"heads": 8, "before": by_length}, "by length"),
    "a convolution over tokens": ({"before": smoothed}, "by length"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_is_batched_as_closely_as_it_allows(device, tmp_path, name):
    shape, expected = MODELS[name]
    network = build(tmp_path, model := attending(**shape), **FP16)
    assert network.text_batching == expected
    texts = [*TEXTS, LONG, "no"]
    for row, found in zip(texts, network.run_texts(texts), strict=True):
        feed = network.text.feed(network.text.tokenize([row]))
        mean = onnx_runtime(model, feed)["last_hidden_state"][0].mean(axis=0)
        assert distance(found, mean / np.linalg.norm(mean)) < 5e-3


@pytest.mark.parametrize(("precision", "how", "limit"), [({}, "padded", 1e-5), (FP16, "packed", 3e-3)])
def test_every_pooling_and_the_tokens_own_vectors_are_as_alone(device, tmp_path, precision, how, limit):
    modes = ("cls_token", "max_tokens", "mean_tokens", "weightedmean_tokens", "lasttoken")
    files = MEAN_NORMALIZED | {"1_Pooling/config.json": {f"pooling_mode_{mode}": True for mode in modes}}
    network = build(tmp_path, files=files, **precision)
    assert (network.text_batching, network.text.info.size) == (how, len(modes) * WIDTH)
    assert_as_alone(network, [*TEXTS, LONG], limit=limit)
    assert_as_alone(network, [LONG, *TEXTS], "last_hidden_state", limit)


def test_a_classifier_in_bfloat16_is_packed_and_is_checked_again_when_it_is_loaded(device, tmp_path):
    model = bert(classes=3)
    build(tmp_path, model, {}, **BF16, scope="network", max_error=0.1).save(tmp_path / "saved")
    network = engine.load(tmp_path / "saved")
    assert network.text_batching == "packed"
    rows = network.execute_items(network.text.tokenize(TEXTS), ["logits"]).outputs["logits"]
    assert distance(np.array(rows), np.array([output_of(model, text) for text in TEXTS])) < 5e-2


def test_other_lengths_replay_one_graph_and_only_the_answers_come_back(simulated, tmp_path):
    network = build(tmp_path, **FP16)
    download, sizes = simulated.download, []
    simulated.download = lambda tensor: sizes.append(tensor.numel()) or download(tensor)
    for texts in (
        TEXTS,
        TEXTS[::-1],
        [LONG, LONG[5:]],
        [f"{count}" * count for count in range(3, 10)] + [LONG[:20]],
    ):
        simulated.counts.clear()
        found = network.run_texts(texts)
        assert distance(found, embeddings_of(bert(), texts)) < 3e-3
    assert simulated.counts == {"replays": 1, "waits": 1}
    assert max(sizes) == 16 * WIDTH


@pytest.mark.parametrize(("count", "longest"), [(300, 9), (5, 129), (3, 513)])
def test_large_runs_are_as_alone_when_recorded_and_replayed(device, tmp_path, count, longest):
    """A network's own trial has only a few short texts, so it meets neither these slots nor these limits."""
    network = build(tmp_path, attending(), MEAN_NORMALIZED | {"config.json": {}}, **FP16, max_tokens=longest)
    random = np.random.default_rng(0)
    lengths = [longest - 2, *random.integers(1, longest - 2, count)]
    for _ in range(3):
        texts = ["".join(random.choice(list("abcdef"), length)) for length in random.permutation(lengths)]
        assert_as_alone(network, texts)
    assert network.text_batching == "packed"


@pytest.mark.parametrize("fault", ["missing", "attends to all texts", "ignores new offsets"])
def test_packed_attention_that_fails_or_disagrees_is_not_used(simulated, tmp_path, fault):
    import torch

    operator = torch.ops.aten._flash_attention_forward.default
    works, seen = simulated.kernels[operator], []

    def broken(query, key, value, offsets, *rest, **options):
        if fault == "missing":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        seen.append(offsets.clone())
        wrong = seen[0] if fault == "ignores new offsets" else offsets[[0, -1]]
        return works(query, key, value, wrong, *rest, **options)

    simulated.kernels[operator] = broken
    network = build(tmp_path, **FP16)
    assert network.text_batching == "padded"
    assert distance(network.run_texts(TEXTS), embeddings_of(bert(), TEXTS)) < 3e-3


def test_a_text_that_overflows_spoils_none_that_is_packed_with_it(device, tmp_path):
    model, texts = with_huge_embedding(bert(), "7"), ["a cat", "a 7", "no"]
    network = build(tmp_path, model, **FP16)
    result = network.execute_texts(network.text.tokenize(texts))
    assert (network.text_batching, result.overflowed) == ("packed", True)
    assert distance(result.outputs["embedding"], embeddings_of(model, texts)) < 3e-3


def test_a_mask_that_hides_tokens_is_not_taken_for_ones(simulated, tmp_path):
    network = build(tmp_path, **FP16)
    feed = network.text.feed(network.text.tokenize([LONG]))
    feed["attention_mask"][0, 5:] = 0
    [found] = network.execute_each([feed], ["last_hidden_state"]).outputs["last_hidden_state"]
    assert distance(found, onnx_runtime(bert(), feed)["last_hidden_state"]) < 3e-3


def test_the_cores_that_a_gpu_leaves_idle_share_the_tokenizing(simulated, tmp_path, monkeypatch):
    model = optimize(write_folder(tmp_path), None, SAMPLES, text=tmp_path, threads=3).text
    texts, call, shares = [f"{number} {LONG[:36]}" for number in range(200)], model.tokenizer.call, []
    monkeypatch.setattr(
        model.tokenizer, "call", lambda method, texts: shares.append(len(texts)) or call(method, texts)
    )
    assert [tokens.ids.tolist() for tokens in model.tokenize(texts)] == [
        feed_of(text)["input_ids"][0].tolist() for text in texts
    ]
    assert sorted(shares) == [66, 67, 67]
    with pytest.raises(engine.InvalidInput, match="cannot be tokenized"):
        model.tokenize([*texts, "\ud800"])


def test_padding_leaves_a_reduction_over_classes_alone(simulated, tmp_path):
    model = bert(classes=6)
    last = model.graph.node[-1]
    last.output[0] = "scores"
    model.graph.node.extend(
        [
            helper.make_node("ReduceMean", ["scores"], ["mean"], axes=[1]),
            helper.make_node("Sub", ["scores", "mean"], ["logits"]),
        ]
    )
    network = build(tmp_path, model, {})
    assert network.text_batching == "padded"
    assert_as_alone(network, ["a", "no", LONG], "logits", 1e-5)


@pytest.mark.parametrize("precision", [{}, FP16])
def test_a_batch_that_is_over_the_memory_limit_runs_in_parts(simulated, tmp_path, precision):
    network, texts = build(tmp_path, **precision), ["a cat", "a dog"] * 10
    result = network.execute_texts(network.text.tokenize(texts), control=engine.RunControl(max_bytes=8000))
    assert distance(result.outputs["embedding"], embeddings_of(bert(), texts)) < 3e-3
