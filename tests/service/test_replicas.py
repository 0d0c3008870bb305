"""Real servers over one real bucket."""

import asyncio
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import httpx2
import psutil
import pytest
from numpy.testing import assert_allclose

from service.builds.jobs import Jobs
from service.storage.bucket import BucketObjects
from service.storage.records import now
from service.storage.store import Store
from tests.service import models
from tests.service.harness import Server, assert_error, output, wait_for
from tests.service.nginx import proxy_to
from tests.service.seaweed import free_ports

pytestmark = pytest.mark.slow

X = {"x": models.ROW}
ASYNC = {"prefer": "respond-async"}
seeds = count(1000)


class Fleet:
    def __init__(self, seaweed, folder):
        self.url, self.started = seaweed.new_url(), []
        self._seaweed, self._folder = seaweed, folder

    def start(self, *flags):
        """A new replica, with an empty cache."""
        flags = (f"--store={self.url}", "--store-poll-seconds=0.2", "--threads=1", *flags)
        self.started.append(Server(self._folder / str(len(self.started)), *flags, env=self._seaweed.env))
        return self.started[-1]


@pytest.fixture(scope="module")
def fleet(seaweed, tmp_path_factory):
    fleet = Fleet(seaweed, tmp_path_factory.mktemp("replicas"))
    yield fleet
    for server in fleet.started:
        server.stop()


@pytest.fixture(scope="module")
def a(fleet):
    return fleet.start()


@pytest.fixture(scope="module")
def b(fleet):
    return fleet.start()


@pytest.fixture
def objects(fleet, seaweed, aws):
    aws(seaweed.env)
    return BucketObjects(fleet.url)


def upload(server, **parts):
    """Of a model that no test has sent before. Returns its id and its seed."""
    reply = server.optimize(models.dense(seed := next(seeds)), **parts)
    assert reply.status_code == 201, reply.text
    return reply.json()["network_id"], seed


def assert_serves(server, ref, seed):
    assert_allclose(output(server.infer(ref, X)), models.dense_answer(seed=seed), rtol=1e-4, atol=1e-5)


def eventually(condition):
    return wait_for(condition, seconds=60, pause=0.05)


def finished_job(server, accepted):
    assert accepted.status_code == 202, accepted.text
    eventually(lambda: server.http.get(accepted.headers["location"]).json()["status"] != "running")
    return server.http.get(accepted.headers["location"]).json()


@contextmanager
def builds_held(server):
    """A build that the server begins does not end before this does."""
    upload(server)  # It leaves an idle worker, which the next build takes.
    workers = server.workers()
    for worker in workers:
        worker.suspend()
    try:
        yield lambda: eventually(lambda: server.client.health().builds.running)
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.resume()


def test_what_one_replica_stores_the_other_serves_until_it_is_deleted(a, b):
    its_id, seed = upload(a, name="shared")
    assert_serves(b, "shared", seed)
    assert not (b.data_dir / "store").exists()
    for ref in ("shared", its_id):
        a.client.delete(ref)
        eventually(lambda ref=ref: b.infer(ref, X).status_code == 404)
    eventually(lambda: not list(b.data_dir.glob(f"cache/{its_id}-*")))
    assert its_id not in [network.network_id for network in b.client.health().loaded]


def test_a_job_can_be_polled_through_the_other_replica(a, b):
    with builds_held(a):
        accepted = a.optimize(models.dense(seed := next(seeds)), name="job", headers=ASYNC)
        assert b.http.get(accepted.headers["location"]).json()["status"] == "running"
    job = finished_job(b, accepted)
    assert (job["status"], job["network"]["refs"]) == ("succeeded", ["job:1"])
    assert_serves(b, "job", seed)


def test_racing_uploads_get_distinct_gapless_versions(a, b):
    servers = [a, b] * 4
    ids = [upload(server)[0] for server in servers]  # Built first, so that the publishes really collide.
    together = threading.Barrier(len(servers))

    def publish(server, its_id):
        together.wait()
        return server.optimize(source=its_id, name="raced").json()["version"]

    with ThreadPoolExecutor(len(servers)) as pool:
        versions = list(pool.map(publish, servers, ids))
    assert sorted(versions) == list(range(1, 9))
    for server, version, its_id in zip(reversed(servers), versions, ids, strict=True):
        assert server.infer(f"raced:{version}", X).json()["network_id"] == its_id


