import os
import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, optim
from tests.models import assert_same_parameters, blobs, mlp, parse

X, y = blobs()


def run(model, X, **options):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"X": X}, **options)[0]


def trained(model, X, y, loss="squared_error", lora=None, **options):
    trainer = Trainer(model, loss, optim.Adam(0.05), adapter=lora or LoRA(2, 3), **options)
    for _ in range(4):
        trainer.step(X, y)
    return trainer


def product(body, kind="float", **shapes):
    rng, dtype = np.random.RandomState(0), {"float": "f4", "double": "f8", "float16": "f2"}[kind]
    weights = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    return parse(f"m ({kind}[n, 4] X) => ({kind}[n, 3] out) {{ {body} }}", **weights)


PRODUCTS = {
    "matmul": product("out = MatMul(X, w)", w=(4, 3)),
    "double": product("out = MatMul(X, w)", "double", w=(4, 3)),
    "gemm": product("out = Gemm<transB=1, alpha=0.5>(X, w, b)", w=(3, 4), b=3),
    "transposed": product("t = Transpose(w) out = MatMul(X, t)", w=(3, 4)),
    "on the left": product("t = Transpose(X) p = MatMul(w, t) out = Transpose(p)", w=(3, 4)),
    "gemm on the left": product("p = Gemm<transA=1, transB=1>(w, X) out = Transpose(p)", w=(4, 3)),
    "einsum": product('out = Einsum<equation="ni,oi->no">(X, w)', w=(3, 4)),
    "used twice": product("a = MatMul(X, w) b = MatMul(X, w) out = Mul(a, b)", w=(4, 3)),
    "both ways": product("a = MatMul(X, w) b = Gemm<transB=1>(a, w) out = MatMul(b, w)", w=(4, 3)),
}


@pytest.mark.parametrize("model", PRODUCTS.values(), ids=PRODUCTS)
def test_any_product_is_adapted_and_merged(model):
    inputs = X.astype(numpy_helper.to_array(model.graph.initializer[0]).dtype)
    fresh = Trainer(model, adapter=LoRA(2))
    np.testing.assert_allclose(fresh.predict(inputs), run(model, inputs), atol=1e-5)
    trainer = trained(model, inputs, np.eye(3)[y])
    weights, exported = trainer.get_parameters(), trainer.to_onnx()
    assert trainer.trainable == ["w.lora_A.weight", "w.lora_B.weight"]
    assert np.array_equal(weights["w"], fresh.get_parameters()["w"])
    assert abs(trainer.predict(inputs) - fresh.predict(inputs)).max() > 0.1
    assert list(exported.graph.node) == list(model.graph.node)
    np.testing.assert_allclose(run(exported, inputs), trainer.predict(inputs), atol=2e-5)


def test_an_adapter_stays_beside_a_weight_that_is_also_an_embedding():
    table = np.random.RandomState(0).normal(size=(5, 4)).astype(np.float32)
    body = "e = Gather(w, X) t = Transpose(w) out = MatMul(e, t)"
    model, ids = parse(f"m (int64[n] X) => (float[n, 5] out) {{ {body} }}", w=table), np.arange(5)
    trainer = trained(model, ids, ids[::-1], "cross_entropy")
    onnx.checker.check_model(exported := trainer.to_onnx(), full_check=True)
    assert np.array_equal(numpy_helper.to_array(exported.graph.initializer[0]), table)
    np.testing.assert_allclose(run(exported, ids), trainer.predict(ids), atol=1e-5)


@pytest.mark.parametrize("rank", [2, 3])
def test_an_exported_adapter_stays_whole_under_a_second_one(rank):
    w = np.random.RandomState(0).randint(-9, 9, (4, 3), dtype=np.int64).astype(np.int8)
    body = "d = DequantizeLinear(w, s) out = MatMul(X, d)"
    model = parse(f"m (float[n, 4] X) => (float[n, 3] out) {{ {body} }}", w=w, s=np.float32(0.1))
    inputs, targets = X.astype(np.float32), np.eye(3)[y]
    first = trained(model, inputs, targets)
    fresh = Trainer(first.to_onnx(), adapter=LoRA(rank))
    np.testing.assert_allclose(fresh.predict(inputs), first.predict(inputs), atol=1e-5)
    second = trained(first.to_onnx(), inputs, targets, lora=LoRA(rank))
    # The runtime's optimizer would round the inputs of this product to 8 bits.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(second.to_onnx().SerializeToString(), options)
    (found,) = session.run(None, {"X": inputs})
    np.testing.assert_allclose(found, second.predict(inputs), atol=1e-4)


def test_targets_and_trainable_choose_what_trains():
    lora = LoRA(2, targets=["!0"])
    assert Trainer(mlp(), adapter=lora).trainable == ["2.lora_A.weight", "2.lora_B.weight"]
    trainer = Trainer(mlp(), adapter=lora, trainable=["0.bias", "!*lora_A*"])
    assert trainer.trainable == ["0.bias", "2.lora_B.weight"]
    assert pickle.loads(pickle.dumps(trainer)).trainable == trainer.trainable
    assert list(trainer.gradients(X, np.eye(3)[y])[1]) == trainer.trainable
    with pytest.raises(ValueError, match=r"targets has 'query', which matches none of '0\.weight'"):
        Trainer(mlp(), adapter=LoRA(targets=["query"]))
    with pytest.raises(ValueError, match="matmuls, but the model has none"):
        Trainer(product("t = Mul(X, w) out = Relu(t)", w=4), adapter=LoRA())


