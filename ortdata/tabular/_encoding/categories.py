"""Categories as people type them: in another letter case, with stray spaces, or as ``1.0``."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ortdata._ir import Tensor
from ortdata.data import NA_WORDS, loosely
from ortdata.tabular._encoding import strings
from ortdata.tabular._wording import Tell

_SPACES = re.compile(f"[ {strings.BLANKS}]+")
_WHOLE = re.compile(r"(-?)0*([0-9]+)(?:\.0+)?")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
# What the runtime makes of Python's and pandas' missing values, when it is fed them as objects.
PRINTED_GAPS = ("nan", "None", "<NA>", "NaT")
_UNSEEN = -1


def tidy(text: str) -> str:
    """What `strings.tidied` does in the model."""
    return _SPACES.sub(" ", text).strip(" ")


def canonical(text: str) -> str:
    """The spelling under which training counts a text."""
    return unicodedata.normalize("NFC", tidy(text))


class Codebook:
    """The spellings that lead to each category's code, which is its place in the list.

    A text is looked up as it is, and then with A to Z in lower case among the other spellings
    that belong to just one category. The category ``""`` is a gap.
    """

    def __init__(self, categories: Sequence[str], missing: Iterable[str] | None) -> None:
        self.categories = categories
        gap = categories.index("") if "" in categories else _UNSEEN
        gaps = NA_WORDS if missing is None else map(tidy, missing)
        self._exact = dict.fromkeys(("", *PRINTED_GAPS), gap)
        owners = defaultdict(set)
        for code, category in enumerate(categories):
            self._exact |= dict.fromkeys([category, unicodedata.normalize("NFD", category)], code)
            for spelling in _spellings(category):
                owners[spelling.translate(_LOWER)].add(code)
        self._loose = {text.translate(_LOWER): gap for text in ("", *sorted(gaps))}
        self._loose |= {
            t: min(codes) if len(codes) == 1 else _UNSEEN for t, codes in owners.items()
        }

    def codes(self, tidied: Tensor, lowered: Tensor) -> Tensor:
        """Each text's code, or -1."""
        absent = _UNSEEN - 1
        exact = strings.looked_up(tidied, self._exact, absent)
        return exact.equals(absent).where(strings.looked_up(lowered, self._loose), exact)

    def category(self, text: str) -> str | None:
        """What `codes` takes a text for, or None if it is unseen."""
        text = tidy(text)
        code = self._exact.get(text, self._loose.get(text.translate(_LOWER), _UNSEEN))
        return None if code == _UNSEEN else self.categories[code]


def _spellings(category: str) -> Iterator[str]:
    """The model can fold only A to Z, so other letters' cases are listed."""
    if whole := _WHOLE.fullmatch(category):
        yield from (whole[1] + whole[2] + ending for ending in ("", ".0", ".00", ",0"))
    for spaced in (category, tidy(category.replace("_", " ")), category.replace(" ", "_")):
        cases = (spaced.lower(), spaced.upper(), spaced.title(), spaced.capitalize())
        for cased in (spaced, spaced.casefold(), *cases):
            yield from (cased, unicodedata.normalize("NFD", cased), cased.translate(_FULL_WIDTH))


def lookalikes(texts: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[loosely(text)].append(text)
    return groups


def tell_of_lookalikes(column: str, texts: Iterable[str], tell: Tell) -> None:
    """Training never merges them, since genotypes and grades may differ in nothing else."""
    if group := next((group for group in lookalikes(texts).values() if len(group) > 1), None):
        first, second = (text[:40] for text in group[:2])
        tell(f"{column!r} has both {first!r} and {second!r}, which count as different.")
