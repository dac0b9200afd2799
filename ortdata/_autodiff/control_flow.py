"""If, Loop and Scan, with gradients.

The backward pass of each is a branch or a loop of its own. It traces the body again and
differentiates that, so the forward pass keeps only what each iteration starts from.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ortdata._autodiff.backward import pull_back, with_gradient
from ortdata._autodiff.rules import Call, UnsupportedOperatorError
from ortdata._ir import Body, Dim, ShapeError, Tensor, Tensors, before_link, branch, choose, loop

# A loop whose states change shape is written out, for up to so many iterations.
_MAX_UNROLLED = 1024
# Of a loop whose length is known. The runtime cannot be interrupted while it runs one.
_MAX_ITERATIONS = 2**24


class LimitError(ValueError):
    """The model asks for more memory or time than any real one needs."""


@dataclass(frozen=True)
class Subgraph:
    """A body of the user's model, which can be traced any number of times."""

    # The outer values that it reads and that are known only at run time.
    captured: Sequence[Any]
    # (its inputs, what stands for each of `captured`, the iteration if it has one) -> its outputs
    trace: Callable[[Sequence[Any], Sequence[Any], Tensor | None], list[Any]]


def conditional(call: Call, then: Subgraph, otherwise: Subgraph, is_exact: bool) -> list[Tensor]:
    """If, on a condition that the data decides."""
    condition, captured = call.inputs[0].reshape([]), _tensors(then.captured)

    def traced(subgraph: Subgraph, inputs: Tensors) -> list[Tensor]:
        return _trace_branch(subgraph, [*map(_standing_for, inputs, captured)])

    bodies = []
    for each in (then, otherwise):
        try:
            bodies.append(branch(partial(traced, each), captured))
        except ShapeError:
            if not is_exact:
                raise
            # A branch for inputs of other shapes, such as a second sample rate.
            taken, holds = (otherwise, ~condition) if each is then else (then, condition)
            return _trace_branch(taken, _asserting(holds, captured))
    links = [_shared_link(*ends) for ends in zip(*(body.outputs for body in bodies), strict=True)]

    def unlinked(outputs: Tensors) -> list[Tensor]:
        return [_before(y, link) if link else y for y, link in zip(outputs, links, strict=True)]

    def backward(wanted: Sequence[int], grads: Mapping[int, Tensor]) -> Tensors:
        def run(subgraph: Subgraph, inputs: Tensors) -> Tensors:
            outputs = unlinked(traced(subgraph, inputs[: len(captured)]))
            upstream = inputs[len(captured) :]
            return pull_back([outputs[i] for i in grads], upstream, [inputs[i] for i in wanted])

        inputs = [*captured, *grads.values()]
        return choose(condition, *(branch(partial(run, x), inputs) for x in (then, otherwise)))

    values = choose(condition, *(_ending_in(unlinked(body.outputs), body) for body in bodies))
    pairs = zip(with_gradient(values, captured, backward), links, strict=True)
    return [y if link is None else y.op(link) for y, link in pairs]


def _ending_in(outputs: Tensors, body: Body) -> Body:
    """The branch with other outputs. Tracing it again would double the time with each nested If."""
    copies = [node for node in body.nodes if node.op == "Identity"]
    inner = Body.between([node.output for node in copies], outputs)
    return Body([], outputs, [*copies, *inner.nodes])


def _trace_branch(subgraph: Subgraph, captured: Tensors) -> list[Tensor]:
    return _tensors(subgraph.trace([], captured, None))


def _standing_for(entry: Tensor, outside: Tensor) -> Tensor:
    """A branch's input, from which `output_kind` can continue to the tensor outside."""
    alias = entry.graph.alias(entry, [entry], lambda _, grad: (grad,))
    assert alias.node is not None
    alias.node.attributes["outside"] = outside
    return alias


def _shared_link(a: Tensor, b: Tensor) -> str | None:
    """What both branches end in. It is applied after them, where a loss can undo it."""
    links = ("Sigmoid", "Softmax", "LogSoftmax")
    return next((op for op in links if all(_before(x, op) is not x for x in (a, b))), None)


def _before(y: Tensor, link: str) -> Tensor:
    if link == "Sigmoid":
        return y if (logits := before_link(y, link)) is None else logits
    node = y.made_by(link)
    return node.inputs[0] if node and node["axis"] in (-1, y.rank - 1) else y


