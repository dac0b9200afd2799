"""Loops, and other nodes that hold a subgraph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from ortdata._ir.inference import TensorType, listed
from ortdata._ir.sizes import Dim, owners
from ortdata._ir.tensor import Node, ShapeError, Tensor
from ortdata._ir.walk import ancestors, reads, unaliased

Tensors = Sequence[Tensor]
# (states, a slice of each sequence) -> (next states, results)
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


@dataclass(eq=False)
class Body:
    """A subgraph, as the value of an attribute."""

    inputs: Tensors
    outputs: Tensors
    nodes: list[Node]

    @classmethod
    def between(cls, inputs: Tensors, outputs: Tensors) -> "Body":
        """What does not depend on the inputs stays outside, and is computed once."""
        given, inside, nodes = set(inputs), set(inputs), []

        def computed(tensors: Tensors) -> list[Tensor]:
            return [x for x in map(unaliased, tensors) if x not in given]

        for node in ancestors(computed(outputs), lambda node: computed(reads(node))):
            if inside.intersection(reads(node)):
                inside.update(node.outputs)
                nodes.append(node)
        return cls(inputs, outputs, nodes)

    @property
    def tensors(self) -> set[Tensor]:
        return {*self.inputs, *(x for node in self.nodes for x in node.outputs)}

    @property
    def captures(self) -> list[Tensor]:
        """The outer tensors that it reads."""
        inside = self.tensors
        used = [*map(unaliased, self.outputs), *(x for node in self.nodes for x in reads(node))]
        return [x for x in dict.fromkeys(used) if x not in inside]

    def outer_shape(self, x: Tensor) -> list[Dim | None]:
        """x's shape, with None for a length that can be asked only inside the body."""
        names = {each.name for each in self.tensors}
        return [None if names & owners(dim) else dim for dim in x.shape]


def scan(
    step: Step, states: Tensors, sequences: Tensors, *, reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` along the first axis of the sequences: the last states, and stacked results."""
    carried, slices = placeholders(states), placeholders(sequences, sliced=True)
    next_states, results = step(carried, slices)
    body = Body.between([*carried, *slices], [*next_states, *results])
    return scan_body(body, states, sequences, reverse=reverse)


def placeholders(tensors: Tensors, *, sliced: bool = False) -> list[Tensor]:
    """Inputs for a body, which stand for these tensors or for their slices."""
    return [x.graph.new_tensor((x.dtype, x.shape[sliced:])) for x in tensors]


def scan_body(
    body: Body, states: Tensors, sequences: Tensors, *, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Like `scan`, for a step that is already traced."""
    results = body.outputs[len(states) :]
    attributes = {
        "body": body,
        "num_scan_inputs": len(sequences),
        "scan_input_directions": [int(reverse)] * len(sequences),
        "scan_output_directions": [int(reverse)] * len(results) or None,
    }
    types = [(x.dtype, x.shape) for x in states]
    types += [(x.dtype, (sequences[0].shape[0], *x.shape)) for x in results]
    outputs = sequences[0].graph.add_node(
        "Scan", [*states, *sequences], attributes, types=types, captures=body.captures
    )
    return outputs[: len(states)], outputs[len(states) :]


@dataclass(eq=False)
class ForeignBody:
    """A subgraph from a user's model, with the outer tensors that it reads by name."""

    proto: onnx.GraphProto
    captures: dict[str, Tensor]


def loop(
    step: Callable[[Tensor, Tensors], tuple[Tensor, Tensors, Tensors]],
    count: Tensor | None,
    condition: Tensor | None,
    states: Tensors,
) -> tuple[list[Tensor], list[Tensor], Dim]:
    """Run `step(iteration, states)`, which gives whether to continue, the next states and results.

    Gives the last states, the stacked results, and the number of iterations. The states keep their
    shapes, and no more than `count` iterations run.
    """
    graph = (count if count is not None else condition).graph  # type: ignore[union-attr]
    iteration, running = (graph.new_tensor((np.dtype(kind), ())) for kind in (np.int64, bool))
    carried = placeholders(states)
    goes_on, next_states, results = step(iteration, carried)
    body = Body.between(
        [iteration, running, *carried], [goes_on, *next_states, *results, iteration]
    )
    types: list[TensorType] = [(x.dtype, x.shape) for x in states]
    types += [(x.dtype, [None, *body.outer_shape(x)]) for x in (*results, iteration)]
    *outputs, iterations = graph.add_node(
        "Loop", [count, condition, *states], {"body": body}, types=types, captures=body.captures
    )
    (length,) = iterations.shape
    never_stops = goes_on.scalar is True and (condition is None or condition.scalar is True)
    if never_stops and count is not None and count.value is not None:
        length = max(count.scalar, 0) if count.is_constant else listed(count)[0]
    stacks = [x.assuming([length, *x.shape[1:]]) for x in outputs[len(states) :]]
    return outputs[: len(states)], stacks, length


def branch(run: Callable[[Tensors], Tensors], inputs: Tensors) -> Body:
    """A body for `choose`. What `run` computes from the inputs runs only if it is chosen."""
    entries = placeholders(inputs)
    inner = Body.between(entries, run(entries))
    read = set(Body([], inner.outputs, inner.nodes).captures)
    copies = [
        Node("Identity", [x], {}, 0, outputs=[entry])
        for x, entry in zip(inputs, entries, strict=True)
        if entry in read
    ]
    return Body([], inner.outputs, [*copies, *inner.nodes])


def choose(condition: Tensor, then: Body, otherwise: Body) -> list[Tensor]:
    """The outputs of one of two branches."""
    types: list[TensorType] = []
    for a, b in zip(then.outputs, otherwise.outputs, strict=True):
        if a.rank != b.rank:
            raise ShapeError(f"The branches of If give shapes {a.shape} and {b.shape}.")
        pairs = zip(then.outer_shape(a), otherwise.outer_shape(b), strict=True)
        types.append((a.dtype, [mine if mine == theirs else None for mine, theirs in pairs]))
    bodies = {"then_branch": then, "else_branch": otherwise}
    captures = [*then.captures, *otherwise.captures]
    return condition.graph.add_node("If", [condition], bodies, types=types, captures=captures)
