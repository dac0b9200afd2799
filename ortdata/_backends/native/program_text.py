"""Writes a region's instructions as the text that the library reads. See docs/kernels.md."""

import struct
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np
from onnx import helper

from ortdata._backends.compilation import CompileOptions
from ortdata._backends.native.assembler import Instruction
from ortdata._backends.native.buffers import Buffer, Strided
from ortdata._backends.native.lengths import Lengths
from ortdata._ir import Dim, Size, Tensor, Unknown


class ProgramText:
    """`paging` names the inputs and outputs that move on from step to step within one call."""

    def __init__(self, region: int, lengths: Lengths, paging: Mapping[str, str]) -> None:
        self.inputs: dict[Tensor, int] = {}
        self.outputs: list[Tensor] = []
        self._region, self._lengths, self._paging = region, lengths, paging
        self._buffers: dict[Buffer, int] = {}
        self._table: dict[str, str] = {}
        self._lines: list[str] = []
        self._unknowns: dict[Unknown, str] = {}
        self._sizes: dict[Size, str] = {}

    def write(
        self, instructions: Sequence[Instruction], options: CompileOptions, starts: Tensor | None
    ) -> str:
        calls = []
        for source, same in groupby(instructions, lambda each: each.source):
            # An error in a length or in a call is put down to the comment that comes before it.
            self._lines.append(comment := f"#{source or ''}")
            calls.append(comment)
            for instruction in same:
                for check in instruction.checks:
                    self._length(check)
                if (marked := options.marked) is not None:
                    sizes = instruction.sizes
                    calls.append(self._call("mark", [len(marked), len(sizes), *sizes]))
                    marked.append(instruction)
                calls.append(self._call(instruction.kernel, instruction.arguments))
        if options.marked is not None:
            calls.append(self._call("mark", [-1, 0]))
        self._lines.append("#")
        buffers = [self._declaration(buffer) for buffer in self._buffers]
        first_rows = -1 if starts is None else self._port(starts)
        header = f"{len(self.inputs)} {options.threads} {options.grain} {first_rows}"
        sections = [header, len(self._table), *self._lines, len(buffers), *buffers, *calls]
        return "\n".join(map(str, sections))

    def _call(self, kernel: str, arguments: Sequence[Any]) -> str:
        return " ".join([kernel, *map(self._argument, arguments)])

    def _argument(self, value: Any) -> str:
        match value:
            case Strided():
                index = self._buffers.setdefault(value.buffer, len(self._buffers))
                axes = (n for pair in zip(value.shape, value.strides, strict=True) for n in pair)
                return " ".join(map(self._length, [index, value.offset, value.rank, *axes]))
            case None:
                return "-1"
            case str():
                return value
            case float():
                return str(*struct.unpack("q", struct.pack("d", value)))
            case np.dtype():
                return str(helper.np_dtype_to_tensor_dtype(value))
        return self._length(value)

    def _declaration(self, buffer: Buffer) -> str:
        role, port, paging = "scratch", 0, "fixed"
        if (tensor := buffer.tensor) is not None:
            paging = self._paging.get(tensor.name, paging)
            if buffer.writer == self._region:
                role, port = "output", len(self.outputs)
                self.outputs.append(tensor)
            else:
                role, port = "input", self._port(tensor)
        fields = [role, paging, port, buffer.dtype, len(buffer.shape), *buffer.shape]
        return " ".join(map(self._argument, fields))

    def _port(self, tensor: Tensor) -> int:
        return self.inputs.setdefault(tensor, len(self.inputs))

    def _length(self, dim: Dim) -> str:
        if not isinstance(dim, Size):
            return str(int(dim))
        if dim not in self._sizes:
            factors = [*map(self._unknown, dim.unknowns), *[str(dim.factor)] * (dim.factor != 1)]
            self._sizes[dim] = reduce(lambda a, b: self._entry(f"Mul {a} {b}"), factors)
        return self._sizes[dim]

    def _unknown(self, unknown: Unknown) -> str:
        for each in self._lengths.leading_to(unknown, self._unknowns):
            op, a, b = self._lengths.definition(each)
            first = self._port(a) if isinstance(a, Tensor) else self._length(a)
            self._unknowns[each] = self._entry(f"{op} {first} {self._length(b)}")
        return self._unknowns[unknown]

    def _entry(self, line: str) -> str:
        if line not in self._table:
            self._table[line] = f"${len(self._table)}"
            self._lines.append(line)
        return self._table[line]
