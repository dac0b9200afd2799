"""Stages in which a team of threads shares a row, a sum, or an element of a small matmul."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ortdata._backends.cuda.stages import (
    THREADS,
    LaunchPart,
    blocks_for,
    c_type,
    literal,
    offset,
    power_of_two,
)
from ortdata._backends.native.buffers import Buffer, Strided

_WARP = 32
# About what a thread adds up by itself: at least, and at most while more blocks could help.
_FEWEST_TERMS, _MOST_TERMS = 4, 32
# So many keep a large GPU busy.
_ENOUGH_BLOCKS = 512


def by_rows(function: str, written: Sequence[int]) -> Callable[..., list[LaunchPart]]:
    """Calls a function of rows.cuh, which writes to the arguments at these places."""

    def stages(*arguments: Any) -> list[LaunchPart]:
        (rows, length), given = arguments[0].shape, []
        team = power_of_two(length / _FEWEST_TERMS)
        stage = LaunchPart(blocks_for(rows, THREADS // team))
        for place, x in enumerate(arguments):
            name = stage.target if place in written else stage.pointer
            given.append(name(x) if isinstance(x, Strided) else literal(x))
        stage.lines = [f"{function}<{rows}, {length}, {team}>(block, {', '.join(given)});"]
        return [stage]

    return stages


def summed(x: Strided, factor: Strided | None, result: Strided) -> list[LaunchPart]:
    """Over the axes where the result has a length of one."""
    order = x.memory_order()
    operands = [each.transposed(order) for each in (x, factor) if each is not None]
    return _reduction(operands, result.transposed(order))


def product(
    a: Strided,
    b: Strided,
    addend: Strided | None,
    result: Strided,
    _low: None,
    _up: None,
    _codes: None,
    alpha: float,
    beta: float,
    relu: bool,
    *_: bool,
) -> list[LaunchPart]:
    """A sum along one further axis, over which both operands are spread."""
    shape = (*result.shape, a.shape[-1])
    left = replace(a, shape=shape, strides=(*a.strides[:-1], 0, a.strides[-1]))
    right = replace(b, shape=shape, strides=(*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))

    def finish(stage: LaunchPart) -> list[str]:
        lines = [f"total *= T({literal(alpha)});"] * (alpha != 1)
        if addend is not None:
            lines.append(f"total += T({literal(beta)}) * {stage.load(addend, 'item')};")
        return lines + ["Relu(total, total);"] * relu

    result = replace(result, shape=(*result.shape, 1), strides=(*result.strides, 0))
    return _reduction([left, right], result, finish)


def _reduction(
    operands: Sequence[Strided],
    result: Strided,
    finish: Callable[[LaunchPart], list[str]] = lambda _: [],
) -> list[LaunchPart]:
    """The sum of the operands' products. A long one with few results is summed in parts first."""
    shape: Any = operands[0].shape
    kept = [axis for axis, length in enumerate(result.shape) if length != 1]
    along = [axis for axis in range(result.rank) if axis not in kept]
    items, length = (prod(shape[axis] for axis in axes) for axes in (kept, along))
    # Neighbouring threads must read neighbouring elements.
    across = bool(kept) and all(x.strides[kept[-1]] in (-1, 0, 1) for x in operands)
    if across:
        wanted = min(length / _FEWEST_TERMS, _ENOUGH_BLOCKS * THREADS / items)
        team = power_of_two(wanted, THREADS // power_of_two(items, _WARP))
    else:
        team = power_of_two(length / _FEWEST_TERMS)
    spare = _ENOUGH_BLOCKS // blocks_for(items, THREADS // team)
    parts = max(min(blocks_for(length, team * _MOST_TERMS), spare), 1)
    each = blocks_for(length, parts)
    stage = LaunchPart(blocks_for(items * parts, THREADS // team))
    terms = (
        f"{stage.pointer(x)}[{offset(x, 'item', kept)} + {offset(x, 'k', along)}]" for x in operands
    )
    skip = f"if ((k += team.item / {items} * {each}) >= {length}) return T(0); " * (parts > 1)
    stage.lines = [
        f"using T = {c_type(result.dtype)};",
        f"const Team<{items * parts}, {each}, {team}, {int(not across)}> team(block);",
        f"[[maybe_unused]] const int item = team.item % {items};",
        f"T total = team.sum<T>([&](int k) {{ {skip}return {' * '.join(terms)}; }});",
        "if (!team.is_leader()) return;",
    ]
    if parts == 1:
        stage.lines += [*finish(stage), stage.store(result, "item", "total")]
        return [stage]
    partial = Strided.whole(Buffer(result.dtype, (parts, *result.shape)))
    stage.lines.append(stage.store(partial, "team.item", "total"))
    result = replace(result, shape=(1, *result.shape), strides=(0, *result.strides))
    return [stage, *_reduction([partial], result, finish)]
