"""Rounding to integer levels and back, with the straight-through estimator as its gradient.

A quantized tensor keeps its integer type, through which no gradient flows. It also remembers the
same levels as floats, and whatever dequantizes it reads those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from ortdata._autodiff.rules.table import (
    Call,
    Gradients,
    UnsupportedOperatorError,
    lowering,
)
from ortdata._ir import RUNTIME_DOMAIN, Codes, Dim, Encoding, Kind, Node, Tensor, recursive


def straight_through(value: Tensor, x: Tensor) -> Tensor:
    """The value, with the gradient of x."""
    return x.graph.alias(value, [x], lambda _, grad: (grad,), x.shape)


def holding(integers: Tensor, as_floats: Tensor) -> Tensor:
    """The integers, for which `levels` gives these floats."""
    return integers.graph.alias(integers, [as_floats], _holds, as_floats.shape)


def _holds(node: Node, grad: Tensor) -> Gradients:
    return (grad,)


@recursive
def levels(q: Tensor) -> Tensor:
    """A quantized tensor's elements as floats, with the gradient of what was quantized."""
    node = q.node
    if node is None or not _is_traced(q):
        return q.cast(np.float32)
    if node.rule is _holds:
        return node.inputs[0]
    if node.forward is not None:
        return levels(node.inputs[0]).assuming(q.shape)
    inputs = [levels(x) if x is not None and x.dtype == q.dtype else x for x in node.inputs]
    # These do the same to levels whatever their type.
    if node.operator.kind in Kind.MOVEMENT or node.operator.picks or node.op == "Resize":
        outputs = q.graph.ops(node.op, len(node.outputs), *inputs, **node.attributes)
        return outputs[node.outputs.index(q)].assuming(q.shape)

    def refuse(*_: object) -> Gradients:
        raise UnsupportedOperatorError.listing([f"{node.op} of {q.dtype}"])

    return q.graph.alias(q.cast(np.float32), [x for x in inputs if x is not None], refuse)


@recursive
def _is_traced(q: Tensor) -> bool:
    """Whether q, or a tensor of its type that it is made from, remembers its levels."""
    if (node := q.node) is None or q.dtype in (np.float32, np.float64):
        return False
    alike = (x for x in node.inputs if x is not None and x.dtype == q.dtype)
    return node.rule is _holds or any(map(_is_traced, alike))


