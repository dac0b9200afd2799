"""Stages in which a team of threads shares a row: softmax, cross-entropy and the norms."""

from collections.abc import Callable, Sequence
from typing import Any

from ortdata._backends.cuda.stages import THREADS, LaunchPart, blocks_for, literal, power_of_two
from ortdata._backends.native.buffers import Strided

# A thread's share of a row: the least, and the most that it holds in registers, `kMostHeld`.
_FEWEST, _MOST = 4, 16
# With so many elements a large GPU is busy, and small teams meet fewer barriers.
_MANY = 2**20


def by_rows(function: str, written: Sequence[int]) -> Callable[..., list[LaunchPart]]:
    """Calls a function of rows.cuh, which writes to the arguments at these places."""

    def stages(*arguments: Any) -> list[LaunchPart]:
        (rows, length), given = arguments[0].shape, []
        team = power_of_two(length / (_MOST if rows * length >= _MANY else _FEWEST))
        stage = LaunchPart(blocks_for(rows, THREADS // team))
        passes = 1 if length <= team * _MOST else 3
        for place, x in enumerate(arguments):
            if not isinstance(x, Strided):
                given.append(literal(x))
            elif place in written:
                given.append(stage.target(x))
            else:
                given.append(f"[&](int i) {{ return {stage.lookup(x, 'i', x.size * passes)}; }}")
        stage.lines = [f"{function}<{rows}, {length}, {team}>(block, {', '.join(given)});"]
        return [stage]

    return stages
