"""Computes element-wise values again for the backward pass, from those that it keeps anyway.

Of a gated MLP's five wide tensors, two are then kept. That halves a language model's activations.
"""

from collections import defaultdict

from ortdata._backends.native.selection import Selection
from ortdata._backends.native.table import FORMULAS
from ortdata._ir import Kind, Node, Tensor, rewrite, typical

# Of elements. A step that would save fewer has no need to.
WORTH_SAVING = 2**23
# An operand that is so many times smaller than its result, such as a norm's scale, may be kept.
_NEGLIGIBLE = 16


def rematerialize(selection: Selection) -> None:
    native = [node for node in selection.nodes if node.source and selection.entry(node)]
    formulas = [node for node in native if node.op in FORMULAS and not _is_backward(node)]
    if sum(typical(node.output.size) for node in formulas) < WORTH_SAVING:
        return

    def stored(x: Tensor) -> Tensor:
        """The tensor in whose memory x lies."""
        while (node := (x := selection.resolve(x)).made_by("Reshape")) and selection.entry(node):
            x = node.inputs[0]
        return x

    late: dict[Tensor, list[Node]] = defaultdict(list)
    for node in selection.nodes:
        for x in selection.reads(node) if _is_backward(node) and node.op != "Reshape" else ():
            late[stored(x)].append(node)
    dropped: set[Tensor] = set()
    for node in formulas:
        y, inputs = node.output, (stored(x) for x in selection.data(node) if x is not None)
        large = [x for x in inputs if _size(x) * _NEGLIGIBLE > _size(y)]
        is_at_hand = large and all(x in late or x in dropped for x in large)
        can_move = all(_can_read_a_copy(each, selection) for each in late.get(y, ()))
        if is_at_hand and can_move and node.outputs == [y] and y.is_float:
            dropped.add(y)
    if sum(_size(x) for x in dropped if x in late) < WORTH_SAVING:
        return
    copies: dict[Tensor, Tensor] = {}

    def again(x: Tensor) -> Tensor:
        if not x.is_float or stored(x) not in dropped:
            return x
        if (y := selection.resolve(x)) not in copies:
            assert y.node is not None
            (copies[y],) = y.graph.copy(y.node, again)
        return copies[y].assuming(x.shape)

    # A copy takes the place in the order of the first node that reads it.
    readers = {node for x in dropped for node in late.get(x, ())}
    rewrite((n for n in selection.nodes if n in readers), lambda n: n.graph.copy(n, again))
    selection.refresh()


def _is_backward(node: Node) -> bool:
    return node.source is not None and node.source.is_backward


def _size(x: Tensor) -> float:
    return float("inf") if x.known_shape is None else typical(x.size)


def _can_read_a_copy(node: Node, selection: Selection) -> bool:
    """A chain takes the copy in, and beside a matmul it costs little."""
    if selection.entry(node) is None or any(None in x.own_shape for x in node.outputs):
        return False
    return node.op in FORMULAS or node.operator.kind is Kind.MATMUL
