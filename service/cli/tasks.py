"""The commands that send texts or images to a network."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from service.cli.connection import DEFAULT_URL, AsJson, BadUsage, Key, Ref, Url, connect

if TYPE_CHECKING:
    from rich.console import RenderableType

    from service.wire.task_schemas import TaskReply

Texts = Annotated[
    list[str] | None, typer.Argument(metavar="TEXT", help="Texts, or - for the lines of standard input.")
]
Layers = Annotated[bool, typer.Option("--layers", help="List the layers that ran.")]
Truncate = Annotated[
    bool | None,
    typer.Option(
        "--truncate/--no-truncate",
        help="Cut a text that is too long. Otherwise it is refused, or for reranking scored in windows.",
        show_default="the upload's option",
    ),
]
PromptName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's prompt to put before each text.")
]
Images = Annotated[
    list[Path] | None,
    typer.Option("--image", metavar="PATH", help="In place of texts: an image, or a folder. Repeatable."),
]
RawScores = Annotated[bool, typer.Option("--raw-scores", help="Give the logits.")]

_NUMBERS_SHOWN, _LABELS_SHOWN, _CHARACTERS_SHOWN = 4, 3, 60
_IMAGES_AT_ONCE, _BYTES_AT_ONCE = 32, 16 << 20


def embed(
    network: Ref,
    texts: Texts = None,
    save: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write an .npz, .npy or .json file.")
    ] = None,
    prompt_name: PromptName = None,
    image: Images = None,
    truncate: Truncate = None,
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Turn texts or images into vectors.

    \b
    narrowcast embed minilm "I was billed twice" "Duplicate payments are refunded"
    narrowcast embed minilm - -o vectors.npy < texts.txt
    """
    import numpy as np

    from service.cli import files, terminal

    with connect(url, key, as_json) as client:
        if save:
            files.check_destination(save)
        given = _images(image, texts) or _read(texts)
        reply = _ask(client.embed, network, given, prompt_name=prompt_name, truncate=truncate, layers=layers)
        vectors = np.array([item.embedding for item in reply.data], np.float32)
        if save:
            files.write_outputs(save, {"embedding": vectors}, reply.warnings)

    def table() -> "RenderableType":
        if save:
            return terminal.plain(f"Wrote {len(vectors):,} vectors of {vectors.shape[1]} numbers to {save}.")
        units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        rows = [
            (
                _start(text),
                f"{cosine:.3f}",
                " ".join(f"{its:+.4f}" for its in vector[:_NUMBERS_SHOWN]) + " ...",
            )
            for text, cosine, vector in zip(given, units @ units[0], vectors, strict=True)
        ]
        return terminal.table(("Input~", ">Cosine to the first", f"Vector of {vectors.shape[1]}"), rows)

    _print(reply, table, as_json)


def rerank(
    network: Ref,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What the texts should answer.")],
    texts: Texts = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the best N.")] = None,
    max_tokens_per_doc: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score only the first N tokens of each text.")
    ] = None,
    truncate: Truncate = None,
    raw_scores: RawScores = False,
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Order texts by how well they answer a query."""
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        given = _read(texts)
        reply = client.rerank(
            network,
            query,
            given,
            top_n=top,
            max_tokens_per_doc=max_tokens_per_doc,
            truncate=truncate,
            raw_scores=raw_scores,
            layers=layers,
        )
    rows = [(_score(its.relevance_score), str(its.index), _start(given[its.index])) for its in reply.results]
    _print(reply, lambda: terminal.table((">Score", ">Index", "Text~"), rows), as_json)


def classify(
    network: Ref,
    texts: Texts = None,
    image: Images = None,
    label: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="TEXT", help="For an NLI model: a label of your own. Repeatable."),
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The sentence for each --label, with {}.")
    ] = None,
    multi_label: Annotated[bool, typer.Option("--multi-label", help="Score each --label alone.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Give only the best N labels.")] = None,
    truncate: Truncate = None,
    raw_scores: RawScores = False,
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Label texts or images."""
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        given = _images(image, texts) or _read(texts)
        own = {"labels": label, "template": template, "multi_label": multi_label}
        reply = _ask(
            client.classify,
            network,
            given,
            top_k=top,
            truncate=truncate,
            raw_scores=raw_scores,
            layers=layers,
            **own,
        )
    rows = []
    for text, item in zip(given, reply.data, strict=True):
        best = sorted(item.scores.items(), key=lambda pair: -(pair[1] or 0))[: top or _LABELS_SHOWN]
        rows.append((_start(text), item.label, ", ".join(f"{name} {_score(score)}" for name, score in best)))
    _print(reply, lambda: terminal.table(("Input~", "Label", "Scores~"), rows), as_json)


