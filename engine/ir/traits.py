"""What each operator is. Passes, the guard and the backends ask here: `layer.kind in traits.MOVEMENT`.

An operator that is in none of these sets gets the cautious treatment everywhere.
"""

from engine.ir.operators import OWN_OPERATORS
from engine.ir.operators.base import Trait


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _own(trait: Trait) -> frozenset[str]:
    return frozenset(kind for kind, own in OWN_OPERATORS.items() if trait in own.traits)


# Families.

MEASURES = _kinds("Shape Size")
"""Read the shape of a tensor, and none of its values."""
RESHAPES = _kinds("Flatten Identity Reshape Squeeze Unsqueeze")
"""Keep every value, in the same order."""
MOVEMENT = RESHAPES | _kinds(
    "Concat DepthToSpace Expand Gather GatherElements GatherND Pad Slice SpaceToDepth Split Tile Transpose Trilu"
)
"""Copy, pick or rearrange values, and compute none."""
ACTIVATIONS = _own(Trait.ACTIVATIONS) | _kinds("Erf HardSigmoid HardSwish LeakyRelu Relu Sigmoid Tanh")
"""Functions of one tensor that a product's kernel can absorb."""
BASIC_ARITHMETIC = _kinds("Add Div Mul Sub")
ARITHMETIC = BASIC_ARITHMETIC | _kinds(
    "Abs Ceil Clip Floor Max Min Mod Neg Pow Reciprocal Round Sqrt Sum Where"
)
COMPARISONS = _kinds("Equal Greater GreaterOrEqual Less LessOrEqual")
PERIODIC = _kinds("Cos Sin Tan")
ELEMENTWISE = (
    ACTIVATIONS
    | ARITHMETIC
    | COMPARISONS
    | PERIODIC
    | _kinds(
        """Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Celu Cosh
        Elu Exp IsInf IsNaN Log Mean Mish Not Or PRelu Selu Shrink Sign Sinh Softplus Softsign Swish
        ThresholdedRelu Xor"""
    )
)
"""Each value of the result depends only on the values at its own position, after broadcasting."""
REDUCTIONS = _kinds(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
SOFTMAXES = _kinds("LogSoftmax Softmax")
NORMS = _own(Trait.NORMS) | _kinds(
    "BatchNormalization GroupNormalization InstanceNormalization RMSNormalization"
)
WEIGHTED = _own(Trait.WEIGHTED) | {"Conv"}
"""Multiply their data by weights, in the slots `DATA`, `WEIGHTS` and `BIAS`. Every scope lowers these."""
PRODUCTS = WEIGHTED | _own(Trait.PRODUCTS) | {"ConvTranspose", "MatMul"}
POOLS = _kinds("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _kinds("GlobalAveragePool GlobalLpPool GlobalMaxPool")
CONTROL_FLOW = _kinds("If Loop Scan")
RECURRENT = _kinds("GRU LSTM RNN")
WEIGHT_INPUTS = dict.fromkeys((*WEIGHTED, "ConvTranspose"), (1,)) | dict.fromkeys(RECURRENT, (1, 2))
"""The inputs that hold a layer's matrices or filters."""
RANDOM = _kinds("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
QUANTIZERS = _kinds("DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear")
FUSED = frozenset(OWN_OPERATORS)
"""What simplification makes, in any opset."""

# Values.

CHEAP = (
    MOVEMENT
    | ARITHMETIC
    | REDUCTIONS
    | _kinds("Cast ConstantOfShape CumSum Exp Log Range Relu ScatterElements ScatterND")
)
"""Cost next to nothing in float32, and pass the scale of their input on."""
SATURATING = SOFTMAXES | _own(Trait.SATURATING) | _kinds("Exp Log ReduceMax Sigmoid Tanh")
"""Bring a value of any size back to an ordinary one."""
BOUNDED = (
    MOVEMENT
    | _own(Trait.BOUNDED)
    | _kinds(
        """Abs AveragePool Clip Cos Erf GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Max MaxPool Min
        Neg ReduceMax ReduceMean ReduceMin Relu Resize Sigmoid Sin Softmax Tanh Where"""
    )
)
"""Their result is no larger than their input, or than 1."""
KEEPING_NON_FINITE = (
    MOVEMENT
    | PRODUCTS
    | NORMS
    | _own(Trait.KEEPING_NON_FINITE)
    | _kinds(
        "Abs Add AveragePool GlobalAveragePool LeakyRelu Mul Neg ReduceL2 ReduceMean ReduceSum Sub Sum Where"
    )
)
"""What is not finite in their input is not finite in their result, or has no part in it."""
NEVER_NEGATIVE = _kinds(
    "Abs Exp HardSigmoid ReduceL1 ReduceL2 ReduceSumSquare Relu Sigmoid Softmax Softplus Sqrt"
)
UNDEFINED_BELOW_ZERO = _kinds("Log Pow ReduceLogSum Sqrt")
PARTLY_DEFINED = UNDEFINED_BELOW_ZERO | _kinds("Acos Acosh Asin Atanh")
"""Give NaN for some finite inputs."""
DECIDING = COMPARISONS | _kinds("ArgMax ArgMin NonZero TopK")
"""Turn floats into flags or indices, so a small error can change the result outright."""
DTYPE_BOUND = (
    RANDOM
    | QUANTIZERS
    | _kinds(
        "BitCast BlackmanWindow Cast CastLike ConstantOfShape EyeLike HammingWindow HannWindow MelWeightMatrix"
    )
)
"""An attribute or a bit pattern ties these to their dtypes, so wider inputs would not give wider results."""
FOLDABLE = (
    MEASURES
    | BASIC_ARITHMETIC
    | COMPARISONS
    | _kinds(
        """Abs And Cast Ceil Concat ConstantOfShape Cos Exp Expand Flatten Floor Gather Log Max Min Neg Not Or Pow
        Range Reciprocal ReduceL2 ReduceProd Reshape Sin Slice Split Sqrt Squeeze Tile Transpose Trilu Unsqueeze
        Where"""
    )
)
"""Mean the same in every opset and runtime, so they can be computed ahead on constants."""

# Sizes.

EXACTLY_SIZED = (
    MEASURES
    | MOVEMENT
    | ELEMENTWISE
    | REDUCTIONS
    | SOFTMAXES
    | NORMS
    | GLOBAL_POOLS
    | RECURRENT
    | RANDOM
    | (QUANTIZERS - {"QLinearConv"})
    | _kinds(
        """ArgMax ArgMin CastLike ConstantOfShape CumSum Dropout Einsum EyeLike Gemm GridSample Hardmax LRN
        LpNormalization MatMul MatMulInteger MeanVarianceNormalization ReverseSequence RotaryEmbedding
        ScatterElements ScatterND TopK"""
    )
)
"""The sizes of their results are copies, or whole-number arithmetic on which every runtime agrees."""
SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1,),
    "ConstantOfShape": (0,),
    "DFT": (1,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "ImageDecoder": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
"""The inputs whose values, rather than shapes, decide how large a result may grow."""
