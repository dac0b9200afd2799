"""Reverse-mode differentiation: the backward walk, and the rules."""

from ortdata._autodiff.backward import gradients, own_rule, pull_back, with_gradient
from ortdata._autodiff.control_flow import Subgraph, conditional, looped, scanned
from ortdata._autodiff.links import (
    OutputKind,
    before_link,
    binary_logits,
    class_logits,
    is_squashed,
    output_kind,
)
from ortdata._autodiff.rules import (
    DIFFERENTIABLE,
    LOWERINGS,
    RULES,
    Call,
    Gradients,
    Mode,
    Rule,
    UnsupportedOperatorError,
)
from ortdata._autodiff.rules.activations import softplus
from ortdata._autodiff.rules.sequences import SEQUENCE_OPERATORS
from ortdata._autodiff.user_code import UserTensor, call_user

__all__ = [
    "DIFFERENTIABLE",
    "LOWERINGS",
    "RULES",
    "SEQUENCE_OPERATORS",
    "Call",
    "Gradients",
    "Mode",
    "OutputKind",
    "Rule",
    "Subgraph",
    "UnsupportedOperatorError",
    "UserTensor",
    "before_link",
    "binary_logits",
    "call_user",
    "class_logits",
    "conditional",
    "gradients",
    "is_squashed",
    "looped",
    "output_kind",
    "own_rule",
    "pull_back",
    "scanned",
    "softplus",
    "with_gradient",
]
