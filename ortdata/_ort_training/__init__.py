"""Trains the artifacts of onnxruntime-training."""

from ortdata._ort_training.artifacts import fit_artifacts
