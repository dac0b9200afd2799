"""What a model for the CUDA provider leaves to the CPU."""

import warnings
from collections.abc import Iterator, Mapping

import onnx

from ortdata._ir import Kind, operator_of
from ortdata._onnx.model import subgraphs


def warn_of_cpu(graph: onnx.GraphProto, on_cpu: Mapping[str, str]) -> None:
    """Name the operators that have fallen to the CPU. `on_cpu` has its nodes by name."""
    if on_cpu and (fallen := set(_fallen(graph, on_cpu, {""}))):
        warnings.warn(
            f"ONNX Runtime has no CUDA kernel for this model's {', '.join(sorted(fallen))}, and "
            "runs that on the CPU. Each batch goes there and back, and no step is a CUDA graph.",
            RuntimeWarning,
            stacklevel=2,
        )


def _fallen(graph: onnx.GraphProto, on_cpu: Mapping[str, str], outer: set[str]) -> Iterator[str]:
    """The runtime computes shapes, and a loop's count and condition, on the CPU by design."""
    of_shapes = outer | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for body in (bodies := subgraphs(node)):
            counters = body.input[:2] if node.op_type == "Loop" else ()
            yield from _fallen(body, on_cpu, of_shapes | {port.name for port in counters})
        is_shape = operator_of(node).kind is Kind.SHAPE
        if is_shape or (not bodies and of_shapes.issuperset(node.input)):
            of_shapes.update(node.output)
        elif node.name in on_cpu:
            yield node.op_type
