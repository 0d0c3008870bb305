"""The commands that look at what a server holds, and `export` and `delete`."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli.connection import DEFAULT_URL, AsJson, BadUsage, Key, Ref, Url, connect

Replace = Annotated[
    bool, typer.Option("--replace", help="Let the name move to another task or another vector space.")
]


def list_networks(as_json: AsJson = False, url: Url = DEFAULT_URL, key: Key = None) -> None:
    """List the stored networks, newest first."""
    from service.cli import tables, terminal

    with connect(url, key, as_json) as client:
        entries = client.networks()
    if as_json:
        terminal.print_json({"networks": [entry.model_dump(mode="json") for entry in entries]})
    elif entries:
        terminal.show(tables.network_list(entries))
    else:
        terminal.show("No networks yet. Add one with `narrowcast optimize MODEL`.")


def show(
    network: Ref,
    find: Annotated[
        str,
        typer.Option(
            metavar="TEXT",
            show_default=False,
            help="Only the layers whose name, op, backend, dtype or reason has this.",
        ),
    ] = "",
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Show a network, and where and how each layer runs."""
    from service.cli import tables, terminal

    with connect(url, key, as_json) as client:
        found = client.network(network)
    layers = [
        (position, layer)
        for position, layer in enumerate(found.layers, 1)
        if any(
            find.casefold() in (text or "").casefold()
            for text in (layer.name, layer.op, layer.backend, layer.dtype, layer.weight_dtype, layer.reason)
        )
    ]
    if as_json:
        terminal.print_json(
            found.model_dump(mode="json") | {"layers": [its.model_dump() for _, its in layers]}
        )
    elif find:
        terminal.show(tables.layer_list(layers) if layers else f'No layer has "{find}".')
    else:
        # The summary comes last, where a long list does not push it off the screen.
        terminal.show(tables.layer_list(layers), *tables.network_summary(found))
        terminal.print_warnings(found.warnings)


def publish(
    network: Ref,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name whose next version it becomes.")],
    replace: Replace = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Give a stored network a name, or roll a name back.

    \b
    narrowcast publish emb:1 emb
    """
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        published = client.publish(network, name, replace=replace)
    if as_json:
        terminal.print_json(published.model_dump(mode="json"))
    else:
        terminal.show(f"Published {published.network_id} as {published.name}:{published.version}.")


def export(
    network: Ref,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="By default NETWORK.optimized.onnx. A .dot file gets the graph.",
        ),
    ] = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Save a network as standard ONNX, or its graph for Graphviz."""
    from service.cli import figures, terminal

    with connect(url, key, as_json) as client:
        path = output or Path(f"{network.replace(':', '-').replace('/', '-')}.optimized.onnx")
        if path.is_dir():
            raise BadUsage(f'"{path}" is a folder. Give the name of a file.')
        if not path.parent.is_dir():
            raise BadUsage(f'there is no folder "{path.parent}".')
        if path.suffix.lower() == ".dot":
            path.write_text(client.graph_dot(network), "utf-8")
        else:
            path = client.download_onnx(network, path)
        size = path.stat().st_size
    if as_json:
        terminal.print_json({"path": str(path), "bytes": size})
    else:
        terminal.show(f"Wrote {path} ({figures.size(size)}).")


def delete(
    networks: Annotated[
        list[str], typer.Argument(metavar="NETWORK", help="Ids, names or name:version, in order.")
    ],
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    replace: Replace = False,
) -> None:
    """Retire a name or version, or remove a network.

    Only removing an id frees space. The server refuses that while a version points to it.
    """
    from service.catalog.refs import is_network_id
    from service.cli import terminal

    with connect(url, key, as_json) as client:
        for ref in networks:
            client.delete(ref, replace=replace)
            if not as_json:
                terminal.show(
                    f"Removed {ref}."
                    if is_network_id(ref)
                    else f"Retired {ref}. To free the space, delete its id."
                )
    if as_json:
        terminal.print_json({"deleted": networks})


def backends(as_json: AsJson = False, url: Url = DEFAULT_URL, key: Key = None) -> None:
    """List the backends, and why any is unavailable."""
    from service.cli import tables, terminal

    with connect(url, key, as_json) as client:
        found = client.backends()
    if as_json:
        terminal.print_json({"backends": [backend.model_dump() for backend in found]})
    else:
        terminal.show(tables.backend_list(found))
