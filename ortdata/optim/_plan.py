"""An optimizer, bound to the parameters of one trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ortdata._autodiff import call_user
from ortdata._ir import Tensor, may_equal
from ortdata.optim._base import Optimizer, Select, Tensors, Update
from ortdata.optim._schedules import as_schedule


class Cohort(NamedTuple):
    """Parameters that have the same formulas and scalars, and so may be updated as one array."""

    leaf: int = 0
    # The step at which they began to train. Adam's corrections count from there, as in PyTorch.
    first_step: int = 0

    @property
    def prefix(self) -> str:
        return f"{self.leaf}@{self.first_step}:" if any(self) else ""


@dataclass(frozen=True)
class UpdatePlan:
    """Says which formulas update each parameter, and applies them."""

    optimizer: Optimizer
    cohorts: dict[str, Cohort]

    @classmethod
    def of(
        cls,
        optimizer: Optimizer,
        names: Sequence[str],
        select: Select,
        first_steps: Mapping[str, int],
    ) -> Self:
        leaves = optimizer._assign(names, select)
        return cls(optimizer, {n: Cohort(leaves[n], first_steps.get(n, 0)) for n in names})

    def slots(self, cohort: Cohort) -> dict[str, float]:
        return self._leaf(cohort).slots()

    def is_by_row(self, cohort: Cohort) -> bool:
        """Whether its weights must each be an array of their own."""
        return self._leaf(cohort)._is_by_row

    def learning_rate(self, step: int) -> float:
        return as_schedule(self._leaf(Cohort()).learning_rate)(step)

    def factors(self, step: Tensor, rate_scale: Tensor | float) -> Tensors:
        """Every cohort's scalars, for the update that follows `step` others."""
        found: Tensors = {}
        for cohort in sorted(set(self.cohorts.values())):
            leaf, first = self._leaf(cohort), cohort.first_step
            rate = call_user(as_schedule(leaf.learning_rate).rate, step) * rate_scale
            own = call_user(leaf.factors, rate, (step - first).maximum(0) if first else step)
            found |= {cohort.prefix + name: x for name, x in own.items()}
        return found

    def apply(
        self,
        cohorts: Sequence[Cohort],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        slots: Sequence[Tensors],
        factors: Mapping[str, Tensor],
        rows: Sequence[int],
    ) -> list[Update]:
        """The next value and slots of each array of weights, which has so many rows."""
        used = [
            {"used": _used_rows(grad, count)} if self.is_by_row(cohort) else {}
            for cohort, grad, count in zip(cohorts, grads, rows, strict=True)
        ]
        grads = self.optimizer._clipped(grads, [cohort.leaf for cohort in cohorts])
        arrays = zip(cohorts, weights, grads, slots, used, strict=True)
        return [self._update(*each, factors) for each in arrays]

    def _update(
        self,
        cohort: Cohort,
        weight: Tensor,
        grad: Tensor,
        slots: Tensors,
        used: Tensors,
        factors: Mapping[str, Tensor],
    ) -> Update:
        leaf, prefix = self._leaf(cohort), cohort.prefix
        own = {
            name.removeprefix(prefix): x.cast(weight.dtype)
            for name, x in factors.items()
            if name.startswith(prefix)
        }
        match result := call_user(leaf.update, weight, grad, slots, own | used):
            case (Tensor() as updated, dict() as kept) if kept.keys() == slots.keys():
                for name, x in [("weight", updated), *kept.items()]:
                    _check_like(weight, x, f"The next {name!r} from {type(leaf).__name__}.update")
                return updated, kept
        raise TypeError(
            f"{type(leaf).__name__}.update gave {result!r}, but must give the next weight, and a "
            f"dict with the next value of each of the slots {list(slots)}."
        )

    def _leaf(self, cohort: Cohort) -> Optimizer:
        return self.optimizer._leaves()[cohort.leaf]


def _used_rows(grad: Tensor, rows: int) -> Tensor:
    """In the gradient's shape and type: 1 in each row that is not all zeros, and else 0."""
    table = grad.reshape([rows, grad.size // rows])
    used = (~abs(table).sum(1, keepdims=True).equals(0)).cast(grad.dtype).expand(table.shape)
    return grad.graph.composite("UsedRows", [grad], {"rows": rows}, [used.reshape(grad.shape)])[0]


def _check_like(weight: Tensor, x: object, what: str) -> None:
    """The next state takes the place of the last, so it must fit there."""
    if not (
        isinstance(x, Tensor)
        and x.dtype == weight.dtype
        and (x.known_shape is None or may_equal(x.shape, weight.shape))
    ):
        raise TypeError(
            f"{what} is {x!r}, but must be a tensor of the weight's type and shape, "
            f"{weight.dtype} and {weight.shape}."
        )
