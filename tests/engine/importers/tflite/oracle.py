"""Runs a file in LiteRT and in the engine, and compares."""

from collections import Counter

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from engine import optimize
from engine.importers.tflite import convert
from tests.engine.importers.tflite.files import Model, i32

REFERENCE, DEFAULT = OpResolverType.BUILTIN_REF, OpResolverType.AUTO


class LiteRT:
    def __init__(self, data, kernels=REFERENCE):
        self._interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)

    def run(self, feed):
        interpreter = self._interpreter
        inputs = interpreter.get_input_details()
        for info in inputs:
            interpreter.resize_tensor_input(info["index"], feed[info["name"]].shape)
        interpreter.allocate_tensors()
        for info in inputs:
            interpreter.set_tensor(info["index"], feed[info["name"]])
        interpreter.invoke()
        return {
            info["name"]: interpreter.get_tensor(info["index"]) for info in interpreter.get_output_details()
        }


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def node_counts(model):
    return Counter(node.op_type for node in convert(bytes(model)).graph.node)


def assert_matches(model, *, tolerance=1e-5, steps=0, feeds=None, kernels=REFERENCE):
    """Floats agree within `tolerance`, absolute or relative; integers within `steps`. The build gives no warning."""
    data = bytes(model)
    converted = convert(data)
    onnx.checker.check_model(converted, full_check=True)
    feeds = feeds or [model.feed]
    states = {
        info.name: np.zeros((1, info.type.tensor_type.shape.dim[1].dim_value), np.float32)
        for info in converted.graph.input[len(feeds[0]) :]
    }
    network = optimize(data, samples=[feeds[0] | states], threads=1)
    # A right answer from a fallback would hide a fault. An empty output is no fallback.
    said = [text for text in network.warnings if "has no finite value" not in text]
    assert not said
    for feed in feeds:
        expected, actual = LiteRT(data, kernels).run(feed), network.run(feed | states)
        assert list(actual) == [*expected, *(f"{name}/next" for name in states)]
        for info, (name, wanted) in zip(converted.graph.output, expected.items(), strict=False):
            assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
            for declared, size in zip(info.type.tensor_type.shape.dim, wanted.shape, strict=True):
                assert not declared.HasField("dim_value") or declared.dim_value == size
            atol, rtol = (tolerance, tolerance) if wanted.dtype.kind == "f" else (steps, 0)
            np.testing.assert_allclose(actual[name].astype(float), wanted.astype(float), rtol, atol)


def assert_streams(model, calls=7):
    """Each call gets the state that the one before gave, and LiteRT keeps its own."""
    data = bytes(model)
    interpreter, network = (
        Interpreter(model_content=data, experimental_op_resolver_type=REFERENCE),
        optimize(data),
    )
    interpreter.allocate_tensors()
    [port], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    states = {info.name: np.zeros((1, info.shape[1]), np.float32) for info in network.inputs[1:]}
    for call in range(calls):
        x = np.float32(np.random.default_rng(call).standard_normal(port["shape"]))
        interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        outputs = network.run({port["name"]: x, **states})
        np.testing.assert_allclose(
            outputs[result["name"]], interpreter.get_tensor(result["index"]), 1e-4, 1e-4
        )
        states = {name: outputs[f"{name}/next"] for name in states}


class Fed:
    """Marks an operand that arrives at run time. Others are constants."""

    def __init__(self, data):
        self.data = np.asarray(data)


def assert_operator(name, *operands, out=None, tolerance=1e-5, kernels=REFERENCE, dynamic=True, **options):
    """One operator, on static inputs and on inputs that are dynamic and stored in another order.

    The first operand is fed unless some operand is marked `Fed`. Lists are int32 constants.
    """
    if not any(isinstance(operand, Fed) for operand in operands):
        operands = (Fed(operands[0]), *operands[1:])
    data = next(operand.data for operand in operands if isinstance(operand, Fed))
    for is_awkward in (False, True):
        model = Model()
        inputs = [_operand(model, operand, is_awkward, dynamic and is_awkward) for operand in operands]
        outputs = model.op(name, *inputs, out=data.dtype if out is None else out, **options)
        model.returns(*np.atleast_1d(outputs).tolist())
        assert_matches(model, tolerance=tolerance, kernels=kernels)


def _operand(model, operand, is_transposed, is_dynamic):
    if not isinstance(operand, Fed):
        return i32(operand) if isinstance(operand, list | int) else operand
    data = operand.data
    if data.ndim < 2 or (data.dtype.kind == "i" and data.shape[1:] == (2,)):  # Sizes, or paddings.
        return model.input(data)
    dynamic = range(data.ndim) if is_dynamic else ()
    if not is_transposed:
        return model.input(data, dynamic)
    rolled = model.input(np.ascontiguousarray(np.moveaxis(data, -1, 0)), dynamic)
    return model.op("TRANSPOSE", rolled, i32([*range(1, data.ndim), 0]), out=data.dtype)
