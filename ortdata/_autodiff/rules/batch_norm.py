"""Batch, instance and group normalisation, all as a standardisation of channels."""

from dataclasses import dataclass

from ortdata._autodiff.rules.channel_sums import channel_dots, channel_sums
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Dim, Node, ShapeError, Tensor, larger, product


@dataclass(frozen=True)
class _Standardised:
    output: Tensor
    mean: Tensor
    variance: Tensor


@lowering("BatchNormalization")
def _lower_batch_norm(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    scale, bias, mean, variance = (given.cast(x.dtype) for given in call.inputs[1:])
    if not (call["training_mode"] and call.mode.training):
        return [_normalised(x, scale, bias, mean, variance, call["epsilon"]), *call.inputs[3:]]
    count = _count(x)
    if x.graph.guards.equal(count, 1):
        raise ShapeError(
            f"BatchNormalization cannot train on shape {x.shape}, which has one value for each "
            "channel. Use larger batches, and last_batch='drop' or 'overlap' in the loader."
        )
    batch = _standardise(x, scale, bias, call["epsilon"])
    # The running variance is the unbiased one, as in PyTorch and cuDNN.
    # The standard's formula has the biased one, which would not continue the exported statistics.
    unbiased = batch.variance * count / larger(count - 1, 1)
    return [batch.output, _advance(call, 3, batch.mean), _advance(call, 4, unbiased)]


@rule("BatchNormalization")
def _batch_norm(node: Node, grad: Tensor) -> Gradients:
    """Inference mode. The lowering leaves no other."""
    x, scale, _, mean, variance = node.inputs
    precision = 1 / (variance + node["epsilon"]).sqrt()
    grad_bias, gain = channel_sums(grad), scale * precision
    grad_scale = channel_dots(grad, x - _by_channel(mean, x)) * precision
    grad_variance = grad_scale * gain * precision * -0.5
    return grad * _by_channel(gain, x), grad_scale, grad_bias, -grad_bias * gain, grad_variance


@lowering("InstanceNormalization")
def _instance_norm(call: Call) -> list[Tensor]:
    x, scale, bias = call.inputs
    rows, channels = x.shape[:2]
    scale, bias = (v.expand([rows, channels]).reshape([rows * channels]) for v in (scale, bias))
    flat = x.reshape([1, rows * channels, product(x.shape[2:])])
    return [_standardise(flat, scale, bias, call["epsilon"]).output.reshape(x.shape)]


@lowering("GroupNormalization")
def _group_norm(call: Call) -> list[Tensor]:
    x, scale, bias = call.inputs
    groups = x.shape[0] * call["num_groups"]
    flat = x.reshape([1, groups, product(x.shape[1:]) // call["num_groups"]])
    ones, zeros = (call.graph.full([groups], value, x.dtype) for value in (1, 0))
    standard = _standardise(flat, ones, zeros, call["epsilon"]).output
    return [standard.reshape(x.shape) * _by_channel(scale, x) + _by_channel(bias, x)]


def _standardise(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> _Standardised:
    """Each channel, by its own mean and variance."""
    count = _count(x)
    mean = channel_sums(x) / count
    centred = x - _by_channel(mean, x)
    variance = channel_dots(centred, centred) / count
    zeros = x.graph.full(mean.shape, 0, x.dtype)

    def backward(node: Node, grad: Tensor, *_: None) -> Gradients:
        precision = 1 / (variance + epsilon).sqrt()
        grad_bias = channel_sums(grad)
        grad_scale = channel_dots(grad, centred) * precision
        # What the statistics take away is itself a scaled and shifted standardisation.
        taken = _normalised(
            centred, grad_scale / count, grad_bias / count, zeros, variance, epsilon
        )
        grads = (grad - taken) * _by_channel(scale * precision, x), grad_scale, grad_bias
        read = [grad, x, scale, *node.outputs[1:]]
        return x.graph.composite("BatchNormGradient", read, node.attributes, grads)

    output = _normalised(centred, scale, bias, zeros, variance, epsilon)
    inputs, settings = [x, scale, bias], {"epsilon": epsilon}
    return _Standardised(
        *x.graph.composite("BatchNorm", inputs, settings, [output, mean, variance], backward)
    )


def _normalised(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    inputs = [x, scale, bias, mean, variance]
    return x.graph.add_node("BatchNormalization", inputs, {"epsilon": epsilon}, [x.shape])[0]


def _advance(call: Call, index: int, observed: Tensor) -> Tensor:
    """A running statistic's next value. A module that is used twice advances twice."""
    name, statistics, momentum = call.input_names[index], call.mode.statistics, call["momentum"]
    current = statistics.get(name, call.inputs[index])
    statistics[name] = current * momentum + observed.cast(current.dtype) * (1 - momentum)
    return statistics[name]


def _count(x: Tensor) -> Dim:
    return x.shape[0] * product(x.shape[2:])


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape([x.shape[1], *[1] * (x.rank - 2)])
