"""Runs that leave the state as it is."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ortdata._execution.feed import Batches, Feed, Ingest, feed_of, is_array, whole
from ortdata._execution.programs import Programs
from ortdata._step import DRAW, Placement, gradient_graph, prediction_graph
from ortdata.data import Dataset
from ortdata.loader import Batching, HostStorage, OrtDataLoader, Rows, ingest, row_bytes

# Arrays are scored a part at a time, which bounds the memory that activations take.
_PART_BYTES = 256 * 1024
_PART_ROWS = (16, 1024)


class _PartsFeed(Feed):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        if len(rows) == 0:
            raise ValueError("X has no rows, but at least one is needed.")
        self._rows = rows

    def plain(self) -> Iterator[Batches]:
        rows = self._rows
        # With the rows on another axis of an input, they may be on any axis of the output.
        if any(Placement.of(key).input != key for key in rows.keys or ()):
            yield whole(rows)
            return
        fitting = _PART_BYTES // max(1, sum(map(row_bytes, rows.arrays)))
        # Even, for a loss that takes its rows in pairs.
        size = int(np.clip(fitting, *_PART_ROWS)) // 2 * 2
        ranges = Batching(size, "short", None).ranges(len(rows))
        for index, block in enumerate(HostStorage(rows.arrays).blocks(ranges, None)):
            yield Batches(block, rows, [] if index else [rows])


def scoring_feed(data: Any, intake: Ingest = ingest) -> Feed:
    """Anything that `fit` takes, or arrays as ``(X, y)`` or ``(X, y, sample_weight)``."""
    if isinstance(data, tuple) and len(data) in (2, 3) and is_array(data[0]):
        return _PartsFeed(intake(*(*data, None)[:3]))
    feed = feed_of(data, intake)
    if feed.is_endless:
        raise ValueError("The data to evaluate never ends. Cut it with `.take(n)`.")
    return feed


def predict(programs: Programs, X: Any) -> np.ndarray:
    """The output for all rows. Where batches differ in length, an object array of the rows'."""
    is_batched = isinstance(X, OrtDataLoader | Dataset)
    feed = scoring_feed(X, programs.intake) if is_batched else _PartsFeed(programs.intake(X))
    parts = [
        output
        for batches in feed.plain()
        if batches.block.rows
        for (output,) in programs.prepare(prediction_graph, batches).each(batches)
    ]
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter(chain.from_iterable(parts), object)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def batch_gradients(programs: Programs, rows: Rows) -> tuple[float, dict[str, np.ndarray]]:
    groups = programs.recipe.layout.trained
    loss, grads = 0.0, [np.zeros(group.shape, group.dtype) for group in groups]
    if len(rows):
        batches = whole(rows)
        program = programs.prepare(gradient_graph, batches)
        program.share({DRAW: np.array(programs.state.steps, np.float64)})
        for value, *found in program.each(programs.weighed(batches)[0]):
            loss, grads = value.item(), found
    named = {
        n: x
        for group, grad in zip(groups, grads, strict=True)
        for n, x in group.views(grad).items()
    }
    return loss, {name: named[name] for name in programs.recipe.objective.trainable}
