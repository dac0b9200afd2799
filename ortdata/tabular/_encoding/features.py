"""The part of a model that turns raw columns into numbers near zero and category codes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortdata._ir import Graph, Tensor
from ortdata.tabular._encoding import dates, strings
from ortdata.tabular._encoding.categories import Codebook
from ortdata.tabular._encoding.profiles import Categories, ColumnOptions, Dates, Numbers, Profile

# Values stay nearly linear within this many deviations of the centre, and are logarithmic beyond.
_LINEAR_RANGE = 3.0
_DAYS_IN_YEAR = 365.2425


class Features(NamedTuple):
    """A float32 matrix with a row for each of the table's: numbers, and then columns of codes."""

    matrix: Tensor
    # How many codes each of the last columns has. A code of -1 stands for none of them.
    counts: list[int]
    # By input, the tensor whose node fails on a text that is no date or time.
    guards: dict[str, Tensor]


def encode(graph: Graph, profiles: Mapping[str, Profile], options: ColumnOptions) -> Features:
    """Add an input for each profile, under its key.

    A stored network reads the features by position, so their order never changes.
    """
    inputs = {name: _input(graph, name, profile) for name, profile in profiles.items()}
    texts = {n: (inputs[n], p) for n, p in profiles.items() if isinstance(p, Categories)}
    text_codes = dict(zip(texts, _codes(list(texts.values()), options), strict=True))
    numbers, codes, plain, guards = [], [], [], {}
    for name, profile in profiles.items():
        x = inputs[name]
        if isinstance(profile, Categories):
            codes.append((text_codes[name], len(profile.categories)))
        elif isinstance(profile, Dates):
            seconds, is_unreadable = dates.seconds(x, profile.type, profile.order, options.missing)
            # ONNX has no assertion, but a runtime refuses an index out of range.
            guards[name] = graph.constant([0.0], np.float64).op(
                "Gather", is_unreadable.cast(np.int64)
            )
            seconds = (seconds + guards[name]).unsqueeze(1)
            numbers += _cycles(seconds, profile)
            codes += [(_weekday(seconds), 7)] if profile.type == "date" else []
        elif profile.type == "file":
            numbers.append(_standard(_matrix(x, profile), *profile.scaling())[0])
        else:
            plain.append((_matrix(x, profile), profile))
    if plain:
        columns, own = zip(*plain, strict=True)
        x = graph.concat(columns, 1)
        for number in options.missing_numbers:
            x = x.equals(number).where(np.nan, x)
        numbers += _scaled(x, own)
    matrix = graph.concat([*numbers, *(x.cast(np.float32) for x, _ in codes)], 1)
    return Features(matrix, [count for _, count in codes], guards)


def _input(graph: Graph, name: str, profile: Profile) -> Tensor:
    if not isinstance(profile, Numbers):
        return graph.input(name, strings.TEXT, ["rows"])
    dtype = np.float32 if profile.type == "file" else np.float64
    return graph.input(name, dtype, ["rows", *profile.shape])


def _matrix(x: Tensor, profile: Numbers) -> Tensor:
    return x.op("Flatten", axis=1).assuming([x.shape[0], math.prod(profile.shape)])


def _standard(x: Tensor, centre: np.ndarray, scale: np.ndarray) -> tuple[Tensor, Tensor]:
    """Scaled and smoothly clipped values, with 0 for NaN and infinity, and where those were."""
    z = ((x - centre) / (scale * _LINEAR_RANGE)).cast(np.float32)
    is_known = abs(z) < np.finfo(np.float32).max
    return is_known.where(z, 0).op("Asinh") * _LINEAR_RANGE, ~is_known


def _scaled(x: Tensor, profiles: Sequence[Numbers | Dates]) -> list[Tensor]:
    """With a flag for each column that had missing values in training."""
    scalings = zip(*(profile.scaling() for profile in profiles), strict=True)
    values, is_missing = _standard(x, *map(np.concatenate, scalings))
    flagged = np.flatnonzero(np.concatenate([profile.moments.has_missing for profile in profiles]))
    if not flagged.size:
        return [values]
    return [values, is_missing.cast(np.float32).op("Gather", flagged.tolist(), axis=1)]


def _codes(columns: list[tuple[Tensor, Categories]], options: ColumnOptions) -> list[Tensor]:
    if not columns:
        return []
    texts, places = strings.distinct([cells for cells, _ in columns])
    tidied = strings.tidied(texts)
    lowered = strings.lowered(tidied)
    books = (Codebook(profile.categories, options.missing) for _, profile in columns)
    return [
        book.codes(tidied, lowered).op("Gather", own).unsqueeze(1)
        for book, own in zip(books, places, strict=True)
    ]


def _cycles(seconds: Tensor, profile: Dates) -> list[Tensor]:
    """The time as a number, and then the season and the time of day as points on a circle."""
    days, is_known = seconds / dates.DAY, seconds.equals(seconds)
    cycles = [days / _DAYS_IN_YEAR] * (profile.type == "date")
    cycles += [days - days.op("Floor")] * profile.has_times
    angles = (is_known.where(turns * math.tau, 0).cast(np.float32) for turns in cycles)
    waves = [angle.op(wave).masked(is_known) for angle in angles for wave in ("Sin", "Cos")]
    return [*_scaled(days, [profile]), *waves]


def _weekday(seconds: Tensor) -> Tensor:
    is_known = seconds.equals(seconds)
    days = is_known.where(seconds / dates.DAY, 0).op("Floor").cast(np.int64)
    return is_known.where(days.op("Mod", 7), -1)