def test_the_previous_version_serves_until_its_successor_has_loaded(a, b):
    _, old = upload(a, name="rolled")
    assert_serves(b, "rolled", old)
    with builds_held(b) as wait_for_build:
        new_id, new = upload(a, name="rolled")
        wait_for_build()  # No request has asked for it.
        assert_serves(a, "rolled", new)
        assert_serves(b, "rolled", old)
        assert b.http.get("/v2/models/rolled").json()["versions"] == ["1", "2"]
    eventually(lambda: b.infer("rolled", X).json()["network_id"] == new_id)
    assert_serves(b, "rolled:1", old)
    assert_serves(b, "rolled", new)


def test_a_deleted_version_does_not_serve_while_its_successor_loads(a, b):
    _, old = upload(a, name="withdrawn")
    assert_serves(b, "withdrawn", old)
    with builds_held(b) as wait_for_build:
        _, new = upload(a, name="withdrawn")
        wait_for_build()
        a.client.delete("withdrawn:1")
        eventually(lambda: b.infer("withdrawn", X, timeout_ms=20).status_code == 504)
    assert_serves(b, "withdrawn", new)


def test_an_old_replica_keeps_serving_beside_a_newer_release(a, b, objects):
    its_id, seed = upload(a, name="mixed")
    assert_serves(b, "mixed", seed)
    newer_id, record = "f" * 24, json.dumps({"format": 2, "something": "new"}).encode()
    objects.create(f"networks/{newer_id}.json", record)
    Store(objects).create_version("mixed", 2, newer_id)
    eventually(lambda: "mixed still serves version 1" in " ".join(b.client.health().problems))
    assert b.infer("mixed", X).json()["network_id"] == its_id
    assert_error(b.infer("mixed:2", X), 503, "store_unavailable", "format 2")
    assert_error(a.optimize(source=its_id, name="mixed"), 409, "meaning_changed", "cannot compare")
    mended_id, _ = upload(a, name="mixed", replace="true")
    eventually(lambda: b.infer("mixed", X).json()["network_id"] == mended_id)
    assert objects.read(f"networks/{newer_id}.json") == record


def test_a_delete_spares_a_build_from_the_same_source(a, b):
    source_id, seed = upload(a)
    with builds_held(b) as wait_for_build:
        accepted = b.optimize(options={"guard": False}, source=source_id, name="derived", headers=ASYNC)
        wait_for_build()
        a.client.delete(source_id)
    assert finished_job(a, accepted)["status"] == "succeeded"
    assert_serves(a, "derived", seed)


def test_an_upload_that_outlasts_a_delete_of_its_network_stores_it_again(a, b):
    its_id, seed = upload(a)
    _, other_seed = upload(a, name="bystander")
    assert_serves(b, "bystander", other_seed)
    with builds_held(b) as wait_for_build:
        accepted = b.optimize(models.dense(seed), headers=ASYNC)
        wait_for_build()
        for ref in (its_id, "bystander"):  # The replica goes on hearing of changes while it builds.
            a.client.delete(ref)
            eventually(lambda ref=ref: b.infer(ref, X, timeout_ms=20).status_code == 404)
    assert finished_job(a, accepted)["status"] == "succeeded"
    assert_serves(a, its_id, seed)


def test_a_replica_killed_in_a_build_loses_only_that_build(fleet, a, objects, monkeypatch):
    victim = fleet.start()
    _, seed = upload(victim, name="survivor")
    stored = Store(objects).network_ids()
    job_id = victim.optimize(models.slow_to_build(), name="survivor", headers=ASYNC).json()["job_id"]
    eventually(victim.builds)
    victim.stop()
    assert_serves(a, "survivor", seed)
    assert Store(objects).network_ids() == stored
    assert a.optimize(models.dense(next(seeds)), name="survivor").json()["version"] == 2
    monkeypatch.setattr("service.builds.jobs.now", lambda: now() + timedelta(seconds=61))
    assert asyncio.run(Jobs(Store(objects)).get(job_id)).status == "failed"


