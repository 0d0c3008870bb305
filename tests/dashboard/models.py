"""Models that are hard to show: hostile names, and a thousand layers."""

import numpy as np

from tests.service.models import FLOAT, dense_weights, model_of, node, tensor

HOSTILE = (
    "<img src=x onerror=alert(1)>\"'$(touch pwned)`id`\\[bold red]x[/]"
    "\x1b[31m\x1b]0;title\x07\x9b\u202e\r\nx-injected: 1"
)
HOSTILE_INPUT, HOSTILE_OUTPUT, HOSTILE_LAYER = (f"{role}{HOSTILE}" for role in ("in", "out", "layer"))
HOSTILE_FILE = "<img src=x onerror=alert(1)>\"'[bold]\x1b[31m.onnx"


def hostile():
    """`dense_answer` is its twin."""
    return model_of(
        [node("MatMul", [HOSTILE_INPUT, HOSTILE], [HOSTILE_OUTPUT], name=HOSTILE_LAYER)],
        [tensor(HOSTILE_INPUT, FLOAT, [HOSTILE, 4])],
        [tensor(HOSTILE_OUTPUT, FLOAT, [HOSTILE, 3])],
        **{HOSTILE: dense_weights()},
    ).SerializeToString()


def deep(blocks=250):
    """Four layers a block."""
    random = np.random.default_rng(0)
    nodes, weights = [], {}
    for block in range(blocks):
        x, name = f"x{block}", f"/block.{block}"
        weights[f"w{block}"] = random.normal(0, 0.02, (16, 16)).astype(np.float32)
        nodes += [
            node("MatMul", [x, f"w{block}"], [f"{x}a"], name=f"{name}/MatMul"),
            node("Tanh", [f"{x}a"], [f"{x}b"], name=f"{name}/Tanh"),
            node("Mul", [f"{x}b", f"{x}a"], [f"{x}c"], name=f"{name}/Mul"),
            node("Add", [f"{x}c", x], [f"x{block + 1}"], name=f"{name}/Add"),
        ]
    ends = [[tensor(f"x{index}", FLOAT, ["batch", 16])] for index in (0, blocks)]
    return model_of(nodes, *ends, **weights).SerializeToString()
