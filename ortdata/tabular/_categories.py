"""Categories as people type them: in another letter case, or not known to the model at all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from ortdata.data import loosely
from ortdata.tabular._card import Card
from ortdata.tabular._notes import counted, note


def note_lookalikes(column: str, texts: Iterable[str]) -> None:
    """Training never merges them, since genotypes and grades may differ in nothing else."""
    if group := next((group for group in _lookalikes(texts).values() if len(group) > 1), None):
        note(f"{column!r} has both {group[0]!r} and {group[1]!r}, which count as different.")


class Vocabulary:
    """The categories that a model has learnt, and a count of the others that it meets."""

    def __init__(self, model: onnx.ModelProto, card: Card) -> None:
        self._known = {
            card.inputs[node.input[0]][0]: {text.decode() for text in attribute.strings}
            for node in model.graph.node
            if node.op_type == "LabelEncoder" and node.input[0] in card.inputs
            for attribute in node.attribute
            if attribute.name == "keys_strings"
        }
        self._alike = {column: _lookalikes(known) for column, known in self._known.items()}
        # By column, and by whether a learnt category was taken in the text's place.
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._firsts: dict[tuple[str, bool], tuple[str, str]] = {}

    def matched(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An unknown text becomes a learnt category if it looks like just one."""
        matched = dict(values)
        for column, known in self._known.items():
            texts = values[column].tolist()
            unknown = Counter(text for text in texts if text and text not in known)
            taken = {text: self._taken(column, text, count) for text, count in unknown.items()}
            matched[column] = np.array([taken.get(text, text) for text in texts], object)
        return matched

    def report(self) -> None:
        for (column, is_matched), (text, taken) in self._firsts.items():
            what = (
                f"another spelling of a category, such as {text[:40]!r} for {taken[:40]!r}"
                if is_matched
                else f"a category that the model has not learnt, such as {text[:40]!r}"
            )
            note(f"{column!r} has {what}, in {counted(self._counts[column, is_matched], 'row')}.")

    def _taken(self, column: str, text: str, count: int) -> str:
        alike = self._alike[column].get(loosely(text), [])
        taken = alike[0] if len(alike) == 1 else text
        self._counts[column, taken != text] += count
        self._firsts.setdefault((column, taken != text), (text, taken))
        return taken


def _lookalikes(texts: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[loosely(text)].append(text)
    return groups
