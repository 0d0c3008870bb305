"""Model folders and sample texts on their way to a network, and the commands that use it."""

import json
import shutil
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from engine import InvalidInput, TensorInfo
from service.builds.numeric_samples import read_table
from service.builds.text_samples import Reader, read_texts
from service.cli import app
from service.client import UnusableFolder
from service.client.folders import model_files
from service.storage.records import Blob, Manifest, network_id
from tests.engine.text.folders import bert, embeddings_of, modules, write_folder
from tests.service import models
from tests.service.harness import Server, assert_error
from tests.service.text.conftest import KEY

SAMPLES = ["a cat", ("where?", "Zürich 東京")]


def touch(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def found_in(folder, file=None):
    with model_files(str(folder), file) as found:
        paths = {"model": found.model, **found.data, **found.text}
        return {name: path.relative_to(folder).as_posix() for name, path in paths.items()}


def test_only_the_model_its_data_and_what_describes_it_are_taken_from_a_folder(tmp_path):
    taken = ["tokenizer.json", "config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    left = [
        "README.md",
        "model.safetensors",
        "onnx/model_O3.onnx",
        "onnx/model.onnx.data",
        "other/config.json",
    ]
    touch(tmp_path, dict.fromkeys([*taken, *left, "onnx/model.onnx_data"]))
    touch(tmp_path, {"modules.json": modules("Pooling", "Dense"), "onnx/Constant_7": None})
    model = bert()
    for tensor, place in zip(
        model.graph.initializer, ("model.onnx_data", "Constant_7", "../README.md"), strict=False
    ):
        tensor.external_data.add(key="location", value=place)
    (tmp_path / "onnx/model.onnx").write_bytes(model.SerializeToString())
    assert found_in(tmp_path) == {name: name for name in [*taken, "modules.json"]} | {
        "model": "onnx/model.onnx",
        "model.onnx_data": "onnx/model.onnx_data",
        "Constant_7": "onnx/Constant_7",
    }
    assert found_in(tmp_path, "model_O3.onnx")["model"] == "onnx/model_O3.onnx"


def test_a_tokenizer_may_lie_beside_the_model_or_be_absent(tmp_path):
    touch(tmp_path, dict.fromkeys(["onnx/net.ONNX", "config.json"]))
    assert found_in(tmp_path) == {"model": "onnx/net.ONNX"}
    touch(tmp_path, {"onnx/tokenizer.json": None})
    assert found_in(tmp_path)["tokenizer.json"] == "onnx/tokenizer.json"


@pytest.mark.parametrize(
    ("names", "file", "message"),
    [
        (["a.onnx", "b.onnx"], None, '"a.onnx", "b.onnx". Pick one with --file'),
        (["a.onnx"], "../a.onnx", "not one of the models"),
        (["tokenizer.json"], None, "no ONNX or TFLite file"),
        (["model.safetensors"], None, "only models of texts or images can be exported"),
        (["model.safetensors", "tokenizer.json"], None, r"no ONNX file.*\[export\]"),
        (["model.onnx", "vocab.txt"], None, r"no tokenizer.json.*\[export\]"),
    ],
)
def test_a_folder_that_cannot_be_uploaded_is_refused_with_the_way_out(
    tmp_path, monkeypatch, names, file, message
):
    for library in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, library, None)
    touch(tmp_path, dict.fromkeys(names))
    if "model.onnx" in names:
        write_folder(tmp_path, files={"tokenizer.json": None})
    with pytest.raises(UnusableFolder, match=message):
        found_in(tmp_path, file)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a cat\nwhere?\tZürich 東京".encode()),
        ("A.TXT", "\r\na cat \t\r\n\r\nwhere?\t\tZürich 東京\r\n".encode("utf-8-sig")),
        ("a.txt", "a cat\rwhere?\tZürich 東京\r".encode("utf-16")),
        ("a.jsonl", '"a cat"\n\n["where?", "Zürich 東京"]\n'.encode()),
        ("a.jsonl", '{"Text": "a cat", "label": 1}\n{"query": "where?", "document": "Zürich 東京"}'.encode()),
    ],
)
def test_sample_texts_read_the_same_however_they_were_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name, Blob(name=name, size=0, sha256=""), Reader("together")) == SAMPLES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.csv", b"label\nneg\npos\n", "only the column"),
        ("a.txt", "Zürich".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", b"a\nb\tc\td", "line 2 .* has 3 columns"),
        ("a.jsonl", b'"a"\n{"text": "b",}', "line 2 .* is not valid JSON.*comma"),
        ("a.jsonl", b'{"title": "b"}', "line 1 .* is not a string"),
        ("a.jsonl", b'{"q": "what is a cat", "text": "b"}', 'line 1 .* has "text" and "q"'),
        ("a.csv", b"query,body\nwhy,since it is so", 'line 1 .* has "query" and "body"'),
        ("a.jsonl", b"[" * 100_000, "line 1 .* nests deeper"),
    ],
)
def test_sample_texts_that_cannot_be_read_are_refused_with_the_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        read_texts(tmp_path / name, Blob(name=name, size=0, sha256=""), Reader("together"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'a cat\tpositive\n"Say ""no"", twice"\tnegative\n'),
        ("a.tsv", 'Reviews of May\n\nText\tLabel\na cat\t1\n"Say ""no"", twice"\t0\n'),
        ("a.csv", 'id,TEXT,label\r\n1,a cat,1\r\n,,\r\n2,"Say ""no"", twice",0\r\n'),
        ("a.csv", 'sep=;\nsentence;label\na cat;good\n"Say ""no"", twice";bad\n'),
        ("a.csv", 'comment\na cat\n"Say ""no"", twice"\n'),
        ("a.tsv", 'text;label\na cat;1\n"Say ""no"", twice";0\n'),
        ("a.txt", 'id,text\n1,a cat\n2,"Say ""no"", twice"\n'),
        ("a.txt", 'text\na cat\n"Say ""no"", twice"\n'),
    ],
)
def test_a_tables_labels_header_title_and_quotes_are_not_samples(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = read_texts(tmp_path / name, Blob(name=name, size=0, sha256=""), Reader("never"))
    assert found == ["a cat", 'Say "no", twice']


@pytest.mark.parametrize("pairs", ["together", "apart", "never"])
@pytest.mark.parametrize(
    "content",
    [
        "I came, and I saw it all\nIt was late, so we went home",
        "Yes, it was good\nNo, it was not\nWell, it may be",
        "It was good\nI loved it, really\nWe met on May 5, 2020",
        "It cost me 1,200\nThey ask for 15,000",
        "I came; I saw it all\nIt rained; we went home",
    ],
)
def test_a_sentences_punctuation_never_makes_columns(tmp_path, content, pairs):
    (path := tmp_path / "a").write_text(content)
    with pytest.raises(InvalidInput, match="may be one text with its punctuation"):
        read_texts(path, Blob(name="a.csv", size=0, sha256=""), Reader(pairs))
    for name, written in (("a.txt", content), ("a.csv", '"' + content.replace("\n", '"\n"') + '"')):
        path.write_text(written)
        assert read_texts(path, Blob(name=name, size=0, sha256=""), Reader(pairs)) == content.split("\n")


@pytest.mark.parametrize(
    "content",
    [
        "a cat,1\na dog,0",
        "a cat, good\na dog, bad",
        '"a cat", 1\n"a dog", 0',
        "what, label\na cat, 1\na dog, 0",
    ],
)
def test_columns_that_cannot_be_a_sentence_need_no_header(tmp_path, content):
    (path := tmp_path / "a").write_text(content)
    found = read_texts(path, Blob(name="a.csv", size=0, sha256=""), Reader("never", ["good", "bad"]))
    assert found == ["a cat", "a dog"]


def test_a_first_row_of_numbers_with_a_gap_is_not_taken_for_a_header():
    inputs = [TensorInfo(name="x", dtype="float32", shape=["n", 3])]
    table = "a,b,c,label\n{},2,3,cat\n4,5,6,dog\n7,8,9,cat"
    assert read_table(table.format(1), "it", inputs)[0]["x"].ravel().tolist() == [*range(1, 10)]
    with pytest.raises(InvalidInput, match="line 2 of it has fewer numbers"):
        read_table(table.format(""), "it", inputs)


@pytest.mark.parametrize(
    "table", ["0,1,2,label\n5,6,7,cat", "0,1,2,target\n5,6,7,1", ",0,1,2\n9,5,6,7", ",0,1,2,y\n0,5,6,7,1"]
)
def test_numbered_columns_beside_a_label_are_a_header_and_no_sample(table):
    [feed] = read_table(table, "it", [TensorInfo(name="x", dtype="float32", shape=["n", 3])])
    assert feed["x"].tolist() == [[5, 6, 7]]


def test_a_query_stays_with_its_text(tmp_path):
    (tmp_path / "a").write_text('{"query": "where?", "text": "here"}')
    assert read_texts(tmp_path / "a", Blob(name="a.jsonl", size=0, sha256=""), Reader("together")) == [
        ("where?", "here")
    ]


def test_the_id_follows_the_folders_files_and_how_samples_are_read():
    def blob(name, sha256="0"):
        return Blob(name=name, size=1, sha256=sha256)

    def id_of(sample, *text):
        return network_id(Manifest(model=blob("m"), samples=[blob(sample)], text=list(text)), {})

    one, other = blob("tokenizer.json"), blob("config.json")
    assert id_of("a.txt", one, other) == id_of("b.TXT", other, one)
    ids = [id_of("a.txt"), id_of("a.txt", one), id_of("a.jsonl", one), id_of("a.txt", blob(one.name, "1"))]
    assert len(set(ids)) == len(ids)


def test_faulty_text_parts_are_refused(server):
    model = bert().SerializeToString()
    reply = server.optimize(model, parts=[("text", ("../tokenizer.json", b"{}"))])
    assert_error(reply, 422, "invalid_model", "not a path inside")
    reply = server.optimize(model, parts=[("text", ("config.json", b"{}"))])
    assert_error(reply, 422, "invalid_model", 'no "tokenizer.json"')
    reply = server.optimize(model, parts=[("samples", ("texts.txt", b"a cat"))])
    assert_error(reply, 422, "invalid_input", "Texts need the model's folder")


def test_the_store_alone_brings_a_text_network_back(server, tmp_path):
    assert server.client.samples("reranker") == [b"a cat\nDogs bark at night.\n"]
    assert_error(server.http.get("/networks/reranker/samples/0"), 404, "not_found", "a file of texts")
    shutil.copytree(server.data_dir / "store", tmp_path / "data" / "store")
    replica = Server(tmp_path / "data")
    try:
        found, expected = (its.client.classify("classifier", "a cat").data for its in (replica, server))
        assert found == expected
        assert replica.client.optimize(source="reranker", options={}).text.tasks == ["rerank", "classify"]
    finally:
        replica.stop()


def test_the_commands_upload_a_folder_and_try_texts(server, tmp_path):
    def run(*arguments, exit_code=0, **keywords):
        environment = {"NARROWCAST_URL": server.url, "NARROWCAST_KEY": KEY, "FORCE_COLOR": None}
        result = CliRunner(env=environment).invoke(app, list(map(str, arguments)), **keywords)
        assert result.exit_code == exit_code, result.output
        return result.output

    write_folder(tmp_path, files={})
    (samples := tmp_path / "texts.txt").write_text("no\n")
    built = run("optimize", tmp_path, "--pooling", "mean", "-s", samples, "--name", "typed")
    assert "embed and embed_tokens, up to 48 tokens: 32 numbers, mean pooling, normalised" in built

    assert server.client.optimize(source="typed", options={"guard": False}).options["pooling"] == "mean"

    expected = embeddings_of(bert(), ["a cat", "a dog"])
    assert f"{expected[0] @ expected[1]:.3f}" in run("embed", "typed", "a cat", "a dog")
    run("embed", "typed", "-", "-o", tmp_path / "out.npy", input="a cat\r\na dog\r\n\r\n")
    assert "line 2 of standard input is blank" in run("embed", "typed", "-", input="a\n\nb\n", exit_code=2)
    assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)

    best = server.client.rerank("reranker", "q", ["a cat", "no"]).results[0]
    assert f"{best.relevance_score:.4f}" in run("rerank", "reranker", "q", "a cat", "no", "--top", "1")
    [item] = json.loads(run("classify", "classifier", "no", "--json"))["data"]
    assert f"{item['label']} {item['scores'][item['label']]:.4f}" in run("classify", "classifier", "no")
    assert "no tokenizer" in run("embed", "dense", "no", exit_code=1)
    assert "not one of the models" in run("optimize", tmp_path, "--file", "absent.onnx", exit_code=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_folder_of_pytorch_weights_and_a_vocabulary_is_exported(server, tmp_path):
    pytest.importorskip("torch").manual_seed(0)
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "##s"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)

    [item] = server.client.classify(server.client.optimize(tmp_path).network_id, "Cats, a dog").data
    feed = transformers.AutoTokenizer.from_pretrained(tmp_path)("Cats, a dog", return_tensors="pt")
    assert feed["input_ids"].tolist() == [[2, 6, 8, 1, 5, 7, 3]]
    assert_allclose(list(item.scores.values()), model(**feed).logits.softmax(1)[0].detach(), atol=1e-5)

    transformers.BertForQuestionAnswering(config).save_pretrained(tmp_path)
    with pytest.raises(UnusableFolder, match="it is a BertForQuestionAnswering"):
        server.client.optimize(tmp_path)


def test_a_model_that_takes_no_tokens_needs_no_tokenizer_made_of_its_vocabulary(server, tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.dense())
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    assert server.client.optimize(tmp_path).text is None
