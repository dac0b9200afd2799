"""Takes a pandas, polars or Arrow table, or an array, apart into the columns that a model reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types as pandas_types
from pandas.api.extensions import ExtensionArray
from scipy import sparse
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from ortdata.data import Header, Reading, TableOptions, read_column, read_columns
from ortdata.loader import unmasked
from ortdata.tabular._card import Card
from ortdata.tabular._encoding import dates
from ortdata.tabular._encoding.categories import are_long_ids, as_texts
from ortdata.tabular._encoding.profiles import LEAST_ROWS, ColumnOptions

# The one input of a model that is fitted on an array of numbers.
MATRIX = "X"
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_MOMENTS = {"datetime64", "datetime", "date"}
_FEW_VALUES = 20

Columns = dict[str, np.ndarray]


class Frame:
    """A table in memory. `names` is None if its columns are only numbered, in order from 0."""

    def __init__(self, table: Any) -> None:
        frame = as_pandas(table)
        self._is_array = frame is None
        frame = pd.DataFrame(_checked_array(table), copy=False) if frame is None else frame
        if 0 in frame.shape:
            raise ValueError(f"X has the shape {frame.shape}, but needs a row and a column.")
        self._frame, (self.rows, self.width) = frame, frame.shape
        is_named = not frame.columns.equals(pd.RangeIndex(self.width))
        self.names = list(map(str, frame.columns)) if is_named else None
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"X has several columns named {repeated[0]!r}. Rename them.")

    def columns(
        self, types: Mapping[Any, str], options: TableOptions
    ) -> tuple[Columns, ColumnOptions]:
        """All the columns, to train on, and what is known of them."""
        missing = None if options.missing is None else list(options.missing)
        if self.names is None and not types and self._is_numeric():
            return {MATRIX: _matrix(self._frame, options)}, ColumnOptions(missing=missing)
        names, types = self.names or _default_names(self.width), {str(k): types[k] for k in types}
        if unknown := [name for name in types if name not in names]:
            raise ValueError(f"types has {unknown[0]!r}, but X has no such column.")
        for name, dtype in zip(names, self._frame.dtypes, strict=True):
            if dtype == "category":
                types.setdefault(name, "text")
        stated = [Reading(types[name]) if name in types else None for name in names]
        given = zip((column for _, column in self._frame.items()), names, stated, strict=True)
        values, readings = _read(list(given), options)
        known = ColumnOptions(types, dict(zip(names, readings, strict=True)), missing)
        return dict(zip(names, values, strict=True)), known

    def select(self, card: Card, order: list[str] | None, options: TableOptions) -> Columns:
        """The columns that a model reads: by name, or else by place in training's `order`."""
        if card.missing is not None:
            options = replace(options, missing=(*card.missing, *(options.missing or ())))
        frame, names, numbers = self._frame, self.names, list(map(str, range(self.width)))
        if not self._is_array and {*(names or numbers)} == {*(order or numbers)} == {*numbers}:
            # Both tables' columns are numbered from 0, but maybe not in one order.
            frame, names = frame.set_axis(names or numbers, axis=1)[order or numbers], order
        if order is None and list(card.types) == [MATRIX]:
            return {MATRIX: _matrix(frame, options)}
        names = _default_names(self.width) if order is None else names or order
        places = {name: [place] for place, name in enumerate(names)}
        if absent := [name for name in card.types if name not in places]:
            header = Header(names, Path("X"))
            places |= {name: header.find(name).positions for name in absent}
        given = [
            (frame.iloc[:, place], name, Reading(kind) if kind == "time" else card.reading(name))
            for name, kind in card.types.items()
            for place in places[name]
        ]
        values = iter(_read(given, options)[0])
        parts = {name: [next(values) for _ in places[name]] for name in card.types}
        return {name: np.column_stack(own) if own[1:] else own[0] for name, own in parts.items()}

    def _is_numeric(self) -> bool:
        return all(map(pandas_types.is_numeric_dtype, self._frame.dtypes)) or all(
            pandas_types.infer_dtype(column) in _NUMBERS for _, column in self._frame.items()
        )


