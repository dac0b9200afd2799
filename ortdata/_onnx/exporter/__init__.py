"""Writes a user's file again, with trained weights and the outputs that are asked for."""

from ortdata._onnx.exporter.grafts import finish_graft, with_base_outputs
from ortdata._onnx.exporter.heads import Head, usual_loss
from ortdata._onnx.exporter.weights import as_exported, embed, for_inference, with_weights
from ortdata._onnx.model import is_plain
