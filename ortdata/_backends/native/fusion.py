"""Merges into a product or a sum the element-wise nodes that its kernel can take in."""

from dataclasses import replace

from ortdata._backends.native.selection import Selection
from ortdata._ir import COMPOSITE_DOMAIN, Node, ReadOnce, Tensor

_VIEWS = ("Reshape", "Transpose", "Split", "Slice")
_SCALES = ("alpha", "beta")


def fuse_products(selection: Selection) -> None:
    """A scale, a bias and a Relu join the product before them, and a Mul the sum after it."""
    readers, makers = selection.readers(), dict[Tensor, Node]()
    nodes: dict[Node, None] = {}

    def read_once(x: Tensor, op: str) -> Node | None:
        maker = makers.get(source := selection.source(x))
        is_alone = len(readers[source]) == 1 and source.known_shape == x.shape
        return maker if maker and maker.op == op and is_alone else None

    for node in selection.nodes:
        if selection.entry(node) is not None:
            node, absorbed = _fused(node, read_once) or (_as_product(node), [])
            selection.adopt(node)
            for each in absorbed:
                del nodes[each]
            makers[node.output] = node
        nodes[node] = None
    selection.nodes = list(nodes)


def _as_product(node: Node) -> Node:
    if node.op not in ("Gemm", "MatMul"):
        return node
    names = ("transA", "transB", "alpha", "beta") if node.op == "Gemm" else ()
    settings = {name: node[name] for name in names} | {"shape": list(node.output.shape)}
    inputs = [*node.inputs[:2], node.input(2)]
    return replace(node, op="Product", domain=COMPOSITE_DOMAIN, inputs=inputs, attributes=settings)


def _fused(node: Node, read_once: ReadOnce) -> tuple[Node, list[Node]] | None:
    if node.op in ("ReduceSum", "Relu"):
        reshapes = [*filter(None, [read_once(node.inputs[0], "Reshape")])]
        given = [*reshapes, node][0].inputs[0]
        if node.op == "Relu" and (product := read_once(given, "Product")):
            return _ending(product, node, relu=True), [product, *reshapes]
        times = node.op == "ReduceSum" and read_once(given, "Mul")
        if times and all(x.shape == times.output.shape for x in times.inputs):
            inputs = [*times.inputs, *node.inputs]
            return replace(node, op="SumOfProducts", inputs=inputs), [times, *reshapes]
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in ("Add", "Mul") else ():
        product = read_once(x, "Product") if x.shape == node.output.shape else None
        if product is None or product["relu"] or min(y.rank for y in product.inputs[:2]) < 2:
            continue
        if node.op == "Mul" and other.scalar:
            scales = {name: product.attributes.get(name, 1.0) * other.scalar for name in _SCALES}
            return _ending(product, node, **scales), [product]
        if node.op == "Add" and product.inputs[2] is None:
            product_and_bias = replace(product, inputs=[*product.inputs[:2], other])
            return _ending(product_and_bias, node, beta=1.0), [product]
    return None


def _ending(product: Node, last: Node, **settings: object) -> Node:
    return replace(product, attributes=product.attributes | settings, outputs=last.outputs)


def use_bfloat16(selection: Selection) -> None:
    """Products of rounded operands take the processor's instruction, and do their own rounding."""
    makers = {x: node for node in selection.nodes for x in node.outputs}

    def is_rounded(x: Tensor) -> bool:
        while (node := makers.get(selection.source(x))) and node.op in _VIEWS:
            x = node.inputs[0]
        return node is not None and node.op == "RoundToBfloat16"

    narrow = {
        n for n in selection.nodes if n.op == "Product" and all(map(is_rounded, n.inputs[:2]))
    }
    readers = selection.readers()

    def only_multiplied(x: Tensor) -> bool:
        return all(
            node is not None
            and (
                all(map(only_multiplied, node.outputs))
                if node.op in _VIEWS and selection.entry(node)
                else node in narrow
                and (node.inputs[2] is None or selection.source(node.inputs[2]) is not x)
            )
            for node in readers[x]
        )

    for index, node in enumerate(selection.nodes):
        if node in narrow:
            node = selection.adopt(replace(node, attributes=node.attributes | {"bfloat16": True}))
        elif node.op == "RoundToBfloat16" and only_multiplied(node.output):
            node = selection.adopt(replace(node, op="Fused"))
        selection.nodes[index] = node
