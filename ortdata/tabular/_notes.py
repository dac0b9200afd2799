"""Remarks on a table that are no errors."""

import sys


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
