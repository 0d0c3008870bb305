"""What a network consists of, and the files that hold it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from engine.description import Description
from engine.encoding.encoder import Encoder
from engine.errors import DamagedNetwork
from engine.generation.model import Decoder
from engine.images.model import ImageModel
from engine.ir.document import graph_from_document, graph_to_document
from engine.ir.dtypes import Array
from engine.ir.graph import Graph
from engine.options import Options
from engine.runtime.alarms import Alarms
from engine.runtime.archive import Archive, write_archive
from engine.runtime.host import default_threads, fingerprint
from engine.runtime.isolation import fits_in_worker, isolated_float32_plan, load_isolated, needs_worker
from engine.runtime.plan import Plan, stage_loader
from engine.text.model import TextModel

_PLAN_FILE, _GRAPH_FILE = "plan.bin", "graph.bin"
_ENCODERS: dict[str, type[Encoder]] = {"text": TextModel, "image": ImageModel}


@dataclass(frozen=True)
class Parts:
    description: Description
    plan: Plan
    placed: Callable[[], Graph]
    """The graph as placed, with the model's own weights. Only exports and float32 reruns read it."""
    alarms: Alarms
    predictable: bool
    threads: int
    example: Mapping[str, Array] | None
    encoder: Encoder | None
    isolated_graph: Archive | None = None
    """The file of `placed`, if foreign code must run in workers."""

    def compile_float32(self) -> Plan:
        from engine.runtime.compiler import float32_plan

        placement, layers = Options(**self.description.options).placement, self.description.layers
        if self.isolated_graph and needs_worker(layers) and fits_in_worker(layers):
            weight_bytes = self.description.summary.weight_bytes_before
            return isolated_float32_plan(self.isolated_graph, placement, self.threads, weight_bytes)
        return float32_plan(self.placed(), placement, self.threads)


def write_parts(root: Path, parts: Parts) -> None:
    root.mkdir(parents=True, exist_ok=True)
    plan = {
        "fingerprint": fingerprint(),
        "description": parts.description.model_dump_json(),
        "predictable": parts.predictable,
        "alarms": asdict(parts.alarms),
        "example": None if parts.example is None else list(parts.example.items()),
        "encoder": parts.encoder and parts.encoder.to_document(),
        "plan": parts.plan.to_document(),
    }
    for name, document in ((_GRAPH_FILE, graph_to_document(parts.placed())), (_PLAN_FILE, plan)):
        (root / name).unlink(missing_ok=True)  # A loaded network may have the old file mapped.
        write_archive(root / name, document)


def read_parts(root: Path, threads: int | None, *, isolated: bool) -> Parts:
    archive, graph = Archive(root / _PLAN_FILE), Archive(root / _GRAPH_FILE)
    document = _read_plan(archive, arrays=True)
    description = Description.model_validate_json(document["description"])
    threads, task = threads or default_threads(), description.task
    if isolated:
        plan = load_isolated(
            archive, document["plan"], description.layers, threads, description.summary.weight_bytes_after
        )
    else:
        plan = Plan.from_document(document["plan"], description.layers, stage_loader(threads))
    return Parts(
        description,
        plan,
        lambda: graph_from_document(graph.read()),
        Alarms(**document["alarms"]),
        document["predictable"],
        threads,
        None if document["example"] is None else dict(document["example"]),
        (Decoder if task.generates else _ENCODERS[task.modality]).from_document(
            document["encoder"], task, isolated=isolated
        )
        if task
        else None,
        graph if isolated else None,
    )


def read_description(folder: str | PathLike[str]) -> Description:
    return Description.model_validate_json(
        _read_plan(Archive(Path(folder, _PLAN_FILE)), arrays=False)["description"]
    )


def read_example_inputs(folder: str | PathLike[str]) -> dict[str, Array] | None:
    """What `example_inputs` gives, without loading the network."""
    example = _read_plan(Archive(Path(folder, _PLAN_FILE)), arrays=True)["example"]
    return None if example is None else {name: np.array(value) for name, value in example}


def _read_plan(archive: Archive, *, arrays: bool) -> Any:
    document = archive.read(arrays=arrays)
    if document["fingerprint"] != fingerprint():
        raise DamagedNetwork(
            "the network was saved by another engine or on another kind of CPU or GPU. Optimize it again."
        )
    return document
