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
from ortdata._step.forward import batch_inputs, compares_rows, items_per_row, model_inputs
from ortdata._step.graphs import (
    ENGINES,
    LOSS,
    PREDICTION,
    Built,
    Recipe,
    gradient_graph,
    loss_names,
    step_graph,
)
from ortdata._step.indices import lookup_graph
from ortdata._step.kinds import BUILDERS, Builder, GraphKind
from ortdata._step.layout import LOSS_GROUP, Group, StateLayout, next_name, slot_name
from ortdata._step.misuse import MisuseCheck, check_reduction
from ortdata._step.objective import Objective, PenaltySource, quantized_weights, resolve, some_of
from ortdata._step.portable_step import counter_name, exported_graphs
from ortdata._step.running_loss import RunningLoss, Shares
from ortdata._step.scalars import RNG_COUNTER, ScalarTable, scalar_table
from ortdata._step.scaling import SCALING_SLOTS
from ortdata._step.scoring import BINARY_LOGITS, LOGITS, scored_logits
from ortdata._step.signature import (
    Field,
    Placement,
    Signature,
    Specialiser,
    dynamic_axes,
    fitted_shape,
    has_windows,
    prediction_names,
    scoring_names,
)
from ortdata._step.split import sum_shapes
from ortdata._step.summary import Summary, aligned
from ortdata._step.terms import TARGET, LossSource, Term
from ortdata._step.update import update_plan
