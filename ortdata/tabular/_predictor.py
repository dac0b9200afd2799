"""Runs a whole model on blocks of a table's rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ortdata._backends import warn_of_cpu
from ortdata._ir import Kind, operator_of
from ortdata._onnx.model import all_nodes, copy_of, drop_unread, names_read, replace_all, walk_back
from ortdata._runtime import Device, Session, require_device
from ortdata.data import Column
from ortdata.tabular._card import Card
from ortdata.tabular._encoding.categories import canonical
from ortdata.tabular._model import TableModel
from ortdata.tabular._wording import Tell, counted

# Rows run a part at a time, which bounds the memory that activations take.
_PART_BYTES, _PART_ROWS = 2**20, 256


class Predictor:
    """A model's session, which takes columns by their names in the table."""

    def __init__(self, model: TableModel, device: Any = "cpu", threads: int | None = None) -> None:
        self.card, self._ports = model.card, model.ports()
        self._session = _session(model, device := require_device(device), threads)
        # CUDA's kernels take an index out of range. Our own model's are in range by design.
        self._lookups = (
            _lookups(model.proto) if device.is_cuda and not model.card.features else None
        )
        named = (name for t in self.card.targets for name in (t.prediction, t.probabilities))
        self._outputs = list(filter(None, named))
        stated = (port.shape[0] for port in self._ports.values() if port.shape)
        self._fixed_rows = next(filter(None, stated), None)
        # A plain classifier may name its classes only in its output.
        self.output_classes: list[Any] | None = None

    def run(self, values: Mapping[str, Column]) -> dict[str, np.ndarray]:
        """Each target's prediction and probabilities, by the output's name."""
        feeds = self.card.feeds(self._ports, values)
        # Not the sum: the runtime's check of a run's inputs is quadratic in their number.
        rows, n_bytes = len(next(iter(feeds.values()))), max(x.nbytes for x in feeds.values())
        size = self._fixed_rows or int(np.clip(_PART_BYTES * rows // n_bytes, 1, _PART_ROWS))
        parts = [
            self._part(feeds, start, min(size, rows - start)) for start in range(0, rows, size)
        ]
        return dict(zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def _part(self, feeds: dict[str, np.ndarray], start: int, rows: int) -> list[np.ndarray]:
        # A model with a fixed batch size gets the last row again, as often as it takes.
        # So does ours for a lone row, whose matmuls the runtime would round differently.
        length = self._fixed_rows or max(rows, 2 if self.card.features else 1)
        picks = start + np.minimum(np.arange(length), rows - 1)
        part = {name: x[picks] for name, x in feeds.items()}
        if self._lookups:
            self._lookups.run(part)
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

    def __init__(self, card: Card) -> None:
        self._codebooks = card.codebooks
        # By column, and by whether the text counts as a learnt category.
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._firsts: dict[tuple[str, bool], str] = {}

    def add(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Count a block's, and hand the block on."""
        for column, book in self._codebooks.items():
            for text, count in Counter(values[column].tolist()).items():
                is_known = book.code(text) is not None
                if text and not (is_known and book.respelt(text) == canonical(text)):
                    self._counts[column, is_known] += count
                    self._firsts.setdefault((column, is_known), text)
        return values

    def report(self, tell: Tell) -> None:
        for (column, is_known), text in self._firsts.items():
            taken = self._codebooks[column].respelt(text)
            what = (
                f"another spelling of a category, such as {text[:40]!r} for {taken[:40]!r}"
                if is_known
                else f"a category that the model has not learnt, such as {text[:40]!r}"
            )
            tell(f"{column!r} has {what}, in {counted(self._counts[column, is_known], 'row')}.")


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


def _lookups(model: onnx.ModelProto) -> Session | None:
    """The model up to the lookups before its layers, on the CPU, which refuses a bad index."""
    activations, found = set[str](), []
    for node in model.graph.node:
        operator = operator_of(node)
        is_layer = operator.kind in Kind.LINEAR | Kind.RECURRENT | Kind.CONTROL_FLOW
        if is_layer or activations.intersection(node.input):
            activations.update(node.output)
        elif operator.indices is not None:
            found.append(node.output[0])
    if not found:
        return None
    graph = (front := copy_of(model)).graph
    replace_all(graph.node, [node for _, node in walk_back(model.graph.node, found, names_read)[0]])
    replace_all(graph.output, [onnx.ValueInfoProto(name=name) for name in found])
    drop_unread(graph, [tensor.name for tensor in graph.initializer])
    return Session(front.SerializeToString(), threads=1)
