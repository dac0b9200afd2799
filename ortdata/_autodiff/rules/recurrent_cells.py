"""One step of each recurrent operator. States and gates have a column for each row of the batch.

That way round the weight is a Gemm's left side, which the runtime reads in place. It would copy
a right side into its own layout at every step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ortdata._autodiff.rules.activations import softplus
from ortdata._autodiff.rules.recurrent_loop import times
from ortdata._autodiff.rules.table import Call, UnsupportedOperatorError
from ortdata._ir import Step, Tensor, Tensors

Activation = Callable[[Tensor], Tensor]

# Each function, with the defaults of the settings that it takes: alpha, then beta.
# They are the runtime's, which for Affine and ThresholdedRelu are not those of the operators.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "Affine": (lambda a, b, x: x * a + b, (0.0, 0.0)),
    "Elu": (lambda a, x: x.op("Elu", alpha=a), (1.0,)),
    "HardSigmoid": (lambda a, b, x: x.op("HardSigmoid", alpha=a, beta=b), (0.2, 0.5)),
    "LeakyRelu": (lambda a, x: x.op("LeakyRelu", alpha=a), (0.01,)),
    "Relu": (lambda x: x.op("Relu"), ()),
    "ScaledTanh": (lambda a, b, x: (x * b).op("Tanh") * a, (None, None)),
    "Sigmoid": (lambda x: x.op("Sigmoid"), ()),
    "Softplus": (softplus, ()),
    "Softsign": (lambda x: x.op("Softsign"), ()),
    "Tanh": (lambda x: x.op("Tanh"), ()),
    "ThresholdedRelu": (lambda a, x: x.op("ThresholdedRelu", alpha=a), (0.0,)),
}


@dataclass
class Direction:
    """One direction's share of a node's weights and activations."""

    call: Call
    input_weights: Tensor
    hidden_weights: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    # What a step reads, as a leaf, and the weight that it stands for.
    leaves: dict[Tensor, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return int(self.call["hidden_size"])

    def leaf(self, weight: Tensor) -> Tensor:
        self.leaves[leaf := weight.detach()] = weight
        return leaf

    def clipped(self, x: Tensor) -> Tensor:
        limit = self.call["clip"]
        return x if limit is None else x.op("Clip", -limit, limit)


@dataclass(frozen=True)
class Cell:
    # A weight and a bias for each projection of the input. `step` gets a slice of each.
    projections: list[tuple[Tensor, Tensor]]
    step: Step


def rnn(direction: Direction) -> Cell:
    (f,), weights = direction.activations, direction.leaf(direction.hidden_weights)

    def step(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        h = f(direction.clipped(times(weights, states[0]) + inputs[0]))
        return [h], [h]

    return Cell([(direction.input_weights, direction.input_bias + direction.hidden_bias)], step)


def gru(direction: Direction) -> Cell:
    (f, g), size = direction.activations, direction.size
    parts = [2 * size, size]
    gate_weights, new_weights = map(direction.leaf, direction.hidden_weights.split(0, parts))
    biases = (direction.input_bias + direction.hidden_bias).split(0, parts)
    if resets_last := direction.call["linear_before_reset"]:
        biases[1] = direction.input_bias.split(0, parts)[1]
        inner_bias = direction.leaf(direction.hidden_bias.split(0, parts)[1].unsqueeze(1))

    def step(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (h,), (to_gates, to_new) = states, inputs
        keep, reset = f(direction.clipped(times(gate_weights, h) + to_gates)).split(0, [size] * 2)
        if resets_last:
            recalled = reset * (times(new_weights, h) + inner_bias)
        else:
            recalled = times(new_weights, reset * h)
        new = g(direction.clipped(recalled + to_new))
        h = new + keep * (h - new)
        return [h], [h]

    return Cell(list(zip(direction.input_weights.split(0, parts), biases, strict=True)), step)


def lstm(direction: Direction) -> Cell:
    (f, g, squash), size = direction.activations, direction.size
    weights = direction.leaf(direction.hidden_weights)
    peepholes: list[Tensor | None] = [None] * 3
    if direction.peepholes is not None:
        peepholes = list(map(direction.leaf, direction.peepholes.unsqueeze(1).split(0, [size] * 3)))

    def gate(x: Tensor, peephole: Tensor | None, c: Tensor) -> Tensor:
        return f(direction.clipped(x if peephole is None else x + peephole * c))

    def step(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        h, c = states
        to_write, to_read, to_keep, to_new = (times(weights, h) + inputs[0]).split(0, [size] * 4)
        write = gate(to_write, peepholes[0], c)
        keep = 1 - write if direction.call["input_forget"] else gate(to_keep, peepholes[2], c)
        c = keep * c + write * g(direction.clipped(to_new))
        h = gate(to_read, peepholes[1], c) * squash(c)
        return [h, c], [h]

    return Cell([(direction.input_weights, direction.input_bias + direction.hidden_bias)], step)


def read_activations(call: Call, names: Sequence[str]) -> list[Activation]:
    """Each function takes the next alpha and the next beta, if it has any use for them."""
    given = [iter(call[f"activation_{setting}"] or ()) for setting in ("alpha", "beta")]
    return [_activation(call.op, name, given) for name in names]


def _activation(op: str, name: str, given: Sequence[Iterator[float]]) -> Activation:
    known = {known.lower(): entry for known, entry in _ACTIVATIONS.items()}
    if name.lower() not in known:
        raise UnsupportedOperatorError(
            f"{op} has the activation {name!r}, but the standard's are {', '.join(_ACTIVATIONS)}."
        )
    function, defaults = known[name.lower()]
    settings = list(map(next, given, defaults))
    if None in settings:
        raise UnsupportedOperatorError(
            f"{op} has the activation {name}, which needs activation_alpha and activation_beta."
        )
    return partial(function, *settings)
