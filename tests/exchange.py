"""`write FOLDER` stores one of everything, and `read FOLDER` opens it, on another system."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, optim
from ortdata.cli import main
from ortdata.data import Dataset
from ortdata.estimators import OrtMLPClassifier
from tests.data.stored_samples import behaviour, pipelines, write_files
from tests.folders import samples
from tests.models import assert_same_parameters, blobs, mlp

X, y = blobs()
TEXTS = ["é\r\n", "木\n"]
# These name their files by absolute paths, which no other system has.
OF_FILES = {
    "npy",
    "hdf5",
    "frames",
    "frames in order",
    "frames in memory",
    "disk",
    "csv",
    "parquet",
}
TRAIN = "train parts/*/t.csv --target y --checkpoint run --quiet --out"


def loader():
    return OrtDataLoader(X, y, batch_size=16, seed=0)


def fitted(epochs, *saver):
    trainer = Trainer(mlp(), loss="cross_entropy", optimizer=optim.Adam(0.01), seed=0)
    trainer.fit(loader(), epochs, callbacks=saver)
    return trainer


def classifier():
    return OrtMLPClassifier((4,), tol=1, n_iter_no_change=2, random_state=0).fit(X, y)


def write():
    write_files()
    for part in (1, 10):
        Path("parts", str(part)).mkdir(parents=True)
        rows = "".join(f"{x},{x * part}\n" for x in range(20))
        Path("parts", str(part), "t.csv").write_text(f"x,y\n{rows}")
    assert main([*TRAIN.split(), "first.onnx", "--epochs", "1"]) == 0
    trainer = fitted(1, saver := callbacks.Checkpoint(Path("runs", "a")))
    trainer.save("a.ckpt")
    datasets = {name: x for name, x in pipelines().items() if name not in OF_FILES}
    Path("all.pkl").write_bytes(pickle.dumps((trainer, saver, loader(), classifier(), datasets)))
    Dataset.from_arrays({"text": TEXTS}).cache("texts")[0]
    base = samples.write_folder(Path("base"), external=True)
    Trainer(base).save_folder("saved")
    Trainer(base).save("folder.ckpt")
    Trainer(base, adapter=LoRA()).save("adapter.ckpt")


def read():
    trainer, saver, rows, estimator, datasets = pickle.loads(Path("all.pkl").read_bytes())
    rows.set_epoch(1)
    for each in (trainer, Trainer.load("a.ckpt")):
        each.fit(pickle.loads(pickle.dumps(rows)))
        assert_same_parameters(each, fitted(2), 1e-6)
    assert saver.folder == Path("runs", "a")
    assert_same_parameters(fitted(2, saver), fitted(2), 1e-6)
    np.testing.assert_allclose(estimator.predict_proba(X), classifier().predict_proba(X), atol=1e-6)

    made_here = pipelines()
    for name, data in datasets.items():
        assert behaviour(data) == behaviour(made_here[name]), name
    assert Dataset.from_cache("texts")[:].text.tolist() == TEXTS
    assert main([*TRAIN.split(), "second.onnx", "--epochs", "2"]) == 0
    assert main(["evaluate", "first.onnx", "parts/1/t.csv"]) == 0

    wanted, written = Trainer("base").predict(samples.X), samples.contents(Path("saved"))
    adapter = Trainer.load("adapter.ckpt", model="base")
    for each in (Trainer("saved"), Trainer.load("folder.ckpt"), adapter):
        np.testing.assert_allclose(each.predict(samples.X), wanted, atol=1e-6)
    Trainer.load("folder.ckpt").save_folder("saved")
    assert samples.contents(Path("saved")) == written


if __name__ == "__main__":
    action, folder = sys.argv[1:]
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    {"write": write, "read": read}[action]()
