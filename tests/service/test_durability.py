import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE

import httpx2
import psutil
import pytest
from numpy.testing import assert_allclose

from service.monitoring.metrics import Metrics
from service.storage.cache import Cache
from tests.service import models
from tests.service.harness import KEPT_STORE, ROOT, assert_error, output, wait_for

X = {"x": models.ROW}


def test_a_restart_answers_from_the_cache_without_the_model_runtimes(launch, stock):
    server = launch(wrapper=[])
    reply = server.optimize(models.dense(), name="dense")
    assert (reply.status_code, reply.json()["cached"], reply.json()["version"]) == (200, True, 1)
    assert reply.json()["created"] == stock["dense"].model_dump(mode="json")["created"]
    assert_allclose(output(server.infer("dense", X)), models.dense_answer(), rtol=1e-5)
    assert server.metric("builds_total") == 0
    mapped = " ".join(region.path for region in psutil.Process(server.process.pid).memory_maps())
    needs_runtime = {layer.backend for layer in stock["dense"].layers} != {"CpuAcc"}
    assert ("/onnx/" in mapped or "/onnxruntime/" in mapped) == needs_runtime


def test_a_damaged_or_stale_cache_entry_is_rebuilt(launch, stock, data_dir):
    def entry(name):
        return next(data_dir.glob(f"cache/{stock[name].network_id}-*"))

    weights = max(
        (path for path in entry("wide").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 0x40
    weights.write_bytes(content)
    entry("dense").rename(f"{entry('dense')}-of-an-older-engine")
    server = launch()
    expected = models.wide_weights().sum(axis=0, keepdims=True)
    assert_allclose(output(server.infer("wide", {"x": [[1] * 1024]})), expected, atol=1e-3)
    assert_allclose(output(server.infer("dense", X)), models.dense_answer(), rtol=1e-5)
    assert (server.metric("builds_total"), server.metric("cache_lookups_total", result="damaged")) == (2, 1)


def test_a_network_built_from_a_stored_source_shares_its_bytes_and_outlives_it(launch, stock):
    server = launch()
    before = server.client.health().store.stored_bytes
    derived = server.optimize(source="wide", options={"reduce_fp32_to_fp16": True}).json()
    assert derived["stored_bytes"] == stock["wide"].stored_bytes
    (model,) = server.data_dir.glob(f"store/uploads/{derived['network_id']}-*/model")
    assert (model.stat().st_nlink, server.client.health().store.stored_bytes) == (2, before)
    for ref in ("wide", stock["wide"].network_id):
        server.client.delete(ref)
    assert (model.read_bytes(), server.client.health().store.stored_bytes) == (models.wide(), before)


def test_a_damaged_cache_entry_leaves_those_of_other_cpus_alone(tmp_path):
    cache = Cache(tmp_path, 1 << 20, Metrics())
    ours, theirs = cache.folder("ab" * 12), tmp_path / f"{'ab' * 12}-another-cpu"
    for entry in (ours, theirs):
        entry.mkdir()
    assert (cache.lookup("ab" * 12), list(tmp_path.iterdir())) == (None, [theirs])


def test_the_cache_stays_within_its_bound(launch, stock):
    server = launch("--cache-bytes=1MiB")
    health = server.client.health()
    assert sum(path.stat().st_size for path in server.files("cache")) == health.cache.used_bytes <= 1 << 20
    assert server.client.network("wide").layers == stock["wide"].layers


def test_an_unreadable_or_newer_record_fails_that_network_alone(launch, stock, data_dir):
    damaged, newer = (data_dir / f"store/networks/{stock[name].network_id}.json" for name in ("echo", "wide"))
    damaged.write_bytes(damaged.read_bytes()[:50])
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"format": 2}))
    server = launch()
    assert_error(server.infer("echo", {}), 503, "store_unavailable", "damaged")
    assert_error(server.infer("wide", {}), 503, "store_unavailable", "format 2")
    assert server.infer("dense", X).status_code == 200
    page = server.http.get("/networks").json()
    assert (set(page["unreadable"]), len(page["networks"])) == ({damaged.stem, newer.stem}, len(stock) - 2)
    for ref in ("echo", "wide", damaged.stem):
        server.client.delete(ref)
    assert_error(server.http.delete(f"/networks/{newer.stem}"), 503, "store_unavailable")
    assert (damaged.exists(), newer.exists()) == (False, True)


