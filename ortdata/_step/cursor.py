"""The step for a device: it finds its own batch and scalars, and sums its own loss.

A captured CUDA graph has fixed addresses. So the batch's inputs are whole pools of rows, all that
changes from step to step is in tables, and a cursor says which line of them is next.
"""

from dataclasses import dataclass

import numpy as np

from ortdata._ir import Graph, Tensor
from ortdata._step.graphs import (
    Built,
    Recipe,
    backward,
    descend,
    loss_names,
    loss_outputs,
    state_inputs,
)
from ortdata._step.layout import next_name
from ortdata._step.scalars import RNG_COUNTER, scalar_name
from ortdata._step.signature import Signature
from ortdata._step.split import batch_sums, sum_shapes

CURSOR = "ortdata:cursor"
# A line has the numbers of its batch's rows in the pools.
ROWS = "ortdata:rows"
# A line has the batch's share of each column of a `RunningLoss`, whose totals are SUMS.
SHARES = "ortdata:shares"
SUMS = "ortdata:sums"
LAST_LOSS = "ortdata:last_loss"
# Of one batch among a step's: its RNG counter, and whether others have been summed before it.
PART = "ortdata:part"


@dataclass(frozen=True)
class CursorGraph:
    """Builds so many steps, one after the other, as one graph."""

    steps: int

    def __call__(self, recipe: Recipe, signature: Signature) -> Built:
        graph = Graph()
        pools = _pools(graph, signature)
        rows = graph.input(ROWS, np.int64, ["lines", signature[0].shape[0]])
        counters = graph.input(RNG_COUNTER, np.float64, ["lines"])
        tables = {
            name: graph.input(scalar_name(name), recipe.layout.dtype, ["lines"])
            for name in recipe.optimizer.factors(counters, 1.0)
        }
        columns = 2 * len(loss_names(recipe.objective))
        shares = graph.input(SHARES, np.float64, ["lines", columns])
        state = state_inputs(graph, recipe.layout)
        cursor, sums = graph.input(CURSOR, np.int64, []), graph.input(SUMS, np.float64, [columns])
        for step in range(self.steps):
            if step:
                state = {name: _stored(x) for name, x in state.items()}
                cursor, sums = _stored(cursor), _stored(sums)
            batch = {name: _at(pool, _at(rows, cursor)) for name, pool in pools.items()}
            found = backward(recipe, batch, state, _at(counters, cursor))
            scalars = {name: _at(table, cursor) for name, table in tables.items()}
            loss, state = descend(recipe, state, found, scalars)
            loss, *parts = (x.cast(np.float64) for x in loss_outputs(loss, found.loss).values())
            twice = [x.reshape([1]) for x in (loss, *parts) for _ in range(2)]
            losses = graph.concat(twice, 0) if parts else loss
            sums, cursor = sums + losses * _at(shares, cursor), cursor + 1
        carried = state | {CURSOR: cursor, SUMS: sums}
        outputs = {next_name(name): x for name, x in carried.items()} | {LAST_LOSS: loss}
        return Built(outputs, found.loss.domains)


def running_sums_graph(recipe: Recipe, signature: Signature) -> Built:
    """Adds the sums of the batch that ROWS names to those of the step so far."""
    graph = Graph()
    rows, part = graph.input(ROWS, np.int64, signature[0].shape[:1]), graph.input(PART, float, [2])
    batch = {name: _at(pool, rows) for name, pool in _pools(graph, signature).items()}
    counter, follows = (x.reshape([]) for x in part.split(0, [1, 1]))
    built = batch_sums(recipe, batch, counter)
    outputs = {}
    for name, shape in sum_shapes(recipe).items():
        earlier = (follows > 0).where(graph.input(name, recipe.layout.dtype, shape), 0)
        outputs[next_name(name)] = earlier + built.outputs[name]
    return Built(outputs, built.domains)


def _pools(graph: Graph, signature: Signature) -> dict[str, Tensor]:
    return {name: graph.input(name, dtype, ["pool", *dims[1:]]) for name, dtype, dims in signature}


def _at(table: Tensor, lines: Tensor) -> Tensor:
    """A Lookup is a Gather whose indices are known to be in range."""
    graph, shape = table.graph, [*lines.shape, *table.shape[1:]]
    found = graph.add_node("Gather", [table, lines], {"axis": 0}, [shape])
    return graph.composite("Lookup", [table, lines], {"axis": 0}, found)[0].detach()


def _stored(x: Tensor) -> Tensor:
    """A leaf in memory, as an input is, so that each step is built and compiled like the first."""
    return x.graph.composite("Stored", [x], {}, [x])[0].detach()