def _asserting(holds: Tensor, tensors: Tensors) -> list[Tensor]:
    """The tensors, of which the floats cannot be computed unless the condition holds."""
    graph = holds.graph
    # One element cannot be reshaped to two.
    inputs = [graph.constant([1], np.float32), (2 - holds.cast(np.int64)).reshape([1])]
    one = graph.add_node("Reshape", inputs, {}, [(1,)])[0].detach().reshape([])
    return [x * one.cast(x.dtype) if x.is_float else x for x in tensors]


@dataclass(frozen=True)
class _Iteration:
    """What Loop and Scan share: states that are carried, and sequences that are read in step."""

    # (iteration, states, slices, captured) -> (whether to continue, next states, results)
    step: Callable[[Tensor, Tensors, Tensors, Tensors], tuple[Tensor, Tensors, Tensors]]
    states: Tensors
    sequences: Tensors
    captured: Tensors

    def run(self, count: Tensor | None, condition: Tensor | None) -> list[Tensor]:
        """The last states, then the stacked results."""

        def forward(i: Tensor, old: Tensors) -> tuple[Tensor, Tensors, Tensors]:
            slices = [_at(x, i) for x in self.sequences]
            continues, new, results = self.step(i, old, slices, self.captured)
            for a, b in zip(old, _tensors(new), strict=True):
                if a.shape != b.shape:
                    raise _ChangingShapeError(f"A loop's state goes from {a.shape} to {b.shape}.")
            return continues, new, [*results, *old]

        last, stacks, length = loop(forward, count, condition, self.states)
        if isinstance(length, int) and length > _MAX_ITERATIONS:
            raise LimitError(
                f"A loop has {length:,} iterations, but the limit is {_MAX_ITERATIONS:,}."
            )
        cut = len(stacks) - len(self.states)
        backward = partial(self._backward, stacks[cut:], length)
        inputs = [*self.states, *self.sequences, *self.captured]
        return with_gradient([*last, *stacks[:cut]], inputs, backward)

    def _backward(
        self, history: Tensors, length: Dim, wanted: Sequence[int], grads: Mapping[int, Tensor]
    ) -> Tensors:
        inputs = [*self.states, *self.sequences, *self.captured]
        graph, n_states = inputs[0].graph, len(self.states)
        first_captured = n_states + len(self.sequences)
        carried = [place for place, x in enumerate(self.states) if x.is_float]
        summed = [place for place in wanted if place >= first_captured]
        stacked = [place for place in wanted if n_states <= place < first_captured]
        results = [place for place in grads if place >= n_states]
        count = graph.constant(length, np.int64)

        def step(done: Tensor, sums: Tensors) -> tuple[Tensor, Tensors, Tensors]:
            i = count - 1 - done
            leaves = [_at(x, i).detach() for x in (*history, *self.sequences)]
            leaves += [
                x.detach() if p in summed else x for p, x in enumerate(self.captured, len(leaves))
            ]
            parts = leaves[:n_states], leaves[n_states:first_captured], leaves[first_captured:]
            _, new, found = self.step(i, *parts)
            ends = [[*new, *found][place] for place in (*carried, *results)]
            upstream = [*sums[: len(carried)], *(_at(grads[place], i) for place in results)]
            places = [*carried, *summed, *stacked]
            grad = dict(
                zip(places, pull_back(ends, upstream, [leaves[p] for p in places]), strict=True)
            )
            totals = [
                total + grad[p] for total, p in zip(sums[len(carried) :], summed, strict=True)
            ]
            return (
                graph.constant(True),
                [*(grad[p] for p in carried), *totals],
                [grad[p] for p in stacked],
            )

        starts = [graph.full(inputs[p].shape, 0, inputs[p].dtype) for p in (*carried, *summed)]
        starts[: len(carried)] = map(grads.get, carried, starts)
        sums, stacks, _ = loop(step, count, graph.constant(True), starts)
        found = [*sums, *(_reversed(x) for x in stacks)]
        by_place = dict(zip([*carried, *summed, *stacked], found, strict=True))
        return [by_place[place] for place in wanted]


class _ChangingShapeError(ShapeError):
    """A loop cannot stay one, as what it carries changes its shape or is a sequence."""


