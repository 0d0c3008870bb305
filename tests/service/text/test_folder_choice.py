"""The server chooses from a folder's listing what the client chooses from the folder."""

import pytest

from service.client.folders import model_files
from tests.engine.text.folders import MEAN_NORMALIZED, modules, tokenizer, write_folder
from tests.service.harness import assert_error

NESTED = [modules()[0] | {"path": "0_Transformer"}, *modules("Pooling")[1:]]
FOLDERS = {
    "sentences": MEAN_NORMALIZED | {"onnx/model_O3.onnx": b"", "vocab.txt": b"", "README.md": b""},
    "encoder in a subfolder": MEAN_NORMALIZED
    | {"modules.json": NESTED, "tokenizer.json": None, "0_Transformer/tokenizer.json": tokenizer()},
    "beside the model": {"tokenizer.json": None, "onnx/tokenizer.json": tokenizer()},
    "images": {"tokenizer.json": None, "preprocessor_config.json": {}},
    "timm": {"tokenizer.json": None, "config.json": {"pretrained_cfg": {}}},
    "tensors": {"tokenizer.json": None},
    "faulty": {"modules.json": b"[1"},
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_the_server_and_the_client_choose_the_same_files(server, tmp_path, kind):
    write_folder(tmp_path, files=FOLDERS[kind])
    files = {path.relative_to(tmp_path).as_posix(): path for path in tmp_path.rglob("*") if path.is_file()}
    contents = {name: path.read_text() for name, path in files.items() if name.endswith(".json")}
    choice = server.http.post("/folders/choice", json={"paths": list(files), "contents": contents}).json()
    with model_files(str(tmp_path), None) as found:
        assert [files[path] for path in choice["models"]] == [found.model]
        assert {name: files[path] for name, path in choice["text"].items()} == found.text
    assert bool(choice["text"]) == (kind != "tensors")


def test_the_user_picks_among_several_models(server):
    paths = ["a/one.onnx", "b/two.onnx", "b/tokenizer.json", "b/merges.txt", "notes.txt"]
    undecided, decided = (
        server.http.post("/folders/choice", json={"paths": paths, "model": model}).json()
        for model in (None, "b/two.onnx")
    )
    assert undecided == {"models": paths[:2], "tokenizer": ["b/merges.txt", "b/tokenizer.json"], "text": {}}
    assert decided["text"] == {"tokenizer.json": "b/tokenizer.json"}


def test_too_long_a_listing_is_refused(server):
    reply = server.http.post("/folders/choice", json={"paths": ["a"] * 10_001})
    assert_error(reply, 413, "too_large", "--max-upload-files")
