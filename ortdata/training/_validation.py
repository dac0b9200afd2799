"""Input validation: finds values that would spoil the weights, before any step reads them."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from ortdata._backends import Backend
from ortdata._ir import Kind, operator_of
from ortdata._onnx.model import Model, walk_back
from ortdata._step import (
    Field,
    GraphKind,
    MisuseCheck,
    Placement,
    Signature,
    prediction_names,
    scoring_names,
)
from ortdata.loader import Rows, ingest, is_sparse
from ortdata.losses import ANY_NUMBER, Domain
from ortdata.training._feed import Batches, whole
from ortdata.training._file_check import FileCheck
from ortdata.training._gradient_check import check_gradient
from ortdata.training._shares import weighed

_ELEMENTS_AT_ONCE = 2**17
_PADDING = ". For padding, use CrossEntropy(ignore_index=-100), or 'next_token' for a decoder"
_MASK = Domain(
    0,
    1,
    "the model's GroupQueryAttention reads it as a mask of 0 and 1, and cannot keep packed texts "
    "apart. Give each text a row",
    whole=True,
)
_DIFFERENTIATING = (GraphKind.STEP, GraphKind.SUMS, GraphKind.GRADIENT)


class InputValidator:
    """Stands between batches and a back end's programs."""

    def __init__(self, backend: Backend, file_check: FileCheck) -> None:
        self._backend, self._objective = backend, backend.recipe.objective
        self.file_check = file_check
        model, terms = self._objective.model, self._objective.terms
        self._allows_nan = any(operator_of(node).takes_missing for node in model.nodes)
        self._target_types = {term.target: model.outputs[term.output].dtype for term in terms}
        self._names: dict[object, list[str]] = {}
        # Rows on a device never change, so they are checked once for each kind of graph.
        self._passed: WeakKeyDictionary[Any, set[GraphKind]] = WeakKeyDictionary()
        masks = _summed_masks(model)
        self._input_domains = {
            name: _MASK if name in masks else _held_by(port.dtype)
            for name, port in model.inputs.items()
        }
        self._misuse = MisuseCheck(self._objective)
        self._trusts_gradients = backend.recipe.autodiff == "ortdata"

    def prepare(self, kind: GraphKind, batches: Batches) -> Any:
        """The program for these batches, once their values have passed its checks."""
        backend, signature = self._backend, self.signature(kind, batches)
        program = backend.program(kind, signature)
        passed = self._passed.setdefault(batches.resident[0], set()) if batches.resident else set()
        for data in () if kind in passed else batches.unchecked:
            own = signature
            if data is not batches.source:
                own = self.signature(
                    kind, Batches(batches.block._replace(arrays=data.arrays), data)
                )
            if kind is not GraphKind.PREDICTION:
                arrays = {field.name: x for field, x in zip(own, data.arrays, strict=False)}
                self._misuse(arrays, self._predict, shuffles_rows=batches.splits_pairs)
            self._check_values(data, own, program.domains)
            backend.check_indices(kind, data, own)
            passed.add(kind)
        for start in batches.block.starts[:1] if self.file_check.is_due else ():
            self.file_check(self._objective, batch_arrays(signature, batches, start))
        if not self._trusts_gradients and kind in _DIFFERENTIATING:
            for start in weighed(batches, self._objective.parts)[0].block.starts[:1]:
                point = batch_arrays(signature, batches, start) | backend.state.on_host()
                check_gradient(backend.recipe, signature, point, backend.threads)
                self._trusts_gradients = True
        return program

    def signature(self, kind: GraphKind, batches: Batches) -> Signature:
        """The graph's input for each array of a batch, with its type and exact shape."""
        (arrays, _, rows), data = batches.block, batches.source
        key = kind, data.keys, data.target_keys, data.has_target, data.has_weight
        if key not in self._names:
            find = prediction_names if kind is GraphKind.PREDICTION else scoring_names
            self._names[key] = find(self._objective, data)
        pairs = zip(self._names[key], arrays, strict=False)
        return tuple([Field(name, x.dtype, (rows, *x.shape[1:])) for name, x in pairs])

    def _predict(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        batches = whole(ingest(dict(inputs)))
        return next(self.prepare(GraphKind.PREDICTION, batches).each(batches.block))[0]

    def _check_values(
        self, data: Rows, signature: Signature, targets: Mapping[str, Domain]
    ) -> None:
        inputs = self._input_domains
        for at, (name, _, _) in enumerate(signature):
            array = data.arrays[at]
            if target := targets.get(name):
                domain = _held_by(self._target_types[name]) if target is ANY_NUMBER else target
                if fault := _fault(array, domain) or (target.fault and target.fault(array)):
                    raise ValueError(f"{data.labels[at]} {fault}.")
                continue
            name = name if name in inputs else Placement.of(name).input
            if name in inputs and (fault := _fault(array, inputs[name], self._allows_nan)):
                label = data.labels[at] if data.labels[at] in ("X", "y") else f"X[{name!r}]"
                raise ValueError(f"{label} {fault}.")


def batch_arrays(signature: Signature, batches: Batches, start: int) -> dict[str, np.ndarray]:
    """One batch on the host, by the graph's inputs."""
    pairs = zip(signature, batches.block.arrays, strict=False)
    return {field.name: x[start : start + batches.block.rows] for field, x in pairs}


def _summed_masks(model: Model) -> set[str]:
    """The values whose sums GroupQueryAttention takes for the rows' lengths."""

    def source(node: onnx.NodeProto) -> list[str]:
        row = operator_of(node)
        passes_on = row.converts or row.kind is Kind.RESHAPE or node.op_type in ("ReduceSum", "Sub")
        return node.input[:1] if passes_on else []

    lengths = [node.input[5] for node in model.nodes if node.op_type == "GroupQueryAttention"]
    nodes, reached = walk_back(model.nodes, lengths, source)
    return reached if any(node.op_type == "ReduceSum" for _, node in nodes) else set()


@cache
def _held_by(dtype: np.dtype) -> Domain:
    reason = f"the model takes {dtype}"
    if dtype.kind in "iu":
        return Domain(np.iinfo(dtype).min, np.iinfo(dtype).max, reason, whole=True)
    if dtype.kind == "f":
        return Domain(-float(np.finfo(dtype).max), float(np.finfo(dtype).max), reason)
    return Domain(0, 1, reason, whole=True) if dtype.kind == "b" else ANY_NUMBER


def _fault(array: Any, domain: Domain, allow_nan: bool = False) -> str | None:
    """What is wrong with the first value that lies outside the domain, if any does."""
    values = array.data[: array.nnz] if is_sparse(array) else array.ravel()
    # In pieces, so that the second pass reads from cache and no large temporary is made.
    for first in range(0, len(values), _ELEMENTS_AT_ONCE):
        piece = values[first : first + _ELEMENTS_AT_ONCE]
        if not _is_within(piece, domain):
            wrong = ~np.isfinite(piece) | (piece < np.float64(domain.low))
            wrong |= piece > np.float64(domain.high)
            if domain.whole and piece.dtype.kind == "f":
                wrong |= piece != np.floor(piece)
            if domain.ignored is not None:
                wrong &= piece != domain.ignored
            if allow_nan and not domain.whole:
                wrong &= ~np.isnan(piece)
            if wrong.any():
                return _described(array, domain, first + int(wrong.argmax()), values)
    return None


def _is_within(values: np.ndarray, domain: Domain) -> bool:
    # These find a NaN too, and on a few values take a quarter of the time of `min` and `max`.
    low, high = float(values.item(values.argmin())), float(values.item(values.argmax()))
    if not (domain.low <= low and high <= domain.high and math.isfinite(high - low)):
        return False
    return not (domain.whole and values.dtype.kind == "f") or bool((values % 1 == 0).all())


def _described(array: Any, domain: Domain, index: int, values: np.ndarray) -> str:
    if is_sparse(array):
        row = int(np.searchsorted(array.indptr, index, side="right")) - 1
    else:
        row = index // (len(values) // len(array))
    value = values[index]
    if np.isfinite(value):
        hint = _PADDING * bool(value == -100)
        return f"holds {value} in row {row}, but {domain.reason}{hint}"
    return (
        f"holds {'NaN' if np.isnan(value) else 'infinity'} in row {row}, but every value must be "
        "finite. Drop those rows, or fill them in"
    )
