"""Takes apart the nodes whose matmul has no floats beside it for an adapter to join."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper

from ortdata._ir import RUNTIME_DOMAIN
from ortdata._onnx.model import attribute, input_at

Nodes = Iterator[onnx.NodeProto]


def exposed(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Nodes that compute the same, among which the matmul is one of its own."""
    return list(expose(node, opset)) if (expose := _exposer(node)) else [node]


def _exposer(node: onnx.NodeProto) -> Callable[[onnx.NodeProto, int], Nodes] | None:
    kind = node.domain, node.op_type
    if kind == (RUNTIME_DOMAIN, "QAttention") and not any([*node.input[8:], *node.output[1:]]):
        return _quantized_attention
    if kind == (RUNTIME_DOMAIN, "Attention") and not any([input_at(node, 4), *node.output[1:]]):
        is_even = len(set(attribute(node, "qkv_hidden_sizes") or ())) < 2
        return _attention if is_even and not attribute(node, "do_rotary") else None
    return _matmul if kind in (("", "QLinearMatMul"), (RUNTIME_DOMAIN, "QGemm")) else None


def _attention(node: onnx.NodeProto, opset: int) -> Nodes:
    yield _node("MatMul", node.input[:2], [f"{node.output[0]}:qkv"])
    yield from _by_heads(node, opset, *(input_at(node, place) for place in (2, 3, 5)))


def _quantized_attention(node: onnx.NodeProto, opset: int) -> Nodes:
    x, weight, bias, x_scale, weight_scale, mask, *zeros = (input_at(node, i) for i in range(8))
    inputs = [x, weight, x_scale, weight_scale, *zeros, bias]
    yield _node("MatMulIntegerToFloat", inputs, [f"{node.output[0]}:qkv"], domain=RUNTIME_DOMAIN)
    yield from _by_heads(node, opset, "", mask)


def _by_heads(node: onnx.NodeProto, opset: int, *bias_and_masks: str) -> Nodes:
    joined, *parts = (f"{node.output[0]}:{part}" for part in ("qkv", "query", "key", "value"))
    yield _node("Split", [joined], parts, axis=2, num_outputs=3 if opset >= 18 else None)
    names = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    settings = {name: attribute(node, name) for name in names}
    inputs = [*parts, *bias_and_masks]
    yield _node("MultiHeadAttention", inputs, node.output[:1], domain=RUNTIME_DOMAIN, **settings)


def _matmul(node: onnx.NodeProto, opset: int) -> Nodes:
    """As the QDQ format writes it."""
    a, b, sums, bias, unit, y = (f"{node.output[0]}:{index}" for index in range(6))
    is_gemm, alpha = node.op_type == "QGemm", attribute(node, "alpha") or 1.0
    axis = (0 if attribute(node, "transB") else -1) if opset >= 13 else None
    grid = [name for name in node.input[6 + is_gemm :] if name]
    y = y if grid else node.output[0]
    yield _node("DequantizeLinear", node.input[:3], [a])
    yield _node("DequantizeLinear", node.input[3:6], [b], axis=axis)
    if is_gemm and input_at(node, 6):
        yield _node("Cast", [node.input[6]], [sums], to=TensorProto.FLOAT)
        yield _node("Mul", [node.input[1], node.input[4]], [unit])
        yield _node("Mul", [sums, unit], [bias])
    if is_gemm:
        settings = {name: attribute(node, name) for name in ("transA", "transB")}
        inputs = [a, b, bias] if input_at(node, 6) else [a, b]
        yield _node("Gemm", inputs, [y], alpha=alpha, beta=alpha, **settings)
    else:
        yield _node("MatMul", [a, b], [y])
    if grid:
        yield _node("QuantizeLinear", [y, *grid], node.output)


def _node(op: str, inputs: Iterable[str], outputs: Any, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op, list(inputs), list(outputs), f"{outputs[0]}:{op}", **attributes)
