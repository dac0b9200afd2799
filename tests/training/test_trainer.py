import copy
import gc
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, data, layers, optim
from ortdata._runtime.devices import SIMULATED
from tests.models import assert_same_parameters, blobs, linear, mlp, parse

X, y = blobs()


@pytest.fixture
def new_trainer(device):
    return partial(Trainer, device=device, tf32=False)


@pytest.fixture
def classifier(new_trainer):
    return partial(new_trainer, mlp(), "cross_entropy", optim.Adam(0.02))


def loader(**options):
    return OrtDataLoader(X, y, **{"batch_size": 20, "seed": 0} | options)


def test_fit_learns_and_exports_a_plain_model(classifier):
    trainer = classifier()
    history = trainer.fit(loader(), epochs=30, validation=blobs(50, seed=1))
    assert len(history["loss"]) == len(history["val_loss"]) == 30
    assert history["loss"][-1] < 0.2 * history["loss"][0]
    assert trainer.steps == 150
    model = trainer.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    (scores,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": X})
    np.testing.assert_allclose(scores, trainer.predict(X), atol=1e-5)
    assert (scores.argmax(1) == y).mean() > 0.95


@pytest.mark.parametrize("random_iter", [True, False, "batches"])
@pytest.mark.parametrize("last_batch", ["short", "drop", "overlap"])
def test_fit_is_a_step_for_each_batch(random_iter, last_batch, classifier):
    options = {"random_iter": random_iter, "last_batch": last_batch, "sample_weight": X[:, 0] ** 2}
    fitted, stepped, by_hand = classifier(), classifier(), loader(**options)
    history = fitted.fit(loader(**options), epochs=2)
    for loss in history["loss"]:
        losses, weights = zip(*[(stepped.step(*b), b[2].sum()) for b in by_hand], strict=True)
        assert loss == pytest.approx(np.average(losses, weights=weights))
    assert_same_parameters(fitted, stepped)


@pytest.mark.parametrize(
    "source",
    [
        lambda: list(loader(random_iter=False)),
        lambda: ([X[k : k + 20].tolist(), y[k : k + 20]] for k in range(0, 96, 20)),
        lambda: loader(random_iter=False).iter_ortvalue(),
        lambda: data.Dataset.from_arrays({"a": X, "b": y}).batch(20).supervised("a", "b"),
        lambda: OrtDataLoader({"X": X}, y, random_iter=False),
        lambda: OrtDataLoader(pd.DataFrame(X), pd.Series(y), random_iter=False),
        lambda: OrtDataLoader(scipy.sparse.coo_array(X), y.astype(np.uint8), random_iter=False),
        lambda: OrtDataLoader(X.astype(np.float64), y.astype(np.float32), random_iter=False),
    ],
)
def test_every_kind_of_data_trains_alike(source, classifier):
    found, wanted = classifier(), classifier()
    assert found.evaluate(source()) == pytest.approx(wanted.evaluate((X, y)))
    found.fit(source())
    wanted.fit(loader(random_iter=False))
    assert_same_parameters(found, wanted)


def test_ones_for_weights_change_nothing(classifier):
    plain, weighted = classifier(), classifier()
    plain.fit(loader(), 3)
    weighted.fit(loader(sample_weight=np.ones(96)), 3)
    assert_same_parameters(plain, weighted, 1e-6)


def test_a_batch_with_no_weight_gives_no_update(classifier):
    trainer, wanted = classifier(), classifier()
    weights = np.arange(96) // 20 != 1
    trainer.fit(loader(sample_weight=weights, random_iter=False))
    wanted.fit(OrtDataLoader(X[weights], y[weights], weights[weights], random_iter=False))
    assert trainer.step(X, y, np.zeros(96)) == trainer.step(X[:0], y[:0]) == 0
    assert not trainer.gradients(X, y, np.zeros(96))[1]["0.bias"].any()
    assert trainer.steps == 4
    assert_same_parameters(trainer, wanted)


@pytest.mark.parametrize("weights", [np.float32, np.float64])
@pytest.mark.parametrize("inputs", [np.uint8, np.float16, np.float32, np.float64, bool])
def test_batches_are_cast_in_the_graph(weights, inputs, new_trainer):
    trainer = new_trainer(linear(weights([[2], [3]])))
    assert trainer.step(np.ones((1, 2), inputs), np.int16([1])) == 16
    assert trainer.predict(np.ones((1, 2), inputs)).dtype == weights


def test_a_vector_feeds_an_input_of_one_column():
    np.testing.assert_array_equal(Trainer(linear([[2.0]])).predict([1, 2]), [[2], [4]])


def test_several_inputs_and_outputs():
    graph = """g (float[n, 1] a, float[n, 1] b) => (int64[2] shape, float[n, 1] p, float[n, 1] q) {
        shape = Shape(a) p = Mul(a, u) s = Mul(b, v) q = Add(p, s) }"""
    model = parse(graph, u=np.float32([2]), v=np.float32([3]))
    assert Trainer(model).trainable == ["u"]
    trainer = Trainer(model, output="q")
    assert trainer.predict({"b": [[10.0]], "a": [[1.0]]}).item() == 32
    with pytest.raises(ValueError, match="Nothing feeds the model's input 'b'"):
        trainer.predict([[1.0]])
    with pytest.raises(ValueError, match="X has 'c'"):
        trainer.predict({"a": [[1.0]], "c": [[1.0]]})


def test_frozen_parameters_stay_and_can_be_set(classifier, new_trainer):
    trainer = classifier(trainable=["2.*"])
    before = trainer.get_parameters()
    trainer.fit(loader())
    changed = [k for k, w in trainer.get_parameters().items() if not np.array_equal(w, before[k])]
    assert (
        changed == trainer.trainable == list(trainer.gradients(X, y)[1]) == ["2.weight", "2.bias"]
    )
    trainer.predict(X)
    trainer.set_parameters({"0.weight": np.zeros((4, 8))})
    assert np.ptp(trainer.predict(X), axis=0).max() < 1e-6
    assert not new_trainer(trainer.to_onnx()).get_parameters()["0.weight"].any()


def test_a_large_frozen_weight_is_fed_and_not_embedded(new_trainer):
    model = mlp(hidden=20_000)
    frozen = new_trainer(model, "cross_entropy", trainable=["2.bias"]).gradients(X, y)[1]["2.bias"]
    np.testing.assert_allclose(
        frozen, new_trainer(model, "cross_entropy").gradients(X, y)[1]["2.bias"], atol=1e-6
    )


def test_the_model_may_be_a_proto_bytes_or_a_path_and_is_never_changed(tmp_path):
    model = mlp()
    stored = model.SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(stored)
    losses = {Trainer(m, "cross_entropy").step(X, y) for m in (model, stored, path, str(path))}
    assert len(losses) == 1
    assert model.SerializeToString() == path.read_bytes() == stored


def test_results_are_copies(classifier):
    trainer = classifier()
    results = [trainer.get_parameters(), trainer.gradients(X, y)[1], {"": trainer.predict(X)}]
    kept = copy.deepcopy(results)
    trainer.fit(loader(), 2)
    trainer.gradients(X, y), trainer.predict(X)
    for found, wanted in zip(results, kept, strict=True):
        assert_same_parameters(found, wanted)


def test_evaluate_and_predict_take_each_row_once_and_advance_nothing(classifier):
    trainer, rows = classifier(), loader(last_batch="overlap")
    position = rows.state_dict()
    assert trainer.evaluate(rows) == pytest.approx(trainer.gradients(X, y)[0])
    np.testing.assert_allclose(trainer.predict(rows), trainer.predict(X), atol=1e-6)
    assert rows.state_dict() == position


def test_predict_gives_an_array_for_each_row_where_batches_differ_in_length(new_trainer):
    model = parse("g (float[n, t] X) => (float[n, t] out) { out = Mul(X, w) }", w=np.float32([2]))
    rows = [np.arange(length, dtype=np.float32) for length in (3, 3, 5, 5, 1)]
    found = new_trainer(model).predict(data.Dataset.from_arrays(rows).batch(2))
    assert [row.tolist() for row in found] == [(2 * row).tolist() for row in rows]


def test_predict_takes_more_rows_than_one_part(new_trainer):
    rows, trainer = np.arange(300_001.0).reshape(-1, 1), new_trainer(linear([[2.0]]))
    np.testing.assert_array_equal(trainer.predict(rows), 2 * rows)
    rows[-1] = np.nan
    with pytest.raises(ValueError, match="X holds NaN in row 300000"):
        trainer.predict(rows)


@pytest.mark.parametrize(
    "source",
    [
        loader,
        lambda: (
            data.Dataset.from_arrays({"a": X, "b": y}).shuffle(0).batch(20).supervised("a", "b")
        ),
    ],
)
def test_steps_per_epoch_goes_on_through_the_data(source, classifier):
    whole, parts, rows = classifier(), classifier(), source()
    whole.fit(source(), epochs=3)
    assert len(parts.fit(rows, 2, steps_per_epoch=3)["loss"]) == 2
    parts.fit(rows, 1, steps_per_epoch=9)
    assert_same_parameters(whole, parts)


def test_threads_may_share_a_trainer():
    trainer = Trainer(mlp(hidden=2000), "cross_entropy", optim.SGD(0.0), threads=1)

    def answers(first):
        batch = X[first : first + 32], y[first : first + 32]
        scores = trainer.step(*batch), trainer.gradients(*batch)[0], trainer.evaluate(batch)
        return *scores, *trainer.predict(batch[0]).ravel()

    wanted = list(map(answers, range(64)))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(answers, range(64))), wanted)
    assert trainer.steps == 128