def _matrix(frame: pd.DataFrame, options: TableOptions) -> np.ndarray:
    if (array := frame.to_numpy()).dtype.kind in "biuf":
        return array
    pairs = zip(frame.items(), _default_names(frame.shape[1]), strict=True)
    return np.column_stack(_read([(x, n, Reading("number")) for (_, x), n in pairs], options)[0])


def _default_names(count: int) -> list[str]:
    return [f"x{place}" for place in range(count)]


def as_pandas(table: Any) -> pd.DataFrame | None:
    """None if it is no table."""
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, Mapping) and not sparse.issparse(table):
        return pd.DataFrame(table)
    if not hasattr(table, "__arrow_c_stream__") or not hasattr(table, "columns"):
        return None
    table = pa.table(table)
    indices = (table.schema.pandas_metadata or {}).get("index_columns", [])
    named = zip(table.column_names, table.columns, strict=True)
    series = [_series(column).rename(name) for name, column in named if name not in indices]
    return pd.concat(series, axis=1) if series else pd.DataFrame()


def _read(
    columns: Sequence[tuple[pd.Series, str, Reading | None]], options: TableOptions
) -> tuple[list[np.ndarray], list[Reading]]:
    """Each column's values and reading. Texts whose notations differ are settled as in one file."""
    values, readings = map(
        list, zip(*(_converted(*each, options) for each in columns), strict=True)
    )
    notations = {(each.kind, each.decimal or each.date_order) for each in readings}
    kinds = Counter(kind for kind, notation in notations if notation)
    together = {
        place: (_texts(column, name, options), name, due)
        for place, (column, name, due) in enumerate(columns)
        if kinds[readings[place].kind] > 1 and pandas_types.infer_dtype(column) == "string"
    }
    for place, found in zip(together, read_columns([*together.values()], options), strict=False):
        values[place], readings[place] = found
    return values, readings


def _converted(
    column: pd.Series, name: str, due: Reading | None, options: TableOptions
) -> tuple[np.ndarray, Reading]:
    """Numbers with NaN, datetime64 in UTC or texts with "", and how they were read."""
    kind = due.kind if due else None
    if column.dtype == "category":
        column = column if kind == "text" else column.astype(object)
    found = pandas_types.infer_dtype(column, skipna=True)
    if found == "complex":
        raise ValueError(f"Complex data not supported: {name!r} holds complex numbers.")
    if found == "period" and kind != "text":
        column, found = column.dt.to_timestamp(), "datetime64"
    if kind == "text" or (found == "integer" and not kind and _are_long_ids(column.dropna())):
        return _texts(column, name, options), Reading("text")
    if found in _MOMENTS and kind in (None, "date", "time"):
        moments = pd.to_datetime(column, utc=True).dt.tz_localize(None)
        if kind == "time":
            return _texts(moments.dt.time, name, options), Reading("text")
        return moments.to_numpy("datetime64[us]"), Reading("date", date_order=options.date_order)
    if kind == "time":
        return _texts(column, name, options), Reading("text")
    if found.startswith("timedelta") and (kind in (None, "duration") or due == Reading("number")):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(), Reading("duration")
    if found in _NUMBERS and kind != "date":
        return _floats(column), Reading("number")
    if found in ("mixed", "unknown-array") and np.ndim(next(iter(column.dropna()), 0)):
        return _vectors(column, name), Reading("number")
    texts = _texts(column, name, options)
    values, reading = (
        read_column(texts, name, due, options) if due else _infer(texts, name, options)
    )
    if reading.kind == "number" and found.startswith("mixed"):
        # A number among texts has no notation.
        values = np.where(column.map(pandas_types.is_number), _floats(column), values)
    return values, reading


def _infer(texts: np.ndarray, name: str, options: TableOptions) -> tuple[np.ndarray, Reading]:
    """As a file's cells are read, except that a DataFrame's texts may well be codes."""
    distinct = set(texts.tolist()) - {""}
    are_few = len(distinct) <= _FEW_VALUES
    repeat = len(distinct) <= len(texts) / LEAST_ROWS
    if not (repeat and all(map(str.isdigit, distinct))):
        try:
            values, reading = read_column(texts, name, None, options)
        except ValueError:
            if not are_few or dates.are_mostly("date", texts.tolist(), options.missing):
                raise
        else:
            if reading.kind in ("date", "duration") or reading.unit:
                return values, reading
            if reading.kind == "number" and not are_few:
                return values, reading
    return texts, Reading("text")


