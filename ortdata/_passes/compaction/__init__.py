"""Computes only the positions on which the loss depends, and those that rows share only once."""

from ortdata._passes.compaction.rewriter import compact

__all__ = ["compact"]
