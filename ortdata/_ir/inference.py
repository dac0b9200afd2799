"""The type and shape of a node's outputs. None stands for a length or rank that is not known."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ortdata._ir.folding import OPEN_ENDS
from ortdata._ir.guards import Guards
from ortdata._ir.schemas import IR_VERSION, OPSET, schema_of, write_attribute
from ortdata._ir.sizes import Dim, Shape, Size, is_static, product
from ortdata._ir.tensor import Node, ShapeError, Tensor

PartialShape = Sequence[Dim | None]
TensorType = tuple[np.dtype, PartialShape | None]

ARITHMETIC = frozenset({"Add", "Div", "Max", "Min", "Mul", "Sub"})
# The most elements of a constant that ONNX's inference is shown.
MAX_SHOWN = 64
# No axis is longer.
_LONGEST = 2**48


def infer(node: Node, count: int) -> list[TensorType]:
    ranks_known = all(x is None or x.known_shape is not None for x in node.inputs)
    if ranks_known and node.op == "Split" and (parts := _split(node, count)):
        return [(node.inputs[0].dtype, shape) for shape in parts]
    if ranks_known and not node.domain and (shape_of := _OWN_SHAPES.get(node.op)):
        shape = shape_of(node)
        if shape is not None:
            return [(node.inputs[0].dtype, shape)]
    return _ask_onnx(node, count)


def broadcast(*shapes: Shape) -> list[Dim | None]:
    result: list[Dim | None] = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        others = {dim for dim in dims if dim != 1}
        fixed = [dim for dim in others if isinstance(dim, int)]
        if len(fixed) > 1:
            raise ShapeError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast.")
        result.append(fixed[0] if fixed else None if len(others) > 1 else next(iter(others), 1))
    return result[::-1]


def listed(tensor: Tensor | None) -> Any:
    """The elements of a constant or computed shape as a list, else None."""
    if tensor is None or tensor.value is None:
        return None
    return [n if isinstance(n, Size) else int(n) for n in tensor.value.ravel().tolist()]


def reshaped(node: Node) -> Any:
    """A Reshape's result, with its zeros and its -1 resolved, or None if not known."""
    x, requested = node.inputs[0], listed(node.inputs[1])
    if requested is None:
        return None
    dims = [x.shape[i] if n == 0 and not node["allowzero"] else n for i, n in enumerate(requested)]
    if -1 in dims:
        rest = product([dim for dim in dims if dim != -1])
        dims[dims.index(-1)] = x.size // rest if rest != 0 else 0
    sizes = product(dims), x.size
    if sizes[0] != sizes[1] and (is_static(sizes) or x.graph.guards.differ(*sizes)):
        raise ShapeError(f"Reshape cannot turn shape {x.shape} into {tuple(requested)}.")
    return dims


def slice_bounds(node: Node) -> dict[int, tuple[Dim, Dim]] | None:
    """Of a Slice in steps of 1, where it starts along each axis and how many it takes."""
    x, starts, stops = node.inputs[0], listed(node.inputs[1]), listed(node.inputs[2])
    axes = range(len(starts or ())) if node.input(3) is None else listed(node.input(3))
    steps = [1] if node.input(4) is None else listed(node.input(4))
    if None in (starts, stops, axes, steps) or {*steps} != {1}:
        return None
    if not len(starts) == len(stops) == len({*axes} & {*range(-x.rank, x.rank)}):
        return None
    guards, bounds = x.graph.guards, dict[int, tuple[Dim, Dim]]()
    for axis, *ends in zip(axes, starts, stops, strict=True):
        start, stop = (_clamped(end, x.shape[axis], guards) for end in ends)
        if start is None or stop is None or (ascends := guards.at_least(stop, start)) is None:
            return None
        bounds[axis % x.rank] = start, stop - start if ascends else 0
    return bounds


def _clamped(index: Dim, length: Dim, guards: Guards) -> Dim | None:
    if isinstance(index, int) and (index in OPEN_ENDS or index > _LONGEST):
        return length
    if (counts_up := guards.at_least(index, 0)) is None:
        return None
    inside, edge = (index, length) if counts_up else (index + length, 0)
    fits = guards.at_least(length, index) if counts_up else guards.at_least(inside, 0)
    return None if fits is None else inside if fits else edge


def _arithmetic(node: Node) -> PartialShape:
    if len(types := {x.dtype for x in node.inputs}) > 1:
        names = " and ".join(sorted(map(str, types)))
        raise ShapeError(f"{node.op} needs inputs of one type, not {names}.")
    return broadcast(*(x.shape for x in node.inputs))


def _unknown_lengths(shape: Tensor) -> PartialShape | None:
    return [None] * shape.size if isinstance(shape.size, int) else None


def _reshape(node: Node) -> PartialShape | None:
    dims = reshaped(node)
    return _unknown_lengths(node.inputs[1]) if dims is None else dims


def _expand(node: Node) -> PartialShape | None:
    x, shape = node.inputs
    if (dims := listed(shape)) is not None:
        return broadcast(x.shape, dims)
    return [None] * max(x.rank, shape.size) if isinstance(shape.size, int) else None


