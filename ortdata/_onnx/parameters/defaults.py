"""The rule for what trains by default, which ONNX does not mark.

Each array is judged by what the file records of it, then by its role, and then by its values. The
first of these that has an answer decides.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._ir import Kind, operator_of
from ortdata._onnx.parameters import records, values
from ortdata._onnx.parameters.names import is_made_up
from ortdata._onnx.parameters.preprocessing import preprocessing
from ortdata._onnx.parameters.roles import Dataflow, Role, Use

_NAMED_AS_LEARNED = re.compile(r"weight|bias|gamma|beta|kernel|param|\.[wb]_\d", re.IGNORECASE)
# TensorFlow's and Paddle's names for a variable.
_NAMED_AS_VARIABLE = re.compile(r"(/ReadVariableOp(_\d+)?:0|\.[wb]_0)$")
_NAMED_AS_BUFFER = re.compile(
    r"((running|moving)_(mean|var|variance)|inv_freq|_buffer|(^|\.)(mean|std|eps|epsilon))(:0)?$"
)
# What remains of a constant once an optimizer has made an initializer of it.
_NAMED_AS_CONSTANT = re.compile(
    r"(/.*)?/Constant(OfShape)?(_\d+)?_output_0(_\d+)?"
    r"|(cos|full|masked_fill|ones|sin|tril|triu|where|zeros)(_\d+)?|.*/(ones|zeros)(_\d+)?:0"
)


class Status(Enum):
    TRAINS = auto()
    # A parameter, which trains only if it is asked for.
    FROZEN = auto()
    # No parameter.
    CONSTANT = auto()


class Verdict(NamedTuple):
    """The reason completes a sentence that begins with "it". A plain parameter needs none."""

    status: Status
    reason: str = ""


_TRAINS = Verdict(Status.TRAINS)


class DefaultsRule:
    """Judges the arrays of one file. `lifted` are the initializers that were Constant nodes."""

    def __init__(
        self, model: onnx.ModelProto, weights: Mapping[str, np.ndarray], lifted: set[str]
    ) -> None:
        self._flow = flow = Dataflow(model.graph, weights)
        self._literals = lifted | flow.arrays.keys() - weights.keys()
        self._producer, self._origins = model.producer_name, records.torch_origins(model.graph)
        self._is_torchscript = self._producer == "pytorch" and not self._origins
        self._is_unoptimized = records.is_as_torchscript_wrote(model)
        self._preprocessing = preprocessing(flow, self._literals)
        stored = {use.role for name, use in flow.uses.items() if name not in self._literals}
        # Such a file would have made an initializer of any other parameter too.
        least = Role.NONE if self._producer == "pytorch" else Role.BIAS
        self._has_initializers = any(role >= least for role in stored)

    def verdicts(self) -> dict[str, Verdict]:
        found = {}
        for name, use in self._flow.uses.items():
            array = self._flow.arrays[name]
            found[name] = (
                self._by_record(name, array, use)
                or self._by_role(name, array, use)
                or self._by_values(name, array, use)
            )
        return found

    def _by_record(self, name: str, array: np.ndarray, use: Use) -> Verdict | None:
        is_filler = use.role is not Role.AFFINE and values.is_filled(array)
        if name in self._origins:
            if not self._origins[name]:
                return Verdict(Status.CONSTANT, "is a buffer or a constant in PyTorch")
            # No exporter records `requires_grad`, and a layer's fixed weight is a parameter too.
            return None if use.role is Role.WEIGHT or values.is_mask(array) else _TRAINS
        if self._producer == "skl2onnx" and use.role < Role.BIAS:
            return Verdict(Status.CONSTANT, "is no coefficient in scikit-learn")
        if name in self._literals:
            is_bare = use.role <= Role.NONE
            is_beside = self._has_initializers and (self._producer == "pytorch" or is_bare)
            if is_beside or not array.ndim or (is_filler and (is_bare or self._has_initializers)):
                return Verdict(Status.CONSTANT, "is a Constant node")
        elif _NAMED_AS_CONSTANT.fullmatch(name) and (use.role is Role.NONE or is_filler):
            return Verdict(Status.CONSTANT, "is named as a constant")
        if _NAMED_AS_BUFFER.search(name) and use.role is not Role.STATISTIC:
            return Verdict(Status.FROZEN if array.ndim else Status.CONSTANT, "is named as a buffer")
        return None

    def _by_role(self, name: str, array: np.ndarray, use: Use) -> Verdict | None:
        if use.role is Role.SETTING or not (array.ndim or self._is_variable(name, use)):
            return Verdict(Status.CONSTANT)
        if use.role in (Role.NONE, Role.BIAS) and values.is_mask(array):
            return Verdict(Status.CONSTANT, "is a mask")
        if name in self._preprocessing and not self._is_declared(name):
            return Verdict(Status.FROZEN, self._preprocessing[name])
        if use.role is Role.BIAS and self._is_filler_of_filter(array, use.node):
            return Verdict(Status.FROZEN, "is the zero bias of a fixed filter")
        if use.role is Role.WEIGHT or use.role is Role.NONE:
            before = self._flow.source_of(use.node)
            if before is not None and before.op_type == "Softmax" and values.is_progression(array):
                return Verdict(Status.FROZEN, "holds the bins of a distribution")
            return None
        return _TRAINS

    def _by_values(self, name: str, array: np.ndarray, use: Use) -> Verdict:
        if reason := values.formula(array):
            return Verdict(Status.FROZEN, reason)
        if use.role is Role.WEIGHT or self._is_declared(name):
            return _TRAINS
        if self._looks_written(name, array, use):
            return Verdict(Status.FROZEN, "holds round numbers")
        is_in_doubt = operator_of(use.node).kind in Kind.ELEMENTWISE | Kind.CONCATENATION
        return Verdict(Status.TRAINS, "is no layer's weight or bias" * is_in_doubt)

    def _is_declared(self, name: str) -> bool:
        return bool(self._origins.get(name) or _NAMED_AS_LEARNED.search(name))

    def _is_variable(self, name: str, use: Use) -> bool:
        """Whether its name shows it to be of the model's state, and no literal."""
        if not self._is_torchscript or not records.is_torchscript_node(use.node):
            return bool(_NAMED_AS_VARIABLE.search(name))
        if records.FOLDED_BY_TORCHSCRIPT.fullmatch(name):
            # The exporters that name no module fold literals into initializers too.
            return self._is_unoptimized and use.node.name.startswith("/")
        # `t` and `v` are names that only other tools make up.
        is_chosen = self._is_unoptimized or not is_made_up(name)
        return is_chosen and operator_of(use.node).kind in Kind.ELEMENTWISE

    def _is_filler_of_filter(self, bias: np.ndarray, node: onnx.NodeProto) -> bool:
        if bias.any() or operator_of(node).kind not in Kind.LINEAR:
            return False
        return any(values.formula(self._flow.arrays[n]) for n in self._flow.operands(node))

    def _looks_written(self, name: str, array: np.ndarray, use: Use) -> bool:
        """A new parameter is often one round number throughout, so there the name must tell."""
        is_unnamed = is_made_up(name) or self._producer == "tf2onnx"
        is_literal = name in self._literals or (is_unnamed and not self._is_variable(name, use))
        if array.size == 1:
            return is_literal and values.is_simple_number(array)
        if values.is_filled(array):
            return is_literal and not records.FOLDED_BY_TORCHSCRIPT.fullmatch(name)
        return (is_literal or array.size >= values.ENOUGH) and values.is_round(array)
