"""Replays a user's model as a graph of the IR."""

from ortdata._onnx.tracing.chunks import trace_rows
from ortdata._onnx.tracing.inputs import batch_axes, graph_inputs
from ortdata._onnx.tracing.reach import (
    learnable_weights,
    needed_inputs,
    needed_nodes,
    obstacles,
    running_statistics,
)
from ortdata._onnx.tracing.replay import Replay, trace
