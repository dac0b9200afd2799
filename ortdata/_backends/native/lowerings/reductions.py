"""Sums, extremes, softmax and cross-entropy."""

from collections.abc import Collection
from itertools import groupby

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.indexing import as_indices
from ortdata._backends.native.table import ALL_TYPES, FLOATS, INTEGERS, decomposition, kernel
from ortdata._ir import Node, Tensor, listed, product


def summed(
    assembler: Assembler, x: Strided, axes: Collection[int], factor: Strided | None = None
) -> Strided:
    """The sum of x, or of its product with `factor`, without those axes."""
    if factor and factor.has_channels_last != x.has_channels_last:
        # Vectors need both to be contiguous along one axis.
        x, factor = assembler.plain_rows(x), assembler.plain_rows(factor)
    out = assembler.empty(x.dtype, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    assembler.call("sum", x, factor and assembler.assume(factor, x.shape), out)
    return assembler.reshape(out, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _summand(node: Node) -> Tensor:
    """A SumOfProducts has its two factors, and then the inputs of the sum that it replaces."""
    return node.inputs[2 if node.op == "SumOfProducts" else 0]


def _axes(node: Node) -> list[int] | None:
    """None if they are computed as the graph runs."""
    given, rank = node.input(3 if node.op == "SumOfProducts" else 1), _summand(node).rank
    if given is not None and not given.is_constant:
        return None
    axes = listed(given) or ([] if node.attributes.get("noop_with_empty_axes") else range(rank))
    return [axis % rank for axis in axes]


def _has_known_result(node: Node) -> bool:
    return _axes(node) is not None or node.attributes.get("keepdims") == 1


@kernel("ReduceSum", "ReduceSumSquare", reads=1, when=_has_known_result)
@kernel("SumOfProducts", reads=2)
def _sum(
    assembler: Assembler, node: Node, x: Strided, factor: Strided | None = None
) -> list[Strided]:
    if factor is not None:
        x, factor = (assembler.reshape(each, _summand(node).shape) for each in (x, factor))
    factor, shape = x if node.op == "ReduceSumSquare" else factor, node.output.shape
    if (axes := _axes(node)) is not None:
        return [assembler.reshape(summed(assembler, x, axes, factor), shape)]
    # The kernel sums wherever the result turns out to have a length of one.
    out = assembler.empty(x.dtype, shape)
    assembler.call("sum", x, factor, out)
    return [out]


@kernel("ChannelSums")
def _channel_sums(assembler: Assembler, node: Node, x: Strided, *factor: Strided) -> list[Strided]:
    return [summed(assembler, x, [0, *range(2, x.rank)], *factor)]


@decomposition("ReduceMean", "ReduceL1", "ReduceL2")
def _by_sums(node: Node) -> list[Tensor] | None:
    x, axes, keeps = node.inputs[0], _axes(node), node["keepdims"]
    if axes is None or x.dtype not in FLOATS:
        return None
    if node.op == "ReduceL2":
        return [x.reduce("ReduceSumSquare", axes, keeps).sqrt()]
    if node.op == "ReduceL1":
        return [abs(x).sum(axes, keeps)]
    count = product([x.shape[axis] for axis in axes])
    return [x.sum(axes, keeps) / count] if count != 0 else None


@kernel("ReduceMax", "ReduceMin", reads=1, types=ALL_TYPES, when=lambda n: _axes(n) is not None)
def _extreme(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    """One pass for each run of adjacent axes."""
    axes, shape = _axes(node) or (), list(x.shape)
    for is_reduced, run in groupby(reversed(range(x.rank)), axes.__contains__):
        if is_reduced:
            first, end = min(group := [*run]), max(group) + 1
            given = assembler.flatten(assembler.reshape(x, shape), first, end)
            x = assembler.empty(x.dtype, [given.shape[0], 1, given.shape[2]])
            assembler.call("extreme", node.op == "ReduceMax", given, x)
            del shape[first:end]
    return [assembler.reshape(x, node.output.shape)]


@kernel("CumSum", reads=1, types=FLOATS | INTEGERS, when=lambda n: n.inputs[1].scalar is not None)
def _cumulative_sum(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    axis, out = node.inputs[1].scalar % x.rank, assembler.empty(x.dtype, x.shape)
    views = (assembler.flatten(each, axis, axis + 1) for each in (x, out))
    assembler.call("cumulative_sum", node["exclusive"], node["reverse"], *views)
    return [out]


@kernel("Softmax", "LogSoftmax", when=lambda node: node.output.rank)
def _softmax(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    x = x.swapped(node["axis"], -1)
    out = assembler.empty(x.dtype, x.shape)
    rows = [assembler.flatten(each, x.rank - 1) for each in (x, out)]
    assembler.call("softmax", *rows, node.op == "LogSoftmax")
    return [out.swapped(node["axis"], -1)]


@kernel("CrossEntropy", when=lambda node: not node["smoothing"])
def _cross_entropy(
    assembler: Assembler, node: Node, logits: Strided, labels: Strided
) -> list[Strided]:
    logits, labels = (x.swapped(node["axis"], -1) for x in (logits, labels))
    labels = assembler.assume(labels, [*logits.shape[:-1], 1])
    losses, derivatives = (assembler.empty(logits.dtype, x.shape) for x in (labels, logits))
    of_logits, of_derivatives = (assembler.flatten(x, x.rank - 1) for x in (logits, derivatives))
    assembler.call(
        "cross_entropy",
        of_logits,
        as_indices(assembler, labels),
        assembler.flatten(losses),
        of_derivatives,
    )
    return [x.swapped(node["axis"], -1) for x in (losses, derivatives)]
