"""Trains `iris.onnx`, the README's model, and writes `iris_samples.npy`. Needs scikit-learn.

The data is Edgar Anderson's iris measurements, as R. A. Fisher published them in 1936: sepal length and
width, then petal length and width, in centimetres. The classes are setosa, versicolor and virginica.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

FOLDER = Path(__file__).parent


def to_onnx(classifier: MLPClassifier) -> onnx.ModelProto:
    nodes, constants, tensor = [], [], "measurements"
    layers = list(
        zip(("hidden1", "hidden2", "scores"), classifier.coefs_, classifier.intercepts_, strict=True)
    )
    for name, weights, bias in layers:
        constants.append(numpy_helper.from_array(weights.astype(np.float32), f"{name}.weights"))
        constants.append(numpy_helper.from_array(bias.astype(np.float32), f"{name}.bias"))
        nodes.append(helper.make_node("Gemm", [tensor, f"{name}.weights", f"{name}.bias"], [name], name))
        op, tensor = ("Softmax", "probabilities") if name == "scores" else ("Relu", f"{name}.relu")
        nodes.append(helper.make_node(op, [name], [tensor], tensor))
    graph = helper.make_graph(
        nodes,
        "iris",
        [helper.make_tensor_value_info("measurements", TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 3])],
        constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    flowers, species = load_iris(return_X_y=True)
    train, held_out, train_species, held_out_species = train_test_split(
        flowers, species, test_size=0.2, stratify=species, random_state=0
    )
    classifier = MLPClassifier((32, 32), max_iter=3000, random_state=0).fit(train, train_species)
    print(f"accuracy on {len(held_out)} held-out flowers: {classifier.score(held_out, held_out_species):.2f}")
    onnx.save(to_onnx(classifier), FOLDER / "iris.onnx")
    np.save(FOLDER / "iris_samples.npy", held_out.astype(np.float32))


if __name__ == "__main__":
    main()
