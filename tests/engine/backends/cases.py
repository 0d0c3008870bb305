"""For each operator, a function that draws one use of it. Inputs have dynamic sizes, as requests do."""

import numpy as np
from hypothesis import strategies as st

from tests.engine.models import Model

# Empty, one, odd, a whole vector, and either side of a panel.
SIZES = (0, 1, 2, 3, 7, 8, 15, 16, 17, 33)
CASES = {}


class Draw(Model):
    def __init__(self, data):
        super().__init__(opset=20)
        self._data = data
        self.random = np.random.default_rng(data.draw(st.integers(0, 2**16)))

    def pick(self, *choices):
        return self._data.draw(st.sampled_from(choices))

    def size(self, least=0):
        return self.pick(*(size for size in SIZES[::-1] if size >= least))

    def shape(self, ranks=(2, 1, 3, 0), least=0):
        return [self.size(least) for _ in range(self.pick(*ranks))]

    def axis(self, shape):
        return self.pick(*range(-len(shape), len(shape)))

    def values(self, shape, dtype="float32", low=None):
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        if dtype != "float32":
            return np.asarray(self.random.integers(-9 if low is None else 1, 10, shape)).astype(dtype)
        values = self.random.standard_normal(shape) * 2 if low is None else self.random.uniform(low, 4, shape)
        return np.asarray(values, np.float32)

    def tensor(self, shape, dtype="float32", low=None):
        return self.given(self.values(shape, dtype, low))

    def any_dtype(self):
        return self.pick("float32", "int64", "int32", "bool", "uint8")

    def broadcastable(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.pick(*range(len(shape) + 1)) :]]

    def image(self, spatial, channels):
        """Sometimes the result of a Transpose, which CpuAcc leaves channels-last."""
        shape = [self.pick(1, 2), channels, *(self.pick(7, 8, 12) for _ in range(spatial))]
        if spatial == 1 or self.pick(False, True):
            return self.tensor(shape)
        return self.Transpose(self.tensor([shape[0], *shape[2:], channels]), perm=[0, 3, 1, 2])

    def window(self, kernel):
        settings = {"kernel_shape": kernel, "strides": [self.pick(1, 2, 3) for _ in kernel]}
        if self.pick(False, True) and all(
            stride <= size for stride, size in zip(settings["strides"], kernel, strict=True)
        ):
            return settings | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [self.pick(*range(size)) for size in kernel * 2]
        return settings | {"pads": pads, "dilations": [self.pick(1, 2) for _ in kernel]}


def case(names):
    def register(function):
        CASES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@case("Abs Ceil Cos Erf Exp Floor HardSwish Neg Relu Sigmoid Sin Softplus Tanh")
def unary(d, op):
    return getattr(d, op)(d.tensor(d.shape()))


@case("Log Reciprocal Sqrt")
def unary_of_positive(d, op):
    return getattr(d, op)(d.tensor(d.shape(), low=0.01))


@case("Gelu HardSigmoid LeakyRelu")
def activation(d, op):
    choices = {
        "Gelu": {"approximate": "tanh"},
        "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
        "LeakyRelu": {"alpha": 0.2},
    }
    return getattr(d, op)(d.tensor(d.shape()), **d.pick({}, choices[op]))


@case("Clip")
def clip(d, op):
    return d.Clip(d.tensor(d.shape()), *d.pick((-1.0, 0.7), (0.0,), ("", 1.0), ()))


@case("IsNaN")
def is_nan(d, op):
    values = d.values(d.shape())
    return d.IsNaN(d.given(np.where(values > 1, np.float32("nan"), values)))


@case("Add Sub Mul Div Min Max Sum Equal Greater GreaterOrEqual Less LessOrEqual")
def binary(d, op):
    shape, dtype = d.shape(), "float32" if op == "Sum" else d.pick("float32", "int64", "int32")
    right = d.tensor(d.broadcastable(shape), dtype, low=0.5 if op == "Div" else None)
    return getattr(d, op)(d.tensor(d.pick(shape, d.broadcastable(shape)), dtype), right)


@case("Pow")
def power(d, op):
    shape = d.shape()
    return d.Pow(d.tensor(shape, low=0.1), d.pick(2.0, 3.0, -0.5, None) or d.tensor(d.broadcastable(shape)))


@case("And Or Xor Not")
def logic(d, op):
    shape = d.shape()
    return getattr(d, op)(*(d.tensor(d.broadcastable(shape), "bool") for _ in range(1 if op == "Not" else 2)))


@case("Where")
def where(d, op):
    shape, dtype = d.shape(), d.pick("float32", "int64", "uint8")
    return d.Where(*(d.tensor(d.broadcastable(shape), kind) for kind in ("bool", dtype, dtype)))


