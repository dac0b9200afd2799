"""The fused operators that ONNX Runtime's transformer optimizer leaves in a model."""

from ortdata._autodiff.rules.activations import gelu
from ortdata._autodiff.rules.layer_norm import standardised
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._builder import Tensor

_DOMAIN = "com.microsoft"


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@lowering("Gelu", "BiasGelu", "FastGelu", domain=_DOMAIN)
def _gelu(call: Call) -> list[Tensor]:
    approximate = "tanh" if call.op == "FastGelu" else "none"
    return [gelu(_plus(call.inputs[0], call.input(1)), call.mode, approximate)]


@lowering("QuickGelu", domain=_DOMAIN)
def _quick_gelu(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    return [x * (x * call.attributes.get("alpha", 1.702)).op("Sigmoid")]


@lowering("SkipLayerNormalization", domain=_DOMAIN)
def _skip_layer_normalization(call: Call) -> list[Tensor | None]:
    x, skip, scale = call.inputs[:3]
    total = _plus(x, call.input(4)) + skip
    unit = standardised(total, -1, call.attributes.get("epsilon", 1e-12))
    # The runtime never fills the two outputs for the statistics either.
    return [_plus(unit * scale, call.input(3)), None, None, total]
