"""Images as users have them, on a tiny model whose answers can be worked out here."""

import base64
import io
import json
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageOps

from service.client import ClientError
from tests.engine.models import Model, normal, only, onnx_runtime
from tests.engine.text.folders import write_folder
from tests.service.text.conftest import KEY

SIDE, LABELS = 16, ["a", "b", "c", "d"]
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
PROCESSOR = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 20},
    "crop_size": SIDE,
    "image_mean": MEAN,
    "image_std": DEVIATION,
}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)).resize((67, 40))


def classifier(output="logits"):
    model = Model()
    x = model.Relu(
        model.Conv(model.input("pixel_values", ["batch", 3, SIDE, SIDE]), normal(8, 3, 3, 3), pads=[1] * 4)
    )
    logits = model.MatMul(model.Flatten(x), normal(8 * SIDE * SIDE, len(LABELS), scale=0.005))
    model.nodes.append(onnx.helper.make_node("Identity", [logits], [output]))
    return model.build(output)


def folder_of(path, model=None, **changes):
    config = {"id2label": dict(enumerate(LABELS))}
    files = {"tokenizer.json": None, "config.json": config, "preprocessor_config.json": PROCESSOR | changes}
    return write_folder(path, model or classifier(), files).parents[1]


def pixel_values(image):
    """Scaled whole, and then cut, as the libraries do."""
    size = [int(20 * side / min(image.size)) for side in image.size]
    left, top = ((side - SIDE) // 2 for side in size)
    kept = (
        image.convert("RGB").resize(size, Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    )
    return {"pixel_values": np.float32((np.array(kept) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]}


def logits_of(image):
    return only(onnx_runtime(classifier(), pixel_values(image)))[0]


def saved(image, kind, **how):
    image.save(content := io.BytesIO(), kind, **how)
    return content.getvalue()


@pytest.fixture(scope="module")
def seeing(server, tmp_path_factory):
    return server.client.optimize(folder_of(tmp_path_factory.mktemp("images")), name="seeing")


def turned(orientation):
    """With its resolution as a text, which is against the standard."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72", 0)
    plain = Image.Exif()
    plain[0x0112] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PHOTO, "PNG", exif=plain))))
    return saved(PHOTO, "PNG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags), upright


GREY = PHOTO.convert("L")
FILES = {
    "png": (saved(PHOTO, "PNG"), PHOTO),
    "webp": (saved(PHOTO, "WEBP", lossless=True), PHOTO),
    "jpeg": (saved(PHOTO, "JPEG"), Image.open(io.BytesIO(saved(PHOTO, "JPEG")))),
    "cmyk": (content := saved(PHOTO.convert("CMYK"), "JPEG"), Image.open(io.BytesIO(content))),
    **{f"turned {orientation}": turned(orientation) for orientation in range(1, 10)},
    "unreadable exif": (saved(PHOTO, "WEBP", lossless=True, exif=b"Exif\0\0not a table"), PHOTO),
    "grey": (saved(GREY, "PNG"), GREY),
    "16 bits": (saved(Image.fromarray(np.array(GREY, np.uint16) * 257), "PNG"), GREY),
    "palette": (saved(PHOTO.convert("P"), "PNG", transparency=bytes(range(200))), PHOTO.convert("P")),
    "alpha": (saved(PHOTO.convert("RGBA"), "PNG"), PHOTO),
    "strip": (saved(PHOTO.resize((1, 3000)), "PNG"), PHOTO.resize((1, 3000))),
}


def test_every_kind_of_file_gives_the_answer_of_its_picture(server, seeing):
    reply = server.client.classify("seeing", [content for content, _ in FILES.values()], raw_scores=True)
    for item, (name, (_, picture)) in zip(reply.data, FILES.items(), strict=True):
        assert_allclose(list(item.scores.values()), logits_of(picture), atol=2e-3, err_msg=name)
    assert (seeing.image.tasks, seeing.image.image_size, seeing.text) == (["classify"], (SIDE, SIDE), None)
    assert "made-up scenes" in seeing.warnings[0]


@pytest.mark.parametrize("top_k", [1, 3, 9])
def test_the_top_scores_come_highest_first(server, seeing, top_k):
    [item] = server.client.classify("seeing", [FILES["png"][0]], top_k=top_k).data
    expected = [LABELS[at] for at in np.argsort(-logits_of(PHOTO))[:top_k]]
    assert (item.label, list(item.scores)) == (expected[0], expected)


def test_tensors_and_the_export_are_still_the_models_own(server, seeing, tmp_path):
    feed = pixel_values(PHOTO)
    assert_allclose(server.client.infer("seeing", feed).outputs["logits"][0], logits_of(PHOTO), atol=1e-4)
    exported = onnx.load(server.client.download_onnx("seeing", tmp_path / "model.onnx"))
    assert_allclose(only(onnx_runtime(exported, feed))[0], logits_of(PHOTO), atol=1e-4)


def vast(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        (vast(50_000), 413, "image 1 has more than 50,000,000 pixels"),
        (vast(10_000), 413, "image 1 has more than"),
        (vast(8_000), 413, "image 1 has more than"),
        (saved(PHOTO, "JPEG")[:-300], 400, "image 1 is damaged"),
        (saved(PHOTO, "GIF"), 400, "image 1 is not a JPEG, PNG or WebP"),
        ("https://example.invalid/cat.jpg", 400, "image 1 is a URL"),
        ("東京", 400, "image 1 is not Base64"),
    ],
    ids=range(7),
)
def test_a_faulty_image_is_refused_with_its_position(server, seeing, given, status, message):
    good, bad = (
        each if isinstance(each, str) else f"data:image/png;base64,{base64.b64encode(each).decode()}"
        for each in (FILES["png"][0], given)
    )
    before = server.resident_bytes()
    reply = server.http.post("/v1/classify", json={"input": [good, bad], "modality": "image"})
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text
    assert server.resident_bytes() < before + 30e6


def test_texts_and_images_do_not_pass_for_each_other(server, seeing):
    with pytest.raises(ClientError, match="takes images"):
        server.client.classify("seeing", "a cat")
    with pytest.raises(ClientError, match="takes texts"):
        server.client.classify("classifier", FILES["png"][0])


def test_a_folder_of_photographs_calibrates_an_embedder(server, tmp_path):
    (photos := tmp_path / "photos/more").mkdir(parents=True)
    (photos / ".DS_Store").write_bytes(b"litter")
    for index in range(20):
        PHOTO.rotate(17 * index).save(photos / f"{index}.JPG")
    folder = folder_of(tmp_path / "model", classifier("image_embeds"))
    network = server.client.optimize(folder, {"reduce_fp32_to_int8": True}, samples=photos.parent)
    assert (network.accuracy.samples, network.summary.precision) == ("uploaded", "int8")
    # A warning about speed follows the clock.
    assert [text for text in network.warnings if "slower than" not in text] == []
    body = {
        "model": network.network_id,
        "input_type": "image",
        "images": [base64.b64encode(FILES["png"][0]).decode()],
    }
    [vector] = server.http.post("/v2/embed", json=body).json()["embeddings"]["float"]
    assert np.linalg.norm(vector - logits_of(PHOTO)) < 0.05 * np.linalg.norm(logits_of(PHOTO))

    (photos / "cut.jpg").write_bytes(saved(PHOTO, "JPEG")[:-300])
    with pytest.raises(ClientError, match=r'"cut\.jpg": it is damaged'):
        server.client.optimize(folder, samples=photos)


def test_the_command_line_takes_a_folder_of_any_size_and_names_a_faulty_file(server, tmp_path):
    def command(*arguments):
        limited = ["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", sys.executable, "-m", "service"]
        done = subprocess.run(
            [*limited, *arguments, "--url", server.url, "--key", KEY, "--json"], capture_output=True
        )
        return json.loads(done.stdout)

    (photos := tmp_path / "photos").mkdir()
    for index in range(260):
        PHOTO.rotate(index).save(photos / f"{index:03}.png")
    network = command("optimize", folder_of(tmp_path / "model"), "--samples", photos)["network_id"]
    data = command("classify", network, "--image", photos, "--raw-scores")["data"]
    assert [item["index"] for item in data] == [*range(260)]
    expected = [logits_of(PHOTO.rotate(index)) for index in (0, 100, 259)]
    assert_allclose([[*data[index]["scores"].values()] for index in (0, 100, 259)], expected, atol=1e-3)

    (photos / "100.heic").write_bytes(b"\0\0\0\x18ftypheic\xff\xfe")
    for arguments in (("classify", network, "--image"), ("optimize", "--source", network, "--samples")):
        assert re.search(r'100\.heic".* is not a JPEG', command(*arguments, photos)["error"])


@pytest.mark.parametrize(
    "setting",
    [{"do_pad": True}, {"do_center_crop": False}, {"image_processor_type": "Other"}],
    ids=json.dumps,
)
def test_a_setting_that_is_not_supported_is_refused_by_name(server, tmp_path, setting):
    with pytest.raises(ClientError, match=f'sets "{next(iter(setting))}"'):
        server.client.optimize(folder_of(tmp_path, **setting))


@pytest.mark.parametrize("own_file", [None, PROCESSOR | {"image_mean": 0}])
def test_settings_that_were_saved_with_a_tokenizers_are_read_first(server, tmp_path, own_file):
    files = {"processor_config.json": {"image_processor": PROCESSOR}, "preprocessor_config.json": own_file}
    write_folder(tmp_path, classifier(), files)
    network = server.client.optimize(tmp_path).network_id
    [item] = server.client.classify(network, FILES["png"][0], raw_scores=True).data
    assert_allclose(list(item.scores.values()), logits_of(PHOTO), atol=2e-3)