@case("Cast")
def cast(d, op):
    source, code = d.pick(
        ("int64", 1),
        ("float32", 7),
        ("float32", 9),
        ("bool", 1),
        ("int64", 6),
        ("int32", 9),
        ("uint8", 1),
        ("int8", 7),
    )
    return d.Cast(d.tensor(d.shape(), source), to=code)


@case("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL2")
def reduction(d, op):
    shape = d.shape((2, 1, 3), least=0 if op in ("ReduceSum", "ReduceL2") else 1)
    axes = sorted({d.axis(shape) % len(shape) for _ in range(d.pick(1, 2))})
    # Mostly positive: where a long sum cancels, its order alone moves it by more than the tolerance.
    dtype = "float32" if op in ("ReduceMean", "ReduceL2") else d.pick("float32", "int64", "int32")
    x = d.tensor(shape, dtype, low=-2 if op == "ReduceSum" else None)
    return getattr(d, op)(x, *d.pick([axes], []), keepdims=d.pick(0, 1))


@case("CumSum")
def cumulative_sum(d, op):
    shape = d.shape((2, 1, 3))
    return d.CumSum(d.tensor(shape, d.pick("float32", "int64", "int32")), d.axis(shape))


@case("NonZero")
def non_zero(d, op):
    values = d.values(d.shape((2, 1, 3)), d.any_dtype())
    return d.NonZero(d.given(values * (d.random.random(values.shape) < 0.5)))


@case("ScatterND")
def scatter_nd(d, op):
    shape, dtype = d.shape((2, 1, 3), least=1), d.any_dtype()
    named = shape[: d.pick(*range(1, len(shape) + 1))]
    places = d.random.permutation(np.argwhere(np.ones(named)))[: d.size()] - d.pick(0, 1) * np.array(named)
    return d.ScatterND(
        d.tensor(shape, dtype), d.given(places), d.tensor([len(places), *shape[len(named) :]], dtype)
    )


@case("Softmax LogSoftmax")
def softmax(d, op):
    d.opset, shape = d.pick(20, 11), d.shape((2, 1, 3))
    return getattr(d, op)(d.tensor(shape), axis=d.axis(shape))


@case("LayerNormalization")
def layer_normalization(d, op):
    row = d.shape((1, 2), least=3)
    bias = [d.values(row)] * d.pick(1, 0)
    return d.LayerNormalization(d.tensor(d.shape((1, 2, 0)) + row), d.values(row), *bias, axis=-len(row))


@case("MatMul")
def matmul(d, op):
    batch, depth = [d.pick(2, 1, 3) for _ in range(d.pick(1, 2))], d.size(1)
    left = d.pick([*d.broadcastable(batch), d.size(1), depth], [depth])
    return d.MatMul(d.tensor(left), d.tensor(d.pick([*batch, depth, d.size(1)], [depth])))


@case("FullyConnected")
def fully_connected(d, op):
    depth, columns, transposed = d.size(1), d.size(1), d.pick(0, 1)
    matrix = d.values([columns, depth] if transposed else [depth, columns])
    right = d.given(matrix) if d.pick(False, False, True) else matrix
    if transposed or d.pick(False, True):
        bias = [d.values(d.pick([columns], [1, columns], []))] * d.pick(1, 0)
        return d.Gemm(d.tensor([d.size(1), depth]), right, *bias, transB=transposed, alpha=d.pick(1.0, 0.3))
    return d.Add(d.MatMul(d.tensor([*d.shape((2, 1, 0)), depth]), right), d.values([columns]))


@case("Attention")
def attention(d, op):
    lead = [d.pick(2, 1, 3) for _ in range(d.pick(2, 1))]
    queries, keys, depth, width = (d.size(1) for _ in range(4))

    def operand(shape):
        order = d.random.permutation(len(shape)).tolist()
        return d.Transpose(d.tensor([shape[order.index(axis)] for axis in range(len(shape))]), perm=order)

    scores = d.MatMul(
        operand([*lead, queries, depth]), operand([*(d.pick(size, 1) for size in lead), depth, keys])
    )
    scores = d.Mul(scores, 0.1)
    guarded = d.pick(False, True)
    if d.pick(True, False):
        hidden = d.values(d.broadcastable([*lead, queries, keys]), "bool")
        scores = d.Add(scores, d.given(np.where(hidden, -np.inf if guarded else -30, 0).astype(np.float32)))
    shares = d.Softmax(scores, axis=-1)
    mixed = d.MatMul(
        d.Where(d.IsNaN(shares), 0.0, shares) if guarded else shares, operand([*lead, keys, width])
    )
    return d.Transpose(mixed, perm=[*d.random.permutation(len(lead) + 1).tolist(), len(lead) + 1])


