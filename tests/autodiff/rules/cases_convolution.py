from tests.autodiff.rules.harness import case, floats


def conv(op, x, w, bias=None, **attributes):
    """The batch and the spatial axes are left open. Channels and kernels never are."""
    inputs = [floats(*x), floats(*w), *([floats(bias)] if bias else [])]
    return case(op, *inputs, free=[(0, *range(2, len(x)))], **attributes)


CASES = [
    conv("Conv", (2, 3, 7), (4, 3, 3), 4),
    conv("Conv", (2, 3, 6, 5), (4, 3, 3, 3), 4, pads=[1, 1, 1, 1]),
    conv("Conv", (2, 4, 8, 7), (6, 2, 3, 2), group=2, strides=[2, 3], pads=[2, 0, 0, 1]),
    conv("Conv", (2, 3, 7, 6), (6, 1, 3, 3), 6, group=3, dilations=[2, 1]),
    conv("Conv", (2, 3, 6, 5), (4, 3, 1, 1), strides=[2, 2]),
    conv("Conv", (2, 2, 4, 5, 4), (3, 2, 2, 3, 2), strides=[1, 2, 1]),
    conv("Conv", (2, 2, 6, 5), (3, 2, 2, 4), auto_pad="SAME_LOWER"),
    conv(
        "Conv", (2, 2, 6, 7), (3, 2, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2], oracle="runtime"
    ),
    conv("Conv", (2, 2, 6, 7), (3, 2, 3, 3), auto_pad="VALID", strides=[2, 2], oracle="runtime"),
    conv("ConvTranspose", (2, 3, 4), (3, 2, 3), 2, pads=[1, 0]),
    conv("ConvTranspose", (2, 3, 3, 4), (3, 2, 2, 2), 2, strides=[2, 2]),
    conv("ConvTranspose", (1, 2, 2, 3, 2), (2, 2, 2, 2, 3), dilations=[2, 1, 1]),
    *(
        conv("ConvTranspose", (2, 4, 3, 4), (4, 3, 3, 4), strides=[2, 3], oracle="runtime", **more)
        for more in [
            {"group": 2, "output_padding": [1, 2], "pads": [1, 0, 1, 1]},
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER"},
            {"output_shape": [6, 10]},
            {"output_shape": [8, 14]},
            {"output_shape": [6, 10], "auto_pad": "SAME_UPPER"},
        ]
    ),
]
