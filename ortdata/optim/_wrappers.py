"""Optimizers that are made of others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ortdata._ir import Tensor
from ortdata._onnx.parameters import as_patterns, some_of
from ortdata._options import check_number
from ortdata.optim._base import Optimizer, Select, check_optimizer


@dataclass(frozen=True)
class ClipByGlobalNorm(Optimizer):
    """Scales all gradients down to a joint norm of at most `max_norm`, then runs `optimizer`.

    Parameters
    ----------
    optimizer : Optimizer
    max_norm : float
        Of the Euclidean norm over all the parameters that `optimizer` updates.
    """

    optimizer: Optimizer
    max_norm: float

    def __post_init__(self) -> None:
        check_optimizer(self.optimizer)
        check_number("max_norm", self.max_norm, above=True)

    def _leaves(self) -> list[Optimizer]:
        return self.optimizer._leaves()

    def _assign(self, names: Sequence[str], select: Select) -> dict[str, int]:
        return self.optimizer._assign(names, select)

    def _clipped(self, grads: Sequence[Tensor], leaves: Sequence[int]) -> list[Tensor]:
        squares = (grad.reduce("ReduceSumSquare").cast(grads[0].dtype) for grad in grads)
        scale = (self.max_norm / (reduce(Tensor.__add__, squares).sqrt() + 1e-6)).minimum(1)
        return self.optimizer._clipped([grad * scale.cast(grad.dtype) for grad in grads], leaves)


@dataclass(frozen=True)
class Groups(Optimizer):
    """Gives each parameter the optimizer of the first pattern that it matches.

    `Trainer.learning_rate` is the first optimizer's, and setting it scales them all alike.

    Parameters
    ----------
    optimizers : dict
        From a pattern, or a tuple of them, to an optimizer, as in
        ``{"*.bias": Adam(1e-3), "*": AdamW(1e-3)}``. Every trainable parameter needs one.
    """

    optimizers: Mapping[Any, Optimizer] | Sequence[tuple[Any, Optimizer]]

    def __post_init__(self) -> None:
        given = self.optimizers
        pairs = list(given.items()) if isinstance(given, Mapping) else given
        if not isinstance(pairs, list | tuple) or not pairs or isinstance(pairs[0], Optimizer):
            raise TypeError(f"Groups takes a dict from patterns to optimizers, not {given!r:.80}.")
        for _, optimizer in pairs:
            check_optimizer(optimizer)
        # Pairs, since their order counts and that of a dict is not compared.
        ordered = tuple((as_patterns("A key of Groups", key), each) for key, each in pairs)
        object.__setattr__(self, "optimizers", ordered)

    def _members(self) -> Iterator[tuple[Sequence[str], Optimizer, range]]:
        """Each pattern and optimizer, with the places of that one's leaves."""
        first = 0
        for patterns, optimizer in self.optimizers:
            yield patterns, optimizer, range(first, first := first + len(optimizer._leaves()))

    def _leaves(self) -> list[Optimizer]:
        return [leaf for _, optimizer, _ in self._members() for leaf in optimizer._leaves()]

    def _assign(self, names: Sequence[str], select: Select) -> dict[str, int]:
        assigned: dict[str, int] = {}
        for patterns, optimizer, places in self._members():
            matched = select(patterns).difference(assigned)
            own = optimizer._assign([name for name in names if name in matched], select)
            assigned |= {name: places[leaf] for name, leaf in own.items()}
        if left := [name for name in names if name not in assigned]:
            raise ValueError(
                f"No pattern of Groups matches {some_of(left)}. End with '*' for all the rest, or "
                "freeze them with `trainable`."
            )
        return assigned

    def _clipped(self, grads: Sequence[Tensor], leaves: Sequence[int]) -> list[Tensor]:
        result = dict(enumerate(grads))
        for _, optimizer, places in self._members():
            if own := [index for index, leaf in enumerate(leaves) if leaf in places]:
                inner = [places.index(leaves[index]) for index in own]
                result |= zip(own, optimizer._clipped([grads[i] for i in own], inner), strict=True)
        return list(result.values())
