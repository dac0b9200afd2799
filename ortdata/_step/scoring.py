"""The graphs that score a batch in inference mode, without the penalties."""

from ortdata import losses
from ortdata._autodiff import Mode, binary_logits, class_logits
from ortdata._ir import Graph, Tensor
from ortdata._step.forward import Tensors, batch_inputs, forward_all, term_losses
from ortdata._step.graphs import LOSS, PREDICTION, Built, Recipe, state_inputs, unpacked_weights
from ortdata._step.signature import Signature
from ortdata._step.terms import Term

LOGITS, BINARY_LOGITS = "ortdata:logits", "ortdata:binary_logits"


def loss_graph(recipe: Recipe, signature: Signature) -> Built:
    """The mean of each term of the loss."""
    return _scored(recipe, signature, {})


def metrics_graph(recipe: Recipe, signature: Signature) -> Built:
    """Those means, then each output that metrics may read, and the logits behind it."""
    return _scored(recipe, signature, recipe.objective.measured)


def _scored(recipe: Recipe, signature: Signature, measured: dict[str, Term]) -> Built:
    graph, objective = Graph(), recipe.objective
    batch = batch_inputs(graph, signature)
    weights = unpacked_weights(recipe.layout, state_inputs(graph, recipe.layout))
    values = forward_all(objective, [*objective.scored_outputs, *measured], batch, weights, Mode())
    found = term_losses(objective, batch, values)
    outputs = {f"{LOSS}:{index}": each.mean for index, each in enumerate(found)}
    for name, term in measured.items():
        outputs[f"{PREDICTION}:{name}"] = values[name]
        kind, logits = scored_logits(values[name], term, batch)
        if kind != LOGITS or logits is not values[name]:
            outputs[f"{kind}:{name}"] = logits
    return Built(outputs, {name: x for each in found for name, x in each.domains.items()})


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
