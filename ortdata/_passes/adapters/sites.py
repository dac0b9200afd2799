"""The table of matmuls that an adapter can be attached to, in plain, quantized and fused files."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx

from ortdata._ir import RUNTIME_DOMAIN, is_float
from ortdata._onnx.model import Model, attribute, input_at
from ortdata._passes.adapters.values import Values


@dataclass(frozen=True)
class Site:
    """One matmul of data and a weight, by the names of the file's values."""

    # The initializer, which is the packed one if it is quantized.
    weight: str
    inputs: int
    outputs: int
    # Whether a float weight is stored as (outputs, inputs).
    transposed: bool = False
    # The floats before and after the matmul: `y` gets `gain * x @ delta` added. A matmul that is
    # hidden inside a node has neither, and the node then reads `weight + delta`.
    x: str | None = None
    y: str | None = None
    gain: float = 1.0


def find_sites(values: Values) -> dict[str, list[Site]]:
    """Each weight's matmuls, in the order of the graph."""
    found: dict[str, list[Site]] = defaultdict(list)
    for node in values.nodes:
        finder = _FINDERS.get(node.domain, {}).get(node.op_type)
        if finder is not None and (site := finder(node, values)) is not None:
            found[site.weight].append(site)
    return dict(found)


def packed_weights(model: Model) -> dict[str, tuple[int, int]]:
    """The two widths of each matmul whose weight is held as integers."""
    return {
        weight: (site.inputs, site.outputs)
        for weight, (site, *_) in find_sites(Values(model)).items()
        if not is_float(model.weights[weight].dtype)
    }


def projection_widths(site: Site, values: Values) -> list[int] | None:
    """How a joined matmul's outputs divide into query, key and value, if its reader shows that."""
    name = site.y or site.weight
    while (passing := values.reader(name, "Add", "Cast")) is not None:
        name = passing.output[0]
    match values.readers(name):
        case [node] if node.op_type == "GroupQueryAttention":
            shares = [attribute(node, "num_heads"), *[attribute(node, "kv_num_heads")] * 2]
        case [node] if node.op_type in ("Attention", "QAttention"):
            shares = attribute(node, "qkv_hidden_sizes") or [1, 1, 1]
        case [node] if node.op_type == "Split" and len(node.output) == 3:
            shares = values.numbers(input_at(node, 1)) or attribute(node, "split") or [1, 1, 1]
        case _:
            return None
    return [site.outputs * share // sum(shares) for share in shares]


def _site(values: Values, operand: str, flipped: bool) -> Site | None:
    """The site of an operand that is read as (inputs, outputs), or if `flipped`, the other way."""
    if (found := values.matrix(operand)) is None:
        return None
    weight, transposed = found[0], found[1] ^ flipped
    inputs, outputs = values.weights[weight].shape[:: -1 if transposed else 1]
    return Site(weight, inputs, outputs, transposed)


def _hidden(node: onnx.NodeProto, values: Values) -> Site | None:
    return _site(values, node.input[1], bool(attribute(node, "transB")))


def _right(node: onnx.NodeProto, values: Values) -> Site | None:
    site, alpha = _hidden(node, values), attribute(node, "alpha")
    if site is None or attribute(node, "transA") or attribute(node, "transBatchA"):
        return site
    return replace(site, x=node.input[0], y=node.output[0], gain=1.0 if alpha is None else alpha)


def _either(node: onnx.NodeProto, values: Values) -> Site | None:
    return _right(node, values) or _site(values, node.input[0], not attribute(node, "transA"))


def _einsum(node: onnx.NodeProto, values: Values) -> Site | None:
    operands, _, result = attribute(node, "equation").replace(" ", "").partition("->")
    pairs = zip(node.input, operands.split(","), strict=True)
    return next(filter(None, (_site(values, name, x[:1] in result) for name, x in pairs)), None)


def _packed(node: onnx.NodeProto, values: Values) -> Site | None:
    x, weight = node.input[:2]
    if weight not in values.weights:
        return None
    return Site(weight, attribute(node, "K"), attribute(node, "N"), x=x, y=node.output[0])


def _integer(node: onnx.NodeProto, values: Values) -> Site | None:
    """The floats lie before the input's rounding, and after any cast and scaling of the sums."""
    site, rounding = _hidden(node, values), values.writer(node.input[0])
    last: onnx.NodeProto | None = node
    for op in ("Cast", "Mul") if node.op_type == "MatMulInteger" else ():
        last = last and values.reader(last.output[0], op)
    if site and last and rounding and rounding.op_type.endswith("QuantizeLinear"):
        return replace(site, x=rounding.input[0], y=last.output[0])
    return site


_FINDERS: dict[str, dict[str, Callable[[onnx.NodeProto, Values], Site | None]]] = {
    "": {"Einsum": _einsum, "Gemm": _either, "MatMul": _either, "MatMulInteger": _integer},
    RUNTIME_DOMAIN: {
        **dict.fromkeys(["Attention", "FusedGemm", "QAttention"], _hidden),
        **dict.fromkeys(["DynamicQuantizeMatMul", "FusedMatMul", "TransposeMatMul"], _right),
        **dict.fromkeys(["MatMulBnb4", "MatMulNBits"], _packed),
        "MatMulIntegerToFloat": _integer,
    },
}
