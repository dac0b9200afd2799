"""Sequences, as exporters write split and unbind. They are traced as lists and never run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortdata._autodiff.rules.table import Call
from ortdata._ir import ShapeError, Tensor, listed


def _split(call: Call) -> list[Tensor]:
    x, split, axis = call.inputs[0], call.input(1), call["axis"]
    if split is not None and split.rank:
        return x.split(axis, _known(listed(split), "The lengths of a split"))
    length, step = x.shape[axis], 1 if split is None else _known(split.scalar, "A split's length")
    if not isinstance(length, int):
        raise ShapeError("The number of parts depends on a length that is not known.")
    parts = x.split(axis, [min(step, length - start) for start in range(0, length, step)])
    return (
        [part.squeeze(axis) for part in parts] if split is None and not call["keepdims"] else parts
    )


def _join(call: Call) -> Tensor:
    parts, axis = call.inputs[0], call["axis"]
    return call.graph.concat([x.unsqueeze(axis) if call["new_axis"] else x for x in parts], axis)


def _insert(call: Call) -> list[Tensor]:
    items, item = call.inputs[:2]
    place = len(items) if call.input(2) is None else _position(items, call.inputs[2], len(items))
    return [*items[:place], item, *items[place:]]


def _erase(call: Call) -> list[Tensor]:
    items = list(call.inputs[0])
    del items[-1 if call.input(1) is None else _position(items, call.inputs[1], len(items) - 1)]
    return items


def _at(call: Call) -> Tensor:
    items, position = call.inputs
    return items[_position(items, position, len(items) - 1)]


def _position(items: list[Tensor], position: Tensor, highest: int) -> int:
    place = _known(position.scalar, "A position in a sequence")
    if not -len(items) <= place <= highest:
        raise ShapeError(f"A sequence of {len(items)} tensors has no position {place}.")
    return place


def _known(value: Any, what: str) -> Any:
    if value is None:
        raise ShapeError(f"{what} must follow from the shapes, and not from the data.")
    return value


SEQUENCE_OPERATORS: dict[str, Callable[[Call], Any]] = {
    "ConcatFromSequence": _join,
    "SequenceAt": _at,
    "SequenceConstruct": lambda call: list(call.inputs),
    "SequenceEmpty": lambda _: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call: call.graph.constant(len(call.inputs[0]), np.int64),
    "SplitToSequence": _split,
}
