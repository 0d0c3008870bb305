"""The conformance cases of what GpuAcc has and CpuAcc lacks, or has less of."""

import numpy as np

CASES = {}


def case(names):
    return lambda function: CASES.update(dict.fromkeys(names.split(), function))


@case("Elu Softplus")
def activation(d, op):
    return getattr(d, op)(d.tensor(d.shape()), **d.pick({}, {"alpha": 0.5} if op == "Elu" else {}))


@case("Mod")
def modulo(d, op):
    shape, dtype = d.shape((2, 1)), d.pick("int64", "int32")
    divisor = d.values(d.broadcastable(shape), dtype, low=1) * d.pick(1, -1)
    return d.Mod(d.tensor(shape, dtype), d.given(divisor), fmod=d.pick(0, 1))


@case("Resize")
def resize(d, op):
    x, scales = d.tensor([1, 2, d.pick(4, 6), 4]), np.float32([1, 1, d.pick(2, 0.5, 1.5), d.pick(2, 1)])
    settings = d.pick(
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        {},
        {"mode": "linear"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    )
    return d.Resize(x, *d.pick(("", scales), ("", "", np.array([1, 2, 8, 2]))), **settings)


@case("Pad")
def pad(d, op):
    shape, mode = d.shape((2, 1, 3), least=7), d.pick("reflect", "edge", "wrap", "constant")
    pads = [d.pick(1, 0, 3, *[-2] * (mode == "constant")) for _ in shape * 2]
    return d.Pad(d.tensor(shape), pads, *d.pick([], [1.5]), mode=mode)
