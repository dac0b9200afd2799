"""Cursor steps, staged blocks and device state, against the CPU's back end."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import scipy.sparse

from ortdata import OrtClassifier, OrtDataLoader, OrtMLPRegressor, Trainer, callbacks, data, optim
from ortdata import layers as nn
from ortdata._backends.cuda import backend as _backend
from ortdata._backends.cuda import staging as _staging
from ortdata._runtime import replay as _replay
from ortdata._runtime.arrays import DeviceArray
from ortdata._runtime.flavour import capi
from tests.models import assert_same_parameters, blobs, linear, mlp

X, y = blobs(150)
WEIGHTS = np.random.RandomState(1).uniform(0.5, 2, len(X)) * (np.arange(len(X)) // 4 % 9 != 1)


@pytest.fixture(params=["resident", "staged"])
def home(request, accelerator, monkeypatch):
    """The loader's device. A staged block holds a few batches."""
    monkeypatch.setattr(_staging, "DEVICE_BLOCK_BYTES", 1200)
    return accelerator if request.param == "resident" else "cpu"


@pytest.fixture
def few_steps_a_replay(monkeypatch):
    """For graphs that are slow to build."""
    monkeypatch.setattr(_backend, "_MAX_STEPS", 3)


def noisy(device):
    """With dropout, running statistics, moments and a schedule, in float64."""
    stack = [nn.Linear(8), nn.ReLU(), nn.BatchNorm(), nn.Dropout(0.3), nn.Linear(3)]
    model = nn.sequential(stack, 4, dtype=np.float64, seed=0)
    adam = optim.AdamW(optim.WarmUp(optim.Cosine(0.02, 90), 5))
    return Trainer(model, "cross_entropy", adam, device=device, threads=1, seed=0)


def plain(device):
    return Trainer(mlp(dtype=np.float64), "cross_entropy", device=device, threads=1)


def loader(device, **options):
    """37 batches and a short one."""
    return OrtDataLoader(X, y, **{"batch_size": 4, "device": device, "seed": 0} | options)


def assert_same_run(found, wanted):
    assert found.steps == wanted.steps
    assert found.history.keys() == wanted.history.keys()
    for name, values in wanted.history.items():
        np.testing.assert_allclose(found.history[name], values, rtol=1e-9)
    assert_same_parameters(found, wanted, 1e-9)
    np.testing.assert_allclose(found.predict(X), wanted.predict(X), atol=1e-8)


@pytest.mark.usefixtures("few_steps_a_replay")
def test_dropout_statistics_a_schedule_and_a_short_batch(accelerator, home):
    found, wanted = noisy(accelerator), noisy("cpu")
    found.fit(loader(home), 2, validation=loader(home))
    wanted.fit(loader("cpu"), 2, validation=loader("cpu"))
    assert_same_run(found, wanted)


@pytest.mark.parametrize(
    "options",
    [
        {"sample_weight": WEIGHTS},
        {"sample_weight": WEIGHTS, "random_iter": False},
        {"random_iter": "batches", "last_batch": "overlap"},
        {"shard": (2, 3)},
        {"order": lambda epoch: np.arange(40 + 90 * epoch) % 7},
    ],
    ids=["weights", "weightless batches", "batches", "empty share", "order"],
)
@pytest.mark.usefixtures("few_steps_a_replay")
def test_every_way_of_batching(options, accelerator, home):
    found, wanted = plain(accelerator), plain("cpu")
    found.fit(loader(home, **options), 2)
    wanted.fit(loader("cpu", **options), 2)
    assert_same_run(found, wanted)


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"steps_per_epoch": 17}], ids=str)
def test_epochs_and_updates_of_other_lengths(options, accelerator, home):
    found, wanted = plain(accelerator), plain("cpu")
    found.fit(loader(home), 3, **options)
    wanted.fit(loader("cpu"), 3, **options)
    assert_same_run(found, wanted)


