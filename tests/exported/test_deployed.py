"""Files that ONNX Runtime's own optimizers and quantizers write."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
from onnxruntime import quantization
from scipy.special import log_softmax
from torch import nn

from ortdata import LoRA, Trainer, optim
from tests.exported import small_bert
from tests.exported.small_bert import batch
from tests.exported.torch_oracle import export, with_distinct_weights
from tests.importer.files import assert_pickles, normal, operators, run

pytestmark = [pytest.mark.stock_only, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return small_bert.exported(tmp_path_factory.mktemp("plain"))


def fused(source, target, multi_head=False):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    found = optimizer.optimize_model(str(source), "bert", 2, 32, options, opt_level=0)
    found.save_model_to_file(str(target))


def saved_by_a_session(source, target, level="ORT_ENABLE_EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def dynamic(source, target, **options):
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, reduce_range=True, **options)


def static(source, target, samples=None, **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(samples or [batch(16, 8)[0]]), None)

    options.setdefault("op_types_to_quantize", None if samples else ["MatMul", "Gemm"])
    quantization.quantize_static(source, target, Reader(), reduce_range=True, **options)


def four_bits(source, target, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def normal_floats(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 16)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def halved(source, target):
    from onnxruntime.transformers import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def through(tools, source, folder):
    for index, tool in enumerate(tools):
        tool(source, source := folder / f"{index}.onnx")
    return onnx.load(source)


def loss_of(model, X, y):
    return -log_softmax(run(model, X)[0], 1)[range(len(y)), y].mean()


def by_value(trainer, X, y):
    """Every weight's element with its gradient, in an order that no layout or name changes."""
    weights, grads = trainer.get_parameters(), trainer.gradients(X, y)[1]
    values, slopes = (np.concatenate([each[n].ravel() for n in grads]) for each in (weights, grads))
    return np.sort(values), slopes[values.argsort()]


def assert_same_gradients(model, source, batches):
    ours, theirs = (Trainer(each, "cross_entropy", threads=1) for each in (model, source))
    for X, y in batches:
        (values, found), (wanted_values, wanted) = (by_value(t, X, y) for t in (ours, theirs))
        np.testing.assert_array_equal(values, wanted_values)
        np.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max())


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (fused, {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}),
        (partial(fused, multi_head=True), {"MultiHeadAttention"}),
        (saved_by_a_session, {"BiasGelu", "FusedGemm", "FusedMatMul"}),
    ],
)
def test_a_fused_file_has_the_plain_files_gradients(plain, tmp_path, tool, expected):
    model = through([tool], plain, tmp_path)
    assert expected <= set(operators(model))
    assert_same_gradients(model, plain, [batch(4, 6), batch(1, 9)])


QOPERATOR, QDQ = quantization.QuantFormat.QOperator, quantization.QuantFormat.QDQ
NORM = "layers.0.first_norm.weight"
LINEARS = {name for name, x in small_bert.Bert().named_modules() if isinstance(x, nn.Linear)}
UNSIGNED = {"activation_type": quantization.QuantType.QUInt8}
DEPLOYED = {
    "Attention": [fused],
    "FusedGemm": [saved_by_a_session],
    "MatMulInteger": [partial(dynamic, per_channel=True)],
    "DynamicQuantizeMatMul": [dynamic, saved_by_a_session],
    "QAttention": [fused, dynamic],
    "DequantizeLinear": [static],
    "QGemm": [partial(static, quant_format=QOPERATOR, per_channel=True, **UNSIGNED)],
    "MatMulNBits": [partial(four_bits, accuracy_level=4)],
    "GatherBlockQuantized": [partial(four_bits, op_types_to_quantize=("MatMul", "Gather"))],
    "MatMulBnb4": [normal_floats],
    "Cast": [halved],
}


@pytest.mark.parametrize("operator", DEPLOYED)
def test_adapters_and_float_weights_train_and_the_loss_is_the_exported_files(
    plain, tmp_path, operator
):
    model, (X, y) = through(DEPLOYED[operator], plain, tmp_path), batch(16, 8)
    assert operator in operators(model)
    options = {"adapter": LoRA(2), "trainable": ["*norm.*"], "threads": 1, "seed": 0}
    trainer = Trainer(model, "cross_entropy", optim.Adam(3e-3), **options)
    adapted = {name.removesuffix(".lora_A.weight") for name in trainer.trainable if "_A" in name}
    assert adapted == LINEARS

    first, grads = trainer.gradients(X, y)
    assert first == pytest.approx(loss_of(model, X, y), rel=3e-3)
    wanted = Trainer(plain, "cross_entropy", threads=1).gradients(X, y)[1][NORM]
    assert np.corrcoef(grads[NORM], wanted)[0, 1] > 0.9

    trainer.fit([(X, y)] * 15)
    exported = trainer.to_onnx()
    assert trainer.evaluate([(X, y)]) == pytest.approx(loss_of(exported, X, y), abs=5e-3)
    assert loss_of(exported, X, y) < 0.8 * first
    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in exported.graph.initializer
    }
    for tensor in model.graph.initializer:
        before = onnx.numpy_helper.to_array(tensor)
        assert stored[tensor.name].dtype == before.dtype
        assert before.dtype.kind == "f" or np.array_equal(stored[tensor.name], before)
    assert_pickles(trainer, X, y)


