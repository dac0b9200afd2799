"""A file with a JSON object on each line, as a table."""

import re
from collections.abc import Callable, Iterable
from json import JSONDecodeError, dumps, loads

import numpy as np
import pyarrow as pa
from pyarrow import json

from ortdata._excerpts import shorten
from ortdata.data import _arrow
from ortdata.data._tables.text import Piece, TextFile, arrow_reader
from ortdata.data._tables.typed import MAX_NESTING, TypedFile

_PIECE_BYTES = 2**22
# pyarrow recurses into each level, and overflows the stack some thousands deep.
_SAFE_NESTING = 200
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_STRING_OR_NUMBER = re.compile(_STRING + rb"|(-?[0-9][-+.0-9eE]*+)")
_STRING_OR_PAST_INT64 = re.compile(_STRING + rb"|(?<![.0-9])([0-9]{19,}+)(?![.eE])")
_LONG_INTEGER = re.compile(r"[-\[ ][0-9]{16}")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonLinesFile(TypedFile):
    """Any line may bring a new key, so opening the file reads it through.

    JSON has no dates, and numbers often come in quotes, so a column of strings may be either.
    """

    format_name = "JSON Lines"
    place_word = "line"
    infers_types = True

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        self._text = TextFile(self.path, self.options)
        self._places: list[tuple[int, int, int]] = []
        schema, blanks, sizes, long = pa.schema([]), [], [], set[str]()
        for piece in self._text.pieces(_PIECE_BYTES):
            rows = dict(self._rows(piece))
            lines = list(rows)
            blanks.append(np.setdiff1d(piece.lines, lines, assume_unique=True))
            if lines:
                table = self._parse(piece, None)
                if len(table) != len(lines):
                    raise ValueError(f"{self.path} needs one JSON object on each line.")
                # pyarrow takes some dates for timestamps, by what else the piece holds.
                own = pa.schema(_as_text(pa.struct(table.schema), pa.types.is_timestamp))
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                long |= {
                    n for n in {*table.column_names} - long if _is_long(table, n, rows.values())
                }
                self._places.append((piece.offset, piece.offset + len(piece.data), piece.lines[0]))
                sizes.append(len(lines))
        if not len(schema):
            raise ValueError(f"{self.path} holds no table: it has no object with a key.")
        # For each line that holds no row, the number of rows above it.
        self._rows_above = (blank := np.concatenate(blanks)) - np.arange(1, len(blank) + 1)
        # pyarrow rounds long integers that stand among floats, or past int64. These it gets quoted.
        quoted = (f.with_type(_as_text(f.type, _is_number)) for f in schema if f.name in long)
        self._quoted = pa.schema(f for f in quoted if _has_floats(schema.field(f.name).type))
        self._stored = schema
        exact = (self._quoted.field(f.name) if f.name in self._quoted.names else f for f in schema)
        return pa.schema(exact), sizes

    def _lines(self, rows: np.ndarray) -> np.ndarray:
        return rows + 1 + self._rows_above.searchsorted(rows, side="right")

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        start, stop, line = self._places[number]
        piece = Piece.of(self._text.spans([(start, stop)])[0], start, line)
        # A struct's member is asked for by a name that is not stored.
        is_stored = names and {*names} <= {*self._stored.names}
        schema = pa.schema(map(self._stored.field, names or ())) if is_stored else self._stored
        table = self._parse(piece, schema)
        if exact := set(self._quoted.names) & set(schema.names):
            data = _STRING_OR_NUMBER.sub(lambda m: b'"%s"' % m[1] if m[1] else m[0], piece.data)
            quoted = self._parse(piece._replace(data=data), self._quoted)
            return pa.table({n: (quoted if n in exact else table)[n] for n in schema.names})
        return table

    def _rows(self, piece: Piece) -> list[tuple[int, bytes]]:
        """Each line that holds a row, after its number."""
        lines, skipped = enumerate(piece.data.splitlines(), piece.lines[0]), self.options.skip_lines
        return [(n, text) for n, text in lines if text.strip() and n not in (skipped or ())]

    def _parse(self, piece: Piece, schema: pa.Schema | None) -> pa.Table:
        data = piece.data
        if self.options.skip_lines:
            data = b"\n".join(text for _, text in self._rows(piece))
        if b"NaN" in data:
            # Python writes this for a missing number, although JSON has no such word.
            data = re.sub(b"(" + _STRING + b")|NaN", lambda found: found[1] or b"null", data)
        is_deep = schema is None and _nesting(data) > _SAFE_NESTING
        if is_deep and _nesting(re.sub(_STRING, b"", data)) > _SAFE_NESTING:
            raise ValueError(f"{self.path} nests past the limit of {MAX_NESTING}.")
        try:
            return json.read_json(
                arrow_reader(data),
                json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                json.ParseOptions(schema, None, "infer" if schema is None else "ignore"),
            )
        except pa.ArrowInvalid as error:
            # Newer pyarrows refuse an integer past 64 bits, where older ones make it a float.
            floats = _STRING_OR_PAST_INT64.sub(lambda m: m[0] + b".0" * bool(m[1]), piece.data)
            if floats != piece.data:
                return self._parse(piece._replace(data=floats), schema)
            raise self._refusal(piece, str(error)) from None

    def _refusal(self, piece: Piece, message: str) -> ValueError:
        """pyarrow counts rows and not lines, and for bad syntax not even those."""
        reason, _, row = message.removeprefix("JSON parse error: ").partition(" in row ")
        place = ""
        for number, (line, text) in enumerate(self._rows(piece)):
            if (fault := _fault(text)) or row == str(number):
                place, reason = f", line {line}", fault or reason
                break
        return ValueError(
            f"{self.path}{place} cannot be read as JSON Lines: {shorten(reason).rstrip('.')}. "
            "Each line needs one object, and each key one type, with null for no value."
        )


def _fault(line: bytes) -> str | None:
    words: list[str] = []
    try:
        if not isinstance(loads(line, parse_constant=words.append, parse_int=float), dict):
            return "it is not an object"
    except JSONDecodeError as error:
        return f"{error.msg} at column {error.colno}"
    return next((f"JSON has no {word}" for word in words if word != "NaN"), None)


def _nesting(data: bytes) -> int:
    brackets = np.frombuffer(data.translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


def _as_text(dtype: pa.DataType, is_chosen: Callable[[pa.DataType], bool]) -> pa.DataType:
    """With strings in place of the chosen types, at any depth."""
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_as_text(field.type, is_chosen)) for field in dtype])
    if pa.types.is_list(dtype):
        return pa.list_(_as_text(dtype.value_type, is_chosen))
    return pa.string() if is_chosen(dtype) else dtype


def _is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def _has_floats(dtype: pa.DataType) -> bool:
    return _as_text(dtype, pa.types.is_floating) != dtype


def _is_long(table: pa.Table, key: str, lines: Iterable[bytes]) -> bool:
    """Whether the key has an integer that a float may round."""
    columns = _arrow.plain_table(table.select([key])).columns
    is_huge = any(_arrow.largest(column.chunk(0)) >= _arrow.LARGEST_EXACT for column in columns)
    return is_huge and any(_LONG_INTEGER.search(dumps([loads(x).get(key)])) for x in lines)
