"""Takes a pandas, polars or Arrow table, or an array, apart into the columns that a model reads."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types as pandas_types
from pandas.api.extensions import ExtensionArray
from scipy import sparse
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from ortdata.data import Header, is_gap
from ortdata.tabular._encoding.categories import PRINTED_GAPS

# The one input of a model that is fitted on an array of numbers.
MATRIX = "X"
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_MOMENTS = {"datetime64", "datetime", "date"}
_FEW_VALUES = 20
# A leading zero, or more digits than a float holds, shows a code.
_NUMBER = re.compile(r"\s*[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d+)?\s*", re.I | re.A)


class Frame:
    """A table in memory. `names` is None if its columns have none."""

    def __init__(self, table: Any) -> None:
        self._array: np.ndarray | None = None
        frame = as_pandas(table)
        if frame is None:
            self._array = _checked_array(table)
            frame = pd.DataFrame(self._array, copy=False)
        if 0 in frame.shape:
            raise ValueError(f"X has the shape {frame.shape}, but needs a row and a column.")
        self._frame, (self.rows, self.width) = frame, frame.shape
        is_named = not all(map(pandas_types.is_integer, frame.columns))
        self.names = [str(name) for name in frame.columns] if is_named else None
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"X has several columns named {repeated[0]!r}. Rename them.")

    def columns(self, types: Mapping[str, str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """All the columns, to train on, and the types that are stated or that the table has."""
        if self.names is None and not types and self._is_numeric():
            return {MATRIX: self._matrix()}, {}
        names = self.names or default_names(self.width)
        if unknown := [name for name in types if name not in names]:
            raise ValueError(f"types has {unknown[0]!r}, but X has no such column.")
        series = {name: self._frame.iloc[:, place] for place, name in enumerate(names)}
        known = {name: "text" for name, x in series.items() if x.dtype == "category"} | dict(types)
        return {name: converted(x, name, known.get(name)) for name, x in series.items()}, known

    def select(self, types: Mapping[str, str], order: list[str] | None) -> dict[str, np.ndarray]:
        """The columns that a model reads: by name, or else by place in training's `order`."""
        if order is None and list(types) == [MATRIX]:
            return {MATRIX: self._matrix()}
        names = default_names(self.width) if order is None else self.names or order
        places, header = {name: place for place, name in enumerate(names)}, None
        columns = {}
        for name, kind in types.items():
            if name in places:
                columns[name] = converted(self._frame.iloc[:, places[name]], name, kind)
                continue
            header = header or Header(names, Path("X"))
            field = header.find(name)
            parts = [converted(self._frame.iloc[:, n], name, kind) for n in field.positions]
            columns[name] = np.column_stack(parts) if field.is_vector else parts[0]
        return columns

    def _is_numeric(self) -> bool:
        return all(map(pandas_types.is_numeric_dtype, self._frame.dtypes))

    def _matrix(self) -> np.ndarray:
        if self._array is not None and self._array.dtype.kind in "biuf":
            return self._array
        return self._frame.to_numpy(np.float64, na_value=np.nan)


def default_names(count: int) -> list[str]:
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


