"""The column to predict: its task, its classes, and its values as the loss takes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ortdata.tabular._card import Card
from ortdata.tabular._categories import note_lookalikes

MAX_CLASSES = 10_000
# Whole numbers are classes if they take at most this many values, in this many rows each.
_FEW_VALUES, _ROWS_PER_VALUE = 20, 5


def is_known(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "M":
        raise ValueError(f"The target {name!r} holds dates, but must hold numbers or classes.")
    known = values != "" if values.dtype.kind == "O" else np.isfinite(values)
    return known.all(axis=tuple(range(1, known.ndim)))


def find_classes(blocks: Iterable[np.ndarray], name: str, task: str | None) -> list[Any] | None:
    """The sorted classes, or None for regression."""
    found: set[Any] = set()
    rows, is_number = 0, True
    for values in blocks:
        is_number = values.dtype.kind in "iuf"
        if values.ndim > 1 and (task == "classification" or values.dtype.kind == "O"):
            raise ValueError(f"The target {name!r} is a vector, but classes need one column.")
        if task == "regression" and values.dtype.kind == "O":
            raise ValueError(
                f"The target {name!r} holds text, but --task regression needs numbers. "
                f"--type '{name}=number' shows the first cell that is not one."
            )
        found.update(values.tolist() if values.ndim == 1 else ())
        rows += len(values)
        is_many = is_number and task is None and len(found) > _FEW_VALUES
        if task == "regression" or values.ndim > 1 or is_many:
            return None
        if len(found) > MAX_CLASSES:
            raise ValueError(f"The target {name!r} is past the limit of {MAX_CLASSES:,} classes.")
    is_whole = is_number and all(value == int(value) and abs(value) < 2**63 for value in found)
    is_few = len(found) == 2 or rows >= _ROWS_PER_VALUE * len(found)
    if len(found) < 2:
        raise ValueError(f"The target {name!r} is always {found.pop()!r}: nothing can be learnt.")
    if is_number and task is None and not (is_whole and is_few):
        return None
    note_lookalikes(name, sorted(label for label in found if isinstance(label, str)))
    return sorted(map(int, found) if is_whole else found)


def encode_target(values: np.ndarray, card: Card) -> np.ndarray:
    """Class indices, or numbers on the scale of the scores."""
    if card.classes is None:
        scaled = (values.reshape(len(values), -1) - np.array(card.offset)) / card.scale
        return scaled.astype(np.float32)
    indices = {label: index for index, label in enumerate(card.classes)}
    try:
        return np.array([indices[label] for label in values.tolist()], np.int32)
    except KeyError as error:
        raise ValueError(
            f"The target has the class {error}, but the model has only "
            f"{', '.join(map(repr, card.classes[:12]))}. Train a new one, without --model."
        ) from None
