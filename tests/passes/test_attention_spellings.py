"""Each way in which files spell attention becomes one kernel, and gives torch's gradients."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn
from torch.nn import functional

from ortdata import Trainer, losses
from ortdata._autodiff import LOWERINGS
from ortdata._backends.native import lowering
from ortdata._passes.compaction import rewriter
from ortdata._step import signature
from tests.passes.sequence_models import CLASSES, HEADS, WIDTH, WORDS, batch, exported

LOSS = losses.CrossEntropy(ignore_index=-100, axis=-1)
LOWEST, DEPTH = torch.finfo(torch.float32).min, WIDTH // HEADS


def hiding(sees):
    return (1 - sees.float()) * LOWEST


def added(q, k, v, real, causal):
    return (q @ k.transpose(-1, -2) / 2 + hiding(real & causal)).softmax(-1) @ v


def replaced(q, k, v, real, causal):
    scores = q / 2 @ k.transpose(-1, -2)
    return scores.masked_fill((~(real & causal)).expand_as(scores), -1e4).softmax(-1) @ v


def replaced_then_added(q, k, v, real, causal):
    return (torch.where(causal, q @ k.transpose(-1, -2), LOWEST) + hiding(real)).softmax(-1) @ v


def scaled_last(q, k, v, real, causal):
    return ((q @ (k * 3).transpose(-1, -2)).masked_fill(~(real & causal), -1e9) / 4).softmax(-1) @ v


def capped(q, k, v, real, causal):
    return ((q @ k.transpose(-1, -2) / 1.5).tanh() * 1.5 + hiding(real & causal)).softmax(-1) @ v


def folded(q, k, v, real, causal, dropout=0.0):
    rows, _, steps, _ = q.shape
    q, k, v = (x.reshape(rows * HEADS, steps, DEPTH) for x in (q, k, v))
    scores = (q @ k.transpose(-1, -2)).view(rows, HEADS, steps, steps) + hiding(real & causal)
    shares = functional.dropout(scores.view(rows * HEADS, steps, steps).softmax(-1), dropout)
    return (shares @ v).view(rows, HEADS, steps, DEPTH)


def biased_while_folded(q, k, v, real, causal, dropout=0.0):
    """As BLOOM and DeBERTa have it."""
    rows, _, steps, _ = q.shape
    slopes = (real.long().cumsum(-1) * torch.arange(HEADS)[:, None, None] / 8).flatten(0, 1)
    q, k, v = (x.reshape(rows * HEADS, steps, DEPTH) for x in (q, k, v))
    scores = slopes.baddbmm(q, k.transpose(-1, -2), alpha=0.5).view(rows, HEADS, steps, steps)
    shares = functional.dropout((scores + hiding(real & causal)).softmax(-1), dropout)
    return (shares.view(rows * HEADS, steps, steps) @ v).view(rows, HEADS, steps, DEPTH)


def fused(q, k, v, real, causal):
    return functional.scaled_dot_product_attention(q, k, v, real & causal)


def grouped(q, k, v, *masks):
    return added(q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v)), *masks)


def one_head_of_keys(q, k, v, *masks):
    return added(q, k[:, :1], v[:, :1], *masks)


def dropped(q, k, v, real, causal):
    return (
        functional.dropout((q @ k.transpose(-1, -2) + hiding(real & causal)).softmax(-1), 0.3) @ v
    )


def folded_and_dropped(*inputs):
    return folded(*inputs, dropout=0.3)


def dropped_and_folded(*inputs):
    return biased_while_folded(*inputs, dropout=0.3)


def folded_with_one_head_of_keys(q, k, v, real, causal):
    """But values for each head, which the kernel cannot take."""
    scores = q @ k[:, :1].transpose(-1, -2) + hiding(real & causal)
    shares = functional.dropout(scores.softmax(-1), 0.3)
    return (shares.flatten(0, 1) @ v.flatten(0, 1)).view(q.shape)


def by_halves(x):
    return torch.cat([-x[..., DEPTH // 2 :], x[..., : DEPTH // 2]], -1)


def by_chunks(x):
    first, second = x.split(DEPTH // 2, -1)
    return torch.cat([-second, first], -1)


def by_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def unswapped(x):
    return torch.cat([-x[..., : DEPTH // 2], x[..., DEPTH // 2 :]], -1)


def side_by_side(x):
    return torch.cat([-x[..., 1::2], x[..., ::2]], -1)


class Model(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.words = attend, nn.Embedding(WORDS, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, ids, mask):
        at, parts = torch.arange(ids.shape[1]), self.qkv(self.words(ids)).chunk(3, -1)
        q, k, v = (x.reshape(*ids.shape, HEADS, DEPTH).transpose(1, 2) for x in parts)
        y = self.attend(q, k, v, mask[:, None, None].bool(), at[:, None] >= at)
        return self.head(y.transpose(1, 2).flatten(2))


@pytest.fixture(autouse=True)
def nodes(monkeypatch):
    """Those of the last native step, now that models of any size are compacted."""
    found, fuse = [], lowering.fuse

    def spy(selection):
        fuse(selection)
        found[:] = selection.nodes

    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)
    monkeypatch.setattr(lowering, "fuse", spy)
    return found


def assert_ragged(nodes, groups=HEADS):
    assert [node.inputs[1].shape[1] for node in nodes if node.op == "RaggedAttention"] == [groups]
    assert not {"Softmax", "MatMul"} & {node.op for node in nodes}


def assert_as_torch(module, file, kernels="native"):
    """Some of the queries that count are masked from every key."""
    trainer = Trainer(file, LOSS, kernels=kernels, threads=1)
    for padding in ["right", "left", "holes"]:
        X, y = batch(6, 7, padding)
        module.zero_grad()
        logits = module(*map(torch.tensor, X.values()))
        wanted = functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).flatten())
        wanted.backward()
        loss, gradients = trainer.gradients(X, y)
        assert loss == pytest.approx(wanted.item(), rel=1e-4)
        np.testing.assert_allclose(gradients["words.weight"], module.words.weight.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("attend", "groups"),
    [
        *((f, HEADS) for f in [added, replaced, replaced_then_added, scaled_last, capped]),
        *((f, HEADS) for f in [folded, biased_while_folded, fused]),
        (grouped, 2),
        (one_head_of_keys, 1),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_spelling_of_attention(attend, groups, is_dynamic, nodes, monkeypatch):
    for limit in ["MANY_NODES", "MANY_WEIGHTS"] * is_dynamic:
        monkeypatch.setattr(signature, limit, 0)
    module = Model(attend).eval()
    file = exported(module)
    assert_as_torch(module, file)
    assert_ragged(nodes, groups)
    assert_as_torch(module, file, "standard")


@pytest.mark.parametrize(
    "attend", [dropped, folded_and_dropped, dropped_and_folded, folded_with_one_head_of_keys]
)
def test_dropout_has_the_masks_of_the_separate_nodes_in_rows_that_start_alike(
    attend, nodes, monkeypatch
):
    file, (X, y) = exported(Model(attend)), batch(6, 7, "right")

    def gradients(kernels):
        loss, found = Trainer(file, LOSS, kernels=kernels, seed=0).gradients(X, y)
        return np.append(found["words.weight"], loss)

    native, standard = gradients("native"), gradients("standard")
    if attend is not folded_with_one_head_of_keys:
        assert_ragged(nodes)
    monkeypatch.delitem(LOWERINGS, ("", "MatMul"))
    separate = gradients("native")
    assert "Softmax" in {node.op for node in nodes}
    np.testing.assert_allclose(native, separate, atol=1e-5)
    np.testing.assert_allclose(standard, separate, atol=1e-5)


@pytest.mark.parametrize(
    ("turn", "kernels"),
    [(by_halves, 4), (by_chunks, 4), (by_neighbours, 4), (unswapped, 0), (side_by_side, 0)],
)
def test_rotary_positions_take_one_pass_each_way(turn, kernels, nodes):
    def attend(q, k, v, real, causal):
        angles = real.long().cumsum(-1).transpose(-1, -2) * torch.tensor([1, 0.5, 0.2, 0.1])
        q, k = (x * angles.cos() + turn(x) * angles.sin() for x in (q, k))
        return added(q, k, v, real, causal)

    module = Model(attend).eval()
    assert_as_torch(module, exported(module))
    assert_ragged(nodes)
    assert sum(node.op == "Rotary" for node in nodes) == kernels


CONTRIB = "com.microsoft"
OPERATORS = {
    "Attention": f"a = {CONTRIB}.Attention<num_heads=4>(x, wide, bias, mask32)",
    "MultiHeadAttention": f"""k = MatMul(x, square) v = Tanh(k)
        a = {CONTRIB}.MultiHeadAttention<num_heads=4, unidirectional=1>(x, k, v, bias, mask32)""",
    "GroupQueryAttention": f"""k = MatMul(x, narrow) v = Tanh(k) one = Constant<value_ints=[1]>()
        counts = ReduceSum(mask, one) ends = Sub(counts, one) last = Cast<to=6>(ends)
        length = Shape<start=1>(mask) total = Cast<to=6>(length)
        a, keys, values = {CONTRIB}.GroupQueryAttention<num_heads=4, kv_num_heads=2, softcap=2.0,
            do_rotary=1, local_window_size=3>(x, k, v, "", "", last, total, cos, sin)""",
    "the standard's": """k = MatMul(x, narrow) v = Tanh(k) axes = Constant<value_ints=[1, 2]>()
        real = Cast<to=9>(mask) sees = Unsqueeze(real, axes)
        a = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0>(x, k, v, sees)""",
}


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("Attention", 4),
        ("MultiHeadAttention", 4),
        ("GroupQueryAttention", 2),
        pytest.param("the standard's", 2, marks=pytest.mark.stock_only),
    ],
)
def test_a_fused_operator_has_the_gradients_of_its_separate_nodes(name, groups, nodes, monkeypatch):
    file = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {21 if CONTRIB in OPERATORS[name] else 23},
            "{CONTRIB}": 1]>
        model (int64[rows, steps] ids, int64[rows, steps] mask) => (float[rows, steps, 5] y) {{
            x = Gather(words, ids) mask32 = Cast<to=6>(mask) {OPERATORS[name]} y = MatMul(a, head)
        }}""")
    shapes = {"words": (WORDS, 64), "wide": (64, 192), "bias": (192,), "square": (64, 64)}
    shapes |= {"narrow": (64, 32), "head": (64, CLASSES), "cos": (7, 8), "sin": (7, 8)}
    rng, (X, y) = np.random.default_rng(0), batch(6, 7, "holes")
    for each, shape in shapes.items():
        weight = rng.normal(0, 0.3, shape).astype(np.float32)
        file.graph.initializer.append(numpy_helper.from_array(weight, each))

    def gradients():
        return Trainer(file, LOSS, kernels="native").gradients(X, y)[1]["words"]

    found = gradients()
    assert_ragged(nodes, groups)
    monkeypatch.delitem(LOWERINGS, ("", "MatMul"))
    np.testing.assert_allclose(found, gradients(), atol=1e-5)
