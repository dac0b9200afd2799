"""Whatever a user's weights and inputs are called, the model trains as under any other names."""

import pickle

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer
from ortdata._onnx.model import rename_values
from tests.importer.files import normal, parse
from tests.training.test_exported_step import Client


def named(width, x="X", w="w", v="v"):
    ports = "(float[N, 3] X) => (float[N, 3] Y)"
    model = parse("H = MatMul(X, w) Y = MatMul(H, v)", ports, w=(3, width), v=(width, 3))
    names = {"X": x, "w": w, "v": v}
    for node in model.graph.node:
        rename_values(node, lambda name: names.get(name, name))
    for value in (*model.graph.input, *model.graph.initializer):
        value.name = names[value.name]
    return model


@pytest.mark.parametrize("width", [3, 3000], ids=["packed", "apart"])
@pytest.mark.parametrize(
    "names",
    [
        {"v": "w:first"},
        {"v": "w:next"},
        {"v": "w:second:next", "x": "'w"},
        {"x": "w:first", "v": "step:next"},
        {"w": "ortdata:loss", "v": "ortdata:7", "x": "ortdata:3"},
        {"w": "ortdata:packed:float32", "v": "ortdata:draw"},
    ],
    ids=str,
)
def test_names_like_ours_change_nothing(names, width, tmp_path):
    X, y = normal(4, 3), normal(4, 3, seed=1)
    plain, trainer = Trainer(named(width)), Trainer(named(width, **names))
    for each in (plain, trainer):
        each.fit(OrtDataLoader(X, y, random_iter=False), 2, validation=(X, y))
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.export_step(tmp_path)
    client = Client(tmp_path)
    assert [client.step(X, y) for _ in "ab"] == pytest.approx(
        [plain.step(X, y) for _ in "ab"], 1e-4
    )
    trainer.load_state(client.state)
    assert trainer.step(X, y) == pytest.approx(plain.step(X, y), 1e-4)
    for found, wanted in zip(
        *(each.get_parameters().values() for each in (trainer, plain)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_frozen_weight_is_not_taken_for_a_slot():
    X, y = normal(4, 3), normal(4, 3, seed=1)
    plain, trainer = (Trainer(named(3, v=v), trainable=["w"]) for v in ("v", "w:first"))
    assert [trainer.step(X, y) for _ in "abc"] == [plain.step(X, y) for _ in "abc"]
