"""Merges into a matmul or a sum the neighbours that its kernel can take in."""

from ortdata._backends.fusion import fuse_matmuls
from ortdata._backends.native.lowerings.matmul import Rounding
from ortdata._backends.native.selection import Selection
from ortdata._ir import Kind, Node, Readers, Tensor, rewrite

# The deepest matmul that can join another's pass: `kMaxRankOfUpdate` in the library.
_MAX_RANK = 64
# The smallest block that is summed in integers: `Int8Group::kSize`.
_INT8_GROUP = 32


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

    def gather_before_transpose(node: Node) -> list[Tensor] | None:
        """A tied embedding is the output's weight, transposed. That would copy all of it."""
        transpose = node.op == "Gather" and selection.resolve(node.inputs[0]).made_by("Transpose")
        if not transpose or transpose["perm"] != [1, 0] or node.inputs[1].scalar is not None:
            return None
        indices, axis = node.inputs[1], 1 - node["axis"] % 2
        picked = transpose.inputs[0].op("Gather", indices.reshape([indices.size]), axis=axis)
        return [picked.swap_last_axes().reshape(node.output.shape)]

    def can_fuse(matmul: Node, node: Node) -> bool:
        is_finished = matmul["rounds"] == Rounding.RESULTS and node.op != "Relu"
        return bool(selection.entry(matmul)) and not is_finished

    has_matmuls = fuse_matmuls(native, readers, can_fuse)
    if rewrite(native, lambda n: sum_of_products(n) or gather_before_transpose(n)) or has_matmuls:
        selection.refresh()


def join_operands(selection: Selection) -> None:
    """A matmul takes in a shallow one that is added to it, and decodes its own quantized weight."""
    readers = selection.readers()

    def is_plain(node: Node) -> bool:
        is_scaled = node["alpha"] != 1 or (node.input(2) is not None and node["beta"] != 1)
        return node.op == "Gemm" and not (is_scaled or node["transA"])

    def is_shallow(node: Node) -> bool:
        return isinstance(depth := node.inputs[0].shape[1], int) and depth <= _MAX_RANK

    def updated(node: Node) -> list[Tensor] | None:
        if node.op != "Gemm" or node.input(2) is None or not selection.entry(node):
            return None
        first = (addend := selection.resolve(node.inputs[2])).node
        if not (first and selection.entry(first) and is_plain(first) and is_plain(node)):
            return None
        is_alone = len(readers[addend]) == 1 and addend.shape == node.output.shape
        if not is_alone or first["relu"] or is_shallow(first) == is_shallow(node):
            return None
        deep, shallow = sorted((first, node), key=is_shallow)
        # The kernel rounds the shallow one's sums if it rounds the deep one's.
        alike = Rounding.SUMS if deep["rounds"] else deep["rounds"]
        if not shallow["rounds"] == node["rounds"] == alike:
            return None
        low, up = shallow.inputs[:2]
        inputs = [*deep.inputs[:2], first.input(2), low]
        inputs.append(up.swap_last_axes() if shallow["transB"] else up)
        kept = {"transB", "bfloat16", "rounds"} & deep.attributes.keys()
        settings = {name: deep[name] for name in sorted(kept)} | {"relu": bool(node["relu"])}
        return node.graph.composite("JoinedGemm", inputs, settings, [(addend.dtype, addend.shape)])

    def can_decode(reader: Node | None, weight: Tensor) -> bool:
        if reader is None or (entry := selection.entry(reader)) is None:
            return False
        inputs = [None if x is None else selection.resolve(x) for x in reader.inputs]
        return [at for at, x in enumerate(inputs) if x is weight] == [entry.decodes]

    def in_readers(node: Node) -> list[Tensor] | None:
        y = node.output
        if node.op != "Dequantize" or not all(can_decode(each, y) for each in readers[y]):
            return None
        types = [(y.dtype, y.shape)]
        return node.graph.composite("DequantizeInReader", node.inputs, node.attributes, types)

    def in_int8(node: Node) -> list[Tensor] | None:
        if node.op not in ("Gemm", "JoinedGemm") or node["transA"]:
            return None
        rounding = selection.resolve(node.inputs[0]).made_by("RoundToInt8")
        weight = selection.resolve(node.inputs[1]).made_by("DequantizeInReader")
        if not (rounding and weight and node["transB"] and weight["bits"] == 4):
            return None
        if not _INT8_GROUP <= rounding["block"] == 1 << weight["shift"]:
            return None
        inputs, y = [rounding.inputs[0], *node.inputs[1:]], node.output
        # Sums of integers are faster than those of bfloat16, and are not rounded again.
        settings = node.attributes | {"int8": True, "bfloat16": False, "rounds": Rounding.NOTHING}
        return node.graph.composite("JoinedGemm", inputs, settings, [(y.dtype, y.shape)])

    if rewrite(selection.nodes, updated):
        selection.refresh()
        readers = selection.readers()
    if rewrite(selection.nodes, in_readers):
        rewrite(selection.nodes, in_int8)
        selection.refresh()


def use_bfloat16(selection: Selection) -> None:
    """Matmuls round their own operands as they pack them, and their results as they write them."""
    if not any(node.op == "RoundToBfloat16" for node in selection.nodes):
        return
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
            settings = node.attributes | {"bfloat16": True, "rounds": roundings[node]}
            return node.graph.add_node(node.op, node.inputs, settings, [node.output.shape])
        return node.inputs if node in needless else None

    roundings = dict.fromkeys(narrow, Rounding.NOTHING)
    needless = set()
    for node in (node for node in selection.nodes if node.op == "RoundToBfloat16"):
        x = selection.resolve(node.inputs[0])
        if (matmul := x.node) in narrow and readers[x] == [node]:
            is_plain = matmul.input(2) is None and matmul["alpha"] in (None, 1)
            roundings[matmul] = Rounding.SUMS if is_plain else Rounding.RESULTS
            needless.add(node)
        elif is_only_multiplied(node.output):
            needless.add(node)
    if rewrite(selection.nodes, narrowed):
        selection.refresh()
