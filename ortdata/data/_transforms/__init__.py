"""Stages that batch, join, map and reorder."""
