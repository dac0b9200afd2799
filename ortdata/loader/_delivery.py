"""Hands out the batches of a pass's blocks: as arrays, as OrtValues, or bound by pointer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ortdata._runtime import PointerBinding, address_of
from ortdata.loader._blocks import Block, row_bytes
from ortdata.loader._ingest import Rows


def batches(
    blocks: Iterable[Block], rows: Rows, view: Callable[[Any], Any] | None = None
) -> Iterator[Any]:
    """Slices of each block, grouped as users get them, and passed through `view` if given."""
    pack = tuple if rows.has_target and not (rows.keys or rows.target_keys) else rows.pack
    for arrays, starts, size in blocks:
        for start in starts:
            slices = [array[start : start + size] for array in arrays]
            yield pack(slices if view is None else [view(part) for part in slices])


def bound_batches(
    blocks: Iterable[Block], binding: PointerBinding, names: Mapping[int, str]
) -> Iterator[int]:
    """Bind each batch, the array at each of `names`' positions to that name, and yield its rows."""
    bind, held, device = binding.bind_input, binding.held, binding.device
    for arrays, starts, size in blocks:
        inputs = [_describe(name, arrays[position], size) for position, name in names.items()]
        for start in starts:
            for name, array, dtype, shape, address, stride in inputs:
                bind(name, device, dtype, shape, address + start * stride)
                # For every batch, since another iterator may have bound this name meanwhile.
                held[name] = array
            yield size


def _describe(name: str, array: Any, size: int) -> tuple[Any, ...]:
    shape = [size, *array.shape[1:]]
    return name, array, array.dtype, shape, address_of(array), row_bytes(array)


def input_names(names: Any, rows: Rows) -> dict[int, str]:
    """The input's name for each array that is to be bound, by the array's position."""
    labels = rows.labels
    if isinstance(names, Mapping):
        chosen = {_position(label, labels): name for label, name in names.items()}
    else:
        listed = [names] if isinstance(names, str) else list(names)
        if len(listed) < len(labels):
            raise ValueError(
                f"names is {listed}, but needs an input's name for each of {labels}. To bind only "
                "some of them, give a dict from those to the names."
            )
        chosen = dict(enumerate(listed[: len(labels)]))
    found = list(chosen.values())
    if not found or not all(isinstance(name, str) for name in found):
        raise ValueError(f"names gives {found}, but must give the names of inputs, as strings.")
    if len(set(found)) < len(found):
        raise ValueError(f"names gives {found}, but each array needs an input of its own.")
    return chosen


def _position(label: Any, labels: list[Any]) -> int:
    if label not in labels:
        raise ValueError(f"names maps {label!r}, but this loader holds only {labels}.")
    if labels.count(label) > 1:
        raise ValueError(
            f"names maps {label!r}, which is also a key of X. Give a list of names for {labels}."
        )
    return labels.index(label)