@case("Conv")
def conv(d, op):
    spatial = d.pick(2, 1)
    groups, channels, filters = d.pick(
        (1, 3, 17), (1, 16, 32), (2, 3, 5), (19, 1, 1), (3, 8, 8), (8, 1, 1), (3, 4, 4), (3, 1, 2), (1, 1, 1)
    )
    kernel = [d.pick(3, 1, 2) for _ in range(spatial)]
    bias = [d.values([groups * filters])] * d.pick(1, 0)
    filter_values = d.values([groups * filters, channels, *kernel])
    return d.Conv(d.image(spatial, groups * channels), filter_values, *bias, group=groups, **d.window(kernel))


@case("MaxPool AveragePool")
def pool(d, op):
    spatial = d.pick(2, 1)
    window = d.window([d.pick(3, 2) for _ in range(spatial)])
    if "pads" in window:
        window["ceil_mode"] = d.pick(0, 1)
    extra = {"count_include_pad": d.pick(0, 1)} if op == "AveragePool" else {}
    return getattr(d, op)(d.image(spatial, d.size(1)), **window, **extra)


@case("GlobalAveragePool GlobalMaxPool")
def global_pool(d, op):
    # The reference's GlobalMaxPool knows two spatial dimensions only.
    return getattr(d, op)(d.image(d.pick(2, 1) if "Average" in op else 2, d.pick(3, 16, 130, 1100)))


@case("BatchNormalization InstanceNormalization")
def channel_normalization(d, op):
    channels = d.size(1)
    statistics = [d.values([channels]), d.values([channels], low=0.1)] * (op == "BatchNormalization")
    image = d.image(d.pick(2, 1), channels)
    return getattr(d, op)(image, d.values([channels]), d.values([channels]), *statistics)


@case("PRelu")
def parametric_relu(d, op):
    channels = d.size(1)
    return d.PRelu(d.image(2, channels), d.values(d.pick([channels, 1, 1], [1])))


@case("ConvTranspose")
def conv_transpose(d, op):
    spatial, channels, filters = d.pick(2, 1), d.pick(3, 8), d.pick(2, 1, 17)
    kernel, strides = ([d.pick(*choices) for _ in range(spatial)] for choices in ((3, 2), (2, 1, 3)))
    return d.ConvTranspose(
        d.image(spatial, channels),
        d.values([channels, filters, *kernel]),
        *[d.values([filters])] * d.pick(1, 0),
        strides=strides,
        pads=[d.pick(0, 1) for _ in kernel * 2],
        output_padding=[d.pick(*range(stride)) for stride in strides],
    )


@case("Resize")
def resize(d, op):
    settings = d.pick(
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, {}, {"mode": "linear"}
    )
    return d.Resize(d.image(2, d.size(1)), "", np.float32([1, 1, d.pick(2, 3), d.pick(2, 1)]), **settings)


@case("DepthToSpace")
def depth_to_space(d, op):
    side = d.pick(2, 3, 1)
    return d.DepthToSpace(
        d.image(2, side * side * d.pick(1, 3, 8)), blocksize=side, mode=d.pick("CRD", "DCR")
    )


@case("Shape Size")
def measure(d, op):
    settings = d.pick({}, {"start": 1}, {"end": -1}, {"start": -9, "end": 9}) if op == "Shape" else {}
    return getattr(d, op)(d.tensor(d.shape((3, 2)), d.any_dtype()), **settings)


@case("Reshape")
def reshape(d, op):
    shape = d.shape((3, 2), least=1)
    target = d.pick([-1], [0, -1], [-1, shape[-1]], [1, *shape[::-1]])
    return d.Reshape(d.tensor(shape, d.any_dtype()), d.given(np.array(target)))


@case("Flatten")
def flatten(d, op):
    shape = d.shape((3, 1, 2), least=1)
    return d.Flatten(d.tensor(shape, d.any_dtype()), axis=d.pick(*range(-len(shape), len(shape) + 1)))


@case("Squeeze Unsqueeze")
def squeeze(d, op):
    d.opset, shape = d.pick(20, 11), d.shape()
    x = d.tensor([1, *shape, 1] if op == "Squeeze" else shape, d.any_dtype())
    axes = d.pick([0], [-1], [0, -1])
    return getattr(d, op)(x, axes) if d.opset >= 13 else getattr(d, op)(x, axes=axes)


@case("Transpose")
def transpose(d, op):
    shape = d.shape((3, 2, 4, 1))
    return d.Transpose(
        d.tensor(shape, d.any_dtype()), **d.pick({"perm": d.random.permutation(len(shape)).tolist()}, {})
    )


@case("Expand")
def expand(d, op):
    shape = d.shape(least=1)
    return d.Expand(
        d.tensor(d.broadcastable(shape), d.any_dtype()), d.given(np.array(d.broadcastable(shape), np.int64))
    )


