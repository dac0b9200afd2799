"""A stage is the CUDA code for one instruction, as a function of its block's number."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

import numpy as np

from ortdata._backends.native.buffers import Buffer, Strided

# As kThreads in teams.cuh.
THREADS = 256
_TYPES = {
    "bfloat16": "Bfloat16",
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "Int64",
}


@dataclass(eq=False)
class LaunchPart:
    """Its lines name each buffer by its place in `buffers`, as `p0` and so on."""

    blocks: int = 1
    lines: list[str] = field(default_factory=list)
    buffers: dict[Buffer, int] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)

    def pointer(self, view: Strided) -> str:
        name = f"p{self.buffers.setdefault(view.buffer, len(self.buffers))}"
        return f"({name} + {view.offset})" if view.offset else name

    def target(self, view: Strided) -> str:
        self.written.add(view.buffer)
        return self.pointer(view)

    def load(self, view: Strided, index: str) -> str:
        return f"{self.pointer(view)}[{offset(view, index)}]"

    def store(self, view: Strided, index: str, value: str) -> str:
        return f"{self.target(view)}[{offset(view, index)}] = {value};"

    def definition(self) -> str:
        """What follows the function's name."""
        pointers = (parameter(x, x in self.written, f"p{at}") for x, at in self.buffers.items())
        return "\n".join([f"({', '.join(['int block', *pointers])}) {{", *self.lines, "}"])


def parameter(buffer: Buffer, is_written: bool, name: str) -> str:
    return f"{'' if is_written else 'const '}{c_type(buffer.dtype)}* __restrict__ {name}"


def c_type(dtype: np.dtype) -> str:
    return _TYPES[dtype.name]


def literal(value: Any) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if isfinite(value):
        return repr(value)
    return {inf: "infinity()", -inf: "-infinity()"}.get(value, "not_a_number()")


def offset(view: Strided, index: str, axes: Sequence[int] | None = None) -> str:
    """Where an element lies, given its number in C order over these axes, or else all."""
    # Neighbouring axes that could be one are one, which spares a division.
    runs: list[tuple[Any, Any]] = []
    for axis in range(view.rank) if axes is None else axes:
        length, stride = view.shape[axis], view.strides[axis]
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
    return " + ".join(reversed(terms)) or "0"


def power_of_two(at_least: float, at_most: int = THREADS) -> int:
    size = 1
    while size < at_least and size < at_most:
        size *= 2
    return size


def blocks_for(items: int, in_a_block: int) -> int:
    return -(-items // in_a_block)