def _range(node: Node) -> PartialShape | None:
    start, stop, step = node.inputs
    counts_up = start.scalar == 0 and step.scalar == 1 and not stop.is_constant
    return listed(stop) if counts_up else None


def _slice(node: Node) -> PartialShape | None:
    x, starts, *_ = node.inputs
    if not is_static([*x.shape, *(listed(starts) or ()), *(listed(node.inputs[2]) or ())]) and (
        bounds := slice_bounds(node)
    ):
        return [bounds[axis][1] if axis in bounds else dim for axis, dim in enumerate(x.shape)]
    if all(given is None or given.is_constant for given in node.inputs[1:]):
        return None
    axes = list(range(starts.size)) if node.input(3) is None else listed(node.input(3))
    if axes is None:
        return None
    sliced = {axis % x.rank for axis in axes}
    return [None if axis in sliced else dim for axis, dim in enumerate(x.shape)]


def _concat(node: Node) -> PartialShape | None:
    axis = node["axis"] % node.inputs[0].rank
    rests = {(*x.shape[:axis], *x.shape[axis + 1 :]) for x in node.inputs}
    if len(rests) > 1:
        return None
    rest = rests.pop()
    return [*rest[:axis], sum(x.shape[axis] for x in node.inputs), *rest[axis:]]


def _split(node: Node, count: int) -> list[PartialShape] | None:
    shape, lengths = node.inputs[0].shape, listed(node.input(1))
    if lengths is None or len(lengths) != count or not -len(shape) <= node["axis"] < len(shape):
        return None
    axis = node["axis"] % len(shape)
    if is_static([*lengths, shape[axis]]) and (sum(lengths) != shape[axis] or min(lengths) < 0):
        raise ShapeError(f"Split cannot cut axis {axis} of shape {shape} into {tuple(lengths)}.")
    return [[*shape[:axis], length, *shape[axis + 1 :]] for length in lengths]


def _pad(node: Node) -> PartialShape | None:
    x, settings = node.inputs[0], (node.inputs[1], node.input(3))
    if settings[0].value is None or not (settings[1] is None or settings[1].is_constant):
        return None
    pads, axes = listed(settings[0]), listed(settings[1]) or range(x.rank)
    if is_static([*x.shape, *pads]) or len(pads) != 2 * len(axes):
        return None
    added = {axis % x.rank: pads[at] + pads[at + len(axes)] for at, axis in enumerate(axes)}
    return [dim + added.get(axis, 0) for axis, dim in enumerate(x.shape)]


def _tile(node: Node) -> PartialShape | None:
    shape, repeats = node.inputs[0].shape, listed(node.inputs[1])
    if repeats is None or len(repeats) != len(shape) or is_static([*shape, *repeats]):
        return None
    return [dim * n for dim, n in zip(shape, repeats, strict=True)]


def _transpose(node: Node) -> PartialShape | None:
    shape, order = node.inputs[0].shape, node["perm"] or ()
    return [shape[axis] for axis in order] if sorted(order) == [*range(len(shape))] else None


# Where ONNX's own inference is slow, or loses run-time lengths.
_OWN_SHAPES: dict[str, Callable[[Node], PartialShape | None]] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    "Concat": _concat,
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}


def _ask_onnx(node: Node, count: int) -> list[TensorType]:
    present = {f"in{i}": x for i, x in enumerate(node.inputs) if x is not None}
    guess = next((x.dtype for x in present.values()), np.dtype(np.float32))
    schema = schema_of(node.op, node.domain)
    if schema is None:
        return [(guess, None)] * count
    names = [f"in{i}" if x is not None else "" for i, x in enumerate(node.inputs)]
    proto = helper.make_node(node.op, names, [f"out{i}" for i in range(count)], domain=node.domain)
    proto.attribute.extend(
        write_attribute(node.op, node.domain, *a) for a in node.attributes.items()
    )
    sizes: dict[Size, str] = {}
    types = {name: type_proto(x, sizes) for name, x in present.items()}
    data = {
        name: numpy_helper.from_array(x.value)
        for name, x in present.items()
        if x.is_constant and x.value.size <= MAX_SHOWN
    }
    opsets = [helper.make_opsetid(node.domain, max(OPSET, schema.since_version))]
    try:
        found = shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=opsets, ir_version=IR_VERSION
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        given = ", ".join(f"{x.dtype} {x.known_shape}" for x in present.values())
        raise ShapeError(f"{node.op} cannot take {given}: {error}") from error
    by_name = {name: size for size, name in sizes.items()}
    return [read_type(found.get(name), by_name, guess) for name in proto.output]


def type_proto(tensor: Tensor, sizes: dict[Size, str]) -> onnx.TypeProto:
    dims = None
    if tensor.known_shape is not None:
        dims = [
            sizes.setdefault(dim, f"size{len(sizes)}") if isinstance(dim, Size) else dim
            for dim in tensor.known_shape
        ]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)


def read_type(proto: onnx.TypeProto | None, sizes: dict[str, Size], guess: np.dtype) -> TensorType:
    if proto is None or not proto.tensor_type.elem_type:
        return guess, None
    dtype = helper.tensor_dtype_to_np_dtype(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return dtype, None
    return dtype, [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else sizes.get(dim.dim_param)
        for dim in proto.tensor_type.shape.dim
    ]
