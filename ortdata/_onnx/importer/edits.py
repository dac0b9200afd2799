"""The edits that take a batch size out of a file, in operators that all opsets from 8 on share."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortdata._onnx.model import constant_node, copy_of, rename_values, unused_name


class Edit:
    """Nodes to put before a node of the file, or in its place."""

    def __init__(self, prefix: str, taken: Container[str]) -> None:
        self._prefix, self._taken = prefix, taken
        self._nodes: list[onnx.NodeProto] = []
        # What the node reads in place of each of these names.
        self._renamed: dict[str, str] = {}
        self._is_replaced = False

    def applied(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if not self._is_replaced:
            return [*self._nodes, renamed(node, self._renamed)]
        last = copy_of(self._nodes[-1])
        last.name = node.name
        last.metadata_props.extend(node.metadata_props)
        return [*self._nodes[:-1], last]

    def fix(self, name: str, value: np.ndarray) -> None:
        """Give the node a constant for this input."""
        self._renamed[name] = self._constant(value, value.dtype)

    def reshape(self, x: str, shape: Sequence[int], output: str) -> None:
        self._add("Reshape", x, self._constant(shape))
        self._nodes[-1].output[0], self._is_replaced = output, True

    def pick(self, x: str, shape: Sequence[int], axis: int, parts: range, output: str) -> None:
        """Take some of the batches that lie along an axis. `shape` has their number there."""
        before, after = [0] * axis, shape[axis + 1 :]
        apart = self._add("Reshape", x, self._constant([*before, shape[axis], -1, *after]))
        picked = self._add("Gather", apart, self._constant(parts), axis=axis)
        self.reshape(picked, [*before, -1, *after], output)

    def repeat(
        self, x: str, rank: int, axis: int, length: int, rows_of: str | None
    ) -> tuple[list[onnx.NodeProto], str]:
        """Nodes that repeat x's first slice for each row of an input, or else `length` times."""
        one = x if length == 1 else self._add("Gather", x, self._constant([0]), axis=axis)
        if rows_of is None:
            shape = self._constant([length])
        else:
            shape = self._add("Gather", self._add("Shape", rows_of), self._constant([0]))
        if later := rank - axis - 1:
            shape = self._add("Concat", shape, self._constant([1] * later), axis=0)
        self._add("Expand", one, shape)
        self._nodes[-1].output[0] = name = unused_name(f"{x}.repeated", self._taken)
        return self._nodes, name

    def _constant(self, value: Any, dtype: Any = np.int64) -> str:
        self._nodes.append(constant_node(self._name("Constant"), np.array(value, dtype)))
        return self._nodes[-1].output[0]

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [self._name(op)], **attributes))
        return self._nodes[-1].output[0]

    def _name(self, op: str) -> str:
        return unused_name(f"{self._prefix}.{op}{len(self._nodes)}", self._taken)


def renamed(node: onnx.NodeProto, names: dict[str, str]) -> onnx.NodeProto:
    """The node, or a copy that reads other values."""
    if names:
        rename_values(node := copy_of(node), lambda name: names.get(name, name))
    return node
