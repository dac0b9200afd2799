"""A graph on its way through a back end's passes, and what the caller tells them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortdata._ir import Graph, Node, Tensor


@dataclass(frozen=True)
class InPlace:
    """Which of a step's outputs are written over its inputs."""

    loss: str
    # For each group of arrays with one shape, weights first: each input's output.
    groups: Sequence[Mapping[str, str]]

    @property
    def arrays(self) -> list[str]:
        return [name for group in self.groups for name in group]


@dataclass(frozen=True)
class CompileOptions:
    # None is the default for the size of the graph.
    threads: int | None = 1
    # The fewest processor cycles that are worth a task. Handing one out costs about a tenth.
    grain: int = 30_000
    in_place: InPlace | None = None
    # How inputs move on if one call takes several steps: by "rows", or by one element a "step".
    paging: Mapping[str, str] = field(default_factory=dict)
    device: str = "cpu"
    # Whether its tensor cores may round the operands of a float32 matmul.
    tf32: bool = False
    # For a profile: each instruction is added to this list, and marked with its place there.
    marked: list[Any] | None = None


@dataclass(frozen=True)
class Compilation:
    """A graph, and what a back end's passes have made of it so far."""

    graph: Graph
    outputs: Mapping[str, Tensor]
    options: CompileOptions
    # In order. None stands for the standard operators that compute the outputs.
    nodes: Sequence[Node] | None = None
    # Inputs besides the graph's own.
    parts: Sequence[Tensor] = ()
    # The elements of the largest tensor of a step, where the nodes do not show it.
    largest: float = 0
    # The CUDA source of each kernel that a node launches, by its name.
    kernels: Mapping[str, str] = field(default_factory=dict)


Pass = Callable[[Compilation], Compilation]
# From a graph's outputs to the nodes that one runtime runs.
Pipeline = Sequence[Pass]
