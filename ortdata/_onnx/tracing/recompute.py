"""Activation checkpointing: keeps a few values, and computes the rest again for the backward pass.

The model is cut into segments where little is passed on. The gradient of each segment traces it
anew from the values at its start, so nothing inside it outlives the forward pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from math import prod

import numpy as np
import onnx

from ortdata._autodiff import Gradients, Mode, pull_back, with_gradient
from ortdata._ir import Size, Tensor, ancestors, operands
from ortdata._onnx.model import Model, all_nodes, label, names_read, subgraphs, walk_back
from ortdata._onnx.tracing.reach import needed_nodes
from ortdata._onnx.tracing.replay import Replay

Numbered = list[tuple[int, onnx.NodeProto]]

_RANDOM = ("Bernoulli", "Multinomial", "Random")
# Stands for a length that is not known, in comparing sizes.
_USUAL_LENGTH = 64
_MOST_SEGMENTS = 128
# The backward pass seldom reads what these give, so that counts for a small share of its size.
_PASSING = frozenset(
    {"Add", "Cast", "Div", "Expand", "Flatten", "Identity", "Mul", "Neg", "Pow", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"}
)
_PASSING_SHARE = 0.1


def trace_recomputing(
    model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
) -> list[Tensor]:
    """Like `trace`, with gradients that read no activation but those between segments."""
    return _Checkpointed(model, outputs, given, mode).results()


class _Checkpointed:
    def __init__(
        self, model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
    ) -> None:
        self._outputs, self._mode, self._replay = outputs, mode, Replay(model, given, mode)
        self._weights = [name for name in given if name in model.weights]
        # What depends on the batch. The other nodes only prepare weights, as a Transpose does.
        self._varying = {name for name in given if name not in model.weights}
        self._nodes: Numbered = []
        self._preparing: Numbered = []
        for index, node in needed_nodes(model, outputs):
            self._replay.run(index, node)
            if self._varying.intersection(names_read(node)):
                self._varying.update(node.output)
                self._nodes += [(index, node)] * _can_repeat(node)
            elif _can_repeat(node):
                self._preparing.append((index, node))
        self._plain = self._replay.values
        self._active = self._active_names()

    def results(self) -> list[Tensor]:
        """The last segment is traced as usual, on the values that the others leave."""
        cuts = [0, *_best_cuts(*self._costs())]
        segments = [self._nodes[start:stop] for start, stop in pairwise(cuts)]
        tail = self._nodes[cuts[-1] :]
        made = {name for _, node in self._nodes[: cuts[-1]] for name in node.output}
        wanted = dict.fromkeys([*_inputs_of(tail), *self._outputs])
        if not (passed := [name for name in wanted if name in made and name in self._active]):
            return [self._plain[name] for name in self._outputs]

        def backward(places: Sequence[int], upstream: Mapping[int, Tensor]) -> Gradients:
            grads = {passed[place]: grad for place, grad in upstream.items()}
            self._backward(segments, grads)
            # Not zeros for the last segment's weights: adding those would hold it to the end.
            return [grads.get(self._weights[place]) for place in places]

        values, weights = ([self._plain[n] for n in names] for names in (passed, self._weights))
        joined = dict(zip(passed, with_gradient(values, weights, backward), strict=True))
        final = self._run(tail, joined)
        return [final[name] for name in self._outputs]

    def _backward(self, segments: list[Numbered], grads: dict[str, Tensor]) -> None:
        """Takes the gradients of later values to those of the weights, in place."""
        latest = list(grads.values())
        for segment in reversed(segments):
            results = [name for _, node in segment for name in node.output if name in grads]
            if not results:
                continue
            read = set(_inputs_of(segment))
            preparing = [each for each in _feeding(self._preparing, read) if self._is_active(each)]
            zero = _zero_after(latest)
            start = {name: self._anew(name, zero) for name in _inputs_of([*preparing, *segment])}
            leaves = [name for name in start if name in self._active]
            values = self._run([*preparing, *segment], start, zero)
            upstream = [grads.pop(name) for name in results]
            if leaves:
                latest = pull_back(
                    [values[n] for n in results], upstream, [start[n] for n in leaves]
                )
                for name, grad in zip(leaves, latest, strict=True):
                    grad = grad.assuming(self._plain[name].shape)
                    grads[name] = grads[name] + grad if name in grads else grad

    def _anew(self, name: str, zero: Tensor) -> Tensor:
        """The value as a new leaf, to which the zero is added if it comes from the batch."""
        x = self._plain[name]
        if not isinstance(x, Tensor) or x.value is not None or x.known_shape is None:
            return x
        if name in self._varying and (x.is_float or (x.node is None and x.dtype.kind == "i")):
            x = x + zero.cast(x.dtype)
        return x.detach() if name in self._active else x

    def _run(
        self, nodes: Numbered, start: Mapping[str, Tensor], zero: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Running statistics are updated by the first pass alone."""
        mode, draw, statistics = self._mode, self._mode.draw, dict(self._mode.statistics)
        if draw is not None and zero is not None:
            # Dropout's masks are then made again too, and not kept.
            mode.draw = draw + zero.cast(draw.dtype)
        self._replay.values = {**self._plain, **start}
        for index, node in nodes:
            self._replay.run(index, node)
        mode.draw = draw
        mode.statistics.update(statistics)
        return self._replay.values

    def _is_active(self, numbered: tuple[int, onnx.NodeProto]) -> bool:
        return bool(self._active.intersection(numbered[1].output))

    def _active_names(self) -> set[str]:
        """The values on a path of floats from a trained weight. A sequence counts as one."""
        listed = {n: x if isinstance(x, list) else [x] for n, x in self._plain.items() if n}
        tensors = [x for items in listed.values() for x in items if isinstance(x, Tensor)]
        active = {self._plain[name] for name in self._weights}
        for node in ancestors(tensors, lambda node: [x for x in operands(node) if x.is_float]):
            if active.intersection(operands(node)) and not node.op.startswith(_RANDOM):
                active.update(x for x in node.outputs if x.is_float)
        return {name for name, items in listed.items() if active.intersection(items)}

    def _costs(self) -> tuple[np.ndarray, np.ndarray]:
        """Before each node, the elements that have been made, and those that are yet to be read."""
        count = len(self._nodes)
        made, live = np.zeros(count + 1), np.zeros(count + 1)
        last = {name: at for at, (_, node) in enumerate(self._nodes) for name in names_read(node)}
        last |= dict.fromkeys(self._outputs, count)
        for at, (_, node) in enumerate(self._nodes):
            for name in self._active.intersection(node.output):
                size = _elements(self._plain[name])
                made[at + 1] += (size or 0) * (_PASSING_SHARE if node.op_type in _PASSING else 1)
                # No cut may cross a sequence, or a value of unknown rank.
                live[at + 1 : last.get(name, at) + 1] += np.inf if size is None else size
        return made.cumsum(), live


