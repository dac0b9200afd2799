"""The table of operators: what each one is, for every analysis, pass and back end to read.

An operator that is not listed is `Kind.OTHER`, of which nothing is assumed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from math import inf, pi

import onnx


class Kind(Flag):
    """How the elements of an operator's output come from those of its inputs."""

    # Each from the same position of its inputs, which broadcast.
    ELEMENTWISE = auto()
    # Those of the first input, in the same order and another shape.
    RESHAPE = auto()
    # Those of the first input, each once, in another order.
    PERMUTATION = auto()
    # Copies of some of the first input's.
    SELECTION = auto()
    # Those of all its inputs, side by side.
    CONCATENATION = auto()
    # Combined over some axes, which are dropped or left with length 1.
    REDUCTION = auto()
    # In the first input's shape, each from those along some axes.
    NORMALIZATION = auto()
    MATMUL = auto()
    CONVOLUTION = auto()
    # Each from a window of its own row and channel.
    POOLING = auto()
    RECURRENT = auto()
    # From the input's shape, and none of its values.
    SHAPE = auto()
    # From settings alone.
    GENERATOR = auto()
    CONTROL_FLOW = auto()
    OTHER = auto()

    VIEW = RESHAPE | PERMUTATION
    # These compute nothing.
    MOVEMENT = VIEW | SELECTION | CONCATENATION
    LINEAR = MATMUL | CONVOLUTION


@dataclass(frozen=True)
class Operator:
    """A row of the table."""

    kind: Kind
    # Two runs may differ.
    is_random: bool = False
    # It gives its first input's values, as nearly as another type can hold them.
    converts: bool = False
    # Each result is one of its operands' values, and so is unchanged by an increasing map of them.
    picks: bool = False
    # Each result lies between the least and the most of its operands' values.
    averages: bool = False
    # It takes NaN for a missing value.
    takes_missing: bool = False
    # The least and the most that it can give.
    bounds: tuple[float, float] = (-inf, inf)
    # The inputs that can hold a layer's parameters, with PyTorch's name for each.
    parameters: Mapping[int, str] = field(default_factory=dict)
    # The inputs that hold running statistics.
    statistics: tuple[int, ...] = ()
    # The other inputs of floats that get no gradient.
    settings: tuple[int, ...] = ()
    # The input of indices into the first.
    indices: int | None = None
    # The input of each sequence's length.
    lengths: int | None = None


