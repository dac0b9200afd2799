"""Rewrites the nodes of any opset so that they mean the same at OPSET.

ONNX's own converter needs shapes, crashes on some files, and cannot come down from a newer
opset. Few operators have changed their form, so each change is an entry here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from ortdata._ir import OPSET, read_attribute, schema_of
from ortdata._onnx.model.protos import (
    Nodes,
    NodeWriter,
    attribute,
    constant_value,
    copy_of,
    input_at,
    label,
    pop_attribute,
    replace_all,
    set_attribute,
    set_input,
    standard_op,
    subgraphs,
)

OLDEST_OPSET = 7


class _Upgrade(NodeWriter):
    """A node being rewritten, with the nodes that it needs before it."""

    def __init__(self, node: onnx.NodeProto, constants: Mapping[str, np.ndarray]) -> None:
        super().__init__(f"{'+'.join(node.output)}/ortdata:")
        self.node, self.constants = node, constants

    def to_input(self, name: str, index: int, dtype: Any = np.int64, default: Any = None) -> None:
        """Turn an attribute into an input. With no `dtype` it has the first input's type."""
        if (value := pop_attribute(self.node, name, default)) is None:
            return
        made = self.constant(value, dtype or np.float32)
        made = made if dtype else self.add("CastLike", made, self.node.input[0])
        set_input(self.node, index, made)

    def become(self, op: str, *inputs: str, **attributes: Any) -> None:
        node = self.node
        self.node = helper.make_node(op, inputs, node.output, node.name, **attributes)


_Change = Callable[[_Upgrade], None]
# By operator: the opset that changed it, and what a node from before that needs.
_CHANGES: dict[str, list[tuple[int, _Change]]] = defaultdict(list)


def opset_of(model: onnx.ModelProto) -> int:
    return next((each.version for each in model.opset_import if not each.domain), OPSET)


def at_opset(
    nodes: Iterable[onnx.NodeProto], version: int, constants: Mapping[str, np.ndarray]
) -> Nodes:
    """Copies of the nodes. An operator that OPSET lacks is left for the trace to expand."""
    result, known = [], dict(constants)
    for original in nodes:
        edit, op = _Upgrade(copy_of(original), known), standard_op(original)
        if op == "Constant":
            known[original.output[0]] = constant_value(original)
        for inner in subgraphs(edit.node):
            replace_all(inner.node, at_opset(inner.node, version, known))
        for changed_at, change in _CHANGES.get(op, ()):
            if min(version, OPSET) < changed_at <= max(version, OPSET):
                change(edit)
        if version > OPSET and op:
            _drop_new_defaults(edit.node, version)
        result += [*edit.nodes, edit.node]
    return result


def _drop_new_defaults(node: onnx.NodeProto, version: int) -> None:
    ours = schema_of(node.op_type)
    if ours is None or not defs.has(node.op_type, version):
        return
    for name, theirs in defs.get_schema(node.op_type, version).attributes.items():
        default = theirs.default_value
        is_new = name not in ours.attributes
        if is_new and default.type and attribute(node, name) == read_attribute(default):
            pop_attribute(node, name)


def _changed_at(version: int, *ops: str) -> Callable[[_Change], _Change]:
    def register(change: _Change) -> _Change:
        for op in ops:
            _CHANGES[op].append((version, change))
        return change

    return register


