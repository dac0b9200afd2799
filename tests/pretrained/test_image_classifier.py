import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import softmax
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from ortdata import LoRA, OrtImageClassifier, Trainer, callbacks
from ortdata._pretrained import image_classifier
from ortdata._pretrained.pixels import Preprocessing
from tests.pretrained.vision import COLOURS, network, photos, write_folder, write_photos

QUICK = {"learning_rate": 0.1, "batch_size": 6, "threads": 1}
X, y = photos(18)


@pytest.fixture
def base(tmp_path):
    return write_folder(tmp_path / "base")


def by_hand(paths):
    """What the folder's preprocessor_config.json says."""
    rows = []
    for image in map(Image.open, paths):
        width, height = (10 * length // min(image.size) for length in image.size)
        pixels = np.asarray(image.resize((width, height), Image.BICUBIC))
        rows.append(pixels[(height - 8) // 2 :, (width - 8) // 2 :][:8, :8] / 127.5 - 1)
    return np.float32(rows).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("ending", ["logits", "maps", "tokens"])
def test_from_a_folder_of_images_to_a_folder_that_the_runtime_serves(tmp_path, ending):
    base, out = write_folder(tmp_path / "base", network(ending)), tmp_path / "tuned"
    write_photos(tmp_path / "train", 18)
    paths = write_photos(tmp_path / "test", 9, seed=1)
    ours = OrtImageClassifier(base, **QUICK).fit(tmp_path / "train", validation=tmp_path / "test")
    assert ours.predict(paths).tolist() == [path.parent.name for path in paths]
    assert ours.score(tmp_path / "test") == max(ours.history_["val_accuracy"]) == 1
    ours.save(out)

    config = json.loads((out / "config.json").read_bytes())
    assert list(config["id2label"].values()) == ours.classes_.tolist() == sorted(COLOURS)
    assert config["architectures"] == ["ResNetForImageClassification"]
    name = "preprocessor_config.json"
    assert (out / name).read_bytes() == (base / name).read_bytes()
    session = onnxruntime.InferenceSession(out / "model.onnx")
    wanted = softmax(session.run(["logits"], {"pixel_values": by_hand(paths)})[0], 1)
    for each in (ours, OrtImageClassifier(out), pickle.loads(pickle.dumps(ours))):
        assert_allclose(each.predict_proba(paths), wanted, atol=1e-5)


def test_a_whole_job_loads_no_large_library_that_it_does_not_need(tmp_path, base):
    write_photos(tmp_path / "train", 6)
    program = (
        "import sys; from ortdata import OrtImageClassifier; base, data, out = sys.argv[1:]\n"
        "tuned = OrtImageClassifier(base, epochs=1, threads=1).fit(data)\n"
        "tuned.save(out); tuned.score(data); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, base, tmp_path / "train", tmp_path / "tuned"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "PIL" in loaded
    assert not {"pandas", "pyarrow", "scipy.special", "sklearn", "torch"}.intersection(loaded)


def test_paths_images_and_arrays_give_the_same(tmp_path, base):
    paths = write_photos(tmp_path / "photos", 6)
    ours = OrtImageClassifier(base, **QUICK).fit(X, y)
    arrays = [np.asarray(Image.open(path)) for path in paths]
    others = [map(Image.open, paths), arrays, [x.transpose(2, 0, 1) / 255 for x in arrays]]
    for given in (*others, pd.Series(map(str, paths)), pd.DataFrame({"path": paths})):
        assert_array_equal(ours.predict_proba(given), ours.predict_proba(paths))
    stack = np.stack([x[:6, :6] for x in X])
    assert cross_val_score(OrtImageClassifier(base, **QUICK), stack, y, cv=2).min() == 1


def test_a_head_with_the_same_labels_stays(tmp_path, base):
    with pytest.raises(NotFittedError):
        OrtImageClassifier(base).predict(X)
    OrtImageClassifier(base, **QUICK).fit(X, y).save(tmp_path / "tuned")
    again = OrtImageClassifier(tmp_path / "tuned", learning_rate=1e-9, epochs=1, threads=1)
    before = again.predict_proba(X)
    assert_allclose(again.fit(X, y).predict_proba(X), before, atol=1e-5)
    assert again.set_params(**QUICK, epochs=3).fit(X, [*map(len, y)]).classes_.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "augments"),
    [
        ({}, True),
        ({"augment": False}, False),
        ({"trainable": []}, False),
        ({"trainable": ["conv"]}, True),
        # It adapts matmuls, of which only the head has one.
        ({"adapter": LoRA(2)}, False),
    ],
    ids=str,
)
def test_images_are_augmented_if_the_body_trains(base, monkeypatch, options, augments):
    seen, pixels = set(), Preprocessing.pixels

    def spy(*arguments):
        seen.add((found := pixels(*arguments)).tobytes())
        return found

    monkeypatch.setattr(Preprocessing, "pixels", spy)
    OrtImageClassifier(base, **QUICK, **options).fit(X, y)
    assert len(seen) == len(X) * (3 if augments else 1)


@pytest.mark.parametrize(("ending", "rate"), [("maps", 1e-4), ("attention", 2e-5)])
def test_the_body_and_a_new_head_have_rates_of_their_own(tmp_path, ending, rate):
    class Moves(callbacks.Callback):
        def on_fit_begin(self, run):
            self.start = run.get_weights()

        def on_fit_end(self, run):
            self.most = {k: abs(x - self.start[k]).max() for k, x in run.get_weights().items()}

    # Adam's first step is as long as its rate.
    base, moves = write_folder(tmp_path / "base", network(ending)), Moves()
    OrtImageClassifier(base, epochs=1, batch_size=18, callbacks=[moves], threads=1).fit(X, y)
    wanted = {"conv": rate, "head.1.weight": 5e-3, "head.1.bias": 5e-3}
    assert moves.most == pytest.approx(wanted, rel=0.01)


class PowerCut(callbacks.Callback):
    def __init__(self, at):
        self.at = at

    def on_batch_end(self, run):
        if run.trainer.steps == self.at:
            raise KeyboardInterrupt


def test_a_fit_resumes_to_the_bit_and_only_on_the_same_images(tmp_path, base):
    def fit(*listeners):
        return OrtImageClassifier(base, callbacks=listeners, **QUICK).fit(tmp_path / "photos")

    paths, saver = (
        write_photos(tmp_path / "photos", 18),
        callbacks.Checkpoint(tmp_path / "run", every_steps=2),
    )
    with pytest.raises(KeyboardInterrupt):
        fit(saver, PowerCut(at=5))
    assert Trainer.load(max((tmp_path / "run").glob("step-*"))).steps == 4
    assert_array_equal(fit(saver, PowerCut(at=4)).predict_proba(X), fit().predict_proba(X))
    for path in (paths[0], paths[-1]):
        content = path.read_bytes()
        Image.fromarray(X[5]).save(path)
        with pytest.raises(ValueError, match="other data"):
            fit(saver)
        path.write_bytes(content)


def test_images_past_the_share_of_memory_are_read_again_and_give_the_same(
    tmp_path, base, monkeypatch
):
    paths = write_photos(tmp_path / "photos", 18)
    wanted = OrtImageClassifier(base, **QUICK).fit(tmp_path / "photos").predict_proba(X)
    opened, rgb_image = [], image_classifier.rgb_image
    monkeypatch.setattr(image_classifier, "memory_bytes", lambda: 8 * 1000)
    monkeypatch.setattr(image_classifier, "rgb_image", lambda x: opened.append(x) or rgb_image(x))
    found = OrtImageClassifier(base, **QUICK).fit(tmp_path / "photos").predict_proba(X)
    assert_array_equal(found, wanted)
    counts = [sum(x == path for x in opened if isinstance(x, Path)) for path in paths[::17]]
    assert counts == [1, 4]


def test_bad_input_is_named_before_any_training(tmp_path, base):
    paths, ours = write_photos(tmp_path / "photos", 18), OrtImageClassifier(base, threads=2)
    paths[7].write_bytes(paths[7].read_bytes()[:80])
    for arguments, message in [
        ([tmp_path / "photos"], f"Row 7 .*{paths[7].name} cannot be decoded"),
        ([[paths[0], "gone.png"], ["a", "b"]], "Row 1 .*gone.png"),
        ([[X[0], None], [0, 1]], "Row 1 .*None is not a path"),
        ([[X[0], np.zeros((1, 10**6), np.uint8)], [0, 1]], "Row 1 .*too narrow"),
        ([X[:2], ["a", None]], "Row 1 has no label"),
        ([X, y[1:]], "18 rows, but y has 17"),
        ([X], "requires y"),
        ([paths[0], y], "must be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.fit(*arguments)
    with pytest.raises(ValueError, match=r"takes .*\(None, 3, 8, 8\).* \(None, 3, 9, 9\)"):
        OrtImageClassifier(write_folder(tmp_path / "other", None, {"size": 9})).fit(X, y)


def test_copies_of_an_image_are_held_out_together(base):
    ours = OrtImageClassifier(base, epochs=1, test_fraction=0.2, **QUICK).fit(X * 3, y * 3)
    assert ours.n_test_rows_ == 9
