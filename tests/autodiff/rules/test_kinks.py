"""Ties, zeros and infinite masks, where finite differences say nothing and torch is the oracle."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.autodiff.rules.running import Traced

INF = np.inf
TIES = [[1, 1, 0], [0, 0, 0], [-2, 3, 3], [2, 0, -1], [2, 3, 4]]
MASKED = [[0, -INF, 1], [-INF, -INF, 2]]
AROUND = [-100, -3, -1, 0, 1, 3, 100]
PLACES = torch.tensor([0, 0, 1, 1, 2, 2])
ROWS = {"axes": [1]}

CASES = {
    "y = ReduceMax(x, axes)": (lambda x: x.amax(1, True), {"x": TIES}, ROWS),
    "y = ReduceMin(x)": (lambda x: x.amin((0, 1), True), {"x": [[1, 1], [1, 2]]}, {}),
    "y = ReduceProd(x, axes)": (lambda x: x.prod(1, True), {"x": TIES}, ROWS),
    "y = ReduceL1(x, axes)": (lambda x: x.norm(1, 1, True), {"x": TIES}, ROWS),
    "y = ReduceL2(x, axes)": (lambda x: x.norm(2, 1, True), {"x": TIES}, ROWS),
    "y = ReduceLogSumExp(x, axes)": (lambda x: x.logsumexp(1, True), {"x": MASKED}, ROWS),
    "y = Softmax(x)": (lambda x: x.softmax(1), {"x": MASKED}, {}),
    "y = LogSoftmax(x)": (lambda x: x.log_softmax(1), {"x": MASKED}, {}),
    "y = SoftmaxCrossEntropyLoss<ignore_index=-1>(x, labels)": (
        lambda x: functional.cross_entropy(x, torch.tensor([2, -1]), ignore_index=-1),
        {"x": MASKED},
        {"labels": [2, -1]},
    ),
    "y = Max(a, b)": (torch.maximum, {"a": [1, 2, -INF], "b": [1, 0, -INF]}, {}),
    "y = Min(x, x)": (lambda x: torch.minimum(x, x), {"x": AROUND}, {}),
    "y = Clip(x, low, high)": (lambda x: x.clamp(-1, 3), {"x": AROUND}, {"low": -1.0, "high": 3.0}),
    "y = Pow(a, b)": (torch.pow, {"a": [0, 0, 0, 2], "b": [0, 1, 2, 0]}, {}),
    "y = PRelu(x, slope)": (functional.prelu, {"x": AROUND, "slope": [0.25]}, {}),
    **{
        f"y = {op}(x)": (
            getattr(functional, op.lower().replace("yrelu", "y_relu")),
            {"x": AROUND},
            {},
        )
        for op in [
            "Relu",
            "LeakyRelu",
            "Elu",
            "Selu",
            "Celu",
            "Gelu",
            "Mish",
            "Softplus",
            "Softsign",
            "HardSwish",
        ]
    },
    "a = Mul(x, x) s = ReduceSum(a, axes) y = Sqrt(s)": (
        lambda x: x.norm(2, 1, True),
        {"x": TIES},
        ROWS,
    ),
    "q = Div(a, b) y = Atan(q)": (torch.atan2, {"a": [1, -2, 0], "b": [0, 0, 3]}, {}),
    "y = Abs(x)": (torch.abs, {"x": AROUND}, {}),
    **{
        f'y = ScatterElements<reduction="{ours}">(x, places, new)': (
            lambda x, new, theirs=theirs: x.scatter_reduce(0, PLACES, new, theirs),
            {"x": [2, 0, 3, 1], "new": [2, 2, 0, 1, 0, 5]},
            {"places": PLACES.tolist()},
        )
        for ours, theirs in [("mul", "prod"), ("max", "amax"), ("min", "amin")]
    },
}


def assert_equals_torch(nodes, function, inputs, constants):
    arrays = {name: np.float32(x) for name, x in inputs.items()}
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays.values()]
    wanted = function(*tensors)
    upstream = np.asarray(np.random.RandomState(0).uniform(1, 2, wanted.shape), np.float32)
    grads = torch.autograd.grad(wanted, tensors, torch.from_numpy(upstream))
    for dynamic_shapes in (True, False):
        traced = Traced(nodes, dynamic_shapes=dynamic_shapes, **arrays, **constants)
        found = [traced.value(), *traced.gradients(upstream)]
        for ours, theirs in zip(found, [wanted.detach(), *grads], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=False)
    return traced


@pytest.mark.parametrize("nodes", CASES)
def test_gradient_equals_torchs(nodes):
    assert_equals_torch(nodes, *CASES[nodes])


LAYER_NORM = """
    mean = ReduceMean(x, axes) centred = Sub(x, mean) square = Pow(centred, two)
    variance = ReduceMean(square, {}) shifted = Add(variance, eps) root = Sqrt(shifted)
    y = Div(centred, root)
"""
NUMBERS = {"one": 1.0, "two": 2.0, "half": 0.5, "eps": 0.1, "root2": 2**0.5, "zero": 0.0}


@pytest.mark.parametrize(("name", "axis"), [("axes", 1), ("others", 0)])
def test_layer_norm_is_recognised_only_where_both_means_agree(name, axis):
    def function(x):
        centred = x - x.mean(1, True)
        return centred / ((centred**2).mean(axis, True) + 0.1).sqrt()

    constants = NUMBERS | {"axes": [-1], "others": [0]}
    traced = assert_equals_torch(LAYER_NORM.format(name), function, {"x": TIES}, constants)
    assert ("Div" not in traced.operators[1]) == (name == "axes")


@pytest.mark.parametrize(
    ("ending", "scale"),
    [
        ("p = Mul(x, gate) y = Mul(p, half)", 1),
        ("p = Mul(half, x) y = Mul(p, gate)", 1),
        ("p = Mul(gate, half) y = Mul(x, p)", 1),
        ("p = Mul(x, gate) y = Mul(half, p)", 1),
        ("p = Mul(x, gate) y = Mul(p, two)", 4),
        ("p = Mul(x, half) q = Mul(p, gate) y = Mul(q, half)", 0.5),
    ],
)
def test_gelu_is_recognised_in_any_order(ending, scale):
    nodes = f"t = Div(x, root2) e = Erf(t) gate = Add(e, one) {ending}"
    traced = assert_equals_torch(
        nodes, lambda x: functional.gelu(x) * scale, {"x": AROUND}, NUMBERS
    )
    assert ("Gelu" in traced.operators[0]) == (scale <= 1)


def test_a_softmax_whose_nan_rows_are_zeroed_has_a_finite_gradient():
    def function(x):
        return torch.cat([x[:2].softmax(1), torch.zeros(1, 3)])

    nodes = "p = Softmax(x) lost = IsNaN(p) y = Where(lost, zero, p)"
    assert_equals_torch(nodes, function, {"x": [*MASKED, [-INF] * 3]}, NUMBERS)


def test_scaling_a_mask_of_the_lowest_float_keeps_its_zeros():
    nodes = "mask = Mul(x, lowest) y = Mul(mask, two)"
    traced = Traced(nodes, x=np.float32([0, 1]), lowest=-3e38, two=2.0)
    np.testing.assert_array_equal(traced.value(), [0, -INF])
