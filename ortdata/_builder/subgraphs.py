"""Loops, and other nodes that hold a subgraph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from ortdata._builder.tensor import Node, Tensor
from ortdata._builder.walk import ancestors, reads, unaliased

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
