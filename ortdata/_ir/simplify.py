"""Local rewrites, applied as each node is added, that keep the graph as lean as one by hand.

A rewrite gives the tensor that stands for the node, or None to leave the node as it is.
"""

from collections.abc import Callable
from itertools import compress
from operator import not_
from typing import Any

import numpy as np
from onnx import helper

from ortdata._ir.encoded import decode_after_gather, decode_for_matmul
from ortdata._ir.folding import OPEN_ENDS
from ortdata._ir.inference import broadcast, listed, reshaped
from ortdata._ir.sizes import Dim, Size, is_static, product
from ortdata._ir.tensor import Node, Tensor

Rewrite = Callable[[Node], Tensor | None]
_REWRITES: dict[str, list[Rewrite]] = {}
_TO_THE_END = 2**63 - 1


def simplify(node: Node) -> Tensor | None:
    lacks_a_rank = any(x is not None and x.known_shape is None for x in node.inputs)
    if lacks_a_rank and node.op != "CastLike":
        return None
    for rewrite in _REWRITES.get(node.op, ()):
        if (result := rewrite(node)) is not None:
            return result
    return None


def _rewrites(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            _REWRITES.setdefault(op, []).append(rewrite)
        return rewrite

    return register


@_rewrites("Identity", "Concat", "Split", "Sum", "Max", "Min")
def _drop_copy(node: Node) -> Tensor | None:
    return node.inputs[0] if node.op == "Split" or len(node.inputs) == 1 else None


@_rewrites("Cast")
def _drop_cast_to_same_type(node: Node) -> Tensor | None:
    x = node.inputs[0]
    return x if helper.tensor_dtype_to_np_dtype(node["to"]) == x.dtype else None


@_rewrites("CastLike")
def _cast_directly(node: Node) -> Tensor:
    return node.inputs[0].cast(node.inputs[1].dtype)


@_rewrites("Shape")
def _use_known_shape(node: Node) -> Tensor:
    x = node.inputs[0]
    return x.graph.ints(x.shape[node["start"] : node["end"]])


@_rewrites("Size")
def _use_known_size(node: Node) -> Tensor:
    x = node.inputs[0]
    return x.graph.constant(x.size, np.int64)


@_rewrites("ConstantOfShape")
def _broadcast_lazily(node: Node) -> Tensor:
    shape = node.inputs[0]
    value = np.float32(0) if node["value"] is None else node["value"].reshape(())
    return shape.graph.constant(value).op("Expand", shape)


@_rewrites("Expand")
def _expand_once(node: Node) -> Tensor | None:
    x, dims = node.inputs[0], listed(node.inputs[1])
    if dims is None:
        return None
    shape: Any = tuple(broadcast(x.shape, dims))
    if shape == x.shape:
        return x
    inner = x.made_by("Expand")
    return inner.inputs[0].expand(shape) if inner and None not in shape else None


@_rewrites("Flatten")
def _flatten_by_reshape(node: Node) -> Tensor:
    x, axis = node.inputs[0], node["axis"]
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@_rewrites("Unsqueeze")
def _unsqueeze_by_reshape(node: Node) -> Tensor | None:
    x, axes = node.inputs[0], listed(node.inputs[1])
    if axes is None or not _reshapes_without_arithmetic(x):
        return None
    dims = list(x.shape)
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return x.reshape(dims)


@_rewrites("Squeeze")
def _no_axes_for_empty_ones(node: Node) -> Tensor | None:
    """The runtime takes both for every axis of length 1, and ONNX's inference does not."""
    return node.inputs[0].op("Squeeze") if listed(node.input(1)) == [] else None


@_rewrites("Squeeze")
def _state_axes_of_length_one(node: Node) -> Tensor | None:
    """Its rank depends on which dynamic dimensions are 1."""
    x = node.inputs[0]
    if node.input(1) is not None or is_static(x.shape):
        return None
    ones = [x.graph.guards.equal(dim, 1) for dim in x.shape]
    return None if None in ones else x.reshape([*compress(x.shape, map(not_, ones))])


@_rewrites("Range")
def _scalar_bounds(node: Node) -> Tensor | None:
    """Function bodies of the standard give it vectors of one element."""
    if not any(bound.rank for bound in node.inputs):
        return None
    return node.inputs[0].graph.op("Range", *(bound.reshape([]) for bound in node.inputs))


@_rewrites("Range")
def _count_from_zero(node: Node) -> Tensor | None:
    """The form whose length is known."""
    start, stop, step = node.inputs
    if (
        start.scalar == 0
        or step.scalar != 1
        or start.is_float
        or (start.is_constant and stop.is_constant)
    ):
        return None
    first, last, graph = listed(start), listed(stop), start.graph
    if first is None or last is None or not graph.guards.at_least(*last, *first):
        return None
    return graph.arange(last[0] - first[0], start.dtype) + start


@_rewrites("Squeeze")
def _squeeze_by_reshape(node: Node) -> Tensor | None:
    x, axes = node.inputs[0], listed(node.input(1))
    if axes is None or not _reshapes_without_arithmetic(x) or any(x.shape[a] != 1 for a in axes):
        return None
    dropped = {axis % x.rank for axis in axes}
    return x.reshape([dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def _reshapes_without_arithmetic(x: Tensor) -> bool:
    return sum(isinstance(dim, Size) for dim in x.shape) <= 1


@_rewrites("Reshape")
def _reshape_once(node: Node) -> Tensor | None:
    x, dims = node.inputs[0], reshaped(node)
    if dims is None:
        return None
    if tuple(dims) == x.shape:
        return x
    if inner := x.made_by("Reshape"):
        return inner.inputs[0].reshape(dims) if inner.inputs[0].known_shape is not None else None
    if (inner := x.made_by("Expand")) and inner.inputs[0].known_shape in ((), (1,)):
        return inner.inputs[0].reshape([]).expand(dims)
    return x.graph.add_node("Reshape", [x, x.graph.ints(_spell(x, dims))], _zeros(dims), [dims])[0]


def _zeros(dims: list[Any]) -> dict[str, int]:
    return {"allowzero": 1} if 0 in dims else {}


def _spell(x: Tensor, dims: list[Any]) -> list[Any]:
    """The shape as a constant where it can be: 0 copies a length, and -1 stands for one more."""
    if 0 in dims:
        return dims
    spelt = [
        0 if isinstance(dim, Size) and x.shape[axis : axis + 1] == (dim,) else dim
        for axis, dim in enumerate(dims)
    ]
    unknown = [axis for axis, dim in enumerate(spelt) if isinstance(dim, Size)]
    if len(unknown) == 1:
        spelt[unknown[0]] = -1
    return spelt


@_rewrites("Transpose")
def _transpose_once(node: Node) -> Tensor | None:
    x = node.inputs[0]
    order = node["perm"]
    if order is None:
        return x.transpose(*reversed(range(x.rank))) if x.rank else x
    if (inner := x.made_by("Transpose")) and inner["perm"]:
        return inner.inputs[0].transpose(*(inner["perm"][axis] for axis in order))
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x.reshape([x.shape[axis] for axis in order]) if moved == sorted(moved) else None


@_rewrites("Gather")
def _pick_before_transpose(node: Node) -> Tensor | None:
    """Attention moves the axis of query, key and value to the front only to pick them apart."""
    x, index = node.inputs
    moved = inner.inputs[0] if (inner := x.made_by("Reshape")) else x
    transpose = moved.made_by("Transpose")
    if not transpose or index.rank or moved.known_shape is None:
        return None
    axis, ours, theirs = node["axis"] % x.rank, _long_axes(x), _long_axes(moved)
    if axis not in ours or list(ours.values()) != list(theirs.values()):
        return None
    source = transpose["perm"][list(theirs)[list(ours).index(axis)]]
    rest = [each - (each > source) for each in transpose["perm"] if each != source]
    picked = transpose.inputs[0].op("Gather", index, axis=source).transpose(*rest)
    return picked.reshape([*x.shape[:axis], *x.shape[axis + 1 :]])


def _long_axes(x: Tensor) -> dict[int, Dim]:
    return {axis: dim for axis, dim in enumerate(x.shape) if dim != 1}


@_rewrites("ReduceSum", "ReduceMean")
def _drop_reduction_of_one(node: Node) -> Tensor | None:
    x, axes = node.inputs[0], listed(node.input(1))
    if not axes or any(x.shape[axis] != 1 for axis in axes):
        return None
    return x if node["keepdims"] else x.squeeze(*axes)


@_rewrites("Add", "Sub", "Mul", "Div")
def _broadcast_last(node: Node) -> Tensor | None:
    """Compute on what an Expand expands: the operator broadcasts by itself."""
    if not any(x.made_by("Expand") for x in node.inputs):
        return None
    shape: Any = broadcast(*(x.shape for x in node.inputs))
    if None in shape:
        return None
    a, b = (inner.inputs[0] if (inner := x.made_by("Expand")) else x for x in node.inputs)
    return a.op(node.op, b).expand(shape)


@_rewrites("Add", "Sub", "Mul", "Div", "Pow")
def _drop_neutral(node: Node) -> Tensor | None:
    a, b = node.inputs
    neutral = 0 if node.op in ("Add", "Sub") else 1
    if b.scalar == neutral and b.rank <= a.rank:
        return a
    commutes = node.op in ("Add", "Mul")
    return b if commutes and a.scalar == neutral and a.rank <= b.rank else None


@_rewrites("Div")
def _reciprocal(node: Node) -> Tensor | None:
    """onnxruntime 1.19 can crash as it fuses `1 / x` with a Mul that follows."""
    one, x = node.inputs
    return x.op("Reciprocal") if one.scalar == 1 and one.rank <= x.rank and x.is_float else None


@_rewrites("Pow")
def _square_by_product(node: Node) -> Tensor | None:
    base, power = node.inputs
    return base * base if power.scalar == 2 and power.rank <= base.rank else None


@_rewrites("Mul")
def _merge_scales(node: Node) -> Tensor | None:
    a, b = node.inputs
    if a.scalar is not None and b.scalar is None:
        return b * a
    inner = a.made_by("Mul")
    if not inner or not a.is_float or b.scalar is None or inner.inputs[1].scalar is None:
        return None
    # A mask's factor is the lowest float. Were that to overflow, its zeros would turn to NaN.
    merged = inner.inputs[1] * b
    return inner.inputs[0] * merged if 0 < abs(merged.scalar) < np.inf else None


@_rewrites("Add")
def _add_bias_before_reshape(node: Node) -> Tensor | None:
    """Keep a bias next to its Gemm, which can then take it in."""
    for x, bias in (node.inputs, node.inputs[::-1]):
        inner = x.made_by("Reshape")
        if inner and (flat := inner.inputs[0]).made_by("Gemm"):
            is_bias = bias.shape == x.shape[-1:] == flat.shape[-1:]
            if is_bias:
                return (flat + bias).reshape(x.shape)
    return None


@_rewrites("Add")
def _join_padded_parts(node: Node) -> Tensor | None:
    """The gradients of neighbouring slices, such as a query, a key and a value, in one Concat."""
    pads = [x.made_by("Pad") for x in node.inputs]
    if not all(pad and _adds_zeros_along_one_axis(pad) for pad in pads):
        return None
    for first, second in (pads, pads[::-1]):
        (before, _), (start, after) = listed(first.inputs[1]), listed(second.inputs[1])
        a, b, (axis,) = first.inputs[0], second.inputs[0], listed(first.inputs[3])
        aligned = first.inputs[3] is second.inputs[3] and first.output.shape == second.output.shape
        if aligned and before + a.shape[axis] == start:
            joined = node.inputs[0].graph.concat([*_parts(a, axis), *_parts(b, axis)], axis)
            return joined.op("Pad", [before, after], None, [axis])
    return None


def _adds_zeros_along_one_axis(pad: Node) -> bool:
    ends, axes = listed(pad.inputs[1]), listed(pad.input(3))
    is_plain = pad["mode"] == "constant" and pad.input(2) is None and axes and ends
    return bool(is_plain) and len(ends) == 2 and is_static(ends) and min(ends) >= 0


def _parts(x: Tensor, axis: int) -> list[Tensor]:
    inner = x.made_by("Concat")
    return inner.inputs if inner and inner["axis"] == axis else [x]


@_rewrites("Slice")
def _state_axes(node: Node) -> Tensor | None:
    """Where the axes are left out, a default session may overlook the steps."""
    x, starts, stops = node.inputs[:3]
    if node.input(3) is None and node.input(4) is not None and isinstance(starts.size, int):
        axes = x.graph.constant(range(starts.size), starts.dtype)
        return x.op("Slice", starts, stops, axes, node.inputs[4])
    return None


@_rewrites("Slice")
def _backwards_to_the_first(node: Node) -> Tensor | None:
    """ONNX's inference takes an open end of a backward slice for an empty one."""
    stops, steps = listed(node.inputs[2]), listed(node.input(4))
    if stops is None or steps is None or not is_static([*stops, *steps]):
        return None
    lowest = np.iinfo(node.inputs[2].dtype).min
    ends = [
        lowest if n in OPEN_ENDS and step < 0 else n for n, step in zip(stops, steps, strict=True)
    ]
    if ends == stops:
        return None
    x, starts, given, *rest = node.inputs
    return x.op("Slice", starts, x.graph.constant(ends, given.dtype), *rest)


@_rewrites("Slice")
def _drop_slice_of_everything(node: Node) -> Tensor | None:
    """Exporters write `x[:, :n]` even where n is the length, which would then be unknown."""
    x, starts, stops = node.inputs[0], listed(node.inputs[1]), listed(node.inputs[2])
    axes, steps = listed(node.input(3)), [1] if node.input(4) is None else listed(node.input(4))
    if None in (starts, stops, axes, steps) or {*starts} != {0} or {*steps} != {1}:
        return None
    pairs = zip(stops, axes, strict=True)
    return x if all(stop in (x.shape[axis], _TO_THE_END) for stop, axis in pairs) else None


@_rewrites("Pad")
def _drop_empty_padding(node: Node) -> Tensor | None:
    pads = listed(node.inputs[1])
    return node.inputs[0] if pads is not None and all(n == 0 for n in pads) else None


@_rewrites("MatMul")
def _matrices_for_vectors(node: Node) -> Tensor | None:
    """A default session fuses a Transpose wrongly into a matmul with a vector."""
    a, b = node.inputs
    if b.rank == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    return (a.unsqueeze(0) @ b).squeeze(-2) if a.rank == 1 else None


@_rewrites("MatMul")
def _gemm_for_matrix(node: Node) -> Tensor | None:
    a, b = node.inputs
    if b.rank != 2 or a.rank < 2 or not a.is_float or not is_static(b.shape):
        return None
    rows = a.reshape([product(a.shape[:-1]), a.shape[-1]])
    return rows.op("Gemm", b).reshape([*a.shape[:-1], b.shape[1]])


@_rewrites("Gemm")
def _absorb_transposes(node: Node) -> Tensor | None:
    for index, flag in enumerate(("transA", "transB")):
        if inner := node.inputs[index].made_by("Transpose"):
            inputs = [*node.inputs[:index], inner.inputs[0], *node.inputs[index + 1 :]]
            return inputs[0].op("Gemm", *inputs[1:], **{**node.attributes, flag: 1 - node[flag]})
    return None


_rewrites("Gemm", "MatMul")(decode_for_matmul)
_rewrites("Gather")(decode_after_gather)
