"""A model's folder, on disk or on the Hugging Face hub."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from service.wire.folder_layout import HUB_PREFIX, Layout, names_in


class UnusableFolder(ValueError):
    """No model can be uploaded from a folder or a repository. The message says why."""


@dataclass(frozen=True)
class Repository(Layout):
    place: str
    """As transformers takes it: a path, or a repository's name."""
    commit: str | None
    """None for a folder on disk."""
    names: Collection[str]
    fetch: Callable[[str], Path]

    def read(self, name: str) -> bytes:
        return self.fetch(name).read_bytes()


def open_repository(place: str) -> Repository:
    if place.startswith(HUB_PREFIX):
        return _on_the_hub(place.removeprefix(HUB_PREFIX))
    return Repository(place, None, names_in(Path(place)), Path(place).joinpath)


def _on_the_hub(address: str) -> Repository:
    """All its files come from one commit, even if the branch moves meanwhile."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    import huggingface_hub.constants

    name, _, revision = address.strip("/").partition("@")

    def ask(function: Callable[..., Any], *arguments: str, **keywords: Any) -> Any:
        try:
            return function(name, *arguments, **keywords)
        except Exception as error:  # Its errors and those of its HTTP library have no common base.
            cause = " ".join(str(error).split())[:400]
            raise UnusableFolder(f'"{name}" cannot be fetched from Hugging Face: {cause}') from None

    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    reference = cache / "refs" / (revision or "main")
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        commit = reference.read_text() if reference.is_file() else revision
        if not (commit and (snapshot := cache / "snapshots" / commit).is_dir()):
            raise UnusableFolder(f'"{name}" is not in the cache, and HF_HUB_OFFLINE forbids fetching it.')
        return Repository(name, commit, names_in(snapshot), snapshot.joinpath)
    info = ask(huggingface_hub.model_info, revision=revision or None)

    def fetch(file: str) -> Path:
        path = Path(ask(huggingface_hub.hf_hub_download, file, revision=info.sha))
        if (
            revision != info.sha and ".." not in revision
        ):  # The library notes only a branch that it resolved itself.
            with suppress(OSError):
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(info.sha)
        return path

    return Repository(name, info.sha, {sibling.rfilename for sibling in info.siblings}, fetch)
