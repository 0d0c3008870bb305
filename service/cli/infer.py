from pathlib import Path
from typing import Annotated

import typer

from service.cli.connection import DEFAULT_URL, AsJson, Key, Ref, Url, connect


def infer(
    network: Ref,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="An .npz, .npy or .json file, JSON text, or - for standard input. NAME=INPUT gives one input.",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write an .npz, .npy or .json file.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Return only this output. Repeatable.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="List the layers that ran.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="List them with their times.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="List them with the range of their values.")] = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Run a network.

    \b
    narrowcast infer iris '[[5.1, 3.5, 1.4, 0.2]]'
    narrowcast infer minilm request.npz -o answer.npz
    """
    from service.cli import figures, files, tables, terminal

    with connect(url, key, as_json) as client:
        if save:
            files.check_destination(save)
        feed = files.read_request(
            inputs or [], lambda: [info.name for info in client.network(network).inputs]
        )
        with_layers = layers or profile or debug
        result = client.infer(
            network, feed, outputs=only, layers=with_layers or as_json, profile=profile, debug=debug
        )
        warnings = list(result.warnings)
        if save:
            files.write_outputs(save, result.outputs, warnings)
    if as_json:
        document = {
            "network_id": result.network_id,
            "outputs": files.outputs_as_json(result.outputs, warnings),
            "layers": [layer.model_dump(exclude_unset=True) for layer in result.layers],
            "timing": result.timing.model_dump(),
            "warnings": list(dict.fromkeys(warnings)),
        }
        terminal.print_json(document)
        return
    took = f"Computed in {figures.milliseconds(result.timing.compute_ms)}"
    terminal.show(
        *([tables.layer_runs(result.layers, profile, debug)] if with_layers else []),
        *([] if save else [tables.output(name, value) for name, value in result.outputs.items()]),
        f"{took}, and wrote {save}." if save else terminal.plain(f"{took}.", "dim"),
    )
    terminal.print_warnings(warnings)
