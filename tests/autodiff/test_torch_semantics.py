"""Gradients that torch defines beyond what its exporters' operators say."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ortdata import Trainer
from tests.exported.torch_oracle import EXPORTERS, export


class Outputs(torch.nn.Module):
    """An output for each function, on a weight of its own, so that the exporter merges nothing."""

    def __init__(self, functions, shape):
        super().__init__()
        torch.manual_seed(0)
        self.functions = functions
        self.weights = torch.nn.ParameterList(torch.randn(shape) for _ in functions)

    def forward(self, x):
        return torch.cat(
            [f(x, w).flatten(1) for f, w in zip(self.functions, self.weights, strict=True)], 1
        )


def on_hidden(*functions):
    return [lambda x, w, f=f: f(x @ w) for f in functions]


def assert_equals_autograd(module, model, X, **options):
    output = module(X)
    y = torch.randn(output.shape)
    wanted = torch.autograd.grad(functional.mse_loss(output, y), list(module.parameters()))
    trainer = Trainer(model, threads=1, **options)
    grads, values = trainer.gradients(X.numpy(), y.numpy())[1], trainer.get_parameters()
    for place, (weight, grad) in enumerate(zip(module.parameters(), wanted, strict=True)):
        (name,) = (name for name in grads if np.array_equal(values[name], weight.detach()))
        np.testing.assert_allclose(
            grads[name], grad, 1e-3, 1e-6, equal_nan=False, err_msg=f"function {place}"
        )


DETACHING = [
    *on_hidden(
        lambda h: h * h.detach(),
        lambda h: h.detach() / (h * h + 1),
        lambda h: h + (h.round() - h).detach(),
        lambda h: h - h.max(1, keepdim=True)[0].detach(),
        lambda h: h.clone().detach().sin() * h,
        lambda h: torch.cat([h.detach(), h.sin(), h], 1),
        lambda h: torch.where(h > 0, h.detach(), h),
        lambda h: h.detach().masked_fill(h > 0, 2.0) * h,
        lambda h: torch.add(h, h.exp().detach(), alpha=2),
        lambda h: functional.mse_loss(h, h.tanh().detach()) * h,
        lambda h: h.detach().view(h.shape[0], 2, 2).sum(1, keepdim=True) * h[:, :1, None],
        lambda h: h.detach().std(1, keepdim=True) * h,
        lambda h: h * h.gather(1, h.argmax(1, keepdim=True).detach()),
    ),
    lambda x, w: functional.linear((x @ w).detach(), w),
    lambda x, w: functional.linear(x @ w, w.detach()),
    lambda x, w: functional.linear((x @ w)[:, None].detach(), w, x[0]),
    lambda x, w: torch.addmm((h := x @ w).exp().detach(), h, w),
]


@pytest.mark.parametrize("optimize", [True, False])
def test_what_torch_detached_gets_no_gradient(optimize):
    module, X = Outputs(DETACHING, (4, 4)), torch.randn(3, 4)
    assert_equals_autograd(module, export(module, X, "dynamo", optimize=optimize), X)


def test_calls_that_the_exporter_merged_are_refused_and_train_unmerged():
    def commitment(x, w):
        z, code = x @ w, w[:1].exp()
        return (code - z.detach()) ** 2 + 0.25 * (code.detach() - z) ** 2

    module, X = Outputs([commitment], (4, 4)), torch.randn(3, 4)
    with pytest.raises(NotImplementedError, match="optimize=False"):
        assert_equals_autograd(module, export(module, X, "dynamo"), X)
    assert_equals_autograd(module, export(module, X, "dynamo", optimize=False), X)


def test_an_embeddings_options_shape_its_gradient():
    functions = [
        lambda i, w: functional.embedding(i, w, padding_idx=0),
        lambda i, w: functional.embedding(i, w, padding_idx=-2, scale_grad_by_freq=True),
        lambda i, w: functional.embedding(i, w, scale_grad_by_freq=True),
        # A tied head moves the padding's row too.
        lambda i, w: functional.embedding(i, w, padding_idx=1) @ w.T,
        lambda i, w: functional.embedding_bag(i, w, mode="mean"),
    ]
    module, X = Outputs(functions, (5, 4)), torch.tensor([[0, 1, 3], [2, 2, 0], [2, 4, 1]])
    assert_equals_autograd(module, export(module, X, "dynamo", free=()), X)


AT_ZERO = on_hidden(
    lambda h: h.std(1, keepdim=True),
    *(lambda h, p=p: h.norm(p, 1, keepdim=True) for p in (0.5, 1, 2, 3)),
    lambda h: functional.normalize(h),
    lambda h: functional.cosine_similarity(h, h.flip(1))[:, None],
    lambda h: functional.pairwise_distance(h, h.flip(1), eps=0)[:, None],
)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_row_of_zeros_has_torchs_finite_gradients(exporter):
    # Dynamo cannot export cdist, and the older exporter's atan2 is itself NaN at the origin.
    extra = {
        "dynamo": lambda h: torch.atan2(h[:, :2], h[:, 2:]),
        "torchscript": lambda h: torch.cdist(h[:, None], h.flip(1)[:, None]),
    }
    module, X = Outputs([*AT_ZERO, *on_hidden(extra[exporter])], (4, 4)), torch.randn(3, 4)
    X[1] = 0
    model = export(module, X, exporter)
    for kernels in ("standard", "native"):
        assert_equals_autograd(module, model, X, kernels=kernels)
