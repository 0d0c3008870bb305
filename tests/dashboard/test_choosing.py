"""The files of an upload: each has a role or a reason, whatever the order in which they came."""

import io
import json
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import choose, choose_folder, drop, file, heading, press, region
from tests.engine.text.folders import MEAN_NORMALIZED, PROMPTS, bert, tokenizer, write_folder
from tests.service import models
from tests.service.harness import npz, zipped
from tests.service.text.test_images import PHOTO, folder_of

pytestmark = pytest.mark.slow

SENTENCES = file("sentences.txt", b"a cat\nno\n")
FOLDER_ROLES = {"onnx/model.onnx": "model"} | dict.fromkeys(
    ["tokenizer.json", "config.json", "modules.json", "1_Pooling/config.json"], "text"
)


def expect_roles(page, roles):
    rows = page.locator(".files li")
    expect(rows).to_have_count(len(roles))
    shown = rows.evaluate_all("rows => rows.map(row => [row.firstChild.textContent, row.dataset.role])")
    assert dict(shown) == roles


def optimize(page, server):
    press(page, "Optimize")
    region(page, "Layers").wait_for()
    return server.client.network(page.url.rpartition("/")[2])


def samples_of(server, network):
    with zipfile.ZipFile(
        io.BytesIO(server.http.get(f"/networks/{network.network_id}/samples.zip").content)
    ) as found:
        return [found.read(name) for name in found.namelist()]


@pytest.mark.parametrize("order", [1, -1], ids=["texts first", "folder first"])
def test_texts_are_samples_before_or_after_the_folder(visit, server, tmp_path, order):
    write_folder(folder := tmp_path / "folder", files=MEAN_NORMALIZED | {"labels.txt": b"It is left out."})
    (samples := tmp_path / "sentences.txt").write_bytes(SENTENCES["buffer"])
    page = visit("/#/upload")
    for act, files in [(choose, samples), (choose_folder, folder)][::order]:
        act(page, files)
    expect_roles(page, FOLDER_ROLES | {"sentences.txt": "samples"})
    assert optimize(page, server).network_id == server.client.optimize(folder, samples=samples).network_id


def test_a_dropped_folder_gives_the_files_that_are_needed_and_lists_the_rest(visit, tmp_path):
    write_folder(
        tmp_path, files=MEAN_NORMALIZED | {"onnx/model_O3.onnx": b"", "README.md": b"", ".git/HEAD": b""}
    )
    page = visit("/#/upload")
    drop(page, tmp_path)
    expect_roles(page, FOLDER_ROLES)
    page.get_by_text("2 other files, not used").click()
    expect_roles(page, FOLDER_ROLES | {"onnx/model_O3.onnx": "unused", "README.md": "unused"})

    page.get_by_label("Role of onnx/model_O3.onnx").select_option("model")
    expect(page.get_by_label("Role of onnx/model.onnx")).to_have_value("unused")


def test_a_folder_of_links_is_not_passed_over_in_silence(visit, tmp_path):
    (links := tmp_path / "snapshot").mkdir()
    (links / "model.onnx").symlink_to(write_folder(tmp_path / "blobs"))
    page = visit("/#/upload")
    drop(page, links)
    expect(page.get_by_text('"snapshot" is empty, or holds only links')).to_be_visible()


def test_a_vocabulary_is_part_of_the_tokenizer_and_never_a_sample(visit, server):
    page = visit("/#/upload")
    choose(page, file("vocab.txt", b"a\nb\n"))
    expect_roles(page, {"vocab.txt": "unused"})
    documents = {"tokenizer.json": tokenizer(), "config.json": {"max_position_embeddings": 48}}
    choose(page, [file(name, json.dumps(its).encode()) for name, its in documents.items()])
    choose(page, file("m.onnx", bert(2).SerializeToString()))
    expect_roles(page, {"vocab.txt": "unused", "m.onnx": "model"} | dict.fromkeys(documents, "text"))
    expect(page.get_by_role("listitem").first).to_contain_text("Part of the tokenizer")
    network = optimize(page, server)
    assert (network.text.tasks[0], samples_of(server, network)) == ("classify", [])


def test_a_folder_gives_its_external_data_and_its_samples(visit, server, tmp_path):
    for name, content in zip(
        ("mlp.onnx", "weights.bin"), models.with_external_data("weights.bin"), strict=True
    ):
        (tmp_path / name).write_bytes(content)
    np.save(tmp_path / "samples.npy", models.ROW)
    page = visit("/#/upload")
    choose_folder(page, tmp_path)
    expect_roles(page, {"mlp.onnx": "model", "weights.bin": "data", "samples.npy": "samples"})
    assert samples_of(server, optimize(page, server)) == [(tmp_path / "samples.npy").read_bytes()]


