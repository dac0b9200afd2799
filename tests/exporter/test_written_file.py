"""The file that `save_onnx` writes field by field is the message that protobuf would."""

import numpy as np
import onnx
import pytest

from ortdata import LoRA, Trainer
from tests.models import parse


@pytest.mark.parametrize("adapter", [None, LoRA()])
@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
@pytest.mark.parametrize("width", [3, 64, 9000])
def test_it_equals_to_onnx(tmp_path, adapter, kind, dtype, width):
    rng = np.random.RandomState(0)
    graph = f"m ({kind}[n, 64] X) => ({kind}[n, {width}] y) {{ z = MatMul(X, w) y = Add(z, b) }}"
    model = parse(graph, w=rng.randn(64, width).astype(dtype), b=rng.randn(width).astype(dtype))
    trainer = Trainer(model, adapter=adapter, threads=1)
    trainer.set_parameters({name: x + 0.1 for name, x in trainer.get_parameters().items()})
    trainer.save_onnx(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == trainer.to_onnx()
