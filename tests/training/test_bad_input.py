import numpy as np
import pytest
import scipy.sparse

from ortdata import OrtDataLoader, Trainer, callbacks, data, losses, optim
from tests.models import assert_same_parameters, blobs, linear, mlp, parse

X, y = blobs()


def spoilt(array, value):
    array = array.astype(np.float64)
    array[90] = value
    return array


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (spoilt(X, np.nan), y, "X holds NaN in row 90"),
        (spoilt(X, -np.inf), y, "X holds infinity in row 90"),
        (spoilt(X, 1e300), y, "X holds 1e\\+300 in row 90, but the model takes float32"),
        (scipy.sparse.csr_array(spoilt(X, np.nan)), y, "X holds NaN in row 90"),
        ({"X": spoilt(X, np.nan)}, y, "X holds NaN in row 90"),
        (X, spoilt(y, np.nan), "y holds NaN in row 90"),
        (X, spoilt(y, 3), "y holds 3.0 in row 90"),
        (X[:, :3], y, r"has shape \(20, 3\), but that input takes shape \(any, 4\)"),
        (X[:, :, None], y, r"has shape \(20, 4, 1\)"),
        (X, None, "needs a target"),
    ],
)
@pytest.mark.parametrize("role", ["data", "validation"])
def test_bad_data_is_refused_before_any_weight_changes(features, labels, message, role):
    trainer = Trainer(mlp(), "cross_entropy")
    before = trainer.get_parameters()
    arguments = {
        "data": OrtDataLoader(X, y),
        role: OrtDataLoader(features, labels, random_iter=False),
    }
    with pytest.raises(ValueError, match=message):
        trainer.fit(**arguments)
    assert_same_parameters(trainer, before)


def test_a_list_of_batches_is_checked_ahead():
    trainer = Trainer(mlp(), "cross_entropy")
    with pytest.raises(ValueError, match="X holds NaN"):
        trainer.fit([(X[:0], y[:0]), (X, y), (spoilt(X, np.nan), y)])
    assert trainer.steps == 0


def test_a_stream_stops_before_its_bad_batch():
    trainer = Trainer(mlp(), "cross_entropy")
    with pytest.raises(ValueError, match="X holds NaN"):
        trainer.fit(iter([(X, y), (spoilt(X, np.nan), y)]))
    assert trainer.steps == 1


def test_divergence_keeps_the_last_finite_epoch():
    class Record(callbacks.Callback):
        def on_epoch_begin(self, run):
            self.kept = run.trainer.get_parameters()

    trainer, record = (
        Trainer(linear(np.ones((4, 1), np.float32)), optimizer=optim.SGD(1e6)),
        Record(),
    )
    with pytest.raises(ValueError, match=r"diverged.*learning rate of 1e\+06"):
        trainer.fit(OrtDataLoader(X, y, batch_size=48), epochs=50, callbacks=[record])
    assert len(trainer.history["loss"]) >= 1
    assert np.isfinite(trainer.history["loss"]).all()
    assert_same_parameters(trainer, record.kept)
    trainer.learning_rate = 0.01
    with pytest.raises(ValueError, match="X holds NaN"):
        trainer.fit(OrtDataLoader(spoilt(X, np.nan), y))


def test_a_step_that_diverges_is_undone():
    trainer = Trainer(linear(np.float32([[1]])), optimizer=optim.SGD(1e30))
    with pytest.raises(ValueError, match="diverged"):
        trainer.step([[1e10]], [0])
    assert (trainer.steps, trainer.get_parameters()["w"].item()) == (0, 1)


def test_a_fault_in_the_runtime_is_an_error_and_changes_nothing():
    graph = "g (float[n, k] X) => (float[n, 1] out) { out = MatMul(X, w) }"
    trainer = Trainer(parse(graph, w=np.ones((4, 1), np.float32)))
    with pytest.raises(ValueError, match=r"(?i)gemm|length of 3 does not fit one of 4"):
        trainer.step(X[:, :3], y)
    assert trainer.steps == 0
    assert np.isfinite(trainer.step(X, y))