@pytest.mark.parametrize("bad", [{"rank": 0}, {"rank": 2.5}, {"alpha": -1}, {"dropout": 1}])
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LoRA(**bad)


def test_dropout_acts_in_training_alone():
    trainer = trained(mlp(), X, y, "cross_entropy", LoRA(2, dropout=0.5), seed=0)
    assert abs(trainer.gradients(X, y)[0] - trainer.evaluate((X, y))) > 1e-3
    np.testing.assert_allclose(run(trainer.to_onnx(), X), trainer.predict(X), atol=1e-5)


@pytest.mark.stock_only
@pytest.mark.parametrize("name", ["mlp", "on the left", "float16"])
def test_the_runtime_swaps_the_adapter_in(name, tmp_path):
    half = product("out = MatMul(X, w)", "float16", w=(4, 3))
    model = (PRODUCTS | {"mlp": mlp(), "float16": half})[name]
    inputs, tolerance = (X.astype("f2"), 2e-2) if name == "float16" else (X, 1e-5)
    trainer = trained(model, inputs, np.eye(3)[y], trainable=["2.bias"] * (name == "mlp"))
    trainer.save_adapter(tmp_path / "a.onnx_adapter")
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    # The base of another trainer, with another rank.
    base = Trainer(model, adapter=LoRA(1), trainable=["2.bias"] * (name == "mlp"))
    exported = base.to_onnx(adapter_inputs=True)
    np.testing.assert_allclose(run(exported, inputs), run(model, inputs), atol=tolerance)
    swapped = run(exported, inputs, run_options=options)
    np.testing.assert_allclose(swapped, trainer.predict(inputs), atol=tolerance)


def test_save_adapter_says_what_it_needs(tmp_path):
    with pytest.raises(ValueError, match="has no adapter"):
        Trainer(mlp()).save_adapter(tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        Trainer(mlp(), adapter=LoRA()).save_adapter(tmp_path / "a.bin")


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def base(request, tmp_path):
    (tmp_path / "base").mkdir()
    path = tmp_path / "base" / "model.onnx"
    onnx.save(mlp(hidden=4096), path, save_as_external_data=request.param, location="weights")
    return path


def test_a_checkpoint_holds_the_adapter_and_finds_its_base(base, tmp_path):
    lora, saved = LoRA(1, targets="0", dropout=0.1), tmp_path / "a.ckpt"
    trainer = trained(base, X, y, "cross_entropy", lora, trainable=["2.bias"])
    trainer.set_parameters({"0.bias": np.full(4096, 0.1)})
    trainer.save(saved)
    pickled = pickle.dumps(trainer)
    # B with two moments, and the bias that was set.
    assert os.path.getsize(saved) < 4.5 * 4096 * 4
    twins = [Trainer.load(saved)]
    moved = shutil.move(base.parent, tmp_path / "moved") / base.name
    with pytest.raises(ValueError, match=r"base model is not at .*Trainer.load\(model="):
        Trainer.load(saved)
    trainer.save(tmp_path / "whole.ckpt")
    twins += [Trainer.load(saved, model=moved), Trainer.load(tmp_path / "whole.ckpt")]
    loss = trainer.step(X, y)
    for twin in [*twins, pickle.loads(pickled)]:
        assert twin.step(X, y) == loss
        assert_same_parameters(twin, trainer)
    largest = max(moved.parent.iterdir(), key=os.path.getsize)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with pytest.raises(ValueError, match="adapter for another file"):
        Trainer.load(saved, model=moved)


def test_a_fit_with_an_adapter_resumes_exactly(base, tmp_path):
    class Interrupt(callbacks.Callback):
        def on_batch_end(self, run):
            if run.trainer.steps == 5:
                raise KeyboardInterrupt

    def fit(folder, *others, rank=2):
        trainer = Trainer(base, "cross_entropy", adapter=LoRA(rank, dropout=0.2), seed=1)
        saver = callbacks.Checkpoint(tmp_path / folder, every_steps=2)
        trainer.fit(OrtDataLoader(X, y, batch_size=32, seed=0), 3, callbacks=[saver, *others])
        return trainer

    with pytest.raises(KeyboardInterrupt):
        fit("cut", Interrupt())
    with pytest.raises(ValueError, match=r"trained with adapter=LoRA\(rank=2"):
        fit("cut", rank=3)
    assert_same_parameters(fit("cut"), fit("whole"))


@pytest.mark.parametrize(("words", "adapted"), [(5, ["w"]), (3, ["w", "last"])])
def test_a_head_is_known_by_its_shape_where_it_has_no_name(words, adapted):
    shapes = {"table": (5, 4), "w": (4, 4), "last": (4, words)}
    weights = {name: np.random.RandomState(0).randn(*x).astype("f4") for name, x in shapes.items()}
    body = "i = Cast<to=7>(X) e = Gather(table, i) h = MatMul(e, w) out = MatMul(h, last)"
    model = parse(f"m (int32[n] X) => (float[n, {words}] out) {{ {body} }}", **weights)
    assert Trainer(model, adapter=LoRA()).trainable[::2] == [f"{x}.lora_A.weight" for x in adapted]
    assert len(Trainer(model, adapter=LoRA(targets=["w", "last"])).trainable) == 4
