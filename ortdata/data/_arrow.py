"""Arrow's columns as arrays: for Parquet, Feather and JSON Lines files, and tables in memory."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata.data import _trees
from ortdata.data._stage import offsets
from ortdata.data._trees import Column

TEXT, MOMENT = pa.large_string(), pa.timestamp("us")
LARGEST_EXACT = 2**53
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_WITHOUT_VIEWS = {pa.string_view(): TEXT, pa.binary_view(): pa.large_binary()}


def columns_of(table: Any) -> list[tuple[str, Column]]:
    """The names and columns of anything that gives an Arrow stream, such as a polars table."""
    plain, found = plain_table(pa.table(table)), []
    for name, chunks in zip(plain.column_names, plain.columns, strict=True):
        column = _one_array(chunks)
        dtype = common_type([column.type], lambda column=column: [column])  # type: ignore[misc]
        found.append((name, as_column(column, dtype)))
    return found


def plain_table(table: pa.Table) -> pa.Table:
    """With a column ``struct.member`` for each member, and no view, dictionary or extension."""
    while True:
        table = pa.table([_plain(_one_array(c)) for c in table.columns], table.column_names)
        if not any(map(pa.types.is_struct, table.schema.types)):
            return table
        table = table.flatten()


def _one_array(chunks: pa.ChunkedArray) -> pa.Array:
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def _plain(array: pa.Array) -> pa.Array:
    dtype = array.type
    if isinstance(dtype, pa.FixedShapeTensorType):
        return _nested_lists(array)
    if isinstance(dtype, pa.BaseExtensionType):
        return _plain(array.storage)
    if isinstance(dtype, pa.DictionaryType):
        return _plain(array.dictionary).take(array.indices)
    if isinstance(dtype, pa.RunEndEncodedType):
        return _plain(pc.run_end_decode(array))
    if isinstance(dtype, _LISTS + _LIST_VIEWS) and not isinstance(dtype, pa.MapType):
        values = _plain(array.flatten())
        if values.type != dtype.value_type or isinstance(dtype, _LIST_VIEWS):
            return pa.LargeListArray.from_arrays(offsets(_lengths(array)), values)
    return array.cast(_WITHOUT_VIEWS[dtype]) if dtype in _WITHOUT_VIEWS else array


def _nested_lists(tensors: pa.ExtensionArray) -> pa.Array:
    """Tensors as lists of lists, with their axes in the logical order."""
    dtype, values = tensors.type, tensors.storage.flatten()
    places = np.arange(math.prod(dtype.shape)).reshape(dtype.shape)
    if dtype.permutation:
        places = places.transpose(dtype.permutation)
        values = values.take(np.add.outer(np.arange(0, len(values), places.size), places).ravel())
    for size in reversed(places.shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    if not tensors.null_count:
        return values
    is_null = tensors.is_null().to_numpy(zero_copy_only=False)
    return values.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))


def _is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, _LISTS) and not isinstance(dtype, pa.MapType)


def _lengths(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy()


def _leaves(column: pa.Array) -> pa.Array:
    return _leaves(column.flatten()) if _is_list(column.type) else column


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), TEXT)


def _innermost(dtype: pa.DataType) -> pa.DataType:
    return _innermost(dtype.value_type) if _is_list(dtype) else dtype


def leaf_type(dtype: pa.DataType) -> pa.DataType:
    """What the innermost values of a plain column are read as."""
    dtype = _innermost(dtype)
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return MOMENT
    if is_text(dtype) or pa.types.is_time(dtype):
        return TEXT
    return pa.float64() if pa.types.is_decimal(dtype) else dtype


def common_type(types: list[pa.DataType], parts: Callable[[], Iterable[pa.Array]]) -> pa.DataType:
    """One type for the innermost values of a column whose parts have these types.

    Integers and booleans with a null anywhere are floats. What a float would round is text, or
    int64 if that holds it.
    """
    schemas = [pa.schema({"": leaf_type(dtype)}) for dtype in types]
    (dtype,) = pa.unify_schemas(schemas, promote_options="permissive").types
    is_whole = pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)
    if pa.types.is_null(dtype) or (is_whole and any(_leaves(p).null_count for p in parts())):
        dtype = pa.float64()
    stored = list(map(_innermost, types))
    if not (pa.types.is_floating(dtype) and any(map(_is_exact, stored))):
        return dtype
    size = max((largest(p) for p in parts() if _is_exact(_innermost(p.type))), default=0)
    if size <= LARGEST_EXACT:
        return dtype
    fits = size < 2**63 and all(getattr(each, "scale", None) == 0 for each in stored)
    return pa.int64() if fits and not any(_leaves(p).null_count for p in parts()) else TEXT


def _is_exact(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_decimal(dtype)


def largest(column: pa.Array) -> float:
    """The size of the largest number in a plain column, or 0."""
    leaves = _leaves(column)
    if not (_is_exact(leaves.type) or leaves.type == pa.float64()):
        return 0
    return max(abs(end or 0) for end in pc.min_max(leaves).as_py().values())


def as_column(column: pa.Array, dtype: pa.DataType) -> Column:
    """A plain column's values as `dtype`. It may be a read-only view of Arrow's memory."""
    if _is_list(column.type):
        values, lengths = as_column(column.flatten(), dtype), _lengths(column)
        if isinstance(values, np.ndarray) and len(set(lengths.tolist())) == 1:
            return values.reshape(len(column), lengths[0], *values.shape[1:])
        rows = [values[start:stop] for start, stop in pairwise(offsets(lengths).tolist())]
        return [_trees.stack_column(row) if isinstance(row, list) else row for row in rows]
    if dtype == MOMENT and pa.types.is_integer(column.type):
        raise pa.ArrowInvalid("it holds numbers, where dates are wanted.")
    if pa.types.is_duration(column.type) and pa.types.is_floating(dtype):
        return column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    # Nanoseconds and the last digits of huge integers may go; text that does not parse still fails.
    column = column.cast(dtype, safe=False)
    return (column.fill_null("") if dtype == TEXT else column).to_numpy(zero_copy_only=False)
