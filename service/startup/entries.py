"""Reads --model and --models. Whatever can be found wrong without fetching anything is found here."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

import engine
from engine.errors import EngineError, did_you_mean, what_it_should_be
from engine.precisions import PRECISIONS
from service.catalog.refs import NAME_PATTERN, check_name, is_network_id, parse_name_ref
from service.errors import CannotStart, NotFound, quoted
from service.settings import Settings
from service.wire.folder_layout import HUB_PREFIX, names_in
from service.wire.locations import external_data_names

AUTO = "auto"
_OPTION_OF = {"fp32": None, AUTO: None} | {each.name: each.option for each in PRECISIONS}


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str = ""
    source: str
    options: dict[str, Any] = {}
    samples: list[Path] = []
    file: str | None = None
    precision: str | None = None
    replace: bool = False

    @property
    def label(self) -> str:
        return f"the model {quoted(self.name)} ({self.source})"

    def digest(self) -> str:
        """It changes with the entry, and with the content of the files on this machine that it names.

        Their times would not do: each replica's copy has its own, and some images give every file the same.
        """
        sampled = (file for path in self.samples for file in [path, *sorted(path.rglob("*"))])
        digest = hashlib.sha256(
            json.dumps(self.model_dump(mode="json", exclude={"replace"}), sort_keys=True).encode()
        )
        for file in filter(Path.is_file, [*sampled, *self._model_files()]):
            with suppress(PermissionError), file.open("rb") as content:  # The upload may not need it.
                digest.update(os.fsencode(file) + hashlib.file_digest(content, xxhash.xxh3_128).digest())
        return digest.hexdigest()

    def _model_files(self) -> list[Path]:
        if self.source.startswith(HUB_PREFIX):
            return []
        if (path := Path(self.source)).is_dir():
            return [path / name for name in sorted(names_in(path))]
        return [path, *(path.parent / name for name in external_data_names(path))]


def read_entries(settings: Settings) -> list[Entry]:
    for ref in settings.preload:
        try:
            is_network_id(ref) or parse_name_ref(ref)
        except NotFound:
            raise CannotStart(
                f"--preload takes stored networks, and {quoted(ref)} is none. To fetch a model, use --model."
            ) from None
    given: list[tuple[str, Any, Path]] = []
    for argument in settings.model:
        named = re.fullmatch(f"({NAME_PATTERN})=(.*)", argument)
        fields = {"name": named[1], "source": named[2]} if named else {"source": argument}
        given.append((f"--model {argument}", fields, Path.cwd()))
    if path := settings.models:
        given += [
            (f"entry {number} of {path}", each, path.absolute().parent)
            for number, each in enumerate(_listed(path), 1)
        ]
    if settings.precision.lower() != "fp32" and not given:
        raise CannotStart("--precision goes with --model or --models.")
    entries: dict[str, Entry] = {}
    for place, fields, folder in given:
        try:
            entry = _checked(fields, folder, settings.precision)
            if entries.setdefault(entry.name, entry) is not entry:
                raise ValueError(f"an earlier model has the name {quoted(entry.name)} too.")
        except (ValueError, EngineError) as error:
            name = (
                fields.get("name") or fields.get("source")
                if isinstance(fields, dict) and place[0] != "-"
                else None
            )
            raise CannotStart(f"{place}{f' ({name})' * bool(name)}: {error}") from None
    return list(entries.values())


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would keep the last of two equal keys, so that a forgotten dash loses a model."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f'the key "{key.value}" is given twice', problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+[eE][-+]?\d+$"), list("-+0123456789")
)


def _listed(path: Path) -> list[Any]:
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise CannotStart(f"--models {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise CannotStart(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from None
    if isinstance(document, dict) and document.keys() == {"models"}:
        document = document["models"]
    if not (isinstance(document, list) and document):
        raise CannotStart(f'{path} must be a list of models, each of which begins with "- name: ...".')
    return document


def _checked(fields: Any, folder: Path, usual_precision: str) -> Entry:
    """With its name, its precision among its options, and its paths made absolute."""
    fields = {"source": fields} if isinstance(fields, str) else fields
    if not isinstance(fields, dict):
        raise ValueError('it must have keys such as "name" and "source".')
    fields = {str(key).lower(): value for key, value in fields.items() if value is not None}
    if isinstance(samples := fields.get("samples"), str):
        fields["samples"] = [samples]
    try:
        entry = Entry.model_validate(fields)
    except ValidationError as error:
        raise ValueError(" ".join(map(_explain, error.errors()[:5]))) from None

    is_on_hub = entry.source.startswith(HUB_PREFIX)
    source = entry.source if is_on_hub else str(folder / Path(entry.source).expanduser())
    paths = [folder / path.expanduser() for path in entry.samples]
    if missing := next(
        (path for path in [*paths, *[Path(source)] * (not is_on_hub)] if not path.exists()), None
    ):
        hint = (
            f" For a repository, write {HUB_PREFIX}{entry.source}."
            if str(missing) == source and entry.source.count("/") == 1
            else ""
        )
        raise ValueError(f"there is no file or folder {quoted(missing)}.{hint}")
    last = PurePosixPath(source.partition("@")[0] if is_on_hub else source)
    name = check_name(entry.name or (last.name if is_on_hub or Path(source).is_dir() else last.stem))

    has_own = bool(engine.Options.model_validate(entry.options).precisions)
    precision = (entry.precision or ("fp32" if has_own else usual_precision)).lower()
    if precision not in _OPTION_OF:
        raise ValueError(f"the precision {quoted(precision)} is not one of {', '.join(_OPTION_OF)}.")
    if has_own and entry.precision:
        raise ValueError('both "precision" and "options" name a precision. Keep one.')
    options = entry.options | ({option: True} if (option := _OPTION_OF[precision]) else {})
    return entry.model_copy(
        update={"name": name, "source": source, "samples": paths, "options": options, "precision": precision}
    )


def _explain(fault: Any) -> str:
    key = str(fault["loc"][0])
    if fault["type"] == "extra_forbidden":
        hint = (
            ' It belongs under "options".'
            if key in engine.Options.model_fields
            else did_you_mean(key, Entry.model_fields)
        )
        return f"unknown key {quoted(key)}.{hint}"
    return (
        f'it has no "{key}".'
        if fault["type"] == "missing"
        else f'"{key}" is wrong: {what_it_should_be(fault)}'
    )
