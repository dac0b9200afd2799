"""Marks the frozen front of a model, whose result for a row can be kept for the next epoch."""

from ortdata._passes.fronts.marking import Front, mark_front, marked_front
