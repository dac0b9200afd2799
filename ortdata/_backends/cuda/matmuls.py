"""Matmuls that are too small or too thin to gain from cuBLAS, as sums of products."""

from ortdata._backends.cuda.stages import Index, LaunchPart, emit, literal
from ortdata._backends.cuda.sums import SMALL_MATMUL, Operand, Sum
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._ir import Node, typical

# Of multiplications: up to here a tile of ours is level with cuBLAS's, and shares its launch.
_MEDIUM = 2**26
# With a side this short, the time goes into reading the other two.
_THIN = 16


def suits_a_kernel(node: Node, tensor_cores: bool) -> bool:
    depth, y = node.inputs[0].shape[0 if node["transA"] else -1], node.output
    if y.size * depth <= (_MEDIUM if tensor_cores else SMALL_MATMUL):
        return True
    return tensor_cores and min(map(typical, [depth, *y.shape[-2:]])) <= _THIN


def matmul(
    tensor_cores: bool,
    assembler: Assembler,
    node: Node,
    a: Strided,
    b: Strided,
    addend: Strided | None = None,
) -> list[Strided]:
    """Both operands are spread over the result's axes and one more, the depth."""
    shape = list(node.output.shape)
    if b.rank == 1:
        b, shape = b.viewed([b.size, 1], [*b.strides, 0]), [*shape, 1]
    if a.rank == 1:
        a, shape = a.viewed([1, a.size], [0, *a.strides]), [*shape[:-1], 1, shape[-1]]
    a, b = a.swapped() if node["transA"] else a, b if node["transB"] else b.swapped()
    out, space = assembler.empty(a.dtype, shape), [*shape, a.shape[-1]]
    operands = _with_axis(a, a.rank - 1), _with_axis(b, b.rank - 2)
    alpha, beta = (float(node.attributes.get(name, 1)) for name in ("alpha", "beta"))

    def finish(stage: LaunchPart, index: Index) -> list[str]:
        lines = [f"total *= T({literal(alpha)});"] * (alpha != 1)
        if addend is not None and beta:
            value = stage.load(assembler.broadcast(addend, shape), index)
            lines.append(f"total += T({literal(beta)}) * T({value});")
        return lines + ["Relu(total, total);"] * bool(node["relu"])

    factors = [Operand(assembler.broadcast(x, space)) for x in operands]
    emit(assembler, Sum(factors, _with_axis(out, out.rank), finish).stages(tensor_cores))
    return [assembler.reshape(out, node.output.shape)]


def _with_axis(x: Strided, axis: int) -> Strided:
    shape, strides = list(x.shape), list(x.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return x.viewed(shape, strides)
