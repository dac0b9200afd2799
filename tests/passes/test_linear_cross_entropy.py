"""An output layer joined to its cross-entropy, against torch and the twin of its kernel."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortdata import LoRA, Trainer, losses, optim
from ortdata._autodiff import cross_entropy, gradients
from ortdata._backends import PORTABLE
from ortdata._ir import Graph
from ortdata._passes import Forward, linear_cross_entropy
from ortdata._passes.compaction import rewriter
from tests.exported.test_deployed import four_bits
from tests.kernels.conftest import engine  # noqa: F401
from tests.kernels.running import kernels_in, run, written
from tests.kernels.test_sparse_gradients import kernels  # noqa: F401
from tests.kernels.test_twins import assert_close

CLASSES = 301
FUSED = {"linear_cross_entropy", "linear_cross_entropy_gradient"}


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "MANY_CLASSES", 100)
    monkeypatch.setattr(linear_cross_entropy, "KEPT_LOGITS", 70 * CLASSES)
    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)


def head(dtype, depth, by_class, cap=0, smoothing=0.0, *, fuses=True):
    """The losses, and the gradients of their weighted sum."""
    graph, shape = Graph(), [CLASSES, depth][:: 1 if by_class else -1]
    x, w = graph.input("x", dtype, ["rows", depth]), graph.input("w", dtype, shape)
    b, labels = graph.input("b", dtype, [CLASSES]), graph.input("labels", np.int64, ["rows", 1])
    logits = x.op("Gemm", w, b, transB=int(by_class)) * 0.75
    logits = logits.op("Tanh") * cap if cap else logits
    loss = cross_entropy(logits, labels, 1, smoothing=smoothing)
    linear_cross_entropy.fuse_cross_entropy(Forward([loss], skips_work=fuses))
    return [loss * 2, *gradients(loss * graph.input("upstream", dtype, ["rows", 1]), [x, w, b])]


def feeds_of(dtype, rows, depth, by_class):
    rng, shape = np.random.default_rng(0), [CLASSES, depth][:: 1 if by_class else -1]
    shapes = {"x": (rows, depth), "w": shape, "b": CLASSES, "upstream": (rows, 1)}
    feeds = {name: rng.normal(size=each).astype(np.float32) for name, each in shapes.items()}
    feeds["w"] *= np.float32(2 / depth**0.5)
    labels = np.append([0, CLASSES - 1], rng.integers(CLASSES, size=rows))[:rows, None]
    return {name: x.astype(dtype) for name, x in feeds.items()} | {"labels": labels}


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "cap", "smoothing"),
    [(1, 5, 0, 0), (70, 150, 0, 0), (531, 37, 3, 0), (515, 140, 0, 0.25), (19, 777, -2, 0)],
)
def test_the_kernel_equals_its_twin(engine, by_class, rows, depth, cap, smoothing):  # noqa: F811
    given = (depth, by_class, cap, smoothing)
    wide = feeds_of(np.float64, rows, depth, by_class)
    wanted = run(head(np.float64, *given, fuses=False), wide, PORTABLE)
    for dtype, threads in [(np.float32, 1), (np.float32, 3), (np.float64, 2)]:
        model = written(head(dtype, *given), threads=threads)
        assert kernels_in(model) >= FUSED
        assert "matmul" not in kernels_in(model)
        found = engine.run(model, feeds_of(dtype, rows, depth, by_class), threads)
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours, theirs)
    for ours, theirs in zip(run(head(np.float64, *given), wide, PORTABLE), wanted, strict=True):
        assert_close(ours, theirs)


def test_no_rows_give_zero_gradients(engine):  # noqa: F811
    model = written(head(np.float32, 8, False), threads=3)
    found = engine.run(model, feeds_of(np.float32, 0, 8, False), 3)
    assert [x.shape for x in found] == [(0, 1), (0, 8), (8, CLASSES), (CLASSES,)]
    assert not any(x.any() for x in found)


def test_masked_classes_and_huge_logits_are_right_and_nan_stays_in_its_row():
    feeds = feeds_of(np.float32, 20, 8, True)
    feeds["b"][1:200], feeds["labels"][:] = -np.inf, 250
    feeds["x"][1] *= 1e4
    wanted = run(head(np.float32, 8, True, fuses=False), feeds, PORTABLE)
    for ours, theirs in zip(run(head(np.float32, 8, True), feeds), wanted, strict=True):
        assert_close(ours, theirs)
    feeds["x"][3, 0] = np.nan
    loss, of_x, *_ = run(head(np.float32, 8, True), feeds)
    assert np.flatnonzero(np.isnan(loss)).tolist() == [3]
    assert np.flatnonzero(np.isnan(of_x).any(1)).tolist() == [3]


def test_the_kernel_refuses_a_label_out_of_range():
    feeds = feeds_of(np.float32, 3, 8, True) | {"labels": np.array([[0], [CLASSES], [1]])}
    with pytest.raises(Exception, match=f"the index {CLASSES} is out of data bounds"):
        run(head(np.float32, 8, True), feeds)


class Words(nn.Module):
    def __init__(self, kind, width=24):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.words, self.body = (
            kind,
            nn.Embedding(CLASSES, width),
            nn.Linear(width, width),
        )
        self.head = nn.Linear(width, CLASSES, bias=kind != "tied")
        if kind == "tied":
            self.head.weight = self.words.weight

    def forward(self, ids):
        logits = self.head(self.body(self.words(ids)).tanh())
        return {
            "capped": (logits / 0.5).tanh() * 0.5,
            "scaled": logits * 3,
            "classes first": logits.transpose(1, 2),
            "centred": logits - logits.mean(-1, keepdim=True),
        }.get(self.kind, logits)


def exported(module, folds=False):
    file, axes = io.BytesIO(), {"ids": {0: "rows", 1: "steps"}}
    settings = {"input_names": ["ids"], "dynamic_axes": axes, "do_constant_folding": folds}
    torch.onnx.export(module, (torch.ones(2, 3).long(),), file, dynamo=False, **settings)
    return onnx.load_from_string(file.getvalue())


def batch(rows, steps, ignores=True):
    rng = np.random.default_rng(rows)
    X, y = rng.integers(CLASSES, size=(2, rows, steps))
    return X, np.where(rng.random(y.shape) < 0.4 * ignores, -100, y)


@pytest.mark.parametrize("ignores", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ["plain", "tied", "capped", "scaled", "classes first", "centred"]),
        ("plain", {"label_smoothing": 0.1}),
        ("capped", {"label_smoothing": 0.1}),
    ],
)
def test_losses_and_gradients_are_torchs(kind, options, ignores, kernels):  # noqa: F811
    module, axis = Words(kind), 1 if kind == "classes first" else 2
    loss = losses.CrossEntropy(axis=axis, ignore_index=-100 if ignores else None, **options)
    trainer = Trainer(exported(module), loss, kernels="native")
    for X, y in (batch(3, 7, ignores), batch(1, 2, ignores)):
        module.zero_grad()
        logits = module(torch.tensor(X)).movedim(axis, 1)
        wanted = functional.cross_entropy(logits, torch.tensor(y), **options)
        wanted.backward()
        found, grads = trainer.gradients(X, y)
        assert found == pytest.approx(wanted.item(), rel=1e-5)
        assert trainer.evaluate((X, y)) == pytest.approx(wanted.item(), rel=1e-5)
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(grads[name], parameter.grad, atol=1e-5, err_msg=name)
    is_head = kind != "centred" and not (kind == "capped" and options)
    assert kernels & FUSED == (FUSED if is_head else set())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"recompute": True},
        {"trainable": ["body.*"]},
        {"trainable": ["head.bias"]},
        {"trainable": ["head.weight"]},
    ],
    ids=str,
)
def test_steps_are_those_of_the_standard_graph(settings, kernels):  # noqa: F811
    X, y = batch(4, 9)
    model, sgd = exported(Words("plain")), optim.SGD(0.5)
    fused, standard = (
        Trainer(model, "next_token", sgd, kernels=each, **settings)
        for each in ("native", "standard")
    )
    for given in [(X, y), (X, y * 0 - 100), (X, y, [0.0, 1.0, 2.0, 0.5])]:
        assert fused.step(*given) == pytest.approx(standard.step(*given), rel=1e-5)
    for trainer in (fused, standard):
        trainer.fit([batch(2, 5), batch(3, 4)], accumulate=2)
    for name, wanted in standard.get_parameters().items():
        np.testing.assert_allclose(fused.get_parameters()[name], wanted, atol=1e-5)
    assert ("linear_cross_entropy_gradient" in kernels) == (settings.get("trainable") != ["body.*"])
    assert "cross_entropy" not in kernels
    with pytest.raises(ValueError, match=str(CLASSES)):
        fused.step(X, y * 0 + CLASSES)


@pytest.mark.stock_only
def test_a_head_in_four_bits_is_decoded_by_the_kernel(tmp_path, kernels):  # noqa: F811
    module, (X, y) = Words("plain", 64), batch(4, 9)
    onnx.save(exported(module, folds=True), tmp_path / "plain.onnx")
    four_bits(tmp_path / "plain.onnx", path := tmp_path / "small.onnx")
    (loss, grads), (_, wanted) = (
        Trainer(path, "next_token", trainable=["words.*", "*.bias"], kernels=each).gradients(X, y)
        for each in ("native", "standard")
    )
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"ids": X})
    shifted = torch.tensor(logits[:, :-1]).movedim(2, 1), torch.tensor(y[:, 1:])
    assert loss == pytest.approx(functional.cross_entropy(*shifted).item(), rel=1e-5)
    for name in wanted:
        np.testing.assert_allclose(grads[name], wanted[name], atol=1e-6)
    assert kernels >= FUSED
    assert "dequantize" not in kernels


def test_an_adapted_head_is_right():
    model, (X, y) = exported(Words("plain")), batch(4, 9)
    trainers = [
        Trainer(model, "next_token", optim.SGD(0.5), adapter=LoRA(), seed=0, kernels=each)
        for each in ("native", "standard")
    ]
    found, wanted = ([trainer.step(X, y) for _ in range(3)] for trainer in trainers)
    assert found == pytest.approx(wanted, rel=1e-5)


def test_metrics_still_get_the_logits():
    module, (X, y) = Words("plain"), batch(5, 6, ignores=False)
    y[:2] = module(torch.tensor(X)).argmax(2)[:2]
    trainer = Trainer(exported(module), losses.CrossEntropy(axis=2), kernels="native")
    wanted = np.mean(module(torch.tensor(X)).argmax(2).numpy() == y)
    assert trainer.score((X, y), "accuracy")["accuracy"] == pytest.approx(wanted)
