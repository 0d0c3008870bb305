"""The commands that have the server build networks."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from engine.precisions import PRECISIONS
from service.cli.connection import DEFAULT_URL, AsJson, BadUsage, Key, Url, connect
from service.cli.networks import Replace

Model = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="An ONNX or TFLite file, a zip of an ONNX file and its data, a model's folder, or hf://OWNER/NAME.",
    ),
]
PickedFile = Annotated[
    str | None, typer.Option("--file", metavar="PATH", help="Which of a folder's models to upload.")
]
Pooling = Annotated[
    str | None,
    typer.Option(metavar="MODE", help="mean, cls, last or splade, for a model's folder that does not say."),
]
MaxTokens = Annotated[
    int | None,
    typer.Option(metavar="N", help="The longest input, where the folder does not say or says otherwise."),
]
Prompts = Annotated[
    list[str] | None,
    typer.Option("--prompt", metavar="NAME=TEXT", help='A prefix, such as "query=query: ". Repeatable.'),
]
DefaultPrompt = Annotated[
    str | None, typer.Option(metavar="NAME", help="The prompt for requests that name none.")
]
Truncate = Annotated[
    bool, typer.Option("--truncate", help="Cut texts that are too long, for requests that do not say.")
]
Source = Annotated[
    str | None, typer.Option(metavar="NETWORK", help="Instead of MODEL: use this network's upload again.")
]
Samples = Annotated[
    list[Path] | None,
    typer.Option(
        "--samples",
        "-s",
        metavar="PATH",
        help="A request (.npz, .npy, .json), a table (.csv, .tsv), texts (.txt, .jsonl), an image, or a folder of "
        "such files. Repeatable.",
    ),
]
Data = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="An external-data file. Repeatable. Those beside MODEL are found."),
]
MoreOptions = Annotated[
    str | None,
    typer.Option(
        "--options", metavar="JSON", help="Optimizer options, as JSON text or a file. Flags beat it."
    ),
]
Pins = Annotated[
    list[str] | None,
    typer.Option(
        "--pin", metavar="SELECTOR=BACKEND", help="Try this backend first for these layers. Repeatable."
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(metavar="SELECTOR", help="An operator or a glob on names, kept in float32. Repeatable."),
]
MinCosine = Annotated[
    float | None, typer.Option(metavar="LIMIT", help="The least cosine to the original's vectors.")
]
MaxKl = Annotated[
    float | None,
    typer.Option(metavar="LIMIT", help="A decoder's budget: its mean KL divergence from the original."),
]
MinAgreement = Annotated[
    float | None, typer.Option(metavar="SHARE", help="The least share of top choices that stay the same.")
]


def _with_precision_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature."""
    flags = {
        each.option: Annotated[bool, typer.Option(f"--{each.name}", help=each.summary)] for each in PRECISIONS
    }
    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, own[-1].kind, default=False, annotation=kind) for name, kind in flags.items()
    ]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    command.__annotations__ |= flags
    return command


@_with_precision_flags
def optimize(
    model: Model = None,
    name: Annotated[
        str | None,
        typer.Option("--name", "-n", metavar="NAME", help="Publish it as this name's next version."),
    ] = None,
    samples: Samples = None,
    scope: Annotated[
        str | None,
        typer.Option("--scope", metavar="SCOPE", help="What is lowered: network, matmul or weights."),
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(metavar="LIMIT", help="Limit on each output's relative error.")
    ] = None,
    backends: Annotated[
        str | None, typer.Option(metavar="A,B", help="Backends, in order of preference.")
    ] = None,
    pin: Pins = None,
    keep_fp32: KeepFp32 = None,
    no_guard: Annotated[
        bool, typer.Option("--no-guard", help="Apply the rewrite literally, whatever it costs in accuracy.")
    ] = False,
    options: MoreOptions = None,
    data: Data = None,
    source: Source = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    *,
    min_cosine: MinCosine = None,
    min_top1_agreement: MinAgreement = None,
    max_kl: MaxKl = None,
    file: PickedFile = None,
    pooling: Pooling = None,
    max_tokens: MaxTokens = None,
    prompt: Prompts = None,
    default_prompt: DefaultPrompt = None,
    truncate: Truncate = False,
    replace: Replace = False,
    **precisions: bool,
) -> None:
    """Upload a model and build a network from it.

    \b
    narrowcast optimize model.onnx --bf16 --samples request.npz --name emb
    narrowcast optimize hf://sentence-transformers/all-MiniLM-L6-v2 --fp16 --name minilm
    narrowcast optimize --source emb:1 --name emb
    """
    from service.cli import files, tables, terminal

    with connect(url, key, as_json) as client:
        flags = {
            **{option: True for option, is_chosen in precisions.items() if is_chosen},
            "scope": scope,
            "max_error": max_error,
            "min_cosine": min_cosine,
            "min_top1_agreement": min_top1_agreement,
            "max_kl": max_kl,
            "backends": None if backends is None else backends.replace(",", " ").split(),
            "pin_backends": dict(map(_pin, pin)) if pin else None,
            "keep_fp32": keep_fp32,
            "pooling": pooling,
            "max_tokens": max_tokens,
            "prompts": dict(map(_prompt, prompt)) if prompt else None,
            "default_prompt": default_prompt,
            "truncate": truncate or None,
            "guard": False if no_guard else None,
        }
        chosen = files.read_options(options) | _given(flags)
        upload = _upload(model, file, source, samples, data)
        if source and chosen and options is None:
            chosen = _laid_over(client.network(source).options, chosen)
        with terminal.progress_bars() as bar:
            # With no options at all, a source keeps its own.
            given = chosen if chosen or options is not None else None
            network = client.optimize(
                options=given, name=name, replace=replace, progress=bar("build"), **upload
            )
    if as_json:
        terminal.print_json(network.model_dump(mode="json"))
        return
    outcome = "Built before" if network.cached else "Built"
    published = f"; published as {network.name}:{network.version}" if network.name else ""
    terminal.show(terminal.plain(f"{outcome}{published}.", "bold green"), *tables.network_summary(network))
    terminal.print_warnings(network.warnings)


