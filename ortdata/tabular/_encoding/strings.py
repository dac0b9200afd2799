"""Operations on tensors of text, from the few string operators that ONNX has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortdata._ir import ML_DOMAIN, Tensor

TEXT, _INT = np.dtype(object), np.dtype(np.int64)
_ML_OPSET = 2
# A graph has no loop over a text, so `replaced` reaches this many pieces. It is a power of two.
_PIECES = 8
BLANKS = "\t\r\n\N{NO-BREAK SPACE}"


def distinct(columns: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The columns' distinct texts, and each cell's place among them. String operators are slow."""
    graph, rows = columns[0].graph, columns[0].shape[0]
    # StringNormalizer refuses an empty vector, so there is always one more text.
    parts = [*columns, graph.constant(["."], TEXT)]
    (cells,) = graph.add_node("Concat", parts, {"axis": 0}, [[None]])
    types = [(TEXT, [None]), (_INT, [None]), (_INT, cells.shape)]
    texts, _, places = graph.add_node("Unique", [cells], {}, types=types)
    by_column = places.slice(0, 0, -1).reshape([len(columns), rows])
    return texts, [by_column.op("Gather", graph.constant(n, _INT)) for n in range(len(columns))]


def joined(left: Tensor | str, right: Tensor | str) -> Tensor:
    like = next(x for x in (left, right) if isinstance(x, Tensor))
    parts = [_tensor(like, x) for x in (left, right)]
    return like.graph.add_node("StringConcat", parts, {}, types=[(TEXT, like.shape)])[0]


def either(condition: Tensor, if_true: Tensor | str, if_false: Tensor | str) -> Tensor:
    parts = [condition, _tensor(condition, if_true), _tensor(condition, if_false)]
    return condition.graph.add_node("Where", parts, {}, types=[(TEXT, condition.shape)])[0]


def matches(texts: Tensor, pattern: str) -> Tensor:
    types = [(np.dtype(bool), texts.shape)]
    return texts.graph.add_node("RegexFullMatch", [texts], {"pattern": pattern}, types=types)[0]


def lowered(texts: Tensor) -> Tensor:
    """With A to Z in lower case. Only this locale is on every system."""
    settings = {"case_change_action": "LOWER", "locale": "C"}
    return texts.graph.add_node("StringNormalizer", [texts], settings, [texts.shape])[0]


def looked_up(texts: Tensor, table: Mapping[str, int], default: int = -1) -> Tensor:
    texts.graph.opsets[ML_DOMAIN] = _ML_OPSET
    settings = {"keys_strings": list(table), "values_int64s": list(table.values())}
    (values,) = texts.graph.add_node(
        "LabelEncoder",
        [texts],
        settings | {"default_int64": default},
        types=[(_INT, texts.shape)],
        domain=ML_DOMAIN,
    )
    return values


def pieces(texts: Tensor, delimiter: str, count: int) -> list[Tensor]:
    """The first pieces of each text; those that it lacks are empty. The last holds the rest."""
    matrix = _split(texts, delimiter, count)
    return [_columns(matrix, index) for index in range(count)]


def words(texts: Tensor, count: int) -> list[Tensor]:
    """The first words of each text, with "0" for those that it lacks."""
    return pieces(joined(texts, " 0" * (count + 1)), "", count + 1)[:count]


def replaced(texts: Tensor, marks: str) -> Tensor:
    """With a space for each of these characters, and some more spaces at the end."""
    for mark in marks:
        texts = _spaced(_split(texts, mark, _PIECES))
    return texts


def tidied(texts: Tensor) -> Tensor:
    """With one space between words, and none around them."""
    return _columns(_split(_spaced(_split(replaced(texts, BLANKS), "", _PIECES)), "", 1), 0)


def integers(texts: Tensor) -> Tensor:
    """The texts' leading digits, of which there must be few, with 0 for none."""
    return joined("0", texts).cast(_INT)


def _split(texts: Tensor, delimiter: str, count: int) -> Tensor:
    """A matrix with `count` columns. With no delimiter, any run of spaces divides."""
    graph, rows = texts.graph, texts.shape[0]
    # The operator's result is as wide as its longest row, so a full one goes last.
    full = graph.constant([(delimiter or " ").join("x" * count)], TEXT)
    (longer,) = graph.add_node("Concat", [texts, full], {"axis": 0}, [[None]])
    settings = {"delimiter": delimiter or None, "maxsplit": count - 1}
    types: list[Any] = [(TEXT, [None, count]), (_INT, [None])]
    matrix, _ = graph.add_node("StringSplit", [longer], settings, types=types)
    bounds = [graph.ints([0]), graph.ints([-1])]
    return graph.add_node("Slice", [matrix, *bounds], {}, [[rows, count]])[0]


def _spaced(matrix: Tensor) -> Tensor:
    """Each row's pieces in one text, with a space after each."""
    matrix, count = joined(matrix, " "), _PIECES
    while count > 1:
        matrix = joined(*(_columns(matrix, range(first, count, 2)) for first in (0, 1)))
        count //= 2
    return _columns(matrix, 0)


def _columns(matrix: Tensor, which: int | range) -> Tensor:
    graph, rows = matrix.graph, matrix.shape[0]
    shape = [rows] if isinstance(which, int) else [rows, len(which)]
    return graph.add_node("Gather", [matrix, graph.constant(which, _INT)], {"axis": 1}, [shape])[0]


def _tensor(like: Tensor, text: Tensor | str) -> Tensor:
    return like.graph.constant(text, TEXT) if isinstance(text, str) else text
