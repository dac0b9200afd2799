"""Backpropagation through time, for any step that is written in operators with rules.

The step is differentiated once. The forward loop stacks just what that gradient reads, a second
loop runs it the other way, and each weight's gradient is summed over time outside both.
"""

from collections.abc import Mapping, Sequence

from ortdata._autodiff.rules.table import Gradients
from ortdata._ir import Body, Node, Step, Tensor, Tensors, placeholders, scan_body, unaliased


def differentiable_scan(
    step: Step,
    states: Tensors,
    sequences: Tensors,
    weights: Mapping[Tensor, Tensor],
    *,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """`scan`, with gradients. `weights` maps each leaf that `step` reads to what it stands for."""
    # The engine imports the rules, and so this module.
    from ortdata._autodiff.backward import pull_back, with_gradient

    count = len(states)
    carried, slices = placeholders(states), placeholders(sequences, sliced=True)
    next_states, results = step(carried, slices)
    inputs, outputs = [*carried, *slices], [*next_states, *results]
    upstream = placeholders(outputs)
    grads = pull_back(outputs, upstream, [*inputs, *weights])
    input_grads, weight_grads = grads[: len(inputs)], grads[len(inputs) :]

    # Everything that is needed for every step at once, and which of the two loops gives it.
    wanted = [*input_grads[count:], *(x for grad in weight_grads for x in _factors(grad))]
    wanted = list(dict.fromkeys(map(unaliased, wanted)))
    forward = Body.between(inputs, outputs).tensors
    late = [x for x in wanted if x not in forward]
    back_outputs = [*input_grads[:count], *late]
    read = _reads_among(forward, upstream, back_outputs)
    saved = [*map(unaliased, results), *read, *(x for x in wanted if x in forward)]
    saved = [x for x in dict.fromkeys(saved) if x not in slices]

    body = Body.between(inputs, [*next_states, *saved])
    last, stacks = scan_body(body, states, sequences, reverse=reverse)
    stacked = dict(zip([*slices, *saved], [*sequences, *stacks], strict=True))

    values = [*last, *(stacked[unaliased(x)] for x in results)]

    def backward(places: Sequence[int], grads: Mapping[int, Tensor]) -> Gradients:
        given = [grads.get(k, x.graph.full(x.shape, 0, x.dtype)) for k, x in enumerate(values)]
        body = Body.between([*upstream, *read], back_outputs)
        history = [*given[count:], *(stacked[x] for x in read)]
        first, stacks = scan_body(body, given[:count], history, reverse=not reverse)
        known = stacked | dict(zip(late, stacks, strict=True))
        over_time = [known[unaliased(grad)] for grad in input_grads[count:]]
        found = [*first, *over_time, *(_summed(grad, known) for grad in weight_grads)]
        return [found[place] for place in places]

    joined = with_gradient(values, [*states, *sequences, *weights.values()], backward)
    return joined[:count], joined[count:]


def times(matrix: Tensor, columns: Tensor) -> Tensor:
    """A weight times a step's columns. The gradient transposes the weight once, not every step."""

    def rule(_: Node, grad: Tensor) -> Gradients:
        transposed = matrix.transpose(1, 0).detach()
        return grad.op("Gemm", columns, transB=1), transposed.op("Gemm", grad)

    return matrix.graph.alias(matrix.op("Gemm", columns), [matrix, columns], rule)


def side_by_side(stack: Tensor) -> Tensor:
    """(steps, features, rows) as (features, steps * rows)."""
    steps, features, rows = stack.shape
    return stack.transpose(1, 0, 2).reshape([features, steps * rows])


def _reads_among(forward: set[Tensor], upstream: Tensors, outputs: Tensors) -> list[Tensor]:
    """The forward step's tensors that the backward step reads."""
    nodes = Body.between([*upstream, *forward], outputs).nodes
    return [x for x in Body([], outputs, nodes).captures if x in forward]


def _factors(grad: Tensor) -> Sequence[Tensor]:
    """The two sides of an outer product, which is summed over time as one Gemm, else the whole."""
    gemm = unaliased(grad).made_by("Gemm")
    return gemm.inputs if gemm and gemm.attributes == {"transB": 1} else [grad]


def _summed(grad: Tensor, stacked: Mapping[Tensor, Tensor]) -> Tensor:
    stacks = [stacked[unaliased(x)] for x in _factors(grad)]
    if len(stacks) == 1:
        return stacks[0].sum(0)
    left, right = map(side_by_side, stacks)
    return left.op("Gemm", right, transB=1)
