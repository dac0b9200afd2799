"""Operations on a whole column of text cells at once."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def raw_bytes(cells: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The cells' UTF-8 end to end, and where each starts, and then where the last ends."""
    _, bounds, data = cells.buffers()
    if not len(cells):
        return np.empty(0, np.uint8), np.zeros(1, np.int32)
    bounds = np.frombuffer(bounds, np.int32, len(cells) + 1, 4 * cells.offset)
    start = int(bounds[0])
    return np.frombuffer(data or b"", np.uint8)[
        start : bounds[-1]
    ], bounds - start if start else bounds


def from_bytes(
    data: np.ndarray, bounds: np.ndarray, valid: np.ndarray | None = None
) -> pa.StringArray:
    """The inverse of `raw_bytes`, with a null where a cell is not `valid`."""
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.StringArray.from_buffers(len(bounds) - 1, *map(pa.py_buffer, (bounds, data)), bitmap)


def are_whole(cells: pa.StringArray) -> bool:
    """Whether every cell is like 0 or -12, with no leading zero, and exact as a float."""
    data, bounds = raw_bytes(cells)
    lengths = np.diff(bounds)
    if not 0 < lengths.min() <= lengths.max() <= 15:
        return False
    firsts, is_long = data.take(bounds[:-1]), lengths > 1
    signs = np.count_nonzero((firsts == ord("-")) & is_long)
    is_padded = ((firsts == ord("0")) & is_long).any()
    return not is_padded and np.count_nonzero(data - ord("0") > 9) == signs


def with_points(data: np.ndarray) -> np.ndarray:
    """The bytes with a point for each comma."""
    return data + (data == ord(",")).view(np.uint8) * np.uint8(ord(".") - ord(","))


def bare_floats(cells: pa.StringArray, decimal: str) -> np.ndarray | None:
    """The values, with NaN for empty cells, if all others are finite and like -12, 0.5 or 1e-3."""
    data, bounds = raw_bytes(cells)
    lengths = bounds[1:] - bounds[:-1]
    if decimal == ",":
        # A comma must have a digit after it: "5," is no number, although "5." is.
        is_digit = np.append(data - ord("0") < 10, False)
        is_digit[bounds] = False
        if (data == ord(".")).any() or ((data == ord(",")) & ~is_digit[1:]).any():
            return None
        data = with_points(data)
    if decimal == "," or not lengths.all():
        cells = from_bytes(data, bounds, lengths > 0)
    try:
        cast = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = cast.to_numpy(zero_copy_only=False, writable=True)
    is_sound = np.count_nonzero(np.isfinite(values)) + cast.null_count == len(values)
    return values if is_sound and lengths.max() <= 32 else None


def flags(mask: pa.BooleanArray) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False, writable=True)


def are_blank(cells: pa.StringArray) -> np.ndarray:
    return flags(pc.utf8_is_space(cells)) | (np.diff(raw_bytes(cells)[1]) == 0)


def without_missing(cells: pa.StringArray, missing: Collection[str] | None) -> pa.StringArray:
    """With an empty cell for each of these spellings."""
    if not missing:
        return cells
    is_missing = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(missing, pa.string()))
    return pc.if_else(is_missing, "", cells)


def map_non_ascii(cells: pa.StringArray, function: Callable[[str], str]) -> pa.StringArray:
    """Apply a Python function to the cells that are not ASCII, once to each distinct one."""
    if raw_bytes(cells)[0].max(initial=0) < 128:
        return cells
    chosen = pc.invert(pc.string_is_ascii(cells))
    distinct = cells.filter(chosen).dictionary_encode()
    results = pa.array(map(function, distinct.dictionary.to_pylist()), pa.string())
    return pc.replace_with_mask(cells, chosen, results.take(distinct.indices))


def shapes(cells: pa.StringArray, *, keep_zeros: bool = False) -> pa.StringArray:
    """Each cell with 9 for every digit, or with `keep_zeros`, for all but a leading zero.

    A column has few shapes, and cells of one shape have their parts at the same places. So Python
    looks at each shape once, and never at each cell.
    """
    data, bounds = raw_bytes(cells)
    nines = data - ord("0") < 10
    if keep_zeros:
        follows_digit = np.empty(len(data) + 1, bool)
        follows_digit[1:] = nines
        follows_digit[bounds] = False
        nines &= follows_digit[:-1] | (data != ord("0"))
    return from_bytes(np.maximum(data, nines.view(np.uint8) * np.uint8(ord("9"))), bounds)
