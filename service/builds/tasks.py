"""What the server and its child processes say to each other: one JSON object a line."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine import EDITION, RaisedLayer
from service.errors import Problem
from service.storage.records import Manifest

BUILT_FOLDER = "built"
EXPORT_FOLDER = "export"
TIMINGS_FILE = "timings.json"
VECTORS_FILE = "vectors.npy"


class Build(BaseModel):
    """Optimize the upload in the task's folder, and save it to the folder `into` there."""

    files: Manifest
    options: dict[str, Any]
    raised: list[RaisedLayer]
    max_nodes: int
    max_subgraph_depth: int
    edition: int = EDITION
    into: str = BUILT_FOLDER


class Time(BaseModel):
    """Time networks that are saved in the task's folder on the upload's samples, and write TIMINGS_FILE."""

    files: Manifest
    networks: list[str]
    seconds: float
    min_rounds: int
    with_baseline: bool = True
    edition: int = EDITION


class Export(BaseModel):
    """Write a cached network to EXPORT_FOLDER, as the one file model.onnx or model.zip."""

    cache_entry: Path


class Embed(BaseModel):
    """Write a cached network's vectors for its built-in samples to VECTORS_FILE."""

    network: Path


Work = Build | Time | Export | Embed


class Task(BaseModel):
    folder: Path
    threads: int
    timeout_seconds: float
    work: Work


class Report(BaseModel):
    """A task reports its stages, then that it has finished; the last word is how its process ended."""

    stage: str | None = None
    progress: float = 0
    finished: bool = False
    problem: Problem | None = None
    exit_status: int | None = None
