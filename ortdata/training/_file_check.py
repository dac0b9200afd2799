"""Checks the model that is trained against the runtime's own results on the user's file."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import scipy

from ortdata._autodiff import Mode
from ortdata._backends import GraphFunction
from ortdata._ir import RUNTIME_DOMAIN, Graph, OutputKind, Tensor, collecting_later, output_kind
from ortdata._onnx.model import Model, difference_from_file, unrounded
from ortdata._onnx.tracing import needed_inputs, trace
from ortdata._passes import binary_logits, class_logits
from ortdata._step import Field, Objective, Placement, dynamic_axes, items_per_row, model_inputs
from ortdata._system import release_freed_memory

_ROWS, _TOKENS = 3, 4

# Bytes of weights.
_LARGE = 2**24


class FileCheck:
    """Runs once, on a few rows of the first batch, with the weights that the file has.

    Until then it holds the file's arrays. It is never due where the importer changed nothing.
    """

    def __init__(self, model: Model) -> None:
        self._model = replace(model, weights=dict(model.weights)) if model.original else None

    @property
    def is_due(self) -> bool:
        return self._model is not None

    def __call__(self, objective: Objective, batch: Mapping[str, np.ndarray]) -> None:
        """Raise if the two differ, and then again at each call."""
        with collecting_later():
            fault = self._model and _fault(self._model, objective, batch)
        if fault:
            raise ValueError(
                f"ortdata would train another model than the file's: on the first rows, {fault} "
                "from what ONNX Runtime computes. This is a fault in ortdata. Export the model "
                "with a dynamic batch axis and standard operators, at opset 21 or older."
            )
        is_large = self._model and sum(x.nbytes for x in self._model.weights.values()) > _LARGE
        self._model = None
        if is_large:
            # The first step is about to need as much again, for the optimizer's state.
            release_freed_memory()


def _fault(model: Model, objective: Objective, batch: Mapping[str, np.ndarray]) -> str | None:
    lengths = {node.input[5] for node in model.nodes if node.op_type == "GroupQueryAttention"}
    if lengths & batch.keys():
        # Past a row's stated length, the runtime's values are arbitrary.
        return None
    arrays = _few_rows(model, batch)
    graph = Graph()
    given = model_inputs(model, {n: graph.input(n, x.dtype, x.shape) for n, x in arrays.items()})
    wanted = dict.fromkeys([objective.output, *objective.scored_outputs])
    names = [name for name in wanted if given.keys() >= {*needed_inputs(model, name)}]
    # A graph is freed only by a collection, so it must not hold the file's large arrays.
    learnt = {name: x for name, x in model.weights.items() if model.is_parameter(name)}
    # With scales for inputs, the runtime would decode all the quantized weights at once.
    codes = {name for name, x in model.weights.items() if x.dtype.itemsize == 1}
    for name in (n for node in model.nodes if codes & {*node.input} for n in node.input):
        learnt.pop(name, None)
    rest = {name: x for name, x in model.weights.items() if name not in learnt}
    bare = replace(model, nodes=unrounded(model.nodes), weights=rest, original=None)
    inputs = given | {name: graph.input(name, x.dtype, x.shape) for name, x in learnt.items()}
    try:
        traced = trace(bare, names, inputs, Mode())
        outputs = {name: y for name, y in zip(names, traced, strict=True) if y.is_float}
        logits = {f"{name}:{kind}": x for name, y in outputs.items() for kind, x in _logits(y)}
        tensors = given | outputs | logits
        numbered = {f"ortdata:result{at}": x for at, x in enumerate(tensors.values())}
        values = dict(zip(tensors, GraphFunction(numbered)(arrays | learnt), strict=True))
    except ValueError:
        # The trainer's own graph was built for its batch, so this model needs more rows than a few.
        return None
    feeds, found = ({name: values[name] for name in each} for each in (given, outputs))
    rows = len(next(iter(arrays.values())))
    if fault := difference_from_file(model.original or model, feeds, rows, found):
        return fault
    for name, y in outputs.items():
        if f"{name}:binary" in values:
            is_log = output_kind(y) is OutputKind.LOG_PROBABILITIES
            p = np.exp(found[name]) if is_log else found[name]
            if not _are_logits_of(p, values[f"{name}:binary"], values[f"{name}:classes"]):
                return f"the probabilities that the loss reads from output {name!r:.200} differ"
    return None


def _few_rows(model: Model, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    arrays = {name: x for name, x in batch.items() if Placement.of(name).input in model.inputs}
    has_items = items_per_row(model, arrays)
    rows = len(next(iter(arrays.values())))
    at = np.arange(model.fixed_rows or min(rows, _ROWS)) % rows
    arrays = {name: x[at, 0] if has_items else x[at] for name, x in arrays.items()}
    if any(node.domain == RUNTIME_DOMAIN for node in model.nodes):
        # The runtime's fused attention takes any padding for padding on the right. Ours does not.
        arrays |= {name: np.ones_like(x) for name, x in arrays.items() if _is_mask(x)}
    dynamic = dynamic_axes(model, tuple(Field(n, x.dtype, x.shape) for n, x in arrays.items()))
    is_text = all(x.dtype.kind in "biu" and (name, 1) in dynamic for name, x in arrays.items())
    if is_text and len({x.shape for x in arrays.values()}) == 1:
        # Two dense passes over whole rows would take longer than several steps.
        return {name: x[:, :_TOKENS].copy() for name, x in arrays.items()}
    return arrays


def _is_mask(x: np.ndarray) -> bool:
    return x.ndim == 2 and bool(np.isin(x, (0, 1)).all() and x.any(1).all())


def _logits(y: Tensor) -> list[tuple[str, Tensor]]:
    if output_kind(y) is OutputKind.LOGITS:
        return []
    return [("binary", binary_logits(y)), ("classes", class_logits(y))]


def _are_logits_of(p: np.ndarray, binary: np.ndarray, classes: np.ndarray) -> bool:
    """Whether the links give `p` back: a sigmoid, and a softmax along some axis."""

    def is_close(found: np.ndarray, wanted: np.ndarray) -> bool:
        # A wrong link shows in every row, and rounding that the model magnifies only in some.
        return any(not (row > 1e-2).any() for row in np.atleast_1d(abs(found - wanted)))

    def is_softmax(axis: int) -> bool:
        # Not as shares of a small total: the runtime's Sigmoid has only an absolute accuracy.
        total = p.sum(axis, keepdims=True)
        scale = np.maximum(total, 1)
        return is_close(scipy.special.softmax(classes, axis) * total / scale, p / scale)

    with np.errstate(all="ignore"):
        has_classes = not p.ndim or any(map(is_softmax, range(p.ndim)))
        return has_classes and is_close(scipy.special.expit(binary), p.clip(0, 1))
