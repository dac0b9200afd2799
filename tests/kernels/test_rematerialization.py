"""What the backward pass computes again is not kept for it, and no result changes."""

import numpy as np
import pytest
from onnx import parser

from ortdata._autodiff import Mode, gradients
from ortdata._backends import PORTABLE
from ortdata._backends.native import rematerialization
from ortdata._ir import Graph
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests.kernels.running import run, written
from tests.kernels.test_twins import assert_close

GATED = """<ir_version: 10, opset_import: ["": 21]>
gated (float[rows, 3, 8] x, float[8] s, float[8, 40] g, float[8, 40] u, float[40, 8] d)
    => (float[rows, 3, 8] y) {
    n = LayerNormalization(x, s) gate = MatMul(n, g) up = MatMul(n, u) open = Sigmoid(gate)
    active = Mul(gate, open) both = Mul(active, up) y = MatMul(both, d)
}"""
SHAPES = {"x": (20, 3, 8), "s": (8,), "g": (8, 40), "u": (8, 40), "d": (40, 8)}


def chains(model):
    (region,) = model.graph.node
    lines = region.attribute[0].s.decode().splitlines()
    return [line.split() for line in lines if line.startswith("chain")]


@pytest.mark.parametrize("rows", [20, "rows"])
def test_a_gate_is_one_chain_forward_and_is_computed_again_backward(rows, monkeypatch):
    graph, shapes = Graph(), SHAPES | {"x": (rows, 3, 8)}
    inputs = {name: graph.input(name, np.float32, shape) for name, shape in shapes.items()}
    (y,) = trace(import_model(parser.parse_model(GATED)), ["y"], inputs, Mode())
    outputs = [y * 2, *gradients(y, [*inputs.values()])]
    assert sum("Sigmoid" in chain for chain in chains(written(outputs))) == 1

    monkeypatch.setattr(rematerialization, "WORTH_SAVING", 1)
    forward, _ = (chain for chain in chains(written(outputs)) if "Sigmoid" in chain)
    assert forward.count("Mul") == 2
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    for found, wanted in zip(run(outputs, feeds), run(outputs, feeds, PORTABLE), strict=True):
        assert_close(found, wanted)
