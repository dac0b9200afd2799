"""Reverse-mode differentiation: the backward walk, and the rules."""

from ortdata._autodiff.backward import gradients, own_rule, pull_back, with_gradient
from ortdata._autodiff.control_flow import (
    LimitError,
    Subgraph,
    conditional,
    looped,
    scanned,
    scanned_by_row,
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
from ortdata._autodiff.rules.attention import AttentionSettings, ScoreTables
from ortdata._autodiff.rules.gathering import as_rows
from ortdata._autodiff.rules.losses import cross_entropy, cross_entropy_with_derivative, one_hot
from ortdata._autodiff.rules.ragged_attention import ragged_attention
from ortdata._autodiff.rules.sequences import SEQUENCE_OPERATORS
from ortdata._autodiff.user_code import UserTensor, call_user
