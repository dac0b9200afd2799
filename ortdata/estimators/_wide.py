"""Wide sparse data, of which a batch is cut down to the columns that it uses.

A step then multiplies by those rows of the first layer alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ortdata.estimators._inputs import Order, Samples

# Below this many columns, making a whole batch dense costs less.
_WIDE = 2048


def is_wide(X: Any) -> bool:
    return sparse.issparse(X) and X.shape[1] >= _WIDE


def narrowed(batch: Samples) -> Samples:
    """The used columns as ``"X"``, and their numbers as ``"columns"``.

    Every array of a batch has the same rows, so the numbers are folded into that many.
    """
    X, rows = batch.X, len(batch.y)
    used, places = np.unique(X.indices, return_inverse=True)
    width = max(1, -(-len(used) // rows)) * rows
    # Numbers repeat to fill the fold, and their values are zeros.
    columns = np.resize(used.astype(np.int64), (rows, width // rows))
    values = sparse.csr_array((X.data, places, X.indptr), (rows, width)).toarray()
    return batch._replace(X={"X": values, "columns": columns})


@dataclass
class NarrowedBatches:
    samples: Samples
    size: int
    order: Order

    def __iter__(self) -> Iterator[Samples]:
        order = self.order(0)
        for first in range(0, len(order), self.size):
            yield narrowed(self.samples.take(order[first : first + self.size]))
