"""Reductions along axes."""

import numpy as np

from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, ShapeError, Tensor, listed, product


def _axes(node: Node) -> list[int]:
    rank = node.inputs[0].rank
    axes = [] if node.input(1) is None else listed(node.input(1))
    if axes is None:
        raise ShapeError(f"The axes of a {node.op} must be constants.")
    if not axes and not node["noop_with_empty_axes"]:
        return list(range(rank))
    return sorted(axis % rank for axis in axes)


def _with_axes_kept(node: Node, reduced: Tensor) -> Tensor:
    everything = reduced.rank == 0
    return reduced if node["keepdims"] or everything else reduced.unsqueeze(*_axes(node))


@rule("ReduceSum")
def _reduce_sum(node: Node, grad: Tensor) -> Gradients:
    return (_with_axes_kept(node, grad).expand(node.inputs[0].shape),)


@rule("ReduceMean")
def _reduce_mean(node: Node, grad: Tensor) -> Gradients:
    count = product([node.inputs[0].shape[axis] for axis in _axes(node)])
    return _reduce_sum(node, grad / count)


@rule("ReduceSumSquare")
def _reduce_sum_square(node: Node, grad: Tensor) -> Gradients:
    return (_with_axes_kept(node, grad) * 2 * node.inputs[0],)


@rule("ReduceL1")
def _reduce_l1(node: Node, grad: Tensor) -> Gradients:
    return (_with_axes_kept(node, grad) * node.inputs[0].op("Sign"),)


@rule("ReduceL2")
def _reduce_l2(node: Node, grad: Tensor) -> Gradients:
    return (_with_axes_kept(node, grad / one_for_zero(node.output)) * node.inputs[0],)


@rule("ReduceLogSum")
def _reduce_log_sum(node: Node, grad: Tensor) -> Gradients:
    return _reduce_sum(node, grad / node.inputs[0].sum(_axes(node), bool(node["keepdims"])))


@rule("ReduceLogSumExp")
def _reduce_log_sum_exp(node: Node, grad: Tensor) -> Gradients:
    # A row that is masked throughout gets no gradient, where -inf - -inf would give NaN.
    total = node.output.maximum(np.finfo(grad.dtype).min)
    return (_with_axes_kept(node, grad) * (node.inputs[0] - _with_axes_kept(node, total)).exp(),)


@rule("ReduceMax", "ReduceMin")
def _reduce_extreme(node: Node, grad: Tensor) -> Gradients:
    # Elements that tie share the gradient, as in torch.amax.
    chosen = node.inputs[0].equals(_with_axes_kept(node, node.output)).cast(grad.dtype)
    return (chosen * (_with_axes_kept(node, grad) / chosen.sum(_axes(node), keepdims=True)),)


@rule("ReduceProd")
def _reduce_prod(node: Node, grad: Tensor) -> Gradients:
    x, axes = node.inputs[0], _axes(node)
    is_zero = x.equals(0).cast(x.dtype)
    others = (x + is_zero).reduce("ReduceProd", axes, keepdims=True) / (x + is_zero)
    no_other_zero = is_zero.sum(axes, keepdims=True).equals(is_zero)
    return (_with_axes_kept(node, grad) * others.masked(no_other_zero),)


@rule("CumSum")
def _cum_sum(node: Node, grad: Tensor) -> Gradients:
    axis = node.inputs[1]
    return (grad.op("CumSum", axis, exclusive=node["exclusive"], reverse=1 - node["reverse"]),)


@lowering("CumProd")
def _cum_prod(call: Call) -> list[Tensor]:
    """Each round doubles how many factors an element holds. No division, so zeros do no harm."""
    x, axis = call.inputs[0], call.inputs[1].scalar
    if axis is None or not isinstance(length := x.shape[axis], int):
        raise ShapeError("The axis of a CumProd, and its length, must be known.")

    def shifted(y: Tensor, places: int) -> Tensor:
        ends = [-places, places] if call["reverse"] else [places, -places]
        return y.op("Pad", ends, 1, [axis % x.rank]).assuming(x.shape)

    for doubling in range(max(length - 1, 0).bit_length()):
        x = x * shifted(x, 2**doubling)
    if call["exclusive"]:
        return [shifted(x, 1) if length > 1 else x.graph.full(x.shape, 1, x.dtype)]
    return [x]


@lowering("MeanVarianceNormalization")
def _mean_variance_normalization(call: Call) -> list[Tensor]:
    """The standard's body takes the variance as a difference of squares, which cancels."""
    x, axes = call.inputs[0], call["axes"]
    centred = x - x.mean(axes, keepdims=True)
    variance = (centred * centred).mean(axes, keepdims=True)
    return [centred / (one_for_zero(variance).sqrt().masked(variance > 0) + 1e-9)]


def one_for_zero(divisor: Tensor) -> Tensor:
    """For a norm: where it is zero, so is what it divides, and the quotient is then zero."""
    return divisor + divisor.equals(0).cast(divisor.dtype)