@case("Tile")
def tile(d, op):
    shape = d.shape((2, 1, 3))
    return d.Tile(d.tensor(shape, d.any_dtype()), [d.pick(2, 1, 0, 3) for _ in shape])


@case("Concat")
def concat(d, op):
    shape, dtype = d.shape((2, 1, 3)), d.any_dtype()
    axis = d.axis(shape)
    parts = [
        [d.size() if index == axis % len(shape) else size for index, size in enumerate(shape)]
        for _ in range(d.pick(2, 1, 3))
    ]
    return d.Concat(*(d.tensor(part, dtype) for part in parts), axis=axis)


@case("Split")
def split(d, op):
    shape, sizes = d.shape((2, 1, 3), least=1), [d.size(1), d.size()]
    axis = d.axis(shape)
    shape[axis] = sum(sizes) + 2
    x = d.tensor(shape, d.any_dtype())
    return (
        d.Split(x, [*sizes, 2], axis=axis, outputs=3)
        if d.pick(True, False)
        else d.Split(x, axis=axis, num_outputs=2, outputs=2)
    )


@case("Slice")
def slice_(d, op):
    shape = d.shape((2, 1, 3))
    axes = d.random.permutation(len(shape))[: d.pick(1, 2)]
    steps = [d.pick(1, -1, 2, -3) for _ in axes]
    starts = [d.pick(0, 1, -1, 2**40) for _ in axes]
    ends = [d.pick(2**62, 5, -2, 0, -(2**62)) for _ in axes]
    return d.Slice(d.tensor(shape, d.any_dtype()), d.given(np.array(starts)), ends, axes, steps)


@case("Pad")
def pad(d, op):
    shape = d.shape((2, 1, 3), least=1)
    pads = [d.pick(1, 0, 3, -(size // 3)) for size in shape * 2]
    return d.Pad(d.tensor(shape), d.given(pads) if d.pick(False, True) else pads, *d.pick([], [1.5]))


@case("Trilu")
def trilu(d, op):
    return d.Trilu(
        d.tensor(d.shape((2, 3), least=1), d.pick("float32", "int64")),
        d.pick(0, 1, -2, 40),
        upper=d.pick(0, 1),
    )


@case("Gather")
def gather(d, op):
    shape = d.shape((2, 1, 3), least=1)
    axis, table = d.axis(shape), d.values(shape, d.any_dtype())
    indices = np.asarray(d.random.integers(-shape[axis], shape[axis], d.shape((2, 1, 0)))).astype(
        d.pick("int64", "int32")
    )
    return d.Gather(d.pick(d.given, d.constant)(table), d.given(indices), axis=axis)


@case("GatherElements")
def gather_elements(d, op):
    shape = d.shape((2, 1, 3), least=1)
    axis = d.axis(shape)
    picked = [d.size(1) if index == axis % len(shape) else size for index, size in enumerate(shape)]
    indices = d.random.integers(-shape[axis], shape[axis], picked)
    return d.GatherElements(d.tensor(shape, d.any_dtype()), d.given(indices), axis=axis)


@case("GatherND")
def gather_nd(d, op):
    shape = d.shape((2, 1, 3), least=1)
    depth = d.pick(*range(1, len(shape) + 1))
    indices = d.random.integers(0, shape[:depth], [*d.shape((1, 2), least=1), depth])
    return d.GatherND(d.tensor(shape, d.any_dtype()), d.given(indices))


@case("ConstantOfShape")
def constant_of_shape(d, op):
    from onnx.numpy_helper import from_array

    value = d.pick(
        {}, {"value": from_array(np.array([1.1], np.float32))}, {"value": from_array(np.array([7]))}
    )
    return d.ConstantOfShape(d.given(np.array(d.shape(), np.int64)), **value)


@case("Range")
def range_(d, op):
    dtype = d.pick(np.int64, np.float32, np.int32)
    return d.Range(
        *(
            d.given(dtype(value))
            for value in d.pick((0, 17, 1), (5, -4, -2), (3, 3, 1), (0, 2500, 2), (4, 0, 1))
        )
    )


@case("QuantizeLinear DequantizeLinear")
def quantizer(d, op):
    dtype = d.pick("uint8", "int8")
    zero = d.pick([], [d.values([], dtype, low=1)])
    data = d.tensor(d.shape(), dtype if op == "DequantizeLinear" else "float32")
    return getattr(d, op)(data, d.pick(d.given, d.constant)(np.float32(d.pick(0.5, 0.013))), *zero)


@case("DynamicQuantizeLinear")
def dynamic_quantizer(d, op):
    return d.DynamicQuantizeLinear(d.tensor(d.shape(least=1), low=d.pick(None, 1)), outputs=3)
