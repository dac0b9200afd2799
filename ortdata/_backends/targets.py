"""A target is a list of passes, from a step's outputs to the nodes that one runtime runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ortdata._backends.cuda.lowering import lower_to_launches
from ortdata._backends.cuda.substitutes import expand_in_order, substitute
from ortdata._backends.draft import Draft
from ortdata._backends.native.lowering import lower_to_regions
from ortdata._backends.portable.cpu_kernels import tuned_for_cpu
from ortdata._backends.portable.fuse import fuse_gemms
from ortdata._backends.portable.matmul_fusion import fuse_matmuls
from ortdata._backends.portable.tiling import tiled
from ortdata._backends.portable.views import viewed_inputs, viewed_outputs
from ortdata._ir import Node, Tensor, computing

Pass = Callable[[Draft], Draft]
Target = Sequence[Pass]


def _expand_composites(draft: Draft) -> Draft:
    return replace(draft, nodes=computing(draft.outputs.values()))


def _tile_state(draft: Draft) -> Draft:
    return replace(
        draft, outputs=tiled(draft.outputs, draft.options.viewable, draft.options.threads)
    )


def _view_outputs(draft: Draft) -> Draft:
    outputs, views = viewed_outputs(draft.outputs, draft.options.viewable)
    return replace(draft, outputs=outputs, views={**draft.views, **views})


def _view_inputs(draft: Draft) -> Draft:
    nodes, parts = viewed_inputs(draft.nodes, draft.graph.inputs, draft.options.viewable)
    views = {x.name: view for x, view in parts.items()}
    return replace(draft, nodes=nodes, parts=list(parts), views={**draft.views, **views})


def _on_nodes(rewrite: Callable[[Sequence[Node], Sequence[Tensor]], list[Node]]) -> Pass:
    return lambda draft: replace(draft, nodes=rewrite(draft.nodes, list(draft.outputs.values())))


# Standard operators alone, for any runtime.
PORTABLE: Target = (_expand_composites, _on_nodes(fuse_gemms))
# Standard operators that the CUDA provider runs exactly, and can capture.
CUDA: Target = (substitute, expand_in_order, _on_nodes(fuse_gemms), _on_nodes(fuse_matmuls))
# The portable graph, tuned for ONNX Runtime's own CPU kernels.
STANDARD_CPU: Target = (
    _tile_state,
    _view_outputs,
    *PORTABLE,
    _on_nodes(fuse_matmuls),
    _on_nodes(tuned_for_cpu),
    _view_inputs,
)
NATIVE: Target = (lower_to_regions,)
# For a graph with fixed shapes.
NATIVE_CUDA: Target = (substitute, lower_to_launches)
