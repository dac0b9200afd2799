"""Large gradients are computed last, in the activations' memory, and no result changes."""

import numpy as np
import pytest

from ortdata._autodiff import Mode, gradients
from ortdata._backends import PORTABLE
from ortdata._ir import Graph, Guards
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests.importer.files import normal, parse
from tests.kernels.running import run, written
from tests.kernels.test_twins import assert_close

WIDTH = 768


def backward(shape, example, layers=3, wide=WIDTH):
    """The gradients of a chain of matmuls, the first of which takes rows of this shape."""
    weights = {f"w{at}": (shape[-1] if at == 0 else wide, wide) for at in range(layers)}
    body = " ".join(f"m{at} = MatMul(x{at}, w{at}) x{at + 1} = Tanh(m{at})" for at in range(layers))
    free = ", ".join("?" * len(shape))
    model = parse(body, f"(float[{free}] x0) => (float[{free}] x{layers})", **weights)
    graph, guards = Graph(), Guards({"x0": example})
    dims = [guards.name(dim) if isinstance(dim, str) else dim for dim in shape]
    inputs = {
        name: graph.input(name, np.float32, x) for name, x in ({"x0": dims} | weights).items()
    }
    (y,) = trace(import_model(model), [f"x{layers}"], inputs, Mode())
    feeds = {name: normal(*x, seed=at) / 30 for at, (name, x) in enumerate(weights.items())}
    return gradients(y, [inputs[name] for name in weights]), feeds | {"x0": normal(*example)}


@pytest.mark.parametrize(
    ("shape", "example", "is_postponed"),
    [
        ((8, WIDTH), (8, WIDTH), True),
        (("rows", WIDTH), (8, WIDTH), True),
        (("rows", WIDTH), (400, WIDTH), False),
        # A later batch may be far longer.
        (("rows", "steps", WIDTH), (2, 4, WIDTH), False),
    ],
)
def test_a_gradient_waits_only_if_its_operands_are_smaller(shape, example, is_postponed):
    outputs, feeds = backward(shape, example)
    (region,) = written(outputs).graph.node
    kernels = [line.split()[0] for line in region.attribute[0].s.decode().splitlines()]
    last_derivative = len(kernels) - kernels[::-1].index("chain")
    assert kernels[last_derivative:].count("matmul") == (3 if is_postponed else 1)
    for found, wanted in zip(run(outputs, feeds), run(outputs, feeds, PORTABLE), strict=True):
        assert_close(found, wanted)