def _zero_after(gradients: list[Tensor]) -> Tensor:
    """A zero that the runtime can compute only after these, and cannot tell to be one.

    It would otherwise merge a repeated node with the first, or run every segment at once.
    """
    firsts = (grad.reshape([grad.size]).slice(0, 0, 1).cast(np.float32) for grad in gradients)
    return reduce(Tensor.__add__, firsts).sum() * 0


def _best_cuts(made: np.ndarray, live: np.ndarray) -> list[int]:
    """The cuts for which the kept values and the largest segment add up to least.

    A segment counts twice, for the gradients of its values.
    """
    best, chosen, limit = 2 * made[-1], list[int](), made[-1]
    while (limit := limit / 2**0.5) > made[-1] / _MOST_SEGMENTS:
        kept, previous = np.zeros(len(made)), [0] * len(made)
        for at, first in enumerate(np.searchsorted(made, made - limit)[1:], 1):
            previous[at] = (first := min(first, at - 1)) + int(kept[first:at].argmin())
            kept[at] = kept[previous[at]] + live[at]
        cuts = [len(made) - 1]
        while cuts[-1]:
            cuts.append(previous[cuts[-1]])
        if (peak := kept[-1] + 2 * np.diff(made[cuts[::-1]]).max()) < best:
            best, chosen = peak, cuts[-2:0:-1]
    return chosen


def _can_repeat(node: onnx.NodeProto) -> bool:
    """A random node's result is kept. Dropout's masks come out the same again."""
    is_random = any(each.op_type.startswith(_RANDOM) for each in all_nodes([node]))
    if is_random and subgraphs(node):
        raise ValueError(f"recompute=True cannot repeat {label(node)}, which draws random numbers.")
    return not is_random


def _inputs_of(nodes: Numbered) -> Iterator[str]:
    made = {name for _, node in nodes for name in node.output}
    read = dict.fromkeys(name for _, node in nodes for name in names_read(node))
    return (name for name in read if name not in made)


def _feeding(nodes: Numbered, read: set[str]) -> Numbered:
    return [nodes[at] for at, _ in walk_back([node for _, node in nodes], read, names_read)[0]]


def _elements(x: object) -> float | None:
    if not isinstance(x, Tensor) or x.known_shape is None:
        return None
    return prod(
        dim.factor * _USUAL_LENGTH ** len(dim.unknowns) if isinstance(dim, Size) else dim
        for dim in x.shape
    )
