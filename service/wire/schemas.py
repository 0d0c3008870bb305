"""The documents of the HTTP interface, shared by the routes, the OpenAPI schema and the client."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from engine import Accuracy, BackendInfo, Batching, LayerInfo, Summary, TaskInfo, TensorInfo


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Speed(Schema):
    """The time of one request, measured on the samples as this server built the network."""

    latency_ms: float
    baseline_ms: float | None
    """That of the unmodified model on ONNX Runtime. Null if ONNX Runtime cannot run it."""
    speedup: float | None
    """Below 1, the network is slower than the model as it came."""
    machine_was_busy: bool = False
    """Other work took the cores during the timing, so these figures may be far off."""


class _NetworkHead(Schema):
    network_id: str
    refs: list[str]
    """Every version that points to this network, as `name:version`."""
    source_id: str
    """The same for all networks that were built from one model."""
    created: datetime
    stored_bytes: int
    loaded: bool
    """Whether it is in this server's memory now."""
    options: dict[str, Any]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class NetworkEntry(_NetworkHead):
    """A network in a list. What comes from a build is null while this server's cache lacks it."""

    summary: Summary | None
    accuracy: Accuracy | None
    speed: Speed | None = None


class Network(_NetworkHead):
    name: str | None
    """The name that this request gave."""
    version: int | None
    cached: bool
    """False if this request had the network built."""
    layers: list[LayerInfo]
    """In execution order, as placed on the server that answers."""
    summary: Summary
    accuracy: Accuracy
    speed: Speed | None = None
    """Null if there was no request to time."""
    batching: Batching
    text: TaskInfo | None = None
    """Null unless the network takes texts."""
    image: TaskInfo | None = None
    """Null unless it takes images."""
    warnings: list[str]


class Publication(Schema):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    replace: bool = False
    """Lets the name move to another task or another vector space."""


class FolderListing(Schema):
    model_config = ConfigDict(extra="forbid", strict=True)

    paths: list[str]
    """Of each file in the folder, with `/` between the parts."""
    contents: dict[str, str] = {}
    """By path, the text of `modules.json` and of each `config.json`."""
    model: str | None = None
    """The model's path, if the user has picked one."""


class FolderChoice(Schema):
    models: list[str]
    """The model's path, or several for the user to pick from."""
    tokenizer: list[str]
    """The tokenizer's files, needed or not. None of them is a sample."""
    text: dict[str, str]
    """The paths to send as `text` parts, by the names to give those."""


class NetworkPage(Schema):
    networks: list[NetworkEntry]
    """Newest first."""
    next: str | None
    """The `cursor` of the next page; null on the last."""
    unreadable: dict[str, str]
    """Ids whose record is damaged or from a newer release, each with the reason."""


class BackendList(Schema):
    backends: list[BackendInfo]


Goal = Literal["latency", "memory"]


class Budget(Schema):
    """The limits that a comparison's winner must keep."""

    max_error: float | None = None
    min_cosine: float | None = None
    min_top1_agreement: float | None = None
    max_kl: float | None = None


class Baseline(Schema):
    """The unmodified model on ONNX Runtime."""

    latency_ms: float | None
    """Null if ONNX Runtime cannot run it."""


class Candidate(Schema):
    """One network that a comparison tried. Its figures are null if it could not be built."""

    label: str
    options: dict[str, Any]
    """These build it, in POST /optimize."""
    precision: str | None = None
    """What its weights turned out to be."""
    latency_ms: float | None = None
    speedup: float | None = None
    """Against the baseline."""
    weight_bytes: int | None = None
    weight_bytes_by_dtype: dict[str, int] = {}
    relative_error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    kl: float | None = None
    """A decoder's mean KL divergence from the original."""
    perplexity_rise: float | None = None
    fits: bool
    """Whether it is within the budget."""
    reason: str | None
    """Why it could not win."""


class Comparison(Schema):
    goal: Goal
    budget: Budget
    rounds: int
    """How many times each candidate was timed."""
    baseline: Baseline
    candidates: list[Candidate]
    best: str
    """The winner's label."""
    explanation: str
    winner: Network
    """With `store=false`, the network that the same upload would give with the winner's options."""


