"""Matmuls."""

from enum import IntEnum
from typing import Any

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.quantized import Quantized
from ortdata._backends.native.table import kernel
from ortdata._ir import Node, Tensor, operands

# The library's `kFlatColumns` and `kFlatRows`.
_TALL, _THIN = 384, 32


class Rounding(IntEnum):
    """What a matmul in bfloat16 rounds besides its operands, as in the library."""

    NOTHING = 0
    # Before alpha and the addend.
    SUMS = 1
    RESULTS = 2


def _is_frozen(x: Tensor, depth: int = 8) -> bool:
    """Whether it follows from constants in a few nodes, as a weight that is cast or scaled does."""
    if x.is_constant or x.node is None or depth == 0:
        return x.is_constant
    return all(_is_frozen(each, depth - 1) for each in operands(x.node))


def multiply(
    assembler: Assembler,
    a: Strided,
    b: Strided,
    out: Strided,
    addend: Strided | None = None,
    low: Strided | None = None,
    up: Strided | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    relu: bool = False,
    bfloat16: bool = False,
    rounds: Rounding = Rounding.NOTHING,
    int8: bool = False,
    is_frozen: bool = False,
) -> Strided:
    """out = alpha * (a @ b + low @ up) + beta * addend. Batch axes and the addend broadcast."""

    def batched(x: Strided | None) -> Strided | None:
        return x and assembler.broadcast(x, [*out.shape[:-2], *x.shape[-2:]])

    is_frozen |= b.buffer.tensor is not None and b.buffer.tensor.is_constant
    floats, codes, is_transposed = (
        (None, b.arguments, b.is_transposed) if isinstance(b, Quantized) else (b, (None,), False)
    )
    if addend is not None:
        addend = assembler.broadcast(assembler.plain_rows(addend), out.shape)
    views = [batched(a), batched(floats), addend, out, batched(low), batched(up), *codes]
    flags = [relu, bfloat16, is_frozen, is_transposed, int8, int(rounds)]
    assembler.call(
        "matmul", *views, float(alpha), float(beta), *flags, sizes=(*out.shape, a.shape[-1])
    )
    return out


def _is_better_transposed(a: Strided, b: Strided) -> bool:
    """As for the gradient of a low-rank factor, whose few columns would not fill the vectors."""
    m, n = a.shape[0], b.shape[-1]
    is_thin = isinstance(m, int) and isinstance(n, int) and m >= _TALL and 1 < n <= _THIN
    is_of_rows = a.rank == b.rank == 2 and a.strides[0] == b.strides[1] == 1
    return is_thin and is_of_rows and b.buffer.tensor is None


@kernel("Gemm", "MatMul", "JoinedGemm", decodes=1)
def _matmul(
    assembler: Assembler,
    node: Node,
    a: Strided,
    b: Strided,
    addend: Strided | None = None,
    low: Strided | None = None,
    up: Strided | None = None,
) -> list[Strided]:
    shape = list(node.output.shape)
    if b.rank == 1:
        b, shape = assembler.reshape(b, [b.size, 1]), [*shape, 1]
    if a.rank == 1:
        a, shape = assembler.reshape(a, [1, a.size]), [*shape[:-1], 1, shape[-1]]
    a, b = a.swapped() if node["transA"] else a, b.swapped() if node["transB"] else b
    a = assembler.dense(a) if node["int8"] else a
    settings: dict[str, Any] = {
        name: node[name]
        for name in ("alpha", "beta", "relu", "bfloat16", "rounds", "int8")
        if name in node.attributes
    }
    if addend is None and low is None and _is_better_transposed(a, b):
        out = assembler.empty(a.dtype, shape[::-1])
        return [multiply(assembler, b.swapped(), a.swapped(), out, **settings).swapped()]
    out = assembler.empty(a.dtype, shape)
    settings["is_frozen"] = _is_frozen(node.inputs[1])
    multiply(assembler, a, b, out, None if node["beta"] == 0 else addend, low, up, **settings)
    return [assembler.reshape(out, node.output.shape)]
