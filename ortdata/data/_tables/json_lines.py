"""A file with a JSON object on each line, as a table."""

import re
from collections.abc import Sequence
from json import JSONDecodeError, loads
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json

from ortdata._excerpts import shorten
from ortdata.data import _arrow
from ortdata.data._tables.survey import Evidence, settle_kind, settle_readings
from ortdata.data._tables.text import Piece, TextFile, arrow_reader
from ortdata.data._tables.typed import MAX_NESTING, TypedFile, as_cells

_PIECE_BYTES = 2**22
# pyarrow recurses into each level, and overflows the stack some thousands deep.
_SAFE_NESTING = 200
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonLinesFile(TypedFile):
    """Any line may bring a new key, so opening the file reads it through.

    JSON has no dates, and numbers often come in quotes, so strings are read as a CSV file's cells.
    """

    format_name = "JSON Lines"

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[str | None]
    ) -> list[str]:
        notes = super().survey(files, positions, stated)
        texts = [
            (kind, own)
            for kind, *own in zip(stated, *positions, strict=True)
            if any(_arrow.is_text(f._schema.field(n).type) for f, n in zip(files, own, strict=True))
        ]
        evidence = [
            [file._gather(own[number], kind) for kind, own in texts]
            for number, file in enumerate(files)
        ]
        kinds = [settle_kind(column, notes) for column in zip(*evidence, strict=True)]
        for number, (file, columns) in enumerate(zip(files, evidence, strict=True)):
            readings = settle_readings(columns, kinds, file.options)
            file._readings |= zip((own[number] for _, own in texts), readings, strict=True)
        return notes

    def _gather(self, position: int, stated: str | None) -> Evidence:
        evidence = Evidence(self.path, self.header.names[position], stated, self.options)
        for number, part in enumerate(self._parts(position)):
            evidence.add(evidence.look(as_cells(part)), self._row_lines[number])
            if evidence.is_text:
                break
        return evidence

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        self._text = TextFile(self.path, self.options)
        self._places: list[tuple[int, int, int]] = []
        self._row_lines: list[Sequence[int]] = []
        schema = pa.schema([])
        for piece in self._text.pieces(_PIECE_BYTES):
            if lines := [line for line, _ in self._rows(piece)]:
                table = self._parse(piece, None)
                if len(table) != len(lines):
                    raise ValueError(f"{self.path} needs one JSON object on each line.")
                own = pa.schema(_dates_as_text(pa.struct(table.schema)))
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                self._places.append((piece.offset, piece.offset + len(piece.data), piece.line))
                span = range(lines[0], lines[-1] + 1)
                self._row_lines.append(span if len(span) == len(lines) else lines)
        if not len(schema):
            raise ValueError(f"{self.path} holds no table: it has no object with a key.")
        self._stored = schema
        return schema, list(map(len, self._row_lines))

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        start, stop, line = self._places[number]
        (data,) = self._text.spans([(start, stop)])
        # A struct's member is asked for by a name that is not stored.
        is_stored = names and {*names} <= {*self._stored.names}
        schema = pa.schema(map(self._stored.field, names or ())) if is_stored else self._stored
        return self._parse(Piece(data, start, line), schema)

    def _rows(self, piece: Piece) -> list[tuple[int, bytes]]:
        """Each line that holds a row, after its number."""
        lines, skipped = enumerate(piece.data.splitlines(), piece.line), self.options.skip_lines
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


def _dates_as_text(dtype: pa.DataType) -> pa.DataType:
    """pyarrow takes some dates for timestamps, by what else the piece holds."""
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in dtype])
    if pa.types.is_list(dtype):
        return pa.list_(_dates_as_text(dtype.value_type))
    return pa.string() if pa.types.is_timestamp(dtype) else dtype
