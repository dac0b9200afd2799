"""Models past protobuf's limit of 2 GB. The quick tests lower the limits in its place."""

import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from ortdata import LoRA, Trainer, optim
from ortdata.training import _exporting
from ortdata.training._checkpoints import plain_values
from tests.models import assert_same_parameters, blobs, mlp, parse

X, y = blobs()


def run(path, X):
    return onnxruntime.InferenceSession(path).run(None, {"X": X})[0]


def test_a_small_model_is_saved_as_one_file(tmp_path):
    (trainer := Trainer(mlp())).save_onnx(tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert onnx.load(tmp_path / "m.onnx") == trainer.to_onnx()


def test_a_large_one_gets_external_data_even_over_its_own_source(tmp_path, monkeypatch):
    monkeypatch.setattr(_exporting, "_MAX_EMBEDDED", 4096)
    source = mlp(hidden=500)
    for _ in range(2):
        trainer = Trainer(source, "cross_entropy")
        trainer.step(X, y)
        trainer.save_onnx(source := tmp_path / "m.onnx")
        np.testing.assert_allclose(run(source, X), trainer.predict(X), atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert source.stat().st_size < 2000


def test_a_large_ones_weights_are_stored_beside_its_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_values, "_MAX_EMBEDDED", 4096)
    trainer = Trainer(mlp(hidden=500), "cross_entropy", trainable=["2"])
    trainer.step(X, y)
    trainer.save(tmp_path / "a.ckpt")
    assert zipfile.ZipFile(tmp_path / "a.ckpt").getinfo("model.onnx").file_size < 2000
    twins = Trainer.load(tmp_path / "a.ckpt"), pickle.loads(pickle.dumps(trainer))
    loss = trainer.step(X, y)
    for twin in twins:
        assert twin.step(X, y) == loss
        assert_same_parameters(twin, trainer)


def test_external_data_opens_behind_the_links_of_a_download_cache(tmp_path):
    (store := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    onnx.save(mlp(hidden=500), store / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to((store / name).rename(store / f"{name}-hash"))
    assert_same_parameters(Trainer(snapshot / "m.onnx"), Trainer(mlp(hidden=500)))
    # A link out of the model's own folder is followed only where the model's own leads.
    (copied := snapshot / "copy.onnx").write_bytes((snapshot / "m.onnx").read_bytes())
    with pytest.raises(ValueError, match="external data"):
        Trainer(copied)


def test_external_data_that_is_cut_short_is_named(tmp_path):
    onnx.save(mlp(hidden=500), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (data := tmp_path / "m.data").write_bytes(data.read_bytes()[:-9])
    with pytest.raises(ValueError, match="external data"):
        Trainer(tmp_path / "m.onnx")


@pytest.mark.slow
def test_a_model_of_more_than_two_gigabytes(tmp_path):
    rows, width = 2**23 + 2**18, 64
    model = parse(
        "m (int64[n] X) => (float[n, 3] out) { e = Gather(table, X) out = MatMul(e, w) }",
        w=np.ones((width, 3), np.float32),
    )
    table = model.graph.initializer.add(
        name="table", data_type=TensorProto.FLOAT, dims=[rows, width]
    )
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    table.external_data.add(key="length", value=str(rows * width * 4))
    np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, width))[-3:, :3] = np.eye(3)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    ids, labels = np.arange(rows - 3, rows), np.array([2, 0, 1])
    trainer = Trainer(tmp_path / "m.onnx", "cross_entropy", optim.Adam(0.1), adapter=LoRA(), seed=0)
    trainer.fit([(ids, labels)], 10)
    trainer.save(tmp_path / "a.ckpt")
    trainer.save_onnx(tmp_path / "out.onnx")
    assert (tmp_path / "a.ckpt").stat().st_size < 20_000
    assert (tmp_path / "out.onnx.data").stat().st_size > 2**31
    assert run(tmp_path / "out.onnx", ids).argmax(axis=1).tolist() == labels.tolist()
    (tmp_path / "out.onnx.data").unlink()
