"""Keeps a stage's elements, in memory or on disk."""