def test_sparse_rows_are_staged_whatever_the_loaders_device(accelerator, home):
    found, wanted = plain(accelerator), plain("cpu")
    found.fit(OrtDataLoader(scipy.sparse.csr_array(X), y, None, 4, home, seed=0))
    wanted.fit(loader("cpu"))
    assert_same_run(found, wanted)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weightless batches"])
def test_accumulating_sums_on_the_device(weights, accelerator, home, monkeypatch):
    found, wanted, read, sizes = noisy(accelerator), noisy("cpu"), DeviceArray.read, set()
    with monkeypatch.context() as patch:
        patch.setattr(DeviceArray, "read", lambda self: sizes.add(self.size) or read(self))
        found.fit(loader(home, sample_weight=weights), accumulate=3)
    wanted.fit(loader("cpu", sample_weight=weights), accumulate=3)
    assert sizes == {1}
    assert_same_run(found, wanted)


def test_a_stream_of_many_shapes_runs_uncaptured_and_verbose_says_why(accelerator, capsys):
    batches = [(X[:rows], y[:rows]) for rows in (3, 9, 4, 20, 5, 6, 30, 3)]
    found, wanted = plain(accelerator), plain("cpu")
    found.fit(batches, verbose=True)
    wanted.fit(batches)
    assert_same_run(found, wanted)
    assert capsys.readouterr().err.count("without a CUDA graph: the batches have too many") == 1


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("when", ["loading", "recording"])
def test_a_step_that_the_runtime_will_not_capture_runs_uncaptured(
    when, verbose, accelerator, monkeypatch, capsys
):
    def refuse(*_):
        raise capi.Fail("it has control flow")

    found, wanted = plain(accelerator), plain("cpu")
    load = found._model.backend.session
    if when == "loading":
        found._model.backend.session = lambda model, capture, **_: (
            refuse() if capture else load(model)
        )
    else:
        monkeypatch.setattr(_replay.Replayer, "_capture", refuse)
    found.fit(loader(accelerator), 2, verbose=verbose)
    said = capsys.readouterr().err.count("without a CUDA graph: it has control flow")
    found._model.backend.session = load
    wanted.fit(loader("cpu"), 2)
    assert said == verbose
    assert_same_run(found, wanted)


class Steering(callbacks.Callback):
    """Reads and changes all that a callback can."""

    def __init__(self):
        self.seen = []

    def on_batch_end(self, run):
        trainer = run.trainer
        self.seen.append([trainer.steps, run.batch, *trainer.get_parameters()["2.bias"]])
        if trainer.steps == 5:
            trainer.learning_rate = 0.05
        if trainer.steps == 12:
            trainer.set_parameters({"0.bias": np.ones(8)})
        if trainer.steps == 45:
            run.stop()


def test_callbacks_see_and_steer_every_step(accelerator, home):
    found, wanted, listeners = plain(accelerator), plain("cpu"), [Steering(), Steering()]
    found.fit(loader(home), 3, callbacks=listeners[:1])
    wanted.fit(loader("cpu"), 3, callbacks=listeners[1:])
    assert found.steps == 45
    np.testing.assert_allclose(listeners[0].seen, listeners[1].seen, atol=1e-9)
    assert_same_run(found, wanted)


def test_a_new_rate_reaches_graphs_that_are_already_recorded(accelerator):
    found, wanted = plain(accelerator), plain("cpu")
    for trainer, device in (found, accelerator), (wanted, "cpu"):
        plateau = callbacks.ReduceOnPlateau(1, min_delta=10)
        stopping = callbacks.EarlyStopping(3, min_delta=10)
        trainer.fit(loader(device), 9, validation=(X, y), callbacks=[plateau, stopping])
    assert found.history["learning_rate"] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])
    assert_same_run(found, wanted)


