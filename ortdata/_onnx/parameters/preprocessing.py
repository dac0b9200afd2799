"""Finds the arrays that prepare the input, before it meets anything that is learned."""

import re
from math import prod

import numpy as np
import onnx

from ortdata._onnx.model import Port
from ortdata._onnx.parameters.roles import Dataflow, Role, is_arithmetic, is_view
from ortdata._onnx.parameters.values import formula, is_per_feature, is_progression

_NAMED_AS_STATISTIC = re.compile(
    r"(^|[\W_])(means?|mu|sigma|stds?|stddev|var|variance)($|[\W_])"
    r"|(^|/)(normalization|rescaling)(_\d+)*/",
    re.IGNORECASE,
)
_STANDARDISES = "standardises the input"


def preprocessing(flow: Dataflow, literals: set[str]) -> dict[str, str]:
    """Each such array, with what it does. `literals` are those that were Constant nodes."""
    found: dict[str, str] = {}
    raw, standardised, is_spectrum = {port.name for port in flow.inputs}, set[str](), False
    for node in flow.nodes:
        if not raw.issuperset(data := flow.data(node)):
            continue
        is_prepared = not standardised.isdisjoint(data)
        for step in () if is_prepared else _standardisation(flow, node):
            found |= dict.fromkeys(flow.operands(step), _STANDARDISES)
            # A single number may only change the unit, before the statistics of each feature.
            if any(flow.arrays[name].size > 1 for name in flow.operands(step)):
                standardised.add(step.output[0])
        is_learned = False
        for name in flow.operands(node):
            array, role = flow.arrays[name], flow.uses[name].role
            is_named = name in literals or _NAMED_AS_STATISTIC.search(name)
            if role is Role.NONE and is_arithmetic(node) and is_named:
                found[name] = _STANDARDISES
            elif role is Role.WEIGHT or is_progression(array):
                if {each.op_type for each in _next(flow, node)} == {"Cos", "Sin"}:
                    found[name] = "gives the frequencies of Fourier features"
                elif (
                    is_spectrum and (array >= 0).all() and 2 * np.count_nonzero(array) < array.size
                ):
                    found[name] = "is a filter bank"
            if name in found or role is Role.SETTING or (role is Role.NONE and array.size == 1):
                continue
            why = formula(array)
            is_spectrum |= bool(why) and role is Role.WEIGHT
            is_learned |= not why and (role is not Role.BIAS or bool(array.any()))
        if not is_learned:
            raw.update(node.output)
            standardised.update(node.output if is_prepared else ())
    return found


def _standardisation(flow: Dataflow, first: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The shift and the scale that begin here, unless they multiply and then add, as layers do."""
    steps = [first] if _is_by_feature(flow, first) else []
    shifts_first = first.op_type in ("Add", "Sub")
    for second in _next(flow, first) if steps else ():
        if _is_by_feature(flow, second) and (second.op_type in ("Add", "Sub")) != shifts_first:
            steps = [first, second]
    is_shown = any(step.op_type in ("Div", "Sub") for step in steps)
    return steps if is_shown or (shifts_first and len(steps) == 2) else []


def _is_by_feature(flow: Dataflow, node: onnx.NodeProto) -> bool:
    if not is_arithmetic(node) or not (names := flow.operands(node)):
        return False
    rows = {prod(n or 0 for n in (Port.of(port).shape or (0, 0))[1:]) for port in flow.inputs}
    fit = (is_per_feature(flow.arrays[n]) or flow.arrays[n].size in rows for n in names)
    return all(fit) and all(flow.uses[name].role is Role.NONE for name in names)


def _next(flow: Dataflow, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes that read this one's result, looking through views and scalar factors."""
    pending, found = [node], list[onnx.NodeProto]()
    while pending:
        for reader in flow.readers[pending.pop().output[0]]:
            is_plain = is_arithmetic(reader) and len(flow.data(reader)) == 1
            is_scalar = is_plain and not flow.operands(reader)
            (pending if is_view(reader) or is_scalar else found).append(reader)
    return found