def looped(call: Call, body: Subgraph, invariant: Sequence[int]) -> list[Any]:
    """Loop. `invariant` has the places of the states that the body gives back as they came."""
    count, condition = (None if x is None else x.reshape([]) for x in map(call.input, (0, 1)))
    states, true = call.inputs[2:], call.graph.constant(True)
    changing = [place for place in range(len(states)) if place not in invariant]

    def step(
        i: Tensor, old: Tensors, _: Tensors, captured: Tensors
    ) -> tuple[Tensor, Tensors, Tensors]:
        given = dict(zip([*changing, *invariant], [*old, *captured], strict=False))
        inputs = [i, true, *(given[place] for place in range(len(states)))]
        continues, *outputs = body.trace(inputs, captured[len(invariant) :], i)
        return continues.reshape([]), [outputs[place] for place in changing], outputs[len(states) :]

    carried = [states[place] for place in changing]
    captured = [*(states[place] for place in invariant), *body.captured]
    try:
        iteration = _Iteration(step, _tensors(carried), [], _tensors(captured))
        outputs = iteration.run(count, true if condition is None else condition)
    except _ChangingShapeError as cause:
        outputs = _unrolled(_Iteration(step, carried, [], captured), count, condition, cause)
    last = dict(zip(changing, outputs, strict=False))
    return [*map(last.get, range(len(states)), states), *outputs[len(changing) :]]


def _unrolled(
    iteration: _Iteration, count: Tensor | None, condition: Tensor | None, cause: ShapeError
) -> list[Any]:
    graph = (count if count is not None else condition).graph  # type: ignore[union-attr]
    limit = np.inf if count is None else count.scalar
    continues = True if condition is None else condition.scalar
    states = iteration.states
    steps: list[Tensors] = []
    while continues and limit is not None and len(steps) < min(limit, _MAX_UNROLLED + 1):
        i = graph.constant(len(steps), np.int64)
        next_condition, states, results = iteration.step(i, states, [], iteration.captured)
        continues = next_condition.scalar
        steps.append([x.unsqueeze(0) for x in results])
    if None in (continues, limit) or not 0 < len(steps) <= _MAX_UNROLLED:
        raise ShapeError(
            f"{cause} It can be trained only if its number of iterations follows from the shapes, "
            f"and is from 1 to {_MAX_UNROLLED}."
        )
    return [*states, *(graph.concat(parts, 0) for parts in zip(*steps, strict=True))]


def scanned(call: Call, body: Subgraph) -> list[Tensor]:
    """Scan."""
    cut, true = len(call.inputs) - call["num_scan_inputs"], call.graph.constant(True)

    def layouts(side: str, count: int) -> Any:
        settings = (call[f"scan_{side}_{name}"] or [0] * count for name in ("axes", "directions"))
        return zip(*settings, strict=True)

    sequences = []
    for x, (axis, backwards) in zip(
        call.inputs[cut:], layouts("input", len(call.inputs) - cut), strict=True
    ):
        order = [axis % x.rank, *(other for other in range(x.rank) if other != axis % x.rank)]
        sequences.append(_reversed(x.transpose(*order)) if backwards else x.transpose(*order))

    def step(
        i: Tensor, old: Tensors, slices: Tensors, captured: Tensors
    ) -> tuple[Tensor, Tensors, Tensors]:
        outputs = body.trace([*old, *slices], captured, i)
        return true, outputs[:cut], outputs[cut:]

    iteration = _Iteration(step, call.inputs[:cut], sequences, _tensors(body.captured))
    outputs = iteration.run(call.graph.constant(sequences[0].shape[0], np.int64), true)
    for place, (axis, backwards) in enumerate(layouts("output", len(outputs) - cut), cut):
        y = _reversed(outputs[place]) if backwards else outputs[place]
        order = list(range(1, y.rank))
        order.insert(axis % y.rank, 0)
        outputs[place] = y.transpose(*order)
    return outputs


def scanned_by_row(call: Call, body: Subgraph) -> list[Tensor]:
    """The Scan of opset 8, which scans each row of a batch apart."""
    lengths, *rows = call.inputs
    if lengths is not None:
        raise UnsupportedOperatorError.using(call.op, "sequence_lens")
    settings = {**call.attributes, "scan_input_directions": call["directions"]}

    def step(
        _: Tensor, __: Tensors, row: Tensors, captured: Tensors
    ) -> tuple[Tensor, Tensors, Tensors]:
        one = replace(call, inputs=list(row), attributes=settings)
        return true, [], scanned(one, replace(body, captured=captured))

    count, true = call.graph.constant(rows[0].shape[0], np.int64), call.graph.constant(True)
    return _Iteration(step, [], rows, _tensors(body.captured)).run(count, true)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(x, list) for x in values):
        raise _ChangingShapeError("A sequence of tensors enters or leaves a body.")
    return list(values)


def _at(stack: Tensor, index: Tensor) -> Tensor:
    return stack.op("Gather", index, axis=0).assuming(stack.shape[1:])


def _reversed(stack: Tensor) -> Tensor:
    return stack.slice(0, -1, np.iinfo(np.int64).min, -1).assuming(stack.shape)
