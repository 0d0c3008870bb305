"""Small models for the service's tests, each with a NumPy twin where one is needed."""

import numpy as np
from onnx import TensorProto, external_data_helper, helper, numpy_helper

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
tensor = helper.make_tensor_value_info
node = helper.make_node

ROW = [[5.1, 3.5, 1.4, 0.2]]
ECHOED = {
    "f32": FLOAT,
    "f16": TensorProto.FLOAT16,
    "f64": TensorProto.DOUBLE,
    "i64": INT64,
    "u8": TensorProto.UINT8,
    "flag": TensorProto.BOOL,
    "größe": TensorProto.STRING,
}


def model_of(nodes, inputs, outputs, **constants):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def dense_weights(seed=0):
    return np.random.default_rng(seed).standard_normal((4, 3)).astype(np.float32)


def dense_model(weights):
    return model_of(
        [node("MatMul", ["x", "w"], ["y"], name="fc"), node("Relu", ["y"], ["positive"], name="relu")],
        [tensor("x", FLOAT, ["batch", len(weights)])],
        [tensor(name, FLOAT, ["batch", weights.shape[1]]) for name in ("y", "positive")],
        w=weights,
    )


def dense(seed=0):
    return dense_model(dense_weights(seed)).SerializeToString()


def dense_answer(x=ROW, seed=0):
    return np.asarray(x, np.float32) @ dense_weights(seed)


def with_external_data(location, seed=0):
    model = dense_model(dense_weights(seed))
    weights = model.graph.initializer[0]
    data = weights.raw_data
    external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    return model.SerializeToString(), data


def wide_weights(seed=0):
    """4 MiB: enough to show in a disk's or a process's figures."""
    return np.random.default_rng(seed).standard_normal((1024, 1024)).astype(np.float32)


def wide(seed=0):
    return dense_model(wide_weights(seed)).SerializeToString()


def slow_to_build():
    steps = 20_000
    chain = [node("Sin", [f"t{step}"], [f"t{step + 1}"]) for step in range(steps)]
    return model_of(chain, [tensor("t0", FLOAT, [1])], [tensor(f"t{steps}", FLOAT, [1])]).SerializeToString()


def echo():
    """Returns an input of each dtype as it came."""
    return model_of(
        [node("Identity", [name], [f"{name}_out"]) for name in ECHOED],
        [tensor(name, dtype, [f"{name}_n"]) for name, dtype in ECHOED.items()],
        [tensor(f"{name}_out", dtype, [f"{name}_n"]) for name, dtype in ECHOED.items()],
    ).SerializeToString()


def echo_feed():
    return {
        "f32": np.array([0.1, -3e38], np.float32),
        "f16": np.array([0.1, 65504, 6e-8], np.float16),
        "f64": np.array([0.1, 1e300]),
        "i64": np.array([2**63 - 1, -(2**63)]),
        "u8": np.array([], np.uint8),
        "flag": np.array([True, False]),
        "größe": np.array(["naïve", "", '"日本"\n'], object),
    }


def containers():
    """A sequence in; a sequence out, and scikit-learn's list of maps."""
    scores = helper.make_sequence_type_proto(
        helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(FLOAT, []))
    )
    return model_of(
        [
            node("ConcatFromSequence", ["parts"], ["joined"], axis=0),
            node("ZipMap", ["joined"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[7, 9]),
            node("SequenceConstruct", ["joined", "joined"], ["twice"]),
        ],
        [helper.make_tensor_sequence_value_info("parts", FLOAT, ["n", 2])],
        [
            helper.make_value_info("scores", scores),
            helper.make_tensor_sequence_value_info("twice", FLOAT, None),
        ],
    ).SerializeToString()


def unbounded():
    """Counts to `steps`, and makes `size` ones: its inputs set its time and its memory."""
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Add", ["sum", "one"], ["more"])],
        "body",
        [tensor("i", INT64, []), tensor("go", TensorProto.BOOL, []), tensor("sum", INT64, [])],
        [tensor("again", TensorProto.BOOL, []), tensor("more", INT64, [])],
    )
    return model_of(
        [
            node("Loop", ["steps", "yes", "zero"], ["count"], body=body),
            node(
                "ConstantOfShape", ["size"], ["ones"], value=numpy_helper.from_array(np.ones(1, np.float32))
            ),
        ],
        [tensor("steps", INT64, []), tensor("size", INT64, [1])],
        [tensor("count", INT64, []), tensor("ones", FLOAT, ["n"])],
        yes=True,
        zero=np.int64(0),
        one=np.int64(1),
    ).SerializeToString()


FOREVER = {"steps": 2**62, "size": [1]}
TABLE = np.random.default_rng(1).standard_normal((10, 64)).astype(np.float32)
PROJECTION = np.random.default_rng(2).standard_normal((64, 64)).astype(np.float32)


def lookup():
    """An id of 10 or more is an error that only running finds, and a large scale overflows float16."""
    return model_of(
        [
            node("Gather", ["table", "ids"], ["rows"]),
            node("Mul", ["rows", "scale"], ["scaled"]),
            node("MatMul", ["scaled", "projection"], ["y"]),
        ],
        [tensor("ids", INT64, ["batch", "seq"]), tensor("scale", FLOAT, ["batch", 1, 1])],
        [tensor("y", FLOAT, ["batch", "seq", 64])],
        table=TABLE,
        projection=PROJECTION,
    ).SerializeToString()


def lookup_feed(ids, scale=1.0):
    return {"ids": np.array(ids), "scale": np.full((len(ids), 1, 1), scale, np.float32)}


def lookup_answer(feed):
    return (TABLE[feed["ids"]] * feed["scale"]) @ PROJECTION


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
