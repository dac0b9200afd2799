"""Matmuls."""

from ortdata._autodiff.rules.table import Gradients, rule
from ortdata._ir import Node, Tensor


@rule("Gemm", broadcasts=True)
def _gemm(node: Node, grad: Tensor) -> Gradients:
    a, b = node.inputs[:2]
    trans_a, trans_b = node["transA"], node["transB"]

    def gemm(left: Tensor, right: Tensor, trans_left: int, trans_right: int) -> Tensor:
        return left.op("Gemm", right, transA=trans_left, transB=trans_right, alpha=node["alpha"])

    grad_a = gemm(b, grad, trans_b, 1) if trans_a else gemm(grad, b, 0, 1 - trans_b)
    grad_b = gemm(grad, a, 1, trans_a) if trans_b else gemm(a, grad, 1 - trans_a, 0)
    return grad_a.assuming(a.shape), grad_b.assuming(b.shape), grad * node["beta"]


@rule("MatMul", broadcasts=True)
def _matmul(node: Node, grad: Tensor) -> Gradients:
    a, b = node.inputs
    a_is_vector, b_is_vector = a.rank == 1, b.rank == 1
    if b_is_vector:
        b, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a_is_vector:
        a, grad = a.unsqueeze(-2), grad.unsqueeze(-2)
    grad_a, grad_b = grad @ b.swap_last_axes(), a.swap_last_axes() @ grad
    return (
        grad_a.squeeze(-2) if a_is_vector else grad_a,
        grad_b.squeeze(-1) if b_is_vector else grad_b,
    )
