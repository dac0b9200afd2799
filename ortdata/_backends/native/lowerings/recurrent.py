"""One direction of an RNN, an LSTM or a GRU.

The inputs are x, the two weights, their biases, the valid steps, and the first states. The outputs
are every hidden state, the last states, and then what the gradient reads: the gates, and the hidden
state and the memory around each step. States and results have the batch as their last axis.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.matmul import multiply
from ortdata._backends.native.lowerings.reductions import summed
from ortdata._backends.native.table import kernel
from ortdata._ir import Dim, Node


@kernel("RecurrentDirection")
def _forward(assembler: Assembler, node: Node, *inputs: Any) -> list[Strided]:
    x, w, r, input_bias, hidden_bias, valid, *first = inputs
    gates, *states = (assembler.empty(y.dtype, y.shape) for y in node.outputs[-3:])
    steps, reverse = x.shape[0], node["reverse"]
    multiply(
        assembler, assembler.flatten(x, 2), w.swapped(), assembler.flatten(gates, 2), input_bias
    )

    def at(state: Strided, step: Dim) -> Strided:
        return assembler.reshape(state.sliced(0, step, 1), state.shape[1:]).swapped()

    for state, given in zip(states, first, strict=False):
        assembler.copy(given, at(state, steps if reverse else 0))
    arguments = [
        gates,
        *states,
        *_settings(assembler, node, r, valid),
        assembler.dense(hidden_bias),
    ]
    assembler.call(node["cell"], *arguments, sizes=(*gates.shape, r.shape[1]))
    last = [at(state, 0 if reverse else steps) for state in states[: len(first)]]
    return [states[0].sliced(0, int(not reverse), steps).swapped(), *last, gates, *states]


@kernel("RecurrentDirectionGradient")
def _backward(
    assembler: Assembler, node: Node, *inputs: Any
) -> list[Strided | Callable[[], Strided]]:
    count = 2 if node["cell"] == "lstm" else 1
    x, w, r, _, _, valid = inputs[:6]
    gates, hidden, memory, upstream, *of_last = inputs[-4 - count :]
    upstream = upstream.swapped()
    upstream = upstream if upstream.strides[-1] == 1 else assembler.dense(upstream)
    of_states = [assembler.copy(grad.swapped()) for grad in of_last]
    of_gates = assembler.empty(gates.dtype, gates.shape)
    of_recalled = assembler.empty(gates.dtype, gates.shape) if node["cell"] == "gru" else of_gates
    arguments = [gates, hidden, memory, *_settings(assembler, node, r, valid), upstream]
    arguments += [of_states[0], of_states[-1], of_gates, of_recalled]
    assembler.call(f"{node['cell']}_gradient", *arguments, sizes=(*gates.shape, r.shape[1]))
    of_gates, of_recalled = (assembler.flatten(each, 2) for each in (of_gates, of_recalled))
    before = hidden.sliced(0, int(node["reverse"]), x.shape[0])

    def of_x() -> Strided:
        out = assembler.empty(x.dtype, x.shape)
        multiply(assembler, of_gates, w, assembler.flatten(out, 2))
        return out

    def of_weights(grad: Strided, read: Strided, like: Strided) -> Callable[[], Strided]:
        out = assembler.empty(like.dtype, like.shape)
        return lambda: multiply(assembler, grad.swapped(), assembler.flatten(read, 2), out)

    of_bias = cache(lambda grad: summed(assembler, grad, [0]))
    return [
        of_x,
        of_weights(of_gates, x, w),
        of_weights(of_recalled, before, r),
        lambda: of_bias(of_gates),
        lambda: of_bias(of_recalled),
        *(grad.swapped() for grad in of_states),
    ]


def _settings(assembler: Assembler, node: Node, r: Strided, valid: Strided | None) -> list[Any]:
    return [assembler.dense(r), valid and assembler.flatten(valid, 1), node["reverse"]]
