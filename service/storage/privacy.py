"""Keeps models, samples and keys from the machine's other users."""

import logging
import os
import secrets
import stat
from pathlib import Path

from pydantic import SecretStr

from service.settings import Settings

log = logging.getLogger(__name__)

_OWN_FOLDERS = ("store", "cache", "tmp", "huggingface")


def make_private(settings: Settings) -> None:
    """Whatever this process and its children write from now on, and the folders that exist already."""
    data_dir = settings.data_dir
    folders = [data_dir / name for name in _OWN_FOLDERS]
    # One that holds other things, as "." or a home folder does, is not the server's to close.
    if data_dir.is_dir() and all(entry.name in _OWN_FOLDERS for entry in data_dir.iterdir()):
        folders.append(data_dir)
    if settings.store and not settings.store.startswith("s3://"):
        folders.append(Path(settings.store))
    modes = {folder: folder.stat().st_mode for folder in folders if folder.is_dir()}
    # The set-group-id bit is how an operator, or Kubernetes, gives a folder to a group.
    is_shared = any(mode & stat.S_ISGID for mode in modes.values())
    closed = stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG
    os.umask(closed)
    for folder, mode in modes.items():
        if mode & closed:
            try:
                folder.chmod(stat.S_IMODE(mode) & ~closed)
            except OSError as error:
                log.warning("other users can open %s, and it cannot be closed: %s", folder, error.strerror)


def with_stored_keys(settings: Settings) -> Settings:
    """Adds the keys in --keys-dir, and makes those that it lacks."""
    if (folder := settings.keys_dir) is None:
        return settings
    folder.mkdir(parents=True, exist_ok=True)
    keys = {
        "api_keys": settings.api_keys or [_stored_key(folder / "api-key", 0o600)],
        # The group may read it, since Prometheus runs as another user.
        "infer_keys": [*settings.infer_keys, _stored_key(folder / "infer-key", 0o640)],
    }
    return settings.model_copy(update=keys)


def _stored_key(path: Path, mode: int) -> SecretStr:
    if not path.exists():
        draft = path.with_name(f".{path.name}-{secrets.token_hex(8)}")
        try:
            draft.write_text(f"{secrets.token_urlsafe(32)}\n")
            draft.chmod(mode)
            path.hardlink_to(draft)  # Unlike a rename, it fails if another replica was first.
            log.info("made a key in %s", path)
        except FileExistsError:
            pass
        finally:
            draft.unlink(missing_ok=True)
    if not (key := path.read_text().strip()):
        raise OSError(0, "it holds no key", str(path))
    return SecretStr(key)
