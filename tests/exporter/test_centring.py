import numpy as np
import pytest

from ortdata import Trainer
from tests.importer.files import normal, parse, run


@pytest.mark.parametrize(("opset", "scales"), [(18, 2), (21, 4)])
def test_an_exported_group_norm_is_right_far_from_zero(opset, scales):
    ports = "(float[N, 4, 6] X) => (float[N, 4, 6] Y)"
    body = "Y = GroupNormalization<num_groups = 2>(X, W, B)"
    trainer, X = Trainer(parse(body, ports, opset, W=(scales,), B=(scales,))), normal(3, 4, 6)
    exported = trainer.to_onnx()
    np.testing.assert_allclose(run(exported, X + 5000)[0], trainer.predict(X), atol=0.01)
    assert Trainer(exported).to_onnx().graph.node == exported.graph.node
