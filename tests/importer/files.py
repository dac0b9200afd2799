"""Small models written as text, and checks of a trainer against the runtime running the file."""

import pickle

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

from ortdata import Trainer


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def parse(body, ports="(float[N, 3] X) => (float[N, M] Y)", opset=21, more="", **weights):
    """A weight is an array, or the shape of one to draw."""
    opsets = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = parser.parse_model(
        f"<ir_version: 10, opset_import: [{opsets}]> model {ports} {{ {body} }} {more}"
    )
    for seed, (name, value) in enumerate(weights.items(), 1):
        array = normal(*value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def run(model, X):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, X if isinstance(X, dict) else {session.get_inputs()[0].name: X})


def assert_trains(model, X, expected=None, **options):
    """It predicts as the file does, descends, exports what it predicts, and survives a pickle."""
    before = model.SerializeToString()
    trainer = Trainer(model, threads=1, seed=0, **options)
    found = trainer.predict(X)
    wanted = run(model, X)[0] if expected is None else expected
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    y = normal(*found.shape, seed=9)
    assert trainer.step(X, y) > trainer.step(X, y)
    if expected is None:
        exported = trainer.to_onnx()
        np.testing.assert_allclose(run(exported, X)[0], trainer.predict(X), rtol=1e-4, atol=1e-5)
    assert_pickles(trainer, X, y)
    assert model.SerializeToString() == before
    return trainer


def assert_pickles(trainer, X, y):
    copy = pickle.loads(pickle.dumps(trainer))
    assert list(copy.get_parameters()) == list(trainer.get_parameters())
    assert copy.step(X, y) == trainer.step(X, y)
    assert copy.to_onnx() == trainer.to_onnx()


def operators(model: onnx.ModelProto):
    return [node.op_type for node in model.graph.node]
