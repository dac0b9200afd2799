"""Refuses a value of an attribute that the rules would misread, such as one from a later opset."""

import onnx

from ortdata._onnx.model import attribute, label, standard_op

_PADDINGS = ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")
_SCATTERINGS = ("add", "max", "mean", "min", "mul", "none")
_REDUCTIONS = ("mean", "none", "sum")
_CHOICES: dict[str, dict[str, tuple[str, ...]]] = {
    **{key: {"auto_pad": _PADDINGS} for key in ["AveragePool", "LpPool", "MaxPool"]},
    **{key: {"auto_pad": _PADDINGS} for key in ["Conv", "ConvInteger", "ConvTranspose"]},
    **{key: {"mode": ("CRD", "DCR")} for key in ["DepthToSpace", "SpaceToDepth"]},
    **{key: {"reduction": _SCATTERINGS} for key in ["ScatterElements", "ScatterND"]},
    "Gelu": {"approximate": ("none", "tanh")},
    "GridSample": {
        "mode": ("bicubic", "bilinear", "cubic", "linear", "nearest"),
        "padding_mode": ("border", "reflection", "zeros"),
    },
    "NegativeLogLikelihoodLoss": {"reduction": _REDUCTIONS},
    "Pad": {"mode": ("constant", "edge", "reflect", "wrap")},
    "QLinearConv": {"auto_pad": _PADDINGS},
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


def check_attributes(node: onnx.NodeProto) -> None:
    choices = _CHOICES.get(standard_op(node), {})
    for each in node.attribute if standard_op(node) else ():
        # An empty text is how some exporters leave out auto_pad.
        if each.name in choices and each.s and attribute(node, each.name) not in choices[each.name]:
            wanted = f"one of {', '.join(choices[each.name])}"
        elif (
            each.name in _POSITIVE
            and min(each.ints or [each.i if each.type == each.INT else 1]) < 1
        ):
            wanted = "positive"
        else:
            continue
        raise ValueError(
            f"The model's node {label(node)} has {each.name}={attribute(node, each.name)!r:.80}, "
            f"but that must be {wanted}."
        )
