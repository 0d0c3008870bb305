import argparse
import sys
from typing import TYPE_CHECKING, Any, get_origin

import typer

if TYPE_CHECKING:
    from service.settings import Settings


def serve(context: typer.Context) -> None:
    """Start the server."""
    settings = read_settings(context.args)
    from service.errors import CannotStart
    from service.http import server

    try:
        server.serve(settings)
    except CannotStart as error:
        sys.exit(f"narrowcast serve: {error}")


def read_settings(arguments: list[str]) -> "Settings":
    """From the flags, else from the environment."""
    from pydantic import ValidationError

    from service.settings import Settings

    parser = _parser(Settings)
    flags: dict[str, Any] = {
        name: ",".join(given) if isinstance(given, list) else given
        for name, given in vars(parser.parse_args(arguments)).items()
    }
    try:
        return Settings(**flags)
    except ValidationError as error:
        faults = [
            "".join(f"{_flag(name)} or NARROWCAST_{str(name).upper()}: " for name in fault["loc"][:1])
            + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        ]
        parser.exit(2, f"narrowcast serve: {'; '.join(faults)}.\n")


def _flag(name: object) -> str:
    return "--" + str(name).replace("_", "-")


def _parser(settings: type["Settings"]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="narrowcast serve",
        usage="%(prog)s [OPTIONS]",
        description="Start the server. Each option can also be set as NARROWCAST_<NAME>, which is the way "
        "to give keys, since other users can read a command line.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, field in settings.model_fields.items():
        if field.annotation is bool:
            parser.add_argument(_flag(name), action="store_true", help=field.description)
        elif get_origin(field.annotation) is list:
            parser.add_argument(_flag(name), action="append", metavar="A,B", help=field.description)
        else:
            default = _shown_default(name, None if field.default_factory else field.default)
            meaning = f"{field.description} [{default}]" if default else field.description
            parser.add_argument(_flag(name), metavar=name.rpartition("_")[2].upper(), help=meaning)
    return parser


def _shown_default(name: str, default: object) -> str:
    if name.endswith("_bytes") and isinstance(default, int):
        return f"{default >> 30}GiB" if default >> 30 else f"{default >> 20}MiB"
    return "" if default is None else str(default)
