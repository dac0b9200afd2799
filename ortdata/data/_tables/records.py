"""The rows of a delimited text file, with their line numbers."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from ortdata.data._tables.options import Options
from ortdata.data._tables.spelling import JOINT

MAX_LINE = 2**24
_UNDECODED = re.compile("[\udc80-\udcff]")

# A place between two rows: the file's own position, and the lines before it.
Mark = tuple[int, int]


class Record(NamedTuple):
    line: int
    cells: list[str]


def split(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


class Records:
    """An open file. It never reads ahead of the last line or row that it handed out."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        # Bytes that do not decode are let through, so that the error can name their line.
        self._file = path.open(encoding=options.encoding, errors="surrogateescape", newline="")
        self.line = self.characters = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def mark(self) -> Mark:
        return self._file.tell(), self.line

    def seek(self, mark: Mark) -> None:
        self._file.seek(mark[0])
        self.line = mark[1]

    def lines(self) -> Iterator[str]:
        try:
            while text := self._file.readline(MAX_LINE):
                self.line += 1
                self.characters += len(text)
                is_plain = text.isascii() and JOINT not in text and len(text) < MAX_LINE
                yield text if is_plain else self._checked(text)
        except UnicodeError as error:
            raise self._not_text(f"line {self.line + 1} or after", str(error)) from None

    def rows(self, delimiter: str, skipped: frozenset[int]) -> Iterator[Record]:
        """Those that are not blank, from the current place on."""
        line = self.line + 1
        try:
            for cells in split(self.lines(), delimiter, strict=True):
                if line not in skipped and not is_blank(cells):
                    yield Record(line, cells)
                line = self.line + 1
        except csv.Error as error:
            cause = " at the end of its cell"
            if "field limit" in str(error):
                cause = f", or a cell is past csv.field_size_limit(), {csv.field_size_limit():,}"
            raise ValueError(
                f"{self._path}, line {line}: a quote is not closed{cause}. Write a quote inside a "
                'quoted cell as "".'
            ) from None

    def plain_cells(self, count: int, delimiter: str, width: int) -> list[str]:
        """The cells of the next lines, end to end, or none if any line needs more than a split."""
        lines = [line.rstrip("\r\n") for line in islice(self.lines(), count)]
        text, limit = delimiter.join(lines), csv.field_size_limit()
        are_rows = all(
            line.count(delimiter) == width - 1 and line.lstrip(delimiter)[:1].strip()
            for line in lines
        )
        if not lines or not are_rows or '"' in text or max(map(len, lines)) > limit:
            return []
        return [] if " " in text and f"{delimiter} " in delimiter + text else text.split(delimiter)

    def _checked(self, text: str) -> str:
        if len(text) >= MAX_LINE:
            raise ValueError(
                f"{self._path}, line {self.line} is past the limit of {MAX_LINE:,} characters."
            )
        if bad := _UNDECODED.search(text):
            place = f"line {self.line}, column {bad.start() + 1}"
            raise self._not_text(place, f"the byte {ord(bad[0]) - 0xDC00:#04x}")
        if self.line == 1 and JOINT in text:
            raise self._not_text(f"line 1, column {text.index(JOINT) + 1}", "a null byte")
        return text.replace(JOINT, "").removeprefix("\ufeff")

    def _not_text(self, place: str, found: str) -> ValueError:
        options = self._options
        return ValueError(
            f"{self._path}, {place} is not {options.encoding.removesuffix('-sig').upper()} text "
            f"({found}). Save the table as CSV in UTF-8, or give its encoding, such as "
            f"{options.hint('encoding', 'cp1252')} or {options.hint('encoding', 'utf-16')}."
        )
