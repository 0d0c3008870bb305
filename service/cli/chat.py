"""The commands that have a decoder write."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from service.cli.connection import DEFAULT_URL, AsJson, BadUsage, Key, Ref, Url, connect

MaxTokens = Annotated[int | None, typer.Option(metavar="N", help="The most tokens to write.")]
Temperature = Annotated[float | None, typer.Option(metavar="T", help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The same seed writes the same text.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")]

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not steer the terminal.


def chat(
    network: Ref,
    message: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="One message, or - for standard input.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system's message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    stop: Stop = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Talk to a decoder. Without a message, each line that you type is a turn, until Ctrl-D.

    \b
    narrowcast chat smol
    narrowcast chat smol "Why is the sky blue?" --temperature 0
    """
    from service.cli import terminal

    fields = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    messages = [{"role": "system", "content": system}] if system else []
    with connect(url, key, as_json) as client:
        for text in _typed_lines() if message is None else [_whole(message)]:
            messages.append({"role": "user", "content": text})
            if as_json:
                terminal.print_json(
                    (reply := client.chat(network, messages, **fields)).model_dump(mode="json")
                )
                answer = reply.choices[0].message.content
            else:
                answer = _show(client.chat(network, messages, **fields, **_STREAMED))
            messages.append({"role": "assistant", "content": answer})


def complete(
    network: Ref,
    prompt: Annotated[str, typer.Argument(metavar="TEXT", help="The prompt, or - for standard input.")],
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    stop: Stop = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Have a decoder go on from a prompt.

    \b
    narrowcast complete gpt2 "The sky is blue because" --max-tokens 40
    """
    from service.cli import terminal

    fields = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    with connect(url, key, as_json) as client:
        if as_json:
            terminal.print_json(client.complete(network, _whole(prompt), **fields).model_dump(mode="json"))
        else:
            _show(client.complete(network, _whole(prompt), **fields, **_STREAMED))


def _whole(given: str) -> str:
    return _decoded(sys.stdin.buffer.read()).removesuffix("\n") if given == "-" else given


def _decoded(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise BadUsage("standard input is not valid Unicode. Send it as UTF-8.") from None


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := _decoded(line).strip():
            yield text


def _show(chunks: Iterable[dict[str, Any]]) -> str:
    """Prints the text as it comes, and then its speed on standard error."""
    from service.cli import terminal

    text, started, last = "", None, dict[str, Any]()
    for last in chunks:
        started = started or time.perf_counter()
        for choice in last["choices"]:
            text += (piece := choice["delta"]["content"] if "delta" in choice else choice["text"])
            print(_CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    if started and (tokens := last["usage"]["completion_tokens"]) > 1:
        speed = (tokens - 1) / (time.perf_counter() - started)
        print(f"{tokens:,} tokens, {speed:,.0f} a second.", file=sys.stderr)
    terminal.print_warnings(last.get("warnings", ()))
    return text
