"""The `narrowcast` command. A command imports what it needs when it runs, so --help loads no runtime."""

import typer

from service.cli import builds, chat, networks, tasks
from service.cli.infer import infer
from service.cli.serve import serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help does not load rich, and shows brackets as they are written.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback()
def narrowcast() -> None:
    """Lower a model to fp16, bf16 or integers, serve it, and see what ran where."""


# Its flags are made from the settings, which are not imported until they are needed.
app.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(serve)
app.command()(builds.optimize)
app.command()(builds.compare)
app.command()(infer)
app.command()(tasks.embed)
app.command()(tasks.rerank)
app.command()(tasks.classify)
app.command()(tasks.entities)
app.command()(tasks.embed_sparse)
app.command()(tasks.embed_tokens)
app.command()(chat.chat)
app.command()(chat.complete)
app.command("list")(networks.list_networks)
app.command()(networks.show)
app.command()(networks.publish)
app.command()(networks.export)
app.command()(networks.delete)
app.command()(networks.backends)


def main() -> None:
    app(prog_name="narrowcast")