def entities(
    network: Ref,
    texts: Texts = None,
    aggregation: Annotated[
        str, typer.Option(metavar="HOW", help="first, simple, average, max or none.")
    ] = "first",
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Find the names and other entities in texts."""
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        reply = client.entities(network, _read(texts), aggregation=aggregation, layers=layers)
    rows = [
        (str(item.index), f"{found.start}-{found.end}", found.label, _score(found.score), _start(found.text))
        for item in reply.data
        for found in item.entities
    ]
    _print(reply, lambda: terminal.table((">Text", "Place", "Label", ">Score", "Entity~"), rows), as_json)


def embed_sparse(
    network: Ref,
    texts: Texts = None,
    prompt_name: PromptName = None,
    truncate: Truncate = None,
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Turn texts into sparse vectors."""
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        given = _read(texts)
        reply = client.embed_sparse(network, given, prompt_name=prompt_name, truncate=truncate, layers=layers)
    rows = []
    for text, item in zip(given, reply.data, strict=True):
        largest = sorted(zip(item.values, item.indices, strict=True), reverse=True)[:_NUMBERS_SHOWN]
        rows.append(
            (_start(text), f"{len(item.values):,}", ", ".join(f"{at}: {value:.3f}" for value, at in largest))
        )
    _print(reply, lambda: terminal.table(("Text~", ">Weights", "The largest, by token id"), rows), as_json)


def embed_tokens(
    network: Ref,
    texts: Texts = None,
    prompt_name: PromptName = None,
    truncate: Truncate = None,
    layers: Layers = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Give a vector for each token. --json has all their numbers."""
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        given = _read(texts)
        reply = client.embed_tokens(network, given, prompt_name=prompt_name, truncate=truncate, layers=layers)
    rows = [
        (_start(text), f"{len(item.vectors)} x {len(item.vectors[0])}")
        for text, item in zip(given, reply.data, strict=True)
    ]
    _print(reply, lambda: terminal.table(("Text~", "Vectors"), rows), as_json)


def _images(paths: list[Path] | None, texts: list[str] | None) -> list[Any]:
    from service.client.uploads import sample_files

    if paths and texts:
        raise BadUsage("give either texts or --image.")
    return [file for path in paths or () for file in sample_files(path)]


def _ask(route: Callable[..., Any], network: str, given: list[Any], **fields: Any) -> Any:
    """A folder of photographs is more than one request may hold, so images go a few at a time."""
    from service.client import ClientError

    if not isinstance(given[0], Path):
        return route(network, given, **fields)
    whole = None
    for first, files in _in_requests(given):
        try:
            # By id, in case the name moves meanwhile.
            reply = route(whole.network_id if whole else network, files, **fields)
        except ClientError as error:
            if counted := re.match(r"image (\d+)", str(error)):
                error.args = (f'"{files[int(counted[1])]}"{str(error)[counted.end() :]}',)
            raise
        if whole is None:
            whole = reply
            continue
        whole.data += [item.model_copy(update={"index": first + item.index}) for item in reply.data]
        whole.timing.compute_ms += reply.timing.compute_ms
        whole.timing.queue_ms += reply.timing.queue_ms
        whole.warnings += reply.warnings
    return whole


def _in_requests(files: list[Path]) -> Iterator[tuple[int, list[Path]]]:
    """Each one's first position, and its files."""
    first = size = 0
    for position, own in enumerate([file.stat().st_size for file in files]):
        if position - first == _IMAGES_AT_ONCE or (size and size + own > _BYTES_AT_ONCE):
            yield first, files[first:position]
            first, size = position, 0
        size += own
    yield first, files[first:]


def _read(texts: list[str] | None) -> list[str]:
    if texts == ["-"]:
        content = sys.stdin.buffer.read()
        try:
            lines = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeError:
            raise BadUsage("standard input is not valid Unicode. Send it as UTF-8.") from None
        texts = [line.strip() for line in lines.rstrip().split("\n")] if lines.strip() else []
        if "" in texts:
            raise BadUsage(
                f"line {texts.index('') + 1} of standard input is blank, and without it the results would not "
                "match the lines. Fill it in, or remove such lines first, as with: grep '[^[:space:]]'"
            )
    if not texts:
        raise BadUsage("give at least one text, or - and a text on each line of standard input.")
    return texts


def _print(reply: "TaskReply", results: Callable[[], "RenderableType"], as_json: bool) -> None:
    from service.cli import figures, tables, terminal

    if as_json:
        terminal.print_json(reply.model_dump(mode="json", exclude_unset=True))
        return
    tokens = f" {reply.usage.total_tokens:,} tokens" * bool(reply.usage.total_tokens)
    took = f"Computed{tokens} in {figures.milliseconds(reply.timing.compute_ms)}."
    ran = [tables.layer_runs(reply.layers, False, False)] if reply.layers else []
    terminal.show(*ran, results(), terminal.plain(took, "dim"))
    terminal.print_warnings(reply.warnings)


def _start(given: object) -> str:
    text = " ".join(str(given).split())
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 3]}..."


def _score(score: float | None) -> str:
    return "none" if score is None else f"{score:.4f}"