class Job(Schema):
    job_id: str
    status: Literal["running", "succeeded", "failed"]
    stage: str
    progress: float
    """Of the whole job, from 0 to 1."""
    created: datetime
    deadline: datetime
    """The building server keeps moving this ahead. Past it, a job with no result reads as failed."""
    network: Network | None = None
    """What a build made, or a comparison's winner."""
    comparison: Comparison | None = None
    error: str | None = None
    code: str | None = None


class Tensor(Schema):
    """A value with its type. Exactly one of `data` and `base64` is given."""

    dtype: str
    shape: list[int]
    data: list[Any] | dict[str, Any] = Field(default_factory=list)
    """Flat and row-major, with null for a non-finite value. For a sequence its items; for a map its pairs."""
    base64: str = ""
    """The elements' bytes, little-endian and row-major."""


Value = Tensor | list[Any] | dict[str, Any] | float | bool | str | None


class InferRequest(Schema):
    model_config = ConfigDict(extra="forbid", strict=True)

    network: str
    """An id, a name (its latest version) or `name:version`."""
    inputs: dict[str, SkipValidation[Value]]
    """By input name: a nested list, a scalar or a tensor object."""
    outputs: Annotated[list[str], Field(min_length=1)] | None = None
    """The outputs to return; by default all."""
    encoding: Literal["json", "base64"] = "json"
    layers: bool = True
    """Whether to list the layers that ran."""
    profile: bool = False
    """Adds `ms` to each layer."""
    debug: bool = False
    """Adds `min`, `max` and `non_finite` to each layer."""
    timeout_ms: Annotated[float, Field(gt=0)] | None = None
    """A deadline sooner than the server's own."""


class FilledRequest(Schema):
    """A body for POST /infer."""

    network: str
    inputs: dict[str, Tensor | list[Any] | None]


class LayerRun(Schema):
    name: str
    op: str
    backend: str
    dtype: str
    ms: float | None = None
    min: float | None = None
    max: float | None = None
    non_finite: int | None = None


class Timing(Schema):
    queue_ms: float
    """The wait for the network, its loading included."""
    compute_ms: float
    batch_size: int
    """How many requests shared the run."""


class InferReply(Schema):
    network_id: str
    outputs: dict[str, Tensor | None]
    layers: list[LayerRun] = Field(default_factory=list)
    """What ran for this request. Absent if the request said `"layers": false`."""
    timing: Timing
    warnings: list[str]


class Liveness(Schema):
    live: bool


class Readiness(Schema):
    ready: bool


class RequestCounts(Schema):
    """Since the server started, on all routes."""

    total: int
    in_progress: int
    errors: dict[str, int]
    """By error code."""


class Traffic(Schema):
    """Inference requests in one span of time. Latency is that of the successful ones, from a sample."""

    time: int
    """The span's start, in seconds since 1970."""
    requests: int
    errors: int
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None


class InferenceStatus(Schema):
    requests_per_second: float
    """Over the last ten seconds."""
    last_minute: Traffic
    history: list[Traffic]
    """Each of the last 120 whole seconds, oldest first."""
    float32_reruns: int


class QueueStatus(Schema):
    waiting: int
    limit_per_network: int


class BuildStatus(Schema):
    running: int
    waiting: int
    succeeded: int
    failed: int


class CacheStatus(Schema):
    entries: int
    used_bytes: int
    limit_bytes: int
    hits: int
    misses: int


class MemoryStatus(Schema):
    resident_bytes: int
    """Of the serving process and its networks' workers."""
    networks_bytes: int
    limit_bytes: int


class StoreStatus(Schema):
    available: bool
    networks: int
    names: int
    stored_bytes: int


class LoadedNetwork(Schema):
    network_id: str
    refs: list[str]
    memory_bytes: int
    waiting: int
    requests: int
    errors: int
    mean_compute_ms: float | None


class Health(Schema):
    status: Literal["ok", "starting", "degraded", "draining"]
    ready: bool
    problems: list[str]
    """Why the status is not `ok`."""
    may_manage: bool = True
    """False if this request's key is an inference key."""
    version: str
    uptime_seconds: float
    threads: int
    backends: list[BackendInfo]
    requests: RequestCounts
    inference: InferenceStatus
    queue: QueueStatus
    builds: BuildStatus
    cache: CacheStatus
    memory: MemoryStatus
    store: StoreStatus
    loaded: list[LoadedNetwork]
