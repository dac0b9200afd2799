"""A file with a JSON object on each line, as a table."""

import re
from json import loads

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from ortdata._excerpts import shorten
from ortdata.data import _arrow
from ortdata.data._tables.text import Piece, TextFile, arrow_reader
from ortdata.data._tables.typed import MAX_NESTING, TypedFile

_PIECE_BYTES = 2**22
# pyarrow recurses into each level, and overflows the stack some thousands deep.
_SAFE_NESTING = 200
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d:?\d\d)?)?$"


class JsonLinesFile(TypedFile):
    """Any line may bring a new key, so opening the file reads it through."""

    format_name = "JSON Lines"

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        self._text, self._dates = TextFile(self.path, self.options), dict[int, bool]()
        self._places: list[tuple[int, int, int]] = []
        schema, sizes = pa.schema([]), []
        for piece in self._text.pieces(_PIECE_BYTES):
            if not piece.data.isspace():
                table = self._parse(piece, None)
                own = pa.schema(_dates_as_text(pa.struct(table.schema)))
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                self._places.append((piece.offset, piece.offset + len(piece.data), piece.line))
                sizes.append(len(table))
        if not len(schema):
            raise ValueError(f"{self.path} holds no table: it has no object with a key.")
        self._stored = schema
        return schema, sizes

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        start, stop, line = self._places[number]
        (data,) = self._text.spans([(start, stop)])
        # A struct's member is asked for by a name that is not stored.
        is_stored = names and {*names} <= {*self._stored.names}
        schema = pa.schema(map(self._stored.field, names or ())) if is_stored else self._stored
        return self._parse(Piece(data, start, line), schema)

    def _holds_dates(self, position: int) -> bool:
        if position not in self._dates:
            is_text = _arrow.is_text(self._schema.field(position).type)
            self._dates[position] = is_text and all(
                pc.all(pc.match_substring_regex(part, _ISO_DATE), min_count=0).as_py()
                for part in self._parts(position)
            )
        return self._dates[position]

    def _parse(self, piece: Piece, schema: pa.Schema | None) -> pa.Table:
        data = piece.data
        if schema is None and _nesting(data) > _SAFE_NESTING < _nesting(_STRING.sub(b"", data)):
            raise ValueError(f"{self.path} nests past the limit of {MAX_NESTING}.")
        try:
            return json.read_json(
                arrow_reader(data),
                json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                json.ParseOptions(schema, None, "infer" if schema is None else "ignore"),
            )
        except pa.ArrowInvalid as error:
            reason, _, row = str(error).removeprefix("JSON parse error: ").partition(" in row ")
            place, reason = _place(piece, row), shorten(reason, 150).rstrip(".")
            raise ValueError(
                f"{self.path}{place} cannot be read as JSON Lines: {reason}. "
                "Each line needs one object, and each key one type, with null for no value."
            ) from None


def _place(piece: Piece, row: str) -> str:
    """The line of an error. pyarrow counts only rows, and for bad syntax not even those."""
    lines = [pair for pair in enumerate(piece.data.splitlines(), piece.line) if pair[1].strip()]
    for number, (line, text) in enumerate(lines):
        try:
            if row == str(number) or not isinstance(loads(text), dict):
                return f", line {line}"
        except ValueError:
            return f", line {line}"
    return ""


def _nesting(data: bytes) -> int:
    brackets = np.frombuffer(data.translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


def _dates_as_text(dtype: pa.DataType) -> pa.DataType:
    """pyarrow takes some dates for timestamps, by what else the piece holds."""
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in dtype])
    if pa.types.is_list(dtype):
        return pa.list_(_dates_as_text(dtype.value_type))
    return pa.string() if pa.types.is_timestamp(dtype) else dtype
