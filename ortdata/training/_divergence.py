"""Finds where a step's values stopped being finite, by running it again with a probe on each."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ortdata._backends import GraphFunction
from ortdata._ir import Node, Tensor, computing, reads, unaliased
from ortdata._onnx.parameters import Matcher
from ortdata._step import LOSS, GraphKind, Recipe, Signature, next_name, step_graph
from ortdata.training._feed import Batches
from ortdata.training._model import TrainableModel
from ortdata.training._ranks import SharedError
from ortdata.training._shares import weighed
from ortdata.training._validation import batch_arrays

Arrays = Mapping[str, np.ndarray]

# Inputs this large overflow float32 in a few products, whatever the learning rate.
_HUGE = 1e12


class DivergenceError(SharedError):
    """The loss, a weight or the optimizer's state stopped being finite.

    The trainer keeps its last finite weights.
    """

    __module__ = "ortdata"
    # For those who word the error anew: what happened, and the advice unless that is a lower rate.
    finding = other_advice = ""


class _Origin(NamedTuple):
    place: str
    # Whether all was finite until the weights were moved.
    is_update: bool = False
    largest_input: float = 0.0


def divergence(
    model: TrainableModel,
    recent: list[Batches],
    loss: float,
    restore: Callable[[], None],
    kept: str,
) -> DivergenceError:
    """Go back to finite weights by `restore`, and give the error to raise."""
    state, rate = model.state, model.learning_rate
    search = partial(_search, model, recent, cache(partial(_Probe, model.recipe)))
    try:
        steps, is_finite = state.steps, state.is_finite()
        origin = search() if is_finite else _in_state(model.recipe, state.on_host())
    finally:
        restore()
    # What fails with the weights that are kept too is no effect of the steps since.
    again = origin if is_finite and steps == state.steps else search()
    origin, advice = again or origin, ""
    if again and not again.is_update and again.largest_input > _HUGE:
        advice = f"The batch holds {again.largest_input:.3g}: mend such rows, or scale the inputs."
    elif again and not again.is_update and not state.steps:
        advice = (
            "This happens with the starting weights too, so no other learning rate helps. Look for "
            "inputs that are undefined or too large there, or scale the inputs."
        )
    finding = "" if math.isfinite(loss) else f"the loss is {loss}"
    finding = ", and ".join(filter(None, [finding, origin and origin.place]))
    finding = (finding or "a weight is no longer finite") + f", at a learning rate of {rate:g}" * (
        not advice
    )
    hints = {term.loss._if_infinite for term in model.objective.terms if loss == math.inf} - {""}
    usual = "Lower the learning rate, scale the inputs, or clip with optim.ClipByGlobalNorm."
    parts = [f"Training diverged: {finding}. The weights {kept} are kept.", advice or usual, *hints]
    error = DivergenceError(" ".join(parts))
    error.finding, error.other_advice = finding, advice
    return error


def _search(
    model: TrainableModel, recent: list[Batches], probe: Callable[[Signature], "_Probe"]
) -> _Origin | None:
    """The first of these batches on which a step from the current state fails."""
    (record,) = model.backend.next_scalars(1)
    given = model.state.on_host() | {name: np.asarray(record[name]) for name in record.dtype.names}
    # The error is worth more without a place than the probe's own would be.
    with suppress(ValueError, MemoryError):
        for signature, batch in _each_batch(model, recent):
            if origin := probe(signature).origin(given | batch):
                floats = (x for x in batch.values() if x.dtype.kind == "f")
                largest = max((np.nanmax(abs(x), initial=0) for x in floats), default=0)
                return origin._replace(largest_input=float(largest))
    return None


def _each_batch(model: TrainableModel, recent: list[Batches]) -> Iterator[tuple[Signature, dict]]:
    for batches in recent:
        for start in weighed(batches, model.objective.parts)[0].block.starts:
            signature = model.validator.signature(GraphKind.STEP, batches)
            yield signature, batch_arrays(signature, batches, start)


class _Probe:
    """A step that also gives the L1 norm of every value that it computes."""

    def __init__(self, recipe: Recipe, signature: Signature) -> None:
        precision = recipe.precision and replace(recipe.precision, has_kernels=False)
        self._recipe = recipe
        self._outputs = step_graph(replace(recipe, precision=precision), signature).outputs
        values = (x for node in computing(self._outputs.values()) for x in node.outputs)
        self._probed = [x for x in values if x.is_float and x.known_shape is not None]
        norms = {f"ortdata:norm:{at}": _norm(x) for at, x in enumerate(self._probed)}
        self._step = GraphFunction(self._outputs | norms, threads=None)

    def origin(self, inputs: Arrays) -> _Origin | None:
        found, count = self._step(inputs), len(self._outputs)
        results = dict(zip(self._outputs, found[:count], strict=True))
        norms = dict(zip(self._probed, map(float, found[count:]), strict=True))
        failed = next((name for name, x in results.items() if not np.isfinite(x).all()), None)
        if failed is None:
            return None
        value = unaliased(self._outputs[failed])
        # Backwards, since an infinity that a mask puts in is no fault until an output shows it.
        while (earlier := _worst_input(value.node, norms)) and not math.isfinite(norms[earlier[0]]):
            (value,) = earlier
        if value.node and value.node.source:
            return _Origin(f"values first stop being finite in {value.node.source}")
        if not failed.startswith(LOSS):
            names = (name for name, _, _ in self._recipe.layout.entries())
            return _in_state(self._recipe, {name: results[next_name(name)] for name in names})
        while earlier := _worst_input(value.node, norms):
            (value,) = earlier
            if value.node and value.node.source:
                return _Origin(f"it is computed from the output of {value.node.source}")
        return None


def _norm(x: Tensor) -> Tensor:
    return x.cast(np.float64).reduce("ReduceL1")


def _worst_input(node: Node | None, norms: Mapping[Tensor, float]) -> list[Tensor]:
    """The computed input with NaN, or else with the largest norm, if there is any."""
    inputs = [x for x in (reads(node) if node else ()) if x in norms]
    return sorted(inputs, key=lambda x: (math.isnan(norms[x]), norms[x]))[-1:]


def _in_state(recipe: Recipe, arrays: Arrays) -> _Origin | None:
    """The last parameter that is not finite, since a gradient spoils those before it too."""
    views, title = recipe.layout.views(arrays, slots=True), Matcher(recipe.objective.model).title
    groups = {
        name: g for g in (*recipe.layout.statistics, *recipe.layout.trained) for name in g.members
    }
    for name in reversed([*recipe.objective.statistics, *recipe.objective.trainable]):
        for slot in groups[name].slots:
            if not np.isfinite(views[groups[name].key(name, slot)]).all():
                return _Origin(f"the gradient of {title(name)!r} overflows the optimizer's state")
        if not np.isfinite(views[name]).all():
            return _Origin(
                f"{title(name)!r} is no longer finite", name not in recipe.objective.statistics
            )
    return None
