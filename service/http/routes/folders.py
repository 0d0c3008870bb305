"""Tells a client that cannot run the Python one, such as the dashboard, which files of a folder to upload."""

import asyncio

from fastapi import APIRouter

from service.errors import over_limit
from service.http.exchange import CurrentExchange
from service.http.openapi import json_body
from service.http.replies import errors
from service.wire.folder_layout import TOKENIZER, Layout
from service.wire.schemas import FolderChoice, FolderListing

router = APIRouter(tags=["Networks"])

_EXAMPLE = {"paths": ["README.md", "config.json", "onnx/model.onnx", "tokenizer.json", "vocab.txt"]}


class _Listed(Layout):
    def __init__(self, listing: FolderListing) -> None:
        self.names, self._contents = set(listing.paths), listing.contents

    def read(self, name: str) -> str:
        return self._contents.get(name, "").removeprefix("\ufeff")


@router.post(
    "/folders/choice",
    responses=errors(400, 413, 422),
    openapi_extra=json_body(FolderListing, {"minilm": _EXAMPLE}),
)
async def choose_files(exchange: CurrentExchange) -> FolderChoice:
    """Which files of a model's folder an upload needs. Only the request is read, and nothing is kept."""
    listing = await exchange.parse(FolderListing, await exchange.body("max_text_bytes"))
    if len(listing.paths) > (limit := exchange.service.settings.max_upload_files):
        raise over_limit("the number of paths", limit, "max_upload_files")
    return await asyncio.to_thread(_choose, _Listed(listing), listing.model)


def _choose(folder: Layout, model: str | None) -> FolderChoice:
    models = [model] if model else folder.preferred_onnx or folder.models
    model = models[0] if len(models) == 1 else None
    found = folder.encoder_files(model)
    has_task = TOKENIZER in found or folder.takes_images(model)
    text = found | folder.pipeline_files if has_task else {}
    return FolderChoice(models=models, tokenizer=folder.tokenizer_files, text=text)
