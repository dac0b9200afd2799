"""What is minimised: the user's choices, checked against the model and resolved to its names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ortdata import losses
from ortdata._adapters import Adaptation, LoRA, attach
from ortdata._autodiff import (
    UnsupportedOperatorError,
    learnable_weights,
    needed_inputs,
    obstacles,
    running_statistics,
)
from ortdata._builder import is_float
from ortdata._model import Matcher, Model, some_of

LossSource = str | losses._Loss | Callable[[Any, Any], Any]
PenaltySource = losses._Penalty | Sequence[losses._Penalty] | None


@dataclass(frozen=True)
class Objective:
    """A model, its loss, and the parameters that are trained to lower it."""

    # With its adapters, if it has any.
    model: Model
    adaptation: Adaptation | None
    loss: losses._Loss
    # The output that `predict` gives, and the one that the loss reads, with the inputs of each.
    output: str
    output_inputs: list[str]
    scored: str
    scored_inputs: list[str]
    statistics: list[str]
    # Frozen parameters are in `parameters` alone.
    parameters: list[str] = field(default_factory=list)
    trainable: list[str] = field(default_factory=list)
    penalties: list[tuple[losses._Penalty, list[str]]] = field(default_factory=list)

    @property
    def loss_is_output(self) -> bool:
        return isinstance(self.loss, losses.ModelOutput)

    @property
    def loss_source(self) -> LossSource:
        """What `resolve` takes to give this loss again."""
        return getattr(self.loss, "function", self.loss)

    @property
    def adapter_parameters(self) -> list[str]:
        return self.adaptation.parameters if self.adaptation else []

    @property
    def changing(self) -> set[str]:
        """The weights that a step changes."""
        return {*self.trainable, *self.statistics}

    def training(self, trainable: Sequence[str] | None) -> Self:
        """The same objective, with these patterns of parameters to train."""
        model, matcher = self.model, Matcher(self.model)
        learnable = learnable_weights(model, self.scored)
        usual = [n for n in learnable if model.weights[n].ndim and n not in model.constants]
        start = self.adapter_parameters or None
        # A scalar is chosen only by its exact name: exporters keep plain constants that way.
        matched = (
            set(start or usual)
            if trainable is None
            else matcher.select("trainable", trainable, usual, by_name=learnable, start=start)
        )
        if not (chosen := [name for name in learnable if name in matched]):
            raise ValueError(
                f"There is nothing to train: no {'chosen ' * (trainable is not None)}float "
                f"initializer of rank 1 or more has a gradient from output {self.scored!r}."
            )
        if found := obstacles(model, self.scored, chosen):
            raise UnsupportedOperatorError.listing(found)
        known = {*usual, *chosen, *self.parameters}
        parameters = [name for name in learnable if name in known]
        penalties = [
            (penalty, _penalised(penalty, chosen, parameters, matcher))
            for penalty, _ in self.penalties
        ]
        return replace(self, parameters=parameters, trainable=chosen, penalties=penalties)


def resolve(
    model: Model,
    loss: LossSource,
    output: str | None,
    trainable: Sequence[str] | None,
    penalty: PenaltySource,
    *,
    adapter: LoRA | None = None,
    seed: int = 0,
) -> Objective:
    loss = _loss(model, loss)
    own = _float_output(model, loss.name) if isinstance(loss, losses.ModelOutput) else None
    output = _default_output(model, own) if output is None else _float_output(model, output)
    scored, adaptation = own or output, None
    if adapter is not None:
        model, adaptation = attach(model, adapter, [scored], seed)
    return Objective(
        model=model,
        adaptation=adaptation,
        loss=loss,
        output=output,
        output_inputs=needed_inputs(model, output),
        scored=scored,
        scored_inputs=needed_inputs(model, scored),
        statistics=running_statistics(model, scored),
        penalties=[(each, []) for each in _penalties(penalty)],
    ).training(trainable)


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


def _penalised(
    penalty: losses._Penalty, trainable: list[str], parameters: list[str], matcher: Matcher
) -> list[str]:
    if penalty.parameters is None:
        return trainable
    matched = matcher.select("The penalty", penalty.parameters, parameters)
    return [name for name in trainable if name in matched]
