"""LSTM, GRU and RNN: a loop for each direction, or in inference perhaps the runtime's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ortdata._autodiff.rules import recurrent_cells as cells
from ortdata._autodiff.rules.composite import differentiable
from ortdata._autodiff.rules.recurrent_loop import differentiable_scan
from ortdata._autodiff.rules.table import Call, UnsupportedOperatorError, lowering
from ortdata._ir import Shape, ShapeError, Step, Tensor, Tensors, may_equal, scan


class _Recurrence(NamedTuple):
    cell: Callable[[cells.Direction], cells.Cell]
    gates: int
    states: int
    activations: list[str]


_RECURRENCES = {
    "RNN": _Recurrence(cells.rnn, 1, 1, ["Tanh"]),
    "GRU": _Recurrence(cells.gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": _Recurrence(cells.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_BATCH_FIRST = ("X", "initial_h", "initial_c")

Inputs = dict[str, Tensor]


@lowering(*_RECURRENCES)
def _recurrent(call: Call) -> list[Tensor]:
    given = {name: x for name, x in zip(_INPUTS, call.inputs, strict=False) if x is not None}
    if call["layout"]:
        given |= {name: given[name].transpose(1, 0, 2) for name in _BATCH_FIRST if name in given}
    call = _completed(call, given)
    inputs = _checked(call, given)
    # The runtime's kernels take float32 alone, and with time first. Ours are the faster.
    is_ours = call.graph.has_own_kernels and _cell_kernel(call)
    is_fused = not (call.mode.training or is_ours) and inputs["X"].dtype == np.float32
    y, *states = _fused(call, inputs) if is_fused else _looped(call, inputs)
    if call["layout"]:
        return [y.transpose(2, 0, 1, 3), *(state.transpose(1, 0, 2) for state in states)]
    return [y, *states]


def _completed(call: Call, inputs: Inputs) -> Call:
    """The call with the attributes whose defaults depend on others."""
    if call["direction"] not in _REVERSED:
        raise UnsupportedOperatorError(
            f"{call.op} has direction {call['direction']!r}, not one of {', '.join(_REVERSED)}."
        )
    usual = _RECURRENCES[call.op].activations * len(_REVERSED[call["direction"]])
    names = call["activations"] or usual
    # RNN's default has two names, even for one direction.
    if len(names) != len(usual) and (call.op, len(names)) != ("RNN", 2):
        raise ShapeError(f"{call.op} has the activations {names}, but needs {len(usual)} of them.")
    size = call["hidden_size"] or inputs["R"].shape[-1]
    if not isinstance(size, int):
        raise ShapeError(f"{call.op} needs a hidden_size, as the shape of its weights is dynamic.")
    settings = {"activations": names[: len(usual)], "hidden_size": size, "layout": call["layout"]}
    return replace(call, attributes=call.attributes | settings)


def _checked(call: Call, inputs: Inputs) -> Inputs:
    """The inputs, with every length stated in terms of X's."""
    if (x := inputs["X"]).rank != 3:
        raise ShapeError(f"{call.op} takes X with three axes, but it has shape {x.shape}.")
    (steps, rows, features), size = x.shape, call["hidden_size"]
    if isinstance(steps, int) and steps == 0:
        raise ShapeError(f"{call.op} is given sequences of no steps. Pad them to one or more.")
    count, gates = len(_REVERSED[call["direction"]]), _RECURRENCES[call.op].gates * size
    shapes: dict[str, Shape] = {
        "X": x.shape,
        "W": (count, gates, features),
        "R": (count, gates, size),
        "B": (count, 2 * gates),
        "sequence_lens": (rows,),
        "initial_h": (count, rows, size),
        "initial_c": (count, rows, size),
        "P": (count, 3 * size),
    }
    for name, given in inputs.items():
        if not may_equal(given.shape, shapes[name]):
            raise ShapeError(
                f"{call.op}'s input {name} has shape {given.shape}, but X of shape {x.shape} and "
                f"a hidden_size of {size} need {shapes[name]}."
            )
    return {name: given.assuming(shapes[name]) for name, given in inputs.items()}


def _fused(call: Call, inputs: Inputs) -> list[Tensor]:
    steps, rows, _ = inputs["X"].shape
    state = (inputs["R"].shape[0], rows, call["hidden_size"])
    shapes = [(steps, *state), *[state] * _RECURRENCES[call.op].states]
    operands = [inputs.get(name) for name in _INPUTS]
    return call.graph.add_node(call.op, operands, call.attributes | {"layout": 0}, shapes)


def _looped(call: Call, inputs: Inputs) -> list[Tensor]:
    graph, x, kind = call.graph, inputs["X"], _RECURRENCES[call.op]
    (steps, rows, _), size = x.shape, call["hidden_size"]
    flags = _REVERSED[call["direction"]]
    valid = _valid_steps(inputs["sequence_lens"], x) if "sequence_lens" in inputs else None
    zeros = graph.full([size, rows], 0, x.dtype)
    starts = [_by_direction(inputs, name) for name in ("initial_h", "initial_c")[: kind.states]]
    runs = []
    for index, direction in enumerate(_directions(call, inputs)):
        states = [zeros if (h := each[index]) is None else h.transpose(1, 0) for each in starts]
        runs.append(_run(direction, x, states, valid, reverse=flags[index]))
    y, *last = (graph.concat(parts, -2).swap_last_axes() for parts in zip(*runs, strict=True))
    # Exporters then put the directions side by side, which undoes this transposition.
    y = y.reshape([steps, rows, len(flags), size]).transpose(0, 2, 1, 3)
    return [y, *(h.reshape([rows, len(flags), size]).transpose(1, 0, 2) for h in last)]


