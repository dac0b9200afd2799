"""Computes only the positions on which the loss depends, and those that rows share only once."""

from ortdata._passes.compaction.attention import Attention
from ortdata._passes.compaction.demand import Demands
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.rewriter import compact, early_tensors, packings_for, paying_demands
from ortdata._passes.compaction.selections import Selector