@pytest.mark.usefixtures("few_steps_a_replay")
def test_a_checkpoint_from_inside_an_epoch_goes_on_on_either_device(accelerator, home, tmp_path):
    wanted = noisy("cpu")
    wanted.fit(loader("cpu"), 2)
    saving = callbacks.Checkpoint(tmp_path, every_steps=47, every_epochs=None, keep_best=False)
    noisy(accelerator).fit(loader(home), 2, callbacks=[saving])
    path = min(tmp_path.glob("*47*"))
    for device, rows in (accelerator, loader(home)), ("cpu", loader("cpu")):
        found = Trainer.load(path, device=device)
        assert found.steps == 47
        found.fit(rows, 1)
        assert_same_run(found, wanted)


def test_divergence_keeps_the_last_finite_epoch(accelerator):
    rows = OrtDataLoader(np.ones((20, 1)), np.ones(20), None, 1, accelerator)
    trainer = Trainer(linear(np.float32([[0]])), optimizer=optim.SGD(5.5), device=accelerator)
    with pytest.raises(ValueError, match="diverged"):
        trainer.fit(rows, 9)
    # Each step multiplies the error by -10.
    assert trainer.steps == 20
    assert trainer.get_parameters()["w"].item() == pytest.approx(-1e20, rel=1e-4)


def one_hot_batches():
    """Batch k holds only k, and a step on it can change only weight k, by k + 1."""
    rows = np.eye(200).repeat(3, axis=0)
    return rows * np.arange(1, 201), np.zeros(600)


@pytest.mark.parametrize("source", ["resident", "staged", "prefetched"])
def test_step_k_sees_only_batch_k(source, accelerator, monkeypatch):
    monkeypatch.setattr(_staging, "DEVICE_BLOCK_BYTES", 100_000)
    rows, target = one_hot_batches()
    if source == "prefetched":
        batches = data.Dataset.from_arrays({"x": rows, "y": target}).batch(3).supervised("x", "y")
        batches = batches.prefetch(4).to_device(accelerator)
    else:
        home = accelerator if source == "resident" else "cpu"
        batches = OrtDataLoader(rows, target, None, 3, home, random_iter=False)
    # The rate of step k is 1 / (k + 1), so every weight ends at -1 only if the steps keep order.
    optimizer = optim.SGD(optim.InverseScaling(1.0, power=1))
    trainer = Trainer(linear(np.zeros((200, 1))), lambda z, y: z, optimizer, device=accelerator)
    trainer.fit(batches)
    np.testing.assert_allclose(trainer.get_parameters()["w"], -1, rtol=1e-12)


def test_the_next_block_is_copied_during_the_steps_and_beside_their_rows(accelerator, monkeypatch):
    monkeypatch.setattr(_staging, "DEVICE_BLOCK_BYTES", 100_000)
    copied, copy = threading.Semaphore(0), _staging.copy
    monkeypatch.setattr(_staging, "copy", lambda *arrays: (copy(*arrays), copied.release()))
    rows, _ = one_hot_batches()
    plan = OrtDataLoader(rows, batch_size=3, seed=0)._plan(0, 0)
    blocks = _staging.Staging(accelerator).blocks((rows,), None, *plan)
    for index, ((staged,), _, _) in enumerate(blocks):
        # Nobody has asked for the next block yet.
        for _ in range({0: 2, 9: 0}.get(index, 1)):
            assert copied.acquire(timeout=30)
        assert staged.pool.shape[0] == 2 * 60
        on_device = staged.pool.read()[staged.in_pool(np.arange(60))]
        np.testing.assert_array_equal(on_device, staged.host)
    assert index == 9


def test_an_error_in_the_copying_thread_ends_the_fit_and_the_thread(accelerator, monkeypatch):
    monkeypatch.setattr(_staging, "DEVICE_BLOCK_BYTES", 1200)
    copy = _staging.copy

    def failing(*arrays):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError("no room")
        copy(*arrays)

    monkeypatch.setattr(_staging, "copy", failing)
    with pytest.raises(MemoryError, match="no room"):
        plain(accelerator).fit(loader("cpu"))
    assert not [thread for thread in threading.enumerate() if "staging" in thread.name]