def test_two_samples_of_one_name_are_both_kept_and_so_is_a_table(visit, server):
    samples = [file("sample.npz", npz(x=np.full((1, 4), value))) for value in (1.0, 2.0)]
    table = file("rows.CSV", b"a,b,c,d\n1,2,3,4\n")
    page = visit("/#/upload")
    for each in (*samples, samples[0]):
        choose(page, each)
    expect(page.get_by_text('"sample.npz" is in the list already')).to_be_visible()
    choose(page, [table, file("m.onnx", models.dense())])
    expect_roles(
        page, dict.fromkeys(["sample.npz", "sample (2).npz", "rows.CSV"], "samples") | {"m.onnx": "model"}
    )
    assert samples_of(server, optimize(page, server)) == [each["buffer"] for each in (*samples, table)]


def test_an_image_model_and_its_photographs_give_the_clients_network(visit, server, tmp_path):
    model, photos = folder_of(tmp_path / "model"), tmp_path / "photos"
    PHOTO.save(model / "figure.png")
    for index in range(10):
        (place := photos / ("a", "a b")[index % 2]).mkdir(parents=True, exist_ok=True)
        PHOTO.rotate(index).save(place / f"{index}.{('JPG', 'png', 'webp')[index % 3]}")
    (photos / "README.txt").write_text("It is no sample.")
    page = visit("/#/upload")
    drop(page, photos, model)
    expect(page.locator(".files")).to_contain_text("10 samples")
    assert optimize(page, server).network_id == server.client.optimize(model, samples=photos).network_id


def test_a_file_with_no_role_stays_with_its_reason_and_two_models_need_a_decision(visit):
    page = visit("/#/upload", refusals=[422])
    strangers = ["rows.json", "notes.md"]
    chosen = [
        file(name, models.dense(seed)) for seed, name in enumerate(["one.onnx", "two.onnx", *strangers])
    ]
    choose(page, chosen)
    expect_roles(page, {each["name"]: "unused" for each in chosen})
    expect(page.locator(".files .note")).to_have_count(len(chosen))
    press(page, "Optimize")
    expect(page.get_by_role("alert")).to_contain_text("2 files could be the model")

    press(page, "Remove one.onnx")
    expect_roles(page, {"two.onnx": "model"} | dict.fromkeys(strangers, "unused"))
    page.get_by_text("More options").click()
    page.get_by_label("Keep in float32").fill("max_error")
    press(page, "Optimize")
    expect(page.get_by_role("alert")).to_contain_text('"max_error" in “Keep in float32” matches no')


def test_an_error_names_the_sample_file(visit):
    faulty = {
        "narrow.npz": npz(x=np.ones((1, 3))),
        "misnamed.npz": npz(z=np.ones((1, 4))),
        "photos.npz": zipped({"x": b"\xff\xd8\xff"}),
        "photo.jpg": b"\xff\xd8\xff",
    }
    page = visit("/#/upload")
    choose(page, [file("m.onnx", models.dense()), file("good.npz", npz(x=np.ones((1, 4))))])
    for name, content in faulty.items():
        choose(page, file(name, content))
        press(page, "Optimize")
        expect(page.get_by_role("alert")).to_contain_text(f'The sample "{name}"')
        expect(page.get_by_role("alert")).not_to_contain_text("b'")
        press(page, f"Remove {name}")


def test_options_for_texts_are_sent_and_a_change_of_meaning_needs_consent(visit, server, tmp_path):
    write_folder(tmp_path, files=MEAN_NORMALIZED | PROMPTS)
    server.client.optimize(tmp_path, name="meant")
    page = visit("/#/upload", refusals=[409])
    choose_folder(page, tmp_path)
    page.get_by_label("Name").fill("meant")
    page.get_by_text("Options for texts").click()
    page.get_by_label("Longest text").fill("40")
    page.get_by_label("Prompts").fill("passage=P: ")
    page.get_by_label("Default prompt").fill("passage")
    page.get_by_label("Cut long texts").check()
    press(page, "Optimize")
    expect(page.get_by_role("alert")).to_contain_text("“Replace it anyway”")
    assert server.client.network("meant").version == 1

    page.get_by_label("Replace it anyway").check()
    press(page, "Optimize")
    expect(heading(page)).to_have_text("meant:2")
    info = server.client.network("meant").text
    assert (info.max_tokens, info.prompts["passage"], info.default_prompt_name) == (40, "P: ", "passage")
    expect(page.get_by_label("Cut texts that have over 40")).to_be_checked()
