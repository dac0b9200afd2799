"""The passes that leave a graph to ONNX Runtime's own kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ortdata._backends.draft import Draft, Pass, Target
from ortdata._backends.portable.fuse import fuse_gemms
from ortdata._backends.portable.matmul_fusion import fuse_matmuls
from ortdata._ir import Node, Tensor, computing


def _expand_composites(draft: Draft) -> Draft:
    return replace(draft, nodes=computing(draft.outputs.values()))


def on_nodes(rewrite: Callable[[Sequence[Node], Sequence[Tensor]], list[Node]]) -> Pass:
    return lambda draft: replace(draft, nodes=rewrite(draft.nodes, list(draft.outputs.values())))


# Standard operators alone, for any runtime.
PORTABLE: Target = (_expand_composites, on_nodes(fuse_gemms))
# With the fused operators of ONNX Runtime's CPU provider.
STANDARD_CPU: Target = (*PORTABLE, on_nodes(fuse_matmuls))
