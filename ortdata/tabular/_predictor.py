"""Runs a whole model on blocks of a table's rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortdata._backends import warn_of_cpu
from ortdata._onnx.model import all_nodes, copy_of
from ortdata._runtime import Device, Session, require_device
from ortdata.data import Column, loosely
from ortdata.tabular._encoding.categories import Codebook, canonical, lookalikes
from ortdata.tabular._model import TableModel
from ortdata.tabular._wording import Tell, counted

# Rows run a part at a time, which bounds the memory that activations take.
_PART_BYTES, _PART_ROWS = 2**20, 256


class Predictor:
    """A model's session, which takes columns by their names in the table."""

    def __init__(self, model: TableModel, device: Any = "cpu", threads: int | None = None) -> None:
        self.card, self._ports = model.card, model.ports()
        self._session = _session(model, require_device(device), threads)
        named = (name for t in self.card.targets for name in (t.prediction, t.probabilities))
        self._outputs = list(filter(None, named))
        stated = (port.shape[0] for port in self._ports.values() if port.shape)
        self._fixed_rows = next(filter(None, stated), None)
        self._exact = _exact_categories(model)
        self._alike = {column: lookalikes(known) for column, known in self._exact.items()}
        self._books: dict[str, Codebook] = {}
        # A plain classifier may name its classes only in its output.
        self.output_classes: list[Any] | None = None

    def run(self, values: Mapping[str, Column]) -> dict[str, np.ndarray]:
        """Each target's prediction and probabilities, by the output's name."""
        respelt = {column: self._respelt(column, values[column]) for column in self._exact}
        feeds = self.card.feeds(self._ports, {**values, **respelt})
        # Not the sum: the runtime's check of a run's inputs is quadratic in their number.
        rows, n_bytes = len(next(iter(feeds.values()))), max(x.nbytes for x in feeds.values())
        size = self._fixed_rows or int(np.clip(_PART_BYTES * rows // n_bytes, 1, _PART_ROWS))
        parts = [
            self._part(feeds, start, min(size, rows - start)) for start in range(0, rows, size)
        ]
        return dict(zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    @property
    def category_columns(self) -> list[str]:
        return [*self._exact, *self.card.categories]

    def category(self, column: str, text: str) -> str | None:
        """The learnt category that a text counts as, if any."""
        if column in self._exact:
            spellings = (loosely(text), loosely(text).removesuffix(".0"))
            alike = next(filter(None, map(self._alike[column].get, spellings)), [])
            return text if text in self._exact[column] else alike[0] if len(alike) == 1 else None
        if column not in self._books:
            self._books[column] = Codebook(self.card.categories[column], self.card.missing)
        return self._books[column].category(text)

    def _respelt(self, column: str, texts: Any) -> np.ndarray:
        taken = {text: self.category(column, text) or text for text in set(texts.tolist())}
        return np.array([taken[text] for text in texts.tolist()], object)

    def _part(self, feeds: dict[str, np.ndarray], start: int, rows: int) -> list[np.ndarray]:
        # A model with a fixed batch size gets the last row again, as often as it takes.
        # So does ours for a lone row, whose products the runtime would round differently.
        length = self._fixed_rows or max(rows, 2 if self.card.features else 1)
        picks = start + np.minimum(np.arange(length), rows - 1)
        part = {name: x[picks] for name, x in feeds.items()}
        with self._session.running():
            results = self._session.native.run(self._outputs, part)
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
            self.output_classes = list(result[0])
            return np.array([list(row.values()) for row in result], np.float32)
        return np.asarray(result)


class Surprises:
    """Counts the texts that are no category of a model as they stand."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        # By column, and by whether the text counts as a learnt category.
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._firsts: dict[tuple[str, bool], tuple[str, str | None]] = {}

    def add(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Count a block's, and hand the block on."""
        for column in self._predictor.category_columns:
            for text, count in Counter(values[column].tolist()).items():
                if text and (taken := self._predictor.category(column, text)) != canonical(text):
                    self._counts[column, bool(taken)] += count
                    self._firsts.setdefault((column, bool(taken)), (text, taken))
        return values

    def report(self, tell: Tell) -> None:
        for (column, _), (text, taken) in self._firsts.items():
            what = (
                f"another spelling of a category, such as {text[:40]!r} for {taken[:40]!r}"
                if taken
                else f"a category that the model has not learnt, such as {text[:40]!r}"
            )
            tell(f"{column!r} has {what}, in {counted(self._counts[column, bool(taken)], 'row')}.")


def _session(model: TableModel, device: Device, threads: int | None) -> Session:
    # Our own encoding of columns is partly the CPU's by design.
    if not device.is_cuda or model.card.features:
        return Session(model.proto.SerializeToString(), device, threads)
    # The runtime reports placement by name, and a user's nodes may have none.
    named = copy_of(model.proto)
    for number, node in enumerate(all_nodes(named.graph.node)):
        node.name = f"{node.name}:{number}"
    session = Session(named.SerializeToString(), device, threads)
    warn_of_cpu(named.graph, session.nodes_on_cpu())
    return session


def _exact_categories(model: TableModel) -> dict[str, set[str]]:
    """Those that the graph looks up letter for letter, as format 1 does. We respell for it."""
    inputs = model.card.inputs
    return {
        inputs[node.input[0]][0]: {text.decode() for text in attribute.strings}
        for node in model.proto.graph.node
        if node.op_type == "LabelEncoder" and node.input[0] in inputs
        for attribute in node.attribute
        if attribute.name == "keys_strings"
    }
