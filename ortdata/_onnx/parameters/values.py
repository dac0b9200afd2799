"""Tells computed values from learned ones, which are noisy. Only a sample of an array is read."""

import numpy as np

_MASKED_BELOW = -1e4
# Fewer values than this could follow a pattern by chance, or be typed in as a starting point.
ENOUGH = 8
_LINES_READ, _VALUES_READ = 8, 256
# What rounding leaves of a formula, as a share of the values' spread. Training leaves far more.
_NOISE = 2e-3


def is_filled(array: np.ndarray) -> bool:
    # The first test spares a pass over every large weight.
    return bool(array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def is_fresh(array: np.ndarray) -> bool:
    """Whether two weights may be equal to this one by chance, as new biases and scales are."""
    return is_round(array) if array.size == 1 else is_filled(array)


def is_per_feature(array: np.ndarray) -> bool:
    return sum(length > 1 for length in array.shape) <= 1


def is_mask(array: np.ndarray) -> bool:
    if not array.size or _MASKED_BELOW < float(array.flat[-1]) != 0:
        return False
    hidden = array <= _MASKED_BELOW
    return bool(hidden.any() and not array[~hidden].any())


def is_round(array: np.ndarray) -> bool:
    """Whether the numbers have four digits at most, as those that a person writes do."""
    sample = array.flat[:: array.size // _VALUES_READ + 1]
    with np.errstate(over="ignore"):
        return all(np.float32(f"{x:.4g}") == x for x in sample.astype(np.float32))


def is_simple_number(array: np.ndarray) -> bool:
    """Whether one number is round, or is one over a whole number or its root."""
    x = abs(float(array.item()))
    wholes = (1 / x, 1 / x**2, x**2) if 1e-4 < x < 1e2 else ()
    return is_round(array) or any(n < 1e4 and abs(n - round(n)) < 3e-7 * n for n in wholes)


def is_progression(array: np.ndarray) -> bool:
    """Whether a vector has one step, or one ratio, from each value to the next."""
    x = array.flat[:_VALUES_READ].astype(np.float64)
    if len(x) < 3 or not is_per_feature(array) or not np.isfinite(x).all() or x[0] == x[1]:
        return False
    steps = [np.diff(x), np.diff(np.log(x))] if x.min() > 0 else [np.diff(x)]
    return any(np.allclose(each, each[0], _NOISE, 0) for each in steps)


def formula(array: np.ndarray) -> str | None:
    """What shows that a formula gave the values, if anything does. Equal values show nothing."""
    if array.size < 3 or is_filled(array):
        return None
    squeezed = array.squeeze()
    if squeezed.ndim == 2 and _holds_sines_and_cosines(squeezed):
        return "holds sinusoids"
    # A convolution has a filter for each output channel, and a table a column for each feature.
    rows = array.reshape(len(array), -1) if array.ndim > 2 else np.atleast_2d(squeezed)
    is_kernel = array.ndim > 2 and array.shape[-1] > 1
    found = _formula_of_rows(rows, 3 if is_kernel else ENOUGH)
    return found or _formula_of_rows((squeezed if squeezed.ndim == 2 else rows).T, ENOUGH)


def _holds_sines_and_cosines(table: np.ndarray) -> bool:
    """Each pair of them has squares that add up to 1, however a position table lays them out."""
    if min(table.shape) < 3 or abs(float(table[-1, -1])) > 1:
        return False
    squares = np.square(table[-3:].astype(np.float64))
    return bool(abs(squares.mean(axis=1) - 0.5).max() < 1e-5 and len(np.unique(squares)) > ENOUGH)


def _formula_of_rows(matrix: np.ndarray, shortest: int) -> str | None:
    """Each row of a sample must be symmetric, a narrow bump, or a wave or other smooth curve."""
    if matrix.shape[1] < shortest:
        return None
    places = np.unique(np.linspace(0, len(matrix) - 1, _LINES_READ).astype(int))
    rounding, found, starts = 1e-3 if matrix.itemsize == 2 else 1e-6, set(), set()
    for place in places:
        row = matrix[place].astype(np.float64)
        if not np.isfinite(top := abs(row).max()):
            return None
        (taps,) = np.nonzero(abs(row) > max(1e-7 * top, 1e-9))
        x = row[taps[0] : taps[-1] + 1] if len(taps) else row[:0]
        if len(x) < 3 or x.min() == x.max():
            continue
        is_narrow = 2 * len(x) <= len(row) and x.min() > 0 and len(matrix) > 3
        if is_narrow and (np.diff(np.sign(np.diff(x))) <= 0).all():
            found.add("is a filter bank")
            starts.add(taps[0])
        elif _is_smooth(x, _NOISE * x.std() + rounding * top):
            found.add("holds sinusoids" if len(matrix) > 1 else "follows a formula")
        elif min(abs(x - x[::-1]).max(), abs(x + x[::-1]).max()) < 1e-5 * top:
            found.add("is a symmetric filter")
        else:
            return None
    # One ramp or wave that is folded into a matrix is how people make up starting weights.
    is_made_up = found == {"holds sinusoids"} and _rank(matrix[places, :4096]) < 4
    # A bank's bumps lie side by side.
    return None if is_made_up or 0 < len(starts) < 3 else min(found, default=None)


def _is_smooth(x: np.ndarray, noise: float) -> bool:
    """Whether each value is one fixed blend of the sums of its neighbours on both sides.

    One neighbour gives a sinusoid, a ramp or a geometric series. Three give a sinusoid under a Hann
    or Hamming window, and come close to any other smooth curve.
    """
    if (reach := min(3, (len(x) - 4) // 3)) < 1 or len(x) < ENOUGH:
        return False
    # The ends may hold a row for padding.
    margin = max(len(x) // 8 * (len(x) >= 24), (len(x) - _VALUES_READ) // 2)
    windows = np.lib.stride_tricks.sliding_window_view(x[margin : len(x) - margin], 2 * reach + 1)
    sums = (windows + windows[:, ::-1])[:, : reach + 1]
    # A few values among zeros would fit any blend.
    is_dense = np.count_nonzero(sums) > sums.size // 4 and (x != 0).mean() > 0.4
    return bool(is_dense and np.linalg.svd(sums, compute_uv=False)[-1] < noise * len(sums) ** 0.5)


def _rank(rows: np.ndarray) -> int:
    sizes = np.linalg.svd(rows.astype(np.float64), compute_uv=False)
    return int((sizes > _NOISE * sizes[0]).sum())