def test_a_pattern_is_refused_if_it_takes_quantized_weights(plain, tmp_path):
    model = through([dynamic], plain, tmp_path)
    with pytest.raises(ValueError, match=r"takes 'layers\.1\.query\.weight'.* LoRA"):
        Trainer(model, trainable=["layers.1.*"])
    patterns = ["layers.1.*", "!*.weight", "layers.1.*norm.weight"]
    assert len(Trainer(model, trainable=patterns).trainable) == 10
    assert Trainer(model, trainable=["*"]).trainable == Trainer(model).trainable


def test_lora_on_a_fused_attention_is_lora_on_the_plain_file(plain, tmp_path):
    model, (X, y) = through([fused], plain, tmp_path), batch(4, 6)
    options = {"adapter": LoRA(2, targets=["query", "value"]), "threads": 1, "seed": 0}
    ours, theirs = (Trainer(x, "cross_entropy", optim.SGD(0.5), **options) for x in (model, plain))
    assert sorted(ours.trainable) == sorted(theirs.trainable)
    ours.set_parameters({name: theirs.get_parameters()[name] for name in theirs.trainable})
    for _ in range(3):
        assert ours.step(X, y) == pytest.approx(theirs.step(X, y), rel=1e-4)
    assert operators(ours.to_onnx()) == operators(model)
    np.testing.assert_allclose(run(ours.to_onnx(), X)[0], theirs.predict(X), atol=1e-4)

    saved = []
    for trainer in (ours, theirs):
        trainer.save_adapter(tmp_path / "adapter_model.safetensors")
        saved.append(safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors"))
    assert saved[0].keys() == saved[1].keys()
    for name, factor in saved[0].items():
        np.testing.assert_allclose(factor, saved[1][name], atol=1e-4)
    ours.trainable = ["qkv.bias"]
    with pytest.raises(ValueError, match=r"does not show that of 'layers\.0\.qkv\.bias'"):
        ours.save_adapter(tmp_path / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    torch.manual_seed(0)
    convolutions = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2), nn.ReLU6()
    layers = (
        nn.InstanceNorm2d(2, affine=True),
        *convolutions,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    module, path = with_distinct_weights(nn.Sequential(*layers)), tmp_path_factory.mktemp("conv")
    onnx.save(export(module.eval(), torch.zeros(2, 2, 8, 8), "torchscript"), path / "conv.onnx")
    return path / "conv.onnx"


IMAGES, CLASSES = normal(32, 2, 8, 8), np.arange(32) % 3
calibrated = partial(static, samples=[{"X": IMAGES}])


def test_fused_convolutions_have_the_plain_files_gradients(convolutional, tmp_path):
    model = through([saved_by_a_session], convolutional, tmp_path)
    assert "FusedConv" in operators(model)
    assert_same_gradients(model, convolutional, [(IMAGES, CLASSES)])


def test_convolutions_saved_for_this_processor_train_as_the_plain_file(convolutional, tmp_path):
    model = through([partial(saved_by_a_session, level="ORT_ENABLE_ALL")], convolutional, tmp_path)
    ours, theirs = (Trainer(x, "cross_entropy", optim.SGD(0.5)) for x in (model, convolutional))
    for _ in range(4):
        assert ours.step(IMAGES, CLASSES) == pytest.approx(theirs.step(IMAGES, CLASSES), rel=1e-5)
    np.testing.assert_allclose(run(ours.to_onnx(), IMAGES)[0], theirs.predict(IMAGES), atol=1e-5)


@pytest.mark.parametrize(
    ("tool", "operator"),
    [
        (partial(dynamic, weight_type=quantization.QuantType.QUInt8), "ConvInteger"),
        (partial(calibrated, op_types_to_quantize=["Conv", "MaxPool", "Relu", "Gemm"]), "Conv"),
        (
            partial(
                calibrated,
                quant_format=QOPERATOR,
                op_types_to_quantize=["Conv", "MaxPool", "Relu", "GlobalAveragePool", "Gemm"],
                **UNSIGNED,
            ),
            "QLinearConv",
        ),
    ],
)
def test_a_float_layer_before_quantized_convolutions_trains(
    convolutional, tmp_path, tool, operator
):
    model = through([tool], convolutional, tmp_path)
    assert operator in operators(model)
    loss, grads = Trainer(model, "cross_entropy", threads=1).gradients(IMAGES, CLASSES)
    assert loss == pytest.approx(loss_of(model, IMAGES, CLASSES), rel=1e-3)
    wanted = Trainer(convolutional, "cross_entropy", threads=1).gradients(IMAGES, CLASSES)[1]
    assert grads
    assert grads.keys() <= wanted.keys()
    for name, grad in grads.items():
        assert np.linalg.norm(grad - wanted[name]) < 0.25 * np.linalg.norm(wanted[name]), name


def test_a_quantized_convolution_is_listed_and_refused_too(convolutional, tmp_path):
    model = through([dynamic], convolutional, tmp_path)
    with pytest.raises(ValueError, match=r"takes '1\.weight'\."):
        Trainer(model, trainable=["1"])
    trainer = Trainer(model, trainable=["1", "!1.weight"])
    assert trainer.trainable == ["1.bias"]
    assert "1.weight [4, 2, 3, 3] quantized 72 no" in " ".join(trainer.summary().split())
