"""What a model for the CUDA provider may share, and what of it has fallen to the CPU."""

import warnings
from collections.abc import Mapping

import onnx

from ortdata._builder import COMPOSITE_DOMAIN

# These keep packed weights in the arena, or may hold a node that does.
_KEEP_MEMORY = frozenset({"GRU", "If", "LSTM", "Loop", "RNN", "Scan"})


def can_share_arena(graph: onnx.GraphProto) -> bool:
    """Whether each kernel is known to keep nothing in the arena between runs."""
    return all(
        node.op_type not in _KEEP_MEMORY
        and (node.domain in ("", COMPOSITE_DOMAIN) or node.op_type == "FusedMatMul")
        for node in graph.node
    )


def warn_of_cpu(graph: onnx.GraphProto, on_cpu: Mapping[str, str]) -> None:
    """The runtime computes shapes on the CPU by design. Any other node there has fallen."""
    of_shapes, fallen = {"", *(tensor.name for tensor in graph.initializer)}, set()
    for node in graph.node if on_cpu else ():
        if node.op_type in ("Shape", "Size") or of_shapes.issuperset(node.input):
            of_shapes.update(node.output)
        elif node.name in on_cpu:
            fallen.add(node.op_type)
    if fallen:
        warnings.warn(
            f"ONNX Runtime has no CUDA kernel for this model's {', '.join(sorted(fallen))}, and "
            "runs that on the CPU. Each batch goes there and back, and no step is a CUDA graph.",
            RuntimeWarning,
            stacklevel=2,
        )
