"""Gives explicit pads to a dilated pooling that has `auto_pad`.

ONNX Runtime pads such a node as if it had no dilation, so it would run the export as another
model than the one that the standard defines, and that is trained.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from ortdata._ir import Kind, operator_of
from ortdata._onnx.model import (
    all_nodes,
    attribute,
    inferred_shapes,
    label,
    pop_attribute,
    set_attribute,
)


def make_pads_explicit(
    model: onnx.ModelProto, weights: Mapping[str, np.ndarray], *, must: bool
) -> None:
    """Where that cannot be done, a model is refused if it `must`. A stored one has to open."""
    nodes = list(filter(_is_dilated_same_pooling, all_nodes(model.graph.node)))
    shapes = inferred_shapes(model, weights) if nodes else {}
    for node in nodes:
        if (pads := _pads(node, shapes.get(node.input[0]))) is not None:
            pop_attribute(node, "auto_pad")
            pop_attribute(node, "ceil_mode")
            set_attribute(node, "pads", pads)
        elif must:
            raise ValueError(
                f"The model's node {label(node)} has dilations and auto_pad, which ONNX Runtime "
                "runs in another way than the standard. Give the node explicit pads."
            )


def _pads(node: onnx.NodeProto, shape: tuple[int | None, ...] | None) -> list[int] | None:
    kernel, dilations = attribute(node, "kernel_shape"), attribute(node, "dilations")
    lengths = shape[2:] if shape else [None] * len(kernel)
    strides = attribute(node, "strides") or [1] * len(kernel)
    fewer, more = [], []
    for size, dilation, stride, length in zip(kernel, dilations, strides, lengths, strict=True):
        total = max((size - 1) * dilation - ((length or 1) - 1) % stride, 0)
        fewer.append(total // 2)
        more.append(total - total // 2)
        # The runtime takes no padding as wide as the kernel.
        if (length is None and stride > 1) or more[-1] >= size:
            return None
    return fewer + more if attribute(node, "auto_pad") == "SAME_UPPER" else more + fewer


def _is_dilated_same_pooling(node: onnx.NodeProto) -> bool:
    if operator_of(node).kind is not Kind.POOLING:
        return False
    is_dilated = max(attribute(node, "dilations") or [1]) > 1
    return is_dilated and attribute(node, "auto_pad").startswith("SAME")
