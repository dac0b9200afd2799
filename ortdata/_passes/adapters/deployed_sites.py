"""The matrix products of quantized and fused files."""

from dataclasses import replace

import onnx

from ortdata._ir import RUNTIME_DOMAIN
from ortdata._onnx.model import attribute, input_at
from ortdata._passes.adapters.sites import Site, Values, matrix_site, product


@product("MatMulNBits", "MatMulBnb4", domain=RUNTIME_DOMAIN)
def _matmul_n_bits(node: onnx.NodeProto, values: Values) -> Site | None:
    x, weight = node.input[:2]
    if weight not in values.weights:
        return None
    return Site(weight, attribute(node, "K"), attribute(node, "N"), x=x, y=node.output[0])


@product("DynamicQuantizeMatMul", domain=RUNTIME_DOMAIN)
def _dynamic_quantize_matmul(node: onnx.NodeProto, values: Values) -> Site | None:
    return matrix_site(values, node.input[1], False, x=node.input[0], y=node.output[0])


@product("MatMulIntegerToFloat", domain=RUNTIME_DOMAIN)
def _matmul_integer_to_float(node: onnx.NodeProto, values: Values) -> Site | None:
    return _integer_site(node, values, node.output[0])


@product("MatMulInteger")
def _matmul_integer(node: onnx.NodeProto, values: Values) -> Site | None:
    """Its sums are cast, and then scaled."""
    y = node.output[0]
    for op in ("Cast", "Mul"):
        if [reader.op_type for reader in values.readers(y)] != [op]:
            return matrix_site(values, node.input[1], False)
        y = values.readers(y)[0].output[0]
    return _integer_site(node, values, y)


def _integer_site(node: onnx.NodeProto, values: Values, y: str) -> Site | None:
    rounding = values.writer(node.input[0])
    if rounding is None or rounding.op_type not in ("DynamicQuantizeLinear", "QuantizeLinear"):
        return matrix_site(values, node.input[1], False)
    return matrix_site(values, node.input[1], False, x=rounding.input[0], y=y)


@product("FusedMatMul", "TransposeMatMul", domain=RUNTIME_DOMAIN)
def _fused_matmul(node: onnx.NodeProto, values: Values) -> Site | None:
    site = matrix_site(values, node.input[1], bool(attribute(node, "transB")))
    if site is None or attribute(node, "transA") or attribute(node, "transBatchA"):
        return site
    return replace(site, x=node.input[0], y=node.output[0], gain=attribute(node, "alpha") or 1.0)


@product("FusedGemm", domain=RUNTIME_DOMAIN)
def _fused_gemm(node: onnx.NodeProto, values: Values) -> Site | None:
    return matrix_site(values, node.input[1], bool(attribute(node, "transB")))


@product("Attention", "QAttention", domain=RUNTIME_DOMAIN)
def _attention(node: onnx.NodeProto, values: Values) -> Site | None:
    return matrix_site(values, node.input[1], False)


def projection_widths(site: Site, values: Values) -> list[int] | None:
    """How a joined product's outputs divide into query, key and value, if its reader shows that."""
    readers = values.readers(site.y or site.weight)
    while [node.op_type for node in readers] in (["Add"], ["Cast"]):
        readers = values.readers(readers[0].output[0])
    match readers:
        case [node] if node.op_type == "GroupQueryAttention":
            shares = [attribute(node, "num_heads"), *[attribute(node, "kv_num_heads")] * 2]
        case [node] if node.op_type in ("Attention", "QAttention"):
            shares = attribute(node, "qkv_hidden_sizes") or [1, 1, 1]
        case [node] if node.op_type == "Split" and len(node.output) == 3:
            shares = values.numbers(input_at(node, 1)) or attribute(node, "split") or [1, 1, 1]
        case _:
            return None
    return [site.outputs * share // sum(shares) for share in shares]