def test_the_networks_that_release_0_1_stored_are_served(launch, tmp_path):
    shutil.copytree(KEPT_STORE, tmp_path / "old/store")
    server = launch(data_dir=tmp_path / "old")
    for ref, seed, limit in (("Dense:1", 0, 1e-5), ("Dense", 0, 0.05), ("external", 2, 1e-5)):
        assert models.relative_error(output(server.infer(ref, X)), models.dense_answer(seed=seed)) < limit
    feed = models.lookup_feed([[1, 2, 3]], scale=1e5)
    reply = server.infer("lookup", {name: value.tolist() for name, value in feed.items()})
    assert models.relative_error(output(reply), models.lookup_answer(feed)) < 0.01
    assert reply.json()["warnings"] == []  # The layers that the guard raised then are raised still.
    assert server.client.network("Dense").options["reduce_fp32_to_bf16"]
    assert_error(server.infer("Dense:2", X), 404, "not_found")


def test_a_crashing_build_fails_that_request_only(server):
    before = server.files()
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(server.optimize, models.slow_to_build())
        (child,) = wait_for(server.builds)
        child.suspend()
        assert (server.http.get("/health/ready").status_code, server.infer("dense", X).status_code) == (
            200,
            200,
        )
        assert server.client.health().builds.running == 1
        child.send_signal(signal.SIGSEGV)
        child.resume()
    assert_error(upload.result(), 422, "build_failed", "crashed", "signal 11")
    assert server.files() == before
    assert server.optimize(models.dense(6)).status_code == 201


