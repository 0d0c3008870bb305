"""A partition as a model that ONNX Runtime loads."""

from typing import Any

import numpy as np
import onnx

from engine.backends.base import Partition
from engine.backends.cpu_ort.crashes import avert_known_crashes
from engine.backends.cpu_ort.integers import mend_integer_nodes
from engine.ir.dtypes import FLOAT16, STANDARD, dtype_name
from engine.ir.graph import Graph, TensorType
from engine.onnx_io.probe import writer_for
from engine.onnx_io.protos import captured_names, nested_graphs, subgraphs

# These match a pattern without checking all of it, and so take look-alikes for it.
_LOOSE_REWRITES = """AttentionFusion FastGeluFusion GeluFusionL1 GeluFusionL2 LayerNormFusionL1 LayerNormFusionL2
    Pad_Fusion SimplifiedLayerNormFusion SkipLayerNormFusion""".split()  # noqa: SIM905


def write_program(partition: Partition, graph: Graph) -> dict[str, Any]:
    layers = partition.layers
    narrowings = [layer for layer in layers if layer.is_converter and layer.writes[0] == FLOAT16]
    # Both ends of each narrowing are fetched, to see whether it overflowed.
    watched = [tensor for layer in narrowings for tensor in (*layer.inputs, *layer.outputs)]
    fetches = [
        tensor for tensor in dict.fromkeys([*partition.outputs, *watched]) if tensor not in partition.inputs
    ]
    model_inputs = {info.name for info in graph.inputs}

    def input_type(name: str) -> TensorType:
        # ONNX Runtime enforces these, so an inferred size is given only where it needs one: for a list of sizes.
        kind = graph.types[name]
        exact = name in model_inputs or (kind.dtype == "int64" and graph.rank(name) == 1)
        sizes = kind.shape and tuple(size if exact and isinstance(size, int) else None for size in kind.shape)
        return TensorType(kind.dtype, sizes)

    writer = writer_for(layers, graph.opsets)
    mend_integer_nodes(writer, graph)
    read = (name for node in writer.nodes for name in (*node.input, *captured_names(node)))
    model, weights = writer.model(
        {name: input_type(name) for name in partition.inputs},
        dict.fromkeys(fetches),
        {name: graph.constants[name] for name in read if name in graph.constants},
        is_external=lambda array: dtype_name(array.dtype) in STANDARD,
    )
    _make_loops_stoppable(model.graph)
    avert_known_crashes(model, graph, writer.owners)
    return {
        "model": np.frombuffer(model.SerializeToString(), np.uint8),
        "weights": list(weights.items()),
        "inputs": partition.inputs,
        "outputs": partition.outputs,
        "fetches": fetches,
        "narrowings": [(layer.name, *layer.inputs, *layer.outputs) for layer in narrowings],
        "layers": [(layer.name, [tensor for tensor in layer.outputs if tensor]) for layer in layers],
        "owners": list(writer.owners.items()),
        "optimized": False,
        # The samples may never enter a branch, so they cannot vouch for what is rewritten there.
        "skipped_rewrites": _LOOSE_REWRITES if any(layer.has_subgraph for layer in layers) else [],
    }


def _make_loops_stoppable(graph: onnx.GraphProto) -> None:
    """ONNX Runtime looks for a request to stop only before a node, and a body may have none left."""
    loops = [node for each in nested_graphs(graph) for node in each.node if node.op_type == "Loop"]
    for number, body in enumerate(body for loop in loops for body in subgraphs(loop)):
        name = f"narrowcast.trip{number}"
        body.node.append(onnx.helper.make_node("Neg", [body.input[0].name], [name], name))
