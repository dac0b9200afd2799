"""Merges into a matmul or a sum the element-wise nodes that its kernel can take in."""

from ortdata._backends.fusion import fuse_matmuls
from ortdata._backends.native.selection import Selection
from ortdata._ir import Kind, Node, Readers, Tensor, rewrite


def fuse(selection: Selection) -> None:
    readers = Readers(selection.nodes, selection.outputs, selection.reads, selection.resolve)
    native = [node for node in selection.nodes if selection.entry(node)]

    def sum_of_products(node: Node) -> list[Tensor] | None:
        if node.op != "ReduceSum":
            return None
        view = readers.only(node.inputs[0], "Reshape") or node
        times = readers.only(view.inputs[0], "Mul")
        if not times or not selection.entry(times):
            return None
        if any(x.shape != times.output.shape for x in times.inputs):
            return None
        inputs, y = [*times.inputs, *node.inputs], node.output
        return node.graph.composite("SumOfProducts", inputs, node.attributes, [(y.dtype, y.shape)])

    has_matmuls = fuse_matmuls(native, readers, lambda matmul, _: bool(selection.entry(matmul)))
    if rewrite(native, sum_of_products) or has_matmuls:
        selection.refresh()


def use_bfloat16(selection: Selection) -> None:
    """Matmuls of rounded operands take the processor's instruction, and do their own rounding."""
    readers = selection.readers()

    def is_view(node: Node) -> bool:
        is_strided = node.operator.kind in Kind.VIEW or node.op in ("Slice", "Split")
        return is_strided and selection.entry(node) is not None

    def is_rounded(x: Tensor) -> bool:
        while (node := selection.resolve(x).node) and is_view(node):
            x = node.inputs[0]
        return node is not None and node.op == "RoundToBfloat16"

    matmuls = (n for n in selection.nodes if n.operator.kind is Kind.MATMUL and selection.entry(n))
    narrow = {node for node in matmuls if all(map(is_rounded, node.inputs[:2]))}

    def is_only_multiplied(x: Tensor) -> bool:
        return all(
            all(map(is_only_multiplied, node.outputs))
            if node and is_view(node)
            else node in narrow and all(selection.resolve(y) is not x for y in node.inputs[2:])
            for node in readers[x]
        )

    def narrowed(node: Node) -> list[Tensor] | None:
        if node in narrow:
            settings = node.attributes | {"bfloat16": True}
            return node.graph.add_node(node.op, node.inputs, settings, [node.output.shape])
        is_needless = node.op == "RoundToBfloat16" and is_only_multiplied(node.output)
        return node.inputs if is_needless else None

    if rewrite(selection.nodes, narrowed):
        selection.refresh()
