"""Activation functions."""

import math

from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, Tensor, local

_TANH_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


@local()
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), also in float64, for which the runtime has no kernel."""
    value = x.op("Softplus") if x.dtype.itemsize < 8 else x.op("Relu") + (1 + (-abs(x)).exp()).log()
    return x.graph.alias(value, [x], lambda _, grad: (grad * x.op("Sigmoid"),))


@lowering("Softplus")
def _softplus(call: Call) -> list[Tensor]:
    return [softplus(call.inputs[0])]


@lowering("Mish")
def _mish(call: Call) -> list[Tensor]:
    return [call.inputs[0] * softplus(call.inputs[0]).op("Tanh")]


@lowering("Swish")
def _swish(call: Call) -> list[Tensor]:
    return [call.inputs[0] * (call.inputs[0] * call["alpha"]).op("Sigmoid")]


@rule("Relu")
def _relu(node: Node, grad: Tensor) -> Gradients:
    # Reading the output, not the input, lets the runtime fuse the Relu into its Gemm.
    return (grad.masked(node.output > 0),)


@rule("ThresholdedRelu")
def _thresholded_relu(node: Node, grad: Tensor) -> Gradients:
    return (grad.masked(node.inputs[0] > node["alpha"]),)


@rule("LeakyRelu")
def _leaky_relu(node: Node, grad: Tensor) -> Gradients:
    positive = (node.inputs[0] > 0).cast(grad.dtype)
    return (grad * (positive * (1 - node["alpha"]) + node["alpha"]),)


@rule("PRelu", broadcasts=True)
def _prelu(node: Node, grad: Tensor) -> Gradients:
    x, slope = node.inputs
    below = grad.masked(x <= 0)
    return grad - below + below * slope, below * x


@rule("Sigmoid")
def _sigmoid(node: Node, grad: Tensor) -> Gradients:
    return (grad * node.output * (1 - node.output),)


@rule("Tanh")
def _tanh(node: Node, grad: Tensor) -> Gradients:
    return (grad * (1 - node.output * node.output),)


@rule("HardSigmoid")
def _hard_sigmoid(node: Node, grad: Tensor) -> Gradients:
    return (grad.masked((node.output > 0) & (node.output < 1)) * node["alpha"],)


@rule("HardSwish")
def _hard_swish(node: Node, grad: Tensor) -> Gradients:
    x = node.inputs[0]
    return (grad * ((x * (1 / 3) + 0.5).masked(abs(x) < 3) + (x >= 3).cast(x.dtype)),)


@rule("Softsign")
def _softsign(node: Node, grad: Tensor) -> Gradients:
    return (grad / (1 + abs(node.inputs[0])) ** 2,)


@rule("Elu", "Selu", "Celu")
def _exponential_unit(node: Node, grad: Tensor) -> Gradients:
    x, alpha = node.inputs[0], node["alpha"]
    scale = node["gamma"] if node.op == "Selu" else 1.0
    below = node.output * (1 / alpha) + 1 if node.op == "Celu" else node.output + alpha * scale
    return (grad * (below.masked(x <= 0) + (x > 0).cast(x.dtype) * scale),)


@rule("Shrink")
def _shrink(node: Node, grad: Tensor) -> Gradients:
    return (grad.masked(abs(node.inputs[0]) > node["lambd"]),)


@rule("Gelu")
def _gelu(node: Node, grad: Tensor) -> Gradients:
    x, settings = node.inputs[0], {"approximate": node["approximate"]}
    if node["approximate"] == "tanh":
        gate = (x * (x * x * (_TANH_SCALE * _CUBIC) + _TANH_SCALE)).op("Tanh") * 0.5 + 0.5
        inner = x * x * (6 * _TANH_SCALE * _CUBIC) + 2 * _TANH_SCALE
        derivative = gate + x * gate * (1 - gate) * inner
    else:
        scaled = x * math.sqrt(0.5)
        density = (-math.log(math.pi) / 2 - scaled * scaled).exp()
        derivative = scaled.op("Erf") * 0.5 + 0.5 + scaled * density
    return (grad * x.graph.composite("GeluDerivative", [x], settings, [derivative])[0],)


@rule("Softmax")
def _softmax(node: Node, grad: Tensor) -> Gradients:
    return (softmax_gradient(grad, node.output, node["axis"]),)


def softmax_gradient(grad: Tensor, output: Tensor, axis: int) -> Tensor:
    weighted = grad * output
    return weighted - output * weighted.sum(axis, keepdims=True)


@rule("LogSoftmax")
def _log_softmax(node: Node, grad: Tensor) -> Gradients:
    return (grad - node.output.exp() * grad.sum(node["axis"], keepdims=True),)


@rule("Hardmax")
def _hardmax(node: Node, grad: Tensor) -> Gradients:
    return ()
