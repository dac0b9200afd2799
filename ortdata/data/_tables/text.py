"""A text file as pieces of UTF-8, whatever its encoding and compression."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ortdata._excerpts import quote_some, shorten
from ortdata._system import mapping_files
from ortdata.data._tables.options import TableOptions

MAX_LINE = 2**24
_MARK_AT_LINE_START = re.compile(codecs.BOM_UTF8 + rb"(?<![^\r\n]...)")


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if len(names) != 1:
            raise zipfile.BadZipFile(f"it must hold one file, but has {quote_some(names) or 0}")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zip": _only_member,
}
_NOT_UNPACKED = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class Piece(NamedTuple):
    """Whole lines, with their offset in the file's UTF-8 text."""

    data: bytes
    offset: int
    # Each line's number; and where each starts in `data`, and then where the last ends.
    lines: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, data: bytes, offset: int, line: int) -> "Piece":
        """A line ends with an LF, or with a CR that no LF follows."""
        codes = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(codes == ord("\n"))
        if b"\r" in data:
            returns = np.flatnonzero(codes == ord("\r"))
            alone = returns[codes.take(returns + 1, mode="clip") != ord("\n")]
            ends = np.union1d(ends, alone) if len(alone) else ends
        return cls(data, offset, np.arange(line, line + len(ends)), np.append(0, ends + 1))

    def tail(self, first: int) -> "Piece":
        """From the line at this index on."""
        start = int(self.bounds[first])
        lines, bounds = self.lines[first:], self.bounds[first:] - start
        return Piece(self.data[start:], self.offset + start, lines, bounds)


def arrow_reader(data: Any) -> pa.BufferReader:
    """Over a copy, since Arrow's threads may drop a buffer while Python exits, which aborts."""
    copy = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(copy).write(data)
    return pa.BufferReader(copy)


class TextFile:
    """Null bytes, and byte-order marks at the start of a line, are read as spaces."""

    # The text's length in bytes, once `pieces` has been read to its end.
    size: int

    def __init__(self, path: Path, options: TableOptions) -> None:
        self._path, self._options = path, options
        self._is_utf8 = codecs.lookup(options.encoding).name.startswith("utf-8")
        self._decompress = DECOMPRESSORS.get(path.suffix.lower())

    def pieces(self, size: int) -> Iterator[Piece]:
        """The whole text, about `size` bytes at a time."""
        rest, offset, line = bytearray(), 0, 1
        for more in self._bytes(size):
            # A CR at the very end may be half of a CRLF.
            end = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
            if end or (rest and not more):
                data, rest = b"".join([rest, memoryview(more)[:end]]), bytearray()
                self._check(data, line)
                yield (piece := Piece.of(_cleaned(data), offset, line))
                offset, line = offset + len(data), line + len(piece.lines)
            rest += memoryview(more)[end:]
            if len(rest) >= MAX_LINE:
                raise ValueError(
                    f"{self._path}, line {line} is past the limit of {MAX_LINE:,} bytes."
                )
        self.size = offset + 1

    def spans(self, bounds: Iterable[tuple[int, int]]) -> list[bytes]:
        """The lines between each pair of offsets."""
        if self._decompress or not self._is_utf8:
            return [self._unpacked[start:stop] for start, stop in bounds]
        with self._path.open("rb", buffering=0) as file:
            return [_cleaned(file.read(stop - file.seek(start))) for start, stop in bounds]

    @cached_property
    def _unpacked(self) -> mmap.mmap:
        """The text in a temporary file with no name, for reading at any place."""
        with mapping_files(), tempfile.TemporaryFile() as file:
            file.writelines(piece.data for piece in self.pieces(2**20))
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _bytes(self, size: int) -> Iterator[bytes]:
        """UTF-8, and then b"". What does not decode is let through, to be found by its line."""
        try:
            with self._decompress(self._path) if self._decompress else self._path.open("rb") as raw:
                if self._is_utf8:
                    yield from iter(partial(raw.read, size), b"")
                else:
                    text = io.TextIOWrapper(raw, self._options.encoding, "surrogateescape", "")
                    while part := text.read(size):
                        yield part.encode(errors="surrogatepass")
        except UnicodeError as error:
            raise self._not_text("", shorten(error)) from None
        except _NOT_UNPACKED as error:
            if not self._decompress or isinstance(error, FileNotFoundError | PermissionError):
                raise
            raise ValueError(f"{self._path} cannot be unpacked: {shorten(error)}.") from error
        yield b""

    def _check(self, data: bytes, line: int) -> None:
        try:
            _ = data.isascii() or data.decode()
        except UnicodeDecodeError as error:
            *above, start = (data[: error.start] + b"?").splitlines()
            place = f", line {line + len(above)}, column {len(start.decode('utf-8-sig'))}"
            raise self._not_text(place, error.reason) from None
        if line == 1 and re.match(rb"[^\r\n\0]*+\0", data):
            raise self._not_text(", line 1", "a null byte")

    def _not_text(self, place: str, found: str) -> ValueError:
        options = self._options
        return ValueError(
            f"{self._path}{place} is not {options.encoding.removesuffix('-sig').upper()} text "
            f"({found}). Save the table as CSV in UTF-8, or give its encoding, such as "
            f"{options.hint('encoding', 'cp1252')} or {options.hint('encoding', 'utf-16')}."
        )


def _cleaned(data: bytes) -> bytes:
    """Every offset stays as it is, and the last line gets an end."""
    if b"\xef" in data:
        data = _MARK_AT_LINE_START.sub(b"   ", data)
    data = data.replace(b"\0", b" ") if b"\0" in data else data
    return data if data.endswith((b"\n", b"\r")) else data + b"\n"
