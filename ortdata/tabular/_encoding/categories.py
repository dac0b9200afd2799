"""Categories as people type them: in another letter case, with stray spaces, or as ``1.0``."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ortdata._ir import Tensor
from ortdata.data import NA_WORDS, loosely
from ortdata.tabular._encoding import strings
from ortdata.tabular._wording import Tell

# A spreadsheet runs a text that starts so as a formula, unless it has an apostrophe before it.
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_SPACES = re.compile(f"[ {strings.BLANKS}]+")
_WHOLE = re.compile(r"(-?)0*([0-9]+)(?:\.0+)?")
_FRACTION = re.compile(r"-?[0-9]{1,9}(\.[0-9]+(e-[0-9]+)?|e-[0-9]+)")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
# What the runtime makes of Python's and pandas' missing values, when it is fed them as objects.
PRINTED_MISSING = ("nan", "None", "<NA>", "NaT")
_UNSEEN = -1


def tidy(text: str) -> str:
    """What `strings.tidied` does in the model."""
    return _SPACES.sub(" ", text).strip(" ")


def canonical(text: str) -> str:
    """The spelling under which training counts a text."""
    return unicodedata.normalize("NFC", tidy(text))


def as_texts(values: Iterable[Any]) -> list[str]:
    """A missing value turns whole numbers into floats, which are still the same codes."""
    return [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]


def are_long_ids(values: np.ndarray) -> bool:
    """Whether these are integers that repeat, and that float64 would not tell apart."""
    if values.dtype.kind not in "iu" or values.ndim > 1:
        return False
    distinct = np.unique(values)
    return len(np.unique(distinct.astype(np.float64))) < len(distinct) <= len(values) / 2


class Codebook:
    """The spellings that lead to each category's code, which is its place in the list.

    A text is looked up as it is, and then with A to Z in lower case among the other spellings
    that belong to just one category. The category ``""`` is the missing value.
    """

    def __init__(self, categories: Sequence[str], missing: Iterable[str] | None) -> None:
        self.categories = categories
        empty = categories.index("") if "" in categories else _UNSEEN
        words = sorted(NA_WORDS if missing is None else map(tidy, missing))
        self._exact = dict.fromkeys(("", *PRINTED_MISSING, *words), empty)
        owners = defaultdict(set)
        for code, category in enumerate(categories):
            self._exact |= dict.fromkeys([category, unicodedata.normalize("NFD", category)], code)
            for spelling in _spellings(category):
                owners[spelling.translate(_LOWER)].add(code)
        self._loose = {t: min(codes) if len(codes) == 1 else _UNSEEN for t, codes in owners.items()}

    def codes(self, tidied: Tensor, lowered: Tensor) -> Tensor:
        """Each text's code, or -1."""
        absent = _UNSEEN - 1
        exact = strings.looked_up(tidied, self._exact, absent)
        return exact.equals(absent).where(strings.looked_up(lowered, self._loose), exact)

    def code(self, text: str) -> int | None:
        """What `codes` gives for a text, or None if it is unseen."""
        tidied = tidy(text)
        code = self._exact.get(text, self._exact.get(tidied))
        code = self._loose.get(tidied.translate(_LOWER), _UNSEEN) if code is None else code
        return None if code == _UNSEEN else code

    def respelt(self, text: str) -> str:
        """The category that a text counts as, or else the text."""
        return text if (code := self.code(text)) is None else self.categories[code]


def _spellings(category: str) -> Iterator[str]:
    """The model can fold only A to Z, so other letters' cases are listed."""
    if whole := _WHOLE.fullmatch(category):
        yield from (whole[1] + whole[2] + ending for ending in ("", ".0", ".00", ",0"))
    elif _FRACTION.fullmatch(category):
        # As float32 prints it, as float64 prints that float32, and with a decimal comma.
        narrow = np.float32(category)
        yield from (str(narrow), repr(float(narrow)), category.replace(".", ","))
    if category.startswith(FORMULA_STARTS):
        yield f"'{category}"
    for spaced in (category, tidy(category.replace("_", " ")), category.replace(" ", "_")):
        cases = (spaced.lower(), spaced.upper(), spaced.title(), spaced.capitalize())
        for cased in (spaced, spaced.casefold(), *cases):
            yield from (cased, unicodedata.normalize("NFD", cased), cased.translate(_FULL_WIDTH))


def tell_of_lookalikes(column: str, texts: Iterable[str], tell: Tell) -> None:
    """Training never merges them, since genotypes and grades may differ in nothing else."""
    seen: dict[str, str] = {}
    for text in texts:
        if (first := seen.setdefault(loosely(text), text)) != text:
            tell(f"{column!r} has both {first[:40]!r} and {text[:40]!r}, which count as different.")
            return
