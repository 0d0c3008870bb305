"""A decoder, from its folder to a chat."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import PHONE, cells, drop, figure, hurried, press, region, until
from tests.engine.generation.decoders import CONTEXT, folder

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>é🙂\n**a**"
ENDLESS = {"prompt": [MARKUP] * 128, "max_tokens": CONTEXT - 100, "ignore_eos": True}

# From within the page, since a test's own click might come after the last token.
CLICK_AT_FIRST_WORDS = """(target) => {
  const observer = new MutationObserver(() => {
    if (!document.querySelector("[aria-busy] .generated")?.textContent) return;
    observer.disconnect();
    target.click();
  });
  observer.observe(document.body, { childList: true, subtree: true });
}"""


def shown(text):
    return re.sub(
        "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda m: f"\\u{ord(m[0]):04x}", text
    )


def test_a_dropped_decoder_is_compared_by_its_divergence_and_built_in_int4(visit, server, tmp_path):
    (samples := tmp_path / "samples.txt").write_text("A line of words to measure it on.\nAnd then another.\n")
    model, page = folder("llama"), hurried(visit("/#/upload"))
    drop(page, model, samples)
    for name in ("chat_template.jinja", "generation_config.json"):
        expect(page.locator("li[data-role=text]", has_text=name)).to_have_count(1)
    page.get_by_label("Largest KL").fill("5")
    ended = []
    page.on("response", lambda reply: "/jobs/" in reply.url and ended.append(reply))
    press(page, "Compare precisions")
    expect(page.locator("figcaption")).to_contain_text("KL divergence", timeout=120_000)
    [int4] = [each for each in ended[-1].json()["comparison"]["candidates"] if each["label"] == "int4"]
    row = page.get_by_role("row").filter(has=page.get_by_role("button", name="Publish int4", exact=True))
    for label, field, scale in (
        ("KL", "kl", 1),
        ("Top token", "top1_agreement", 100),
        ("Perplexity", "perplexity_rise", 100),
    ):
        text = row.locator(f"[data-label='{label}']").text_content()
        assert float(text.rstrip("%")) == pytest.approx(scale * int4[field], rel=0.05, abs=0.005)

    page.get_by_role("checkbox", name="int4").check()
    press(page, "Optimize")
    expect(page.get_by_role("textbox", name="Message", exact=True)).to_be_visible()
    accuracy = server.http.get(page.url.split("#")[1]).json()["accuracy"]
    assert accuracy["max_kl"] == 5
    kl = float(figure(page, "KL divergence").text_content())
    assert kl == pytest.approx(accuracy["divergence"]["kl"], rel=0.05)
    colours = cells(page).evaluate_all(
        "cells => cells.map((cell) => [cell.dataset.dtype, getComputedStyle(cell).getPropertyValue('--dtype')])"
    )
    assert [dtype for dtype, colour in dict(colours).items() if colour == dict(colours)["int4"]] == ["int4"]


def test_a_chat_keeps_its_turns_and_gives_back_a_refused_message(visit, server):
    model = server.client.optimize(folder("llama")).network_id
    page = visit(f"/#/networks/{model}", refusals=[400], **PHONE)
    card, messages = region(page, "Try texts"), []
    editor = card.get_by_role("textbox", name="Message", exact=True)
    card.get_by_text("Settings").click()
    card.get_by_label("Temperature").fill("0")
    card.get_by_label("Most new tokens").fill("12")

    def say(content):
        editor.fill(content)
        editor.press("Enter")
        messages.append({"role": "user", "content": content})
        request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 12}
        messages.append(
            server.http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
        )
        expect(card.locator(".pace").last).to_have_text(
            re.compile(r"^[\d,.]+\stokens/s · first .* · 12\stokens")
        )
        expect(card.get_by_role("button", name="Stop")).to_be_disabled()
        assert card.locator(".said, .generated").all_text_contents() == [
            shown(m["content"]) for m in messages
        ]

    say(MARKUP)
    editor.fill("raise")
    press(card, "Send")
    expect(card.get_by_role("alert")).to_contain_text("not that")
    expect(editor).to_have_value("raise")
    say("And then?")
    expect(card.get_by_role("alert")).to_have_count(0)
    press(card, "New chat")
    messages.clear()
    say("Again")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def test_a_completion_ends_when_it_is_stopped_fails_or_is_left(visit, server, tmp_path):
    plain = shutil.copytree(folder("llama"), tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    page = visit(f"/#/networks/{server.client.optimize(plain).network_id}", refusals=[504])
    card, extra = region(page, "Try texts"), {"echo": True}
    # The tiny model would end before anyone could stop it, and would never write markup.
    page.route(
        "**/v1/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | ENDLESS | extra)),
    )

    def hang_up(target):
        before = server.metric("requests_total", outcome="client_gone")
        target.evaluate(CLICK_AT_FIRST_WORDS)
        press(card, "Complete")
        until(page, lambda: server.metric("requests_total", outcome="client_gone") == before + 1)

    hang_up(card.get_by_role("button", name="Stop"))
    assert card.locator(".generated").text_content().startswith(MARKUP)
    expect(card.locator(".pace")).to_contain_text("stopped")
    expect(card.get_by_role("alert")).to_have_count(0)

    extra["timeout_ms"] = 300
    press(card, "Complete")
    expect(card.get_by_role("alert")).to_contain_text("deadline")
    del extra["timeout_ms"]
    hang_up(page.get_by_role("link", name="Networks", exact=True))
