"""Mixed precision: products and convolutions in 16 bits, and all else in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ortdata._ir.tensor import Tensor

_PRODUCTS, _CONVOLUTIONS = ("Gemm", "MatMul"), ("Conv", "ConvTranspose")
_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}


@dataclass(frozen=True)
class Precision:
    name: str
    # Without 16-bit kernels, float32 ones run on rounded inputs and their results are rounded.
    # That is what a GPU computes, since it accumulates in float32.
    has_kernels: bool

    def apply(
        self, op: str, add: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]
    ) -> Sequence[Tensor | None]:
        """Add a node of the user's model by `add(inputs)`, in 16 bits if it is one to narrow."""
        if op not in _PRODUCTS + _CONVOLUTIONS or inputs[0].dtype != np.float32:
            return add(inputs)
        narrow = helper.tensor_dtype_to_np_dtype(_TYPES[self.name])
        # ONNX has convolutions in bfloat16 only from a later opset than the step's.
        is_native = self.has_kernels and (op in _PRODUCTS or self.name == "float16")
        working = narrow if is_native else np.float32
        (result,) = add([None if x is None else x.cast(narrow).cast(working) for x in inputs])
        return [result.cast(narrow).cast(np.float32)]