# The attributes that became the inputs after the first, each with its type as `to_input` takes it.
_BECAME_INPUTS: dict[tuple[int, str], dict[str, Any]] = {
    (10, "Slice"): dict.fromkeys(["starts", "ends", "axes"], np.int64),
    (11, "Clip"): {"min": None, "max": None},
    (11, "Pad"): {"pads": np.int64, "value": None},
    (12, "Dropout"): {"ratio": np.float32},
    (13, "Split"): {"split": np.int64},
    (13, "ReduceSum Squeeze Unsqueeze"): {"axes": np.int64},
    (18, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"): {"axes": np.int64},
    (18, "ReduceMax ReduceMean ReduceMin ReduceProd"): {"axes": np.int64},
}


def _to_inputs(types: Mapping[str, Any], edit: _Upgrade) -> None:
    for index, (name, dtype) in enumerate(types.items(), 1):
        edit.to_input(name, index, dtype)


for (_version, _ops), _types in _BECAME_INPUTS.items():
    _changed_at(_version, *_ops.split())(partial(_to_inputs, _types))


@_changed_at(10, "TopK")
def _top_k(edit: _Upgrade) -> None:
    set_input(edit.node, 1, edit.constant([pop_attribute(edit.node, "k")]))


@_changed_at(11, "Scatter")
def _scatter(edit: _Upgrade) -> None:
    edit.node.op_type = "ScatterElements"


@_changed_at(11, "Resize", "Upsample")
def _resize_from_corner(edit: _Upgrade) -> None:
    edit.to_input("scales", 1, np.float32)
    x, scales = edit.node.input
    # The runtime rounds up where it shrinks, and down where it enlarges.
    factors = edit.constants.get(scales)
    shrinks = factors is not None and factors.min() < 1
    mode = attribute(edit.node, "mode")
    if factors is not None and shrinks and factors.max() > 1 and mode == "nearest":
        larger = edit.constant(factors.clip(min=1), np.float32)
        x = edit.add("Resize", x, "", larger, **_corner(mode, False))
        scales = edit.constant(factors.clip(max=1), np.float32)
    edit.become("Resize", x, "", scales, **_corner(mode, shrinks))


def _corner(mode: str, shrinks: bool) -> dict[str, str]:
    return {
        "mode": "linear" if mode == "bilinear" else mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "ceil" if shrinks else "floor",
    }


@_changed_at(13, "Resize")
def _resize_without_placeholders(edit: _Upgrade) -> None:
    for index in (1, 2):
        value = edit.constants.get(input_at(edit.node, index))
        if value is not None and not value.size:
            edit.node.input[index] = ""


@_changed_at(13, "Softmax", "LogSoftmax", "Hardmax")
def _over_all_later_axes(edit: _Upgrade) -> None:
    axis, x = pop_attribute(edit.node, "axis", 1), edit.node.input[0]
    if axis != -1:
        rows = edit.add(edit.node.op_type, edit.add("Flatten", x, axis=axis))
        edit.become("Reshape", rows, edit.add("Shape", x), allowzero=1)


@_changed_at(18, "Split")
def _split_evenly(edit: _Upgrade) -> None:
    if not input_at(edit.node, 1):
        set_attribute(edit.node, "num_outputs", len(edit.node.output))


@_changed_at(9, "BatchNormalization")
def _batch_normalization_by_channel(edit: _Upgrade) -> None:
    if not pop_attribute(edit.node, "spatial", 1):
        raise ValueError(f"Node {label(edit.node)} sets spatial=0, which is not supported.")


@_changed_at(14, "BatchNormalization")
def _batch_normalization_mode(edit: _Upgrade) -> None:
    if any(edit.node.output[1:]):
        set_attribute(edit.node, "training_mode", 1)
    del edit.node.output[3 if any(edit.node.output[1:]) else 1 :]


@_changed_at(16, "RoiAlign")
def _roi_align(edit: _Upgrade) -> None:
    set_attribute(edit.node, "coordinate_transformation_mode", "output_half_pixel")


@_changed_at(20, "GridSample")
def _grid_sample(edit: _Upgrade) -> None:
    set_attribute(edit.node, "mode", attribute(edit.node, "mode").removeprefix("bi"))


@_changed_at(20, "DFT")
def _dft(edit: _Upgrade) -> None:
    edit.to_input("axis", 2, default=1)


@_changed_at(21, "GroupNormalization")
def _group_normalization_by_channel(edit: _Upgrade) -> None:
    node, groups = edit.node, edit.constant([attribute(edit.node, "num_groups")])
    width = edit.add("Div", edit.add("Shape", node.input[0], start=1, end=2), groups)
    for index in (1, 2):
        column = edit.add("Reshape", node.input[index], edit.constant([-1, 1]))
        spread = edit.add("Expand", column, edit.add("Concat", groups, width, axis=0))
        node.input[index] = edit.add("Reshape", spread, edit.constant([-1]))
