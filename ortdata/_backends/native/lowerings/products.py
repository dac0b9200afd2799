"""Matmuls."""

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import kernel
from ortdata._ir import Node


def multiply(
    assembler: Assembler,
    a: Strided,
    b: Strided,
    out: Strided,
    addend: Strided | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    relu: bool = False,
    bfloat16: bool = False,
) -> Strided:
    """out = alpha * a @ b + beta * addend, with the batch axes and the addend broadcast."""
    a, b = (assembler.broadcast(x, [*out.shape[:-2], *x.shape[-2:]]) for x in (a, b))
    if addend is not None:
        addend = assembler.broadcast(assembler.plain_rows(addend), out.shape)
    assembler.call("product", a, b, addend, out, float(alpha), float(beta), relu, bfloat16)
    return out


@kernel("Gemm", "MatMul")
def _matmul(
    assembler: Assembler, node: Node, a: Strided, b: Strided, addend: Strided | None = None
) -> list[Strided]:
    shape = list(node.output.shape)
    if b.rank == 1:
        b, shape = assembler.reshape(b, [b.size, 1]), [*shape, 1]
    if a.rank == 1:
        a, shape = assembler.reshape(a, [1, a.size]), [*shape[:-1], 1, shape[-1]]
    a, b = a.swapped() if node["transA"] else a, b.swapped() if node["transB"] else b
    settings = {
        name: node[name]
        for name in ("alpha", "beta", "relu", "bfloat16")
        if name in node.attributes
    }
    out = assembler.empty(a.dtype, shape)
    multiply(assembler, a, b, out, None if node["beta"] == 0 else addend, **settings)
    return [assembler.reshape(out, node.output.shape)]
