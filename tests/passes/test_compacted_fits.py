"""Compaction together with the trainer's other features."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, losses, optim
from ortdata._backends import serialize
from ortdata._runtime import Session
from ortdata._step.signature import WEIGHT
from tests import systems
from tests.models import assert_same_parameters
from tests.passes import compacted_ranks
from tests.passes.sequence_models import CLASSES, Model, batch, exported
from tests.passes.test_compaction import LOSS, labelled, packings  # noqa: F401
from tests.training.fits import KillAt, KilledError
from tests.training.test_mpi import assert_all_close, assert_close, mpiexec


def both(file, loss=LOSS, **options):
    """A trainer that compacts, and one that does not."""
    return [
        Trainer(file, loss, optim.SGD(0.01), seed=0, kernels=kernels, threads=1, **options)
        for kernels in ("native", "standard")
    ]


def assert_same_gradients(trainers, *data, tolerance=2e-5):
    (loss, found), (wanted, dense) = (each.gradients(*data) for each in trainers)
    assert loss == pytest.approx(wanted, rel=5 * tolerance)
    assert_same_parameters(found, dense, tolerance)


@pytest.mark.parametrize(
    ("ending", "sight"), [("mean", "all"), ("first", "all"), ("tokens", "causal")]
)
def test_no_position_in_a_row_of_weight_0_is_computed(ending, sight, packings):  # noqa: F811
    module = Model(ending, sight).eval()
    (X, y), weights = labelled(module, 6, 7, "right"), np.array([0, 1, 0, 0, 0.5, 2])
    y = X["ids"] % CLASSES if ending == "tokens" else y
    assert_same_gradients(both(exported(module)), X, y, weights)
    lists = {f"list{at}": x.index for at, x in enumerate(packings) if x.rows.size != 6}
    feeds = X | {"ortdata:target": y.reshape(6, -1), WEIGHT: weights}
    graph, model = packings[0].index.graph, serialize(lists).model
    types = {x.name: x.dtype for x in graph.inputs}
    given = {port.name: feeds[port.name].astype(types[port.name]) for port in model.graph.input}
    found = np.concatenate(Session(model.SerializeToString(), threads=1).run(given))
    assert set(found // 7) == {1, 4, 5}


@systems.runs_mpich
def test_two_ranks_give_the_dense_fit_of_one_process(tmp_path):
    (tmp_path / "model.onnx").write_bytes(exported(Model("tokens", "causal").eval()))
    X, y = batch(13, 7, "right")
    # Some shares have no label that counts, and one of the last batch has no rows.
    y[:6] = -100
    np.savez(tmp_path / "rows.npz", y=y, w=np.arange(1, 14) % 3, **X)
    done = mpiexec(2, "-m", compacted_ranks.__name__, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (pickle.loads((tmp_path / f"rank-{k}.pkl").read_bytes()) for k in range(2))
    assert_close(first, compacted_ranks.fitted(tmp_path, kernels="standard"), 1e-5)
    assert_all_close([first, second], first)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_fit_resumes_to_the_bit_in_mid_epoch(dropout, tmp_path, packings):  # noqa: F811
    file, (X, y) = exported(Model("tokens", "causal", dropout=dropout)), batch(14, 7, "right")

    def fitted(*listeners):
        trainer = Trainer(file, LOSS, optim.AdamW(0.01), seed=0, kernels="native", threads=1)
        loader = OrtDataLoader(X, y, np.arange(14.0) % 4, batch_size=4, seed=0)
        trainer.fit(loader, 2, callbacks=listeners)
        return trainer

    with pytest.raises(KilledError):
        fitted(KillAt(7), callbacks.Checkpoint(tmp_path, every_steps=1))
    resumed, whole = fitted(callbacks.Checkpoint(tmp_path)), fitted()
    assert packings
    assert resumed.history == whole.history
    assert_same_parameters(resumed, whole)


@pytest.mark.stock_only
def test_dynamic_quantization_takes_its_range_from_the_padding_too(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    module = Model("mean").eval()
    # The padding's word sets the range.
    module.words.weight.data[0] *= 20
    model = onnx.load_from_string(exported(module))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    quantize_dynamic(tmp_path / "folded.onnx", file := tmp_path / "int8.onnx", ["MatMul"])
    trainers, (X, y) = both(file, adapter=LoRA(2)), labelled(module, 6, 7, "right")
    X["ids"] = np.where(X["mask"], X["ids"].clip(1), 0)
    assert_same_gradients(trainers, X, y)
    found = trainers[0].predict(X)
    np.testing.assert_allclose(found, trainers[1].predict(X), atol=1e-5)
    assert abs(trainers[0].predict(X | {"ids": X["ids"].clip(1)}) - found).max() > 1e-3


def test_infonce_with_pairs_in_rows(packings):  # noqa: F811
    X = {name: x.reshape(4, 2, 7) for name, x in batch(8, 7, "right")[0].items()}
    trainers = both(exported(Model("mean").eval()), losses.InfoNCE(temperature=0.5))
    assert_same_gradients(trainers, X)
    assert_same_gradients(trainers, X, None, [1, 0, 2, 1])
    assert packings


def test_scores_and_exports_after_a_compacted_fit(tmp_path):
    module = Model("tokens", "causal").eval()
    trainers, (X, y) = both(exported(module)), batch(6, 7, "left")
    for each in trainers:
        each.step(X, y)
    found, wanted = (each.score((X, y), ["accuracy", "perplexity"]) for each in trainers)
    assert found == pytest.approx(wanted, rel=1e-4)
    (logits,) = Session(trainers[0].to_onnx().SerializeToString(), threads=1).run(X)
    np.testing.assert_allclose(logits, trainers[1].predict(X), atol=1e-4)
    trainers[0].export_step(tmp_path)
    assert {node.domain for node in onnx.load(tmp_path / "step.onnx").graph.node} == {""}
