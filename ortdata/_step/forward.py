"""From a batch and the weights to the prediction and the loss."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ortdata._autodiff import Mode, trace_rows
from ortdata._builder import Graph, ShapeError, Tensor, may_equal
from ortdata._model import Model, empty_caches
from ortdata._step.objective import Objective
from ortdata._step.signature import TARGET, WEIGHT, Placement, Signature, fitted_shape
from ortdata.losses import ANY_NUMBER, Domain

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class BatchLoss:
    mean: Tensor
    # The sum of the sample weights, or the number of rows.
    weight: Tensor
    domain: Domain


def batch_inputs(graph: Graph, signature: Signature) -> dict[str, Tensor]:
    return {field.name: graph.input(*field) for field in signature}


def forward(
    objective: Objective, output: str, batch: Tensors, weights: Tensors, mode: Mode
) -> Tensor:
    given = dict(weights) | _model_inputs(objective.model, batch)
    return trace_rows(objective.model, output, given, mode)


def _model_inputs(model: Model, batch: Tensors) -> dict[str, Tensor]:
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


def batch_loss(objective: Objective, batch: Tensors, weights: Tensors, mode: Mode) -> BatchLoss:
    values, domain = forward(objective, objective.scored, batch, weights, mode), ANY_NUMBER
    if not objective.loss_is_output:
        values, domain = objective.loss._values(values, batch[TARGET])
    rows = next(iter(batch.values())).shape[0]
    if WEIGHT not in batch:
        return BatchLoss(values.mean(), values.graph.constant(rows, values.dtype), domain)
    if not may_equal(values.shape[:1], (rows,)):
        raise ShapeError(
            f"The loss has shape {values.shape}, but sample weights need a value for each of the "
            f"{rows} rows."
        )
    # Shares are taken before narrowing, so that very small or large weights stay in range.
    wide = batch[WEIGHT].cast(np.float64)
    shares = (wide / wide.sum()).cast(values.dtype)
    by_row = values.mean(range(1, values.rank)).assuming(shares.shape)
    return BatchLoss((by_row * shares).sum(), wide.sum().cast(values.dtype), domain)
