"""The one fuser of matmuls: a scale, a bias and a ReLU join the matmul that they follow.

A fused node keeps its operator, and gains Gemm's `alpha`, `beta` and third input, or a `relu`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ortdata._ir import Node, Readers, Tensor, rewrite

# Whether a back end's kernel for this matmul can take in this element-wise node.
CanFuse = Callable[[Node, Node], bool]
_MATMULS = ("FusedMatMul", "Gemm", "MatMul")


def fuse_matmuls(nodes: Iterable[Node], readers: Readers, can_fuse: CanFuse) -> bool:
    """Whether any was fused."""

    def fused(node: Node) -> list[Tensor] | None:
        result = None if node.domain else _fused(node, readers, can_fuse)
        if result is not None:
            readers.inherit(result, node.output)
        return None if result is None else [result.reshape(node.output.shape)]

    return rewrite(nodes, fused)


def _fused(node: Node, readers: Readers, can_fuse: CanFuse) -> Tensor | None:
    def before(x: Tensor) -> Node | None:
        matmul = readers.only(x, *_MATMULS)
        if matmul is None or matmul["relu"] or not can_fuse(matmul, node):
            return None
        return matmul if all(len(y.known_shape or ()) >= 2 for y in matmul.inputs[:2]) else None

    if node.op == "Relu":
        view = readers.only(node.inputs[0], "Reshape") or node
        matmul = before(view.inputs[0])
        return _with(matmul, matmul.input(2), relu=True) if matmul else None
    if (scale := scale_of(node)) is not None and (matmul := before(node.inputs[0])):
        scaled = ("alpha", "beta") if matmul.input(2) is not None else ("alpha",)
        scales = {name: matmul.attributes.get(name, 1.0) * scale for name in scaled}
        return _with(matmul, matmul.input(2), **scales)
    for x, bias in (node.inputs, node.inputs[::-1]) if node.op == "Add" else ():
        if x.known_shape != node.output.known_shape:
            continue
        matmul = before(x)
        # LoRA adds two matmuls of flat rows, each of which has got its shape back.
        if (left := readers.only(x, "Reshape")) and (right := readers.only(bias, "Reshape")):
            x, bias = left.inputs[0], right.inputs[0]
            matmul = before(x) if x.known_shape == bias.known_shape else None
        if matmul and matmul.input(2) is None:
            scaling = readers.only(bias, "Mul")
            if scaling and can_fuse(matmul, scaling) and (beta := scale_of(scaling)) is not None:
                return _with(matmul, scaling.inputs[0], beta=beta)
            return _with(matmul, bias, beta=1.0)
    return None


def scale_of(node: Node) -> float | None:
    """The factor, if the node only multiplies its first input by a number of a moderate size."""
    if node.op not in ("Mul", "Div") or node.domain or not node.output.is_float:
        return None
    x, factor = node.inputs
    if factor.scalar is None or x.known_shape is None or factor.rank > x.rank:
        return None
    if not 1e-12 < abs(factor.scalar) < 1e12:
        return None
    return factor.scalar if node.op == "Mul" else 1 / factor.scalar


def _with(matmul: Node, bias: Tensor | None, **attributes: Any) -> Tensor:
    inputs, shape = [*matmul.inputs[:2], bias], matmul.output.shape
    settings = matmul.attributes | attributes
    # A profile puts its time down to the matmul's layer, and not to the activation after it.
    with matmul.graph.within(matmul.source):
        return matmul.graph.add_node(matmul.op, inputs, settings, [shape], domain=matmul.domain)[0]
