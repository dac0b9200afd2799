"""One composite for the linear maps that act on each spatial axis by itself."""

from collections.abc import Callable, Sequence
from typing import Any

from ortdata._autodiff.rules.composite import differentiable
from ortdata._ir import Tensor


def resampled(
    x: Tensor, maps: Sequence[Sequence[Any]], expand: Callable[[Tensor], Tensor]
) -> Tensor:
    """`expand(x)`, which keeps the first two axes, and maps each other as one of these says.

    - "mean", and a window's five numbers;
    - "reflect", "edge" or "wrap", and the padding at the start;
    - "linear" or a way to round, the kind of coordinates, and the scale, or 0.0 for the lengths'.
    """
    settings = {"maps": [each for one in maps for each in one]}
    return differentiable("Resample", [x], settings, lambda x: [expand(x)])[0]
