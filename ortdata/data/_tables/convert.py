"""Turns a column's cells into an array, once the survey has settled how they are written."""

import math
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata.data._tables.cells import (
    flags,
    from_bytes,
    map_non_ascii,
    raw_bytes,
    shapes,
    with_points,
    without_missing,
)
from ortdata.data._tables.dates import to_dates
from ortdata.data._tables.spelling import NA_WORDS, match_number, tidy

_SAMPLE = 1000
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: -math.inf if sign == "-" else math.inf
    for sign in ("", "+", "-")
    for word in ("inf", "infinity")
}


@dataclass(frozen=True)
class Reading:
    """How one column of one file is read."""

    # "integer", "number", "boolean", "date", "text" or "file"
    kind: str
    decimal: str = "."
    date_order: str = "dmy"
    missing: tuple[str, ...] | None = None
    # If the column's numbers are bare enough for Arrow to cast, the cells that have no value.
    gaps: tuple[str, ...] | None = None

    def convert(self, cells: pa.StringArray) -> np.ndarray:
        cells = without_missing(cells, self.missing)
        match self.kind:
            case "integer":
                return self._numbers(cells, pa.int64())
            case "number":
                return self._numbers(cells, pa.float64())
            case "boolean":
                return self._numbers(cells, pa.float64()).astype(bool)
            case "date":
                return to_dates(cells, self.date_order)
        return self._texts(cells)

    def _numbers(self, cells: pa.StringArray, dtype: pa.DataType) -> np.ndarray:
        if self.gaps is None:
            return _spelt_numbers(cells, self.decimal, dtype)
        if self.gaps or self.decimal == ",":
            data, bounds = raw_bytes(cells)
            valid = np.diff(bounds) > 0
            if any(self.gaps):
                valid &= ~flags(pc.is_in(cells, pa.array(self.gaps)))
            cells = from_bytes(with_points(data) if self.decimal == "," else data, bounds, valid)
        return cells.cast(dtype).to_numpy(zero_copy_only=False, writable=True)

    def _texts(self, cells: pa.StringArray) -> np.ndarray:
        # Equal cells share one object, unless the first show that the search would find few.
        repeats = 10 * len(cells[:_SAMPLE].unique()) < 9 * _SAMPLE
        distinct = cells.dictionary_encode() if repeats else None
        texts = pc.utf8_trim_whitespace(cells if distinct is None else distinct.dictionary)
        # A path has to stay as the file system spells it.
        is_final = self.kind == "file" or _are_normal(texts)
        tidied = texts if is_final else map_non_ascii(texts, _normalized)
        objects = tidied.to_numpy(zero_copy_only=False, writable=True)
        if self.missing is None:
            short = np.flatnonzero(np.diff(raw_bytes(texts)[1]) <= max(map(len, NA_WORDS)))
            words = pc.ascii_lower(texts.take(short))
            objects[short[flags(pc.is_in(words, pa.array(NA_WORDS)))]] = ""
        return objects if distinct is None else objects[distinct.indices.to_numpy()]


def _are_normal(texts: pa.StringArray) -> bool:
    """Asked of all at once, since nearly always they are. Nothing below U+0300 combines."""
    data = raw_bytes(texts)[0]
    if (highest := data.max(initial=0)) < 128:
        return True
    has_no_break_space = ((data[:-1] == 0xC2) & (data[1:] == 0xA0)).any()
    return not has_no_break_space and (
        highest < 0xCC or unicodedata.is_normalized("NFC", str(data.data, "utf-8"))
    )


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _spelt_numbers(cells: pa.StringArray, decimal: str, dtype: pa.DataType) -> np.ndarray:
    """Numbers with signs, units or groups of thousands, which are cut down to what Arrow casts."""
    cells = map_non_ascii(cells, tidy)
    encoded = shapes(cells).dictionary_encode()
    plans = [_plan(shape, decimal) for shape in encoded.dictionary.to_pylist()]
    masks, codes = [mask for mask, _ in plans], encoded.indices.to_numpy()
    is_kept = raw_bytes(pa.array(masks, pa.binary()).take(encoded.indices))[0].view(bool)
    kept = with_points(raw_bytes(cells)[0][is_kept])
    lengths = np.array([sum(mask) for mask in masks], np.int32)[codes]
    has_digits = lengths > 0
    bare = from_bytes(kept, np.pad(lengths[has_digits], (1, 0)).cumsum(dtype=np.int32))
    sizes = bare.cast(dtype).to_numpy()
    numbers = np.array([factor for _, factor in plans], sizes.dtype)[codes]
    numbers[has_digits] *= sizes
    return numbers


def _plan(shape: str, decimal: str) -> tuple[bytes, float]:
    """Which bytes of a cell make its bare number, and its sign. A word has none, and a value."""
    if not (match := match_number(shape)):
        return bytes(len(shape.encode())), _WORDS.get(shape.strip().lower(), math.nan)
    skip = len(shape) - len(shape.lstrip())
    places = {at + skip for at in range(*match.span("digits")) if match[0][at] in "9" + decimal}
    places |= {at + skip for at in range(*match.span("exponent"))}
    mask = bytes(at in places for at, letter in enumerate(shape) for _ in letter.encode())
    is_negative = match["bracket"] or "-" in match.group("sign", "late_sign", "last_sign")
    return mask, -1 if is_negative else 1
