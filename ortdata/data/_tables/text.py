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
from ortdata.data._tables.options import Options

MAX_LINE = 2**24
_UNDECODED = re.compile("[\ud800-\udfff]")
_MARK_AT_LINE_START = re.compile(rb"(?<![^\r\n])" + codecs.BOM_UTF8)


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
    """Whole lines, with the place of the first: its offset in the UTF-8 text, and its number."""

    data: bytes
    offset: int
    line: int


def line_bounds(data: bytes) -> np.ndarray:
    """Where each line starts, and then where the last ends."""
    return np.append(0, np.flatnonzero(_ends_line(data)) + 1)


def _ends_line(data: bytes) -> np.ndarray:
    """For each byte, whether a line ends with it: an LF, a CR that no LF follows, or the last."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
    ends[-1:] = True
    return ends


def arrow_reader(data: bytes) -> pa.BufferReader:
    """Over a copy, since Arrow's threads may drop a buffer while Python exits, which aborts."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return pa.BufferReader(sink.getvalue())


class TextFile:
    """Null bytes, and byte-order marks at the start of a line, are left out of its text."""

    # The text's length in bytes, once `pieces` has been read to its end.
    size: int

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._is_utf8 = codecs.lookup(options.encoding).name.startswith("utf-8")
        self._decompress = DECOMPRESSORS.get(path.suffix.lower())
        # Where the text starts in the file, or None if the file does not hold it as it is.
        self._start: int | None = 0 if self._is_utf8 and not self._decompress else None

    def pieces(self, size: int) -> Iterator[Piece]:
        """The whole text, about `size` bytes at a time."""
        rest, offset, line = bytearray(), 0, 1
        try:
            for more in self._bytes(size):
                # A CR at the very end may be half of a CRLF.
                end = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
                data = b""
                if end or not more:
                    data, rest = b"".join([rest, memoryview(more)[:end]]), bytearray()
                rest += more[end:]
                if data := self._cleaned(data, line):
                    yield Piece(data, offset, line)
                    offset, line = (
                        offset + len(data),
                        line + int(np.count_nonzero(_ends_line(data))),
                    )
                if len(rest) >= MAX_LINE:
                    raise ValueError(
                        f"{self._path}, line {line} is past the limit of {MAX_LINE:,} bytes."
                    )
        except UnicodeError as error:
            raise self._not_text(f"line {line} or after", shorten(error)) from None
        self.size = offset

    def spans(self, bounds: Iterable[tuple[int, int]]) -> list[bytes]:
        """The text between each pair of offsets. `pieces` must have been read to its end."""
        if self._start is None:
            return [self._unpacked[start:stop] for start, stop in bounds]
        with self._path.open("rb", buffering=0) as file:
            found = []
            for start, stop in bounds:
                file.seek(self._start + start)
                found.append(file.read(stop - start))
            return found

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unpacked"}

    @cached_property
    def _unpacked(self) -> mmap.mmap:
        """The text in a temporary file with no name, for reading at any place."""
        with tempfile.TemporaryFile() as file:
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
        except _NOT_UNPACKED as error:
            if not self._decompress or isinstance(error, FileNotFoundError | PermissionError):
                raise
            raise ValueError(f"{self._path} cannot be unpacked: {shorten(error)}.") from error
        yield b""

    def _cleaned(self, data: bytes, line: int) -> bytes:
        if data.isascii() and b"\0" not in data:
            return data
        if line == 1 and data.startswith(codecs.BOM_UTF8):
            data = data.removeprefix(codecs.BOM_UTF8)
            self._start = None if self._start is None else len(codecs.BOM_UTF8)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            raise self._undecodable(data, line) from None
        if line == 1 and "\0" in (first := re.split("[\r\n]", text, maxsplit=1)[0]):
            raise self._not_text(f"line 1, column {first.index(chr(0)) + 1}", "a null byte")
        if b"\0" in data or "\ufeff" in text:
            data, self._start = _MARK_AT_LINE_START.sub(b"", data.replace(b"\0", b"")), None
        return data

    def _undecodable(self, data: bytes, first_line: int) -> ValueError:
        errors = "surrogateescape" if self._is_utf8 else "surrogatepass"
        found = (_UNDECODED.search(line.decode(errors=errors)) for line in data.splitlines())
        line, bad = next((n, match) for n, match in enumerate(found, first_line) if match)
        place = f"line {line}, column {bad.start() + 1}"
        return self._not_text(place, f"the byte {ord(bad[0]) % 256:#04x}")

    def _not_text(self, place: str, found: str) -> ValueError:
        options = self._options
        return ValueError(
            f"{self._path}, {place} is not {options.encoding.removesuffix('-sig').upper()} text "
            f"({found}). Save the table as CSV in UTF-8, or give its encoding, such as "
            f"{options.hint('encoding', 'cp1252')} or {options.hint('encoding', 'utf-16')}."
        )
