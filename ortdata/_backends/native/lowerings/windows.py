"""Convolution, pooling and resampling.

A window is five numbers for each axis: kernel, stride, dilation, and the padding on either side.
"""

from collections.abc import Sequence

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.images import as_images, epilogue, new_images
from ortdata._backends.native.lowerings.reductions import summed
from ortdata._backends.native.table import kernel
from ortdata._ir import Dim, Node, Shape, Tensor, ancestors, kernel_reads, typical

# So few channels of a depthwise convolution leave most of a vector empty.
_FEW_CHANNELS = 4


def has_explicit_window(node: Node) -> bool:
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


@kernel("Conv", "ConvTranspose", when=has_explicit_window)
def _conv(
    assembler: Assembler,
    node: Node,
    given: Strided,
    w: Strided,
    bias: Strided | None = None,
    *joined: Strided | None,
) -> list[Strided]:
    unknown = "y" if node.op == "Conv" else "x"
    return [_convolve(assembler, node, unknown, given, w, bias, joined)]


@kernel("ConvInputGradient")
def _input_gradient(
    assembler: Assembler, node: Node, w: Strided, y: Strided, *joined: Strided | None
) -> list[Strided]:
    return [_convolve(assembler, node, "x", y, w, None, joined)]


def _convolve(
    assembler: Assembler,
    node: Node,
    unknown: str,
    given: Strided,
    w: Strided,
    bias: Strided | None,
    joined: Sequence[Strided | None],
) -> Strided:
    groups, window = (
        (node["groups"], node["window"]) if node.domain else (node["group"], _window(node))
    )
    is_frozen, shape = not node.domain and _is_frozen(node.inputs[1]), node.output.shape
    if _is_thin(w.shape, groups):
        given = _as_one_image(assembler, given)
        w, bias = _repeated(assembler, w, shape[0]), bias and _repeated(assembler, bias, shape[0])
        joined = [
            x and (_as_one_image(assembler, x) if x.rank > 1 else _repeated(assembler, x, shape[0]))
            for x in joined
        ]
        groups, shape = w.shape[0], (1, w.shape[0], *shape[2:])
    given, out = as_images(assembler, given), new_images(assembler, given.dtype, shape)
    x, y = (given, out) if unknown == "y" else (out, given)
    tensors = [x, assembler.dense(w), y, unknown, bias and assembler.dense(bias)]
    settings = [*epilogue(assembler, node, joined), groups, is_frozen, *window]
    assembler.call("convolution", *tensors, *settings, sizes=(*y.shape, *w.shape[1:]))
    return assembler.reshape(out, node.output.shape) if shape != node.output.shape else out


@kernel("ConvWeightGradient")
def _weight_gradient(assembler: Assembler, node: Node, x: Strided, y: Strided) -> list[Strided]:
    shape, groups, window = node.output.shape, node["groups"], node["window"]

    def gradient(x: Strided, y: Strided, shape: Shape, groups: Dim, window: list[Dim]) -> Strided:
        w = assembler.empty(y.dtype, shape)
        tensors = [as_images(assembler, x), w, as_images(assembler, y), "w", None]
        settings = [*epilogue(assembler, node), groups, False, *window]
        assembler.call("convolution", *tensors, *settings, sizes=(*y.shape, *shape[1:]))
        return w

    if _is_thin(shape, groups):
        images, x, y = x.shape[0], _as_one_image(assembler, x), _as_one_image(assembler, y)
        each = gradient(x, y, (images * groups, *shape[1:]), images * groups, window)
        return [summed(assembler, assembler.reshape(each, [images, *shape]), [0])]
    has_few_filters = typical(shape[0]) <= 2 * _FEW_CHANNELS < typical(shape[1])
    if not (has_few_filters and groups == 1 and set(window[1::5]) == {1}):
        return [gradient(x, y, shape, groups, window)]
    # The adjoint has the same weights turned round, and its vectors lie along the channels.
    turned = []
    for at in range(0, len(window), 5):
        size, _, dilation, *pads = window[at : at + 5]
        turned += [size, 1, dilation, *((size - 1) * dilation - pad for pad in pads)]
    w = gradient(y, x, (shape[1], shape[0], *shape[2:]), 1, turned).swapped(0, 1)
    for axis, size in enumerate(shape[2:], 2):
        w = w.sliced(axis, size - 1, size, -1)
    return [assembler.dense(w)]


def _is_thin(weights: Shape, groups: int) -> bool:
    """Whether the images must serve as further channels, to fill a vector."""
    return weights[:2] == (groups, 1) and groups <= _FEW_CHANNELS


def _as_one_image(assembler: Assembler, x: Strided) -> Strided:
    return assembler.reshape(x, [1, x.shape[0] * x.shape[1], *x.shape[2:]])


def _repeated(assembler: Assembler, x: Strided, count: Dim) -> Strided:
    copies = assembler.broadcast(x, [count, *x.shape])
    return assembler.reshape(copies, [count * x.shape[0], *x.shape[1:]])


@kernel("LargestInWindow")
def _max_pool(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    y, winners = (new_images(assembler, x.dtype, node.output.shape) for _ in node.outputs)
    assembler.call("max_pool", as_images(assembler, x), y, winners, *node["window"])
    return [y, winners]


@kernel("LargestInWindowGradient")
def _max_pool_gradient(
    assembler: Assembler, node: Node, x: Strided, _: Strided, winners: Strided, grad: Strided
) -> list[Strided]:
    out = new_images(assembler, x.dtype, x.shape)
    given = (as_images(assembler, each) for each in (grad, winners))
    assembler.call("max_pool_gradient", out, *given, *node["window"])
    return [out]


@kernel("Resample", "ResampleGradient")
def _resample(assembler: Assembler, node: Node, *inputs: Strided) -> list[Strided]:
    given = as_images(assembler, inputs[-1])
    out, is_adjoint = new_images(assembler, given.dtype, node.output.shape), node.op != "Resample"
    x, y = (out, given) if is_adjoint else (given, out)
    assembler.call("resample", x, y, is_adjoint, *node["maps"])
    return [out]
