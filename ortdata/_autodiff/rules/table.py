"""The two tables that make an operator trainable.

A *rule* gives the gradients of a node's inputs from those of its outputs. A *lowering* rewrites
a node of the user's model, as it is traced, in operators that have rules.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from ortdata._ir import Graph, Tensor

Gradients = Sequence[Tensor | None]
_KINDS_SHOWN = 8
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """How an operator is differentiated."""

    # (node, a gradient or None for each output) -> a gradient or None for each leading input
    function: Callable[..., Gradients]
    # The gradients may have the broadcast shape of the inputs; the engine sums them back.
    broadcasts: bool = False


@dataclass
class Mode:
    """What a trace is for, and what it leaves besides its outputs."""

    training: bool = False
    seed: int = 0
    # A float64 scalar that differs from one batch to the next. Random samples derive from it.
    counter: Tensor | None = None
    # The next value of each running statistic, by its initializer's name.
    statistics: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_seeded(self) -> bool:
        return self.training and self.counter is not None

    def in_iteration(self, iteration: Tensor | None, stride: int) -> Self:
        """With other random samples for each iteration of a loop."""
        if self.counter is None or iteration is None:
            return self
        return replace(self, counter=self.counter + iteration.cast(self.counter.dtype) * stride)


@dataclass(frozen=True)
class Call:
    """A node of the user's model, with tensors for inputs. `index` is its place in the model."""

    graph: Graph
    mode: Mode
    index: int
    op: str
    inputs: list[Any]
    input_names: Sequence[str]
    # With the standard's defaults filled in.
    attributes: dict[str, Any]
    n_outputs: int
    # (operator, inputs, attributes, number of outputs) -> outputs
    replay: Callable[[str, Sequence[Any], dict[str, Any], int], Sequence[Any]] | None = None

    def standard(self, op: str, /, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """A standard operator's first output, traced as if the model had that node here."""
        assert self.replay is not None
        return self.replay(op, inputs, attributes, 1)[0]

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)


# A lowering gives the node's outputs, or None to keep the node.
Lowering = Callable[[Call], Sequence[Tensor | None] | None]

RULES: dict[str, Rule] = {}
LOWERINGS: dict[tuple[str, str], Lowering] = {}
# For a lowered operator with settings among its inputs: the positions of those that get a gradient.
DIFFERENTIABLE: dict[tuple[str, str], Container[int]] = {}


def rule(*ops: str, broadcasts: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(ops, Rule(function, broadcasts)))
        return function

    return register


def lowering(
    *ops: str, domain: str = "", differentiable: Container[int] | None = None
) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update({(domain, op): function for op in ops})
        if differentiable is not None:
            DIFFERENTIABLE.update({(domain, op): differentiable for op in ops})
        return function

    return register


class UnsupportedOperatorError(NotImplementedError, ValueError):
    """The model cannot be differentiated as it is."""

    __module__ = "ortdata"

    @classmethod
    def using(cls, node: str, option: str) -> Self:
        return cls(
            f"The model's {node} uses {option}, which cannot be trained through. Export the model "
            "without it."
        )

    @classmethod
    def listing(cls, nodes: Iterable[str]) -> Self:
        """Each is an operator, perhaps with a name. A few stand for all of their kind."""
        kinds = defaultdict(list)
        for node in nodes:
            kinds[node.partition(" ")[0]].append(node)
        counted = [
            ", ".join(dict.fromkeys(same[:2]))
            + f" ({len(same)} in all)" * (len(set(same[:2])) < len(same))
            for same in list(kinds.values())[:_KINDS_SHOWN]
        ]
        if len(kinds) > _KINDS_SHOWN:
            counted.append(f"and {len(kinds) - _KINDS_SHOWN} other operators")
        return cls(
            "These nodes lie between a trainable parameter and the loss, and have no gradient "
            f"rule: {', '.join(counted)}. Replace them, or use `trainable` to train only the "
            "parameters that come after them."
        )