def converted(column: pd.Series, name: str, kind: str | None) -> np.ndarray:
    """As numbers with NaN, datetime64 in UTC, or texts with "". `kind` is the type that is due."""
    if column.dtype == "category" and kind != "text":
        column = column.astype(object)
    found = pandas_types.infer_dtype(column, skipna=True)
    if found == "complex":
        raise ValueError(f"Complex data not supported: {name!r} holds complex numbers.")
    if kind == "text":
        return _texts(column)
    if found == "period":
        column, found = column.dt.to_timestamp(), "datetime64"
    if found in _MOMENTS and kind in (None, "date", "time"):
        moments = pd.to_datetime(column, utc=True).dt.tz_localize(None)
        return _texts(moments.dt.time) if kind == "time" else moments.to_numpy("datetime64[us]")
    if kind in ("date", "time"):
        if found in _NUMBERS and column.notna().any():
            raise ValueError(f"{name!r} holds numbers, but the model takes it as a {kind}.")
        return _texts(column)
    if found.startswith("timedelta"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if found in ("mixed", "unknown-array") and np.ndim(next(iter(column.dropna()), 0)):
        return _vectors(column, name)
    is_number = kind or found in _NUMBERS or _spells_numbers(column)
    return _numbers(column, name) if is_number else _texts(column)


def target_columns(y: Any, rows: int, has_classes: bool) -> dict[str, np.ndarray]:
    """An estimator's y, by its own names if it has any."""
    table = as_pandas(y)
    if table is None:
        # scikit-learn would turn pandas' own integers and booleans into floats.
        given = np.asarray(y) if isinstance(y, pd.Series | ExtensionArray) else y
        array = check_array(given, dtype=None, ensure_2d=False, ensure_all_finite=False)
        label = getattr(y, "name", None)
        label = label if isinstance(label, str) and label else "y"
        is_one = array.ndim == 1 or array.shape[1] == 1
        columns = {label: array.ravel()} if is_one else {f"y{n}": x for n, x in enumerate(array.T)}
    else:
        columns = {str(name): np.asarray(column) for name, column in table.items()}
    for name, values in columns.items():
        check_consistent_length(range(rows), values)
        if gaps := int(pd.isna(values).sum()):
            raise ValueError(f"Input y contains NaN: {name!r} has no value in {gaps:,} rows.")
        dtype = None if has_classes else np.float64
        if values.dtype == object:
            values = pd.Series(values).infer_objects().to_numpy()
        columns[name] = column_or_1d(check_array(values, dtype=dtype, ensure_2d=False))
    return columns


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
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
    # Whole numbers with gaps would otherwise become floats, and long codes would lose digits.
    series = column.to_pandas(integer_object_nulls=True)
    return series.astype("category") if is_coded else series


def _texts(column: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(column)
    # A gap turns whole numbers into floats, which are still the same codes.
    whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in values.tolist())
    return np.array([*map(str, whole), ""], object)[codes]


def _spells_numbers(column: pd.Series) -> bool:
    """Whether it has many values, and a fraction or a gap such as "?" shows they are no codes."""
    count, has_reason = 0, False
    for text in map(str, column.dropna().unique()):
        if _NUMBER.fullmatch(text):
            count, has_reason = count + 1, has_reason or not float(text).is_integer()
        elif is_gap(text):
            has_reason = has_reason or text not in ("", *PRINTED_GAPS)
        else:
            return False
    return count > _FEW_VALUES and has_reason


def _numbers(column: pd.Series, name: str) -> np.ndarray:
    if pandas_types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    try:
        codes, values = pd.factorize(column)
        cells = [np.nan if isinstance(x, str) and is_gap(x) else x for x in values.tolist()]
        return np.array([*cells, np.nan], np.float64)[codes]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name!r} must hold numbers, but: {error!s:.120}.") from None


def _vectors(column: pd.Series, name: str) -> np.ndarray:
    gap = np.full(np.shape(column.dropna().iloc[0]), np.nan)
    try:
        return np.array([x if np.ndim(x) else gap for x in column], np.float64)
    except (ValueError, TypeError):
        raise ValueError(
            f"The cells of {name!r} must be arrays of numbers, of one shape."
        ) from None


def _checked_array(table: Any) -> np.ndarray:
    if sparse.issparse(table):
        raise TypeError("Sparse data is not supported. Give the raw columns, or X.toarray().")
    # As objects, or numpy would turn the numbers beside a text into texts.
    array = np.array(table, object) if isinstance(table, list | tuple) else table
    array = check_array(array, dtype=None, ensure_all_finite=False, input_name="X")
    if array.dtype == object:
        kinds = {pandas_types.infer_dtype(column, skipna=True) for column in array.T}
        if kinds <= _NUMBERS:
            return np.where(pd.isna(array), np.nan, array).astype(np.float64)
    return array