def test_a_later_epoch_only_replays_and_reads_back_scalars(accelerator, monkeypatch):
    trainer, rows = plain(accelerator), loader(accelerator)
    trainer.fit(rows, 2)
    read, run, sizes, runs = DeviceArray.read, _replay.Replayer.run, [], []
    monkeypatch.setattr(DeviceArray, "read", lambda self: sizes.append(self.size) or read(self))
    monkeypatch.setattr(_replay.Replayer, "run", lambda *given: runs.append(run(*given)))
    monkeypatch.setattr(_replay.Replayer, "_capture", None)
    trainer.fit(rows)
    # 37 full batches as 15, 15 and seven of one, and then the short batch.
    assert len(runs) == 10
    assert sizes == [2, 1, 2, 1]


def test_more_batches_than_a_table_has_lines(accelerator, monkeypatch):
    monkeypatch.setattr(_backend, "_MAX_NUMBERS", 4 * 5)
    found, wanted = plain(accelerator), plain("cpu")
    found.fit(loader(accelerator, sample_weight=WEIGHTS))
    wanted.fit(loader("cpu", sample_weight=WEIGHTS))
    assert_same_run(found, wanted)


def test_new_loaders_and_threads_never_replay_old_addresses(accelerator, monkeypatch):
    monkeypatch.setattr(_replay, "_MAX_GRAPHS", 3)
    found, wanted, kept = plain(accelerator), plain("cpu"), []
    for seed in range(4):
        kept.append(OrtDataLoader(*blobs(12, seed), None, 4, accelerator, seed=0))
        with ThreadPoolExecutor(1) as thread:
            thread.submit(found.fit, kept[-1]).result()
        wanted.fit(OrtDataLoader(*blobs(12, seed), None, 4, seed=0))
    assert_same_run(found, wanted)


def test_a_deep_model_packs_its_gradients_in_stages(accelerator):
    stack = [nn.Linear(3 + depth % 3) for depth in range(19)]
    model = nn.sequential(stack, 4, dtype=np.float64, seed=0)
    found, wanted = (Trainer(model, "cross_entropy", device=d) for d in (accelerator, "cpu"))
    load, widths = found._model.backend.session, []

    def measuring(model, **options):
        widths.extend(len(node.input) for node in onnx.load_from_string(model).graph.node)
        return load(model, **options)

    found._model.backend.session = measuring
    assert found.step(X, y) == pytest.approx(wanted.step(X, y))
    assert max(widths) == 32
    assert_same_parameters(found, wanted, 1e-9)


def test_a_dropped_trainer_frees_the_device_without_a_collection(accelerator):
    gc.disable()
    try:
        trainer = plain(accelerator)
        trainer.fit(loader(accelerator, batch_size=50))
        backend = weakref.ref(trainer._model.backend)
        del trainer
        assert backend() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.usefixtures("few_steps_a_replay")
@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda **options: OrtMLPRegressor(hidden_layer_sizes=(5,), **options), "predict"),
        (lambda **options: OrtClassifier(mlp(dtype=np.float64), **options), "predict_proba"),
    ],
)
def test_estimators_learn_what_they_do_on_the_cpu(make, method, accelerator):
    rows, options = X.astype(np.float64), {"batch_size": 8, "max_iter": 2, "random_state": 0}
    found, wanted = (
        make(device=device, **options).fit(rows, y, WEIGHTS).partial_fit(rows, y)
        for device in (accelerator, "cpu")
    )
    np.testing.assert_allclose(found.loss_curve_, wanted.loss_curve_, rtol=1e-9)
    np.testing.assert_allclose(*(getattr(m, method)(rows) for m in (found, wanted)), atol=1e-9)
