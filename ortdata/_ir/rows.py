"""Where the rows of a batch lie in each tensor, and whether each row is computed on its own."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ortdata._ir.axes import Place, carried_axes, places_in
from ortdata._ir.operators import Kind
from ortdata._ir.sizes import Dim, Size
from ortdata._ir.tensor import Node, Tensor
from ortdata._ir.walk import in_order, operands


class MixedRowsError(ValueError):
    """A row's result may depend on the other rows, on its place among them, or on their number."""


class RowAxis(NamedTuple):
    place: Place
    # That of the whole axis, which is a multiple of the number of rows.
    length: Dim


class RowAnalysis:
    """Follows the rows forward from inputs whose first axis they are, of one dynamic length."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self._found: dict[Tensor, RowAxis | None] = {
            x: RowAxis(Place(0), x.shape[0]) for x in inputs
        }
        count = next(iter(self._found)).shape[0]
        assert isinstance(count, Size)
        self.count, self._unknowns = count, set(count.unknowns)

    def __getitem__(self, x: Tensor) -> RowAxis | None:
        """None for a tensor that does not depend on the batch. Raises MixedRowsError."""
        for each in in_order([x], self._needs):
            if each not in self._found:
                self._found[each] = self._rows_of(each)
        return self._found[x]

    def counts(self, x: Any) -> bool:
        """Whether x is a computed shape that depends on the number of rows."""
        is_shape = isinstance(x, Tensor) and x.value is not None and not x.is_constant
        return is_shape and any(map(self.varies, x.value.flat))

    def varies(self, dim: object) -> bool:
        """Whether a length depends on the number of rows."""
        unknowns = dim.unknowns if isinstance(dim, Size) else ()
        return any(u in self._unknowns or any(map(self.varies, u.operands)) for u in unknowns)

    def _needs(self, y: Tensor) -> list[Tensor]:
        return [] if y in self._found else _sources(y)

    def _rows_of(self, y: Tensor) -> RowAxis | None:
        node, sources = y.node, _sources(y)
        held = {x: rows for x in sources if (rows := self._found[x])}
        counted = any(map(self.counts, sources))
        varying = [axis for axis, dim in enumerate(y.known_shape or ()) if self.varies(dim)]
        if node is None or not (held or counted or varying):
            return None
        if node.expansion:
            rows = held.get(sources[0])
        elif node.operator.kind is Kind.RESHAPE:
            rows = self._reshaped(node.inputs[0], y)
        elif node.op == "Expand" and not held and varying:
            rows = self._broadcast(y, varying[0])
        else:
            takes_shape = node.op in ("Expand", "Resize")
            rows = (
                None
                if counted and not takes_shape
                else self._carried(node, y) or _joined(node, held)
            )
        if rows is None or set(varying) - {rows.place.axis}:
            raise MixedRowsError(f"{node.op} does not keep the rows apart.")
        if (length := y.shape[rows.place.axis]) != rows.length:
            if isinstance(length, int) or varying:
                raise MixedRowsError(f"{node.op} changes the number of rows.")
            # Inference has lost the length, and given it another name.
            self._unknowns.update(length.unknowns)
        return rows

    def _reshaped(self, x: Tensor, y: Tensor) -> RowAxis | None:
        rows = self._found[x]
        places = places_in(y.shape, self.count, rows.place.stride(x.shape)) if rows else []
        return RowAxis(places[0], y.shape[places[0].axis]) if places else None

    def _broadcast(self, y: Tensor, axis: int) -> RowAxis | None:
        """Every row is the same, so any layout is right."""
        inner = y.shape[axis] // self.count
        return None if self.varies(inner) else RowAxis(Place(axis, inner), y.shape[axis])

    def _carried(self, node: Node, y: Tensor) -> RowAxis | None:
        carried, results = carried_axes(y), set()
        for index, x in enumerate([*node.inputs, *node.captures]):
            if rows := self._found.get(x):
                if (axis := carried.get(index, {}).get(rows.place.axis)) is None:
                    return None
                results.add(RowAxis(Place(axis, rows.place.inner), rows.length))
        if len(results) != 1:
            return None
        (result,) = results
        # What holds no rows must be the same for all of them.
        for index, axes in carried.items():
            x = node.inputs[index]
            met = (x.shape[axis] for axis, to in axes.items() if to == result.place.axis)
            if not self._found[x] and any(length != 1 for length in met):
                return None
        return result


def origins(x: Tensor, axis: int) -> dict[Tensor, int]:
    """The graph's inputs of which an axis is carried to this one of x, each with that axis."""
    count = x.shape[axis]

    def before(item: tuple[Tensor, Place]) -> list[tuple[Tensor, Place]]:
        y, place = item
        if not (y.node and (sources := _sources(y))):
            return []
        if y.node.expansion:
            return [(sources[0], place)]
        if y.node.operator.kind is Kind.RESHAPE:
            places = places_in(sources[0].shape, count, place.stride(y.shape))
            return [(sources[0], each) for each in places[:1]]
        return [
            (y.node.inputs[index], Place(source, place.inner))
            for index, axes in carried_axes(y).items()
            for source, to in axes.items()
            if to == place.axis
        ]

    reached = in_order([(x, Place(axis))], before)
    return {y: at.axis for y, at in reached if y in x.graph.inputs and y.shape[at.axis] == count}


def _sources(y: Tensor) -> list[Tensor]:
    if y.node is None or y.value is not None:
        return []
    expanded = y.node.expansion[y.node.outputs.index(y)] if y.node.expansion else None
    return operands(y.node) if expanded is None else [expanded]


def _joined(node: Node, held: dict[Tensor, RowAxis]) -> RowAxis | None:
    """Batches that are concatenated along their rows become parts of the outer dimension."""
    places = {rows.place for rows in held.values()}
    if node.op != "Concat" or len(places) != 1 or not all(x in held for x in node.inputs):
        return None
    (place,) = places
    length = sum(held[x].length for x in node.inputs)
    return RowAxis(place, length) if node["axis"] % node.output.rank == place.axis else None
