"""Layers that ONNX Runtime loads, and then fails on, gets wrong, or runs at far more cost than NumPy."""

from engine.ir.graph import Graph, Layer

_REPEATING = {"Expand", "Gather", "GatherElements", "GatherND", "StringConcat", "Tile", "Where"}


def weakness_of(layer: Layer, graph: Graph) -> str | None:
    given = layer.attributes
    if layer.kind in _REPEATING and any(
        graph.dtype(name) == "string" and name not in graph.constants for name in layer.inputs
    ):
        return "it would fill a run's memory with copies of a request's string before it refused them"
    match layer.kind:
        case "Attention" if layer.input(3) and layer.input(6):
            return "it rejects a mask that is shorter than padded keys"
        case "Attention" if given.get("is_causal") and any(layer.outputs[3:]):
            return "it writes a finite number where causal scores should be -inf"
        case "AveragePool" | "LpPool" | "MaxPool" if (
            "SAME" in given.get("auto_pad", "") and max(given.get("dilations", [1])) > 1
        ):
            return "it ignores dilations when it works out SAME padding"
        case "BatchNormalization" if given.get("training_mode"):
            return "it writes the running statistics over its constants, so each run would change the next"
        case "ConvInteger" if layer.input(3) and graph.types[layer.inputs[3]].shape not in ((), (1,)):
            return "it rejects a zero point for each channel"
        # A phase is pi or -pi by the sign of a zero's rounding, and Kokoro's export is right only with this runtime's.
        case "DFT" | "STFT" if all(other.kind != "Atan" for other in graph.layers):
            return "its Fourier transform is slower and less exact than NumPy's"
        case "MaxUnpool" if len(given["kernel_shape"]) > 3:
            return "it rejects more than three spatial dimensions"
        case "ReduceMax" | "ReduceMin" if layer.reads[0] == "bool" and 0 in (
            graph.types[layer.inputs[0]].shape or ()
        ):
            return "it rejects an empty set of booleans"
    return None
