import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

from ortdata import LoRA, Trainer, optim
from tests.models import assert_same_parameters, blobs, mlp

X, y = blobs()
FORMATS = [
    "adapter_model.safetensors",
    pytest.param("a.onnx_adapter", marks=pytest.mark.stock_only),
]


def trained(lora, steps=3, **options):
    trainer = Trainer(mlp(), "cross_entropy", optim.Adam(0.05), adapter=lora, seed=0, **options)
    for _ in range(steps):
        trainer.step(X, y)
    return trainer


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_loaded_adapter_replaces_the_trainers_own_and_trains_on(name, steps, tmp_path):
    saved = trained(LoRA(2, 3, ["0"]), steps, trainable=["2"])
    saved.save_adapter(tmp_path / name)
    other = trained(LoRA(5, 1), trainable=["0.bias"])
    for trainer, besides in ((other, ["0.bias"]), (trained(None, 0), ["2.weight", "2.bias"])):
        trainer.load_adapter(tmp_path / name)
        assert trainer.trainable == [*besides, "0.lora_A.weight", "0.lora_B.weight"]
        np.testing.assert_allclose(trainer.predict(X), saved.predict(X), atol=1e-5)
        trainer.save(tmp_path / "a.ckpt")
        twins = [Trainer.load(tmp_path / "a.ckpt"), pickle.loads(pickle.dumps(trainer))]
        trainer.step(X, y)
        for twin in twins:
            twin.step(X, y)
            assert_same_parameters(twin, trainer)
        assert abs(trainer.predict(X) - saved.predict(X)).max() > 0.01


@pytest.mark.parametrize(
    ("config", "arrays", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"r": "two"}, {}, "damaged"),
        ({}, {"0.lora_embedding_A": np.ones((2, 2), "f4")}, "no place for '0.lora_embedding_A'"),
        ({}, {"9.lora_A.weight": np.ones((2, 2), "f4")}, "damaged"),
        ({}, {f"9.lora_{x}.weight": np.ones((2, 2), "f4") for x in "AB"}, "no place for '9'"),
        ({}, {"0.lora_B.weight": np.ones((1, 2), "f4")}, "have shapes"),
        ({}, {"2.bias": np.ones(1, "f4")}, "shape"),
        ({}, {"2.bias": np.full(3, np.nan, "f4")}, "NaN"),
    ],
)
def test_what_cannot_be_loaded_is_refused_and_changes_nothing(config, arrays, message, tmp_path):
    trainer, path = trained(LoRA(2)), tmp_path / "adapter_model.safetensors"
    trainer.save_adapter(path)
    arrays = {f"base_model.model.{name}": x for name, x in arrays.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | arrays, path)
    beside = tmp_path / "adapter_config.json"
    beside.write_text(json.dumps(json.loads(beside.read_text()) | config))
    with pytest.raises(ValueError, match=message):
        trainer.load_adapter(path)
    trainer.step(X, y)
    assert_same_parameters(trainer, trained(LoRA(2), 4))


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_or_missing_is_refused(name, tmp_path):
    trainer, path = trained(LoRA(2)), tmp_path / name
    with pytest.raises(FileNotFoundError):
        trainer.load_adapter(path)
    trainer.save_adapter(path)
    content = path.read_bytes()
    for length in (0, 6, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"Cannot load the adapter .* damaged"):
            trainer.load_adapter(path)


@pytest.mark.stock_only
def test_pefts_bfloat16_adapter_loads(tmp_path):
    import safetensors.torch

    saved, path = trained(LoRA(2)), tmp_path / "adapter_model.safetensors"
    saved.save_adapter(path)
    narrow = {name: x.bfloat16() for name, x in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(narrow, path)
    (trainer := Trainer(mlp())).load_adapter(path)
    for name, x in narrow.items():
        found = trainer.get_parameters()[name.removeprefix("base_model.model.")]
        assert np.array_equal(found, x.float())


@pytest.mark.parametrize("name", FORMATS)
def test_a_base_with_inputs_for_adapters_takes_one(name, tmp_path):
    saved = trained(LoRA(2), trainable=["2.bias"])
    saved.save_adapter(tmp_path / name)
    (trainer := Trainer(saved.to_onnx(adapter_inputs=True))).load_adapter(tmp_path / name)
    np.testing.assert_allclose(trainer.predict(X), saved.predict(X), atol=1e-5)
