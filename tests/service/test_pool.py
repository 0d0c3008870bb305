import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.service import models
from tests.service.harness import assert_error, wait_for

X = {"x": models.ROW}
WIDE = {"x": [[1] * 1024]}


def loaded(server):
    return {network.refs[0] for network in server.client.health().loaded}


def test_the_least_recently_used_network_is_unloaded(launch):
    server = launch("--max-loaded-networks=2")
    for name in ("dense", "iris", "dense"):
        server.infer(name, X)
    server.infer("wide", WIDE)
    assert loaded(server) == {"dense:1", "wide:1"}


def test_a_cold_network_waits_for_memory_and_a_busy_one_finishes_first(launch):
    server = launch("--memory-bytes=1MiB")
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(server.infer, "unbounded", models.FOREVER, timeout_ms=3000)
        wait_for(lambda: loaded(server))
        assert_error(server.infer("wide", WIDE, timeout_ms=100), 504, "deadline_exceeded", "loading")
        assert server.metric("network_unloads_total") == 0
        assert server.infer("wide", WIDE).status_code == 200
    assert_error(busy.result(), 504, "deadline_exceeded", "while the network ran")
    assert loaded(server) == {"wide:1"}
    assert server.infer("dense", X).status_code == 200
    assert loaded(server) == {"dense:1"}


def test_200_loads_and_unloads_leave_memory_flat(launch):
    server = launch()

    def cycle(times):
        for _ in range(times):
            for name, inputs in (("wide", WIDE), ("unbounded", {"steps": 1, "size": [9]})):
                assert server.infer(name, inputs, layers=False, encoding="base64").status_code == 200
                server.http.post(f"/v2/repository/models/{name}/unload")
        return server.resident_bytes()

    warm = cycle(20)
    assert cycle(200) - warm < 8 << 20  # Keeping the weights would add 800 MiB.
    assert server.metric("network_loads_total") == server.metric("network_unloads_total") == 440


def test_preload_holds_readiness_and_a_store_outage_does_not_fail_it(launch, data_dir):
    server = launch("--preload=dense", "--preload=awaited", "--store-poll-seconds=0.05")
    wait_for(lambda: loaded(server) == {"dense:1"})
    assert (server.http.get("/health/ready").status_code, server.http.get("/health/live").status_code) == (
        503,
        200,
    )
    wait_for(lambda: 'no network "awaited"' in server.client.health().problems[0])
    server.optimize(source="iris", name="awaited")
    wait_for(lambda: server.http.get("/health/ready").status_code == 200)
    assert loaded(server) == {"dense:1", "awaited:1"}

    away = (data_dir / "store").rename(data_dir / "away")
    wait_for(lambda: server.client.health().status == "degraded")
    assert (server.http.get("/health/ready").status_code, server.infer("dense", X).status_code) == (200, 200)
    refused = server.optimize(models.dense(4))
    assert_error(refused, 503, "store_unavailable")
    assert "retry-after" in refused.headers
    shutil.move(away, data_dir / "store")
    wait_for(lambda: server.client.health().status == "ok")
