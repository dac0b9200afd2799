"""The text of a split, such as "train[:10%]+test"."""

import re
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ortdata._excerpts import quote
from ortdata.data._stage import Stage, computed_once, require_finite
from ortdata.data._transforms.join import Concatenate
from ortdata.data._transforms.reorder import Reindex, require_fixed_order

_BOUND = r"\s*+(-?[0-9][0-9_]{0,40}|-?[0-9]{1,40}(?:\.[0-9]{1,40})?%)?\s*+"
_TERM = re.compile(rf"([^\[\]]*+)(\[{_BOUND}:{_BOUND}\])?\s*+")


def select(text: str, lookup: Callable[[str], Stage]) -> Stage:
    """`lookup` gives the stage that a name stands for; the name may be empty."""
    if not isinstance(text, str):
        raise TypeError(f"A split is text such as '[:90%]', not {text!r:.80}.")
    parts = [_term(term, lookup) for term in text.split("+")]
    return parts[0] if len(parts) == 1 else Concatenate(*parts)


def _term(text: str, lookup: Callable[[str], Stage]) -> Stage:
    match = _TERM.fullmatch(text)
    if not match or not text.strip():
        raise ValueError(
            f"{quote(text)} is not a split. Write rows or percents in brackets, as in '[:90%]', "
            "'train[48000:]' or 'train[:10%]+test'."
        )
    name, brackets, start, stop = match.groups()
    for bound in (start, stop):
        if bound and bound.endswith("%") and abs(Fraction(bound[:-1])) > 100:
            raise ValueError(f"{quote(text)} has the bound {bound}, but a percent is at most 100.")
    stage = lookup(name.strip())
    return Part(stage, brackets.replace(" ", "")) if brackets else stage


class Part(Reindex, kind="part"):
    """The slice that `text` gives in brackets. The parent's length is asked for when needed."""

    def __init__(self, parent: Stage, text: str) -> None:
        require_finite(parent, "split")
        require_fixed_order(parent, "split")
        super().__init__(parent)
        self.text = text

    @computed_once
    def rows(self) -> range:
        n = self.parent.length
        start, stop = (_row(bound.strip(), n) for bound in self.text[1:-1].split(":"))
        return range(n)[start:stop]

    def count(self) -> int:
        return len(self.rows)

    def locate(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.rows.start + indices

    def describe(self) -> str:
        return f"{self.parent.describe()}{self.text}"


def _row(bound: str, n: int) -> int | None:
    """One rounding for both ends, so that adjacent parts are disjoint and complete."""
    if not bound:
        return None
    if not bound.endswith("%"):
        return int(bound.replace("_", ""))
    percent = Fraction(bound[:-1])
    return round(n * (percent + 100 if percent < 0 else percent) / 100)
