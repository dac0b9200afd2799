"""Chooses, for each node that the outputs need, whether a kernel or the runtime runs it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ortdata._backends.native import lowerings  # noqa: F401
from ortdata._backends.native.lengths import Lengths
from ortdata._backends.native.table import (
    ALL_TYPES,
    BFLOAT16,
    DECOMPOSITIONS,
    FORMULAS,
    KERNELS,
    Entry,
    working_type,
)
from ortdata._ir import COMPOSITE_DOMAIN, Node, Tensor, ancestors, computing, reads, unaliased

_MAX_RANK = 7


class Selection:
    """The nodes to run, in order. A composite with no kernel gives way to its expansion."""

    # Those that a region can hold.
    types = ALL_TYPES

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        graph = outputs[0].graph
        self.lengths = Lengths(graph)
        self._inputs = set(graph.inputs)
        self._entries: dict[Node, Entry | None] = {}
        self._decomposed: dict[Node, Sequence[Tensor] | None] = {}
        self._computable: dict[Tensor, bool] = {}
        self._reads: dict[Node, list[Tensor]] = {}
        self._as_found: dict[Node, tuple[list[Any], list[Node | None]]] = {}
        self._replaced, self._replacements = graph.replaced, len(graph.replaced)
        self.outputs = outputs
        self.refresh()

    def refresh(self) -> None:
        """Find the nodes again, after a rewrite."""
        replaced, self._replacements = self._replaced[self._replacements :], len(self._replaced)
        # What was not selected may lie anywhere between a node and the tensor that it reads.
        is_all_stale = any(node not in self._reads for _, node in replaced)
        for node, (inputs, makers) in self._as_found.items():
            # A tensor that is replaced gets another node, and a node that is rewired another list.
            if (
                is_all_stale
                or node.inputs is not inputs
                or [x.node for x in self._reads[node]] != makers
            ):
                self._find(node)
        self.nodes = ancestors(map(self.resolve, self.outputs), self.reads)

    def entry(self, node: Node) -> Entry | None:
        """The kernel or formula that runs the node, or None for the runtime."""
        if node not in self._entries:
            self._entries[node] = self._find_entry(node)
        return self._entries[node]

    def is_native(self, x: Tensor) -> bool:
        return x.node is not None and self.entry(x.node) is not None

    def resolve(self, x: Tensor) -> Tensor:
        """The tensor that is computed, or given, for x."""
        while (node := x.node) is not None and self.entry(node) is None:
            stand_ins = node.expansion or self._decomposition(node)
            if not stand_ins or (stand_in := stand_ins[node.outputs.index(x)]) is None:
                break
            x = stand_in
        return x

    def data(self, node: Node) -> list[Tensor | None]:
        """The inputs that a native node reads."""
        entry = self.entry(node)
        return node.inputs[: entry.reads] if entry else []

    def readers(self) -> dict[Tensor, list[Node | None]]:
        """Each read of each computed tensor. None stands for an output of the graph."""
        found: dict[Tensor, list[Node | None]] = defaultdict(list)
        for x in self.outputs:
            found[self.resolve(x)].append(None)
        for node in self.nodes:
            for x in self.reads(node):
                found[x].append(node)
        return found

    def reads(self, node: Node) -> list[Tensor]:
        """The computed tensors whose values or shapes the node reads."""
        return self._reads[node] if node in self._reads else self._find(node)

    def _find(self, node: Node) -> list[Tensor]:
        found = self._reads[node] = self._find_reads(node)
        self._as_found[node] = node.inputs, [x.node for x in found]
        return found

    def _find_reads(self, node: Node) -> list[Tensor]:
        if self.entry(node) is None:
            given = [x for x in node.inputs if x is not None]
            return [self.resolve(x) for x in (*given, *map(unaliased, node.captures))]
        data = [self.resolve(x) for x in self.data(node) if x is not None]
        roots = self._roots(node, [*self.data(node), *data])
        return [*(x for x in data if not holds_lengths(x)), *sorted(roots, key=lambda x: x.name)]

    def _roots(self, node: Node, inputs: Iterable[Tensor | None]) -> set[Tensor]:
        """The tensors whose shapes the region must see to run the node."""
        dims: list[object] = []
        for x in (*inputs, *node.outputs):
            if x is not None:
                dims += x.known_shape or ()
                if x.value is not None and holds_lengths(x):
                    dims += x.value.flat
        for value in node.attributes.values():
            if isinstance(value, list):
                dims += value
        return self.lengths.roots(dims)

    def _kernel_for(self, node: Node) -> Entry | None:
        return KERNELS.get(node.op) or FORMULAS.get(node.op)

    def _find_entry(self, node: Node) -> Entry | None:
        entry = self._kernel_for(node)
        if entry is None or not self._is_plain(node, node.inputs[: entry.reads]):
            return None
        dtype = working_type(node) if node.op in FORMULAS else node.output.dtype
        takes_type = dtype is None or dtype in entry.types or dtype == BFLOAT16
        return entry if takes_type and entry.when(node) else None

    def _decomposition(self, node: Node) -> Sequence[Tensor] | None:
        if node not in self._decomposed:
            decompose = DECOMPOSITIONS.get(node.op)
            self._decomposed[node] = None
            if decompose and self._is_plain(node, []):
                with node.graph.within(node.source, node.order):
                    self._decomposed[node] = decompose(node)
        return self._decomposed[node]

    def _is_plain(self, node: Node, data: Sequence[Tensor | None]) -> bool:
        """Whether a region can hold these inputs and the outputs, and work out their shapes."""
        tensors = [x for x in (*data, *node.outputs) if x is not None]
        return (
            node.domain in ("", COMPOSITE_DOMAIN)
            and all(x is None or x.known_shape is not None for x in (*node.inputs, *node.outputs))
            and all(x.dtype in self.types and x.rank <= _MAX_RANK for x in tensors)
            and not any(x.value is not None for x in node.outputs)
            and all(x.node is not node and self._can_compute(x) for x in self._roots(node, data))
            and all(not x.is_private or self.is_native(x) for x in data if x is not None)
        )

    def _can_compute(self, root: Tensor) -> bool:
        """False for a tensor inside a loop's body."""
        if root not in self._computable:
            leaves = [root, *(x for node in computing([root]) for x in reads(node))]
            self._computable[root] = all(
                x.node is not None or x.value is not None or x in self._inputs for x in leaves
            )
        return self._computable[root]


def holds_lengths(x: Tensor) -> bool:
    """Whether its elements are lengths, which a region computes without it."""
    return x.value is not None and not x.is_constant and x.dtype == "int64"
