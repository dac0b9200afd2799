"""Finds where a step's values stopped being finite, by running it again with a probe on each."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ortdata._backends import GraphFunction
from ortdata._ir import Tensor, computing, reads, unaliased
from ortdata._onnx.parameters import Matcher
from ortdata._step import LOSS, GraphKind, Recipe, Signature, next_name, step_graph
from ortdata.training._ranks import SharedError
from ortdata.training._shares import weighed
from ortdata.training._stepper import Stepper
from ortdata.training._validation import batch_arrays

Arrays = Mapping[str, np.ndarray]

# Inputs this large overflow float32 in a few matmuls, whatever the learning rate.
_HUGE = 1e12
_LOWER_THE_RATE = "Lower the learning rate, scale the inputs, or clip with optim.ClipByGlobalNorm."
_FROM_THE_START = (
    "This happens with the starting weights too, so no other learning rate helps. Look for inputs "
    "that are undefined or too large there, or scale the inputs."
)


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


def divergence(stepper: Stepper, restore: Callable[[], None], kept: str) -> DivergenceError:
    """Go back to finite weights by `restore`, and give the error to raise."""
    model, loss, state = stepper.model, stepper.loss.total, stepper.model.state
    search = partial(_search, stepper, cache(partial(_ProbedStep, model.recipe)))
    try:
        rate, steps, is_finite = model.learning_rate, state.steps, state.is_finite()
        origin = search() if is_finite else _in_state(model.recipe, state.on_host())
    finally:
        restore()
    # What fails with the weights that are kept too is no effect of the steps since.
    again = origin if is_finite and steps == state.steps else search()
    origin, advice = again or origin, _other_advice(again, state.steps)
    found = [] if math.isfinite(loss) else [f"the loss is {loss}"]
    finding = ", and ".join([*found, origin.place] if origin else found) or "a weight is not finite"
    finding += "" if advice else f", at a learning rate of {rate:g}"
    hints = {term.loss._if_infinite for term in model.objective.terms if loss == math.inf} - {""}
    message = f"Training diverged: {finding}. The weights {kept} are kept."
    error = DivergenceError(" ".join([message, advice or _LOWER_THE_RATE, *hints]))
    error.finding, error.other_advice = finding, advice
    return error


def _other_advice(origin: _Origin | None, steps: int) -> str:
    """Nothing, if the learning rate may be why a step fails after so many others."""
    if origin is None or origin.is_update:
        return ""
    if origin.largest_input > _HUGE:
        return f"The batch holds {origin.largest_input:.3g}: mend such rows, or scale the inputs."
    return "" if steps else _FROM_THE_START


def _search(stepper: Stepper, probe: Callable[[Signature], "_ProbedStep"]) -> _Origin | None:
    """The first of the latest batches on which a step from the current state fails."""
    model = stepper.model
    (record,) = model.backend.next_scalars(1)
    given = model.state.on_host() | {name: np.asarray(record[name]) for name in record.dtype.names}
    # The error is worth more without a place than the probe's own would be.
    with suppress(ValueError, MemoryError):
        for batches in stepper.recent:
            signature = model.validator.signature(GraphKind.STEP, batches)
            for start in weighed(batches, model.objective.parts)[0].block.starts:
                batch = batch_arrays(signature, batches, start)
                if origin := probe(signature).origin(given | batch):
                    floats = (x for x in batch.values() if x.dtype.kind == "f" and x.size)
                    largest = max((float(np.nanmax(abs(x))) for x in floats), default=0)
                    return origin._replace(largest_input=largest)
    return None


class _ProbedStep:
    """A step that also gives the L1 norm of every value that it computes."""

    def __init__(self, recipe: Recipe, signature: Signature) -> None:
        precision = recipe.precision and replace(recipe.precision, has_kernels=False)
        self._recipe = recipe
        self._outputs = step_graph(replace(recipe, precision=precision), signature).outputs
        values = (x for node in computing(self._outputs.values()) for x in node.outputs)
        self._probed = [x for x in values if x.is_float and x.known_shape is not None]
        norms = (x.cast(np.float64).reduce("ReduceL1") for x in self._probed)
        named = {f"ortdata:norm:{index}": norm for index, norm in enumerate(norms)}
        self._step = GraphFunction(self._outputs | named, threads=None)

    def origin(self, inputs: Arrays) -> _Origin | None:
        found, count = self._step(inputs), len(self._outputs)
        results = dict(zip(self._outputs, found[:count], strict=True))
        norms = dict(zip(self._probed, map(float, found[count:]), strict=True))
        failed = next((name for name, x in results.items() if not np.isfinite(x).all()), None)
        if failed is None:
            return None
        # Backwards, since an infinity that a mask puts in is no fault until an output shows it.
        path = list(_worst_path(unaliased(self._outputs[failed]), norms))
        first = [*takewhile(lambda x: not math.isfinite(norms[x]), path)][-1:]
        for value in first:
            if value.node and value.node.source:
                return _Origin(f"values first stop being finite in {value.node.source}")
        if not failed.startswith(LOSS):
            names = (name for name, _, _ in self._recipe.layout.entries())
            return _in_state(self._recipe, {name: results[next_name(name)] for name in names})
        for value in path:
            if value.node and value.node.source and math.isfinite(norms[value]):
                return _Origin(f"it is computed from the output of {value.node.source}")
        return None


def _worst_path(value: Tensor, norms: Mapping[Tensor, float]) -> Iterator[Tensor]:
    """From the value back, each time to the input with NaN, or else with the largest norm."""
    inputs = [value] if value in norms else []
    while inputs:
        yield (value := max(inputs, key=lambda x: (math.isnan(norms[x]), norms[x])))
        inputs = [x for x in reads(value.node) if x in norms] if value.node else []


def _in_state(recipe: Recipe, arrays: Arrays) -> _Origin | None:
    """The last parameter that is not finite, since a gradient spoils those before it too."""
    layout, objective = recipe.layout, recipe.objective
    views, title = layout.views(arrays, slots=True), Matcher(objective.model).title
    groups = {name: each for each in layout.trained + layout.statistics for name in each.members}
    for name in reversed(objective.statistics + objective.trainable):
        group = groups[name]
        if not all(np.isfinite(views[group.key(name, slot)]).all() for slot in group.slots):
            return _Origin(f"the gradient of {title(name)!r} overflows the optimizer's state")
        if not np.isfinite(views[name]).all():
            return _Origin(f"{title(name)!r} is no longer finite", name in objective.trainable)
    return None
