"""Reads a user's file: its opset, its parameters and its batch axis."""

from ortdata._onnx.importer.feeding import with_constants, with_text_encoded
from ortdata._onnx.importer.importer import import_model
