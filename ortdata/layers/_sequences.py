"""Layers on ``(rows, steps, features)``."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ortdata._ir import Tensor
from ortdata._options import check_number
from ortdata.layers._layer import Layer, Parameters

_AXES = "(rows, steps, features)"
# Where PyTorch keeps each of ONNX's gates: input, output, forget, cell.
_GATES = [0, 3, 1, 2]


@dataclass(frozen=True, eq=False)
class LSTM(Layer):
    """A long short-term memory over ``(rows, steps, inputs)``, started as PyTorch starts it.

    Its parameters are ``weight``, ``recurrent_weight`` and ``bias``, in ONNX's layout.

    Parameters
    ----------
    features : int
        The length of the hidden state.
    last : bool
        Give only the last hidden state, ``(rows, features)``, and not one for each step.
    weights : four arrays, optional
        The starting weights as PyTorch orders and lays them out: ``weight_ih``, ``weight_hh``,
        ``bias_ih`` and ``bias_hh``, with the gates in the order input, forget, cell, output.
    initial_state : two arrays of shape (features,), optional
        The hidden and the cell state from which every row starts, by default zeros. They are
        not trained.
    """

    features: int
    _: KW_ONLY
    last: bool = False
    weights: Sequence[ArrayLike] | None = field(default=None, repr=False)
    initial_state: Sequence[ArrayLike] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_number("features", self.features, 1, whole=True)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        self._require_rank(x, [3], _AXES)
        weight, recurrent, *biases = (
            array.reshape(4, -1)[_GATES].reshape(1, *array.shape)
            for array in self._starting_weights(self._fixed_length(x, -1), parameters.rng)
        )
        states, last = x.graph.ops(
            "LSTM",
            2,
            x.transpose(1, 0, 2),
            parameters.add("weight", weight),
            parameters.add("recurrent_weight", recurrent),
            parameters.add("bias", np.concatenate(biases, 1)),
            None,
            *self._first_states(x),
            hidden_size=self.features,
        )
        return last.squeeze(0) if self.last else states.squeeze(1).transpose(1, 0, 2)

    def _starting_weights(self, inputs: int, rng: np.random.RandomState) -> list[np.ndarray]:
        gates, bound = 4 * self.features, 1 / math.sqrt(self.features)
        shapes = [(gates, inputs), (gates, self.features), (gates,), (gates,)]
        if self.weights is None:
            return [rng.uniform(-bound, bound, shape) for shape in shapes]
        return _arrays("weights", self.weights, shapes)

    def _first_states(self, x: Tensor) -> list[Tensor]:
        if self.initial_state is None:
            return []
        states = _arrays("initial_state", self.initial_state, [(self.features,)] * 2)
        shape = [1, x.shape[0], self.features]
        return [x.graph.constant(state, x.dtype).expand(shape) for state in states]


@dataclass(frozen=True)
class MeanPool(Layer):
    """The mean over the steps of ``(rows, steps, features)``.

    Parameters
    ----------
    mask : str, optional
        An input of the model, of shape ``(rows, steps)``, such as ``"attention_mask"``. Steps at
        which it is 0 are left out, and a row with no step gives zeros.
    """

    mask: str | None = None

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        self._require_rank(x, [3], _AXES)
        if self.mask is None:
            return x.mean(1)
        kept = _kept_steps(self.mask, parameters).cast(x.dtype)
        shares = kept / kept.sum(1, keepdims=True).maximum(1)
        return (shares.unsqueeze(1) @ x).squeeze(1)


@dataclass(frozen=True)
class FirstStep(Layer):
    """The first step of ``(rows, steps, features)``, where BERT has its class token."""

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        self._require_rank(x, [3], _AXES)
        return x.op("Gather", x.graph.constant(0, np.int64), axis=1)


@dataclass(frozen=True)
class LastStep(Layer):
    """The last step of ``(rows, steps, features)`` that is no padding, as a decoder is pooled.

    Parameters
    ----------
    mask : str
        As for `MeanPool`.
    """

    mask: str

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        self._require_rank(x, [3], _AXES)
        kept = _kept_steps(self.mask, parameters).cast(x.dtype)
        places = kept * (x.graph.arange(kept.shape[1]) + 1).cast(x.dtype)
        is_last = places.equals(places.reduce("ReduceMax", 1).unsqueeze(1))
        return ((is_last.cast(x.dtype) * kept).unsqueeze(1) @ x).squeeze(1)


def _kept_steps(name: str, parameters: Parameters) -> Tensor:
    mask = parameters.inputs.get(name)
    if mask is None or mask.rank != 2:
        shapes = {key: each.shape for key, each in parameters.inputs.items()}
        raise ValueError(
            f"mask is {name!r}, but must name an input of shape (rows, steps). The model's "
            f"inputs are {shapes}."
        )
    return mask.cast(bool)


def _arrays(
    name: str, given: Sequence[ArrayLike], shapes: Sequence[tuple[int, ...]]
) -> list[np.ndarray]:
    arrays = [np.asarray(each, np.float64) for each in given]
    if (found := [array.shape for array in arrays]) != shapes:
        raise ValueError(f"LSTM's {name} has arrays of shapes {found}, but needs {shapes}.")
    return arrays
