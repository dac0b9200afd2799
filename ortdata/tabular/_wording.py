"""What is said of a table that is no error."""

from collections.abc import Callable

# Takes one remark. The command line prints it, and an estimator warns.
Tell = Callable[[str], None]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
