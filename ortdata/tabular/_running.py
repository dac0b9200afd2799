"""Runs a whole model on blocks of a table's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ortdata._runtime import Session, require_device
from ortdata.data import Column
from ortdata.tabular._card import Card, input_ports

# Rows run a part at a time, which bounds the memory that activations take.
_PART_BYTES, _PART_ROWS = 2**20, 1024


class Predictor:
    def __init__(self, model: onnx.ModelProto, card: Card, device: str) -> None:
        self.card, self._ports = card, input_ports(model)
        self._session = Session(model.SerializeToString(), require_device(device))
        self._outputs = list(filter(None, [card.prediction, card.probabilities]))
        stated = (port.shape[0] for port in self._ports.values() if port.shape)
        self._fixed_rows = next(filter(None, stated), None)
        # A plain classifier may name its classes only in its output.
        self.classes = card.classes

    def run(self, values: Mapping[str, Column]) -> list[np.ndarray]:
        """The prediction and, if the model gives them, the probabilities."""
        feeds = self.card.feeds(self._ports, values)
        # Not the sum: the runtime's check of a run's inputs is quadratic in their number.
        rows, n_bytes = len(next(iter(feeds.values()))), max(x.nbytes for x in feeds.values())
        size = self._fixed_rows or int(np.clip(_PART_BYTES * rows // n_bytes, 1, _PART_ROWS))
        parts = [
            self._part(feeds, start, min(size, rows - start)) for start in range(0, rows, size)
        ]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _part(self, feeds: dict[str, np.ndarray], start: int, rows: int) -> list[np.ndarray]:
        # A model with a fixed batch size gets the last row again, as often as it takes.
        picks = start + np.minimum(np.arange(self._fixed_rows or rows), rows - 1)
        results = self._session.native.run(self._outputs, {n: x[picks] for n, x in feeds.items()})
        arrays = [self._as_array(result) for result in results]
        for name, array in zip(self._outputs, arrays, strict=True):
            if array.shape[:1] != picks.shape:
                raise ValueError(
                    f"The model's output {name!r} has shape {array.shape} for {len(picks)} rows, "
                    "but a prediction needs a row for each."
                )
        return [array[:rows] for array in arrays]

    def _as_array(self, result: Any) -> np.ndarray:
        if isinstance(result, list) and isinstance(result[0], dict):
            self.classes = list(result[0])
            return np.array([list(row.values()) for row in result], np.float32)
        return np.asarray(result)
