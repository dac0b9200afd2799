"""Uses of an operator that OPSET or the runtime lacks, and that only shapes or types show."""

import numpy as np

from ortdata._autodiff import Call
from ortdata._ir import Tensor


def in_older_operators(call: Call) -> Tensor | None:
    """The node's output, or None if the node can run as it is."""
    if call.op == "Gemm" and call.inputs[0].known_shape and call.inputs[0].rank != 2:
        return _batched_gemm(call)
    if call.op == "Mod" and call.inputs[0].is_float and not call["fmod"]:
        a, b = call.inputs
        return a - (a / b).op("Floor") * b
    is_unsigned_power = call.op == "Pow" and call.inputs[1].dtype.kind == "u"
    if is_unsigned_power or call.op in ("GatherND", "ScatterND"):
        call.inputs[1] = call.inputs[1].cast(np.int64)
    return None


def _batched_gemm(call: Call) -> Tensor:
    a, b, addend = call.inputs[0], call.inputs[1], call.input(2)
    a = a.swap_last_axes() if call["transA"] and a.rank > 1 else a
    result = a @ (b.swap_last_axes() if call["transB"] else b) * call["alpha"]
    return result if addend is None else result + addend * call["beta"]
