"""The convolutions that a session saves at ORT_ENABLE_ALL, with their channels in blocks.

Such a tensor has the shape (rows, channels, height, width), but its elements are in the order
(rows, blocks, height, width, channels of a block). Where one of these nodes reads another, the two
changes of order cancel.
"""

from functools import cache

import numpy as np
from onnx import TensorProto, helper

from ortdata._autodiff.rules.fused import activated, own_attributes, plus
from ortdata._autodiff.rules.table import Call, UnsupportedOperatorError, lowering
from ortdata._ir import IR_VERSION, OPSET, Tensor
from ortdata._runtime import RUNTIME_ERRORS, Session

_DOMAIN = "com.microsoft.nchwc"


@cache
def _block() -> int:
    """The file does not state it: it runs only on processors like the one that it was saved on."""
    node = helper.make_node("ReorderInput", ["x"], ["y"], "probe", domain=_DOMAIN)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(_DOMAIN, 1)]
    graph = helper.make_graph([node], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    try:
        session = Session(model.SerializeToString(), threads=1)
    except RUNTIME_ERRORS as error:
        raise UnsupportedOperatorError(
            f"The model has nodes of {_DOMAIN}, which this processor cannot run. Save it at "
            "ORT_ENABLE_EXTENDED."
        ) from error
    return session.run({"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]


def _blocked(x: Tensor) -> Tensor:
    rows, channels, *image = x.shape
    split = x.reshape([rows, channels // _block(), _block(), *image])
    return split.transpose(0, 1, 3, 4, 2).reshape(x.shape)


def _plain(x: Tensor) -> Tensor:
    rows, channels, *image = x.shape
    split = x.reshape([rows, channels // _block(), *image, _block()])
    return split.transpose(0, 1, 4, 2, 3).reshape(x.shape)


@lowering("ReorderInput", domain=_DOMAIN)
def _reorder_input(call: Call) -> list[Tensor]:
    x = call.inputs[0].transpose(0, 3, 1, 2) if call["channels_last"] else call.inputs[0]
    return [_blocked(x.op("Pad", [0, -x.shape[1] % _block()], None, [1]))]


@lowering("ReorderOutput", domain=_DOMAIN)
def _reorder_output(call: Call) -> list[Tensor]:
    y = _plain(call.inputs[0]).slice(1, 0, call["channels"])
    return [y.transpose(0, 2, 3, 1) if call["channels_last"] else y]


@lowering("Conv", domain=_DOMAIN)
def _conv(call: Call) -> list[Tensor]:
    (x, weight), block, addend = call.inputs[:2], _block(), call.input(3)
    outputs, inputs, *window = weight.shape
    inner = block if inputs >= block else 1
    split = weight.reshape([outputs // block, inputs // inner, *window, inner, block])
    weight = split.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape)
    # A first layer reads its few channels as they are.
    x = _plain(x) if inputs >= block or call["group"] == outputs else x
    y = call.standard("Conv", x, weight, call.input(2), **own_attributes(call, "Conv"))
    return [_blocked(activated(call, plus(y, None if addend is None else _plain(addend))))]


@lowering("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", domain=_DOMAIN)
def _pool(call: Call) -> list[Tensor]:
    x = _plain(call.inputs[0])
    return [_blocked(call.standard(call.op, x, **own_attributes(call, call.op)))]


@lowering("Upsample", domain=_DOMAIN)
def _upsample(call: Call) -> list[Tensor]:
    scales = call.graph.constant(call["scales"], np.float32)
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    settings |= own_attributes(call, "Resize")
    return [_blocked(call.standard("Resize", _plain(call.inputs[0]), None, scales, **settings))]
