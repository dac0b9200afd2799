"""Takes apart the nodes whose matmul has no floats beside it for an adapter to join."""

import onnx
from onnx import TensorProto, helper

from ortdata._ir import RUNTIME_DOMAIN
from ortdata._onnx.model import NodeWriter, attribute, input_at


def exposed(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Nodes that compute the same, among which the matmul is one of its own."""
    new, kind = NodeWriter(f"{node.output[0]}:"), (node.domain, node.op_type)
    if kind == (RUNTIME_DOMAIN, "QAttention") and not any([*node.input[8:], *node.output[1:]]):
        x, weight, bias, x_scale, scale, mask, *zeros = (input_at(node, at) for at in range(8))
        inputs = x, weight, x_scale, scale, *zeros, bias
        joined = new.add("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)
        _add_heads(new, node, opset, joined, "", mask)
    elif kind == (RUNTIME_DOMAIN, "Attention") and _is_plain_attention(node):
        joined = new.add("MatMul", *node.input[:2])
        _add_heads(new, node, opset, joined, *(input_at(node, at) for at in (2, 3, 5)))
    elif kind in (("", "QLinearMatMul"), (RUNTIME_DOMAIN, "QGemm")):
        _add_dequantized(new, node, opset)
    return new.nodes or [node]


def _is_plain_attention(node: onnx.NodeProto) -> bool:
    is_even = len(set(attribute(node, "qkv_hidden_sizes") or ())) < 2
    return is_even and not any([attribute(node, "do_rotary"), input_at(node, 4), *node.output[1:]])


def _add_heads(new: NodeWriter, node: onnx.NodeProto, opset: int, joined: str, *rest: str) -> None:
    """Attention on the joined query, key and value. The `rest` are its bias and masks."""
    parts, count = [f"{joined}:{part}" for part in "qkv"], 3 if opset >= 18 else None
    new.nodes.append(helper.make_node("Split", [joined], parts, axis=2, num_outputs=count))
    names = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    settings = {name: attribute(node, name) for name in names} | {"domain": RUNTIME_DOMAIN}
    new.add("MultiHeadAttention", *parts, *rest, output=node.output[0], **settings)


def _add_dequantized(new: NodeWriter, node: onnx.NodeProto, opset: int) -> None:
    """The matmul as the QDQ format writes it."""
    is_gemm, alpha = node.op_type == "QGemm", attribute(node, "alpha") or 1.0
    axis = (0 if attribute(node, "transB") else -1) if opset >= 13 else None
    inputs = [new.add("DequantizeLinear", *node.input[:3])]
    inputs.append(new.add("DequantizeLinear", *node.input[3:6], axis=axis))
    if is_gemm and input_at(node, 6):
        sums = new.add("Cast", node.input[6], to=TensorProto.FLOAT)
        inputs.append(new.add("Mul", sums, new.add("Mul", node.input[1], node.input[4])))
    if is_gemm:
        settings = {name: attribute(node, name) for name in ("transA", "transB")}
        y = new.add("Gemm", *inputs, alpha=alpha, beta=alpha, **settings)
    else:
        y = new.add("MatMul", *inputs)
    if grid := [name for name in node.input[6 + is_gemm :] if name]:
        new.add("QuantizeLinear", y, *grid)
    new.nodes[-1].output[0] = node.output[0]