_AFFINE = {1: "weight", 2: "bias"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias"}

_ROWS: dict[str, Operator] = {
    """Acos Acosh Add And Asin Asinh Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Celu Cos Cosh Div Elu Equal Expm1 Floor Gelu Greater GreaterOrEqual HardSwish IsInf
    LeakyRelu Less LessOrEqual Log Log1p Mish Mod Mul Neg Not Or Pow Reciprocal Round Selu Shrink
    Sign Sin Sinh Sub Sum Swish Tan ThresholdedRelu Xor""": Operator(Kind.ELEMENTWISE),
    "Abs Exp Softplus Sqrt": Operator(Kind.ELEMENTWISE, bounds=(0, inf)),
    "Erf Softsign Tanh": Operator(Kind.ELEMENTWISE, bounds=(-1, 1)),
    "HardSigmoid Sigmoid": Operator(Kind.ELEMENTWISE, bounds=(0, 1)),
    "Atan": Operator(Kind.ELEMENTWISE, bounds=(-pi / 2, pi / 2)),
    "Clip Max Min Where": Operator(Kind.ELEMENTWISE, picks=True),
    "Relu": Operator(Kind.ELEMENTWISE, picks=True, bounds=(0, inf)),
    "IsNaN ai.onnx.ml.Imputer": Operator(Kind.ELEMENTWISE, takes_missing=True),
    "Mean": Operator(Kind.ELEMENTWISE, averages=True),
    "PRelu": Operator(Kind.ELEMENTWISE, parameters={1: "weight"}),
    "Cast": Operator(Kind.ELEMENTWISE, converts=True),
    "CastLike": Operator(Kind.ELEMENTWISE, converts=True, settings=(1,)),
    "Bernoulli": Operator(Kind.ELEMENTWISE, is_random=True),
    "Dropout": Operator(Kind.ELEMENTWISE, is_random=True, settings=(1,)),
    # Their scales lie along an axis, and do not broadcast.
    "DequantizeLinear QuantizeLinear": Operator(Kind.OTHER, converts=True),
    "Flatten Identity Reshape Squeeze Unsqueeze": Operator(Kind.RESHAPE),
    "DepthToSpace SpaceToDepth Transpose": Operator(Kind.PERMUTATION),
    "Expand Slice Split Tile": Operator(Kind.SELECTION),
    "Gather": Operator(Kind.SELECTION, indices=1, parameters={0: "weight"}),
    "GatherElements GatherND": Operator(Kind.SELECTION, indices=1),
    "ScatterElements ScatterND": Operator(Kind.OTHER, indices=1),
    "ReverseSequence": Operator(Kind.PERMUTATION, lengths=1),
    "Concat": Operator(Kind.CONCATENATION),
    "Pad": Operator(Kind.OTHER, picks=True),
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSum
    ReduceSumSquare""": Operator(Kind.REDUCTION),
    "ReduceMax ReduceMin": Operator(Kind.REDUCTION, picks=True),
    "ReduceMean": Operator(Kind.REDUCTION, averages=True),
    "Hardmax Softmax": Operator(Kind.NORMALIZATION, bounds=(0, 1)),
    "LogSoftmax LpNormalization LRN MeanVarianceNormalization": Operator(Kind.NORMALIZATION),
    "BatchNormalization": Operator(Kind.NORMALIZATION, parameters=_AFFINE, statistics=(3, 4)),
    "GroupNormalization InstanceNormalization LayerNormalization": Operator(
        Kind.NORMALIZATION, parameters=_AFFINE
    ),
    "RMSNormalization": Operator(Kind.NORMALIZATION, parameters={1: "weight"}),
    "MatMul": Operator(Kind.MATMUL, parameters={0: "weight", 1: "weight"}),
    "Gemm": Operator(Kind.MATMUL, parameters={0: "weight", **_AFFINE}),
    "Einsum": Operator(Kind.MATMUL, parameters=dict.fromkeys(range(3), "weight")),
    "Conv ConvTranspose": Operator(Kind.CONVOLUTION, parameters=_AFFINE),
    "GlobalLpPool LpPool": Operator(Kind.POOLING),
    "GlobalMaxPool MaxPool": Operator(Kind.POOLING, picks=True),
    "AveragePool GlobalAveragePool": Operator(Kind.POOLING, averages=True),
    "Resize": Operator(Kind.OTHER, averages=True, settings=(1, 2)),
    "GRU RNN": Operator(Kind.RECURRENT, parameters=_RECURRENT, lengths=4),
    "LSTM": Operator(Kind.RECURRENT, parameters={**_RECURRENT, 7: "peepholes"}, lengths=4),
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": Operator(Kind.OTHER, settings=(2,)),
    "Shape Size": Operator(Kind.SHAPE),
    "Constant ConstantOfShape EyeLike OneHot Range": Operator(Kind.GENERATOR),
    "Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Operator(
        Kind.GENERATOR, is_random=True
    ),
    "If Loop Scan": Operator(Kind.CONTROL_FLOW),
}
_OPERATORS = {name: row for names, row in _ROWS.items() for name in names.split()}
_UNKNOWN = Operator(Kind.OTHER)


def operator(op: str, domain: str = "") -> Operator:
    return _OPERATORS.get(f"{domain}.{op}" if domain else op, _UNKNOWN)


def operator_of(node: onnx.NodeProto) -> Operator:
    """The row for a node of a file. A node of the IR has its own as `Node.operator`."""
    return operator(node.op_type, node.domain)
