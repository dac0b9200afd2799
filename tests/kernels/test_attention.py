"""The attention kernel on lists of positions, against torch on the padded batch."""

import numpy as np
import pytest
import torch

from ortdata._autodiff import AttentionSettings, ScoreTables, pull_back, ragged_attention
from ortdata._backends import PORTABLE
from ortdata._ir import Graph
from tests.kernels.engines import Refusal
from tests.kernels.running import run, written

LOWEST = float(np.finfo(np.float32).min)
SIGHTS = {
    "all": lambda behind: behind[:1] < np.inf,
    "causal": lambda behind: behind >= 0,
    "window": lambda behind: (behind >= 0) & (behind < 21),
    "ahead": lambda behind: behind <= 0,
}


class Batch:
    """Padded arrays, and the positions that are listed. Queries are among the keys."""

    def __init__(self, lengths, sight="causal", *, heads=(4, 2), depth=9, holes=0.0, **extras):
        rng, rows, steps = np.random.default_rng(0), len(lengths), max(lengths, default=0) + 3
        at, self.dtype = np.arange(steps), extras.get("dtype", np.float32)
        starts = rng.integers(0, 4, (rows, 1))
        self.keys = (starts <= at) & (at < starts + np.reshape(lengths, (rows, 1)))
        self.keys &= rng.random(self.keys.shape) >= holes
        self.queries = self.keys & (rng.random(self.keys.shape) < extras.get("asking", 1))
        sizes = [(heads[0], depth), (heads[1], depth), (heads[1], depth + 2), (heads[0], depth + 2)]
        arrays = (rng.normal(size=(rows, steps, *size)).astype(self.dtype) for size in sizes)
        self.arrays = dict(zip(["q", "k", "v", "upstream"], arrays, strict=True))
        sees = self.keys[:, None, None] & SIGHTS[sight](at[:, None] - at)
        bias = rng.normal(size=(1, extras.get("biases", 1), *sees.shape[2:]))
        self.tables = {"bias": np.where(sees, bias, extras.get("fill", LOWEST)).astype(self.dtype)}
        self.trains_bias = "biases" in extras
        self.settings = AttentionSettings(0.3, extras.get("cap", 0.0))
        if extras.get("gate"):
            self.tables["gate"] = (rng.random(sees.shape) < 0.8).astype(self.dtype)
        if extras.get("dropout"):
            self.settings = self.settings._replace(threshold=-(2**30), kept_scale=4 / 3)
            shapes = {"query_words": (rows, heads[0], 1, 1), "key_words": (1, 1, steps, steps)}
            for name, shape in shapes.items():
                self.tables[name] = rng.integers(-(2**31), 2**31, shape, np.int32) | 1

    def feeds(self):
        feeds = {n: x[self.keys if n in "kv" else self.queries] for n, x in self.arrays.items()}
        for name, mask in [("queries", self.queries), ("keys", self.keys)]:
            places = np.where(mask.flat, mask.cumsum() - 1, mask.sum())
            feeds |= {name: np.flatnonzero(mask), f"{name}' places": places}
        return feeds | self.tables

    def outputs(self):
        """The result, and the gradients of the queries, keys, values and any bias that trains."""
        graph, (rows, steps) = Graph(), self.keys.shape
        x = {name: graph.input(name, a.dtype, a.shape) for name, a in self.feeds().items()}
        tables = ScoreTables(**{name: x[name] for name in self.tables})
        lists = [(x[name], x[f"{name}' places"]) for name in ("queries", "keys")]
        operands = [x[name] for name in "qkv"]
        y = ragged_attention(*operands, tables, *lists, (rows, steps, steps), self.settings)
        return [y, *pull_back([y], [x["upstream"]], operands + [x["bias"]] * self.trains_bias)]

    def by(self, engine, threads=1, **changed):
        return engine.run(written(self.outputs(), threads=threads), self.feeds() | changed, threads)

    def by_torch(self):
        leaves = [torch.tensor(self.arrays[name]).double().requires_grad_() for name in "qkv"]
        q, k, v = (x.transpose(1, 2) for x in leaves)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        tables = {name: torch.tensor(x) for name, x in self.tables.items()}
        tables["bias"].requires_grad_()
        scores = q @ k.mT * self.settings.scale
        scores = scores.tanh() * self.settings.cap if self.settings.cap else scores
        shares = (scores * tables.get("gate", 1) + tables["bias"].clamp(min=LOWEST)).softmax(-1)
        if "key_words" in tables:
            keep = tables["query_words"] * tables["key_words"] > self.settings.threshold
            shares = shares * keep * self.settings.kept_scale
        y = (shares @ v).transpose(1, 2)[self.queries]
        y.backward(torch.tensor(self.feeds()["upstream"]).double())
        masks = self.queries, self.keys, self.keys
        grads = [x.grad[mask] for x, mask in zip(leaves, masks, strict=True)]
        return [y.detach(), *grads, *[tables["bias"].grad] * self.trains_bias]


