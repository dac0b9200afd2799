"""Chooses parameters by the patterns that users write."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from ortdata._excerpts import shorten
from ortdata._onnx.model import Model, all_nodes
from ortdata._onnx.parameters.names import is_made_up, source_names

Patterns = str | Iterable[str]
_NAMES_TO_SHOW = 12


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_TO_SHOW
    shown = ", ".join(shorten(repr(name), 150) for name in names[:_NAMES_TO_SHOW])
    return shown + (f" and {more} more" if more > 0 else "")


def as_patterns(what: str, patterns: Patterns) -> tuple[str, ...]:
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    listed = (patterns,) if is_one else tuple(patterns)
    if not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{what} is {patterns!r:.80}, but must be a list of names or patterns.")
    return tuple(map(str, listed))


class Matcher:
    """Matches patterns against the initializers' names and the source names of one model."""

    def __init__(self, model: Model, *, are_new: bool = False) -> None:
        self._model = model
        # The patterns that were stored with a model keep taking what they took.
        self.is_strict = are_new or not model.is_stored

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        return source_names(self._model)

    def title(self, name: str) -> str:
        """The source name, if there is one."""
        return self._sources.get(name, [name])[0]

    def matching(self, pattern: str, names: Sequence[str]) -> list[str]:
        """A pattern that fits no whole name may fit a module, or else the middle of a path."""
        if pattern in names:
            return [pattern]
        for globs in ([pattern], [f"{pattern}.*"], [f"*.{pattern}", f"*.{pattern}.*"]):
            if found := [name for name in names if self._fits(name, globs)]:
                return found
        return []

    def select(
        self,
        what: str,
        patterns: Patterns,
        usual: Sequence[str],
        *,
        failing: Sequence[str] = (),
        by_name: Collection[str] = (),
        start: Iterable[str] | None = None,
    ) -> set[str]:
        """Each pattern in turn adds to `start` from `usual`, and ``!pattern`` takes out again.

        Patterns that only take out begin with all of `usual`. One that matches none of those may
        match some of `failing`. `by_name` needs its exact name.
        """
        listed, exact = as_patterns(what, patterns), {*usual, *by_name}
        removes = [each.startswith("!") and each not in exact for each in listed]
        first = removes.index(False) if False in removes else 0
        steps = list(zip(listed, removes, strict=True))
        chosen = set((usual if listed and all(removes) else ()) if start is None else start)
        matched: set[str] = set()
        # Before the first pattern that adds there is nothing to take out, so those come last.
        for pattern, is_removal in steps[first:] + steps[:first]:
            glob = pattern[is_removal:]
            found = [glob] if glob in exact else self.matching(glob, usual)
            if not (found := found or self.matching(glob, failing)):
                titles = some_of([self.title(name) for name in usual])
                raise ValueError(f"{what} has {pattern!r:.200}, which matches none of {titles}.")
            matched.update(found)
            chosen = chosen.difference(found) if is_removal else chosen.union(found)
        adding = (each for each, is_removal in steps if not (is_removal or each in exact))
        inside = (name for each in adding for name in self._nameless_in(each, usual))
        missed = [name for name in inside if name not in chosen and name not in matched]
        if missed and self.is_strict:
            raise ValueError(
                f"{what} names a module that {some_of(missed)} may belong to, but the file has "
                "lost their source names. Add them as they are written here, or after a '!'."
            )
        return chosen

    def _nameless_in(self, pattern: str, names: Sequence[str]) -> list[str]:
        """The weights with no source name that are read between those of the module so named."""
        module, known = pattern.removesuffix(".*") + ".", set(names)
        read = (name for node in all_nodes(self._model.skeleton.graph.node) for name in node.input)
        ordered = [name for name in dict.fromkeys(read) if name in known]
        inside = [at for at, name in enumerate(ordered) if self.title(name).startswith(module)]
        between = ordered[inside[0] : inside[-1]] if inside else []
        return [name for name in between if is_made_up(self.title(name))]

    def _fits(self, name: str, globs: Sequence[str]) -> bool:
        names = (name, *self._sources.get(name, ()))
        return any(each == glob or fnmatchcase(each, glob) for each in names for glob in globs)
