"""The columns to predict: their tasks, their values as the loss takes them, and their leaks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortdata._ir import Tensor
from ortdata._step import some_of
from ortdata.data import Column
from ortdata.tabular._card import Target, regular
from ortdata.tabular._encoding.categories import tell_of_lookalikes
from ortdata.tabular._encoding.profiles import Moments
from ortdata.tabular._examples import Examples
from ortdata.tabular._wording import Tell

MAX_CLASSES = 10_000
# Whole numbers are classes if they take at most this many values, in this many rows each.
_FEW_VALUES, _ROWS_PER_VALUE = 20, 5
# A column leaks if it leaves under this share of the target's variation, in enough rows to tell.
_LEAK, _LEAST_ROWS = 0.01, 30


def find_classes(examples: Examples, name: str, task: str | None, tell: Tell) -> list[Any] | None:
    """The sorted classes, or None for regression."""
    found: Counter[Any] = Counter()
    rows, is_number = 0, True
    for values in examples.column(examples.training | examples.validation, name):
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
        raise ValueError(
            f"The target {name!r} is always {next(iter(found))!r}: nothing can be learnt."
        )
    if is_number and task is None and not (is_whole and is_few):
        return None
    tell_of_lookalikes(name, sorted(label for label in found if isinstance(label, str)), tell)
    if is_few and (lone := [label for label, count in found.items() if count == 1]):
        tell(f"{name!r} has {some_of(lone)} in just one row. It may be a slip, but is a class.")
    return sorted(map(int, found) if is_whole else found)


def new_targets(examples: Examples, classes: Mapping[str, list[Any] | None]) -> list[Target]:
    """One for all the columns of numbers, and then one for each column of classes."""
    targets = []
    if numbers := [name for name, found in classes.items() if found is None]:
        scalings = [_scaling(examples, name) for name in numbers]
        offset, scale = (np.concatenate(each).tolist() for each in zip(*scalings, strict=True))
        targets.append(Target(numbers, offset=offset, scale=scale))
    for name, found in classes.items():
        if found is not None:
            suffix = f"_{name}" * (len(classes) > 1)
            targets.append(Target([name], f"prediction{suffix}", f"probabilities{suffix}", found))
    return targets


def _scaling(examples: Examples, name: str) -> tuple[np.ndarray, np.ndarray]:
    moments = Moments(next(examples.column(examples.training, name))[0:1].size)
    for values in examples.column(examples.training, name):
        moments.add(values)
    moments.check(name)
    return moments.mean, moments.scale


def true_values(block: Mapping[str, Column], target: Target) -> np.ndarray:
    """A vector of class indices, or a matrix of numbers."""
    columns = [regular(block[name], name) for name in target.columns]
    if target.classes is None:
        return np.hstack([column.reshape(len(column), -1) for column in columns]).astype(np.float64)
    indices = target.indices(labels := columns[0].tolist())
    try:
        return np.array([indices[label] for label in labels], np.int32)
    except KeyError as error:
        raise ValueError(
            f"The target has the class {error!s:.60}, but the model has only "
            f"{some_of(target.classes)}. Train a new one."
        ) from None


def encode_targets(block: Mapping[str, Column], targets: Sequence[Target]) -> np.ndarray:
    """What `row_losses` takes: class indices, or else a matrix in the scores' shape."""
    parts = []
    for target in targets:
        values = true_values(block, target)
        if target.classes is None:
            parts.append((values - np.array(target.offset)) / target.scale)
        elif len(targets) == 1:
            return values
        else:
            parts.append(values[:, None] == np.arange(target.width))
    return np.hstack(parts).astype(np.float32)


def row_losses(targets: Sequence[Target], scores: Tensor, wanted: Tensor) -> Tensor:
    """The sum of each target's log loss or mean squared error, over the scores' last axis."""
    if not wanted.is_float:
        wanted = wanted.unsqueeze(1).equals(np.arange(targets[0].width)).cast(scores.dtype)
    losses = []
    for target, own, true in zip(
        targets, *(split(x, targets) for x in (scores, wanted)), strict=True
    ):
        if target.classes is None:
            losses.append(((own - true) * (own - true)).sum(-1) * (1 / target.width))
        else:
            losses.append((own.op("LogSoftmax", axis=-1) * -true).sum(-1))
    return sum(losses[1:], losses[0])


def split(scores: Tensor, targets: Sequence[Target]) -> list[Tensor]:
    return scores.split(-1, [each.width for each in targets]) if len(targets) > 1 else [scores]


def tell_of_leaks(
    sample: Mapping[str, np.ndarray], columns: Sequence[str], targets: Sequence[Target], tell: Tell
) -> None:
    """Name each column in whose order neighbouring rows have nearly the same target.

    That finds a copy, a recoding and any smooth function alike. The sample must be shuffled.
    """
    for column in columns:
        if sample[column].ndim > 1 or len(sample[column]) < _LEAST_ROWS:
            continue
        order = np.argsort(_ranks(sample[column]), kind="stable")
        for target in targets:
            for name in (name for name in target.columns if sample[name].ndim == 1):
                if _unexplained(_ranks(sample[name])[order], target.classes is not None) < _LEAK:
                    tell(
                        f"{column!r} alone all but gives {name!r}, so it may leak the target. "
                        "Leave it out unless it is known at the time of prediction."
                    )


def _ranks(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    places: dict[Any, int] = {}
    return np.array([places.setdefault(value, len(places)) for value in values.tolist()])


def _unexplained(ranks: np.ndarray, are_classes: bool) -> float:
    """How much neighbours differ, as a share of how much any two rows do."""
    counts, steps = np.bincount(ranks), np.diff(ranks).astype(np.float64)
    if len(ranks) - counts.max() < _LEAST_ROWS / 3:
        return 1.0
    if are_classes or len(counts) == 2:
        by_chance = len(ranks) - np.square(counts).sum() / len(ranks)
        # Each class must begin somewhere.
        return (np.count_nonzero(steps) - (len(counts) - 1)) / max(by_chance - len(counts), 1)
    return np.square(steps).mean() / (2 * ranks.var())