def test_a_pickle_goes_on_to_the_same_bits(classifier, device):
    trainer, rows = classifier(trainable=["0.*", "2.bias"]), loader()
    trainer.fit(rows)
    trainer.learning_rate = 0.005
    stored = pickle.dumps((trainer, rows))
    twin, twin_rows = pickle.loads(stored)
    assert b"ortdata.training" not in stored
    assert twin.history == trainer.history
    # The simulated device is stored as the CPU, whose kernels round differently.
    gap = 1e-7 if device is SIMULATED else 0
    np.testing.assert_allclose(twin.fit(twin_rows, 2)["loss"], trainer.fit(rows, 2)["loss"], gap)
    assert twin.history["learning_rate"] == [0.005, 0.005]
    assert_same_parameters(twin, trainer, 10 * gap)


def test_ctrl_c_leaves_a_usable_trainer(classifier):
    class Interrupt(callbacks.Callback):
        def on_batch_end(self, run):
            if run.trainer.steps == 7:
                raise KeyboardInterrupt

    trainer, wanted = classifier(), classifier()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader(), 5, callbacks=[Interrupt()])
    wanted.fit(loader(), steps_per_epoch=7)
    assert len(trainer.history["loss"]) == 1
    assert trainer.step(X, y) == wanted.step(X, y)