def quantized(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: np.dtype,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    exact = x / _spread(scale, x.shape, axis, block_size).detach()
    every = (
        np.array([np.iinfo(dtype).min, np.iinfo(dtype).max])
        if dtype.kind in "iu"
        else _values(dtype)
    )
    low, high = (float(limit(every[np.isfinite(every)])) for limit in (np.min, np.max))
    if "int" in dtype.name:
        rounded = exact.op("Round")
        if zero is not None:
            rounded = rounded + _spread(zero.cast(x.dtype), x.shape, axis, block_size)
        as_floats = straight_through(rounded, exact).op("Clip", low, high)
    else:
        clipped = exact.op("Clip", low, high)
        as_floats = straight_through(clipped.cast(dtype).cast(x.dtype), clipped)
    return holding(as_floats.cast(dtype), as_floats)


def dequantized(
    q: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    axis: int = 1,
    block_size: int = 0,
    only: tuple[Tensor, int] | None = None,
) -> Tensor:
    """`(q - zero) * scale`, which stays encoded if it is a weight.

    `only` has the indices and the axis of a Gather, which comes first if it can.
    """
    dtype = q.dtype

    def as_floats(x: Tensor) -> Tensor:
        return levels(x) if x.dtype == dtype else _looked_up(x, dtype)

    def decode(q: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        x = as_floats(q)
        if zero is not None:
            x = x - _spread(as_floats(zero), q.shape, axis, block_size).detach()
        return x if scale is None else x * _spread(scale, q.shape, axis, block_size).detach()

    if zero is not None and zero.value is not None and not zero.value.any():
        zero = None
    parts: list[Any] = [_as_bytes(q), scale, _as_bytes(zero)]
    if only is None:
        is_elementwise = all(x is None or x.size == 1 for x in parts[1:])
        codes = _codes(q, scale, zero, axis, block_size)
        return Encoding(decode, parts, is_elementwise, codes).decoded()
    indices, along = only
    if along == axis:
        return decode(*parts).op("Gather", indices, axis=along)
    flat = indices.reshape([indices.size])
    parts = [
        x if x is None or x.shape[along] == 1 else x.op("Gather", flat, axis=along) for x in parts
    ]
    return decode(*parts).reshape([*q.shape[:along], *indices.shape, *q.shape[along + 1 :]])


def _codes(
    q: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int, block_size: int
) -> Codes | None:
    given = [x for x in (q, scale, zero) if x is not None]
    if not (q.graph.has_own_kernels and all(x.is_constant for x in given) and q.rank == 2):
        return None
    shape: Any = q.shape

    def on_grid(x: Any, default: int) -> np.ndarray:
        array = np.asarray(default if x is None else x.value, np.float32)
        return array if array.ndim == 2 else np.moveaxis(array.reshape(1, -1), 1, axis)

    scales, zeros = on_grid(scale, 1), on_grid(zero, 0)
    grid = np.broadcast_shapes(scales.shape, zeros.shape)
    block = [whole if count == 1 else 1 for whole, count in zip(shape, grid, strict=True)]
    if block_size and grid[axis] > 1:
        block[axis] = block_size
    return Codes.of(q, np.broadcast_to(scales, grid).copy(), zeros, (block[0], block[1]))


def _as_bytes(x: Tensor | None) -> Tensor | None:
    """The runtime cannot bind the types that numpy lacks, such as int4 and float8."""
    if x is None or x.value is None or x.dtype.isbuiltin == 1 or x.dtype.itemsize > 1:
        return x
    return x.graph.constant(x.value.view(np.uint8))


def _values(dtype: np.dtype) -> np.ndarray:
    """What each byte means in a type of 8 bits or fewer."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def _looked_up(codes: Tensor, dtype: np.dtype) -> Tensor:
    table = codes.graph.constant(_values(dtype))
    places = codes.cast(np.int32).reshape([codes.size])
    return table.op("GatherElements", places).reshape(codes.shape)


def _spread(x: Tensor, shape: Sequence[Dim], axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole, for each slice or for each block, to broadcast."""
    if x.size == 1:
        return x.reshape([])
    axis %= len(shape)
    if block_size:
        return x.op("Gather", x.graph.arange(shape[axis]) / block_size, axis=axis)
    return x.reshape([x.size, *[1] * (len(shape) - axis - 1)]) if x.rank == 1 else x


@lowering("QuantizeLinear", differentiable=(0,))
@lowering("QuantizeLinear", domain=RUNTIME_DOMAIN, differentiable=(0,))
def _quantize(call: Call) -> list[Tensor]:
    (x, scale), zero = call.inputs[:2], call.input(2)
    stated = helper.tensor_dtype_to_np_dtype(call["output_dtype"] or 2)
    dtype = stated if zero is None else zero.dtype
    return [quantized(x.cast(scale.dtype), scale, zero, dtype, *_granularity(call))]


@lowering("DequantizeLinear", differentiable=(0,))
@lowering("DequantizeLinear", domain=RUNTIME_DOMAIN, differentiable=(0,))
def _dequantize(call: Call) -> list[Tensor]:
    return [dequantized(call.inputs[0], call.inputs[1], call.input(2), *_granularity(call))]


def _granularity(call: Call) -> tuple[int, int]:
    return call.attributes.get("axis", 1), call["block_size"] or 0


@lowering("DynamicQuantizeLinear", differentiable=(0,))
def _dynamic_quantize(call: Call) -> list[Tensor]:
    return dynamically_quantized(call.inputs[0])


def dynamically_quantized(x: Tensor) -> list[Tensor]:
    """The levels, scale and zero point. The last two count as constants."""
    types = [(np.dtype(np.uint8), x.shape), (x.dtype, ()), (np.dtype(np.uint8), ())]
    q, scale, zero = x.graph.add_node("DynamicQuantizeLinear", [x], {}, types=types)
    scale = scale.detach()
    return [holding(q, straight_through(q.cast(x.dtype), x / scale)), scale, zero.detach()]


@lowering("Cast")
def _cast(call: Call) -> list[Tensor] | None:
    """An integer matmul's result is cast, and then scaled."""
    x, dtype = call.inputs[0], helper.tensor_dtype_to_np_dtype(call["to"])
    return [levels(x).cast(dtype)] if dtype.kind == "f" and _is_traced(x) else None
