"""Layers that compute on 8-bit levels: what `quantize_dynamic` and `quantize_static` write.

Each has the value that the file gives, and the gradient of the float layer that it stands for.
"""

import numpy as np

from ortdata._autodiff.rules.fused import embedded, own_attributes, plus
from ortdata._autodiff.rules.fused_attention import self_attention
from ortdata._autodiff.rules.levels import (
    dequantized,
    dynamically_quantized,
    holding,
    levels,
    quantized,
    straight_through,
)
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import RUNTIME_DOMAIN, Tensor, product


def _integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    smooth = dequantized(a, None, a_zero, -2) @ dequantized(b, None, b_zero, -1)
    return _exactly("MatMulInteger", [a, b, a_zero, b_zero], {}, smooth)


def _exactly(op: str, inputs: list[Tensor | None], attributes: dict, smooth: Tensor) -> Tensor:
    types = [(np.dtype(np.int32), smooth.shape)]
    (sums,) = smooth.graph.add_node(op, inputs, attributes, types=types)
    return holding(sums, straight_through(sums.cast(np.float32), smooth))


@lowering("MatMulInteger", differentiable=(0, 1))
def _matmul_integer(call: Call) -> list[Tensor]:
    return [_integer_matmul(call.inputs[0], call.inputs[1], call.input(2), call.input(3))]


@lowering("ConvInteger", differentiable=(0, 1))
def _conv_integer(call: Call) -> list[Tensor]:
    x, w = (dequantized(call.inputs[side], None, call.input(side + 2), 0) for side in (0, 1))
    smooth = call.standard("Conv", x, w, **call.attributes)
    return [_exactly(call.op, call.inputs, call.attributes, smooth)]


@lowering("MatMulIntegerToFloat", domain=RUNTIME_DOMAIN, differentiable=(0, 1, 6))
def _matmul_integer_to_float(call: Call) -> list[Tensor]:
    a, b, a_scale, b_scale = call.inputs[:4]
    sums = levels(_integer_matmul(a, b, call.input(4), call.input(5)))
    return [plus(sums * (a_scale * b_scale).detach(), call.input(6))]


@lowering("DynamicQuantizeMatMul", domain=RUNTIME_DOMAIN, differentiable=(0, 4))
def _dynamic_quantize_matmul(call: Call) -> list[Tensor]:
    a, a_scale, a_zero = dynamically_quantized(call.inputs[0])
    sums = levels(_integer_matmul(a, call.inputs[1], a_zero, call.input(3)))
    return [plus(sums * (a_scale * call.inputs[2]), call.input(4))]


@lowering("QAttention", domain=RUNTIME_DOMAIN, differentiable=(0, 2, 8))
def _attention(call: Call) -> list[Tensor]:
    x, weight, bias, x_scale, weight_scale = call.inputs[:5]
    sums = levels(_integer_matmul(x, weight, call.input(6), call.input(7)))
    projected = sums * (x_scale * weight_scale).detach() + bias
    return self_attention(call, projected, call.input(5), call.input(8), None)


@lowering("QEmbedLayerNormalization", domain=RUNTIME_DOMAIN, differentiable=())
def _embed_layer_normalization(call: Call) -> list[Tensor]:
    parts = zip(call.inputs[2:7], call.inputs[8:13], call.inputs[13:18], strict=True)
    weights = [None if q is None else dequantized(q, scale, zero) for q, scale, zero in parts]
    return embedded(call, [*call.inputs[:2], *weights, call.input(7), None])


