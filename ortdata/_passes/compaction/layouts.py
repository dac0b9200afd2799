"""Where the positions of a batch, its rows times its steps, lie among a tensor's axes.

Exporters fold positions into other axes, as in (rows * heads, steps, depth). So each axis is a
product of factors, and a factor counts either positions or features.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ortdata._ir import Dim, Shape, divides, product


class Factor(NamedTuple):
    size: Dim
    # How far the position moves with each step along it, or None if it counts features.
    stride: Dim | None = None


@dataclass(frozen=True)
class PositionLayout:
    """The factors of each axis, the outermost first."""

    axes: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, axes: Iterable[Iterable[Factor]]) -> Self:
        return cls(tuple(map(_merged, axes)))

    @classmethod
    def along(cls, shape: Shape, position_axes: Sequence[int]) -> Self:
        """Positions are numbered along these axes, the outermost first."""
        sizes = [shape[axis] for axis in position_axes]
        strides = {axis: product(sizes[at + 1 :]) for at, axis in enumerate(position_axes)}
        return cls.of([Factor(size, strides.get(axis))] for axis, size in enumerate(shape))

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def positions(self) -> Dim:
        """How many it holds. An operand that is broadcast holds fewer than the batch has."""
        return product([each.size for each in self.factors if each.stride is not None])

    @property
    def features(self) -> list[Dim]:
        """The shape of one position's elements."""
        return [product([f.size for f in axis if f.stride is None]) for axis in self.axes]

    @property
    def position_axes(self) -> list[int]:
        return [axis for axis in range(len(self.axes)) if self.has_positions(axis)]

    def is_pure(self, axis: int) -> bool:
        """Whether the axis counts positions alone."""
        return self.has_positions(axis) and self.features[axis] == 1

    def has_positions(self, axis: int) -> bool:
        return any(each.stride is not None for each in self.axes[axis])

    def transposed(self, order: Sequence[int]) -> Self:
        return type(self)(tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Shape) -> Self | None:
        """None if an axis would end inside a factor."""
        left, axes = list(_merged(self.factors)), []
        for size in reversed(shape):
            axis: list[Factor] = []
            while size != 1:
                if not left:
                    return None
                last = left.pop()
                if divides(last.size, size):
                    axis.insert(0, last)
                    size = size // last.size
                elif divides(size, last.size):
                    left.append(Factor(last.size // size, last.stride and last.stride * size))
                    axis.insert(0, Factor(size, last.stride))
                    size = 1
                else:
                    return None
            axes.append(axis)
        return None if left else self.of(reversed(axes))

    def of_operand(self, shape: Shape, carried: Mapping[int, int]) -> Self | None:
        """That of an operand whose axes are carried to these, where they may broadcast."""
        axes = list[Sequence[Factor]]()
        for axis, size in enumerate(shape):
            if size == 1 or axis not in carried or not self.has_positions(carried[axis]):
                axes.append([Factor(size)])
            elif size == product([each.size for each in self.axes[carried[axis]]]):
                axes.append(self.axes[carried[axis]])
            else:
                return None
        return self.of(axes)


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    result: list[Factor] = []
    for size, stride in factors:
        if result and size != 1 and result[-1].stride == (stride and stride * size):
            size = size * result.pop().size
        if size != 1:
            result.append(Factor(size, stride))
    return tuple(result)
