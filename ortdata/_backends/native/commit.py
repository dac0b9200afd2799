"""The update of the state in place, as the last instruction of a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortdata._backends.compilation import InPlace
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.expressions import Chain
from ortdata._backends.native.regions import Regions
from ortdata._backends.native.sparse_gradients import shortcut
from ortdata._ir import COMPOSITE_DOMAIN, Node, Tensor

# The steps taken, and those refused.
COUNTERS = "ortdata:counters"
# The least and the most in each array of state, or NaN where that is not known.
BOUNDS = "ortdata:bounds"


def store_node(values: Sequence[Tensor]) -> Node:
    """A node that ends one chain in all of a group's next values."""
    graph = values[0].graph
    node = Node("Store", list(values), {}, graph.next_order(), COMPOSITE_DOMAIN)
    node.outputs = [graph.new_tensor((x.dtype, x.shape), node) for x in values]
    return node


def commit(
    regions: Regions, plan: InPlace, stores: Sequence[Node], loss: Tensor, sparse: Sequence[Node]
) -> None:
    """`sparse` has the SparseRows nodes whose tables are not written."""
    graph, assembler = loss.graph, regions.assembler
    assembler.source = None
    state = {name: regions.view_of(graph.tensor_named(name)) for name in plan.arrays}
    rows = {view.buffer: row for row, view in enumerate(state.values())}
    tables = {regions.view_of(node.output).buffer: node.inputs for node in sparse}
    updates: list[Any] = []
    for group, store in zip(plan.groups, stores, strict=True):
        targets = [state[name] for name in group]

        def view_of(
            x: Tensor, targets: list[Strided] = targets, size: Any = store.output.size
        ) -> Strided:
            view = regions.view_of(x)
            is_own = (
                view.is_whole
                and view.size == size
                and any(view.buffer is t.buffer for t in targets)
            )
            # Any other part of the state may have been written by the time that it is read.
            return assembler.copy(view) if view.buffer in rows and not is_own else view

        terms = regions.chains.terms(store, assembler, view_of)
        idle = shortcut(terms, targets, tables) if tables else None
        chain = Chain(store.output.dtype, list(zip(terms, targets, strict=True)))
        views, listed = [*chain.inputs, *chain.outputs], []
        for place, view in enumerate(chain.inputs):
            if view.buffer in tables:
                listed += [
                    place,
                    *(assembler.dense(regions.view_of(x)) for x in tables[view.buffer]),
                ]
                # It is never read, and so any view of its size can stand for it.
                chain.inputs[place] = targets[0]
        updates += [*chain.arguments(), len(listed) // 3, *listed, bool(listed and idle)]
        if listed and idle:
            updates += [len(idle.zeros), *idle.zeros, idle.factor]
        updates += [rows.get(view.buffer, -1) for view in views]
    counters = regions.view_of(graph.input(COUNTERS, np.int64, [2]))
    bounds = regions.view_of(graph.input(BOUNDS, np.float64, [len(state), 2]))
    assembler.call("commit", regions.view_of(loss), counters, bounds, len(stores), *updates)
