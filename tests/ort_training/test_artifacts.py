import numpy as np
import onnx
import pytest

from ortdata import OrtDataLoader, Trainer, fit_artifacts, optim
from ortdata._runtime import training as _training
from ortdata.data import Dataset
from tests.models import assert_same_parameters, blobs, mlp, parse

needs_training = pytest.mark.training_runtime
X, LABELS = blobs(50)


def sessions(model, folder, loss="CrossEntropyLoss", with_eval=True, trained=slice(None)):
    from onnxruntime.training import api, artifacts

    artifacts.generate_artifacts(
        onnx.load_from_string(model.SerializeToString()),
        requires_grad=Trainer(model).trainable[trained],
        loss=artifacts.LossType[loss],
        optimizer=artifacts.OptimType.SGD,
        artifact_directory=folder,
    )
    update = onnx.load(folder / "optimizer_model.onnx")
    update.ir_version = 10
    onnx.save(update, folder / "optimizer_model.onnx")
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    evaluation = folder / "eval_model.onnx" if with_eval else None
    module = api.Module(folder / "training_model.onnx", state, evaluation)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.25)
    return module, optimizer


def parameters(module):
    return {name: parameter.data.copy() for name, parameter in module._state.parameters}


def loader(*arrays, **options):
    return OrtDataLoader(*(arrays or (X, LABELS)), batch_size=16, seed=0, **options)


def test_without_the_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr(_training, "HAS_TRAINING", False)
    with pytest.raises(ImportError, match=r"fit_artifacts needs onnxruntime-training.*pip install"):
        fit_artifacts(None, None, loader())


@needs_training
@pytest.mark.parametrize(
    ("theirs", "ours", "outputs", "y"),
    [
        ("CrossEntropyLoss", "cross_entropy", 3, LABELS),
        ("MSELoss", "squared_error", 1, X[:, 0]),
    ],
)
def test_equals_the_trainer(theirs, ours, outputs, y, tmp_path):
    module, optimizer = sessions(mlp(outputs), tmp_path, theirs)
    trainer = Trainer(mlp(outputs), ours, optim.SGD(0.25))
    found = fit_artifacts(module.eval(), optimizer, loader(X, y), 3, validation=(X, y))
    wanted = trainer.fit(loader(X, y), 3, validation=(X, y))
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert found[name] == pytest.approx(values, rel=1e-4)
    assert_same_parameters(parameters(module), trainer, 1e-5)
    assert not module.training


@needs_training
def test_batches_are_views_of_the_callers_arrays(tmp_path, monkeypatch):
    module, optimizer = sessions(mlp(), tmp_path)
    call, seen = type(module).__call__, []

    def spy(self, *values):
        seen.append(tuple(value.data_ptr() for value in values))
        return call(self, *values)

    monkeypatch.setattr(type(module), "__call__", spy)
    fit_artifacts(module, optimizer, loader(random_iter=False))
    assert seen[-4:] == [(X[at:].ctypes.data, LABELS[at:].ctypes.data) for at in range(0, 50, 16)]


@needs_training
def test_a_dict_feeds_inputs_by_name(tmp_path):
    model = parse(
        """two (float[n, 4] a, float[n, 4] b) => (float[n, 3] out) {
            apart = Sub(a, b)
            out = MatMul(apart, w)
        }""",
        w=np.eye(4, 3, dtype=np.float32),
    )
    data = Dataset.from_arrays({"b": X[::-1], "a": X, "y": LABELS}).batch(25)
    batches = [({"b": batch["b"], "a": batch["a"]}, batch["y"]) for batch in data]
    found = fit_artifacts(*sessions(model, tmp_path), batches)
    wanted = Trainer(model, "cross_entropy", optim.SGD(0.25)).fit(batches)
    assert found["loss"] == pytest.approx(wanted["loss"], rel=1e-5)


@needs_training
def test_a_scheduler_steps_after_each_update(tmp_path):
    from onnxruntime.training.api import LinearLRScheduler

    module, optimizer = sessions(mlp(), tmp_path)
    scheduler = LinearLRScheduler(optimizer, 16, 16, 0.25)
    history = fit_artifacts(module, optimizer, loader(), 3, scheduler=scheduler)
    assert history["learning_rate"] == pytest.approx([0, 0.0625, 0.125])


@needs_training
def test_bad_input_is_named_and_changes_no_weight(tmp_path):
    module, optimizer = sessions(mlp(), tmp_path, with_eval=False)
    before = parameters(module)
    for data, options, message in [
        (loader(X.astype(float), LABELS), {}, r"as float64 \(16, 4\).*tensor\(float\)"),
        (loader(X, LABELS, np.ones(50)), {}, "but the module's inputs are"),
        (loader({"other": X}, LABELS), {}, "but the module's inputs are"),
        (loader(X * np.nan, LABELS), {}, "holds NaN"),
        (loader(), {"validation": (X, LABELS)}, "needs an eval model"),
        (iter(loader()), {"epochs": 2}, "can be read only once"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_artifacts(module, optimizer, data, **options)
    with pytest.raises(TypeError, match=r"must be an onnxruntime\.training\.api\.Optimizer"):
        fit_artifacts(module, optim.Adam(), loader())
    assert_same_parameters(parameters(module), before)


@needs_training
@pytest.mark.parametrize("with_eval", [True, False])
def test_a_label_out_of_range_changes_no_weight(with_eval, tmp_path):
    module, optimizer = sessions(mlp(), tmp_path, with_eval=with_eval)
    before = parameters(module)
    for label in (-1, -100, 3, 10**9):
        y = np.append(LABELS[1:], label)
        for data in (loader(X, y, random_iter=False), iter([(X, y)])):
            with pytest.raises(ValueError, match=f"label {label}, but the module has 3 classes"):
                fit_artifacts(module, optimizer, data)
    assert_same_parameters(parameters(module), before, 0)
    if with_eval:
        with pytest.raises(ValueError, match="label 1000000000"):
            fit_artifacts(module, optimizer, loader(), validation=(X, y))


@needs_training
def test_impossible_labels_are_refused_where_the_classes_cannot_be_counted(tmp_path):
    module, optimizer = sessions(mlp(), tmp_path, trained=slice(1))
    assert np.isfinite(fit_artifacts(module, optimizer, loader())["loss"]).all()
    for label in (-1, 10**9):
        with pytest.raises(ValueError, match=f"label {label}, but labels must run from 0"):
            fit_artifacts(module, optimizer, loader(X, np.append(LABELS[1:], label)))
