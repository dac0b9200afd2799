"""A large model gets one program for every shape, which is right wherever its guards hold."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortdata import OrtDataLoader, Trainer, losses
from ortdata._backends import GraphFunction
from ortdata._backends.native import backend
from ortdata._backends.native.selection import Selection
from ortdata._ir import Graph, Guards, length_of
from ortdata._passes.compaction import packing, rewriter
from ortdata._step import signature
from tests.models import assert_same_parameters, mlp, parse
from tests.passes.sequence_models import Model, exported
from tests.passes.test_compaction import LOSS, PADDINGS, assert_as_torch, labelled

NATIVE = {"kernels": "native", "threads": 1, "seed": 0}
ENDINGS = [
    ("mean", "all"),
    ("first", "all"),
    ("shifted", "causal"),
    # The oldest runtime has no ArgMax of integers.
    pytest.param("last", "causal", marks=pytest.mark.stock_only),
]


@pytest.fixture
def programs(monkeypatch):
    """The operators of each program that is compiled."""
    found, serialize = [], backend.serialize

    def recording(*arguments, **options):
        written = serialize(*arguments, **options)
        found.append([node.op_type for node in written.model.graph.node])
        return written

    monkeypatch.setattr(backend, "serialize", recording)
    return found


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)
    monkeypatch.setattr(signature, "MANY_NODES", 0)
    monkeypatch.setattr(signature, "MANY_WEIGHTS", 0)


@pytest.mark.parametrize(("ending", "sight"), ENDINGS)
def test_one_program_serves_every_shape(ending, sight, programs, all_large):
    module = Model(ending, sight).eval()
    trainer = Trainer(exported(module), LOSS, **NATIVE)
    for seed, shape in enumerate([(6, 6), (6, 9), (4, 7), (1, 5), (3, 3), (9, 4)]):
        assert_as_torch(module, trainer, *labelled(module, *shape, PADDINGS[seed % 5], seed))
    (operators,) = programs
    assert operators[-1] == "Region"
    assert not {"Split", "Slice", "Concat", "Pad", "Compress", "Gemm"} & set(operators)


@pytest.mark.parametrize(("ending", "sight"), ENDINGS)
def test_as_few_positions_are_packed_as_under_exact_shapes(ending, sight, all_large, monkeypatch):
    module = Model(ending, sight).eval()
    file, (X, y) = exported(module), labelled(module, 6, 7, "right")
    run, pack = rewriter._Rewriter.run, packing.Packing.of

    def counts(many_weights):
        """The positions in each packing, and how many nodes are packed."""
        packings, nodes = [], []
        monkeypatch.setattr(signature, "MANY_WEIGHTS", many_weights)
        monkeypatch.setattr(
            packing.Packing, "of", lambda *a: packings.append(pack(*a)) or packings[-1]
        )
        monkeypatch.setattr(
            rewriter._Rewriter, "run", lambda self: nodes.extend(self._demands.plans) or run(self)
        )
        Trainer(file, LOSS, **NATIVE).gradients(X, y)
        lists = GraphFunction({f"list{at}": each.index for at, each in enumerate(packings)})
        found = sorted(map(len, lists(X | {"ortdata:target": y.reshape(6, -1)})))
        return found, sum(node.op in ("Gemm", "DotProductAttention") for node in nodes)

    lengths, layers = counts(many_weights=0)
    assert (lengths, layers) == counts(many_weights=np.inf)
    assert max(lengths) < X["ids"].size
    assert layers >= 15


def test_a_run_resumes_to_the_bit_at_its_short_batch(programs, all_large, tmp_path):
    module = Model("tokens", "causal", dropout=0.2).train()
    batches = [labelled(module, *shape, "right") for shape in [(5, 5), (5, 8), (2, 8), (5, 6)]]
    whole = Trainer(exported(module), LOSS, **NATIVE)
    for at, batch in enumerate(batches):
        if at == 2:
            whole.save(tmp_path / "run.ckpt")
        whole.step(*batch)
    resumed = Trainer.load(tmp_path / "run.ckpt", threads=1)
    for batch in batches[2:]:
        resumed.step(*batch)
    assert_same_parameters(whole, resumed)
    assert len(programs) == 2


def test_a_small_network_keeps_a_graph_for_each_of_a_loaders_shapes(programs):
    trainer = Trainer(mlp(), "cross_entropy", **NATIVE)
    (port,) = trainer._model.objective.model.inputs.values()
    trainer.fit(OrtDataLoader(np.ones((10, port.shape[1])), np.arange(10) % 2, batch_size=4), 2)
    assert programs == [["Region"]] * 2


@pytest.mark.parametrize(("start", "stop"), [(0, 4), (2, 99), (-3, 99), (1, -2), (-5, 3), (-4, -1)])
def test_a_slice_is_right_on_either_side_of_its_bounds(start, stop, programs, all_large):
    graph = """g (float[n, t] X) => (float[n, u] out) {
        scaled = Mul(X, w) out = Slice(scaled, start, stop, axes) }"""
    bounds = {"start": np.int64([start]), "stop": np.int64([stop]), "axes": np.int64([1])}
    trainer = Trainer(parse(graph, w=np.float32([1]), **bounds), lambda z: z.sum(1), **NATIVE)
    for length in [6, 2, 9, 3, 5, 1, 4, 7, 8, 10, 11, 12]:
        X = 2.0 ** np.arange(length)[None]
        assert trainer.gradients(X)[1]["w"] == pytest.approx(X[:, start:stop].sum())
    assert len(programs) <= 5


def test_a_row_that_is_longer_than_the_table_of_positions_is_refused(programs, all_large):
    graph = """g (float[n, t] X) => (float[n, t] out) {
        t = Shape<start = 1>(X) positions = Slice(table, zero, t) out = Mul(X, positions) }"""
    model = parse(graph, table=np.float32([1, 3, 2, 7, 4]), zero=np.int64([0]))
    trainer = Trainer(model, lambda z: z.sum(1), trainable=["table"], **NATIVE)
    for length in (3, 5, 2):
        gradient = trainer.gradients(np.ones((2, length)))[1]["table"]
        np.testing.assert_allclose(gradient, np.arange(5) < length)
    assert len(programs) == 1
    with pytest.raises(ValueError, match="a length of 6 does not fit one of 5"):
        trainer.gradients(np.ones((2, 6)))
    assert trainer.gradients(np.ones((1, 4)))[0] == 13


def test_inputs_that_began_with_one_length_may_part(all_large):
    graph = """g (float[n, p] a, float[n, q] b) => (float[n, r] out) {
        scaled = Mul(a, w) out = Concat<axis = 1>(scaled, b) }"""
    trainer = Trainer(parse(graph, w=np.float32([1])), lambda z: z.sum(1), **NATIVE)
    for p, q in [(3, 3), (4, 4), (2, 5), (1, 3), (4, 4)]:
        loss, gradients = trainer.gradients({"a": np.ones((2, p)), "b": np.ones((2, q))})
        assert (loss, gradients["w"]) == (p + q, p)


def test_a_branch_on_a_length_is_taken_as_the_batch_has_it(all_large):
    graph = """g (float[n, t] X) => (float[n, t] out) {
        t = Shape<start = 1>(X) is_long = Greater(t, four) factor = Where(is_long, w, v)
        out = Mul(X, factor) }"""
    model = parse(graph, w=np.float32([2]), v=np.float32([3]), four=np.int64([4]))
    trainer = Trainer(model, lambda z: z.mean(1), trainable=["w", "v"], **NATIVE)
    for length in (5, 4, 9, 2):
        assert trainer.gradients(np.ones((2, length)))[0] == pytest.approx(2 if length > 4 else 3)


def test_shapes_that_do_not_fit_are_named_as_under_exact_shapes(all_large):
    model = parse("g (float[n, t] X) => (float[n, t] out) { out = Mul(X, w) }", w=np.float32([1]))
    with pytest.raises(ValueError, match=r"y has shape \(2, 4\), but"):
        Trainer(model, **NATIVE).step(np.ones((2, 5)), np.ones((2, 4)))
    trainer = Trainer(model, losses.InfoNCE(), **NATIVE)
    trainer.step(np.eye(4))
    with pytest.raises(ValueError, match="an even number of rows"):
        trainer.step(np.eye(4)[:3])


def test_batch_norm_refuses_one_row_after_a_batch_of_several(all_large):
    graph = """g (float[n, 2] X) => (float[n, 2] out) {
        out, m, v = BatchNormalization<training_mode = 1>(X, scale, bias, mean, variance) }"""
    arrays = {name: np.float32([1, 2]) for name in ["scale", "bias", "mean", "variance"]}
    trainer = Trainer(parse(graph, **arrays), **NATIVE)
    trainer.step(np.eye(2), np.eye(2))
    with pytest.raises(ValueError, match="one value for each channel"):
        trainer.step(np.ones((1, 2)), np.ones((1, 2)))


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 3)), min_size=1, max_size=6))
def test_sums_of_lengths_are_equal_in_any_order_and_keep_their_values(terms):
    def summands(a, b):
        return [factor * [1, a, b, a * b][which] for factor, which in terms]

    parts = summands(length_of("x", 0), length_of("x", 1))
    assert sum(parts) == sum(parts[::-1])
    assert sum(parts) - sum(parts[1:]) == parts[0]
    for shape in product([0, 1, 5], [2, 7]):
        assert Guards({"x": shape}).equal(sum(parts), sum(summands(*shape)))


def test_a_slice_whose_length_only_it_knows_is_no_selection(all_large):
    graph = """g (float[n, t, 2] X) => (float[n, u, 2] out) {
        mixed = MatMul(X, w) out = Slice(mixed, zero, end, one, two) }"""
    bounds = {"zero": [0], "end": [2**62], "one": [1], "two": [2]}
    model = parse(graph, w=np.float32([[1, 3], [2, 7]]), **bounds)
    trainer = Trainer(model, lambda z: z.sum([1, 2]), trainable=["w"], **NATIVE)
    for length in (5, 8):
        np.testing.assert_allclose(
            trainer.gradients(np.ones((2, length, 2)))[1]["w"], (length + 1) // 2
        )


def test_a_frozen_scale_for_each_feature_is_no_mask(programs, all_large):
    graph = "g (float[n, 2] X) => (float[n, 2] out) { y = MatMul(X, w) out = Mul(y, scale) }"
    model = parse(graph, w=np.float32([[1, 3], [2, 7]]), scale=np.float32([2, 5]))
    trainer = Trainer(model, lambda z: z.sum(1), trainable=["w"], **NATIVE)
    np.testing.assert_allclose(trainer.gradients(np.ones((3, 2)))[1]["w"], [[2, 5], [2, 5]])
    assert programs == [["Region"]]


def test_a_selection_sees_the_rewrite_of_an_alias_that_it_looks_through():
    x = Graph().input("x", np.float32, [2])
    alias = x.exp().detach()
    selection = Selection([alias.log()])
    x.graph.replace(alias, x.sqrt())
    selection.refresh()
    assert [node.op for node in selection.nodes] == ["Sqrt", "Log"]
