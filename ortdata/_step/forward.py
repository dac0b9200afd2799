"""From a batch and the weights to the prediction and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from ortdata._autodiff import Mode
from ortdata._ir import Dim, Graph, ShapeError, Tensor, may_equal
from ortdata._onnx.model import Model, empty_caches
from ortdata._onnx.tracing import trace_rows
from ortdata._passes import Forward, run_passes
from ortdata._step.objective import Objective
from ortdata._step.signature import WEIGHT, Placement, Signature, fitted_shape
from ortdata._step.terms import Term
from ortdata.losses import Domain, InfoNCE

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class BatchLoss:
    """A batch's mean loss, and what that batch counts for."""

    mean: Tensor
    # What the batch counts for: its rows, or its positions that count, by the sample weights.
    weight: Tensor
    domains: Mapping[str, Domain]
    # A step's loss is the sum of these, one for each of `Objective.parts`.
    parts: Sequence["BatchLoss"] = ()


def batch_inputs(graph: Graph, signature: Signature) -> dict[str, Tensor]:
    return {field.name: graph.input(*field) for field in signature}


def forward(
    objective: Objective, output: str, batch: Tensors, weights: Tensors, mode: Mode
) -> Tensor:
    return forward_all(objective, [output], batch, weights, mode)[output]


def forward_all(
    objective: Objective, outputs: Sequence[str], batch: Tensors, weights: Tensors, mode: Mode
) -> dict[str, Tensor]:
    """The model's outputs. For InfoNCE, a row may hold several items, which it takes one by one."""
    model, names = objective.model, [*dict.fromkeys(outputs)]
    inputs = {name: x for name, x in batch.items() if Placement.of(name).input in model.inputs}
    if items := items_per_row(model, inputs) if compares_rows(objective) else None:
        rows = next(iter(inputs.values())).shape[0]
        batch = {name: x.reshape([rows * items, *x.shape[2:]]) for name, x in inputs.items()}
    results = trace_rows(model, names, dict(weights) | model_inputs(model, batch), mode)
    if items:
        results = [y.reshape([rows, items, *y.shape[1:]]) for y in results]
    return dict(zip(names, results, strict=True))


def compares_rows(objective: Objective) -> bool:
    """Whether a row's loss depends on the other rows of its batch."""
    return any(isinstance(term.loss, InfoNCE) for term in objective.terms)


def items_per_row(model: Model, inputs: Mapping[str, Any]) -> Dim | None:
    """The length of the second axis, if every input has that axis more than the model takes."""
    ranks = {name: len(port.shape) for name, port in model.inputs.items() if port.shape}
    if not all(len(x.shape) - 1 == ranks.get(name) for name, x in inputs.items()):
        return None
    lengths = {x.shape[1] for x in inputs.values()}
    if len(lengths) > 1:
        shapes = {name: x.shape for name, x in inputs.items()}
        raise ShapeError(f"The inputs have shapes {shapes}, but need as many items in a row.")
    return next((length for length in lengths if length != 1), None)


def model_inputs(model: Model, batch: Tensors) -> dict[str, Tensor]:
    """The batch's arrays as the model takes them, and an empty cache where none is given."""
    first = next(iter(batch.values()))
    given = {
        name: first.graph.full(shape, 0, model.inputs[name].dtype)
        for name, shape in empty_caches(model, first.shape[0]).items()
    }
    for field, x in batch.items():
        placement = Placement.of(field)
        if port := model.inputs.get(name := placement.input):
            x = placement.restored(x)
            given[name] = x.reshape(fitted_shape(name, x.shape, port)).cast(port.dtype)
    return given


def batch_loss(
    objective: Objective, batch: Tensors, weights: Tensors, mode: Mode, settings: Forward
) -> BatchLoss:
    outputs = forward_all(objective, objective.scored_outputs, batch, weights, mode)
    return loss_of(objective, batch, outputs, settings)


def loss_of(objective: Objective, batch: Tensors, outputs: Tensors, settings: Forward) -> BatchLoss:
    """The weighted sum of the terms, after the passes. Several count their batch by its rows."""
    found = [_term_loss(term, batch, outputs[term.output]) for term in objective.terms]
    wanted = [*(x.mean for x in found), *settings.outputs]
    means = run_passes(replace(settings, outputs=wanted, batch=[*batch.values()]))
    found = [replace(each, mean=mean) for each, mean in zip(found, means, strict=False)]
    by_output = dict(zip(objective.scored_outputs, found, strict=True))
    dtype = np.result_type(*(each.mean.dtype for each in found))

    def total(terms: Sequence[Term]) -> Tensor:
        shares = (by_output[term.output].mean.cast(dtype) * term.weight for term in terms)
        return reduce(Tensor.__add__, shares)

    parts = [
        BatchLoss(total(terms), by_output[terms[0].output].weight.cast(dtype), {})
        for terms in objective.parts
    ]
    weight = found[0].weight if len(found) == 1 else _rows_weight(batch, dtype)
    domains = {name: domain for each in found for name, domain in each.domains.items()}
    return BatchLoss(total(objective.terms), weight, domains, parts)


def _term_loss(term: Term, batch: Tensors, prediction: Tensor) -> BatchLoss:
    target = term.loss._labels(batch[term.target]) if term.target in batch else None
    values, domain = term.loss._values(prediction, target)
    domains, dtype = {term.target: domain}, values.dtype
    if target is None or term.loss._ignored is None:
        weight = _rows_weight(batch, dtype)
        if WEIGHT not in batch:
            return BatchLoss(values.mean(), weight, domains)
        wide = batch[WEIGHT].cast(np.float64)
        by_row = _by_row(values, "ReduceMean", wide)
        # Shares are taken before narrowing, so that very small or large weights stay in range.
        return BatchLoss((by_row * (wide / wide.sum()).cast(dtype)).sum(), weight, domains)
    counts = (~target.cast(np.int64).equals(term.loss._ignored)).cast(dtype)
    if WEIGHT not in batch:
        return BatchLoss(values.sum() / counts.sum().maximum(1), counts.sum(), domains)
    wide = batch[WEIGHT].cast(np.float64)
    total = (wide * _by_row(counts, "ReduceSum", wide).cast(np.float64)).sum()
    shares = (total > 0).where(wide / total, 0).cast(dtype)
    return BatchLoss(
        (_by_row(values, "ReduceSum", wide) * shares).sum(), total.cast(dtype), domains
    )


def _rows_weight(batch: Tensors, dtype: np.dtype) -> Tensor:
    if WEIGHT in batch:
        return batch[WEIGHT].cast(np.float64).sum().cast(dtype)
    first = next(iter(batch.values()))
    return first.graph.constant(first.shape[0], dtype)


def _by_row(values: Tensor, reduction: str, weights: Tensor) -> Tensor:
    if not may_equal(values.shape[:1], weights.shape):
        raise ShapeError(
            f"The loss has shape {values.shape}, but sample weights need a value for each of the "
            f"{weights.shape[0]} rows."
        )
    return values.reduce(reduction, range(1, values.rank)).assuming(weights.shape)
