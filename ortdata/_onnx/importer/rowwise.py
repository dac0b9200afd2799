"""Follows the rows of a batch through one node, to prove that it keeps them apart.

The batch size is a run-time length `N`. A tensor that holds rows has exactly one axis whose
length is a multiple of `N`. An operator passes the proof only if it is listed here, does not
work along that axis, and leaves the axis as long as it was.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx

from ortdata._ir import Dim, Size, Tensor, listed, product
from ortdata._onnx.model import attribute, standard_op


class RowAxis(NamedTuple):
    """The axis is laid out as ``(outer, N, inner)``."""

    axis: int
    length: Dim
    inner: Dim


_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh Div
    Dropout Elu Equal Erf Exp Expand Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum
    Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
# Along the rows, each of these would change their number, or drop their axis.
_SHOW_IN_THE_SHAPE = frozenset(
    """ArgMax ArgMin MatMul ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Split Squeeze Transpose
    Unsqueeze""".split()  # noqa: SIM905
)
_BY_FIRST_AXIS = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool SpaceToDepth
    Imputer LinearClassifier LinearRegressor Normalizer Scaler""".split()  # noqa: SIM905
)
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})


def row_axes(x: Tensor, batch: Size) -> list[int]:
    return [axis for axis, dim in enumerate(x.shape) if _mentions(dim, batch)]


def rows_after(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    held: Sequence[RowAxis | None],
    y: Tensor,
    batch: Size,
) -> RowAxis | None:
    """Where the rows lie in an output, or None if that is not proven."""
    axes = row_axes(y, batch)
    if len(axes) != 1:
        return None
    axis, layouts = axes[0], {(rows.length, rows.inner) for rows in held if rows}
    op = standard_op(node)
    if op in ("Reshape", "Flatten") and held[0]:
        inner = stride(inputs[0], held[0]) // product(y.shape[axis + 1 :])
        is_whole = inner * product(y.shape[axis + 1 :]) == stride(inputs[0], held[0])
        fits = is_whole and divides(batch * inner, y.shape[axis])
        return RowAxis(axis, y.shape[axis], inner) if fits else None
    if not layouts and op in ("Expand", "ConstantOfShape"):
        # Every row is the same, so any layout is right.
        return RowAxis(axis, y.shape[axis], y.shape[axis] // batch)
    if len(layouts) != 1 or not _keeps_apart(node, inputs, held):
        return None
    length, inner = layouts.pop()
    return RowAxis(axis, length, inner) if y.shape[axis] == length else None


def stride(x: Tensor, rows: RowAxis) -> Dim:
    """The number of elements from one row to the next."""
    return rows.inner * product(x.shape[rows.axis + 1 :])


def divides(part: Dim, whole: Dim) -> bool:
    return part != 0 and whole // part * part == whole


def _mentions(dim: Any, batch: Size) -> bool:
    if not isinstance(dim, Size):
        return False
    return any(
        unknown in batch.unknowns or any(_mentions(each, batch) for each in unknown.operands)
        for unknown in dim.unknowns
    )


def _keeps_apart(
    node: onnx.NodeProto, inputs: Sequence[Any], held: Sequence[RowAxis | None]
) -> bool:
    op, first = node.op_type, held[0]
    if node.domain and op not in _BY_FIRST_AXIS:
        return False
    if op in ("Concat", "Einsum"):
        return all(held)
    if op == "Gather":
        return not all(held)
    if op in _ELEMENTWISE or op in _SHOW_IN_THE_SHAPE:
        return True
    if first is None:
        return False
    if op in RECURRENT:
        states = zip(inputs[4:7], held[4:7], strict=True)
        return first.axis == 1 - attribute(node, "layout") and all(
            r or x is None for x, r in states
        )
    if op == "Attention":
        if len(inputs) > 4 or not all(rows and rows.axis == 0 for rows in held[:3]):
            return False
        mask, rows = (inputs[3], held[3]) if len(inputs) > 3 else (None, None)
        if mask is None or mask.rank < 4:
            return rows is None
        return rows.axis == 0 if rows else mask.shape[0] == 1
    if any(held[1:]):
        return False
    if op in _BY_FIRST_AXIS:
        return first.axis == 0
    if op == "Gemm":
        return len(inputs) < 3 or inputs[2] is None or inputs[2].shape[:-1] in ((), (1,))
    worked_on = _AXES_WORKED_ON[op](node, inputs) if op in _AXES_WORKED_ON else None
    return worked_on is not None and first.axis not in {a % inputs[0].rank for a in worked_on}


def _one_axis(node: onnx.NodeProto, _: Sequence[Any]) -> list[int]:
    return [attribute(node, "axis")]


def _later_axes(node: onnx.NodeProto, inputs: Sequence[Any]) -> range:
    return range(attribute(node, "axis") % inputs[0].rank, inputs[0].rank)


def _sliced(_: onnx.NodeProto, inputs: Sequence[Any]) -> Any:
    return range(inputs[1].size) if len(inputs) < 4 or inputs[3] is None else listed(inputs[3])


def _padded(_: onnx.NodeProto, inputs: Sequence[Any]) -> Any:
    pads = listed(inputs[1])
    if pads is None or len(inputs) > 3:
        return None
    return [place % inputs[0].rank for place, pad in enumerate(pads) if pad]


def _resized(node: onnx.NodeProto, inputs: Sequence[Any]) -> Any:
    if attribute(node, "axes"):
        return attribute(node, "axes")
    if len(inputs) > 3 and inputs[3] is not None:
        sizes = listed(inputs[3])
        return sizes and [axis for axis, n in enumerate(sizes) if n != inputs[0].shape[axis]]
    scales = inputs[2].value
    return None if scales is None else [axis for axis, scale in enumerate(scales) if scale != 1]


_AXES_WORKED_ON: dict[str, Callable[[onnx.NodeProto, Sequence[Any]], Any]] = {
    **dict.fromkeys(["Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"], _one_axis),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _later_axes),
    "CumSum": lambda _, inputs: listed(inputs[1]),
    "Pad": _padded,
    "PRelu": lambda _, inputs: [-k for k, n in enumerate(inputs[1].shape[::-1], 1) if n != 1],
    "Resize": _resized,
    "Slice": _sliced,
    "Trilu": lambda *_: [-2, -1],
}
