import re

import pytest

from tests.service.harness import ROOT, assert_error

FOLDER = ROOT / "service" / "dashboard" / "static"
FILES = sorted(path for path in FOLDER.rglob("*") if path.is_file())


def test_every_file_is_served_as_it_is(server):
    for path in FILES:
        reply = server.http.get(f"/static/dashboard/{path.relative_to(FOLDER).as_posix()}")
        assert reply.content == path.read_bytes()
        assert reply.headers["content-type"].startswith("text/javascript") == (path.suffix == ".js")


def test_the_front_page_may_load_nothing_from_elsewhere(server):
    reply = server.http.get("/")
    assert reply.content == (FOLDER / "index.html").read_bytes()
    assert reply.headers["content-security-policy"].startswith("default-src 'self';")


@pytest.mark.parametrize("name", ["absent.js", "%2e%2e/__init__.py", "views"])
def test_nothing_else_is_served(server, name):
    assert_error(server.http.get(f"/static/dashboard/{name}"), 404, "not_found")


def test_no_script_turns_text_into_markup():
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|setHTMLUnsafe")
    assert [path.name for path in FILES if sinks.search(path.read_text())] == []
