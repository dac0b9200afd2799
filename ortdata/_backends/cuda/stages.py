"""A stage is the CUDA code for one instruction, as a function of its block's number."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any, NamedTuple

import numpy as np

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Buffer, Strided
from ortdata._ir import typical

# As kThreads in teams.cuh.
THREADS = 256
# Kernels count elements in 32 bits, and a last block runs past the end.
MAX_ELEMENTS = 2**30
# From this size on, one element a thread would make more blocks than a large GPU runs at once.
_LARGE, _EACH_IF_LARGE = 2**18, 4
_TYPES = {
    "bfloat16": "Bfloat16",
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "Int64",
}

# Variables of the code. Each counts through its axes in C order, and a lone name through all.
Index = str | Mapping[str, Sequence[int]]


class Bound(NamedTuple):
    """An element exists where this view's offset, a coordinate, is from 0 up to `length`."""

    coordinate: Strided
    length: Any


class Formula(NamedTuple):
    """How a stage computes element `i` of the one buffer that it writes."""

    lines: Sequence[str]
    value: str
    result: Buffer


@dataclass(eq=False)
class LaunchPart:
    """Its lines name each buffer by its place in `buffers`, as `p0` and so on."""

    blocks: int = 1
    lines: list[str] = field(default_factory=list)
    buffers: dict[Buffer, int] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)
    # The floats of its block's memory, `shared`, that it needs.
    shared: int = 0
    # How many elements of each buffer it reads, and about the instructions for one result.
    loads: Counter[Buffer] = field(default_factory=Counter)
    cost: float = 0
    formula: Formula | None = None
    # The buffers that it computes as it reads them, and the highest cost that it takes for that.
    inlined: dict[Buffer, "LaunchPart"] = field(default_factory=dict)
    affords: float = 400

    def load(
        self, view: Strided, index: Index, bounds: Sequence[Bound] = (), count: Any = None
    ) -> str:
        """Zero out of bounds. It is read `count` times, or else once for each of the view's."""
        self.loads[view.buffer] += count or int(typical(view.size))
        text = f"{self._name(view)}[{offset(view, index)}]"
        if bounds:
            zero = f"{c_type(view.dtype)}(0)"
            text = f"({within(bounds, index)} ? {text} : {zero})"
        self.cost += 4 + 3 * sum(map(text.count, "/%<"))
        return text

    def lookup(self, view: Strided, position: str, count: Any) -> str:
        """The element of a dense view at this position."""
        self.loads[view.buffer] += count
        self.cost += 4 + 3 * sum(map(position.count, "/%"))
        return f"{self._name(view)}[{view.offset} + {position}]"

    def target(self, view: Strided) -> str:
        self.written.add(view.buffer)
        return f"({self._name(view)} + {view.offset})"

    def store(self, view: Strided, index: Index, value: str) -> str:
        self.written.add(view.buffer)
        return f"{self._name(view)}[{offset(view, index)}] = {value};"

    def for_each(self, lines: Sequence[str], results: Mapping[Strided, str]) -> list["LaunchPart"]:
        """Make it the stage in which each thread computes a few elements `i` on its own."""
        (first, value), *others = results.items()
        if not others and first.is_whole:
            self.formula = Formula(lines, value, first.buffer)
        each = _EACH_IF_LARGE if typical(first.size) >= _LARGE else 1
        stores = [self.store(view, "i", value) for view, value in results.items()]
        self.blocks = blocks_for(first.size, THREADS * each)
        self.lines = [f"each_element<{first.size}, {each}>(block, [&](int i) {{"]
        self.lines += [*lines, *stores, "});"]
        return [self]

    @property
    def inputs(self) -> list[Buffer]:
        """What it reads from memory."""
        read = (x for x in self.buffers if x not in self.written)
        parts = (self.inlined[x].inputs if x in self.inlined else [x] for x in read)
        return list(dict.fromkeys(x for part in parts for x in part))

    @property
    def arguments(self) -> list[Buffer]:
        return [*self.inputs, *(x for x in self.buffers if x in self.written)]

    def definition(self) -> str:
        """What follows the function's name."""
        names = {x: f"a{at}" for at, x in enumerate(self.arguments)}
        pointers = [parameter(x, x in self.written, name) for x, name in names.items()]
        head = f"({', '.join(['int block', 'float* shared', *pointers])}) {{"
        return "\n".join([head, *self._declarations(names), *self.lines, "}"])

    def _declarations(
        self, names: Mapping[Buffer, str], unwritten: Buffer | None = None
    ) -> list[str]:
        lines = []
        for x, at in self.buffers.items():
            if (inner := self.inlined.get(x)) and (formula := inner.formula):
                lines.append(f"const auto p{at} = computed([=](int i) -> {c_type(x.dtype)} {{")
                lines += [*inner._declarations(names, x), *formula.lines]
                lines += [f"return {formula.value};", "});"]
            elif x is not unwritten:
                lines.append(f"const auto p{at} = {names[x]};")
        return lines

    def _name(self, view: Strided) -> str:
        return f"p{self.buffers.setdefault(view.buffer, len(self.buffers))}"


def emit(assembler: Assembler, stages: Sequence[LaunchPart]) -> None:
    """For a lowering that only CUDA has, and that writes its stages itself."""
    assembler.call("stages", stages, *(Strided.whole(x) for each in stages for x in each.buffers))


def parameter(buffer: Buffer, is_written: bool, name: str) -> str:
    return f"{'' if is_written else 'const '}{c_type(buffer.dtype)}* __restrict__ {name}"


def c_type(dtype: np.dtype) -> str:
    return _TYPES[dtype.name]


def computed_in(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype


def literal(value: Any) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if isfinite(value):
        return repr(value)
    return {inf: "infinity()", -inf: "-infinity()"}.get(value, "not_a_number()")


def within(bounds: Sequence[Bound], index: Index) -> str:
    tests = (f"unsigned({offset(x.coordinate, index)}) < {x.length}" for x in bounds)
    return " && ".join(tests) or "true"


def offset(view: Strided, index: Index) -> str:
    """Where an element lies in its buffer."""
    axes = {index: range(view.rank)} if isinstance(index, str) else index
    terms = [term for each in axes.items() for term in _terms(view, *each)]
    return " + ".join([*[str(view.offset)] * bool(view.offset), *terms]) or "0"


def _terms(view: Strided, index: str, axes: Sequence[int]) -> list[str]:
    # Neighbouring axes that could be one are one, which spares a division.
    runs: list[tuple[Any, Any]] = []
    for length, stride in ((view.shape[axis], view.strides[axis]) for axis in axes):
        if runs and runs[-1][1] == length * stride:
            runs[-1] = runs[-1][0] * length, stride
        elif length != 1:
            runs.append((length, stride))
    terms, inner = [], 1
    for place, (length, stride) in reversed(list(enumerate(runs))):
        term = f"unsigned({index})" + f" / {inner}" * (inner != 1) + f" % {length}" * (place != 0)
        if stride:
            term = index if len(runs) == 1 else f"int({term})"
            terms.append(term + f" * {stride}" * (stride != 1))
        inner *= length
    return terms[::-1]


def power_of_two(at_least: float, at_most: int = THREADS) -> int:
    size = 1
    while size < at_least and size < at_most:
        size *= 2
    return size


def blocks_for(items: Any, in_a_block: int) -> int:
    return -(-items // in_a_block)