def compare(
    model: Model = None,
    name: Annotated[
        str | None, typer.Option("--name", "-n", metavar="NAME", help="Publish the winner under this name.")
    ] = None,
    samples: Samples = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="LIMIT", help="The largest relative error that you accept; by default 0.01."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, metavar="N", help="How long to time them for.")] = 3,
    options: MoreOptions = None,
    data: Data = None,
    source: Source = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    *,
    min_cosine: MinCosine = None,
    min_top1_agreement: MinAgreement = None,
    max_kl: MaxKl = None,
    goal: Annotated[
        Literal["latency", "memory"], typer.Option(help="Find the fastest network, or the smallest.")
    ] = "latency",
    pin: Pins = None,
    keep_fp32: KeepFp32 = None,
    file: PickedFile = None,
    pooling: Pooling = None,
    max_tokens: MaxTokens = None,
    prompt: Prompts = None,
    default_prompt: DefaultPrompt = None,
    truncate: Truncate = False,
    replace: Replace = False,
) -> None:
    """Find the fastest network within a budget of error.

    The server builds float32, fp16, bf16, int8 and mixtures of them, and times them in turn on the samples.
    It keeps only the winner.
    """
    from service.builds.candidates import PRECISION_FLAGS
    from service.cli import comparison, files, tables, terminal

    with connect(url, key, as_json) as client:
        if not math.isfinite((max_error or 0) + seconds):
            raise BadUsage("--max-error and --seconds must be finite numbers.")
        _check_name(name)
        flags = {
            "max_error": max_error,
            "min_cosine": min_cosine,
            "min_top1_agreement": min_top1_agreement,
            "max_kl": max_kl,
            "pin_backends": dict(map(_pin, pin)) if pin else None,
            "keep_fp32": keep_fp32,
            "pooling": pooling,
            "max_tokens": max_tokens,
            "prompts": dict(map(_prompt, prompt)) if prompt else None,
            "default_prompt": default_prompt,
            "truncate": truncate or None,
        }
        chosen = files.read_options(options) | _given(flags)
        if clash := sorted(flag for flag in PRECISION_FLAGS if chosen.get(flag)):
            raise BadUsage(f'compare tries each precision itself. Take "{clash[0]}" out of --options.')
        upload = _upload(model, file, source, samples, data)
        with terminal.progress_bars() as bar:
            found = client.compare(
                options=chosen,
                goal=goal,
                seconds=seconds,
                name=name,
                replace=replace,
                progress=bar("compare"),
                **upload,
            )
    if as_json:
        terminal.print_json(comparison.json_document(found))
        return
    terminal.show(*tables.comparison(found))
    terminal.print_warnings(found.winner.warnings)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in flags.items() if value is not None}


def _laid_over(earlier: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag changes only what it names. A precision takes the place of the earlier one, and of its scope."""
    from service.builds.candidates import PRECISION_FLAGS

    dropped = {*PRECISION_FLAGS, "scope", "guard"} if flags.keys() & PRECISION_FLAGS else set()
    return {name: value for name, value in earlier.items() if name not in dropped} | flags


def _upload(
    model: str | None,
    file: str | None,
    source: str | None,
    samples: list[Path] | None,
    data: list[Path] | None,
) -> dict[str, Any]:
    from service.cli import files
    from service.client.folders import is_folder
    from service.client.uploads import sample_files

    if (model is None) == (source is None):
        raise BadUsage("give either a MODEL file or --source NETWORK.")
    if model is None and data:
        raise BadUsage("--data goes with a MODEL file. A source has its data already.")
    if data and is_folder(model):
        raise BadUsage(
            "--data goes with a MODEL file. In a folder, the files that the model names are found."
        )
    return {
        "model": model,
        "file": file,
        "source": source,
        "samples": [files.read_sample(path) for given in samples or () for path in sample_files(given)],
        "data": files.external_data(Path(model), data or ()) if model and not is_folder(model) else {},
    }


def _pin(argument: str) -> tuple[str, str]:
    selector, _, backend = argument.rpartition("=")
    if not selector:
        raise BadUsage(f'--pin takes SELECTOR=BACKEND, not "{argument}".')
    return selector, backend


def _prompt(argument: str) -> tuple[str, str]:
    name, equals, text = argument.partition("=")
    if not (name and equals):
        raise BadUsage(f'--prompt takes NAME=TEXT, not "{argument}".')
    return name, text


def _check_name(name: str | None) -> None:
    """The server would say the same, but as a refusal, and this is a wrong argument."""
    from engine.errors import InvalidOptions
    from service.catalog.refs import check_name

    try:
        if name is not None:
            check_name(name)
    except InvalidOptions as error:
        raise BadUsage(str(error)) from None
