"""The graphs that score a batch in inference mode, without the penalties."""

from ortdata import losses
from ortdata._autodiff import Mode
from ortdata._ir import Tensor
from ortdata._passes import binary_logits, class_logits
from ortdata._step.forward import Tensors, batch_inputs, forward_all, loss_of
from ortdata._step.graphs import (
    PREDICTION,
    Built,
    Recipe,
    loss_outputs,
    state_inputs,
    unpacked_weights,
)
from ortdata._step.signature import Signature
from ortdata._step.terms import Term

LOGITS, BINARY_LOGITS = "ortdata:logits", "ortdata:binary_logits"


def loss_graph(recipe: Recipe, signature: Signature) -> Built:
    """The loss and its parts."""
    return _scored(recipe, signature, {})


def metrics_graph(recipe: Recipe, signature: Signature) -> Built:
    """Those losses, then each output that metrics may read, and the logits behind it."""
    return _scored(recipe, signature, recipe.objective.measured)


def _scored(recipe: Recipe, signature: Signature, measured: dict[str, Term]) -> Built:
    graph, objective = recipe.new_graph(), recipe.objective
    batch = batch_inputs(graph, signature)
    weights = unpacked_weights(recipe.layout, state_inputs(graph, recipe.layout))
    values = forward_all(objective, [*objective.scored_outputs, *measured], batch, weights, Mode())
    read = recipe.inference(weights, [values[name] for name in measured])
    loss = loss_of(objective, batch, values, read)
    outputs = loss_outputs(loss.mean, loss)
    for name, term in measured.items():
        outputs[f"{PREDICTION}:{name}"] = values[name]
        kind, logits = scored_logits(values[name], term, batch)
        if kind != LOGITS or logits is not values[name]:
            outputs[f"{kind}:{name}"] = logits
    return Built(outputs, loss.domains)


def scored_logits(prediction: Tensor, term: Term, batch: Tensors) -> tuple[str, Tensor]:
    """Whether the scores are of classes, and those with the classes on the last axis."""
    loss, target, axis = term.loss, batch.get(term.target), prediction.rank - 1
    if isinstance(loss, losses.CrossEntropy):
        axis = loss._axis(prediction, target)
    elif isinstance(loss, losses.KLDivergence):
        axis = loss.axis % prediction.rank
    elif isinstance(loss, losses.BinaryCrossEntropy) or axis < 1 or prediction.shape[axis] == 1:
        return BINARY_LOGITS, binary_logits(prediction)
    others = [each for each in range(prediction.rank) if each != axis]
    return LOGITS, class_logits(prediction).transpose(*others, axis)