BATCHES = {
    "padding": ([7, 0, 33, 1, 16], "all", {"heads": (3, 3)}),
    "causal": ([5, 70, 24, 0], "causal", {"depth": 32}),
    "one head of keys": ([30, 9], "causal", {"heads": (3, 1), "fill": -np.inf}),
    "mild mask": ([30, 9], "causal", {"fill": -1e4}),
    "few queries": ([40, 2, 1, 61], "causal", {"asking": 0.2}),
    "window, few queries": ([150, 3], "window", {"asking": 0.1, "heads": (2, 1)}),
    "window with holes": ([101, 45], "window", {"holes": 0.3, "biases": 4}),
    "later keys": ([77], "ahead", {}),
    "long": ([300, 4], "causal", {"heads": (1, 1), "depth": 3}),
    "chunks of shared heads": ([400], "window", {"heads": (2, 1), "depth": 3, "biases": 2}),
    "trained bias": ([37, 6], "all", {"biases": 1, "cap": 1.5, "gate": True, "dropout": True}),
    "dropout": ([37, 6], "causal", {"dropout": True, "depth": 16}),
    "cap": ([37, 6], "all", {"cap": 1.5}),
    "everything": ([50, 19], "window", {"holes": 0.2, "gate": True, "cap": 2.0, "dropout": True}),
}


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
def test_results_and_gradients_are_torchs_and_the_same_on_any_threads(
    engine, name, dtype, tolerance
):
    lengths, sight, extras = BATCHES[name]
    batch = Batch(lengths, sight, dtype=dtype, **extras)
    alone = batch.by(engine)
    for found, shared, wanted in zip(alone, batch.by(engine, 3), batch.by_torch(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)
        np.testing.assert_array_equal(found, shared)


@pytest.mark.parametrize("name", ["padding", "everything"])
def test_the_expansion_is_torchs_too(name):
    lengths, sight, extras = BATCHES[name]
    batch = Batch(lengths, sight, **extras)
    found = run(batch.outputs(), batch.feeds(), PORTABLE)
    for ours, wanted in zip(found, batch.by_torch(), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("sight", ["causal", "window"])
def test_a_query_has_the_same_bits_whatever_other_queries_and_rows_there_are(engine, sight):
    batch = Batch([9, 600], sight, heads=(1, 1), depth=3)
    whole, all_queries = batch.by(engine), batch.queries
    batch.queries = all_queries & (np.arange(603) % 7 == 0) & [[False], [True]]
    batch.keys = batch.keys & [[False], [True]]
    for found, wanted in zip(batch.by(engine)[:2], whole, strict=False):
        np.testing.assert_array_equal(found, wanted[batch.queries[all_queries]])


def test_keys_that_no_query_of_a_band_can_see_are_not_read(engine):
    batch = Batch([100], "causal")
    values = batch.feeds()["v"].copy()
    values[-1] = np.nan
    y = batch.by(engine, v=values)[0]
    assert np.isfinite(y[:70]).all()
    assert np.isnan(y[-1]).all()


@pytest.mark.parametrize(
    ("fill", "spares", "share"), [(LOWEST, False, 1), (-np.inf, True, 0), (-np.inf, False, np.nan)]
)
def test_a_query_that_is_masked_from_every_key_keeps_the_dense_result(engine, fill, spares, share):
    batch = Batch([60], "causal", heads=(1, 1), fill=fill)
    batch.settings = batch.settings._replace(spares_masked_rows=spares)
    batch.tables["bias"][0, 0, batch.feeds()["queries"][2]] = fill
    y = batch.by(engine)[0]
    np.testing.assert_allclose(y[2], batch.feeds()["v"].mean(0) * share, atol=1e-6)
    assert np.isfinite(np.delete(y, 2, 0)).all()


def test_queries_with_no_keys_give_zeros(engine):
    batch = Batch([5, 30])
    batch.keys = batch.keys & [[True], [False]]
    y, of_queries, *_ = batch.by(engine, 2)
    assert y[:5].all()
    assert not y[5:].any()
    assert not of_queries[5:].any()


def test_keys_with_no_queries_get_zero_gradients(engine):
    batch = Batch([5, 30], asking=0)
    y, *grads = batch.by(engine, 2)
    assert [len(x) for x in (y, *grads)] == [0, 0, 35, 35]
    assert not any(x.any() for x in grads)


@pytest.mark.parametrize("name", ["queries", "keys"])
@pytest.mark.parametrize(
    ("positions", "cause"),
    [
        ([0, 2, 1], "ascending order"),
        ([0, 1, 1], "ascending order"),
        ([-1, 0, 1], "position -1 is out of range"),
        ([0, 1, 10], "position 10 is out of range"),
        ([0, 1, 2**63 - 1], "out of range"),
    ],
)
def test_positions_out_of_order_or_range_are_refused(engine, name, positions, cause):
    with pytest.raises(Refusal, match=cause):
        Batch([2, 1]).by(engine, **{name: np.array(positions)})
