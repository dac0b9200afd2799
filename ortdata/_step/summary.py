"""A table of a model's parameters by layer, for people to read."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from html import escape
from math import prod
from typing import NamedTuple, Self

from ortdata._onnx.model import Model, all_nodes
from ortdata._onnx.parameters import Matcher, is_made_up, some_of
from ortdata._step.objective import quantized_weights, reached_weights

_HEADER = ("parameter", "shape", "count", "trains", "initializer")
_COUNT = _HEADER.index("count")


class _Entry(NamedTuple):
    parameter: str
    shape: str
    size: int
    trains: bool
    # Where the file's name for it is another.
    initializer: str


class Summary(str):
    """Text that shows as itself at a prompt, and as a table in a notebook."""

    _html: str

    @classmethod
    def of(cls, model: Model, parameters: Sequence[str], trainable: Collection[str]) -> Self:
        entries = _entries(model, parameters, set(trainable))
        rows = [_HEADER, *map(_row, entries)]
        total, trained = sum(e.size for e in entries), sum(e.size for e in entries if e.trains)
        footer = f"{trained:,} of {total:,} values train ({trained / max(total, 1):.1%})."
        notes = [footer, *_reasons(model, reached_weights(model, model.outputs), set(trainable))]
        summary = cls("\n".join([*aligned(rows, [_COUNT]), *notes]))
        summary._html = _as_html(rows, notes)
        return summary

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """As plain text, so that a pickle names no private class."""
        return str, (str(self),)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _reasons(model: Model, reached: Sequence[str], trainable: set[str]) -> list[str]:
    """Lines on the arrays that are left fixed by default, and on those that train in doubt."""
    numbers = (name for name in reached if model.weights[name].size == 1 and name not in trainable)
    literals = [
        n
        for n in numbers
        if not model.is_parameter(n) and (is_made_up(n) or n not in model.guesses)
    ]
    explained = [name for name in reached if name in model.guesses and name not in literals]
    lines = [
        f"  {name} {'trains' if name in trainable else 'is fixed'}: it {model.guesses[name]}"
        for name in sorted(explained, key=trainable.__contains__)
        # Where the user chose otherwise, the default's reason says nothing.
        if (name in trainable) == (model.is_parameter(name) and name not in model.frozen)
    ]
    if literals:
        lines.append(f"  Fixed as the literals of formulas: {some_of(literals)}")
    return lines and [
        "ONNX does not mark parameters. Change these defaults with `trainable`:",
        *lines,
    ]


def _entries(model: Model, parameters: Sequence[str], trainable: set[str]) -> list[_Entry]:
    """A layer's parameters together, and the layers in the order in which the data meets them."""
    matcher, packed = Matcher(model), quantized_weights(model)
    nodes = (node for node in all_nodes(model.skeleton.graph.node) if node.op_type != "Identity")
    read = (name for node in nodes for name in node.input)
    listed = dict.fromkeys([*parameters, *packed])
    layers: dict[str, list[_Entry]] = defaultdict(list)
    for name in dict.fromkeys([*filter(listed.__contains__, read), *listed]):
        title, shape = matcher.title(name), packed.get(name, model.weights[name].shape)
        text = f"[{', '.join(map(str, shape))}]" + " quantized" * (name in packed)
        entry = _Entry(title, text, prod(shape), name in trainable, name * (name != title))
        layers[re.sub(r"(\.lora_[AB])?\.[^.]*$", "", title)].append(entry)
    return [entry for entries in layers.values() for entry in entries]


def _row(entry: _Entry) -> tuple[str, ...]:
    trains = "yes" if entry.trains else "no"
    return entry.parameter, entry.shape, f"{entry.size:,}", trains, entry.initializer


def aligned(rows: Sequence[Sequence[str]], numbers: Collection[int]) -> list[str]:
    """The lines of a table, with the columns of numbers aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if index in numbers else str.ljust for index in range(len(widths))]
    return [
        "  ".join(
            pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _as_html(rows: Sequence[tuple[str, ...]], notes: Sequence[str]) -> str:
    lines = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return f"<table>{''.join(lines)}</table><p>{'<br>'.join(map(escape, notes))}</p>"
