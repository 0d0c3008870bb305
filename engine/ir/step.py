"""The ports of a decoder's step, which its graph and its feeds share."""

from engine.description import TensorInfo

IDS, LOGITS = "input_ids", "logits"
CACHE, PAGES, OWNERS, POSITIONS = "step/cache", "step/pages", "step/owners", "step/positions"
WANTED = "step/wanted"
"""The tokens whose logits are computed. The logits take its shape."""

INPUTS = (
    TensorInfo(name=IDS, dtype="int64", shape=["batch", "sequence"]),
    TensorInfo(name=CACHE, dtype="uint8", shape=[None, None]),
    TensorInfo(name=PAGES, dtype="int32", shape=[None, None]),
    TensorInfo(name=OWNERS, dtype="int64", shape=[None]),
    TensorInfo(name=POSITIONS, dtype="int64", shape=[None]),
    TensorInfo(name=WANTED, dtype="int64", shape=[None, None]),
)
