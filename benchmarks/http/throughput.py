"""Requests a second under wrk, beside MLServer wrapping ONNX Runtime, interleaved in one run.

MLServer pins older libraries, so it needs an environment of its own:

    python -m venv mlserver && mlserver/bin/pip install mlserver==1.7.1 uvloop==0.21.0 onnxruntime \\
        opentelemetry-instrumentation-{fastapi,grpc}==0.58b0
    python benchmarks/http/throughput.py --mlserver mlserver/bin/mlserver --minilm minilm.onnx
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx2
import numpy as np
import rig

import engine
from service.client import Client

BF16 = {"reduce_fp32_to_bf16": True}


def check_agreement(contestants: dict[str, tuple[str, str]]) -> None:
    answers = []
    for url, body in contestants.values():
        outputs = httpx2.post(url, content=body, headers={"content-type": "application/json"}).json()[
            "outputs"
        ]
        first = next(iter(outputs.values())) if isinstance(outputs, dict) else outputs[0]
        answers.append(np.array(first["data"]))
    for answer in answers:
        assert np.linalg.norm(answer - answers[0]) < 0.02 * np.linalg.norm(answers[0]), "the servers disagree"


def race(
    contestants: dict[str, tuple[str, str]], connections: int, arguments: argparse.Namespace, folder: Path
) -> dict[str, float]:
    check_agreement(contestants)
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(arguments.rounds):
        for name, (url, body) in contestants.items():
            load = rig.wrk(url, body, connections, arguments.seconds, folder)
            assert not load.refused_per_second, f"{name} refused requests"
            rates[name].append(load.served_per_second)
            # Its queue must be empty before the next server is timed.
            httpx2.post(url, content=body, headers={"content-type": "application/json"})
    return {name: statistics.median(measured) for name, measured in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mlserver", type=Path, required=True, help="the mlserver command")
    parser.add_argument(
        "--minilm", type=Path, help="all-MiniLM-L6-v2 as ONNX; without it, only the tiny model"
    )
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    threads = engine.default_threads()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        models = {"tiny": rig.write_tiny_model(folder / "tiny.onnx")}
        feeds = {"tiny": {"x": np.float32([[5.1, 3.5, 1.4, 0.2]])}}
        cases = [("tiny", 1), ("tiny", 16)]
        if arguments.minilm:
            models["minilm"], feeds["minilm"] = arguments.minilm, rig.token_feed(arguments.minilm, 16)
            cases += [("minilm", 1), ("minilm", 16)]
        ours = stack.enter_context(rig.narrowcast(folder, threads)).url
        plain = stack.enter_context(
            rig.mlserver(arguments.mlserver, folder / "plain", models, threads, False)
        ).url
        merging = stack.enter_context(
            rig.mlserver(arguments.mlserver, folder / "merging", models, threads, True)
        ).url
        with Client(ours) as client:
            for name, path in models.items():
                client.optimize(path, BF16 if name == "minilm" else {}, samples=[feeds[name]], name=name)

        print("| Model | Connections | MLServer | MLServer, batching | /v2 | /infer | Lead of /v2 |")
        print("|---" * 7 + "|")
        for name, connections in cases:
            route, body = f"/v2/models/{name}/infer", rig.protocol_body(feeds[name])
            own_body = json.dumps(
                {"network": name, "inputs": {key: array.tolist() for key, array in feeds[name].items()}}
            )
            contestants = {
                "plain": (plain + route, body),
                "v2": (ours + route, body),
                "infer": (f"{ours}/infer", own_body),
            }
            if connections > 1:
                contestants["merging"] = (merging + route, body)
            rates = race(contestants, connections, arguments, folder)
            cells = [
                f"{rates[key]:,.0f}" if key in rates else "" for key in ("plain", "merging", "v2", "infer")
            ]
            lead = rates["v2"] / max(rates["plain"], rates.get("merging", 0))
            print(f"| {name} | {connections} | {' | '.join(cells)} | {lead:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