def test_a_store_that_hangs_holds_up_no_inference(a, seaweed):
    _, seed = upload(a, name="steady")
    rows = models.ROW * 20_000  # So large that it is decoded in a thread.
    with ThreadPoolExecutor(40) as pool, seaweed.frozen():
        stuck = [pool.submit(a.infer, f"unknown-{index}", X) for index in range(40)]
        eventually(lambda: a.client.health().requests.in_progress == 40)
        assert output(a.infer("steady", {"x": rows})).shape == (len(rows), 3)
        assert not any(request.done() for request in stuck)
        for request in stuck:
            assert_error(request.result(), 503, "store_unavailable")
    eventually(lambda: a.infer("unknown", X).status_code == 404 and a.metric("store_up"))
    assert_serves(a, "steady", seed)
    assert a.optimize(models.dense(next(seeds)), name="steady").json()["version"] == 2


def test_a_rolling_restart_behind_the_proxy_fails_no_request(fleet, a, tmp_path):
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH; .ci/install-tools puts it in build/tools/bin")
    model, ports = models.dense(seed := next(seeds)), free_ports(2)
    a.optimize(model, name="live")
    expected, outcomes, done = models.dense_answer(seed=seed), Counter(), threading.Event()

    def start(port):
        return fleet.start(f"--port={port}", "--preload=live")

    def load(url, path):
        parts = (
            {"json": {"network": "live", "inputs": X}} if path == "/infer" else {"files": {"model": model}}
        )
        with httpx2.Client(base_url=url, timeout=60, verify=False) as client:
            while not done.wait(0.002 if path == "/infer" else 0.05):
                reply = client.post(path, **parts)
                outcomes[path, reply.is_success or reply.text] += 1
                if path == "/infer" and reply.is_success:
                    assert_allclose(output(reply), expected, rtol=1e-4, atol=1e-5)

    replicas = [start(port) for port in ports]
    with proxy_to(ports, tmp_path) as url, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load, url, path) for path in ("/infer", "/infer", "/infer", "/optimize")]
        try:
            for index, old in enumerate(replicas):
                eventually(lambda old=old: old.metric("requests_total", route="/infer") > 20)
                old.process.terminate()
                assert old.process.wait(60) == 0
                replicas[index] = new = start(old.port)
                eventually(lambda new=new: new.metric("requests_total", route="/infer") > 20)
        finally:
            done.set()
        for client in clients:
            client.result()
        for replica in replicas:
            replica.stop()
        assert_error(httpx2.get(f"{url}/networks"), 503, "overloaded")
    assert set(outcomes) == {("/infer", True), ("/optimize", True)}, outcomes


def test_loaded_networks_serve_through_an_outage_and_nothing_is_lost(fleet, a, b, seaweed):
    _, seed = upload(a, name="kept")
    _, cold_seed = upload(a, name="cold")
    assert_serves(b, "kept", seed)
    listed = {network.network_id: network.refs for network in a.client.networks()}
    seaweed.stop()
    try:
        assert_error(a.optimize(models.dense(next(seeds)), name="kept"), 503, "store_unavailable")
        for server in (a, b):
            eventually(lambda server=server: not server.metric("store_up"))
            assert_serves(server, "kept", seed)
            assert server.http.get("/health/ready").status_code == 200
            for refused in (
                server.optimize(models.dense(), name="kept"),
                server.http.delete("/networks/kept"),
            ):
                assert_error(refused, 503, "store_unavailable")
                assert "retry-after" in refused.headers
        assert_error(b.infer("cold", X), 503, "store_unavailable")
    finally:
        seaweed.start()
    seaweed.create_bucket()  # As a second `docker compose up` does.
    newcomer = fleet.start()
    assert {network.network_id: network.refs for network in newcomer.client.networks()} == listed
    assert_serves(newcomer, "kept", seed)
    eventually(lambda: b.metric("store_up"))
    assert_serves(b, "cold", cold_seed)
