"""numpy's indexing, on graph tensors."""

from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np

from ortdata._ir import Dim, Tensor, may_equal, product

_END = 2**62


def indexed(x: Tensor, key: Any) -> Tensor:
    """``x[key]``, for integers, slices, None, an ellipsis, index arrays and masks."""
    items = [_as_item(x, each) for each in (key if isinstance(key, tuple) else (key,))]
    has_arrays = any(isinstance(item, Tensor) for item in items)
    # Beside an array, an integer counts as one, which decides where the new axes go.
    is_array = [isinstance(item, Tensor | int) and has_arrays for item in items]
    places = [place for place, found in enumerate(is_array) if found]
    arrays: dict[int, Tensor] = {}
    axis = 0
    for item in _without_ellipsis(items, x.rank):
        if isinstance(item, int) and not has_arrays:
            x = x.op("Gather", _within(x.graph.constant(item, np.int64), x.shape[axis]), axis=axis)
            continue
        if item is None:
            x = x.unsqueeze(axis)
        elif isinstance(item, slice):
            x = _sliced(x, axis, item)
        elif isinstance(item, int):
            arrays[axis] = x.graph.constant(item, np.int64)
        elif item.dtype == bool:
            x, arrays[axis] = _masked(x, axis, item)
        else:
            arrays[axis] = item
        axis += 1
    if not arrays:
        return x
    return _gathered(x, arrays, in_place=places[-1] - places[0] == len(places) - 1)


def _as_item(x: Tensor, item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Tensor):
        # A loss is given its target as floats, also where it holds labels.
        return item if item.dtype == bool else item.cast(np.int64)
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    array = np.asarray(item)
    if array.size and (array.dtype.kind not in "biu" or (array.dtype == bool and not array.ndim)):
        raise IndexError(f"An index is {item!r:.80}, but must be integers, a slice or a mask.")
    return x.graph.constant(array, bool if array.dtype == bool else np.int64)


def _without_ellipsis(items: list[Any], rank: int) -> list[Any]:
    taking = [item for item in items if item is not None and item is not Ellipsis]
    taken = sum(x.rank if isinstance(x, Tensor) and x.dtype == bool else 1 for x in taking)
    if taken > rank or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"There are too many indices for a tensor of {rank} axes.")
    rest = [slice(None)] * (rank - taken)
    return [part for item in items for part in (rest if item is Ellipsis else [item])]


def _sliced(x: Tensor, axis: int, item: slice) -> Tensor:
    if item == slice(None):
        return x
    step, length = 1 if item.step is None else item.step, x.shape[axis]
    bounds = (item.start, item.stop)
    is_plain = all(isinstance(each, Integral | None) for each in bounds)
    if is_plain and isinstance(length, int):
        taken = range(length)[item] or range(0)
        return x.slice(axis, taken.start, taken.stop if taken.stop >= 0 else -_END, taken.step)
    if is_plain and step < 0 and item.start is not None:
        # Backwards from before the first element, ONNX takes that one and numpy takes none.
        start, stop = (each if each is None else -1 - each for each in bounds)
        return _sliced(x.slice(axis, -1, -_END, -1), axis, slice(start, stop, -step))
    first, last = (0, _END) if step > 0 else (-1, -_END)
    start, stop = (end if b is None else b for b, end in zip(bounds, (first, last), strict=True))
    return x.slice(axis, start, stop, step)


def _masked(x: Tensor, axis: int, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor with the mask's axes as one, and the places on it where the mask is true."""
    covered = x.shape[axis : axis + mask.rank]
    if not may_equal(covered, mask.shape):
        raise IndexError(f"A mask has shape {mask.shape}, but the axes it covers are {covered}.")
    flat = x.reshape([*x.shape[:axis], product(covered), *x.shape[axis + mask.rank :]])
    if mask.value is not None:
        return flat, x.graph.constant(np.flatnonzero(mask.value), np.int64)
    return flat, mask.reshape([product(covered)]).op("NonZero").squeeze(0)


def _gathered(x: Tensor, arrays: dict[int, Tensor], in_place: bool) -> Tensor:
    """The arrays' joint shape stands in place of their axes if those adjoin, and else first."""
    others = [axis for axis in range(x.rank) if axis not in arrays]
    at = min(arrays) if in_place else 0
    flat = reduce(
        lambda index, axis: index * x.shape[axis] + _within(arrays[axis], x.shape[axis]),
        arrays,
        x.graph.constant(0, np.int64),
    )
    lengths = [x.shape[axis] for axis in others]
    lengths.insert(at, product([x.shape[axis] for axis in arrays]))
    return (
        x.transpose(*others[:at], *arrays, *others[at:])
        .reshape(lengths)
        .op("Gather", flat, axis=at)
    )


def _within(index: Tensor, length: Dim) -> Tensor:
    """The index, counted from the start. One out of range stays so, for the runtime to refuse."""
    if index.value is not None and index.is_constant and isinstance(length, int):
        if ((index.value < -length) | (index.value >= length)).any():
            raise IndexError(f"An index is out of range for an axis of length {length}.")
        return index.graph.constant(index.value % max(length, 1), np.int64)
    index = (index < 0).where(index + length, index)
    return ((index >= 0) & (index < length)).where(index, 2**40)
