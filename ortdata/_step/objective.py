"""What is minimised: the user's choices, checked against the model and resolved to its names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ortdata import losses
from ortdata._autodiff import (
    UnsupportedOperatorError,
    learnable_weights,
    needed_inputs,
    obstacles,
    running_statistics,
)
from ortdata._builder import is_float
from ortdata._model import Model

LossSource = str | losses._Loss | Callable[[Any, Any], Any]
PenaltySource = losses._Penalty | Sequence[losses._Penalty] | None
_NAMES_TO_SHOW = 12


@dataclass(frozen=True)
class Objective:
    model: Model
    loss: losses._Loss
    # The output that `predict` gives, and the one that the loss reads, with the inputs of each.
    output: str
    output_inputs: list[str]
    scored: str
    scored_inputs: list[str]
    # Frozen parameters are in `parameters` alone.
    parameters: list[str]
    trainable: list[str]
    statistics: list[str]
    penalties: list[tuple[losses._Penalty, list[str]]]

    @property
    def loss_is_output(self) -> bool:
        return isinstance(self.loss, losses.ModelOutput)


def resolve(
    model: Model,
    loss: LossSource,
    output: str | None,
    trainable: Sequence[str] | None,
    penalty: PenaltySource,
) -> Objective:
    loss = _loss(model, loss)
    own = _float_output(model, loss.name) if isinstance(loss, losses.ModelOutput) else None
    output = _default_output(model, own) if output is None else _float_output(model, output)
    scored = own or output
    learnable = learnable_weights(model, scored)
    usual = [name for name in learnable if model.weights[name].ndim and name not in model.constants]
    chosen = usual if trainable is None else _matching(trainable, learnable, usual, "trainable")
    if not chosen:
        raise ValueError(
            f"There is nothing to train: no {'chosen ' * (trainable is not None)}float initializer "
            f"of rank 1 or more has a gradient from output {scored!r}."
        )
    if found := obstacles(model, scored, chosen):
        raise UnsupportedOperatorError.listing(found)
    parameters = {*usual, *chosen}
    return Objective(
        model=model,
        loss=loss,
        output=output,
        output_inputs=needed_inputs(model, output),
        scored=scored,
        scored_inputs=needed_inputs(model, scored),
        parameters=[name for name in learnable if name in parameters],
        trainable=chosen,
        statistics=running_statistics(model, scored),
        penalties=[(each, _penalised(each, chosen)) for each in _penalties(penalty)],
    )


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_TO_SHOW
    return ", ".join(map(repr, names[:_NAMES_TO_SHOW])) + (f" and {more} more" if more > 0 else "")


def _loss(model: Model, loss: LossSource) -> losses._Loss:
    if isinstance(loss, losses._Loss):
        return loss
    if isinstance(loss, str) and loss in losses._BY_NAME:
        return losses._BY_NAME[loss]()
    if isinstance(loss, str) and loss in model.outputs:
        return losses.ModelOutput(loss)
    if callable(loss) and not isinstance(loss, type):
        return losses._Function(loss)
    raise ValueError(
        f"loss is {loss!r}, but must be one of {some_of(list(losses._BY_NAME))}, an object from "
        f"ortdata.losses, a function, or an output of the model: {some_of(list(model.outputs))}."
    )


def _float_outputs(model: Model) -> list[str]:
    return [name for name, port in model.outputs.items() if is_float(port.dtype)]


def _float_output(model: Model, name: str) -> str:
    if name not in (names := _float_outputs(model)):
        raise ValueError(
            f"The model has no floating-point output {name!r}. It has: {some_of(names) or 'none'}."
        )
    return name


def _default_output(model: Model, own_loss: str | None) -> str:
    if not (names := _float_outputs(model)):
        raise ValueError(
            f"The model has no floating-point output to train, only {some_of(list(model.outputs))}."
        )
    return next((name for name in names if name != own_loss), names[0])


def _matching(patterns: Sequence[str], names: list[str], usual: list[str], what: str) -> list[str]:
    """A scalar is chosen only by its exact name: exporters keep plain constants that way."""
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else [n for n in usual if fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"{what} has {pattern!r}, which matches none of {some_of(usual)}.")
        chosen.update(found)
    return [name for name in names if name in chosen]


def _penalties(penalty: PenaltySource) -> list[losses._Penalty]:
    listed: Any = (
        [] if penalty is None else penalty if isinstance(penalty, list | tuple) else [penalty]
    )
    if not all(isinstance(each, losses._Penalty) for each in listed):
        raise TypeError(
            f"penalty is {penalty!r}, but must be losses.L1(strength), losses.L2(strength) or a "
            "list of them."
        )
    return [each for each in listed if each.strength]


def _penalised(penalty: losses._Penalty, trainable: list[str]) -> list[str]:
    if penalty.parameters is None:
        return trainable
    return _matching(penalty.parameters, trainable, trainable, "The penalty")
