"""The operators into which ONNX Runtime's optimizers fuse a layer, taken apart again."""

from typing import Any

import numpy as np

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import RUNTIME_DOMAIN, Tensor, schema_of

_EPSILON = 1e-12


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@lowering("Gelu", "BiasGelu", "FastGelu", domain=RUNTIME_DOMAIN)
def _gelu(call: Call) -> list[Tensor]:
    approximate = "tanh" if call.op == "FastGelu" else "none"
    return [call.standard("Gelu", plus(call.inputs[0], call.input(1)), approximate=approximate)]


@lowering("QuickGelu", domain=RUNTIME_DOMAIN)
def _quick_gelu(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    return [x * (x * call.attributes.get("alpha", 1.702)).op("Sigmoid")]


@lowering("SimplifiedLayerNormalization")
def _simplified_layer_normalization(call: Call) -> list[Tensor]:
    settings = {"axis": call["axis"], "epsilon": call["epsilon"]}
    return [call.standard("RMSNormalization", *call.inputs, **settings)]


@lowering("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=RUNTIME_DOMAIN)
def _skip_layer_normalization(call: Call) -> list[Tensor | None]:
    x, skip, scale = call.inputs[:3]
    op, weights, bias = "LayerNormalization", [scale, call.input(3)], call.input(4)
    if "Simplified" in call.op:
        op, weights, bias = "RMSNormalization", [scale], call.input(3)
    total = plus(x, bias) + skip
    y = call.standard(op, total, *weights, epsilon=call.attributes.get("epsilon", _EPSILON))
    # The runtime never fills the two outputs for the statistics either.
    return [y, None, None, total]


@lowering("EmbedLayerNormalization", domain=RUNTIME_DOMAIN, differentiable=range(2, 7))
def _embed_layer_normalization(call: Call) -> list[Tensor]:
    return embedded(call, [call.input(index) for index in range(9)])


def embedded(call: Call, inputs: list[Any]) -> list[Tensor]:
    """The outputs of EmbedLayerNormalization on these inputs."""
    ids, segment_ids, words, positions, segments, scale, shift, mask, position_ids = inputs
    if position_ids is None:
        position_ids = call.graph.arange(ids.shape[1])
    total = call.standard("Gather", words, ids) + call.standard("Gather", positions, position_ids)
    if segment_ids is not None:
        total = total + call.standard("Gather", segments, segment_ids)
    epsilon = call.attributes.get("epsilon", _EPSILON)
    y = call.standard("LayerNormalization", total, scale, shift, epsilon=epsilon)
    if mask is None:
        return [y, call.graph.full(ids.shape[:1], 0, np.int32), total]
    return [y, mask.equals(1).cast(np.int32).sum(1), total]


@lowering("FusedMatMul", "TransposeMatMul", domain=RUNTIME_DOMAIN)
def _fused_matmul(call: Call) -> list[Tensor]:
    def arranged(x: Tensor, side: str) -> Tensor:
        if call[f"transBatch{side}"]:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.swap_last_axes() if call[f"trans{side}"] and x.rank > 1 else x

    y = call.standard("MatMul", *map(arranged, call.inputs, "AB"))
    return [y * call.attributes.get("alpha", 1.0)]


@lowering("FusedGemm", domain=RUNTIME_DOMAIN)
def _fused_gemm(call: Call) -> list[Tensor]:
    y = call.standard("Gemm", *call.inputs, **own_attributes(call, "Gemm"))
    settings = {name: call[f"activation_{name}"] for name in ("alpha", "beta", "gamma")}
    return [call.standard(call["activation"] or "Identity", y, **settings)]


@lowering("FusedConv", domain=RUNTIME_DOMAIN)
def _fused_conv(call: Call) -> list[Tensor]:
    y = plus(call.standard("Conv", *call.inputs[:3], **own_attributes(call, "Conv")), call.input(3))
    return [activated(call, y)]


@lowering("CausalConvWithState", domain=RUNTIME_DOMAIN)
def _causal_conv_with_state(call: Call) -> list[Tensor]:
    """A convolution of each channel over the steps so far. The state holds the latest of them."""
    (x, weight), state, dilation = call.inputs[:2], call.input(3), call["dilation"] or 1
    reach = (weight.shape[2] - 1) * dilation
    if state is None:
        state = call.graph.full([*x.shape[:2], reach], 0, x.dtype)
    steps = call.graph.concat([state, x], 2)
    settings = {"group": weight.shape[0], "dilations": [dilation]}
    y = call.standard("Conv", steps, weight, call.input(2), **settings).assuming(x.shape)
    y = y * y.op("Sigmoid") if call["activation"] in ("silu", "swish") else y
    return [y, steps.split(2, [x.shape[2], reach])[1]]


def activated(call: Call, y: Tensor) -> Tensor:
    """y after the activation that is fused into this convolution."""
    activation, numbers = call["activation"] or "Identity", call["activation_params"] or []
    if activation == "Clip":
        return y.op("Clip", *numbers)
    return call.standard(activation, y, **dict(zip(("alpha", "beta"), numbers, strict=False)))


def own_attributes(call: Call, op: str) -> dict[str, Any]:
    """Those of the node's attributes that this standard operator has too."""
    schema = schema_of(op)
    assert schema is not None
    return {name: value for name, value in call.attributes.items() if name in schema.attributes}