def test_fractions_are_not_cut_to_fit_an_integer_input():
    graph = "g (int64[n, 1] X) => (float[n, 1] out) { f = Cast<to=1>(X) out = Mul(f, w) }"
    trainer = Trainer(parse(graph, w=np.float32([2])))
    assert trainer.predict([[3.0]]).item() == 6
    with pytest.raises(ValueError, match=r"X holds 3\.5 in row 0, but the model takes int64"):
        trainer.predict([[3.5]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": X}, "OrtDataLoader"),
        ({"data": (X, y)}, "OrtDataLoader"),
        ({"data": []}, "no batches"),
        ({"data": iter([(X, y)]), "epochs": 2}, "only once"),
        ({"data": [(X, y, y, y)]}, "4 parts"),
        ({"data": [(X, y[:5])]}, "same number of rows"),
        ({"data": [(X, y, -y)]}, "not negative"),
        ({"data": data.Dataset.from_arrays(X)}, r"\.batch\("),
        ({"data": data.Dataset.from_arrays(X).batch(8).repeat()}, "steps_per_epoch"),
        ({"epochs": -1}, "epochs"),
        ({"steps_per_epoch": 0}, "steps_per_epoch"),
        ({"callbacks": [print]}, "Callback"),
    ],
)
def test_bad_arguments_to_fit(arguments, message):
    trainer = Trainer(mlp(), "cross_entropy")
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(**{"data": [(X, y)]} | arguments)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": b"name,age\nAda,36\n"}, "not an ONNX model"),
        ({"model": b""}, "not an ONNX model"),
        ({"model": mlp().SerializeToString()[:200]}, "not an ONNX model"),
        ({"model": __file__}, "test_bad_input.py.* not an ONNX model"),
        ({"model": 3}, "ModelProto"),
        ({"model": linear([[np.nan]])}, "'w' holds NaN"),
        ({"loss": "mse"}, "'squared_error'"),
        ({"loss": losses.Huber}, "an object from"),
        ({"optimizer": "adam"}, "optim.Adam"),
        ({"trainable": ["3.*"]}, "matches none of '0.weight'"),
        ({"trainable": []}, "nothing to train"),
        ({"output": "logits"}, "It has: 'output'"),
        ({"penalty": 0.1}, "losses.L2"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_bad_arguments_to_the_trainer(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(**{"model": mlp()} | arguments)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"w": 1}, "no parameter 'w'"),
        ({"2.bias": [1]}, "shape"),
        ({"2.bias": [1, 1, np.inf]}, "infinity"),
    ],
)
def test_set_parameters_sets_all_or_nothing(bad, message):
    trainer = Trainer(mlp())
    before = trainer.get_parameters()
    with pytest.raises(ValueError, match=message):
        trainer.set_parameters({"0.bias": np.zeros(8)} | bad)
    assert_same_parameters(trainer, before)


def test_arrays_given_to_fit_point_to_the_loader():
    with pytest.raises(TypeError, match=r"OrtDataLoader\(X, y\)"):
        Trainer(mlp(), "cross_entropy").fit(*blobs())


@pytest.mark.parametrize("weight", [1e-45, 1e38])
def test_accumulating_refuses_weights_that_its_sums_cannot_hold(weight):
    loader = OrtDataLoader(*blobs(), np.full(96, weight))
    with pytest.raises(ValueError, match="sample weights sum to"):
        Trainer(mlp(), "cross_entropy").fit(loader, accumulate=2)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 2}, {"accumulate": 2}])
def test_a_fit_in_which_no_row_has_weight_is_refused(options):
    rows = OrtDataLoader(np.ones((8, 4)), np.ones((8, 3)), np.zeros(8), batch_size=2)
    with pytest.raises(ValueError, match="every sample weight is 0"):
        Trainer(mlp()).fit(rows, 2, **options)


def test_a_score_in_which_no_row_has_weight_is_refused():
    X, y, trainer = np.ones((8, 4)), np.ones((8, 3)), Trainer(mlp())
    with pytest.raises(ValueError, match="every sample weight is 0"):
        trainer.evaluate((X, y, np.zeros(8)))
    with pytest.raises(ValueError, match="every sample weight is 0"):
        trainer.fit([(X, y)], validation=(X, y, np.zeros(8)))


def test_a_long_name_is_quoted_in_part():
    name = "w" * 100_000
    calls = [{"loss": name}, {"output": name}, {"trainable": [name]}, {"penalty": name}]
    for options in calls:
        with pytest.raises((TypeError, ValueError), match=r"^.{,1000}$"):
            Trainer(mlp(), **options)
    (model := mlp()).graph.node[0].input[1] = name
    with pytest.raises(ValueError, match=r"^.{,1000}$"):
        Trainer(model)
