"""A composite node whose gradient is another, each with its expansion."""

from collections.abc import Callable, Sequence
from typing import Any

from ortdata._autodiff.rules.table import Gradients
from ortdata._ir import Node, Tensor, TensorType


def differentiable(
    op: str,
    inputs: Sequence[Tensor | None],
    attributes: dict[str, Any],
    expand: Callable[..., Sequence[Tensor]],
    *,
    saved: Sequence[TensorType] = (),
    by_kernel: Sequence[int] = (0,),
) -> list[Tensor]:
    """The results of `expand(*inputs)`, as the node `op`.

    Its gradient is the node `op + "Gradient"`, which reads the inputs, the results, what the kernel
    has `saved`, and the results' gradients. It gives those of the inputs at the places `by_kernel`.
    """
    leaves = [None if x is None else x.detach() for x in inputs]
    results = expand(*leaves)
    graph = results[0].graph

    def rule(node: Node, *grads: Tensor | None) -> Gradients:
        # The engine imports the rules, and so this module.
        from ortdata._autodiff.backward import pull_back

        upstream = [
            graph.full(y.shape, 0, y.dtype) if grad is None else grad.assuming(y.shape)
            for y, grad in zip(results, grads, strict=False)
        ]
        present = {place: leaf for place, leaf in enumerate(leaves) if leaf is not None}
        found = dict(zip(present, pull_back(results, upstream, [*present.values()]), strict=True))
        read, expansion = [*inputs, *node.outputs, *upstream], [found[place] for place in by_kernel]
        fused = graph.composite(f"{op}Gradient", read, attributes, expansion)
        found |= zip(by_kernel, fused, strict=True)
        return [found.get(place) for place in range(len(inputs))]

    return graph.composite(op, inputs, attributes, [*results, *saved], rule)[: len(results)]
