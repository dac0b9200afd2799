"""Recognises fixed preprocessing: a standardisation of the input, or a Fourier transform."""

import re
from math import prod

import numpy as np
import onnx

from ortdata._onnx.model import Port, standard_op
from ortdata._onnx.parameters.dataflow import (
    ARITHMETIC,
    PRODUCTS,
    REARRANGE,
    Dataflow,
    is_per_feature,
)

_NAMED_AS_STATISTIC = re.compile(
    r"(^|[\W_])(means?|mu|sigma|stds?|stddev|var|variance)($|[\W_])"
    r"|(^|/)(normalization|rescaling)(_\d+)*/",
    re.IGNORECASE,
)
# Shorter or fewer waves could be chance.
_MIN_WAVE, _MIN_FREQUENCIES = 8, 4
_MAX_WAVES_READ, _MAX_WAVE_READ = 32, 4096


class Preprocessing:
    """Follows the inputs up to the first array that may be learned.

    Attributes
    ----------
    fixed : dict
        The arrays on that way, each with the reason to hold it fixed.
    on_inputs : set
        The arrays that the inputs meet in plain arithmetic before any layer, fixed or not.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.fixed: dict[str, str] = {}
        self.on_inputs: set[str] = set()
        self._flow, self._is_spectrum = flow, False
        self._row_sizes = {_row_size(port) for port in flow.inputs}
        raw = {port.name for port in flow.inputs}
        before_layers, standardised = set(raw), set[str]()
        arithmetic: list[onnx.NodeProto] = []
        for node in flow.nodes:
            data, operands = flow.varying.intersection(node.input), flow.operands(node)
            is_arithmetic = standard_op(node) in ARITHMETIC
            if data <= before_layers and (is_arithmetic or not operands):
                before_layers.update(node.output)
                self.on_inputs.update(operands)
            if not data <= raw:
                continue
            arithmetic += [node] * is_arithmetic
            if is_arithmetic and operands and not data & standardised:
                steps = self._standardisation(node)
                found = [name for step in steps for name in flow.operands(step)]
                self.fixed |= dict.fromkeys(found, "standardises the input")
                standardised.update(step.output[0] for step in steps)
            self.fixed |= {name: why for name in operands if (why := self._reason(node, name))}
            if self.fixed.keys() >= set(operands) and not self._is_normalisation(node):
                raw.update(node.output)
                standardised.update(node.output if data & standardised else ())
        # With one feature or channel, the statistics are single numbers.
        if any(n.op_type in ("Div", "Sub") and flow.operands(n, 1) for n in arithmetic):
            singles = (name for node in arithmetic for name in flow.operands(node, 1))
            self.fixed |= {n: "standardises the input" for n in singles if flow.arrays[n].size == 1}

    def _is_normalisation(self, node: onnx.NodeProto) -> bool:
        """What follows one is its scale and bias."""
        return node.op_type.endswith("Normalization") or (
            standard_op(node) in ARITHMETIC
            and any(
                self._flow.in_norms.intersection(self._flow.operands(n)) for n in self._next(node)
            )
        )

    def _standardisation(self, first: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The shift and the scale that begin here, unless they look like a learned layer.

        That would multiply and then add.
        """
        steps = [first] if self._is_by_feature(first) else []
        shifts_first = first.op_type in ("Add", "Sub")
        for second in self._next(first) if steps else ():
            if self._is_by_feature(second) and (second.op_type in ("Add", "Sub")) != shifts_first:
                steps = [first, second]
        is_shown = any(step.op_type in ("Div", "Sub") for step in steps)
        return steps if is_shown or (shifts_first and len(steps) == 2) else []

    def _is_by_feature(self, node: onnx.NodeProto) -> bool:
        arrays = [self._flow.arrays[name] for name in self._flow.operands(node)]
        fits = all(is_per_feature(x) or x.size in self._row_sizes for x in arrays)
        return standard_op(node) in ARITHMETIC and bool(arrays) and fits

    def _reason(self, node: onnx.NodeProto, name: str) -> str | None:
        op, array = standard_op(node), self._flow.arrays[name]
        if op in ARITHMETIC and _NAMED_AS_STATISTIC.search(name):
            return "standardises the input"
        if op in PRODUCTS and is_sinusoidal(array):
            self._is_spectrum = True
            return "holds sinusoids"
        if op in PRODUCTS and self._is_spectrum and array.min() == 0 and (array == 0).mean() > 0.5:
            return "is a filter bank"
        is_basis = op in PRODUCTS or (op == "Mul" and _is_progression(array.ravel()))
        if is_basis and {each.op_type for each in self._next(node)} == {"Cos", "Sin"}:
            return "gives the frequencies of Fourier features"
        return None

    def _next(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that read this one's result, looking through layouts and scalar factors."""
        flow, pending = self._flow, [node]
        found: list[onnx.NodeProto] = []
        while pending:
            for reader in flow.readers[pending.pop().output[0]]:
                op, data = standard_op(reader), flow.varying.intersection(reader.input)
                is_scalar = op in ARITHMETIC and len(data) == 1 and not flow.operands(reader)
                if op != "Shape":
                    (pending if op in REARRANGE or is_scalar else found).append(reader)
        return found


def is_sinusoidal(array: np.ndarray) -> bool:
    """Whether a matrix holds waves of several frequencies, as Fourier bases and position tables do.

    Each point of a wave is a fixed multiple of the sum of its neighbours. A windowed basis is still
    a wave along its frequencies, with a seam where the cosines end and the sines begin.
    """
    matrix = array.squeeze()
    if matrix.ndim != 2:
        return False
    layouts = (waves[:, ::step] for waves in (matrix, matrix.T) for step in (1, 2))
    return any(_are_waves(waves) for waves in layouts if waves.shape[1] >= _MIN_WAVE)


def _are_waves(lines: np.ndarray) -> bool:
    x = lines[:_MAX_WAVES_READ, :_MAX_WAVE_READ].astype(np.float64)
    if not np.isfinite(x).all():
        return False
    x = x[x.any(axis=1)]
    x = x / abs(x).max(axis=1, keepdims=True, initial=0)
    middle, sums = x[:, 1:-1], x[:, :-2] + x[:, 2:]
    clear = np.ma.masked_inside(middle, -0.3, 0.3)
    factors = np.ma.median(sums / clear, axis=1).filled(0) if len(x) else np.zeros(0)
    misses = (abs(sums - factors[:, None] * middle) > 2e-3).sum(axis=1)
    is_wave = (misses <= 2).all() and (abs(factors) < 2.002).all()
    return bool(is_wave and len(np.unique(factors.round(2))) >= _MIN_FREQUENCIES)


def _is_progression(values: np.ndarray) -> bool:
    """Whether there is one step, or one ratio, from each value to the next."""
    if len(values) < 3 or not values.min() > 0 or not np.diff(values).all():
        return False
    return any(np.allclose(d, d[0], 1e-3) for d in (np.diff(values), np.diff(np.log(values))))


def _row_size(port: onnx.ValueInfoProto) -> int:
    return prod(length or 0 for length in (Port.of(port).shape or (0, 0))[1:])
