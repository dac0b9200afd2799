"""What is minimised: the user's choices, checked against the model and resolved to its names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ortdata import losses
from ortdata._autodiff import UnsupportedOperatorError
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import Matcher, as_patterns, layer_weights, some_of
from ortdata._onnx.tracing import learnable_weights, needed_inputs, obstacles, running_statistics
from ortdata._passes.adapters import Adaptation, LoRA, attach, packed_weights
from ortdata._step.terms import TARGET, LossSource, Term, resolve_terms

PenaltySource = losses.Penalty | Sequence[losses.Penalty] | None
_QUANTIZED = "Quantized weights never change: adapt those of matmuls with LoRA."


@dataclass(frozen=True)
class Objective:
    """A model, its loss, and the parameters that are trained to lower it."""

    # With its adapters, if it has any.
    model: Model
    adaptation: Adaptation | None
    terms: list[Term]
    # The output that `predict` gives, its inputs, and those of the outputs that the loss reads.
    output: str
    output_inputs: list[str]
    scored_inputs: list[str]
    statistics: list[str]
    # Frozen parameters are in `parameters` alone.
    parameters: list[str] = field(default_factory=list)
    trainable: list[str] = field(default_factory=list)
    penalties: list[tuple[losses.Penalty, list[str]]] = field(default_factory=list)

    @property
    def scored_outputs(self) -> list[str]:
        return [term.output for term in self.terms]

    @property
    def parts(self) -> list[list[Term]]:
        """The terms, by what each is a mean over: the rows, or the labels that it counts."""
        by_rows = [term for term in self.terms if term.loss._ignored is None]
        apart = [[term] for term in self.terms if term.loss._ignored is not None]
        return [by_rows, *apart] if by_rows else apart

    @property
    def is_by_output(self) -> bool:
        """Whether the loss was given as a dict."""
        return self.terms[0].target != TARGET

    @property
    def loss(self) -> losses.Loss:
        """The loss, or the first of several."""
        return self.terms[0].loss

    @property
    def loss_is_output(self) -> bool:
        return not self.is_by_output and isinstance(self.loss, losses.ModelOutput)

    @property
    def loss_source(self) -> LossSource:
        """What `resolve` takes to give these terms again."""
        if not self.is_by_output:
            return self.terms[0].source
        return {term.output: (term.source, term.weight) for term in self.terms}

    @property
    def measured(self) -> dict[str, Term]:
        """The outputs that metrics may read, each with the term whose target it is held against."""
        if self.loss_is_output:
            return {self.output: self.terms[0]}
        return {term.output: term for term in self.terms}

    @property
    def adapter_parameters(self) -> list[str]:
        return self.adaptation.parameters if self.adaptation else []

    @property
    def changing(self) -> set[str]:
        """The weights that a step changes."""
        return {*self.trainable, *self.statistics}

    def training(self, trainable: Sequence[str] | None) -> Self:
        """The same objective, with these patterns of parameters to train."""
        model, scored = self.model, self.scored_outputs
        matcher = Matcher(model, are_new=bool(self.parameters))
        learnable = reached_weights(model, scored)
        listed = [name for name in learnable if model.is_parameter(name)]
        usual = [name for name in listed if name not in model.frozen]
        start = self.adapter_parameters or None
        if trainable is None:
            matched = set(start or usual)
        else:
            patterns = as_patterns("trainable", trainable)
            # "*" and "!name" mean all that can train. Other patterns ask for what they match.
            asks = start is None and "*" not in patterns and any(p[:1] != "!" for p in patterns)
            quantized = list(quantized_weights(model)) if asks and matcher.is_strict else []
            matched = matcher.select(
                "trainable",
                patterns,
                usual + quantized,
                failing=listed,
                by_name=learnable,
                start=start,
            )
            if titles := [matcher.title(name) for name in quantized if name in matched]:
                raise ValueError(
                    f"trainable takes {some_of(titles)}. {_QUANTIZED} To train only the floats "
                    "around them, take these out with a pattern that begins with '!'."
                )
        if not (chosen := [name for name in learnable if name in matched]):
            raise ValueError(_nothing_to_train(model, scored, learnable, trainable is not None))
        for output in scored:
            if found := obstacles(model, output, chosen):
                raise UnsupportedOperatorError.listing(found)
        known = {*listed, *chosen, *self.parameters}
        parameters = [name for name in learnable if name in known]
        penalties = [
            (penalty, _penalised(penalty, chosen, parameters, Matcher(model)))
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
    saved: Mapping[str, np.ndarray] | None = None,
) -> Objective:
    terms, output = resolve_terms(model, loss, output)
    scored, adaptation = [term.output for term in terms], None
    if adapter is not None:
        model, adaptation = attach(model, adapter, scored, seed, saved)
    needed = {name for each in scored for name in needed_inputs(model, each)}
    statistics = (name for each in scored for name in running_statistics(model, each))
    return Objective(
        model=model,
        adaptation=adaptation,
        terms=terms,
        output=output,
        output_inputs=needed_inputs(model, output),
        scored_inputs=[name for name in model.inputs if name in needed],
        statistics=list(dict.fromkeys(statistics)),
        penalties=[(each, []) for each in _penalties(penalty)],
    ).training(trainable)


def reached_weights(model: Model, outputs: Iterable[str]) -> list[str]:
    """The float weights that have a gradient from one of the outputs, in the model's order."""
    reached = {name for each in outputs for name in learnable_weights(model, each)}
    return [name for name in model.weights if name in reached]


def quantized_weights(model: Model) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's weight that is held as integers."""
    narrow = {n: x for n, x in model.weights.items() if x.itemsize == 1 and x.dtype != bool}
    if not narrow:
        return {}
    found = {name: narrow[name].shape for name in layer_weights(model, narrow)}
    return found | packed_weights(model)


def _nothing_to_train(model: Model, scored: list[str], learnable: list[str], asked: bool) -> str:
    fixed = [name for name in learnable if name in model.guesses and not asked]
    return (
        f"There is nothing to train: no {'chosen ' * asked}parameter has a gradient from output "
        f"{some_of(scored)}."
        + "".join(
            f" {name!r:.200} is fixed, as it {model.guesses[name]}. Name it in `trainable`."
            for name in fixed[:1]
        )
        + f" {_QUANTIZED}" * bool(quantized_weights(model))
    )


def _penalties(penalty: PenaltySource) -> list[losses.Penalty]:
    listed: Any = (
        [] if penalty is None else penalty if isinstance(penalty, list | tuple) else [penalty]
    )
    if not all(isinstance(each, losses.Penalty) for each in listed):
        raise TypeError(
            f"penalty is {penalty!r:.200}, but must be losses.L1(strength), losses.L2(strength) or "
            "a list of them."
        )
    return [each for each in listed if each.strength]


def _penalised(
    penalty: losses.Penalty, trainable: list[str], parameters: list[str], matcher: Matcher
) -> list[str]:
    if penalty.parameters is None:
        return trainable
    matched = matcher.select("The penalty", penalty.parameters, parameters)
    return [name for name in trainable if name in matched]
