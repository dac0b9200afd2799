"""A model, a loss and an optimizer, assembled into the graphs that train it."""

from ortdata._step.cursor import (
    CURSOR,
    LAST_LOSS,
    PART,
    ROWS,
    SHARES,
    SUMS,
    CursorGraph,
    running_sums_graph,
)
from ortdata._step.forward import batch_inputs, model_inputs
from ortdata._step.graphs import (
    ENGINES,
    LOSS,
    PREDICTION,
    Built,
    Recipe,
    gradient_graph,
    prediction_graph,
    step_graph,
)
from ortdata._step.indices import lookups
from ortdata._step.layout import LOSS_GROUP, Group, Layout, next_name, slot_name
from ortdata._step.objective import Objective, PenaltySource, resolve, some_of
from ortdata._step.portable_step import counter_name, portable
from ortdata._step.scalars import DRAW, STRETCH, scalar_table
from ortdata._step.scaling import SCALING_SLOTS
from ortdata._step.scoring import BINARY_LOGITS, LOGITS, loss_graph, metrics_graph, scored_logits
from ortdata._step.signature import (
    Field,
    Placement,
    Signature,
    Specialiser,
    fitted_shape,
    input_names,
    require_inputs,
    scoring_names,
)
from ortdata._step.split import WEIGHT_SUM, sum_shapes, sums_graph, update_graph
from ortdata._step.summary import Summary
from ortdata._step.terms import TARGET, LossSource, Term
from ortdata._step.update import update_plan

__all__ = [
    "BINARY_LOGITS",
    "CURSOR",
    "DRAW",
    "ENGINES",
    "LAST_LOSS",
    "LOGITS",
    "LOSS",
    "LOSS_GROUP",
    "PART",
    "PREDICTION",
    "ROWS",
    "SCALING_SLOTS",
    "SHARES",
    "STRETCH",
    "SUMS",
    "TARGET",
    "WEIGHT_SUM",
    "Built",
    "CursorGraph",
    "Field",
    "Group",
    "Layout",
    "LossSource",
    "Objective",
    "PenaltySource",
    "Placement",
    "Recipe",
    "Signature",
    "Specialiser",
    "Summary",
    "Term",
    "batch_inputs",
    "counter_name",
    "fitted_shape",
    "gradient_graph",
    "input_names",
    "lookups",
    "loss_graph",
    "metrics_graph",
    "model_inputs",
    "next_name",
    "portable",
    "prediction_graph",
    "require_inputs",
    "resolve",
    "running_sums_graph",
    "scalar_table",
    "scored_logits",
    "scoring_names",
    "slot_name",
    "some_of",
    "step_graph",
    "sum_shapes",
    "sums_graph",
    "update_graph",
    "update_plan",
]
