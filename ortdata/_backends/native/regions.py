"""Lowers the selected nodes to instructions, and cuts those into regions."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ortdata._backends.compilation import CompileOptions
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Buffer, Strided
from ortdata._backends.native.chains import Chains, chain_type
from ortdata._backends.native.expressions import Chain
from ortdata._backends.native.program_text import ProgramText
from ortdata._backends.native.selection import Selection, holds_lengths
from ortdata._backends.native.table import FORMULAS
from ortdata._ir import COMPOSITE_DOMAIN, Graph, Node, Shape, Tensor, unaliased


class Regions:
    """The whole graph as regions, with the runtime's own nodes between them."""

    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.assembler = Assembler(selection.lengths)
        self.chains = Chains(selection)
        self._graph, self._selection = graph, selection
        self._readers = selection.readers()
        self._views: dict[Tensor, Strided] = {}
        self._exported: dict[tuple[Tensor, Tensor | None], Tensor] = {}
        # By the region that they come before.
        self._between: dict[int, list[Node]] = defaultdict(list)

    @property
    def is_one_node(self) -> bool:
        return not self._between

    def add(self, node: Node) -> None:
        self.assembler.source = node.source
        if self._selection.entry(node) is None:
            self._leave_to_runtime(node)
        elif self.chains.is_inside(node):
            return
        elif node.op in FORMULAS:
            self._run_chain(node)
        else:
            self._run_kernel(node)

    def view_of(self, x: Tensor) -> Strided:
        source = self._selection.resolve(x)
        if source not in self._views:
            shape = x.shape if source.known_shape is None else source.shape
            self._views[source] = self._given(source, shape)
        return self.assembler.assume(self._views[source], x.shape)

    def export(self, x: Tensor, under: Tensor | None = None) -> Tensor:
        """A tensor by which the runtime knows x's value: `under`, if that is given."""
        source = self._selection.resolve(x)
        if not self._selection.is_native(source) and under in (None, source):
            return source
        if (source, under) not in self._exported:
            self._exported[source, under] = self.publish(self.view_of(source), under)
        return self._exported[source, under]

    def publish(self, view: Strided, under: Tensor | None = None) -> Tensor:
        """Make the view an output of its region."""
        if not view.is_whole or view.buffer.tensor is not None:
            view = self.assembler.copy(view)
        tensor = self._new_tensor(view.dtype, view.shape) if under is None else under
        view.buffer.tensor, view.buffer.shape = tensor, view.shape
        assert view.buffer.writer is not None
        self.assembler.ready[tensor] = view.buffer.writer + 1
        return tensor

    def nodes(
        self, options: CompileOptions, paging: Mapping[str, str], starts: Tensor | None
    ) -> list[Node]:
        regions, nodes = self.assembler.regions, []
        for index, instructions in enumerate(regions):
            for buffer in (x.buffer for instruction in instructions for x in instruction.views):
                if buffer.tensor is None and buffer.writer != index:
                    buffer.tensor = self._new_tensor(buffer.dtype, buffer.shape)
        for index in range(len(regions) + 1):
            nodes += self._between.get(index, [])
            text = ProgramText(index, self._selection.lengths, paging)
            program = text.write(regions[index], options, starts) if index < len(regions) else ""
            if text.outputs:
                # The operator must have an input.
                inputs = list(text.inputs) or [self._graph.constant(0)]
                nodes.append(
                    Node("Region", inputs, {"program": program}, 0, COMPOSITE_DOMAIN, text.outputs)
                )
        return nodes

    def _given(self, source: Tensor, shape: Shape) -> Strided:
        if source.value is not None and holds_lengths(source):
            view = self.assembler.empty(np.int64, shape)
            self.assembler.call("integers", view, False, *source.value.flat)
            return view
        return Strided.whole(
            Buffer(source.dtype, shape, source, ready=self.assembler.ready.get(source, 0))
        )

    def _run_chain(self, node: Node) -> None:
        order = self.chains.order(node, self.view_of)
        terms = self.chains.terms(node, self.assembler, self.view_of, order)
        views = [self.assembler.empty(x.dtype, x.shape, order) for x in node.outputs]
        targets = [x.transposed(order) if order else x for x in views]
        chain = Chain(chain_type(node), list(zip(terms, targets, strict=True)))
        self.assembler.call("chain", *chain.arguments())
        self._views |= zip(node.outputs, views, strict=True)

    def _run_kernel(self, node: Node) -> None:
        inputs = [None if x is None else self.view_of(x) for x in self._selection.data(node)]
        views, entry = [x for x in inputs if x is not None], self._selection.entry(node)
        assert entry is not None
        with self.assembler.in_one_region(views, [n for x in views for n in x.shape]):
            results = entry.function(self.assembler, node, *inputs)
        for x, result in zip(node.outputs, results, strict=True):
            if self._readers[x]:
                view = result() if callable(result) else result
                self._views[x] = self.assembler.assume(view, x.shape)

    def _leave_to_runtime(self, node: Node) -> None:
        inputs = [None if x is None else self.export(x) for x in node.inputs]
        # A subgraph reads these by name.
        captures = [self.export(x, x) for x in map(unaliased, node.captures)]
        ready = self.assembler.ready
        region = max((ready.get(x, 0) for x in (*inputs, *captures)), default=0)
        self._between[region].append(replace(node, inputs=inputs))
        ready |= dict.fromkeys(node.outputs, region)

    def _new_tensor(self, dtype: np.dtype, shape: Shape) -> Tensor:
        return self._graph.new_tensor((dtype, shape))
