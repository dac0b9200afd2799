"""The user's `loss`, as a weighted sum of losses that each read one output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ortdata import losses
from ortdata._ir import is_float
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import some_of
from ortdata._options import check_number

OneLoss = str | losses.Loss | Callable[..., Any]
LossSource = OneLoss | Mapping[str, OneLoss | tuple[OneLoss, float]]
TARGET = "ortdata:target"


@dataclass(frozen=True)
class Term:
    """One output's share of the loss."""

    output: str
    loss: losses.Loss
    weight: float = 1.0
    # The graph's input for its target.
    target: str = TARGET

    @property
    def source(self) -> OneLoss:
        """The loss as a user gives it."""
        return self.loss.function if isinstance(self.loss, losses.FunctionLoss) else self.loss

    @cached_property
    def takes_target(self) -> bool:
        return self.loss._target_use is not losses.TargetUse.NONE

    @cached_property
    def needs_target(self) -> bool:
        return self.loss._target_use is losses.TargetUse.NEEDED

    def target_in(self, y: Any, rows: Any) -> Any:
        """What the output is held against, in these rows of y."""
        target = y.get(self.output) if isinstance(y, dict) else y
        return None if target is None else self.loss._labels(target[rows])


def resolve_terms(model: Model, loss: LossSource, output: str | None) -> tuple[list[Term], str]:
    """The terms, and the output to predict."""
    output = None if output is None else _float_output(model, output)
    if not isinstance(loss, Mapping):
        one = _loss(model, loss)
        own = _float_output(model, one.name) if isinstance(one, losses.ModelOutput) else None
        output = output or _default_output(model, own)
        return [Term(own or output, one)], output
    if not loss:
        raise ValueError("loss is an empty dict, but must give a loss for some output.")
    terms = [_term(model, name, given) for name, given in loss.items()]
    predictions = (term.output for term in terms if not isinstance(term.loss, losses.ModelOutput))
    return terms, output or next(predictions, None) or _default_output(model, terms[0].output)


def _term(model: Model, output: str, given: Any) -> Term:
    is_weighted = isinstance(given, tuple | list) and len(given) == 2
    source, weight = given if is_weighted else (given, 1)
    check_number(f"The weight of the loss of {output!r}", weight)
    loss = _loss(model, source)
    if isinstance(loss, losses.ModelOutput) and loss.name != output:
        raise ValueError(f"The loss of {output!r} is the output {loss.name!r}. Make that its key.")
    return Term(_float_output(model, output), loss, float(weight), f"{TARGET}:{output}")


def _loss(model: Model, loss: OneLoss) -> losses.Loss:
    if isinstance(loss, losses.Loss):
        return loss
    if isinstance(loss, str) and loss in losses._BY_NAME:
        return losses._BY_NAME[loss]()
    if isinstance(loss, str) and loss in model.outputs:
        return losses.ModelOutput(loss)
    if callable(loss) and not isinstance(loss, type):
        return losses.FunctionLoss(loss)
    raise ValueError(
        f"loss is {loss!r:.200}, but must be one of {some_of(list(losses._BY_NAME))}, an object "
        "from ortdata.losses, a function, or an output of the model: "
        f"{some_of(list(model.outputs))}."
    )


def _float_outputs(model: Model) -> list[str]:
    return [name for name, port in model.outputs.items() if is_float(port.dtype)]


def _float_output(model: Model, name: str) -> str:
    if name not in (names := _float_outputs(model)):
        raise ValueError(
            f"The model has no floating-point output {name!r:.200}. "
            f"It has: {some_of(names) or 'none'}."
        )
    return name


def _default_output(model: Model, own_loss: str | None) -> str:
    if not (names := _float_outputs(model)):
        raise ValueError(
            f"The model has no floating-point output to train, only {some_of(list(model.outputs))}."
        )
    return next((name for name in names if name != own_loss), names[0])
