"""Takes apart the quantized nodes whose product has no floats beside it for an adapter to join."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import onnx
from onnx import TensorProto, helper

from ortdata._builder import OPSET, RUNTIME_DOMAIN
from ortdata._model import (
    Model,
    attribute,
    copy_of,
    input_at,
    opset_of,
    replace_all,
)

Nodes = Iterator[onnx.NodeProto]


def with_products_exposed(model: Model) -> Model:
    """The same computation, in the file and as it is traced."""
    if not any(map(_exposer, model.nodes)):
        return model
    skeleton = copy_of(model.skeleton)
    replace_all(skeleton.graph.node, _exposed(model.skeleton.graph.node, opset_of(skeleton)))
    return replace(model, skeleton=skeleton, nodes=list(_exposed(model.nodes, OPSET)))


def _exposed(nodes: Iterable[onnx.NodeProto], opset: int) -> Nodes:
    for node in nodes:
        yield from expose(node, opset) if (expose := _exposer(node)) else [node]


def _exposer(node: onnx.NodeProto) -> Callable[[onnx.NodeProto, int], Nodes] | None:
    kind = node.domain, node.op_type
    if kind == (RUNTIME_DOMAIN, "QAttention") and not any([*node.input[8:], *node.output[1:]]):
        return _attention
    return _product if kind in (("", "QLinearMatMul"), (RUNTIME_DOMAIN, "QGemm")) else None


def _attention(node: onnx.NodeProto, opset: int) -> Nodes:
    x, weight, bias, x_scale, weight_scale, mask, *zeros = (input_at(node, i) for i in range(8))
    joined, *parts = (f"{node.output[0]}:{part}" for part in ("qkv", "query", "key", "value"))
    inputs = [x, weight, x_scale, weight_scale, *zeros, bias]
    yield _node("MatMulIntegerToFloat", inputs, [joined], domain=RUNTIME_DOMAIN)
    yield _node("Split", [joined], parts, axis=2, num_outputs=3 if opset >= 18 else None)
    names = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    settings = {name: attribute(node, name) for name in names}
    inputs = [*parts, "", mask]
    yield _node("MultiHeadAttention", inputs, node.output[:1], domain=RUNTIME_DOMAIN, **settings)


def _product(node: onnx.NodeProto, opset: int) -> Nodes:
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
