"""Normalisation of each row by its own statistics."""

from ortdata._autodiff.rules.reductions import one_for_zero
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, Tensor, local


@local(lambda x, axis, *_, **__: range(axis % x.rank, x.rank))
def standardised(x: Tensor, axis: int, epsilon: float, *, centre: bool = True) -> Tensor:
    """x with a mean square of one, and a mean of zero if centred, over the axes from `axis` on."""
    axes = range(axis % x.rank, x.rank)
    centred = x - x.mean(axes, keepdims=True) if centre else x
    inverse = _inverse_deviation(centred, axes, epsilon)
    unit = centred * inverse
    settings = {"axis": axes.start, "epsilon": epsilon, "centre": centre}

    def gradient(node: Node, grad: Tensor, _: None) -> Gradients:
        taken = unit * (grad * unit).mean(axes, keepdims=True)
        taken = taken + grad.mean(axes, keepdims=True) if centre else taken
        expansion = [(grad - taken) * inverse]
        return x.graph.composite("StandardiseGradient", [grad, *node.outputs], settings, expansion)

    return x.graph.composite("Standardise", [x], settings, [unit, inverse], gradient)[0]


def _inverse_deviation(centred: Tensor, axes: range, epsilon: float) -> Tensor:
    return 1 / ((centred * centred).mean(axes, keepdims=True) + epsilon).sqrt()


@lowering("LayerNormalization")
def _layer_normalization(call: Call) -> list[Tensor]:
    x, scale, bias = call.inputs[0], call.inputs[1], call.input(2)
    axes = range(call["axis"] % x.rank, x.rank)
    y = standardised(x, call["axis"], call["epsilon"]) * scale
    mean = x.mean(axes, keepdims=True)
    statistics = mean, _inverse_deviation(x - mean, axes, call["epsilon"])
    return [y if bias is None else y + bias, *(each.cast("float32") for each in statistics)]


@lowering("RMSNormalization")
def _rms_normalization(call: Call) -> list[Tensor]:
    x, scale = call.inputs
    return [standardised(x, call["axis"], call["epsilon"], centre=False).cast(scale.dtype) * scale]


@rule("LpNormalization")
def _lp_normalization(node: Node, grad: Tensor) -> Gradients:
    x, y, axis = node.inputs[0], node.output, node["axis"]
    norm = x.reduce(f"ReduceL{node['p']}", axis, keepdims=True)
    outward = y if node["p"] == 2 else x.op("Sign")
    across = grad - outward * (grad * y).sum(axis, keepdims=True)
    return (across * ((norm > 0).cast(x.dtype) / one_for_zero(norm)),)
