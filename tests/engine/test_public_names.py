"""docs/python.md lists exactly what `engine` exports."""

import re
from pathlib import Path

import engine

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()


def names_in_table(header):
    rows = PAGE.split(f"\n| {header} |")[1].split("\n\n")[0]
    first_cells = re.findall(r"^\| (.+?) \|", rows, re.MULTILINE)
    return {quoted.split("(")[0] for quoted in re.findall(r"`(.+?)`", " ".join(first_cells))}


def test_the_page_lists_every_export_and_nothing_else():
    listed = (
        names_in_table("Function")
        | names_in_table("Constant")
        | names_in_table("Class")
        | names_in_table("Error")
    )
    assert listed == set(engine.__all__)
    assert [name for name in listed if not hasattr(engine, name)] == []


def test_the_errors_that_it_lists_are_engine_errors():
    assert all(issubclass(getattr(engine, name), engine.EngineError) for name in names_in_table("Error"))
