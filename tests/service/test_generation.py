import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

from engine.generation.sampling import log_softmax
from service.cli import app
from tests.engine.generation.decoders import expected_logits, folder
from tests.service.harness import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

KEY, OTHER_KEY = "first-key", "second-key"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 40, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = {"NARROWCAST_API_KEYS": KEY, "NARROWCAST_INFER_KEYS": OTHER_KEY}
    server = Server(tmp_path_factory.mktemp("generation") / "data", env=keys, key=KEY)
    try:
        for family in ("llama", "gpt2"):
            server.client.optimize(folder(family), name=family)
        yield server
    finally:
        server.stop()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as made:
        yield made


def test_a_stream_is_the_whole_reply_in_pieces(client):
    asked = {"model": "llama", "messages": HELLO, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [each for choice in choices for each in choice.logprobs.content] == whole.choices[
        0
    ].logprobs.content
    assert [choice.delta.role for choice in choices[:2]] == ["assistant", None]
    assert [choice.finish_reason for choice in choices[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens, last.id) == ([], 40, chunks[0].id)


def test_a_stop_string_ends_the_text(client):
    text = client.completions.create(model="gpt2", prompt="Hi", seed=3, max_tokens=60).choices[0].text
    stop = text[9:12]
    chunks = list(
        client.completions.create(model="gpt2", prompt="Hi", seed=3, max_tokens=60, stop=stop, stream=True)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_echo_scores_a_text(server, client):
    text = "A text that is long enough to be scored in more than one step, by some way. " * 2
    [choice] = client.completions.create(
        model="gpt2", prompt=text, echo=True, logprobs=1, max_tokens=0
    ).choices
    ids = [
        token["id"]
        for token in server.http.post("/tokenize", json={"model": "gpt2", "inputs": text}).json()[0]
    ]
    expected = log_softmax(expected_logits("gpt2", [ids])[0])[np.arange(len(ids) - 1), ids[1:]]
    first, *others = choice.logprobs.token_logprobs
    assert (choice.text, first, choice.logprobs.text_offset) == (text, None, list(range(len(text))))
    np.testing.assert_allclose(others, expected, atol=2e-4)


def test_requests_at_once_and_lists_of_prompts_get_what_each_gets_alone(client):
    def texts(prompt):
        return [
            choice.text
            for choice in client.completions.create(model="llama", prompt=prompt, **GREEDY).choices
        ]

    prompts = [f"{number} " * (1 + 9 * number) for number in range(10)]
    alone = [text for prompt in prompts for text in texts(prompt)]
    with ThreadPoolExecutor(10) as pool:
        assert [text for found in pool.map(texts, prompts) for text in found] == alone == texts(prompts)


def test_a_next_turn_reuses_the_prefix_and_another_key_does_not(client):
    messages = [{"role": "user", "content": "Something private, and long enough to tell."}]

    def usage(through, messages):
        return through.chat.completions.create(model="llama", messages=messages, max_tokens=1).usage

    first = usage(client, messages)
    messages += [{"role": "assistant", "content": "Yes."}, *HELLO]
    assert usage(client.with_options(api_key=OTHER_KEY), messages).prompt_tokens_details.cached_tokens == 0
    assert usage(client, messages).prompt_tokens_details.cached_tokens == first.prompt_tokens


def test_a_client_that_hangs_up_stops_the_work(server):
    body = {"model": "llama", "prompt": ["a"] * 128, "max_tokens": 590, "ignore_eos": True, "stream": True}
    steps = server.metric("batch_size_count")
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_bytes())
    deadline = time.monotonic() + 30
    while not server.metric("requests_total", outcome="client_gone") and time.monotonic() < deadline:
        time.sleep(0.02)
    assert server.metric("requests_total", outcome="client_gone") == 1
    assert server.metric("batch_size_count") - steps < 128 // 8 * 590 / 2


def test_a_deadline_ends_a_stream_with_an_error(server, client):
    fields = {"timeout_ms": 400, "ignore_eos": True}
    with pytest.raises(openai.APIError, match="deadline"):
        list(
            client.completions.create(
                model="llama", prompt=["a"] * 128, max_tokens=590, stream=True, extra_body=fields
            )
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function"}]}, '"tools" is not supported'),
        ({"n": 2}, '"n" is not supported'),
        ({"response_format": {"type": "json_object"}}, '"response_format" is not supported'),
        ({"min_p": 0.1}, 'unknown field "min_p"'),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 590}, "context holds 600"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "differ"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "context holds 600"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "1,000,000 characters"),
        ({"messages": [{"role": "user", "content": "raise"}]}, "not that"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            '"image_url" is not supported',
        ),
        ({"model": "gpt2"}, "/v1/completions"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, cause, stream):
    reply = server.http.post(
        "/v1/chat/completions", json={"model": "llama", "messages": HELLO, "stream": stream} | fields
    )
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_fields_that_ask_for_nothing_are_taken(server):
    fields = {
        "n": 1,
        "tools": [],
        "user": "u",
        "logit_bias": None,
        "stop": None,
        "max_tokens": 1,
        "layers": True,
    }
    reply = server.client.chat(
        None, [{"role": "developer", "content": [{"type": "text", "text": "a"}]}], **fields
    )
    assert "CachedAttention" in {layer.op for layer in reply.layers}


def test_the_chat_command_keeps_the_conversation(server):
    flags = ["--url", server.url, "--key", KEY, "--max-tokens", "5", "--temperature", "0"]
    answer = server.client.chat("llama", "one", max_tokens=5, temperature=0)
    assert (
        CliRunner().invoke(app, ["chat", "llama", "one", *flags]).stdout
        == answer.choices[0].message.content + "\n"
    )
    turns = CliRunner().invoke(app, ["chat", "llama", "--json", *flags], input="one\ntwo\n").stdout
    _, end = json.JSONDecoder().raw_decode(turns)
    assert json.loads(turns[end:])["usage"]["prompt_tokens"] > 2 * answer.usage.prompt_tokens


def test_a_comparison_holds_a_decoder_to_its_divergence(server, tmp_path):
    (tmp_path / "samples.txt").write_text("A line of words to measure it on.\nAnd then another line.\n")
    found = server.client.compare(source="llama", samples=tmp_path / "samples.txt", goal="memory", seconds=0)
    tried = {candidate.label: candidate for candidate in found.candidates}
    assert (found.budget.max_kl, found.budget.max_error, "hybrid" in tried) == (0.01, None, False)
    assert tried["int4"].reason == "KL over 0.01"
    assert tried[found.best].kl <= 0.01
    assert tried[found.best].weight_bytes < tried["fp16"].weight_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_text_equals_that_of_transformers_alone_and_among_others(server, client, name):
    import transformers

    model = server.client.optimize(f"hf://{name}", progress=lambda *_: None).network_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt, asked = (
        "Name 3 rivers, and greet me in Japanese: こんにちは",
        {"temperature": 0, "max_tokens": 40},
    )

    def ask(text):
        if not tokenizer.chat_template:
            return client.completions.create(model=model, prompt=text, **asked).choices[0].text
        chunks = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": text}], stream=True, **asked
        )
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    framed = tokenizer.chat_template and tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    ids = tokenizer(framed or prompt, return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokens = original.generate(**ids, do_sample=False, max_new_tokens=40)[0, ids["input_ids"].shape[1] :]
    expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert ask(prompt) == expected
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(ask, [*(f"Count to {number}." for number in range(8)), prompt]))[-1] == expected
