"""An output layer with its cross-entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.indexing import as_indices
from ortdata._backends.native.lowerings.quantized import Quantized
from ortdata._backends.native.table import kernel
from ortdata._ir import Node

Lazy = Callable[[], Strided]


def _layer(
    assembler: Assembler,
    node: Node,
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    labels: Strided,
) -> list[Any]:
    """What the library's `Layer` reads first. The weight goes as it lies in memory."""
    by_class = weight if node["transB"] else weight.swapped()
    if isinstance(by_class, Quantized):
        stored = [None, *by_class.arguments, not by_class.is_transposed]
    elif by_class.swapped().is_dense:
        stored = [by_class.swapped(), None, False]
    else:
        stored = [assembler.dense(by_class), None, True]
    settings = [float(node[name]) for name in ("scale", "cap", "smoothing")]
    labels = assembler.assume(as_indices(assembler, labels), x.shape[:1])
    return [assembler.dense(x), *stored, bias and assembler.dense(bias), labels, *settings]


def _on_demand(
    assembler: Assembler, node: Node, name: str, arrange: Callable[..., list[Any]], optional: int
) -> list[Lazy]:
    """The node's outputs, of which the kernel writes the first few only if they are read.

    Outputs are asked for in order, so the call is made at the last of those, or else after it.
    """
    views: dict[int, Strided] = {}

    def output(index: int) -> Strided:
        if index not in views:
            calls = index >= optional - 1
            for at in {index, *range(optional, len(node.outputs) * calls)}:
                views[at] = assembler.empty(node.output.dtype, node.outputs[at].shape)
            if calls:
                # The logits, and a matmul with their gradient if the last optional output is read.
                passes = (name == "linear_cross_entropy") + (optional - 1 in views)
                arguments = arrange(*map(views.get, range(len(node.outputs))))
                sizes = (passes, node.inputs[0].shape[0], node.inputs[1].size)
                assembler.call(name, *arguments, sizes=sizes)
        return views[index]

    return [partial(output, index) for index in range(len(node.outputs))]


@kernel("LinearCrossEntropy", decodes=1)
def _loss(assembler: Assembler, node: Node, *inputs: Any) -> list[Lazy]:
    layer = _layer(assembler, node, *inputs)

    def arrange(kept: Any, derivative: Any, losses: Strided, statistics: Strided) -> list[Any]:
        return [*layer, statistics, kept, losses, derivative]

    return _on_demand(assembler, node, "linear_cross_entropy", arrange, 2)


@kernel("LinearCrossEntropyGradient", decodes=1)
def _gradient(assembler: Assembler, node: Node, *inputs: Any) -> list[Lazy]:
    *given, statistics, kept, grad = inputs
    layer = [*_layer(assembler, node, *given), statistics, kept, assembler.dense(grad)]

    def arrange(of_weight: Strided | None, of_bias: Strided) -> list[Any]:
        return [*layer, of_bias, of_weight]

    return _on_demand(assembler, node, "linear_cross_entropy_gradient", arrange, 1)
