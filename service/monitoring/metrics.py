"""Prometheus metrics. A label's value is the server's own or a published name, so the number of series is bounded."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics import disable_created_metrics

from engine import LayerInfo
from service.wire.schemas import Health

_REQUEST_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_BUILD_SECONDS = (1, 2.5, 5, 10, 30, 60, 180, 600, 1800)

_GAUGES: dict[str, tuple[str, Callable[[Health], float]]] = {
    "requests_in_progress": ("Requests being read or answered", lambda h: h.requests.in_progress),
    "queued_requests": ("Inference requests waiting for a network", lambda h: h.queue.waiting),
    "builds_running": ("Build processes running", lambda h: h.builds.running),
    "builds_waiting": ("Builds waiting for their turn", lambda h: h.builds.waiting),
    "cache_bytes": ("Disk space that built networks take", lambda h: h.cache.used_bytes),
    "cache_limit_bytes": ("Disk space that built networks may take", lambda h: h.cache.limit_bytes),
    "network_memory_bytes": ("Weights of loaded networks", lambda h: h.memory.networks_bytes),
    "network_memory_limit_bytes": ("Budget for loaded networks", lambda h: h.memory.limit_bytes),
    "networks_loaded": ("Networks in memory", lambda h: len(h.loaded)),
    "networks_stored": ("Networks in the store", lambda h: h.store.networks),
    "store_up": ("1 if the store answered the last poll", lambda h: h.store.available),
    "ready": ("1 if the readiness probe passes", lambda h: h.ready),
}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(namespace="narrowcast", registry=self._registry)
        self.requests = self._counter(
            "requests", "Requests, by route, error code and name", "route", "outcome", "model"
        )
        self.request_seconds = self._histogram(
            "request_duration_seconds",
            "From a request's headers to its reply",
            _REQUEST_SECONDS,
            "route",
            "model",
        )
        self.queue_seconds = self._histogram(
            "queue_duration_seconds", "An inference's wait for its network", _REQUEST_SECONDS
        )
        self.compute_seconds = self._histogram(
            "compute_duration_seconds", "One run of a network", _REQUEST_SECONDS
        )
        self.batch_size = self._histogram("batch_size", "Requests in one run", (1, 2, 4, 8, 16, 32, 64))
        self.float32_reruns = self._counter("float32_reruns", "Requests run again after an overflow")
        self.workers_lost = self._counter("workers_lost", "Runs during which a network's worker died")
        self.builds = self._counter("builds", "Builds, by error code", "outcome")
        self.build_seconds = self._histogram("build_duration_seconds", "One build", _BUILD_SECONDS)
        self.cache_lookups = self._counter("cache_lookups", "Looks for a built network", "result")
        self.cache_evictions = self._counter("cache_evictions", "Entries evicted for space")
        self.loads = self._counter("network_loads", "Networks loaded into memory")
        self.unloads = self._counter("network_unloads", "Networks unloaded")
        self._layers = self._gauge("layers", "Layers of loaded networks", "backend", "dtype")
        self._gauges = {name: self._gauge(name, meaning) for name, (meaning, _) in _GAUGES.items()}
        # A series that appears with its first event hides that event from rate().
        for result in ("hit", "miss", "damaged"):
            self.cache_lookups.labels(result)
        for outcome in ("ok", "build_failed"):
            self.builds.labels(outcome)

    def render(self, health: Health, layers: Iterable[LayerInfo]) -> bytes:
        for name, (_, read) in _GAUGES.items():
            self._gauges[name].set(read(health))
        self._layers.clear()
        for labels, count in Tally((layer.backend, layer.dtype) for layer in layers).items():
            self._layers.labels(*labels).set(count)
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="narrowcast", registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="narrowcast", registry=self._registry)

    def _histogram(self, name: str, meaning: str, bounds: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(
            name, meaning, labels, namespace="narrowcast", registry=self._registry, buckets=bounds
        )


def totals(counter: Counter, by: str = "") -> Tally[str]:
    """A counter's values, summed over every label but one."""
    sums: Tally[str] = Tally()
    for family in counter.collect():
        for sample in family.samples:
            sums[sample.labels.get(by, "")] += int(sample.value)
    return sums
