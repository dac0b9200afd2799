"""Traces a user's model on the builder, and differentiates it."""

from ortdata._autodiff.backward import gradients, own_rule
from ortdata._autodiff.chunks import trace_rows
from ortdata._autodiff.links import (
    OutputKind,
    before_link,
    binary_logits,
    class_logits,
    is_squashed,
    output_kind,
)
from ortdata._autodiff.reach import (
    learnable_weights,
    needed_inputs,
    needed_nodes,
    obstacles,
    running_statistics,
)
from ortdata._autodiff.rules import Mode, Rule, UnsupportedOperatorError
from ortdata._autodiff.rules.activations import softplus
from ortdata._autodiff.tracing import Replay, trace
from ortdata._autodiff.user_code import UserTensor, call_user

__all__ = [
    "Mode",
    "OutputKind",
    "Replay",
    "Rule",
    "UnsupportedOperatorError",
    "UserTensor",
    "before_link",
    "binary_logits",
    "call_user",
    "class_logits",
    "gradients",
    "is_squashed",
    "learnable_weights",
    "needed_inputs",
    "needed_nodes",
    "obstacles",
    "output_kind",
    "own_rule",
    "running_statistics",
    "softplus",
    "trace",
    "trace_rows",
]
