"""Gradients through If, Loop and Scan, against finite differences of the runtime on the file."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from ortdata import Trainer, optim
from tests.exported.torch_oracle import assert_gradients_match, export, with_distinct_weights
from tests.importer.files import assert_pickles, normal, parse, run

SERIES = "(float[N, T, 3] X) => (float[N, M] Y)"
INTEGERS = {"zero": 0, "one": 1, "two": 2, "five": 5}
START = "H = ReduceMean<axes = [1], keepdims = 0>(X) s = Shape(X) T = Gather(s, one)"
POSITIVE = "n = ReduceSum<keepdims = 0>(X) c = Greater(n, nought)"
CELL = "a = MatMul(h, W) b = MatMul(x, U) p = Add(a, b) g = Tanh(p)"

BODIES = {
    "if": f"""{POSITIVE} Y = If(c) <
        then_branch = yes () => (float[N, 3] a) {{ m = MatMul(H, W) a = Tanh(m) }},
        else_branch = no () => (float[N, 3] b) {{ m = MatMul(H, U) b = Mul(m, m) }}>""",
    "if with a branch that must not run": f"""{POSITIVE} Z = MatMul(H, U) Y = If(c) <
        then_branch = yes () => (float[N, 3] a) {{ r = Sqrt(n) m = MatMul(Z, W) a = Mul(m, r) }},
        else_branch = no () => (float[N, 3] b) {{ b = Identity(Z) }}>""",
    "scan": f"""Z = Mul(X, V) last, all = Scan(H, Z) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = cell (float[N, 3] h, float[N, 3] x) => (float[N, 3] g, float[N, 3] o) {{
            {CELL} o = Mul(g, x) }}>
        first = Gather<axis = 2>(all, zero) Y = Add(last, first)""",
    "for": f"""Z = Mul(X, V) last, same, all = Loop(T, "", H, U) <
        body = cell (int64 i, bool go, float[N, 3] h, float[3, 3] u)
            => (bool on, float[N, 3] g, float[3, 3] w, float[N, 3] o) {{
            on = Identity(go) w = Identity(u) x = Gather<axis = 1>(Z, i)
            {CELL.replace("U", "u")} o = Neg(p) }}>
        mean = ReduceMean<axes = [0], keepdims = 0>(all) Z2 = Add(last, mean)
        Y = MatMul(Z2, same)""",
    "while": f"""{POSITIVE} k = Cast<to = 7>(c) limit = Add(k, two) yes = Less(zero, one)
        last, count, all = Loop("", yes, H, zero) <
        body = cell (int64 i, bool go, float[N, 3] h, int64 t)
            => (bool on, float[N, 3] g, int64 later, float[N, 3] o) {{
            later = Add(t, one) on = Less(later, limit) x = Identity(H) {CELL} o = Neg(p) }}>
        mean = ReduceMean<axes = [0], keepdims = 0>(all) Y = Add(last, mean)""",
    "no iteration": f"""{POSITIVE} Z = MatMul(H, U) Y = Loop(two, c, Z) <
        body = cell (int64 i, bool go, float[N, 3] h) => (bool on, float[N, 3] g) {{
            on = Identity(go) x = Identity(H) {CELL} }}>""",
    "if in a loop": f"""Y = Loop(T, "", H) <
        body = cell (int64 i, bool go, float[N, 3] h) => (bool on, float[N, 3] next) {{
            on = Identity(go) odd = Mod(i, two) c = Equal(odd, zero) x = Gather<axis = 1>(X, i)
            next = If(c) <
                then_branch = yes () => (float[N, 3] g) {{ {CELL} }},
                else_branch = no () => (float[N, 3] e) {{ e = Mul(h, V) }}> }}>""",
    "a state that grows": """all = Loop(T, "", H) <
        body = cell (int64 i, bool go, float[K, 3] h) => (bool on, float[L, 3] more) {
            on = Identity(go) a = MatMul(h, W) g = Tanh(a) more = Concat<axis = 0>(h, g) }>
        mean = ReduceMean<axes = [0]>(all) Y = Mul(H, mean)""",
    "a sequence": f"""none = SequenceEmpty() last, list = Loop(T, "", H, none) <
        body = cell (int64 i, bool go, float[N, 3] h, seq(float[N, 3]) old)
            => (bool on, float[N, 3] g, seq(float[N, 3]) new) {{
            on = Identity(go) x = Gather<axis = 1>(X, i) {CELL} new = SequenceInsert(old, g) }}>
        Y = ConcatFromSequence<axis = 1>(list)""",
}


def model_of(body):
    weights = {"W": normal(3, 3, seed=1) / 2, "U": (3, 3), "V": (3,), "nought": np.float32(0)}
    return parse(f"{START} {body}", SERIES, opset=16, **weights, **INTEGERS)


def derivative(model, name, direction, X, y):
    def loss(step):
        moved = onnx.load_from_string(model.SerializeToString())
        tensor = next(each for each in moved.graph.initializer if each.name == name)
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) + step * direction, name)
        )
        return np.mean((run(moved, X)[0] - y) ** 2, dtype=np.float64)

    return (loss(2e-3) - loss(-2e-3)) / 4e-3


@pytest.mark.parametrize("kind", BODIES)
def test_gradients_equal_finite_differences_as_lengths_and_paths_change(kind):
    model = model_of(BODIES[kind])
    trainer = Trainer(model, threads=1)
    for shape, shift in [((4, 3, 3), 0.5), ((2, 4, 3), -0.5), ((1, 2, 3), 0.9)]:
        X = normal(*shape) + np.float32(shift)
        (expected,) = run(model, X)
        np.testing.assert_allclose(trainer.predict(X), expected, rtol=1e-4, atol=1e-5)
        y = normal(*expected.shape, seed=5)
        for name, grad in trainer.gradients(X, y)[1].items():
            direction = normal(*grad.shape, seed=6)
            wanted = derivative(model, name, direction, X, y)
            assert (grad * direction).sum() == pytest.approx(wanted, rel=0.01, abs=2e-3), name
    assert_pickles(trainer, X, y)


def with_weights_inside(model, as_constants):
    """Each branch gets its own matrix, under one name."""
    graph = model.graph
    for body, tensor in zip(graph.node[-1].attribute, list(graph.initializer[:2]), strict=True):
        graph.initializer.remove(tensor)
        body.g.node[0].input[1] = tensor.name = "weight"
        if as_constants:
            body.g.node.insert(0, onnx.helper.make_node("Constant", [], ["weight"], value=tensor))
        else:
            body.g.initializer.append(tensor)
    del graph.initializer[0]
    return model


@pytest.mark.parametrize("as_constants", [False, True])
def test_weights_inside_branches_train_and_are_exported(as_constants):
    model = with_weights_inside(model_of(BODIES["if"]), as_constants)
    trainer = Trainer(model, optimizer=optim.SGD(0.01), threads=1)
    assert len(trainer.trainable) == 2
    for shift in (1, -1):
        X, y = normal(4, 2, 3) + np.float32(shift), normal(4, 3)
        np.testing.assert_allclose(trainer.predict(X), run(model, X)[0], rtol=1e-4)
        assert trainer.step(X, y) > trainer.step(X, y)
        exported = trainer.to_onnx()
        onnx.checker.check_model(exported, full_check=True)
        np.testing.assert_allclose(run(exported, X)[0], trainer.predict(X), rtol=1e-4)
    assert_pickles(trainer, X, y)


@pytest.mark.parametrize("ends", [("Softmax", "Softmax"), ("Softmax", "Sigmoid"), ("Sigmoid",) * 2])
def test_probabilities_from_branches_get_no_second_softmax(ends):
    body = BODIES["if"].replace("Tanh", ends[0]).replace("Mul(m, m)", f"{ends[1]}(m)")
    model, y = model_of(body), np.arange(4) % 3
    trainer = Trainer(model, "cross_entropy", threads=1)
    for shift in (1, -1):
        X = normal(4, 2, 3) + np.float32(shift)
        (p,) = run(model, X)
        expected = -np.log(p[range(4), y] / p.sum(1)).mean()
        assert trainer.gradients(X, y)[0] == pytest.approx(expected, rel=1e-4)


def test_a_branch_for_other_shapes_is_an_error_only_if_it_is_taken():
    body = BODIES["if"].replace("m = MatMul(H, U)", "f = Flatten(X) m = MatMul(f, U)")
    trainer, X = Trainer(model_of(body), threads=1), abs(normal(4, 2, 3))
    assert trainer.step(X, normal(4, 3)) > trainer.step(X, normal(4, 3))
    with pytest.raises(ValueError, match="cannot run the model on this batch"):
        trainer.step(-X, normal(4, 3))


def test_each_iteration_has_its_own_dropout_mask_and_the_gradient_uses_it():
    body = """yes = Less(zero, one) Z = Mul(H, V) all = Loop(five, "") <
        body = cell (int64 i, bool go) => (bool on, float[N, 3] o) {
            on = Identity(go) o = Dropout(Z, "", yes) }>
        Y = ReduceSum<keepdims = 0>(all, first)"""
    model = model_of(body)
    model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "first"))
    trainer, X = Trainer(model, lambda p, _: p, seed=0), np.ones((1, 1, 3), np.float32)
    loss, grads = trainer.gradients(X, np.zeros((1, 3)))
    assert loss == pytest.approx(grads["V"] @ trainer.get_parameters()["V"])
    assert set(np.round(grads["V"] * 3 / 2)) - {0, 5}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("g = Tanh(p)", "g, m, v = BatchNormalization<training_mode = 1>(p, V, V, V, V)"),
            "Loop 'last'.*BatchNormalization",
        ),
        (("g = Tanh(p)", "g = local.Mystery(p)"), r"local\.Mystery 'g'"),
    ],
)
def test_a_body_with_no_gradient_is_named(change, message):
    with pytest.raises(NotImplementedError, match=message):
        Trainer(model_of(BODIES["for"].replace(*change))).step(normal(2, 2, 3), normal(2, 3))


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gate = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

    def forward(self, x):
        h = x[:, 0]
        for t in range(x.shape[1]):
            h = torch.tanh(self.cell(h) + x[:, t])
            if h.sum() > 0:
                h = h * self.gate(h).sigmoid()
        return h


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_torch_module_has_autograds_gradients():
    torch.manual_seed(0)
    module = with_distinct_weights(Scripted())
    model = export(torch.jit.script(module), torch.randn(2, 4, 3), "torchscript", free=(0, 1))
    assert "Loop" in [node.op_type for node in model.graph.node]
    assert_gradients_match(module, model, [torch.randn(3, 9, 3), torch.randn(1, 12, 3)])


def branching(then, otherwise, loss="binary_cross_entropy"):
    body = f"""Z = Mul(X, W) P = Sigmoid(Z) n = ReduceSum<keepdims = 0>(X) c = Less(nought, n)
        Y = If(c) <then_branch = yes () => (float[N, 1] a) {{ {then} }},
            else_branch = no () => (float[N, 1] b) {{ {otherwise} }}>"""
    values = {"W": np.float32([-1]), "nought": np.float32(0), "two": 2}
    model = parse(body, "(float[N, 1] X) => (float[N, 1] Y)", **values)
    return Trainer(model, loss, trainable=["W"], threads=1)


LOOPED = """b = Loop(two, "", Z) <body = cell (int64 i, bool go, float[N, 1] h)
    => (bool on, float[N, 1] g) { on = Identity(go) g = Sigmoid(h) }>"""


@pytest.mark.parametrize("then", ["a = Sigmoid(Z)", "a = Identity(P)"])
@pytest.mark.parametrize(
    "otherwise", ["b = Sigmoid(X)", "b = Mul(P, P)", "s = Shape(X) b = ConstantOfShape(s)", LOOPED]
)
def test_probabilities_from_branches_get_no_second_sigmoid(then, otherwise):
    loss, grads = branching(then, otherwise).gradients([[3.0]], [[1.0]])
    assert (loss, grads["W"][0]) == pytest.approx(
        [np.log1p(np.exp(3)), -3 / (1 + np.exp(-3))], 1e-5
    )


def test_branches_of_probabilities_and_of_logits_are_refused_by_a_log_loss_alone():
    ends = "a = Sigmoid(Z)", "b = Identity(Z)"
    assert branching(*ends, "squared_error").step([[0.0]], [[1.0]]) == 1
    with pytest.raises(ValueError, match="End the branches alike"):
        branching(*ends).step([[3.0]], [[1.0]])


def test_the_scan_of_opset_8_scans_each_row():
    body = """Z = Mul(X, W) last, Y = Scan("", start, Z) <num_scan_inputs = 1, directions = [1],
        body = cell (float[3] h, float[3] x) => (float[3] g, float[3] o) {
            p = Add(h, x) g = Tanh(p) o = Mul(g, W) }>"""
    model = parse(body, "(float[2, 4, 3] X) => (float[2, 4, 3] Y)", 8, W=(3,), start=(2, 3))
    trainer, X = Trainer(model, trainable=["W", "start"]), normal(2, 4, 3)
    np.testing.assert_allclose(trainer.predict(X), run(model, X)[0], atol=1e-5)
    for name, grad in trainer.gradients(X, X)[1].items():
        direction = normal(*grad.shape, seed=6)
        wanted = derivative(model, name, direction, X, X)
        assert (grad * direction).sum() == pytest.approx(wanted, rel=0.01), name
