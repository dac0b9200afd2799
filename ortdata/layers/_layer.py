"""What every layer is, and where it gets its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortdata._autodiff import UserTensor, call_user
from ortdata._ir import Graph, Tensor


@dataclass
class Parameters:
    """Samples and names the weights of a model as its layers ask for them."""

    graph: Graph
    dtype: np.dtype
    rng: np.random.RandomState
    # The model's inputs, for a layer that reads one besides what the layer before it gives.
    inputs: dict[str, Tensor]
    prefix: str = ""
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, name: str, value: np.ndarray) -> Tensor:
        self.values[self.prefix + name] = value.astype(self.dtype)
        return self.graph.input(self.prefix + name, self.dtype, value.shape)

    def uniform(self, name: str, shape: Sequence[int], fan_in: int) -> Tensor:
        bound = 1 / math.sqrt(fan_in)
        return self.add(name, self.rng.uniform(-bound, bound, shape))


class _UserParameters:
    """What a user's layer may ask of `Parameters`."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self.rng = parameters, parameters.rng

    def add(self, name: str, value: Any) -> UserTensor:
        if self._parameters.prefix + name in self._parameters.values:
            raise ValueError(f"A layer adds the parameter {name!r} twice.")
        return UserTensor(self._parameters.add(name, np.asarray(value)))


class Layer:
    """The base of all layers. A subclass defines `forward`, which needs no gradient.

    Examples
    --------
    >>> class Scale(layers.Layer):
    ...     def forward(self, x, parameters):
    ...         return x * parameters.add("weight", np.full(x.shape[-1], 2.0))
    >>> Trainer(layers.sequential([Scale()], 2)).predict([[1.0, 3.0]]).tolist()
    [[2.0, 6.0]]
    """

    def forward(self, x: Any, parameters: Any) -> Any:
        """The layer's output, as a formula over `losses.Tensor`.

        ``parameters.add(name, array)`` gives a weight that trains, and ``parameters.rng`` is the
        model's seeded `RandomState`.
        """
        raise NotImplementedError(f"{self._title} must define `forward`.")

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        result = call_user(self.forward, x, _UserParameters(parameters))
        if not isinstance(result, Tensor):
            raise TypeError(f"{self._title}.forward gave {result!r:.80}, but must give a tensor.")
        return result

    def _fixed_length(self, x: Tensor, axis: int) -> int:
        length = x.shape[axis] if x.rank > 1 else None
        if not isinstance(length, int):
            which = "a last axis" if axis == -1 else f"an axis {axis}"
            raise ValueError(f"{self._title} needs {which} of fixed length, but gets {x.shape}.")
        return length

    def _require_rank(self, x: Tensor, ranks: Sequence[int], axes: Any) -> None:
        if x.rank not in ranks:
            raise ValueError(f"{self._title} needs the axes {axes}, but gets shape {x.shape}.")

    @property
    def _title(self) -> str:
        return type(self).__name__