def target_columns(y: Any, rows: int, has_classes: bool) -> dict[str, np.ndarray]:
    """An estimator's y, by its own names if it has any."""
    table = as_pandas(y)
    if table is None:
        # scikit-learn would turn pandas' own integers and booleans into floats.
        given = np.asarray(y) if isinstance(y, pd.Series | ExtensionArray) else unmasked(y, "y")
        array = check_array(given, dtype=None, ensure_2d=False, ensure_all_finite=False)
        label = getattr(y, "name", None)
        label = label if isinstance(label, str) and label else "y"
        is_one = array.ndim == 1 or array.shape[1] == 1
        columns = {label: array.ravel()} if is_one else {f"y{n}": x for n, x in enumerate(array.T)}
    else:
        columns = {str(name): np.asarray(column) for name, column in table.items()}
    for name, values in columns.items():
        check_consistent_length(range(rows), values)
        if missing := int(pd.isna(values).sum()):
            raise ValueError(f"Input y contains NaN: {name!r} has no value in {missing:,} rows.")
        dtype = None if has_classes else np.float64
        if values.dtype == object:
            values = pd.Series(values).infer_objects().to_numpy()
        columns[name] = column_or_1d(check_array(values, dtype=dtype, ensure_2d=False))
    return columns


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(unmasked(sample_weight, "sample_weight"), np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("Each weight must be finite, and none negative.")
    if not weights.any():
        raise ValueError("The weight is zero in every row, but some weight must be above zero.")
    return None if (weights == 1).all() else weights


def _series(column: pa.ChunkedArray) -> pd.Series:
    is_coded = pa.types.is_dictionary(column.type)
    if is_coded:
        plain = column.type.value_type
        plain = pa.large_string() if pa.types.is_string_view(plain) else plain
        column = column.cast(pa.dictionary(pa.int64(), plain)).cast(plain)
    # Integers beside a null would otherwise become floats, and long ids would lose digits.
    series = column.to_pandas(integer_object_nulls=True)
    return series.astype("category") if is_coded else series


def _are_long_ids(integers: pd.Series) -> bool:
    return (
        len(integers) > 0
        and abs(integers).max() >= 2**53
        and are_long_ids(np.array(integers.tolist()))
    )


def _texts(column: pd.Series, name: str, options: TableOptions) -> np.ndarray:
    codes, found = pd.factorize(column)
    values = np.asarray(found)
    if values.dtype.kind == "f" and ((np.spacing(abs(values)) > 1) & (abs(values) < 2**64)).any():
        raise ValueError(
            f"{name!r} holds whole numbers that are too long for {values.dtype}, and may have lost "
            "digits. Read them as integers or as text."
        )
    texts = ("" if text in (options.missing or ()) else text for text in as_texts(found.tolist()))
    return np.array([*texts, ""], object)[codes]


def _floats(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column, errors="coerce") if column.dtype.kind == "O" else column
    return numbers.to_numpy(np.float64, na_value=np.nan)


def _vectors(column: pd.Series, name: str) -> np.ndarray:
    missing = np.full(np.shape(column.dropna().iloc[0]), np.nan)
    cells = unmasked([x if np.ndim(x) else missing for x in column], repr(name))
    try:
        return np.array(cells, np.float64)
    except (ValueError, TypeError):
        raise ValueError(
            f"The cells of {name!r} must be arrays of numbers, of one shape."
        ) from None


def _checked_array(table: Any) -> np.ndarray:
    if sparse.issparse(table):
        raise TypeError("Sparse data is not supported. Give the raw columns, or X.toarray().")
    unmasked(table, "X")
    # As objects, or numpy would turn the numbers beside a text into texts.
    array = np.array(table, object) if isinstance(table, list | tuple) else table
    return check_array(array, dtype=None, ensure_all_finite=False, input_name="X")
