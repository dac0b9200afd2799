"""A table's column names, under nnabla's conventions, and finding them as users type them."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ortdata._excerpts import quote, quote_some

MAX_COLUMNS = 20_000
_LABELLED = re.compile(r"([^\W\d]\w*):\S.*")
_ELEMENT = re.compile(r"(.+)__([0-9]{1,9})")
_COMMENT = re.compile(r"#(\S.*)?")


class HeaderField(NamedTuple):
    """One column, or the columns of a vector in order."""

    name: str
    positions: list[int]
    is_vector: bool = False


def check_width(n_columns: int, path: Path) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"{path} has {n_columns:,} columns, but the limit is {MAX_COLUMNS:,}. Keep wide rows "
            "in .npy files."
        )


class Header:
    """``x:label`` is named ``x``, and ``x__0, x__1`` make the vector ``x``.

    Beside either of these, ``#note`` is a comment.
    """

    def __init__(self, cells: Sequence[str], path: Path) -> None:
        check_width(len(cells), path)
        self.path, self.cells = path, list(cells)
        texts = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]
        self.names = [name or f"column_{n + 1}" for n, name in enumerate(_unlabelled(texts))]
        self.unnamed = [name for name, text in zip(self.names, texts, strict=True) if not text]
        self.fields = _fields(self.names)
        has_labels = any(map(_LABELLED.fullmatch, texts))
        self._has_comments = has_labels or any(field.is_vector for field in self.fields)
        self._exact: dict[str, list[HeaderField]] = defaultdict(list)
        self._loose: dict[str, list[HeaderField]] = defaultdict(list)
        elements = [
            HeaderField(self.names[n], [n]) for f in self.fields if f.is_vector for n in f[1]
        ]
        for field in self.fields + elements:
            aliases = {field.name} if field.is_vector else {field.name, texts[field.positions[0]]}
            for alias in aliases:
                self._exact[alias].append(field)
            for alias in set(map(loosely, aliases)):
                self._loose[alias].append(field)

    @property
    def data_names(self) -> list[str]:
        """Every field that is not a comment."""
        return self.data_names_without([])

    def positions(self, names: Iterable[str]) -> set[int]:
        return {position for name in names for position in self.find(name).positions}

    def data_names_without(self, left_out: Iterable[str]) -> list[str]:
        """A vector that loses an element gives its others as columns."""
        gone, names = self.positions(left_out), []
        for field in self.fields:
            kept = [self.names[position] for position in field.positions if position not in gone]
            if not (self._has_comments and _COMMENT.fullmatch(field.name)):
                names += [field.name] if len(kept) == len(field.positions) else kept
        return names

    def __contains__(self, name: str) -> bool:
        return loosely(name) in self._loose

    def find(self, name: str) -> HeaderField:
        """Letter case and spaces matter only between columns that differ in nothing else."""
        found = self._exact.get(name) or self._loose.get(loosely(name))
        if not found:
            raise ValueError(f"{self.path} has no column {quote(name)}. {self._offer(name)}")
        if len(found) > 1:
            first, second = (field.positions[0] + 1 for field in found[:2])
            raise ValueError(
                f"Columns {first} and {second} of {self.path} are both named {quote(name)}. "
                "Rename one."
            )
        return found[0]

    def _offer(self, name: str) -> str:
        names = [field.name for field in self.fields]
        if close := difflib.get_close_matches(name, names, n=1, cutoff=0.8):
            return f"The nearest name is {quote(close[0])}."
        return f"It has {quote_some(names)}."


def loosely(name: str) -> str:
    """The same for names that differ only in letter case, width or spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _unlabelled(texts: list[str]) -> list[str]:
    """A label stays where it is all that tells two columns apart."""
    names = [match[1] if (match := _LABELLED.fullmatch(text)) else text for text in texts]
    counts = Counter(names)
    return [name if counts[name] == 1 else text for name, text in zip(names, texts, strict=True)]


def _fields(names: list[str]) -> list[HeaderField]:
    """Elements make a vector if they count 0, 1, 2 and so on, and no column has its name."""
    elements: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for position, name in enumerate(names):
        if match := _ELEMENT.fullmatch(name):
            elements[match[1]].append((int(match[2]), position))
    fields = {position: HeaderField(name, [position]) for position, name in enumerate(names)}
    for name in elements.keys() - set(names):
        indices, positions = zip(*sorted(elements[name]), strict=True)
        if indices == tuple(range(len(indices))):
            for position in positions:
                del fields[position]
            fields[min(positions)] = HeaderField(name, list(positions), is_vector=True)
    return [fields[position] for position in sorted(fields)]
