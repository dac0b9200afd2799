"""Evaluates operators on small constants, so that shape arithmetic never reaches the runtime.

An evaluator takes the inputs' values, then the attributes by name, and gives None to decline.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from ortdata._ir.guards import Guards
from ortdata._ir.sizes import Size
from ortdata._ir.tensor import Node, ShapeError

# Above this a fold would copy weights into the graph, or hide a broadcast.
_MAX_ELEMENTS = 8192
# The runtime takes these ends of a Slice for the far end, in whichever direction it goes.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def fold(node: Node) -> np.ndarray | None:
    """The node's only output, as an object array if it holds run-time lengths."""
    evaluate = _EVALUATORS.get(node.op)
    if evaluate is None:
        return None
    for x in node.inputs:
        if x is not None and (x.value is None or x.value.size > _MAX_ELEMENTS):
            return None
    values = [None if tensor is None else tensor.value for tensor in node.inputs]
    lengths_at = [i for i, v in enumerate(values) if v is not None and v.dtype == object]
    if lengths_at and node.op in _OF_LENGTHS:
        evaluate = partial(_compared, node)
    elif not all(index in _TAKES_LENGTHS.get(node.op, ()) for index in lengths_at):
        return None
    try:
        with np.errstate(all="ignore"):
            result = evaluate(*values, **node.attributes)
    except (IndexError, ValueError) as error:
        raise ShapeError(f"{node.op} fails on its constant inputs: {error}") from error
    if result is None or np.size(result) > _MAX_ELEMENTS:
        return None
    result = np.asarray(result)
    if result.dtype == object and not any(isinstance(item, Size) for item in result.flat):
        return result.astype(node.inputs[1 if node.op == "Where" else 0].dtype)
    return result


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if object in (a.dtype, b.dtype):
        return a // b
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _compared(node: Node, *values: Any) -> Any:
    """A comparison or an extreme of lengths, as the graph's guards answer it."""
    guards, compare = node.inputs[0].graph.guards, _OF_LENGTHS[node.op]
    if len(values) != 2:
        return None
    pairs = np.broadcast(*(x.astype(object) for x in values))
    results = [compare(guards, a, b) for a, b in pairs]
    if any(result is None for result in results):
        return None
    return np.array(results, object if node.operator.picks else bool).reshape(pairs.shape)


def _either(condition: bool | None, if_true: Any, if_false: Any) -> Any:
    return None if condition is None else if_true if condition else if_false


def _cast(x: np.ndarray, to: int, **_: object) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.dtype == object:
        return x if dtype in (np.int32, np.int64) else None
    return x.astype(dtype) if dtype.kind in "biuf" else None


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for k, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else steps[k]
        # Going backwards, ONNX clamps a start before the first element, and Python does not.
        start = max(starts[k], -x.shape[axis]) if step < 0 else starts[k]
        index[axis] = slice(start, None if ends[k] in OPEN_ENDS else ends[k], step)
    return x[tuple(index)]


def _expand(x: np.ndarray, shape: np.ndarray) -> Any:
    # A float stays a lazy broadcast, which element-wise operators absorb.
    if x.dtype.kind == "f":
        return None
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def _range(start: Any, stop: Any, step: Any) -> Any:
    first, last, stride = (bound.item() for bound in (start, stop, step))
    if not stride:
        raise ValueError("its step is 0.")
    is_short = (last - first) / stride <= _MAX_ELEMENTS
    return np.arange(first, last, stride, dtype=start.dtype) if is_short else None


def _squeeze(x: np.ndarray, axes: Any = None) -> Any:
    return np.squeeze(x, None if axes is None or not axes.size else tuple(axes))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        listed = () if axes is None else tuple(axes)
        over = listed if listed or noop_with_empty_axes else None
        return np.asarray(function(x, axis=over, keepdims=bool(keepdims)), dtype=x.dtype)

    return evaluate


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": _expand,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda base, power: np.power(base, power, dtype=np.float64).astype(base.dtype),
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "Sin": np.sin,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Squeeze": _squeeze,
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.ravel())),
    "Where": np.where,
}

_OF_LENGTHS: dict[str, Callable[[Guards, Any, Any], Any]] = {
    "Equal": Guards.equal,
    "Greater": lambda guards, a, b: guards.at_least(a, b + 1),
    "GreaterOrEqual": Guards.at_least,
    "Less": lambda guards, a, b: guards.at_least(b, a + 1),
    "LessOrEqual": lambda guards, a, b: guards.at_least(b, a),
    "Max": lambda guards, a, b: _either(guards.at_least(a, b), a, b),
    "Min": lambda guards, a, b: _either(guards.at_least(b, a), a, b),
}

# The inputs that may hold run-time lengths.
_TAKES_LENGTHS: dict[str, range] = {
    **dict.fromkeys(["Add", "Concat", "Div", "Mul", "Sub", "Where"], range(64)),
    **dict.fromkeys(
        ["Cast", "Gather", "Neg", "ReduceProd", "Reshape", "Slice", "Squeeze", "Unsqueeze"],
        range(1),
    ),
}
