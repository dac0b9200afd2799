"""Weights of a few bits each, packed into bytes, with a scale for each block of them."""

from typing import Any

import numpy as np

from ortdata._autodiff.rules.fused import plus
from ortdata._autodiff.rules.levels import dequantized
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import RUNTIME_DOMAIN, Codes, Dim, Encoding, Tensor, local, product, same_gradient

# MatMulNBits's `accuracy_level` at which the runtime rounds the activations to int8.
_INT8_ACTIVATIONS = 4
# Bounds the floats that exist at once: the head of a language model has a billion bytes of them.
_MAX_DECODED = 2**23
# What each code of bitsandbytes stands for, by `quant_type`: FP4, then NF4.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_CODEBOOKS = np.concatenate([_FP4, -_FP4]), np.array(_NF4)


@lowering("MatMulNBits", domain=RUNTIME_DOMAIN, differentiable=(0, 5))
def _matmul_n_bits(call: Call) -> list[Tensor] | None:
    """Decoded in standard operators, which is faster than the runtime's own way with an input.

    Putting a byte's elements back side by side would cost more than the rest. So a row of the
    weight holds every byte's first element, then every second one, and x is put in that order.
    """
    if call.input(4) is not None or call["weight_prepacked"] or call.inputs[1].size == 0:
        return None
    x, bits, block = call.inputs[0], call.attributes.get("bits", 4), call["block_size"]
    outputs, blocks, per_byte = call["N"], -(-call["K"] // block), 8 // bits
    count, width = product(x.shape[:-1]), blocks * block
    rows = x.reshape([count, call["K"]]).op("Pad", [0, width - call["K"]], None, [1])
    if call["accuracy_level"] == _INT8_ACTIVATIONS:
        rows = _rounded_to_int8(rows, block)
    if (weight := _for_kernels(call, bits, blocks)) is not None:
        y = call.standard("Gemm", rows, weight, transB=1)
        return [plus(y, call.input(5)).reshape([*x.shape[:-1], outputs])]
    rows = rows.reshape([count, width // per_byte, per_byte]).swap_last_axes()
    shifts = 2 ** np.arange(0, 8, bits).reshape(per_byte, 1)

    def decode(packed: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        outputs = packed.shape[0]
        # Each element stays where it is in its byte, and its scale makes up for that.
        planes = packed.reshape([outputs, 1, -1]).op("BitwiseAnd", (2**bits - 1) * shifts)
        scales = scales.reshape([outputs, 1, blocks])
        if zeros is None:
            zeros = call.graph.constant(2 ** (bits - 1), np.uint8)
        else:
            zeros = zeros.reshape([outputs, 1, -1])
            zeros = zeros if zeros.is_float else _unpacked(zeros, bits, blocks)
        pieces = planes.reshape([outputs * per_byte * blocks, block // per_byte])
        inputs = [pieces, (scales * (1 / shifts)).reshape([-1])]
        if is_whole := not zeros.is_float:
            moved = (zeros.cast(np.int32) * shifts).cast(np.uint8)
            inputs.append(moved.expand([outputs, per_byte, blocks]).reshape([-1]))
        weight = call.graph.op("DequantizeLinear", *inputs, axis=0)
        if not is_whole:
            weight = weight.reshape([outputs, per_byte, blocks, -1]) - (zeros * scales).unsqueeze(3)
        return weight.reshape([outputs, width])

    rows = rows.reshape([count, width])
    parts = _in_bands([call.inputs[1], call.inputs[2], call.input(3)], outputs, width)
    weights = (Encoding(decode, part).decoded() for part in parts)
    y = call.graph.concat([call.standard("Gemm", rows, w, transB=1) for w in weights], 1)
    return [plus(y, call.input(5)).reshape([*x.shape[:-1], outputs])]


def _for_kernels(call: Call, bits: int, blocks: int) -> Tensor | None:
    """The whole weight in its own order, if the back end's matmul can decode it."""
    graph, outputs, block = call.graph, call["N"], call["block_size"]
    parts: list[Any] = [call.inputs[1], call.inputs[2], call.input(3)]
    if not graph.has_own_kernels or not all(x is None or x.is_constant for x in parts):
        return None
    arrays: list[Any] = [x if x is None else x.value.reshape(outputs, -1) for x in parts]
    packed, scales, zeros = arrays
    if zeros is None:
        zeros = np.array([[2 ** (bits - 1)]])
    elif zeros.dtype == np.uint8:
        spread = zeros[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        zeros = spread.reshape(outputs, -1)[:, :blocks]
    integers = graph.constant(packed)
    if (codes := Codes.of(integers, scales, zeros, (1, block), bits)) is None:
        return None

    def decode(integers: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        q = _unpacked(integers, bits, blocks * block).cast(np.float32)
        centred = q.reshape([outputs, blocks, block]) - zeros.unsqueeze(2)
        return (centred * scales.unsqueeze(2)).reshape([outputs, blocks * block])

    return Encoding(decode, [integers, *codes.tensors[1:]], codes=codes).decoded()


@lowering("MatMulBnb4", domain=RUNTIME_DOMAIN, differentiable=(0,))
def _matmul_bnb4(call: Call) -> list[Tensor]:
    """The weight is flat: a byte holds two codes, the first in its high bits."""
    x, shape, block = call.inputs[0], [call["N"], call["K"]], call["block_size"]
    pairs = _CODEBOOKS[call["quant_type"]][np.stack(np.divmod(np.arange(256), 16), 1)]
    table, size = call.graph.constant(pairs, x.dtype), shape[0] * shape[1]

    def decode(packed: Tensor, largest: Tensor) -> Tensor:
        codes = packed.reshape([-1]).op("Pad", [0, -packed.shape[0] % (block // 2)])
        blocks = table.op("Gather", codes.cast(np.int32)).reshape([-1, block]) * largest
        return blocks.reshape([-1]).slice(0, 0, size).reshape(shape)

    weight = Encoding(decode, [part.reshape([-1, 1]) for part in call.inputs[1:3]]).decoded()
    rows, is_flipped = x.reshape([product(x.shape[:-1]), x.shape[-1]]), call["transB"] != 0
    y = call.standard("Gemm", rows, weight, transB=int(is_flipped))
    return [y.reshape([*x.shape[:-1], y.shape[1]])]


def _in_bands(parts: list[Any], outputs: int, width: int) -> list[list[Any]]:
    """The parts of a weight as matrices, in bands of rows that are small enough to decode."""
    if not all(x is None or x.is_constant for x in parts):
        return [[x if x is None else x.reshape([outputs, -1]) for x in parts]]
    graph, height = parts[0].graph, max(1, _MAX_DECODED // width)
    arrays = [x if x is None else x.value.reshape(outputs, -1) for x in parts]
    return [
        [x if x is None else graph.constant(x[top : top + height]) for x in arrays]
        for top in range(0, outputs, height)
    ]


@local(lambda *_: [-1])
def _rounded_to_int8(x: Tensor, block: int) -> Tensor:
    """Each block of the last axis, in 255 even steps. The gradient passes straight through."""
    blocks = x.reshape([product(x.shape[:-1]) * (x.shape[-1] // block), block])
    largest = abs(blocks).reduce("ReduceMax", 1, keepdims=True).maximum(1e-30)
    rounded = ((blocks * (127 / largest)).op("Round") * (largest / 127)).reshape(x.shape)
    return x.graph.composite("RoundToInt8", [x], {"block": block}, [rounded], same_gradient)[0]


def _unpacked(packed: Tensor, bits: int, length: Dim) -> Tensor:
    """The first so many elements along the last axis, lowest bits first."""
    shifts = packed.graph.constant(np.arange(0, 8, bits), np.uint8)
    spread = packed.unsqueeze(-1).op("BitShift", shifts, direction="RIGHT")
    whole = spread.op("BitwiseAnd", 2**bits - 1)
    return whole.reshape([*packed.shape[:-1], packed.shape[-1] * (8 // bits)]).slice(-1, 0, length)


@lowering("GatherBlockQuantized", domain=RUNTIME_DOMAIN, differentiable=())
def _gather_block_quantized(call: Call) -> list[Tensor] | None:
    table, indices, scales = call.inputs[:3]
    axis, quantized_axis = (
        call.attributes.get(name, default) % table.rank
        for name, default in (("gather_axis", 0), ("quantize_axis", 1))
    )
    block = call.attributes.get("block_size", 128) or table.shape[quantized_axis]
    if table.dtype != np.uint8:
        return [dequantized(table, scales, call.input(3), quantized_axis, block, (indices, axis))]
    bits, zeros = call.attributes.get("bits", 4), call.input(3)
    q, scales = (x.op("Gather", indices) for x in (table, scales))
    q = _unpacked(q, bits, table.shape[-1] * (8 // bits))
    if zeros is None:
        zeros = call.graph.constant(2 ** (bits - 1), np.uint8)
    else:
        zeros = _unpacked(zeros.op("Gather", indices), bits, scales.shape[-1])
    return [dequantized(q, scales, zeros, quantized_axis - table.rank, block)]
