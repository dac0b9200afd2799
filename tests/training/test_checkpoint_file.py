"""The file: what it holds, what is refused, and what a failed save leaves."""

import errno
import json
import os
import pickle
import random
import re
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from ortdata import Trainer, callbacks, losses, optim
from tests import systems
from tests.models import assert_same_parameters, mlp
from tests.training.fits import X, assert_same_run, noisy_trainer, shuffled, y


@pytest.fixture(scope="module")
def trainer():
    trainer = noisy_trainer()
    trainer.fit(shuffled(), 2)
    return trainer


@pytest.fixture(scope="module")
def saved(trainer, tmp_path_factory):
    trainer.save(path := tmp_path_factory.mktemp("saved") / "run.ckpt")
    return path


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def edited(source, target, edit):
    found = members(source)
    edit(described := json.loads(found["checkpoint.json"]))
    return zipped(target, found | {"checkpoint.json": json.dumps(described)})


def assert_refused(path, reason):
    with pytest.raises(ValueError, match=f"'{re.escape(str(path))}': .*{reason}"):
        Trainer.load(path)


def test_other_tools_read_each_part(trainer, saved):
    found = members(saved)
    assert list(found) == ["checkpoint.json", "model.onnx", "state.safetensors"]
    described = json.loads(found["checkpoint.json"])
    assert (described["format"], described["version"]) == ("ortdata checkpoint", 3)
    assert described["state"]["steps"] == 6
    onnx.checker.check_model(model := onnx.load_from_string(found["model.onnx"]))
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    assert_same_parameters({name: weights[name] for name in trainer.get_parameters()}, trainer)
    arrays = safetensors.numpy.load(found["state.safetensors"])
    slots = {name: arrays[slot["$array"]] for name, slot in described["state"]["slots"].items()}
    assert len(slots) == 2 * len(trainer.trainable)
    assert all(x.shape == weights[name.split(":")[0]].shape for name, x in slots.items())


def test_a_file_that_was_unpacked_and_zipped_again_opens(trainer, saved, tmp_path):
    again = zipped(tmp_path / "again.zip", members(saved) | {"notes.txt": "mine"})
    assert_same_run(Trainer.load(again), trainer)


ONE_HOT = np.eye(3)[y]


@pytest.mark.parametrize(
    ("loss", "optimizer", "penalty"),
    [
        (losses.Huber(0.3), optim.SGD(optim.StepDecay(0.1, 2), 0.9, True), losses.L1(0.1, ["0.*"])),
        (losses.Quantile(0.2), optim.RMSprop(momentum=0.5, centered=True), None),
        (losses.Hinge(2), optim.Adagrad(optim.InverseScaling(np.float64(0.1))), None),
        (losses.BinaryCrossEntropy(), optim.Adam(np.float32(0.1), [0.5, 0.6]), None),
        (
            losses.CrossEntropy(class_weight=np.array([1, 2, 3]), label_smoothing=0.1),
            optim.Adam(optim.Constant(0.1)),
            [losses.L1(0.1), losses.L2(0.2, "2.weight")],
        ),
    ],
)
def test_settings_come_back(loss, optimizer, penalty, tmp_path):
    def fit(trainer, epochs, *listeners):
        target = y if isinstance(loss, losses.Hinge | losses.CrossEntropy) else ONE_HOT
        trainer.fit([(X, target)], epochs, callbacks=listeners)
        return trainer

    def new():
        return Trainer(mlp(dtype=np.float64), loss, optimizer, penalty=penalty)

    unbroken = fit(new(), 4)
    fit(new(), 2, callbacks.Checkpoint(tmp_path))
    assert_same_run(fit(Trainer.load(tmp_path / "step-000000002.ckpt"), 2), unbroken)
    assert_same_run(fit(new(), 4, callbacks.Checkpoint(tmp_path)), unbroken)


def test_a_loss_that_is_a_function_is_given_again(tmp_path):
    def loss(prediction, target):
        return abs(prediction - target)

    original = Trainer(mlp(), loss)
    original.save(path := tmp_path / "run.ckpt")
    assert_refused(path, re.escape("Trainer.load(loss=...)"))
    assert Trainer.load(path, loss=loss).step(X, ONE_HOT) == original.step(X, ONE_HOT)


def test_frozen_weights_that_were_set_come_back(tmp_path):
    original = Trainer(mlp(), trainable=["2.*"])
    original.set_parameters({"0.bias": np.arange(8)})
    original.save(tmp_path / "run.ckpt")
    loaded = Trainer.load(tmp_path / "run.ckpt")
    assert loaded.trainable == original.trainable
    assert_same_parameters(loaded, original)


