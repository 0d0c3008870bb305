"""Memory and the liveness probe while MiniLM is sent far more than it can serve.

python benchmarks/http/overload.py --minilm minilm.onnx
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import rig

import engine
from service.client import Client


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minilm", type=Path, required=True, help="all-MiniLM-L6-v2 as ONNX")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--connections", type=int, default=512)
    arguments = parser.parse_args()
    feed = rig.token_feed(arguments.minilm, 16)
    body = rig.protocol_body(feed)
    with (
        tempfile.TemporaryDirectory() as name,
        rig.narrowcast(folder := Path(name), engine.default_threads()) as server,
    ):
        with Client(server.url) as client:
            client.optimize(arguments.minilm, {"reduce_fp32_to_bf16": True}, samples=[feed], name="minilm")
            client.infer("minilm", feed)
        url = f"{server.url}/v2/models/minilm/infer"
        capacity = rig.wrk(url, body, 16, 5, folder).served_per_second
        print(f"capacity: {capacity:,.0f} a second, in {server.process.memory_info().rss >> 20} MiB")
        memory, probes = [], []
        with ThreadPoolExecutor(1) as pool, httpx2.Client(base_url=server.url, timeout=30) as prober:
            flood = pool.submit(rig.wrk, url, body, arguments.connections, arguments.seconds, folder)
            while not flood.done():
                probes.append(prober.get("/health/live").raise_for_status().elapsed.total_seconds() * 1000)
                memory.append(server.process.memory_info().rss >> 20)
                time.sleep(0.1)
    load, half = flood.result(), len(memory) // 2
    offered = load.served_per_second + load.refused_per_second
    print(
        f"offered: {offered:,.0f} a second ({offered / capacity:.0f}x); served: {load.served_per_second:,.0f}"
    )
    print(f"peak memory: {max(memory[:half])} MiB in the first half, {max(memory[half:])} MiB in the second")
    print(f"{len(probes)} probes: median {statistics.median(probes):.0f} ms, worst {max(probes):.0f} ms")


if __name__ == "__main__":
    main()
