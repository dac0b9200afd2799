"""Einsum, as transposes and matmuls."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Dim, ShapeError, Tensor, product

# A letter, or for an axis within an ellipsis, its place from the end.
Label = str | int


@dataclass(frozen=True)
class _Labelled:
    tensor: Tensor
    labels: list[Label]

    def lengths(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        order = [self.labels.index(label) for label in labels]
        return self.tensor.transpose(*order) if order else self.tensor

    def summed_to(self, wanted: Collection[Label]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Labelled(self.tensor.sum(axes), [label for label in self.labels if label in wanted])


@lowering("Einsum")
def _einsum(call: Call) -> list[Tensor]:
    given, arrow, result = call["equation"].replace(" ", "").partition("->")
    texts = given.split(",")
    if len(texts) != len(call.inputs):
        raise ShapeError(f"Einsum {call['equation']!r} does not fit {len(call.inputs)} inputs.")
    terms = [_read(x, text) for x, text in zip(call.inputs, texts, strict=True)]
    if not arrow:
        once = (letter for letter, n in Counter(given).items() if n == 1 and letter.isalpha())
        result = "..." + "".join(sorted(once))
    unnamed = {label for term in terms for label in term.labels if isinstance(label, int)}
    output = _labels(result, len(unnamed))
    term, *rest = terms
    while rest:
        other, *rest = rest
        term = _contract(term, other, {*output, *(label for t in rest for label in t.labels)})
    return [term.summed_to(output).arranged(output)]


def _labels(text: str, unnamed: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


def _read(x: Tensor, text: str) -> _Labelled:
    """The operand with one axis for each label: a label that repeats takes the diagonal."""
    labels = _labels(text, x.rank - len(text.replace("...", "")))
    if len(labels) != x.rank:
        raise ShapeError(f"Einsum's term {text!r} does not fit shape {x.shape}.")
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            x = x.masked(_positions(x, first).equals(_positions(x, axis))).sum(axis)
    return _Labelled(x, list(dict.fromkeys(labels)))


def _positions(x: Tensor, axis: int) -> Tensor:
    return x.graph.arange(x.shape[axis]).unsqueeze(*range(1, x.rank - axis))


def _contract(a: _Labelled, b: _Labelled, wanted: set[Label]) -> _Labelled:
    # An axis of one element broadcasts, so it is no part of a contraction.
    a, b = (t.summed_to(wanted | {n for n in t.labels if t.lengths([n]) != [1]}) for t in (a, b))
    a, b = a.summed_to(wanted | set(b.labels)), b.summed_to(wanted | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [n for n in shared if n in wanted], [n for n in shared if n not in wanted]
    rows, columns = ([label for label in t.labels if label not in shared] for t in (a, b))
    result = _as_matrices(a, batch, rows, inner) @ _as_matrices(b, batch, inner, columns)
    shape = [*result.shape[:-2], *a.lengths(rows), *b.lengths(columns)]
    return _Labelled(result.reshape(shape), batch + rows + columns)


def _as_matrices(term: _Labelled, batch: list[Label], *sides: list[Label]) -> Tensor:
    shape = [*term.lengths(batch), *(product(term.lengths(side)) for side in sides)]
    return term.arranged([*batch, *sides[0], *sides[1]]).reshape(shape)
