"""Lets a pass build a node with a gradient of its own again, on other tensors."""

from collections.abc import Callable, Iterable
from functools import wraps
from itertools import takewhile
from typing import Any, ParamSpec

from ortdata._ir.tensor import Local, Tensor

P = ParamSpec("P")
Build = Callable[P, Tensor]


def local(
    mixed: Callable[..., Iterable[int]] = lambda *_, **__: (),
) -> Callable[[Build[P]], Build[P]]:
    """Marks a function whose result, an alias or a composite, is computed position by position.

    Its leading arguments are tensors that broadcast, except along the axes that `mixed` gives for
    the same arguments.
    """

    def decorate(build: Build[P]) -> Build[P]:
        @wraps(build)
        def marking(*args: P.args, **settings: P.kwargs) -> Tensor:
            y, rest = build(*args, **settings), list[Any](args)
            operands = [rest.pop(0) for _ in takewhile(lambda x: isinstance(x, Tensor), args)]
            assert y.node is not None
            axes = {axis % y.rank for axis in mixed(*args, **settings)}
            y.node.local = Local(operands, axes, lambda *given: marking(*given, *rest, **settings))
            return y

        return marking

    return decorate
