"""Tells a last row of totals from a row of data that is named Total."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ortdata._excerpts import quote
from ortdata.data._tables.reading import numbers
from ortdata.data._tables.spelling import NUMBERS, spelling_of

TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt)\s*:?", re.IGNORECASE)
# A spreadsheet adds numbers up before it rounds them for display.
_TOLERANCE = 1e-3

Columns = list[pa.StringArray]


def is_row_of_totals(last: Columns, above: Iterable[Columns]) -> bool:
    """Whether it starts with a word such as Total, and has sums, with perhaps means or ratios.

    A row that has sums beside other numbers raises ValueError.
    """
    cells = [column[0].as_py().strip() for column in last]
    places = [n for n, cell in enumerate(cells) if spelling_of(cell).form in NUMBERS]
    if not (places and TOTAL.fullmatch(next(filter(None, cells)))):
        return False

    def values(columns: Columns) -> np.ndarray:
        """By decimal mark, which is not settled yet, and then by column and row."""
        return np.array([[numbers(columns[n], m, pa.float64()) for n in places] for m in ".,"])

    totals = values(last)[..., 0]
    sums, largest, tolerance = np.zeros((3, *totals.shape))
    for part in map(values, above):
        part[~np.isfinite(part)] = 0
        sums += part.sum(-1)
        largest = np.maximum(largest, abs(part).max(-1, initial=0))
        tolerance[(part % 1).any(-1)] = _TOLERANCE
    is_sum = (abs(sums - totals) <= tolerance * np.maximum(abs(sums), largest)) & (largest > 0)
    fits = (is_sum | (abs(totals) <= largest)).any(0)
    if is_sum.any() and not fits.all():
        raise ValueError(
            f"has some columns' sums, but {quote(cells[places[fits.argmin()]])} is none"
        )
    return bool(is_sum.any())
