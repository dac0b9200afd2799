"""What every optimizer is."""

from collections.abc import Callable, Sequence

from ortdata._ir import Tensor
from ortdata.optim._schedules import Schedule

Tensors = dict[str, Tensor]
Update = tuple[Tensor, Tensors]
# Gives the trainable parameters that some patterns match.
Select = Callable[[Sequence[str]], set[str]]


class Optimizer:
    """The base of all optimizers: element-wise formulas over a weight and its gradient.

    A subclass has a `learning_rate` and defines `update`. Its methods are called as the graph is
    built, on `losses.Tensor`. Weights reach `update` flattened, and small ones joined together.

    Examples
    --------
    >>> class SignSGD(optim.Optimizer):
    ...     learning_rate = 0.25
    ...     def update(self, weight, grad, slots, factors):
    ...         return weight - grad.op("Sign") * factors["rate"], {}
    >>> trainer = Trainer(layers.sequential([layers.Linear(1)], 1), optimizer=SignSGD())
    >>> trainer.set_parameters({"0.bias": [0.0]})
    >>> _ = trainer.step([[0.0]], [5.0])
    >>> trainer.predict([[0.0]]).item()
    0.25
    """

    learning_rate: float | Schedule
    # Whether `update` gets each weight by itself, and the factor "used": 1 in the rows that have a
    # gradient, and 0 in the others.
    _is_by_row = False

    def slots(self) -> dict[str, float]:
        """The arrays of state that go with each weight, and the value that they start at."""
        return {}

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        """The scalars that depend on the rate and on the updates that the weight has had."""
        return {"rate": rate}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        """The next weight, and the next value of each slot."""
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    # The rest is overridden by the optimizers that wrap others.

    def _leaves(self) -> list["Optimizer"]:
        """The optimizers whose formulas run."""
        return [self]

    def _assign(self, names: Sequence[str], select: Select) -> dict[str, int]:
        """For each parameter, its place among the leaves."""
        return dict.fromkeys(names, 0)

    def _clipped(self, grads: Sequence[Tensor], leaves: Sequence[int]) -> list[Tensor]:
        """The gradients as the leaves get them. `leaves` says which one each is for."""
        return list(grads)


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}, but must be an object from ortdata.optim, such as "
            "optim.Adam(1e-3)."
        )
    if not all(hasattr(leaf, "learning_rate") for leaf in optimizer._leaves()):
        raise TypeError(f"{type(optimizer).__name__} must have a `learning_rate`.")
