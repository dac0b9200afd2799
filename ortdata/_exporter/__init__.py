"""Writes a user's file again, with trained weights and the outputs that are asked for."""

from ortdata._exporter.heads import Scoring, with_labels, with_prediction
from ortdata._exporter.weights import as_exported, for_inference, with_weights

__all__ = [
    "Scoring",
    "as_exported",
    "for_inference",
    "with_labels",
    "with_prediction",
    "with_weights",
]
