"""Elementwise operators. PyTorch widens, computes in float32 and rounds once; a formula of several widens first."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.kernels.call import Call, Kernel
from engine.backends.gpu_acc.steps import CONVERT


def _plain(function: Callable[..., Tensor]) -> Kernel:
    return lambda call, *inputs: function(*inputs)


def _sum(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    terms = [first, *others]
    return reduce(torch.add, [term.float() for term in terms] if len(terms) > 2 else terms)


def _divisor(call: Call, divisor: Tensor) -> Tensor:
    """With 1 for 0 and for -1, either of which can stop a processor."""
    is_zero = divisor == 0
    call.require(is_zero, range(1), "an integer is divided by zero")
    return divisor.masked_fill(is_zero | (divisor.long() == -1), 1)


def _divide(call: Call, left: Tensor, right: Tensor) -> Tensor:
    if left.is_floating_point():
        return left / right
    quotient = torch.div(left, _divisor(call, right), rounding_mode="trunc")
    return torch.where(right.long() == -1, -quotient, quotient)


def _modulo(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return (torch.fmod if call.attributes.get("fmod") else torch.remainder)(left, _divisor(call, right))


def _power(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    return (
        torch.pow(base, exponent)
        if base.dtype == exponent.dtype
        else torch.pow(base.float(), exponent.float())
    )


def _clip(
    call: Call, x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None
) -> Tensor:
    bounds = [
        call.attributes.get(name) if bound is None else bound for name, bound in (("min", low), ("max", high))
    ]
    low, high = (call.held(bound) if isinstance(bound, float) else bound for bound in bounds)
    if isinstance(low, int | float) and isinstance(high, int | float):
        return x.clamp(low, high)
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _hard_sigmoid(call: Call, x: Tensor) -> Tensor:
    return (x.float() * call.attributes.get("alpha", 0.2)).add_(call.attributes.get("beta", 0.5)).clamp_(0, 1)


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}

KERNELS: dict[str, Kernel] = {
    **{kind: _plain(function) for kind, function in _PLAIN.items()},
    **dict.fromkeys((CONVERT, "Cast"), lambda call, x: x),
    "Clip": _clip,
    "Div": _divide,
    "Elu": lambda call, x: functional.elu(x, call.attributes.get("alpha", 1.0)),
    "Gelu": lambda call, x: functional.gelu(x, approximate=call.attributes.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda call, x: functional.leaky_relu(x, call.attributes.get("alpha", 0.01)),
    "Max": lambda call, *inputs: reduce(torch.maximum, inputs),
    "Min": lambda call, *inputs: reduce(torch.minimum, inputs),
    "Mod": _modulo,
    "Pow": _power,
    "PRelu": lambda call, x, slope: torch.where(x < 0, x * slope, x),
    "Sum": _sum,
}
