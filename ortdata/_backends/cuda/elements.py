"""Stages in which each thread computes a few elements on its own."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ortdata._backends.cuda.stages import THREADS, LaunchPart, blocks_for, c_type, literal
from ortdata._backends.native.buffers import Strided

# From this size on, one element a thread would make more blocks than a large GPU runs at once.
_LARGE, _EACH_IF_LARGE = 2**18, 4


def chain(dtype: Any, *arguments: Any) -> list[LaunchPart]:
    """A slot is a variable, and a step is a call with its operands and then its results."""
    words, stage = iter(arguments), LaunchPart()
    inputs, constants, outputs = (list(islice(words, next(words))) for _ in range(3))
    steps = list(_steps(list(words)[1:]))
    values = [*(stage.load(view, "i") for view in inputs), *map(literal, constants)]
    slots = range(len(values), 1 + max(slot for _, *slots in steps for slot in slots))
    lines = [
        f"using T = {c_type(dtype)};",
        *(f"const T s{slot} = T({value});" for slot, value in enumerate(values)),
        f"T {', '.join(f's{slot}' for slot in slots)};",
        *(f"{op}({', '.join(f's{slot}' for slot in slots)});" for op, *slots in steps),
        *(stage.store(view, "i", f"s{slot}") for slot, view in enumerate(outputs, len(values))),
    ]
    return _for_each(stage, outputs[0].size, lines)


def _steps(words: Sequence[Any]) -> Iterator[Sequence[Any]]:
    starts = [at for at, word in enumerate(words) if isinstance(word, str)]
    return (words[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))


def copy(source: Strided, target: Strided) -> list[LaunchPart]:
    stage, order = LaunchPart(), target.memory_order()
    value = stage.load(source.transposed(order), "i")
    return _for_each(stage, target.size, [stage.store(target.transposed(order), "i", value)])


def gather(table: Strided, indices: Strided, picked: Strided) -> list[LaunchPart]:
    stage, (_, count, width), length = LaunchPart(), picked.shape, table.shape[1]
    index = f"{stage.pointer(indices)}[i / {width} % {count}]"
    # Only a step's own tables have a dynamic dimension, and the host has written their indices.
    if isinstance(length, int):
        index = f"i / {count * width} * {length} + within({index}, {length})"
    value = f"{stage.pointer(table)}[({index}) * {width} + i % {width}]"
    return _for_each(stage, picked.size, [stage.store(picked, "i", value)])


def integers(result: Strided, counts_up: bool) -> list[LaunchPart]:
    stage = LaunchPart()
    assert counts_up
    return _for_each(stage, result.size, [stage.store(result, "i", "i")])


def _for_each(stage: LaunchPart, size: Any, lines: list[str]) -> list[LaunchPart]:
    each = _EACH_IF_LARGE if size >= _LARGE else 1
    stage.blocks = blocks_for(size, THREADS * each)
    stage.lines = [f"each_element<{size}, {each}>(block, [&](int i) {{", *lines, "});"]
    return [stage]
