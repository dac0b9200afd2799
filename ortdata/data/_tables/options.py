"""What a user may state about a table, where the file alone does not settle it."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ortdata.data._tables.reading import ORDERS, Reading

TYPES = ("number", "text", "date", "file")


@dataclass
class TableOptions:
    """The arguments of `read_csv`. Each of `types` becomes a `Reading`, and each list a tuple."""

    columns: Sequence[str] | None = None
    types: Any = None
    missing: Any = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    header: int | None = None
    skip_lines: Any = None
    encoding: str = "utf-8-sig"
    decode: bool = True
    normalize: bool = False
    # Whether messages name an option as a command-line flag, or as a keyword argument.
    as_flags: bool = False
    # For a table model, which learns from a column such as 1:00 to 49:59 whatever its unit.
    infer_durations: bool = False
    # For prediction, which writes a row for each row.
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        self.types = {name: _reading(kind) for name, kind in dict(self.types or {}).items()}
        self.columns, self.skip_lines = _listed(self.columns), _listed(self.skip_lines)
        self.missing = None if self.missing is None else tuple(map(str, _listed(self.missing)))
        _check_choice("decimal", self.decimal, (None, ".", ","))
        _check_choice("date_order", self.date_order, (None, *ORDERS))
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter is {self.delimiter!r}, but must be one character.")
        for line in (self.header or 0, *(self.skip_lines or ())):
            if not isinstance(line, Integral) or isinstance(line, bool) or line < 0:
                raise ValueError(f"header and skip_lines take line numbers, not {line!r}.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"The encoding {self.encoding!r} is not known. Examples: utf-8, cp1252, utf-16."
            ) from None

    def hint(self, name: str, value: object) -> str:
        """How the user would give this option."""
        if not self.as_flags:
            return f"{name}={value!r}"
        if isinstance(value, dict):
            name, value = "type", "=".join(*value.items())
        shown = value[0] if isinstance(value, list) else value
        joint = "=" if str(shown).startswith("-") else " "
        return f"--{name.replace('_', '-')}{joint}{shlex.quote(str(shown))}"


def _listed(given: Any) -> Any:
    if given is None:
        return None
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _reading(kind: Any) -> Reading:
    """A pickle holds a reading as a dict."""
    if isinstance(kind, Reading | dict):
        return Reading(**kind) if isinstance(kind, dict) else kind
    _check_choice("A column's type", kind, TYPES)
    return Reading(kind)


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        listed = " or ".join(repr(choice) for choice in choices if choice)
        raise ValueError(f"{name} is {value!r}, but must be {listed}.")
