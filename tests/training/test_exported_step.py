import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

from ortdata import Trainer, layers, losses, optim
from tests.models import assert_same_parameters, blobs, linear, mlp, parse

X, LABELS = blobs(40)
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]


class Client:
    """The whole protocol, with no ortdata."""

    def __init__(self, folder):
        self.protocol = json.loads((folder / "step.json").read_text())
        self.state = safetensors.numpy.load_file(folder / "state.safetensors")
        self.session = onnxruntime.InferenceSession(folder / "step.onnx")
        self.predictor = onnxruntime.InferenceSession(folder / "predict.onnx")

    def step(self, X, y):
        batch = {self.protocol["inputs"][0]: X, self.protocol["target"]: y}
        names = [self.protocol["loss"], *self.protocol["state"].values()]
        loss, *following = self.session.run(names, batch | self.state)
        self.state = dict(zip(self.protocol["state"], following, strict=True))
        return loss.item()

    def predict(self, X):
        feeds = {port.name: self.state.get(port.name, X) for port in self.predictor.get_inputs()}
        return self.predictor.run(None, feeds)[0]


def regularised():
    stack = [layers.Linear(8), layers.BatchNorm(), layers.ReLU(), layers.Dropout(0.3)]
    return layers.sequential([*stack, layers.Linear(3)], 4, seed=0)


def with_own_loss():
    graph = """g (float[n, 4] X, float[n, 3] target) => (float[n, 3] loss, float[n, 3] out) {
        out = MatMul(X, step) d = Sub(out, target) loss = Mul(d, d) }"""
    return parse(graph, step=np.ones((4, 3), np.float32))


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (mlp, LABELS, {"loss": "cross_entropy", "optimizer": optim.Adam(0.01)}),
        (mlp, LABELS, {"loss": "hinge", "optimizer": optim.SGD(optim.StepDecay(0.1, 2), 0.9)}),
        (mlp, ONE_HOT, {"optimizer": optim.AdamW(optim.WarmUp(optim.Cosine(0.02, 5), 3))}),
        (mlp, ONE_HOT, {"loss": "binary_cross_entropy", "trainable": ["2.*"]}),
        (mlp, ONE_HOT, {"optimizer": optim.ClipByGlobalNorm(optim.Adagrad(), 0.1)}),
        (
            mlp,
            ONE_HOT,
            {"optimizer": optim.SGD(optim.InverseScaling(0.1)), "penalty": losses.L2(0.1)},
        ),
        (regularised, LABELS, {"loss": "cross_entropy", "optimizer": optim.SGD(0.1)}),
        (with_own_loss, ONE_HOT, {"loss": "loss"}),
    ],
)
def test_a_client_gets_the_trainers_losses_and_its_state_loads_back(model, y, options, tmp_path):
    trainer = Trainer(model(), seed=1, **options)
    trainer.step(X, y)
    trainer.learning_rate /= 2
    trainer.export_step(tmp_path)
    client = Client(tmp_path)
    for rows in (40, 7, 2, 40, 13, 40):
        batch = X[:rows], y[:rows]
        assert client.step(*batch) == pytest.approx(trainer.step(*batch), rel=1e-4)
    np.testing.assert_allclose(client.predict(X), trainer.predict(X), atol=1e-4)

    safetensors.numpy.save_file(client.state, tmp_path / "trained.safetensors")
    returned = Trainer(model(), seed=1, **options)
    returned.load_state(tmp_path / "trained.safetensors")
    assert returned.steps == 7
    np.testing.assert_allclose(returned.predict(X), trainer.predict(X), atol=1e-4)
    assert returned.step(X, y) == pytest.approx(trainer.step(X, y), rel=1e-4)

    for name in ("step.onnx", "predict.onnx"):
        onnx.checker.check_model(proto := onnx.load(tmp_path / name), full_check=True)
        assert [opset.domain for opset in proto.opset_import] == [""]
        inferred = onnx.shape_inference.infer_shapes(proto).graph.value_info
        assert onnx.TensorProto.DOUBLE not in {v.type.tensor_type.elem_type for v in inferred}


def test_the_protocol(tmp_path):
    Trainer(linear(np.ones((4, 3), np.float32)), "cross_entropy").export_step(tmp_path / "a" / "b")
    client = Client(tmp_path / "a" / "b")
    state = {name: f"{name}:next" for name in ("w", "w:first", "w:second", "step")}
    wanted = {"version": 1, "inputs": ["X"], "target": "target", "loss": "loss", "state": state}
    assert client.protocol == wanted
    ports = {port.name: (port.type, port.shape) for port in client.session.get_inputs()}
    rows = ports["X"][1][0]
    assert isinstance(rows, str)
    assert ports["target"] == ("tensor(int64)", [rows])


def test_a_stored_step_still_runs_and_loads_back():
    folder = Path(__file__).parents[1] / "stored" / "step-1"
    trainer = Trainer(mlp(), "cross_entropy", optim.Adam(0.01))
    trainer.load_state(folder)
    client = Client(folder)
    assert trainer.steps == 3
    for _ in range(2):
        assert client.step(X, LABELS) == pytest.approx(trainer.step(X, LABELS), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": np.zeros(1)}, "only one of the two has 'extra'"),
        ({"2.bias": np.zeros(4)}, r"'2.bias' of shape \(4,\), not \(3,\)"),
        ({"2.bias:second": np.full(3, np.nan)}, "diverged"),
        ({"step": [-1]}, "-1 steps"),
    ],
)
def test_a_foreign_state_is_refused_whole(change, message, tmp_path):
    trainer = Trainer(mlp())
    trainer.export_step(tmp_path)
    before = trainer.get_parameters()
    with pytest.raises(ValueError, match=message):
        trainer.load_state(Client(tmp_path).state | {"0.bias": np.zeros(8)} | change)
    assert_same_parameters(trainer, before)


def test_a_damaged_state_is_refused(tmp_path):
    (tmp_path / "state.safetensors").write_bytes(b"half")
    with pytest.raises(ValueError, match=r"state\.safetensors' is not a whole"):
        Trainer(mlp()).load_state(tmp_path)


def test_a_name_that_safetensors_keeps_is_refused(tmp_path):
    model = linear([[1.0]])
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "__metadata__"
    with pytest.raises(ValueError, match="Rename it"):
        Trainer(model).export_step(tmp_path)


def test_a_fresh_trainer_takes_on_the_parameters_that_a_step_trained(tmp_path):
    """As when an earlier release, with other defaults, exported it."""
    earlier, fresh, refusing = (
        Trainer(mlp(), "cross_entropy", optim.Adam(0.01), trainable=names)
        for names in (["0.bias", "2.*"], None, ["2.*"])
    )
    earlier.step(X, LABELS)
    earlier.export_step(tmp_path)
    with pytest.raises(ValueError, match="of shape"):
        fresh.load_state(Client(tmp_path).state | {"2.bias": np.zeros(9)})
    assert len(fresh.trainable) == 4
    fresh.load_state(tmp_path)
    assert [fresh.step(X, LABELS) for _ in range(3)] == [earlier.step(X, LABELS) for _ in range(3)]
    assert_same_parameters(fresh, earlier)
    with pytest.raises(ValueError, match=r"only one of the two has '0\.bias'"):
        refusing.load_state(tmp_path)
