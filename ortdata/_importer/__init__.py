"""Reads a user's file: its opset, its parameters and its batch axis."""

from ortdata._importer.importer import import_model

__all__ = ["import_model"]
