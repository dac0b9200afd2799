"""Tells a weight that PyTorch's modules share from equal ones, where only their paths are known."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

import numpy as np
import onnx

from ortdata._onnx.parameters.names import module_of
from ortdata._onnx.parameters.values import is_fresh

ModulePath = tuple[str, ...]
# For the place where each is read, a parameter's name and values.
_Contents = dict[tuple[ModulePath, str, int], tuple[Hashable, np.ndarray]]
_LATER_CALL = re.compile(r"_\d+$")


class Modules:
    """`parameter_at` names the parameter at a node's input, where the file records it."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        weights: Mapping[str, np.ndarray],
        parameter_at: Callable[[onnx.NodeProto, int], Hashable],
    ) -> None:
        self._graph, self._weights, self._parameter_at = graph, weights, parameter_at
        # Not a cached method, whose cycle would keep the weights until a collection.
        self._are_copies: dict[tuple[ModulePath, ModulePath], bool] = {}

    def path(self, node: onnx.NodeProto) -> ModulePath:
        """TorchScript numbers a module's later calls, and those have the path of its first."""
        path, written = ModulePath(), _written_path(node)
        for end, part in enumerate(written, 1):
            first = (*path, _LATER_CALL.sub("", part))
            is_call = first[-1] != part and node.name.startswith("/") and first in self._contents
            is_call = is_call and self._own(first) == self._own(written[:end])
            path = first if is_call else (*path, part)
        return path

    def share(self, a: ModulePath, b: ModulePath) -> bool:
        """Whether random values that both modules hold are one parameter, and not a copy.

        A copy comes with copies of the parameters around it.
        """
        fork = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
        if fork is None or self._own(a).keys() != self._own(b).keys():
            return True
        if (pair := (a[: fork + 1], b[: fork + 1])) not in self._are_copies:
            self._are_copies[pair] = self._compare(*pair)
        return not self._are_copies[pair]

    def _compare(self, a: ModulePath, b: ModulePath) -> bool:
        ours, theirs = self._contents.get(a, {}), self._contents.get(b, {})
        pairs = [(ours[place], theirs[place]) for place in ours.keys() & theirs.keys()]
        apart = [(x, y) for (one, x), (other, y) in pairs if one != other]
        if (pairs and not apart) or not all(np.array_equal(x, y) for x, y in apart):
            return False
        # With nothing else to go by, the items of a list are copies, and one item's calls are not.
        items = [_LATER_CALL.sub("", path[-1]) for path in (a, b)]
        are_items = all(map(str.isdigit, items)) and (bool(apart) or items[0] != items[1])
        return are_items or not all(is_fresh(x) for x, _ in apart)

    def _own(self, path: ModulePath) -> dict[Hashable, Hashable]:
        held = self._contents.get(path, {}).items()
        return {place: name for place, (name, _) in held if not place[0]}

    @cached_property
    def _contents(self) -> dict[ModulePath, _Contents]:
        """The named parameters of each module, with those of the modules inside it."""
        found: dict[ModulePath, _Contents] = defaultdict(dict)
        for node in self._graph.node:
            path, read = _written_path(node), enumerate(node.input)
            named = [(at, x, self._parameter_at(node, at)) for at, x in read if x in self._weights]
            for end in range(1, len(path) + 1):
                contents = found[path[:end]]
                for index, name, parameter in (each for each in named if each[2]):
                    place = path[end:], node.op_type, index
                    contents.setdefault(place, (parameter, self._weights[name]))
        return found


def _written_path(node: onnx.NodeProto) -> ModulePath:
    return tuple(filter(None, module_of(node).split(".")))
