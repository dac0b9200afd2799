"""Refuses an attribute or input that the rules would misread or ignore, as from a later release."""

import onnx

from ortdata._autodiff import LOWERINGS, UnsupportedOperatorError
from ortdata._ir import read_attribute, schema_of
from ortdata._onnx.model import attribute, label, standard_op

_ANY_OPERATOR = {"auto_pad": ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")}
_SCATTERINGS = ("add", "max", "mean", "min", "mul", "none")
_REDUCTIONS = ("mean", "none", "sum")
_CHOICES: dict[str, dict[str, tuple[str, ...]]] = {
    **{key: {"mode": ("CRD", "DCR")} for key in ["DepthToSpace", "SpaceToDepth"]},
    **{key: {"reduction": _SCATTERINGS} for key in ["ScatterElements", "ScatterND"]},
    "Gelu": {"approximate": ("none", "tanh")},
    "GridSample": {
        "mode": ("bicubic", "bilinear", "cubic", "linear", "nearest"),
        "padding_mode": ("border", "reflection", "zeros"),
    },
    "NegativeLogLikelihoodLoss": {"reduction": _REDUCTIONS},
    "Pad": {"mode": ("constant", "edge", "reflect", "wrap")},
    "Resize": {
        "mode": ("cubic", "linear", "nearest"),
        "nearest_mode": ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor"),
        "keep_aspect_ratio_policy": ("not_larger", "not_smaller", "stretch"),
        "coordinate_transformation_mode": (
            *("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric"),
            *("pytorch_half_pixel", "tf_crop_and_resize", "tf_half_pixel_for_nn"),
        ),
    },
    "SoftmaxCrossEntropyLoss": {"reduction": _REDUCTIONS},
    "TensorScatter": {"mode": ("circular", "linear")},
}
# In whichever standard operator has them.
_POSITIVE = frozenset(
    {"blocksize", "dilations", "group", "kernel_shape", "num_groups", "size", "strides"}
)

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_POOL = f"{_WINDOW} ceil_mode count_include_pad"
_ATTENTION = "mask_filter_value num_heads scale unidirectional"
_UNSHARED = f"{_ATTENTION} do_rotary=0 past_present_share_buffer=0"
# What the lowerings of the runtime's own operators know: how many leading inputs, and which
# attributes. `name=a|b` allows only those values.
_CONTRIB_ROWS = {
    "Attention": (6, f"{_UNSHARED} qkv_hidden_sizes rotary_embedding_dim"),
    "QAttention": (9, _UNSHARED),
    "MultiHeadAttention": (8, _ATTENTION),
    "GroupQueryAttention": (
        16,
        """causal do_rotary k_norm_epsilon k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads
        local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output=0 rotary_interleaved
        scale sliding_window_cache smooth_softmax softcap v_quant_type=NONE""",
    ),
    "RotaryEmbedding": (
        4,
        "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=0.0|1.0",
    ),
    "CausalConvWithState": (
        4,
        """activation=none|silu|swish channels_last=0 dilation input_channel_offset=0
        input_channels=0 ndim=1 state_channels_last=-1|0 state_length=0 state_update_capacity=0
        state_window=0""",
    ),
    "Gelu": (1, ""),
    "BiasGelu FastGelu": (2, ""),
    "QuickGelu": (1, "alpha"),
    "SimplifiedLayerNormalization": (2, "axis epsilon stash_type"),
    "SkipLayerNormalization": (5, "epsilon"),
    "SkipSimplifiedLayerNormalization": (4, "epsilon"),
    "EmbedLayerNormalization": (9, "epsilon mask_index_type"),
    "QEmbedLayerNormalization": (18, "epsilon"),
    "FusedMatMul TransposeMatMul": (2, "alpha transA transB transBatchA transBatchB"),
    "FusedGemm": (
        3,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    ),
    "Conv FusedConv": (4, f"{_WINDOW} activation activation_params group"),
    "AveragePool GlobalAveragePool GlobalMaxPool MaxPool": (1, f"{_POOL} storage_order"),
    "ReorderInput ReorderOutput": (1, "channels channels_last"),
    "Upsample": (1, "coordinate_transformation_mode mode scales"),
    "MatMulNBits": (6, "K N accuracy_level bits block_size weight_prepacked"),
    "MatMulBnb4": (3, "K N block_size quant_type=0|1 training_mode transB"),
    "GatherBlockQuantized": (4, "bits block_size gather_axis quantize_axis"),
    "DequantizeLinear QuantizeLinear": (3, "axis"),
    "DynamicQuantizeLSTM": (
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
    "DynamicQuantizeMatMul QLinearSigmoid": (5, ""),
    "MatMulIntegerToFloat": (7, ""),
    "QGemm": (9, "alpha transA transB"),
    "QLinearAdd QLinearMul": (8, ""),
    "QLinearAveragePool QLinearGlobalAveragePool": (5, f"{_POOL} channels_last"),
    "QLinearConcat": (2**16, "axis"),
    "QLinearConv": (9, f"{_WINDOW} channels_last group"),
    "QLinearLeakyRelu": (5, "alpha"),
    "QLinearSoftmax": (5, "axis opset"),
    "QLinearWhere": (9, ""),
}
_CONTRIB = {op: row for ops, row in _CONTRIB_ROWS.items() for op in ops.split()}


def check_attributes(node: onnx.NodeProto) -> None:
    if (node.domain, node.op_type) in LOWERINGS and schema_of(node.op_type, node.domain) is None:
        _check_contrib(node)
    choices = _ANY_OPERATOR | _CHOICES.get(standard_op(node), {})
    for each in node.attribute if standard_op(node) else ():
        numbers = each.ints or [each.i if each.type == each.INT else 1]
        # An empty text is how some exporters leave out auto_pad.
        if each.name in choices and each.s and attribute(node, each.name) not in choices[each.name]:
            wanted = f"one of {', '.join(choices[each.name])}"
        elif each.name in _POSITIVE and min(numbers) < 1:
            wanted = "positive"
        else:
            continue
        raise ValueError(
            f"The model's node {label(node)} has {each.name}={attribute(node, each.name)!r:.80}, "
            f"but that must be {wanted}."
        )


def _check_contrib(node: onnx.NodeProto) -> None:
    """No schema of ONNX's covers these, and each release of the runtime may add an option."""
    inputs, listed = _CONTRIB.get(node.op_type, (1, ""))
    known = dict(each.partition("=")[::2] for each in listed.split())
    unknown = [f"its input {name!r:.80}" for name in node.input[inputs:] if name]
    for each in node.attribute:
        value, allowed = read_attribute(each), known.get(each.name)
        if allowed is None or (allowed and str(value) not in allowed.split("|")):
            unknown.append(f"{each.name:.80}={value!r:.80}")
    if unknown:
        raise UnsupportedOperatorError.using(f"node {label(node)}", unknown[0])
