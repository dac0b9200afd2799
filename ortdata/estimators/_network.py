"""A multi-layer perceptron as an ONNX model, and its forward pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import onnx
from onnx import numpy_helper
from scipy import sparse

from ortdata._backends import serialize
from ortdata._ir import Graph
from ortdata._runtime import Session, SessionCache, default_threads, require_device
from ortdata.estimators._inputs import Weights

ACTIVATIONS = {"identity": None, "logistic": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
SCORES = "scores"
# What the input X is: whole rows, the columns that a batch uses, or rows times the first layer.
Entry = Literal["rows", "narrowed", "projected"]

# Rows are scored a part at a time, so that the activations stay in cache.
_PART_ELEMENTS = 2**18
_MIN_PART_ROWS = 256
# The weights are inputs, so one session serves every network of its shape, from any thread.
_sessions: SessionCache[Session] = SessionCache(8)


@dataclass(frozen=True)
class Network:
    """A perceptron's layer sizes, activation and type. Its weights are given with each call."""

    units: tuple[int, ...]
    activation: str
    dtype: np.dtype

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{kind}_{layer}": shape
            for layer, pair in enumerate(pairwise(self.units))
            for kind, shape in (("coefs", pair), ("intercepts", pair[1:]))
        }

    def initial_weights(self, rng: np.random.RandomState) -> Weights:
        """By Glorot and Bengio's rule."""
        gain = 2 if self.activation == "logistic" else 6
        bounds = np.repeat([math.sqrt(gain / sum(pair)) for pair in pairwise(self.units)], 2)
        return {
            name: rng.uniform(-bound, bound, shape).astype(self.dtype, copy=False)
            for (name, shape), bound in zip(self.shapes().items(), bounds, strict=True)
        }

    def model(self, weights: Weights, entry: Entry = "rows") -> onnx.ModelProto:
        model = self._model_of_inputs(entry)
        del model.graph.input[-len(weights) :]
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value, self.dtype), name)
            for name, value in weights.items()
        )
        return model

    def scores(self, weights: Weights, X: Any, device: Any, threads: int | None) -> np.ndarray:
        feeds = {name: np.ascontiguousarray(value, self.dtype) for name, value in weights.items()}
        first = feeds.pop("coefs_0") if sparse.issparse(X) else None
        session = self._session("rows" if first is None else "projected", device, threads)
        parts = []
        for rows in self.parts(X.shape[0]):
            part = X[rows] if first is None else X[rows] @ first
            parts += session.run(feeds | {"X": np.ascontiguousarray(part, self.dtype)})
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def parts(self, rows: int) -> Iterator[slice]:
        size = max(_MIN_PART_ROWS, _PART_ELEMENTS // max(self.units))
        return (slice(first, first + size) for first in range(0, rows, size))

    def _session(self, entry: Entry, device: Any, threads: int | None) -> Session:
        place = (require_device(device), threads or default_threads())
        return _sessions.get(
            (self, entry, place),
            lambda: Session(self._model_of_inputs(entry).SerializeToString(), *place),
        )

    def _model_of_inputs(self, entry: Entry) -> onnx.ModelProto:
        graph = Graph()
        width = {"rows": self.units[0], "narrowed": None, "projected": self.units[1]}[entry]
        x = graph.input("X", self.dtype, ["rows", width])
        columns = graph.input("columns", np.int64, ["rows", None])
        coefs, intercepts, *rest = (
            graph.input(name, self.dtype, shape) for name, shape in self.shapes().items()
        )
        if entry == "narrowed":
            coefs = coefs.op("Gather", columns.reshape([-1]))
        x = x + intercepts if entry == "projected" else x.op("Gemm", coefs, intercepts)
        for coefs, intercepts in zip(rest[::2], rest[1::2], strict=True):
            if op := ACTIVATIONS[self.activation]:
                x = x.op(op)
            x = x.op("Gemm", coefs, intercepts)
        return serialize({SCORES: x}).model