def assert_full_disk_loses_nothing(server):
    listed = server.http.get("/networks").json()
    assert_error(server.optimize(models.wide(1), name="dense"), 507, "storage_full")
    assert server.http.get("/networks").json() == listed
    assert_allclose(output(server.infer("dense", X)), models.dense_answer(), rtol=1e-5)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_write_that_the_disk_refuses_is_507(launch):
    server = launch("--log-level=error")
    before = server.files()
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    assert_full_disk_loses_nothing(server)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))
    assert_error(server.optimize(source="iris", name="dense"), 507, "storage_full")
    assert server.files() == before
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert server.optimize(source="iris", name="dense").json()["version"] == 2


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a tmpfs that only a helper process has, and gives the way to it through that process."""
    helpers = []

    def mount(options):
        (tmp_path / "small").mkdir()
        script = f'mount -t tmpfs -o {options} tmpfs "$0" && echo && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "small"]
        if shutil.which("unshare"):
            helpers.append(stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE)))
        if not helpers or not helpers[0].stdout.readline():
            pytest.skip("a private tmpfs cannot be mounted here")
        enter = [
            "nsenter",
            f"--target={helpers[0].pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--wd={ROOT}",
        ]
        return Path(f"/proc/{helpers[0].pid}/root{tmp_path}/small"), {
            "data_dir": tmp_path / "small",
            "wrapper": enter,
        }

    with ExitStack() as stack:
        yield mount


def fill(disk):
    """Takes every block and every inode that is left."""
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    with suppress(OSError):
        while True:
            (disk / f"filler-{time.monotonic_ns()}").touch()
    assert (os.statvfs(disk).f_bavail, os.statvfs(disk).f_favail) == (0, 0)


def test_a_server_starts_on_a_full_disk_and_deleting_a_named_network_frees_it(launch, small_disk):
    disk, on_it = small_disk("size=20m,nr_inodes=200")
    server = launch(**on_it)
    network_id = server.optimize(models.wide(), name="wide").json()["network_id"]
    server.process.terminate()
    server.process.wait()
    fill(disk)
    server = launch(**on_it)
    assert server.infer("wide", {"x": [[1] * 1024]}).status_code == 200
    assert_error(server.optimize(models.dense()), 507, "storage_full")
    assert server.http.delete("/networks/wide").status_code == 204
    fill(disk)
    assert server.http.delete(f"/networks/{network_id}").status_code == 204
    # The upload and the built network, less the reserve that is set aside again.
    wait_for(lambda: shutil.disk_usage(disk).free > 1.9 * len(models.wide()))
    assert (disk / "store/staging/reserve").stat().st_size > 0
    for empty in disk.glob("filler-*"):  # A build needs more inodes than one network frees.
        empty.unlink()
    assert server.optimize(models.dense(), name="wide").json()["version"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("mebibytes", [2, 6, 10], ids=["receiving", "building", "storing"])
def test_a_really_full_disk_is_507_at_every_step(launch, small_disk, mebibytes):
    server = launch(**small_disk(f"size={mebibytes}m")[1])
    server.optimize(models.dense(), name="dense")
    assert_full_disk_loses_nothing(server)
    assert server.optimize(models.dense(1), name="dense").json()["version"] == 2


class Churn:
    """Uploads and deletes until its server dies, and remembers what was acknowledged."""

    def __init__(self):
        self.seed = 100
        self.seeds = {}  # By name, for every upload that was begun.
        self.kept, self.deleted = {}, set()
        self.phase = None

    def run(self, server):
        with suppress(httpx2.TransportError):
            while True:
                self.seed += 1
                name = f"n{self.seed}"
                self.seeds[name], self.phase = self.seed, "build"
                self.kept[name] = server.optimize(models.dense(self.seed), name=name).json()["network_id"]
                if len(self.kept) > 1:
                    name = min(self.kept)
                    network_id, self.phase = self.kept.pop(name), "delete"
                    for ref in (name, network_id):
                        assert server.http.delete(f"/networks/{ref}").status_code == 204
                        self.deleted.add(ref)

    def check(self, server, stock_ids):
        assert server.http.get("/networks").json()["unreadable"] == {}
        listed = {network.network_id for network in server.client.networks()}
        assert listed >= {*stock_ids, *self.kept.values()}
        assert all(server.infer(ref, X).status_code == 404 for ref in self.deleted)
        for name in self.kept:
            assert_allclose(
                output(server.infer(name, X)), models.dense_answer(seed=self.seeds[name]), rtol=1e-5
            )
        answers = [models.dense_answer(seed=seed) for seed in self.seeds.values()]
        for network_id in listed - stock_ids:
            y = output(server.infer(network_id, X))
            assert min(models.relative_error(y, answer) for answer in answers) < 1e-5
        assert server.files("tmp") == []


@pytest.mark.parametrize(
    "rounds", [pytest.param(2, marks=pytest.mark.abridged), pytest.param(9, marks=pytest.mark.slow)]
)
def test_kill_9_at_random_points_loses_nothing_and_lists_nothing_half_made(launch, stock, rounds):
    chance, churn, server = random.Random(9), Churn(), launch()
    uploads = server.data_dir / "store/uploads"
    # Most of a build's time passes before anything is stored, so the later phases are aimed at.
    phases = [
        (lambda before: set(uploads.iterdir()) - before, 0.01),
        (lambda before: churn.phase == "delete", 0.01),
        (lambda before: server.builds(), 0.1),
    ]
    for number in range(rounds):
        has_begun, longest_wait = phases[number % len(phases)]
        before, churn.phase = set(uploads.iterdir()), None
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(churn.run, server)
            try:
                wait_for(partial(has_begun, before), pause=0.0005)
                time.sleep(chance.uniform(0, longest_wait))
                orphans = server.workers() + server.builds()
            finally:
                server.process.kill()
        working.result()
        wait_for(partial(all_dead, orphans))
        server.stop()
        server = launch()
        churn.check(server, {network.network_id for network in stock.values()})


def all_dead(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
