"""What a verified build costs: time and peak memory, and how time grows with the number of nodes."""

import argparse
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import zoo
from onnx import helper, numpy_helper

import engine

PRECISIONS = {
    "fp16": engine.Options(reduce_fp32_to_fp16=True),
    "bf16": engine.Options(reduce_fp32_to_bf16=True),
}


def build(model: Path, precision: str) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        engine.optimize(model, PRECISIONS[precision]).save(folder)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def write_wide_stack(path: Path, megabytes: int) -> None:
    """Products of 2,048 x 2,048, with their weights in a side file."""
    random, graph, x, width = np.random.default_rng(0), onnx.GraphProto(name="wide"), "x", 2048
    with path.with_suffix(".data").open("wb") as file:
        while file.tell() < megabytes * 1e6:
            weights = graph.initializer.add(
                name=f"w{file.tell()}", data_type=onnx.TensorProto.FLOAT, dims=[width] * 2
            )
            weights.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": Path(file.name).name,
                "offset": file.tell(),
                "length": 4 * width**2,
            }.items():
                weights.external_data.add(key=key, value=str(value))
            file.write((random.standard_normal((width, width), np.float32) / np.float32(width**0.5)).data)
            graph.node.append(helper.make_node("MatMul", [x, weights.name], [f"{weights.name}.product"]))
            graph.node.append(
                helper.make_node("Tanh", [f"{weights.name}.product"], [x := f"{weights.name}.out"])
            )
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", width]))
    graph.output.append(onnx.ValueInfoProto(name=x))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())


def residual_stack(nodes: int) -> onnx.ModelProto:
    random, graph, x = np.random.default_rng(0), onnx.GraphProto(name="stack"), "x"
    for block in range(nodes // 4):
        for name, shape in ((f"w{block}", (16, 16)), (f"b{block}", (16,))):
            graph.initializer.append(
                numpy_helper.from_array(random.standard_normal(shape, np.float32) * 1e-3, name)
            )
        inner = x
        for op, others in (("MatMul", [f"w{block}"]), ("Add", [f"b{block}"]), ("Tanh", []), ("Sub", [x])):
            graph.node.append(helper.make_node(op, [inner, *others], [inner := f"{op}{block}"]))
        x = inner
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 16]))
    graph.output.append(onnx.ValueInfoProto(name=x))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=2400, help="megabytes of the large model")
    size, minilm = parser.parse_args().large, zoo.path_of("minilm")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for precision in PRECISIONS:
            seconds, megabytes = pool.submit(build, minilm, precision).result()
            print(f"MiniLM in {precision}, imports included: {seconds:.1f} s, {megabytes:.0f} MB at the peak")
        with tempfile.TemporaryDirectory() as folder:
            write_wide_stack(large := Path(folder) / "wide.onnx", size)
            seconds, megabytes = pool.submit(build, large, "fp16").result()
        print(f"{size:,} MB in fp16: {seconds:.0f} s, and {megabytes / size:.2f} times its size at the peak")

    models = {nodes: residual_stack(nodes) for nodes in (500, 5000)}
    times: dict[int, list[float]] = {nodes: [] for nodes in models}
    for _ in range(3):
        for nodes, model in models.items():
            start = time.perf_counter()
            engine.optimize(model, engine.Options(reduce_fp32_to_fp16=True, max_error=0.05))
            times[nodes].append(time.perf_counter() - start)
    small, large = map(statistics.median, times.values())
    print(f"500 nodes: {small:.2f} s; 5,000 nodes: {large:.2f} s, which is {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
