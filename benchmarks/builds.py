"""What a verified build costs: MiniLM's time and peak memory, and how time grows with the number of nodes."""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnx
import zoo
from onnx import helper, numpy_helper

import engine

PRECISIONS = {
    "fp16": engine.Options(reduce_fp32_to_fp16=True),
    "bf16": engine.Options(reduce_fp32_to_bf16=True),
}


def build_minilm(precision: str) -> tuple[float, float]:
    start = time.perf_counter()
    engine.optimize(zoo.path_of("minilm"), PRECISIONS[precision])
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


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
    zoo.path_of("minilm")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for precision in PRECISIONS:
            seconds, megabytes = pool.submit(build_minilm, precision).result()
            print(f"MiniLM in {precision}, imports included: {seconds:.1f} s, {megabytes:.0f} MB at the peak")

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
