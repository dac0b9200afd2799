"""Stages in which each thread computes a few elements on its own."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ortdata._backends.cuda.stages import LaunchPart, c_type, literal
from ortdata._backends.native.buffers import Strided

# About the instructions of a chain's operation. One that is not here is a function such as Exp.
_COSTS = dict.fromkeys(("Add", "Sub", "Mul", "MulAdd", "Square", "Neg", "Abs", "Identity"), 1)
_COSTS |= dict.fromkeys(("Relu", "Max", "Min", "Where", "Equal", "Greater", "GreaterOrEqual"), 2)
_COSTS |= dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "DivByPowerOfTwo"), 3)
_COSTS |= {"RoundToBfloat16": 4, "Div": 10, "Sqrt": 10}
_FUNCTION = 40


def chain(dtype: Any, *arguments: Any) -> list[LaunchPart]:
    """A slot is a variable, and a step is a call with its operands and then its results."""
    words, stage = iter(arguments), LaunchPart()
    inputs, constants, outputs = (list(islice(words, next(words))) for _ in range(3))
    steps = list(_steps(list(words)[1:]))
    if all(x.shape == outputs[0].shape for x in inputs):
        order = outputs[0].memory_order()
        inputs, outputs = ([x.transposed(order) for x in each] for each in (inputs, outputs))
    values = [*(stage.load(view, "i") for view in inputs), *map(literal, constants)]
    slots = range(len(values), 1 + max(slot for _, *slots in steps for slot in slots))
    lines = [
        f"using T = {c_type(dtype)};",
        *(f"const T s{slot} = T({value});" for slot, value in enumerate(values)),
        f"T {', '.join(f's{slot}' for slot in slots)};",
        *(f"{op}({', '.join(f's{slot}' for slot in slots)});" for op, *slots in steps),
    ]
    stage.cost += sum(_COSTS.get(op, _FUNCTION) for op, *_ in steps)
    return stage.for_each(lines, {x: f"s{slot}" for slot, x in enumerate(outputs, len(values))})


def _steps(words: Sequence[Any]) -> Iterator[Sequence[Any]]:
    starts = [at for at, word in enumerate(words) if isinstance(word, str)]
    return (words[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))


def copy(source: Strided, target: Strided) -> list[LaunchPart]:
    stage, order = LaunchPart(), target.memory_order()
    return stage.for_each([], {target.transposed(order): stage.load(source.transposed(order), "i")})


def gather(table: Strided, indices: Strided, picked: Strided) -> list[LaunchPart]:
    stage, (_, count, width), length = LaunchPart(), picked.shape, table.shape[1]
    index = stage.lookup(indices, f"unsigned(i) / {width} % {count}", picked.size)
    # Only a step's own tables have a dynamic dimension, and the host has written their indices.
    if isinstance(length, int):
        index = f"unsigned(i) / {count * width} * {length} + within({index}, {length})"
    value = stage.lookup(table, f"({index}) * {width} + unsigned(i) % {width}", picked.size)
    return stage.for_each([], {picked: value})


def integers(result: Strided, counts_up: bool) -> list[LaunchPart]:
    assert counts_up
    return LaunchPart().for_each([], {result: "i"})
