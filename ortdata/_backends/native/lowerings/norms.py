"""Normalisation of rows and of channels."""

from math import inf

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.images import as_images, epilogue, new_images
from ortdata._backends.native.table import FLOATS, decomposition, kernel
from ortdata._ir import Node, Tensor, product, typical

# With fewer pixels a channel does not fill a vector, and sums across the channels do better.
_FEW_PIXELS = 8


@kernel("Standardise")
def _standardise(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    unit, factors = (assembler.empty(x.dtype, y.shape) for y in node.outputs)
    rows = [assembler.flatten(each, node["axis"]) for each in (x, unit)]
    assembler.call(
        "standardise", *rows, assembler.flatten(factors), float(node["epsilon"]), node["centre"]
    )
    return [unit, factors]


@kernel("StandardiseGradient")
def _standardise_gradient(
    assembler: Assembler, node: Node, grad: Strided, unit: Strided, factors: Strided
) -> list[Strided]:
    out = assembler.empty(grad.dtype, node.output.shape)
    grad, unit, rows = (assembler.flatten(each, node["axis"]) for each in (grad, unit, out))
    assembler.call(
        "standardise_gradient", grad, unit, assembler.flatten(factors), rows, node["centre"]
    )
    return [out]


def _has_pixels(node: Node) -> bool:
    return node.output.rank > 2


@kernel("BatchNorm", when=_has_pixels)
def _batch_norm(
    assembler: Assembler,
    node: Node,
    x: Strided,
    scale: Strided,
    bias: Strided,
    *joined: Strided | None,
) -> list[Strided]:
    if _lies_in_planes(x) and not joined:
        return _by_planes(assembler, node, "batch_norm", x, scale, bias)
    outputs = _new_outputs(assembler, node)
    inputs = [as_images(assembler, x), assembler.dense(scale), assembler.dense(bias)]
    settings = [float(node["epsilon"]), *epilogue(assembler, node, joined)]
    assembler.call("image_norm", *inputs, *outputs, *settings)
    return outputs


@kernel("BatchNormGradient", when=_has_pixels)
def _batch_norm_gradient(
    assembler: Assembler, node: Node, grad: Strided, x: Strided, *vectors: Strided
) -> list[Strided]:
    if _lies_in_planes(x) and "passes" not in node.attributes:
        return _by_planes(assembler, node, "batch_norm_gradient", grad, x, *vectors)
    outputs = _new_outputs(assembler, node)
    # The last is the bias, if the gradient is masked.
    inputs = [
        as_images(assembler, grad),
        as_images(assembler, x),
        *map(assembler.dense, vectors),
        None,
    ]
    settings = [float(node["epsilon"]), *node.attributes.get("passes", (-inf, inf))]
    assembler.call("image_norm_gradient", *inputs[:6], *outputs, *settings)
    return outputs


def _lies_in_planes(x: Strided) -> bool:
    return not x.has_channels_last and typical(product(x.shape[2:])) >= _FEW_PIXELS


def _new_outputs(assembler: Assembler, node: Node) -> list[Strided]:
    first, *vectors = node.outputs
    images = new_images(assembler, first.dtype, first.shape)
    return [images, *(assembler.empty(x.dtype, x.shape) for x in vectors)]


def _by_planes(assembler: Assembler, node: Node, name: str, *inputs: Strided) -> list[Strided]:
    outputs = [assembler.empty(x.dtype, x.shape) for x in node.outputs]
    flat = [
        assembler.flatten(x, 1, 2) if x.rank > 1 else assembler.dense(x)
        for x in (*inputs, *outputs)
    ]
    assembler.call(name, *flat, float(node["epsilon"]))
    return outputs


@decomposition("BatchNormalization")
def _with_given_statistics(node: Node) -> list[Tensor] | None:
    x = node.inputs[0]
    if len(node.outputs) > 1 or x.rank < 2 or any(y.dtype != x.dtype for y in node.inputs):
        return None
    by_channel = [x.shape[1], *[1] * (x.rank - 2)]
    scale, bias, mean, variance = (y.reshape(by_channel) for y in node.inputs[1:])
    gain = scale / (variance + node["epsilon"]).sqrt()
    return [(x - mean) * gain + bias] if x.dtype in FLOATS else None
