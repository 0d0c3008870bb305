"""The dashboard: static files that call the same routes as any other client."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse

from service.errors import NotFound, quoted

STATIC_PREFIX = "/static/"
_FOLDER = Path(__file__).parent / "static"
# Spelt out, because a system's own table may call a script text/plain, which browsers refuse to run.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES
}
_HEADERS = {
    # Names come from uploaded models, so the browser is told to run and fetch nothing but these files.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-cache",  # Or an upgrade could mix old and new modules.
}


def mount(app: FastAPI) -> None:
    app.get("/", include_in_schema=False)(_front_page)
    app.get("/favicon.ico", include_in_schema=False)(_icon)
    app.get(f"{STATIC_PREFIX}dashboard/{{name:path}}", include_in_schema=False)(_file)


async def _front_page() -> Response:
    return await _file("index.html")


async def _icon() -> Response:
    return await _file("icon.svg")


async def _file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise NotFound(f"the dashboard has no file {quoted(name)}.")
    return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
