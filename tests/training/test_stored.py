"""Files of each format. They are never written again: they stand for those that users keep."""

import json
import pickle
import pickletools
import shutil

import numpy as np
import pytest
import safetensors.numpy

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, losses, optim
from ortdata._formats import CHECKPOINT
from tests.importer.files import parse
from tests.models import assert_same_parameters, linear
from tests.training.fits import ROOT, KillAt

STORED = ROOT / "tests" / "stored"
X = np.cos(np.arange(20.0)).reshape(10, 2)
y = np.arange(10.0)[:, None]
each_format = pytest.mark.parametrize("version", range(1, CHECKPOINT.version + 1))


def new_trainer():
    adam = optim.Adam(optim.StepDecay(0.1, 5, 0.5), betas=(0.8, 0.9))
    return Trainer(linear([[1.0], [-1.0]]), optimizer=adam, penalty=losses.L2(0.01), seed=0)


def loader(seed=0):
    return OrtDataLoader(X, y, batch_size=4, seed=seed)


def assert_is_after(steps, trainer):
    """Against Adam as its paper gives it."""
    w, first, second, rows = np.array([[1.0], [-1.0]]), 0, 0, loader()
    batches = [batch for _ in range(3) for batch in rows]
    for t, (inputs, target) in enumerate(batches[:steps], 1):
        grad = 2 * inputs.T @ (inputs @ w - target) / len(inputs) + 2 * 0.01 * w
        first, second = 0.8 * first + 0.2 * grad, 0.9 * second + 0.1 * grad**2
        change = first / (1 - 0.8**t) / (np.sqrt(second / (1 - 0.9**t)) + 1e-8)
        w = w - 0.1 * 0.5 ** ((t - 1) // 5) * change
    assert trainer.steps == steps
    assert_same_parameters(trainer, {"w": w}, 1e-12)


@each_format
def test_the_checkpoint_opens_and_goes_on_inside_its_epoch(version):
    trainer = Trainer.load(STORED / f"checkpoint-{version}.ckpt")
    assert_is_after(4, trainer)
    history = trainer.fit(loader(seed=7), 2)
    assert_is_after(9, trainer)
    assert history["loss"] == pytest.approx(new_trainer().fit(loader(), 3)["loss"], rel=1e-12)


@each_format
def test_the_checkpoint_resumes_its_fit_and_callbacks(version, tmp_path):
    shutil.copy(STORED / f"checkpoint-{version}.ckpt", tmp_path / "step-000000004.ckpt")
    # No later epoch is better by this much, so the fit ends on the file's best weights.
    trainer, stopper = new_trainer(), callbacks.EarlyStopping(9, min_delta=100)
    trainer.fit(loader(seed=7), 3, callbacks=[stopper, callbacks.Checkpoint(tmp_path), KillAt(1)])
    assert_is_after(9, Trainer.load(tmp_path / "step-000000009.ckpt"))
    one_epoch = new_trainer()
    one_epoch.fit(loader())
    assert_same_parameters(trainer, one_epoch, 1e-12)


@each_format
def test_the_pickled_trainer_opens_and_goes_on(version):
    trainer = pickle.loads((STORED / f"Trainer-{version}.pkl").read_bytes())
    assert_is_after(6, trainer)
    assert (trainer.epoch, len(trainer.history["loss"])) == (2, 2)
    (rows := loader()).set_epoch(2)
    trainer.fit(rows)
    assert_is_after(9, trainer)


def test_a_pickle_names_only_public_classes():
    (trainer := new_trainer()).fit(loader())
    operations = pickletools.genops(pickle.dumps(trainer, 3))
    named = {name for operation, name, _ in operations if operation.name == "GLOBAL"}
    assert {name for name in named if not name.startswith("numpy")} == {
        "ortdata Trainer",
        "ortdata.losses L2",
        "ortdata.losses SquaredError",
        "ortdata.optim Adam",
        "ortdata.optim StepDecay",
    }


def guessed_otherwise():
    """Format 1 trained its standardisation and a token for each row, but not its Constant scale."""
    body = """
        c = Sub(X, shift) z = Mul(c, factor) h = MatMul(z, W) t = Concat<axis = 1>(token, h)
        q = Mul(t, t) v = ReduceMean(q, last) s = Sqrt(v) n = Div(t, s)
        gain = Constant<value = float[3] {1, 2, 3}>() g = Mul(n, gain) Y = MatMul(g, V)"""
    weights = {"shift": (2,), "factor": (2,), "W": (2, 2), "token": np.ones((4, 1), "f")}
    model = parse(body, "(float[4, 2] X) => (float[4, 1] Y)", V=(3, 1), last=[-1], **weights)
    return Trainer(model, optimizer=optim.Adam(0.1), seed=0, threads=1)


def whole_batches():
    return OrtDataLoader(X, y, batch_size=4, seed=0, last_batch="drop")


def test_a_fit_of_format_1_goes_on_with_the_parameters_and_shapes_that_it_stored(tmp_path):
    def rerun(epochs):
        trainer = guessed_otherwise()
        assert trainer.trainable == ["V", "W", "token", "gain"]
        trainer.fit(whole_batches(), epochs, callbacks=[callbacks.Checkpoint(tmp_path)])
        return trainer

    # The losses that format 1's release gives for all four epochs. It saved the file after two.
    wanted = [9.14067, 11.28601, 10.74809, 11.04548]
    shutil.copy(STORED / "guesses-1.ckpt", tmp_path / "step-000000004.ckpt")
    (loaded := Trainer.load(STORED / "guesses-1.ckpt")).fit(whole_batches(), 2)
    rerun(3)
    for trainer in (pickle.loads(pickle.dumps(loaded)), rerun(4)):
        assert trainer.trainable == ["V", "shift", "factor", "W", "token"]
        assert trainer.get_parameters()["token"].shape == (4, 1)
        assert trainer.history["loss"] == pytest.approx(wanted, rel=1e-4)
    (other := guessed_otherwise()).trainable = ["W"]
    with pytest.raises(ValueError, match="another model"):
        other.fit(whole_batches(), 4, callbacks=[callbacks.Checkpoint(tmp_path)])


MERGED = STORED / "merged-2"


def merged(**options):
    """Two equal layers, which torch's exporter merged, and which format 2 trained as one."""
    return Trainer(MERGED / "base.onnx", optimizer=optim.Adam(0.05), seed=0, threads=1, **options)


def assert_is_released(trainer, stage):
    wanted = json.loads((MERGED / "predictions.json").read_text())[stage]
    np.testing.assert_allclose(trainer.predict(X), wanted, atol=1e-5)


def test_an_adapter_of_format_2_still_serves_the_layers_that_were_merged(tmp_path):
    assert len(merged(adapter=LoRA(1)).trainable) == 6
    loaded = Trainer.load(MERGED / "lora.ckpt", model=MERGED / "base.onnx")
    loaded.save(tmp_path / "again")
    for trainer in (loaded, Trainer.load(tmp_path / "again"), pickle.loads(pickle.dumps(loaded))):
        assert_is_released(trainer, "lora 1")
    shutil.copy(MERGED / "lora.ckpt", tmp_path / "step-000000003.ckpt")
    for epochs in (2, 3):
        trainer = merged(adapter=LoRA(1))
        trainer.fit(loader(), epochs, callbacks=[callbacks.Checkpoint(tmp_path)])
    assert_is_released(trainer, "lora 3")


@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_a_step_that_trained_merged_layers_as_one_continues_so(kind):
    trainer = merged(adapter=LoRA(1) if kind == "lora" else None)
    with pytest.raises(ValueError, match="only one of the two"):
        trainer.load_state(safetensors.numpy.load_file(MERGED / kind / "state.safetensors"))
    trainer.load_state(MERGED / kind)
    assert_is_released(trainer, f"{kind} 1")
    (rows := loader()).set_epoch(1)
    trainer.fit(rows, 2)
    assert_is_released(trainer, f"{kind} 3")


def test_a_step_that_trained_one_of_two_merged_layers_leaves_the_other(tmp_path):
    (first := merged(trainable=["0.*"])).fit(loader())
    first.export_step(tmp_path)
    for trainer in (merged(), merged(trainable=["0.*"])):
        trainer.load_state(tmp_path)
        np.testing.assert_array_equal(trainer.predict(X), first.predict(X))
