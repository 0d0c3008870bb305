"""Supervised child processes, so that a fault in code that we did not write costs one call."""

from engine.workers.child import is_worker
from engine.workers.worker import Worker, worker_bytes

__all__ = ["Worker", "is_worker", "worker_bytes"]