def test_a_real_interrupt_leaves_a_whole_number_of_steps(new_trainer, request):
    # An interrupt that lands in hypothesis's callback for collections would be lost.
    gc.disable()
    request.addfinalizer(gc.enable)
    trainer = new_trainer(linear([[0.0]]), lambda z, y: z, optim.SGD(1.0), threads=1)
    rows = OrtDataLoader(np.ones((1000, 1)), np.zeros(1000), batch_size=1)
    trainer.fit(rows)
    for delay in (0.01, 0.02, 0.03):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
            trainer.fit(rows, epochs=10**6)
        assert trainer.get_parameters()["w"].item() == -trainer.steps


@pytest.mark.parametrize("options", [{}, {"trainable": ["3.*"]}, {"adapter": LoRA(2)}], ids=str)
def test_another_trainers_parameters_give_its_model(options):
    def trainer(seed):
        stack = [layers.Linear(8), layers.BatchNorm(), layers.ReLU(), layers.Linear(3)]
        model = layers.sequential(stack, 4, seed=seed)
        return Trainer(model, "cross_entropy", optim.Adam(0.1), seed=seed, **options)

    (rows, labels), a, b = blobs(), trainer(0), trainer(1)
    a.fit([(3 * rows + 5, labels)], 4)
    b.set_parameters(a.get_parameters())
    np.testing.assert_array_equal(b.predict(rows), a.predict(rows))


def test_a_weight_that_only_another_trainer_trains_can_be_set():
    body = "g (float[n, 1] X) => (float[n, 1] out) { h = MatMul(X, w) out = Mul(h, half) }"
    model = parse(body, w=np.ones((1, 1), "f"), half=np.float32(0.5))
    a, b, c = Trainer(model, trainable=["half"]), Trainer(model), Trainer(model)
    a.step([[1.0]], [9.0])
    b.set_parameters(a.get_parameters())
    c.set_parameters(b.get_parameters())
    assert c.predict([[1.0]]) == a.predict([[1.0]]) != 0.5
