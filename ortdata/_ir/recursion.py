"""Recursion over a graph of any depth."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_MAX_DEPTH = 32
# The results so far, by function and arguments, and the depth of the call that is running.
_RUN: ContextVar[tuple[dict[Hashable, Any], int]] = ContextVar("run")


class _TooDeepError(Exception):
    """Unwinds the stack, so that the call in its arguments can start on an empty one."""


def recursive(function: F) -> F:
    """Lets pure functions call each other deeper than Python's stack allows.

    Results are kept until the outermost call ends, so a node with many paths to it costs one call.
    A call may be abandoned and made again.
    """

    @wraps(function)
    def wrapper(*arguments: Hashable) -> Any:
        call = (function, *arguments)
        if (run := _RUN.get(None)) is not None:
            return _result(call, *run)
        known: dict[Hashable, Any] = {}
        pending = [call]
        while pending:
            try:
                _result(pending[-1], known, 0)
                pending.pop()
            except _TooDeepError as deferred:
                pending.append(deferred.args)
        return known[call]

    return cast(F, wrapper)


def _result(call: tuple[Any, ...], known: dict[Hashable, Any], depth: int) -> Any:
    if call not in known:
        if depth == _MAX_DEPTH:
            raise _TooDeepError(*call)
        token = _RUN.set((known, depth + 1))
        try:
            known[call] = call[0](*call[1:])
        finally:
            _RUN.reset(token)
    return known[call]
