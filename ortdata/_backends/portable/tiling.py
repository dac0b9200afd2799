"""Computes long rows a tile at a time, so that the values in between stay in the CPU's cache.

The runtime fuses no element-wise nodes, so Adam makes ten passes over each weight, and on a large
one each pass goes out to memory.
"""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import cast

from ortdata._backends.portable.views import is_row
from ortdata._ir import Node, Tensor, ancestors, computing, is_static, reads, unaliased

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Sqrt", "Sign", "Max", "Cast"}
# Elements of a tile for each thread. About five tiles are alive at once.
_TILE = 48 * 1024
# More nodes than these would slow the loading of a session, and gain little.
_MAX_TILES = 64


def tiled(outputs: Mapping[str, Tensor], among: Collection[str], threads: int) -> dict[str, Tensor]:
    """The same outputs. Those `among` them that are long rows are each a Concat of tiles."""
    size = _TILE * threads
    rows = {
        name: unaliased(x)
        for name, x in outputs.items()
        if name in among and _row_length(x) >= 2 * size
    }
    tiler = _Tiler(outputs, rows)
    return dict(outputs) | {name: tiler.joined(row, size) for name, row in rows.items()}


class _Tiler:
    def __init__(self, outputs: Mapping[str, Tensor], rows: Mapping[str, Tensor]) -> None:
        # What some other node reads whole is computed whole, and then sliced.
        whole = {unaliased(x) for name, x in outputs.items() if name not in rows}
        self._region: set[Node] = set()
        for node in reversed(computing(outputs.values())):
            if node.output not in whole and _can_tile(node):
                self._region.add(node)
                whole.update(x for x in reads(node) if x not in _tiled_operands(node))
            else:
                whole.update(reads(node))
        self._tiles: dict[tuple[Tensor, int, int], Tensor] = {}

    def joined(self, row: Tensor, size: int) -> Tensor:
        if row.node not in self._region:
            return row
        length, sources = _row_length(row), ancestors([row], self._within_region)
        products = (node for node in sources if node.op == "Gemm" and node in self._region)
        # A tile of a product is whole rows of it. Any other starts on a cache line.
        unit = next((cast(int, node.output.shape[1]) for node in products), 64)
        count = max(1, min(length // size, length // unit, _MAX_TILES))
        edges = [length * index // count // unit * unit for index in range(count)] + [length]
        return row.graph.concat([self._tile(row, *edge) for edge in pairwise(edges)], 1)

    def _within_region(self, node: Node) -> list[Tensor]:
        return _tiled_operands(node) if node in self._region else []

    def _tile(self, row: Tensor, start: int, stop: int) -> Tensor:
        # No recursion, since under a batch of one row the chain can be as deep as the model.
        pending = [row]
        while (row, start, stop) not in self._tiles:
            node = pending[-1].node
            operands = self._within_region(node) if node and node.op in _ELEMENTWISE else []
            if missing := [x for x in operands if (x, start, stop) not in self._tiles]:
                pending.append(missing[0])
            else:
                ready = pending.pop()
                self._tiles[ready, start, stop] = self._computed(ready, start, stop)
        return self._tiles[row, start, stop]

    def _computed(self, row: Tensor, start: int, stop: int) -> Tensor:
        node = row.node
        if node is None or node not in self._region:
            return row.slice(1, start, stop)
        if node.op == "Reshape":
            return self._of_product(row, reads(node)[0], start, stop)
        tiled = _tiled_operands(node)
        operands = [self._tiles[x, start, stop] if x in tiled else x for x in reads(node)]
        return row.graph.op(node.op, *operands, **node.attributes)

    def _of_product(self, row: Tensor, matrix: Tensor, start: int, stop: int) -> Tensor:
        gemm, width = cast(Node, matrix.node), cast(int, matrix.shape[1])
        if gemm not in self._region or start % width or stop % width:
            return row.slice(1, start, stop)
        left, right = reads(gemm)
        part = left.slice(int(gemm["transA"]), start // width, stop // width)
        return row.graph.add_node("Gemm", [part, right], gemm.attributes)[0].reshape([1, -1])


def _row_length(tensor: Tensor) -> int:
    return cast(int, tensor.size) if is_row(tensor) else 0


def _can_tile(node: Node) -> bool:
    if node.op == "Gemm":
        # The runtime packs the right matrix again for each tile, which pays only if it is small.
        right = reads(node)[1].known_shape
        is_small = (
            right is not None and is_static(right) and cast(int, node.inputs[1].size) <= _TILE
        )
        return len(node.inputs) == 2 and is_small
    if _row_length(node.output) < _TILE:
        return False
    if node.op == "Reshape":
        return reads(node)[0].made_by("Gemm") is not None
    shapes = {x.known_shape for x in reads(node)}
    return node.op in _ELEMENTWISE and shapes <= {(), node.output.shape}


def _tiled_operands(node: Node) -> list[Tensor]:
    if node.op in _ELEMENTWISE:
        return [x for x in reads(node) if x.known_shape != ()]
    return reads(node)[:1] if node.op == "Reshape" else []
