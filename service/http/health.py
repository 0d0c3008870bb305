"""The status document."""

import time
from typing import Literal

import psutil

import engine
from service.core import Service
from service.monitoring.metrics import totals
from service.monitoring.version import installed_version
from service.wire import schemas

_RATE_SECONDS = 10


async def health(service: Service, may_manage: bool = True) -> schemas.Health:
    backends = await service.backends()
    settings, metrics, pool = service.settings, service.metrics, service.pool
    status, problems = _status(service)
    outcomes = totals(metrics.requests, by="outcome")
    builds = totals(metrics.builds, by="outcome")
    lookups = totals(metrics.cache_lookups, by="result")
    history = service.traffic.history()
    records = service.registry.records()
    return schemas.Health(
        status=status,
        ready=service.ready,
        problems=problems,
        may_manage=may_manage,
        version=installed_version(),
        uptime_seconds=round(time.monotonic() - service.started, 1),
        threads=service.threads,
        backends=backends,
        requests=schemas.RequestCounts(
            total=outcomes.total(),
            in_progress=service.admission.requests,
            errors={code: count for code, count in outcomes.items() if code != "ok"},
        ),
        inference=schemas.InferenceStatus(
            requests_per_second=sum(second.requests for second in history[-_RATE_SECONDS:]) / _RATE_SECONDS,
            last_minute=service.traffic.last_minute(),
            history=history,
            float32_reruns=totals(metrics.float32_reruns).total(),
        ),
        queue=schemas.QueueStatus(waiting=pool.waiting, limit_per_network=settings.max_queue),
        builds=schemas.BuildStatus(
            running=service.processes.running,
            waiting=service.processes.waiting,
            succeeded=builds["ok"],
            failed=builds.total() - builds["ok"],
        ),
        cache=schemas.CacheStatus(
            entries=service.cache.entries,
            used_bytes=service.cache.used_bytes,
            limit_bytes=service.cache.limit_bytes,
            hits=lookups["hit"],
            misses=lookups["miss"] + lookups["damaged"],
        ),
        memory=schemas.MemoryStatus(
            resident_bytes=psutil.Process().memory_info().rss + engine.worker_bytes(),
            networks_bytes=pool.memory_bytes,
            limit_bytes=settings.memory_bytes,
        ),
        store=schemas.StoreStatus(
            available=service.store_problem is None,
            networks=len(records),
            names=len(service.registry.names()),
            stored_bytes=service.registry.stored_bytes(),
        ),
        loaded=_loaded_networks(service),
    )


def _status(service: Service) -> tuple[Literal["ok", "starting", "degraded", "draining"], list[str]]:
    problems = [f"{ref} is not loaded yet: {why}" for ref, why in service.preloading.items()]
    problems += service.registry.unreadable().values()
    problems += service.rollover.problems.values()
    problems += service.fatal_problems
    if service.store_problem:
        problems.append(service.store_problem)
    if service.draining:
        return "draining", ["the server is shutting down.", *problems]
    if service.preloading:
        return "starting", problems
    return "degraded" if problems else "ok", problems


def _loaded_networks(service: Service) -> list[schemas.LoadedNetwork]:
    refs = service.registry.refs()
    loaded = []
    for network_id, slot in service.pool.loaded().items():
        counts = slot.statistics
        loaded.append(
            schemas.LoadedNetwork(
                network_id=network_id,
                refs=refs.get(network_id, []),
                memory_bytes=slot.memory_bytes,
                waiting=slot.waiting,
                requests=counts.successes + counts.failures,
                errors=counts.failures,
                mean_compute_ms=round(counts.compute_ns / counts.successes / 1e6, 3)
                if counts.successes
                else None,
            )
        )
    return loaded