class Keeper(callbacks.Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def keep(state, folder):
    listeners = [keeper := Keeper(state), callbacks.Checkpoint(folder)]
    Trainer(mlp(), "cross_entropy").fit(shuffled(), callbacks=listeners)
    return keeper.state


def test_a_callback_gets_back_the_values_that_it_gave(tmp_path):
    grid = np.arange(24).reshape(6, 4)
    arrays = [grid.T, grid[::-2], grid.astype(">f4"), grid > 9, grid[:0], np.array(2.5)]
    state = {"arrays": arrays, "été": "=1+1 \0 木", "big": 2**80, "worst": -np.inf, "none": None}
    keep(state, tmp_path)
    np.testing.assert_equal(keep({}, tmp_path), state)


def test_the_text_does_not_grow_with_the_history(tmp_path):
    trainer, sizes = Trainer(mlp(), "cross_entropy"), []
    for epochs in (40, 4000):
        trainer.history["loss"] = [np.float64(np.nan), *np.linspace(1, 0, epochs).tolist()]
        trainer.history["best"] = [1] * 20 + [0.5] * 20
        trainer.save(path := tmp_path / "run.ckpt")
        sizes.append(len(members(path)["checkpoint.json"]))
    assert sizes[0] == sizes[1]
    assert repr(Trainer.load(path).history["best"]) == repr(trainer.history["best"])
    np.testing.assert_equal(Trainer.load(path).history["loss"], trainer.history["loss"])
    assert type(Trainer.load(path).history["loss"]) is list


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({1, 2}, "{1, 2}"),
        (np.array(["oak"]), "oak"),
        # JSON would give it back under the key "7".
        ({7: "seven"}, "key 7"),
        ({"$array": "0"}, "key '$array'"),
    ],
)
def test_state_that_would_not_come_back_is_refused(value, shown, tmp_path):
    with pytest.raises(TypeError, match=f"cannot hold.*{re.escape(shown)}"):
        keep({"value": value}, tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_file_cut_short(share, saved, tmp_path):
    whole = saved.read_bytes()
    (path := tmp_path / "cut.ckpt").write_bytes(whole[: int(share * len(whole))])
    assert_refused(path, "cut short")


@given(data=st.data())
def test_a_flipped_bit_is_refused_or_changes_nothing(data, trainer, saved):
    content = bytearray(saved.read_bytes())
    # The zip's directory is at the end, and has no checksum.
    places = st.integers(0, len(content) - 1) | st.integers(-220, -1)
    content[data.draw(places)] ^= 1 << data.draw(st.integers(0, 7))
    (path := saved.with_name("flipped.ckpt")).write_bytes(content)
    try:
        loaded = Trainer.load(path)
    except ValueError:
        assert_refused(path, "damaged")
    else:
        assert_same_run(loaded, trainer)


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_any_value_in_the_json_opens_or_is_refused_in_a_few_lines(saved, tmp_path):
    rng, refused = random.Random(0), 0
    odd = [None, -1, 1e308, 10**30, "9" * 10**5, [], [[1]], {}, {"$array": "0"}, {"$floats": "0"}]

    def edit(described):
        owner, key = rng.choice(list(places(described)))
        owner[key] = rng.choice(odd)

    for _ in range(60):
        try:
            Trainer.load(path := edited(saved, tmp_path / "odd.ckpt", edit))
        except ValueError as error:
            refused += 1
            message = str(error)
            assert path.name in message
            assert len(message) < 1000
    assert refused > 30


def test_a_newer_file(saved, tmp_path):
    def newer(described):
        described.update(version=99, settings={"$class": "ortdata.optim.Future"})

    assert_refused(edited(saved, tmp_path / "new.ckpt", newer), "format 99.*Upgrade")


def test_a_newer_pickle(trainer):
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        Trainer.__new__(Trainer).__setstate__(trainer.__getstate__() | {"version": 99})


def test_foreign_files(trainer, tmp_path):
    onnx.save(trainer.to_onnx(), tmp_path / "model.onnx")
    np.savez(tmp_path / "arrays.npz", X=X)
    (tmp_path / "trainer.pkl").write_bytes(pickle.dumps(trainer))
    for name, text in {"object": '{"format": "other"}', "list": "[]", "text": b"\xff"}.items():
        zipped(tmp_path / f"{name}.zip", {"checkpoint.json": text})
    for path in tmp_path.iterdir():
        assert_refused(path, "no checkpoint")
    assert_refused(tmp_path, "is a folder")
    with pytest.raises(FileNotFoundError, match=r"missing\.ckpt"):
        Trainer.load(tmp_path / "missing.ckpt")


def test_a_file_can_name_only_losses_and_optimizers(saved, tmp_path):
    def edit(described):
        described["settings"]["optimizer"] = {"$class": "os.mkdir", "path": str(tmp_path / "made")}

    assert_refused(edited(saved, tmp_path / "odd.ckpt", edit), "names 'os.mkdir'")
    assert not (tmp_path / "made").exists()


def test_the_state_of_another_model(saved, tmp_path):
    Trainer(mlp()).save(other := tmp_path / "other.ckpt")
    mixed = members(other) | {"state.safetensors": members(saved)["state.safetensors"]}
    assert_refused(zipped(other, mixed), "not that of this model")


def test_a_file_from_a_missing_gpu_opens_with_a_warning(trainer, saved, tmp_path):
    path = edited(saved, tmp_path / "gpu.ckpt", lambda x: x["settings"].update(device="cuda:63"))
    with pytest.warns(UserWarning, match="cuda:63"):
        assert_same_run(Trainer.load(path), trainer)
    assert Trainer.load(path, device="cpu").device == "cpu"


def assert_save_fails(path, reason):
    before = path.read_bytes()
    with pytest.raises(OSError, match=f"earlier one is kept: {reason}.*{path.name}"):
        noisy_trainer().save(path)
    assert os.listdir(path.parent) == [path.name]
    assert path.read_bytes() == before


@systems.limits_file_sizes
@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_a_disk_that_fills_during_a_save(share, tmp_path):
    import resource

    noisy_trainer(seed=1).save(path := tmp_path / "run.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * path.stat().st_size), limits[1]))
    try:
        assert_save_fails(path, "File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_is_found_full_only_at_the_end(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fit(epochs):
        saver = callbacks.Checkpoint(tmp_path, keep=1, keep_best=False)
        return noisy_trainer().fit(shuffled(), epochs, callbacks=[saver])

    fit(1)
    monkeypatch.setattr(os, "fsync", full)
    assert_save_fails(tmp_path / "step-000000003.ckpt", "No space left")
    with pytest.raises(OSError, match="No space left"):
        fit(2)
    assert os.listdir(tmp_path) == ["step-000000003.ckpt"]
    monkeypatch.undo()
    assert fit(2) == noisy_trainer().fit(shuffled(), 2)
