"""Bounds what a message quotes of a user's input."""

import os
from collections.abc import Collection
from itertools import islice

_NAMES_SHOWN = 12


def shorten(text: object, limit: int = 300) -> str:
    """The text, or its two ends."""
    whole = str(text)
    return whole if len(whole) <= limit else f"{whole[: limit * 2 // 3]}...{whole[-limit // 3 :]}"


def quote(text: str) -> str:
    """A cell or a name, in quotes."""
    return repr(shorten(text, 60))


def quote_path(path: str | os.PathLike[str]) -> str:
    """In quotes, and with its backslashes as they were typed."""
    return repr(shorten(os.fspath(path))).replace("\\\\", "\\")


def quote_some(names: Collection[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(map(quote, islice(names, _NAMES_SHOWN))) + more
