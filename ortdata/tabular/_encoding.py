"""The part of a model that turns raw columns into numbers near zero and category codes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ortdata._builder import Graph, Tensor
from ortdata.tabular._profile import Categories, Dates, Moments, Numbers, Profile

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
_TEXT, _INT = np.dtype(object), np.dtype(np.int64)
# Values stay nearly linear within this many deviations of the mean, and are logarithmic beyond.
_LINEAR_RANGE = 3.0
_DAYS_IN_YEAR = 365.2425


@dataclass
class Encoded:
    """Matrices of float32 with a row for each of the table's."""

    numbers: list[Tensor] = field(default_factory=list)
    # A column of codes, with how many there are. A code of -1 stands for none of them.
    codes: list[tuple[Tensor, int]] = field(default_factory=list)


def encode(graph: Graph, profiles: Mapping[str, Profile]) -> Encoded:
    """Add an input for each profile, under its key."""
    encoded, plain = Encoded(), []
    for name, profile in profiles.items():
        if isinstance(profile, Categories):
            texts, categories = graph.input(name, _TEXT, ["rows"]), profile.categories
            encoded.codes.append((_codes(texts, categories), len(categories)))
        elif isinstance(profile, Dates):
            _add_date(graph.input(name, _TEXT, ["rows"]), profile, encoded)
        elif profile.type == "file":
            x = _matrix(graph.input(name, np.float32, ["rows", *profile.shape]), profile)
            encoded.numbers.append(_standard(x, profile.moments.mean, profile.moments.scale)[0])
        else:
            x = _matrix(graph.input(name, np.float64, ["rows", *profile.shape]), profile)
            plain.append((x, profile.moments))
    if plain:
        columns, moments = zip(*plain, strict=True)
        encoded.numbers += _scaled(graph.concat(columns, 1), list(moments))
    return encoded


def _matrix(x: Tensor, profile: Numbers) -> Tensor:
    return x.op("Flatten", axis=1).assuming([x.shape[0], math.prod(profile.shape)])


def _standard(x: Tensor, mean: np.ndarray, scale: np.ndarray) -> tuple[Tensor, Tensor]:
    """Scaled values, with 0 for NaN and infinity, and where those were."""
    z = ((x - mean) / (scale * _LINEAR_RANGE)).cast(np.float32)
    is_known = abs(z) < np.finfo(np.float32).max
    return is_known.where(z, 0).op("Asinh") * _LINEAR_RANGE, ~is_known


def _scaled(x: Tensor, moments: list[Moments]) -> list[Tensor]:
    """With a flag for each column that had gaps in training."""
    mean, scale, has_gaps = (
        np.concatenate([getattr(each, name) for each in moments])
        for name in ("mean", "scale", "has_gaps")
    )
    values, is_missing = _standard(x, mean, scale)
    if not has_gaps.any():
        return [values]
    gappy = np.flatnonzero(has_gaps).tolist()
    return [values, is_missing.cast(np.float32).op("Gather", gappy, axis=1)]


def _codes(texts: Tensor, categories: list[str]) -> Tensor:
    texts.graph.opsets[ML_DOMAIN] = ML_OPSET
    table = {"keys_strings": categories, "values_int64s": list(range(len(categories)))}
    (codes,) = texts.graph.add_node(
        "LabelEncoder", [texts], table, types=[(_INT, texts.shape)], domain=ML_DOMAIN
    )
    return codes.cast(np.float32).unsqueeze(1)


def _add_date(texts: Tensor, profile: Dates, encoded: Encoded) -> None:
    """The time as a number, the season, the weekday and the time of day, from ISO 8601 text."""
    before_t, after_t = _pieces(texts, "T", 2)
    date, after_space = _pieces(before_t, " ", 2)
    year, month, day = map(_integer, _pieces(date, "-", 3))
    hour, minute, second = map(_integer, _pieces(_joined(after_t, after_space), ":", 3))
    whole_days, is_known = _days_since_1970(year, month, day), day > 0
    clock = (hour * 3600 + minute * 60 + second).cast(np.float64) / 86_400
    days = whole_days.cast(np.float64) + clock
    # Zero over zero is NaN, which marks the date as missing.
    known = is_known.cast(np.float64)
    encoded.numbers += _scaled(days * known / known, [profile.moments])
    for turns in [days / _DAYS_IN_YEAR] + [clock] * profile.has_times:
        angle = (turns * math.tau).cast(np.float32)
        encoded.numbers += [angle.op(wave).masked(is_known) for wave in ("Sin", "Cos")]
    encoded.codes.append((is_known.where(whole_days.op("Mod", 7), -1).cast(np.float32), 7))


def _days_since_1970(year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    """Years start in March here, so that a leap day is the last of its year."""
    months = year * 12 + month - 3
    year, month = months / 12, months.op("Mod", 12)
    leap_days = year / 4 - year / 100 + year / 400
    return year * 365 + leap_days + (month * 153 + 2) / 5 + day - 719_469


def _joined(left: Tensor | str, right: Tensor | str) -> Tensor:
    like = next(x for x in (left, right) if isinstance(x, Tensor))
    parts = [like.graph.constant(x, _TEXT) if isinstance(x, str) else x for x in (left, right)]
    return like.graph.add_node("StringConcat", parts, {}, types=[(_TEXT, like.shape)])[0]


def _pieces(texts: Tensor, delimiter: str, count: int) -> list[Tensor]:
    """The first pieces of each text. Those that it lacks are empty."""
    graph, rows = texts.graph, texts.shape[0]
    pieces, _ = graph.add_node(
        "StringSplit",
        [_joined(texts, delimiter * count)],
        {"delimiter": delimiter, "maxsplit": count},
        types=[(_TEXT, [rows, count + 1]), (_INT, [rows])],
    )
    picks = ([pieces, graph.constant(index, _INT)] for index in range(count))
    return [graph.add_node("Gather", pick, {"axis": 1}, [[rows]])[0] for pick in picks]


def _integer(texts: Tensor) -> Tensor:
    """A column of the texts' leading digits, with 0 for an empty one."""
    return _joined("0", texts).cast(_INT).unsqueeze(1)
