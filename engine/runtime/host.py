"""Facts about the machine and the installed engine."""

import math
import os
import platform
import re
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import xxhash

from engine.backends import BACKENDS, list_backends

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUINFO = Path("/proc/cpuinfo")
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CPU_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "model name", "CPU implementer", "CPU part")


@cache
def default_threads() -> int:
    """The cores that this process may use, within its cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota()
    # Rounded down: threads that spin past the quota get the whole process throttled.
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def cpu_quota(root: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> float | None:
    """The tightest quota on this process's cgroup and its ancestors, in cores."""
    settings = (
        _read(group / "cpu.max").split()
        or [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        for group in _cgroups("cpu", root, membership)
    )
    return min((int(quota) / int(period) for quota, period in settings if quota.isdigit()), default=None)


def memory_limit(root: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int | None:
    """The tightest limit on this process's cgroup and its ancestors, in bytes."""
    settings = []
    for group in _cgroups("memory", root, membership):
        settings += [_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        # Version 1 also tells of the ancestors that a container cannot see.
        settings += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    limits = [int(setting) for setting in settings if setting.isdigit()]
    # Version 1 writes "no limit" as a number just under 2**63.
    return min((limit for limit in limits if limit < 1 << 62), default=None)


def _cgroups(controller: str, root: Path, membership: Path) -> list[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in version 1 or 2."""
    entries = (line.split(":", 2) for line in _read(membership).splitlines())
    paths = {name: path for _, controllers, path in entries for name in controllers.split(",")}
    # Version 1 mounts each controller by itself. Version 2 has one tree, whose entry names no controller.
    mount, path = (root / controller, paths[controller]) if controller in paths else (root, paths.get("", ""))
    parts = [part for part in path.split("/") if part not in ("", "..")]
    # A container may be told its path on the host, though only the end of that path is mounted.
    while parts and not mount.joinpath(*parts).is_dir():
        del parts[0]
    return [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


@cache
def describe_cpu() -> tuple[str, ...]:
    """What placement and packing can depend on: the model and its caches.

    Its instruction sets are in the backends' devices, which say what they found and use.
    """
    facts = {platform.machine()}
    for line in set(_read(_CPUINFO).splitlines()):
        field, _, value = map(str.strip, line.partition(":"))
        if field in _CPU_MODEL_FIELDS:
            facts.add(f"{field}: {value}")
    for level in _CPU_CACHES.glob("index*"):
        facts.add(" ".join(_read(level / name) for name in ("level", "type", "size")))
    return tuple(sorted(facts))


@cache
def _installation() -> str:
    # The engine's own files, not its version number: a checkout changes without a new one.
    digest = xxhash.xxh3_64()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    for name in (name for backend in BACKENDS for name in backend.native_modules):
        if (native := find_spec(name)) and native.origin:
            digest.update(Path(native.origin).read_bytes())
    digest.update(" ".join(map(version, ("numpy", "onnx", "onnxruntime"))).encode())
    return digest.hexdigest()


def fingerprint() -> str:
    """Changes whenever a saved network might no longer be what this process would build."""
    backends = [(backend.id, backend.device) for backend in list_backends() if backend.available]
    return xxhash.xxh3_64_hexdigest(repr((_installation(), describe_cpu(), backends)).encode())