@lowering("DynamicQuantizeLSTM", domain=RUNTIME_DOMAIN, differentiable=(0, 3, 5, 6, 7))
def _lstm(call: Call) -> list[Tensor]:
    def weight(q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (x.reshape([x.shape[0], 1, -1]) for x in (scale, zero))
        return dequantized(q, scale, zero).transpose(0, 2, 1)

    x, w, r, *rest = call.inputs
    inputs = [x, weight(w, *rest[5:7]), weight(r, *rest[7:9]), *rest[:5]]
    assert call.replay is not None
    smooth = call.replay("LSTM", inputs, call.attributes, 3)
    types = [(y.dtype, y.shape) for y in smooth]
    exact = call.graph.add_node(
        call.op, call.inputs, call.attributes, types=types, domain=RUNTIME_DOMAIN
    )
    return list(map(straight_through, exact, smooth))


def _operand(call: Call, first: int, axis: int = 0) -> Tensor:
    """The levels at this place, dequantized by the scale and zero point that follow them."""
    return dequantized(call.inputs[first], call.inputs[first + 1], call.input(first + 2), axis)


def _result(call: Call, y: Tensor, first: int, like: int = 0) -> list[Tensor]:
    """y, quantized by the scale at this place and the zero point that follows it."""
    zero = call.input(first + 1)
    dtype = call.inputs[like].dtype if zero is None else zero.dtype
    return [quantized(y, call.inputs[first], zero, dtype)]


def _bias(call: Call, place: int) -> Tensor | None:
    bias = call.input(place)
    return None if bias is None else bias.cast(np.float32) * (call.inputs[1] * call.inputs[4])


@lowering("QLinearMatMul", differentiable=(0, 3))
def _linear_matmul(call: Call) -> list[Tensor]:
    return _result(call, _operand(call, 0, -2) @ _operand(call, 3, -1), 6)


@lowering("QGemm", domain=RUNTIME_DOMAIN, differentiable=(0, 3))
def _linear_gemm(call: Call) -> list[Tensor]:
    a, b = _operand(call, 0), _operand(call, 3, 0 if call["transB"] else 1)
    y = plus(a.op("Gemm", b, transA=call["transA"], transB=call["transB"]), _bias(call, 6))
    y = y * call.attributes.get("alpha", 1.0)
    return [y] if call.input(7) is None else _result(call, y, 7)


@lowering("QLinearConv", differentiable=(0, 3))
@lowering("QLinearConv", domain=RUNTIME_DOMAIN, differentiable=(0, 3))
def _linear_conv(call: Call) -> list[Tensor]:
    inputs = _channels_first(call), _operand(call, 3), _bias(call, 8)
    y = call.standard("Conv", *inputs, **own_attributes(call, "Conv"))
    return _result(call, _channels_back(call, y), 6)


@lowering("QLinearAdd", "QLinearMul", domain=RUNTIME_DOMAIN, differentiable=(0, 3))
def _linear_arithmetic(call: Call) -> list[Tensor]:
    return _result(call, _operand(call, 0).op(call.op[-3:], _operand(call, 3)), 6)


@lowering(
    *(f"QLinear{op}" for op in ["AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"]),
    domain=RUNTIME_DOMAIN,
    differentiable=(0,),
)
def _linear_unary(call: Call) -> list[Tensor]:
    op = call.op.removeprefix("QLinear")
    y = call.standard(op, _channels_first(call), **own_attributes(call, op))
    return _result(call, _channels_back(call, y), 3)


@lowering("QLinearSoftmax", domain=RUNTIME_DOMAIN, differentiable=(0,))
def _linear_softmax(call: Call) -> list[Tensor]:
    x, axis = _operand(call, 0), call.attributes.get("axis", -1)
    if call["opset"] >= 13:
        return _result(call, x.op("Softmax", axis=axis), 3)
    rows = x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])
    return _result(call, rows.op("Softmax").reshape(x.shape), 3)


@lowering("QLinearConcat", domain=RUNTIME_DOMAIN, differentiable=range(2, 2**16, 3))
def _linear_concat(call: Call) -> list[Tensor]:
    parts = [_operand(call, first) for first in range(2, len(call.inputs), 3)]
    return _result(call, call.graph.concat(parts, call["axis"]), 0, like=2)


@lowering("QLinearWhere", domain=RUNTIME_DOMAIN, differentiable=(1, 4))
def _linear_where(call: Call) -> list[Tensor]:
    return _result(call, call.inputs[0].where(_operand(call, 1), _operand(call, 4)), 7, like=1)


def _channels_first(call: Call) -> Tensor:
    x = _operand(call, 0)
    return x.transpose(0, x.rank - 1, *range(1, x.rank - 1)) if call["channels_last"] else x


def _channels_back(call: Call, y: Tensor) -> Tensor:
    return y.transpose(0, *range(2, y.rank), 1) if call["channels_last"] else y
