"""The form of each task."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import PHONE, drop, file, press, region
from tests.engine.models import Model
from tests.engine.text.folders import POSITIONS, VOCABULARY, bert, embeddings_of, output_of, write_folder
from tests.service.text.test_images import LABELS, PHOTO, folder_of, logits_of
from tests.service.text.test_token_tasks import TAGS, tagger

pytestmark = pytest.mark.slow


@pytest.fixture
def card_of(visit, server, tmp_path):
    """Uploads a text model, and opens its form on a phone, which none may be wider than."""
    pages = []

    def open_card(*content, options=None, **how):
        write_folder(tmp_path, *content)
        network = server.client.optimize(tmp_path, options)
        pages.append(visit(f"/#/networks/{network.network_id}", **PHONE, **how))
        return region(pages[-1], "Try texts")

    yield open_card
    for page in pages:
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def expect_ranking(card, labels, scores):
    order = np.argsort(scores)[::-1]
    expect(card.locator(".ranking > [title]")).to_have_text([labels[at] for at in order])
    shown = list(map(float, card.locator(".ranking .number").all_text_contents()))
    assert shown == pytest.approx(np.array(scores)[order], abs=2e-4)


def test_the_closest_pair_of_texts_stands_out(card_of):
    card, texts = card_of(refusals=[400]), ["<b>What?</b>", "a cat naps", "a cat nap"]
    card.get_by_label("Texts, one").fill("\n\n".join(texts))
    press(card, "Embed")
    vectors = embeddings_of(bert(), texts)
    likeness = f"{vectors[1] @ vectors[2]:.4f}"
    expect(card.locator("tr[data-best]")).to_contain_text([f"#3{likeness}", f"#2{likeness}"])
    expect(card.locator("tbody .input")).to_have_text(texts)
    command = card.get_by_role("group", name="curl command").text_content()
    reply = json.loads(subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout)
    assert reply["data"][1]["embedding"] == pytest.approx(vectors[1], abs=1e-5)

    for given, complaint in (("", "Send at least one text"), ("no\n" + "a" * POSITIONS, "Text 2 ")):
        card.get_by_label("Texts, one").fill(given)
        expect(card.locator(".answer")).to_have_text("The answer appears here.")
        press(card, "Embed")
        expect(card.get_by_role("alert")).to_contain_text(complaint)


def test_token_vectors_stand_beside_their_tokens(card_of):
    card = card_of()
    press(card, "Token vectors")
    card.get_by_label("Texts, one").fill("no")
    press(card, "Embed")
    expect(card.locator("td:first-child")).to_have_text(["[CLS]", "n", "o", "[SEP]"])
    shown = [text.split(",")[:3] for text in card.locator("td:last-child").all_text_contents()]
    assert np.array(shown, float) == pytest.approx(output_of(bert(), "no")[:, :3], abs=2e-4)


def test_a_reranker_orders_the_texts(card_of):
    card, texts = card_of(bert(1), {}), ["no", "a dog", "cats nap"]
    card.get_by_label("Query").fill("a cat")
    card.get_by_label("Texts, one").fill("\n".join(texts))
    card.page.keyboard.press("Control+Enter")
    expect_ranking(card, texts, [1 / (1 + np.exp(-output_of(bert(1), "a cat", text)[0])) for text in texts])


def test_a_classifier_ranks_its_labels(card_of):
    card = card_of(bert(2), {"config.json": {"id2label": {0: "sad", 1: "<i>glad</i>"}}})
    card.get_by_label("Texts, one").fill("no")
    press(card, "Classify")
    expect_ranking(card, ["sad", "<i>glad</i>"], softmax(output_of(bert(2), "no")))
    expect(card.get_by_label("Template")).to_have_count(0)


def test_an_nli_model_takes_the_users_labels(card_of):
    own, labels = ["contradiction", "entailment", "neutral"], ["pets", "tax"]
    card = card_of(bert(3), {"config.json": {"id2label": dict(enumerate(own))}})
    card.get_by_label("Texts, one").fill("a cat")
    card.get_by_label("Labels").fill("pets, tax,")
    card.get_by_label("Template").fill("On {}.")
    press(card, "Classify")
    expect_ranking(card, labels, softmax([output_of(bert(3), "a cat", f"On {each}.")[1] for each in labels]))


def test_entities_are_marked_in_the_text(card_of):
    card = card_of(
        tagger(), {"config.json": {"id2label": dict(enumerate(TAGS)), "max_position_embeddings": 48}}
    )
    card.get_by_role("textbox", name="Text").fill("é🙂 <b> Aaa\n🙂 42.")
    press(card, "Find entities")
    expect(card.locator("mark")).to_have_text(["AaaNAME", "42NUMBER"])
    assert card.locator(".marked").text_content() == "é🙂 <b> AaaNAME\n🙂 42NUMBER."


def test_a_sparse_vector_shows_its_heaviest_tokens(card_of):
    model, table = Model(), np.diag(np.arange(len(VOCABULARY), dtype=np.float32))
    logits = model.Gather(table, model.input("input_ids", ["batch", "seq"], np.int64))
    model.nodes.append(onnx.helper.make_node("Identity", [logits], ["logits"]))
    card = card_of(model.build("logits"), {}, options={"pooling": "splade"})
    card.get_by_label("Texts, one").fill("no")
    press(card, "Embed")
    ids = {token: VOCABULARY[token] for token in ("[CLS]", "n", "o", "[SEP]")}
    expect_ranking(card, [f"{token} ({at})" for token, at in ids.items()], np.log1p(list(ids.values())))


def test_a_dropped_picture_shows_its_labels_and_a_damaged_one_is_named(visit, server, tmp_path):
    network = server.client.optimize(folder_of(tmp_path))
    PHOTO.save(photo := tmp_path / "photo.png")
    page = visit(f"/#/networks/{network.network_id}", refusals=[400])
    card = region(page, "Try images")
    drop(page, photo)
    expect_ranking(card, LABELS, softmax(logits_of(PHOTO)))
    expect(card.locator("img")).to_have_js_property("naturalWidth", PHOTO.width)

    files = [file("whole.png", photo.read_bytes()), file("cut.png", photo.read_bytes()[:100])]
    card.get_by_label("Drop pictures").set_input_files(files)
    expect(card.get_by_role("alert")).to_contain_text('"cut.png"')


def test_the_page_follows_the_servers_lists_of_tasks_and_precisions(card_of):
    def renamed(route):
        body = route.fetch().text().replace('"embed"', '"novel"').replace('"name":"hybrid"', '"name":"int3"')
        route.fulfill(body=body)

    card = card_of()
    card.page.route(re.compile(r"/(tasks|networks/\w+)$"), renamed)
    card.page.reload()
    assert json.loads(card.get_by_label("Request").input_value()) == {"input": ["A text."]}
    press(card, "Send")
    [item] = json.loads(card.get_by_role("group", name="Reply").text_content())["data"]
    assert item["embedding"] == pytest.approx(embeddings_of(bert(), ["A text."])[0], abs=1e-5)
    card.page.get_by_role("link", name="Upload").click()
    expect(card.page.get_by_role("checkbox", name="int3")).to_have_attribute("name", "hybrid_int8")
