"""Every setting of the server. Each is a flag of `narrowcast serve`, and `NARROWCAST_<NAME>`."""

import ipaddress
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import psutil
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MIB = 1 << 20
GIB = 1 << 30
_BUCKET_URL = re.compile(r"s3://[A-Za-z0-9._-]+(/[^/?#]+)*/?")
_OWN_BYTES = 256 * MIB  # The server and its idle workers, with the runtimes imported.
_PARSED_PER_BODY_BYTE = 8  # At worst, a JSON body and the arrays made from it.


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _container_bytes() -> int | None:
    from engine import memory_limit  # Here, so that --help does not load the engine.

    limit = memory_limit()
    return None if limit is None else min(limit, psutil.virtual_memory().total)


def half_of_memory() -> int:
    return (_container_bytes() or psutil.virtual_memory().total) // 2


@dataclass(frozen=True)
class _MemoryDefaults:
    weights: int
    runs: int = 8
    run: int = 2 * GIB
    bodies: int = GIB
    body: int = 256 * MIB


def _memory_defaults() -> _MemoryDefaults:
    """In a container they add up to no more than its limit, past which the kernel kills the server."""
    from engine import default_threads  # Here, so that --help does not load the engine.

    ample = _MemoryDefaults(weights=half_of_memory())

    def most_runs(room: int) -> int:
        """One for each CPU, if that takes nothing from what each may use."""
        return max(ample.runs, min(default_threads(), room // ample.run))

    if (limit := _container_bytes()) is None:
        return replace(ample, runs=most_runs(half_of_memory()))
    # Builds keep their half, since whatever is in the store must be built again after an upgrade.
    serving = max(limit // 2 - _OWN_BYTES, 128 * MIB)
    for_runs = serving * 3 // 8
    # With one, a slow network would block the rest.
    runs = min(max(for_runs // (512 * MIB), 2), most_runs(for_runs))
    run = min(for_runs // runs, ample.run)
    bodies = min(serving // 4 // _PARSED_PER_BODY_BYTE, ample.bodies)
    weights = serving - runs * run - bodies * _PARSED_PER_BODY_BYTE
    return _MemoryDefaults(weights, runs, run, bodies, body=min(bodies, ample.body))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


Bytes = Annotated[PositiveInt, BeforeValidator(TypeAdapter(ByteSize).validate_python)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Keys = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split_commas)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="NARROWCAST_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    host: str = "127.0.0.1"
    """Address to listen on. One that is not loopback needs keys, or --allow-anonymous."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """Port to listen on; 0 takes a free one."""
    data_dir: Path = Path("narrowcast-data")
    """Folder for the store, the cache and temporary files."""
    store: str | None = None
    """Where uploads are kept, if not in DATA_DIR/store: a folder, or s3://BUCKET/PREFIX."""
    store_poll_seconds: PositiveFloat = 2
    """How often the store is read for what other servers changed."""
    cache_bytes: Bytes = 20 * GIB
    """Disk space for built networks."""
    threads: PositiveInt | None = None
    """Threads of one run. By default, the CPUs that affinity and the cgroup's quota allow."""
    model: Names = []
    """[NAME=]SOURCE: a file, a folder or hf://OWNER/NAME to fetch, build and publish at start. Repeatable."""
    models: Path | None = None
    """A YAML file that lists such models, each with `name`, `source`, `options`, `samples` and `file`."""
    precision: str = "fp32"
    """For those of them that name none: fp32, fp16, bf16, int8 and so on, or auto, which compares."""
    preload: Names = []
    """Networks to load at start. /health/ready is 503 until they are."""
    default_model: str | None = None
    """The name for requests that give none, where several networks do their task."""

    api_keys: Keys = []
    """Keys that may do everything."""
    infer_keys: Keys = []
    """Keys for inference, metadata and metrics."""
    keys_dir: Path | None = None
    """Folder in which the server makes and keeps keys: infer-key, and api-key unless --api-keys is given."""
    allow_anonymous: bool = False
    """Listen beyond loopback although there are no keys."""
    allowed_hosts: Names = []
    """Host headers that a server without keys accepts besides localhost, as from a proxy."""

    memory_bytes: Bytes = Field(default_factory=lambda: _memory_defaults().weights)
    """Weights of loaded networks. By default, half of the machine's memory, or a share of the container's."""
    max_loaded_networks: PositiveInt = 64
    """Networks loaded at once."""
    max_queue: PositiveInt = 128
    """Requests that one network holds, waiting or running."""
    max_batch_rows: PositiveInt = 32
    """Rows of a merged batch; 1 turns batching off."""
    max_batch_tokens: PositiveInt | None = None
    """Tokens of one run of texts. By default, 256 for each thread, or 16,384 on a GPU."""
    runs_per_network: PositiveInt | None = None
    """Runs of one network at once. By default, one for each four threads of our kernels, two on a GPU, or one."""
    max_runs: PositiveInt = Field(default_factory=lambda: _memory_defaults().runs)
    """Runs at once, of all networks. By default 8, or one for each CPU, as far as memory allows."""
    infer_timeout_seconds: PositiveFloat = 60
    """Deadline of an inference, with its wait in the queue or for a cold network."""
    stuck_run_seconds: PositiveFloat = 30
    """Time that a run may go on after it was told to stop. Then the probes fail until it ends."""
    max_run_bytes: Bytes = Field(default_factory=lambda: _memory_defaults().run)
    """Working memory of one run. By default 2GiB, or a share of the container's memory."""
    max_output_bytes: Bytes = Field(default_factory=lambda: _memory_defaults().body)
    """Output tensors of one request. By default 256MiB, or less in a small container."""

    max_requests: PositiveInt = 1024
    """Requests in progress, probes and metrics aside."""
    max_body_bytes: Bytes = Field(default_factory=lambda: _memory_defaults().body)
    """A request body other than an upload, after inflating. By default 256MiB, or less in a small container."""
    max_text_bytes: Bytes = 8 * MIB
    """The body of a request with texts."""
    max_texts: PositiveInt = 2048
    """Texts of such a request."""
    max_image_bytes: Bytes = 64 * MIB
    """The body of a request with images."""
    max_images: PositiveInt = 256
    """Images of such a request."""
    max_image_pixels: PositiveInt = 50_000_000
    """Pixels of one image, as its header gives them."""
    max_buffered_bytes: Bytes = Field(default_factory=lambda: _memory_defaults().bodies)
    """The bodies of all requests in progress, uploads aside. By default 1GiB, or less in a container."""
    max_json_depth: Annotated[int, Field(ge=8, le=256)] = 64
    """Nesting of a JSON document."""
    max_json_values: PositiveInt = 500_000
    """Values in a JSON request, not counting the numbers of large tensors."""
    stall_timeout_seconds: PositiveFloat = 30
    """Time that a request body may go without a new byte."""
    keep_alive_seconds: PositiveInt = 75
    """Time that a connection may be silent outside a request."""

    max_upload_bytes: Bytes = 8 * GIB
    """An upload, and what its zip unpacks to."""
    max_upload_files: PositiveInt = 10_000
    """Parts of an upload, and entries of its zip."""
    max_zip_ratio: PositiveInt = 200
    """How many times its own size a zip may unpack to, once that is over 64 MiB."""
    max_nodes: PositiveInt = 1_000_000
    """Nodes of a model."""
    max_subgraph_depth: NonNegativeInt = 16
    """Nesting of If, Loop and Scan bodies."""
    max_uploads: PositiveInt = 16
    """Uploads and exports in progress: arriving, waiting or building."""
    max_builds: PositiveInt = 2
    """Build processes at once."""
    build_timeout_seconds: PositiveFloat = 1800
    """Time of one build."""
    build_memory_bytes: Bytes = Field(default_factory=half_of_memory)
    """Memory of one build. By default, builds share half of the machine's or the container's."""

    shutdown_delay_seconds: NonNegativeInt = 0
    """Time to keep accepting requests after SIGTERM, with /health/ready at 503."""
    drain_timeout_seconds: NonNegativeFloat = 25
    """Time that requests and jobs then get to finish."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """At info, each request is logged."""

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.infer_keys or self.keys_dir)

    @property
    def all_builds_bytes(self) -> int:
        is_given = "build_memory_bytes" in self.model_fields_set
        return self.build_memory_bytes * (self.max_builds if is_given else 1)

    @property
    def peak_bytes(self) -> int:
        """The memory in use if every limit is reached at once."""
        bodies = max(self.max_buffered_bytes, self.max_body_bytes) * _PARSED_PER_BODY_BYTE
        runs = self.max_runs * self.max_run_bytes
        return _OWN_BYTES + self.memory_bytes + runs + bodies + self.all_builds_bytes

    def memory_warning(self) -> str | None:
        if (limit := _container_bytes()) is None or self.peak_bytes <= limit:
            return None
        return (
            f"the limits on memory add up to {self.peak_bytes // MIB:,} MiB, and the container has "
            f"{limit // MIB:,} MiB. Under load the kernel may kill the server. Raise the container's limit, or "
            "lower --memory-bytes, --max-run-bytes, --max-buffered-bytes or --build-memory-bytes."
        )

    @field_validator("store")
    @classmethod
    def _store_is_a_folder_or_a_bucket(cls, store: str | None) -> str | None:
        if store and ("://" in store or store.startswith("s3:")) and not _BUCKET_URL.fullmatch(store):
            raise ValueError("give a folder, or s3://BUCKET/PREFIX")
        return store

    @model_validator(mode="after")
    def _exposure_is_deliberate(self) -> Self:
        if not (self.has_keys or self.allow_anonymous or is_loopback(self.host)):
            raise ValueError(
                f"anyone who reaches {self.host} could upload and delete networks. "
                "Set NARROWCAST_API_KEYS, or pass --allow-anonymous"
            )
        return self
