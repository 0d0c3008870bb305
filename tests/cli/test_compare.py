import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from service.cli import comparison
from service.client import Client, ClientError
from tests.service import models

LATENCIES = {"float32": 4.0, "fp16": 3.0, "bf16": 2.0, "hybrid": 1.0}


def stored(server):
    return {entry.network_id for entry in server.client.networks()}


@pytest.fixture
def timed(monkeypatch, server):
    """Requests really run, but report LATENCIES, so that the winner is known. Gives the requests made."""
    infer, requests, precisions = Client.infer, [], {}

    def infer_in_known_time(client, network, inputs, **fields):
        infer(client, network, inputs, **fields)
        if network not in precisions:
            options = client.network(network).options
            flags = comparison.PRECISIONS.items()
            precisions[network] = next(
                (word for word, its in flags if its.keys() & options.keys()), "float32"
            )
        requests.append((precisions[network], inputs))
        return SimpleNamespace(timing=SimpleNamespace(compute_ms=LATENCIES[precisions[network]]))

    monkeypatch.setattr(Client, "infer", infer_in_known_time)
    return requests


def test_the_fastest_within_the_limit_is_published_and_the_rest_deleted(cli_json, server, timed):
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 8)).astype(np.float32)
    Path("m.onnx").write_bytes(models.dense_model(weights).SerializeToString())
    np.save("x.npy", sample := random.standard_normal((4, 64)).astype(np.float32))
    before = stored(server)
    # 11 bits of precision fit this limit; bf16's 8 and int8's 7 do not.
    found = cli_json(
        "compare", "m.onnx", "-s", "x.npy", "--max-error", 0.001, "--seconds", 0, "--name", "best"
    )

    assert [(its["precision"], its["latency_ms"], its["objection"]) for its in found["candidates"]] == [
        ("float32", 4, None),
        ("fp16", 3, None),
        ("bf16", 2, "error over 0.001"),
        ("hybrid", 1, "error over 0.001"),
    ]
    assert [its["weight_bytes"] for its in found["candidates"][:3]] == [2048, 1024, 1024]
    assert (found["best"], found["published"]) == ("fp16", "best:1")
    assert server.client.network("best").options["reduce_fp32_to_fp16"]
    assert stored(server) - before == {found["network_id"]}

    order = [precision for precision, _ in timed]
    assert all(set(order[start : start + 4]) == set(LATENCIES) for start in range(0, len(order), 4))
    assert all(np.array_equal(inputs["x"], sample) for _, inputs in timed)


def test_a_network_that_was_stored_before_survives(cli, server, timed):
    own = server.client.optimize(models.dense(seed=4)).network_id
    # Without its cache entry it is built again, and the reply reads like that of a new network.
    [entry] = (server.data_dir / "cache").rglob(f"*{own}*")
    shutil.rmtree(entry)
    before = stored(server)
    shown = cli("compare", "--source", own, "--max-error", 1, "--seconds", 0).stdout
    assert stored(server) == before
    assert ["float32", "4.00", "ms", "1.00x", "48", "B"] in [line.split()[:6] for line in shown.splitlines()]
    assert "on synthetic samples" in shown


@pytest.mark.parametrize(
    ("fault", "exit_code"), [(ClientError("too busy.", "overloaded"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_comparison_that_stops_leaves_nothing(cli, server, monkeypatch, fault, exit_code):
    def stop(*_):
        assert len(stored(server) - before) == 1
        raise fault

    monkeypatch.setattr(comparison, "compare", stop)
    before = stored(server)
    cli("compare", "--source", "dense", exit_code=exit_code)
    assert stored(server) == before


@pytest.mark.parametrize(
    ("error", "agreements", "objection"),
    [
        (0.01, [None, 0.9], None),
        (0.011, [1.0], "error over 0.01"),
        (0.001, [1.0, 0.89], "top-1 under 90%"),
        (None, [None], "its error is not finite"),
    ],
)
def test_objections(error, agreements, objection):
    outputs = {index: SimpleNamespace(top1_agreement=its) for index, its in enumerate(agreements)}
    assert comparison.objection_to(SimpleNamespace(relative_error=error, outputs=outputs), 0.01) == objection


def test_low_agreement_is_what_a_build_warns_about():
    from engine.accuracy import guard

    assert comparison.LOW_AGREEMENT == guard._LOW_AGREEMENT
