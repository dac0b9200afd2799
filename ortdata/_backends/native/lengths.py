"""Lengths that are known only at run time, as a region computes them from its inputs' shapes."""

from collections.abc import Container, Iterable

from ortdata._ir import Dim, Graph, Kind, Size, Tensor, Unknown, in_order


def derived(op: str, a: Dim, b: Dim) -> Size:
    """An operation on two lengths that only a region knows: Broadcast, Equal or Stride."""
    return Size(1, (Unknown(op, (a, b)),))


class Lengths:
    """Traces each unknown length back to the tensors whose shapes give it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._roots: dict[Unknown, frozenset[Tensor]] = {}

    def roots(self, dims: Iterable[object]) -> set[Tensor]:
        found: set[Tensor] = set()
        for dim in dims:
            if type(dim) is Size:
                for unknown in dim.unknowns:
                    found |= self._roots.get(unknown) or self._roots_of(unknown)
        return found

    def definition(self, unknown: Unknown) -> tuple[str, Dim | Tensor, Dim]:
        """An operation and its operands. Those of Shape are a tensor and its axis."""
        if unknown.op != "Shape":
            return unknown.op, *unknown.operands
        name, axis = unknown.operands
        tensor = self._graph.tensor_named(name)
        if tensor.node and (replacement := tensor.node.forward) is not None:
            return "Mul", replacement.shape[axis], 1
        if not (dims := _broadcast_along(tensor, axis - tensor.rank)):
            return "Shape", tensor, axis
        joined = dims[0]
        for dim in dims[1:-1]:
            joined = derived("Broadcast", joined, dim)
        return "Broadcast", joined, dims[-1]

    def leading_to(self, unknown: Unknown, known: Container[Unknown]) -> list[Unknown]:
        """It and those that define it, less the known ones, each after its own operands."""

        def operands(each: Unknown) -> list[Unknown]:
            sizes = (dim for dim in self.definition(each)[1:] if isinstance(dim, Size))
            return [x for size in sizes for x in size.unknowns if x not in known]

        return [] if unknown in known else in_order([unknown], operands)

    def _roots_of(self, unknown: Unknown) -> frozenset[Tensor]:
        for each in self.leading_to(unknown, self._roots):
            _, a, b = self.definition(each)
            self._roots[each] = frozenset([a] if isinstance(a, Tensor) else self.roots([a, b]))
        return self._roots[unknown]


def _broadcast_along(tensor: Tensor, axis: int) -> list[Dim]:
    """The lengths that were broadcast to give this one, counted from the last axis."""
    node = tensor.node
    if node is None or node.domain or any(x is None or x.known_shape is None for x in node.inputs):
        return []
    shapes = [x.shape for x in node.inputs]
    if node.op == "Expand" and node.inputs[1].value is not None:
        shapes[1] = tuple(n if isinstance(n, Size) else int(n) for n in node.inputs[1].value)
    elif node.op == "MatMul":
        shapes = shapes if axis < -2 and min(map(len, shapes)) >= 2 else []
    elif node.operator.kind is not Kind.ELEMENTWISE or node.operator.settings:
        return []
    return [shape[axis] for shape in shapes if len(shape) >= -axis]
