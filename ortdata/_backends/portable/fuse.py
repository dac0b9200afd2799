"""Merges sums and scales into a Gemm. This needs the finished graph, to know who else reads it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortdata._ir import Node, ReadOnce, Tensor, reads, rewritten


def fuse_gemms(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> list[Node]:
    return rewritten(nodes, outputs, _fused)


def _fused(node: Node, read_once: ReadOnce) -> Node | None:
    for product, other in _both_orders(node):
        gemm = (
            read_once(product, "Gemm") if product.known_shape == node.output.known_shape else None
        )
        if gemm and (merged := _merge(node, gemm, other, read_once(other, "Mul"))):
            return merged
    return None


def _both_orders(node: Node) -> list[list[Tensor]]:
    return [reads(node), reads(node)[::-1]] if node.op in ("Add", "Mul") else []


def _merge(node: Node, gemm: Node, other: Tensor, scaling: Node | None) -> Node | None:
    if node.op == "Mul":
        if not _fits_attribute(other):
            return None
        scaled = {name: gemm[name] * other.scalar for name in ("alpha", "beta")}
        return replace(gemm, attributes=gemm.attributes | scaled, outputs=node.outputs)
    if gemm.input(2) is not None:
        return None
    beta = 1.0
    if scaling and _fits_attribute(scaling.inputs[1]):
        other, beta = scaling.inputs[0], scaling.inputs[1].scalar
    attributes = gemm.attributes | {"beta": beta}
    return replace(gemm, inputs=[*gemm.inputs, other], attributes=attributes, outputs=node.outputs)


def _fits_attribute(factor: Tensor) -> bool:
    # Attributes are float32, and would round a float64 factor.
    return factor.scalar is not None and factor.dtype == np.float32
