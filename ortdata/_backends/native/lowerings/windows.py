"""Convolution and pooling.

A window is five numbers for each axis: kernel, stride, dilation, and the padding on either side.
"""

import numpy as np

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import FLOATS, decomposition, kernel
from ortdata._ir import Dim, Node, Tensor, ancestors, kernel_reads


def _has_explicit_window(node: Node) -> bool:
    names = ("kernel_shape", "strides", "dilations", "pads")
    return node["auto_pad"] == "NOTSET" and not node["output_shape"] and all(node[n] for n in names)


def _window(node: Node) -> list[Dim]:
    kernel, pads = node["kernel_shape"], node["pads"]
    extras = node["output_padding"] or [0] * len(kernel)
    afters = [pad - extra for pad, extra in zip(pads[len(kernel) :], extras, strict=True)]
    axes = zip(kernel, node["strides"], node["dilations"], pads, afters, strict=False)
    return [number for axis in axes for number in axis]


def _is_frozen(weight: Tensor) -> bool:
    """Whether constants give it, as they do a quantized one."""
    leaves = [
        weight,
        *(x for node in ancestors([weight], kernel_reads) for x in kernel_reads(node)),
    ]
    return all(x.node is not None or x.is_constant for x in leaves)


@kernel("Conv", "ConvTranspose", when=_has_explicit_window)
def _conv(
    assembler: Assembler, node: Node, given: Strided, w: Strided, bias: Strided | None = None
) -> list[Strided]:
    given, out = assembler.dense(given), assembler.empty(given.dtype, node.output.shape)
    x, y, unknown = (given, out, "y") if node.op == "Conv" else (out, given, "x")
    bias = bias and assembler.dense(bias)
    settings = [node["group"], _is_frozen(node.inputs[1]), *_window(node)]
    assembler.call("convolution", x, assembler.dense(w), y, unknown, bias, *settings)
    return [out]


@kernel("ConvInputGradient", "ConvWeightGradient")
def _conv_gradient(assembler: Assembler, node: Node, other: Strided, y: Strided) -> list[Strided]:
    other, out = assembler.dense(other), assembler.empty(y.dtype, node.output.shape)
    x, w, unknown = (out, other, "x") if node.op == "ConvInputGradient" else (other, out, "w")
    settings = [node["groups"], False, *node["window"]]
    assembler.call("convolution", x, w, assembler.dense(y), unknown, None, *settings)
    return [out]


@kernel("LargestInWindow")
def _max_pool(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    y, winners = (assembler.empty(x.dtype, node.output.shape) for _ in node.outputs)
    assembler.call("max_pool", assembler.dense(x), y, winners, *node["window"])
    return [y, winners]


@kernel("LargestInWindowGradient")
def _max_pool_gradient(
    assembler: Assembler, node: Node, x: Strided, _: Strided, winners: Strided, grad: Strided
) -> list[Strided]:
    out = assembler.empty(x.dtype, x.shape)
    assembler.call("max_pool_gradient", out, assembler.dense(grad), winners, *node["window"])
    return [out]


@decomposition("AveragePool")
def _average_pool(node: Node) -> list[Tensor] | None:
    x, kernel_shape = node.inputs[0], node["kernel_shape"]
    is_plain = _has_explicit_window(node) and node["count_include_pad"] and not node["ceil_mode"]
    if not is_plain or x.shape[1] != 1 or x.dtype not in FLOATS:
        return None
    weights = x.graph.constant(np.full([1, 1, *kernel_shape], 1 / np.prod(kernel_shape)), x.dtype)
    settings = {
        name: value for name, value in node.attributes.items() if name != "count_include_pad"
    }
    return x.graph.add_node("Conv", [x, weights], settings, [node.output.shape])