def _directions(call: Call, inputs: Inputs) -> list[cells.Direction]:
    count, gates, _ = inputs["R"].shape
    activations = cells.read_activations(call, call["activations"])
    each = len(_RECURRENCES[call.op].activations)
    inputs = {"B": call.graph.full([count, 2 * gates], 0, inputs["X"].dtype)} | inputs
    weights = zip(*(_by_direction(inputs, name) for name in "WRBP"), strict=True)
    directions = []
    for index, (w, r, b, peepholes) in enumerate(weights):
        input_bias, hidden_bias = b.split(0, [gates, gates])
        own = activations[index * each : (index + 1) * each]
        directions.append(cells.Direction(call, w, r, input_bias, hidden_bias, peepholes, own))
    return directions


def _by_direction(inputs: Inputs, name: str) -> list[Any]:
    count: Any = inputs["R"].shape[0]
    if name not in inputs:
        return [None] * count
    return [part.squeeze(0) for part in inputs[name].split(0, [1] * count)]


def _run(
    direction: cells.Direction, x: Tensor, states: Tensors, valid: Tensor | None, *, reverse: bool
) -> list[Tensor]:
    """The hidden state at every step, then the last states, with the batch as their last axis."""
    run = _as_composite if _cell_kernel(direction.call) else _scanned
    y, *last = run(direction, x, states, valid, reverse)
    if valid is None:
        return [y, *last]
    # As in the runtime's kernels, a sequence of no steps ends in zeros, whatever it starts from.
    return [y * valid, *(state * valid.reduce("ReduceMax", 0) for state in last)]


def _cell_kernel(call: Call) -> str | None:
    """The kernel's name, if the cell is one of torch's."""
    count, peepholes = len(_REVERSED[call["direction"]]), call.input(_INPUTS.index("P"))
    if call["clip"] is not None or peepholes is not None or call["input_forget"]:
        return None
    if call.op == "GRU" and not call["linear_before_reset"]:
        return None
    if call.op == "RNN" and call["activations"] == ["Relu"] * count:
        return "relu_rnn"
    is_usual = call["activations"] == _RECURRENCES[call.op].activations * count
    return call.op.lower() if is_usual else None


def _as_composite(
    direction: cells.Direction, x: Tensor, states: Tensors, valid: Tensor | None, reverse: bool
) -> list[Tensor]:
    names = ("input_weights", "hidden_weights", "input_bias", "hidden_bias")
    inputs = [x, *(getattr(direction, name) for name in names), valid, *states]

    def expand(x: Tensor, *leaves: Any) -> list[Tensor]:
        own = replace(direction, **dict(zip(names, leaves, strict=False)))
        return _scanned(own, x, leaves[5:], leaves[4], reverse)

    (steps, rows, _), size = x.shape, direction.size
    gates, around = (steps, rows, direction.hidden_weights.shape[0]), (steps + 1, rows, size)
    return differentiable(
        "RecurrentDirection",
        inputs,
        {"cell": _cell_kernel(direction.call), "reverse": reverse},
        expand,
        saved=[(x.dtype, shape) for shape in (gates, around, around)],
        by_kernel=[place for place in range(len(inputs)) if place != 5],
    )


def _scanned(
    direction: cells.Direction, x: Tensor, states: Tensors, valid: Tensor | None, reverse: bool
) -> list[Tensor]:
    cell = _RECURRENCES[direction.call.op].cell(direction)
    sequences = [_projected(x, *projection) for projection in cell.projections]
    step = cell.step
    if valid is not None:
        step, sequences = _holding(step), [*sequences, valid]
    if direction.call.mode.training:
        last, (y,) = differentiable_scan(step, states, sequences, direction.leaves, reverse=reverse)
    else:
        last, (y,) = scan(step, states, sequences, reverse=reverse)
    return [y, *last]


def _projected(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Every step's input times the weights, as (steps, gates, rows)."""
    steps, rows, features = x.shape
    flat = weights.op("Gemm", x.reshape([steps * rows, features]), transB=1) + bias.unsqueeze(1)
    return flat.reshape([weights.shape[0], steps, rows]).transpose(1, 0, 2)


def _valid_steps(lengths: Tensor, x: Tensor) -> Tensor:
    """One within each sequence and zero after it, as (steps, 1, rows)."""
    lengths = lengths.cast(np.int64)
    valid = (x.graph.arange(x.shape[0]).unsqueeze(1) < lengths).cast(np.int64)
    # Reversing changes nothing, but makes the runtime refuse a length that is out of range.
    # onnxruntime 1.19 leaves an empty sequence's part of the result unwritten, hence the factor.
    checked = valid * valid.op("ReverseSequence", lengths, time_axis=0, batch_axis=1)
    return checked.cast(x.dtype).assuming(x.shape[:2]).unsqueeze(1)


def _holding(step: Step) -> Step:
    """The step, with a last slice that is zero for the rows whose states must stay as they are."""

    def held(states: Tensors, slices: Tensors) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        *inputs, valid = slices
        moved, results = step(states, inputs)
        valid = valid.detach()
        pairs = zip(moved, states, strict=True)
        return [new * valid + old * (1 - valid) for new, old in pairs], results

    return held
