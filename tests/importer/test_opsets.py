import numpy as np
import pytest
from onnx import defs
from onnx.reference import ReferenceEvaluator

from ortdata import Trainer
from tests.importer.files import assert_trains, normal, parse

IMAGES = "(float[N, 4, 4, 6] X) => (float[A, B, C, D] Y)"
X = normal(2, 4, 4, 6)
NEWEST = defs.onnx_opset_version()


def constant(name, values, kind="float"):
    return f"{name} = Constant<value = {kind}[{len(values)}] {{{str(values)[1:-1]}}}>()"


OLD = [
    (7, 'Y = Upsample<scales = [1.0, 1.0, 2.0, 2.0], mode = "nearest">(Z)'),
    (9, constant("s", [1, 1, 2, 1.5]) + ' Y = Upsample<mode = "linear">(Z, s)'),
    (9, constant("s", [1, 1, 3, 1.5]) + " Y = Upsample(Z, s)"),
    (10, constant("s", [1, 1, 0.75, 0.7]) + " Y = Resize(Z, s)"),
    (10, constant("s", [1, 1, 0.75, 2.5]) + " Y = Resize(Z, s)"),
    (11, constant("e", []) + constant("n", [2, 4, 8, 3], "int64") + "Y = Resize(Z, e, e, n)"),
    (9, "Y = Slice<starts = [1], ends = [-1], axes = [3]>(Z)"),
    (9, "Y, i = TopK<k = 2>(Z)"),
    (9, "Y = Clip<max = 0.5>(Z)"),
    (10, "Y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(Z)"),
    (9, "Y = Dropout<ratio = 0.3>(Z)"),
    (9, "i = ArgMax<axis = 3>(X) u = ReduceMin<axes = [3]>(Z) Y = Scatter<axis = 3>(Z, i, u)"),
    (11, "Y = Softmax(Z)"),
    (11, "Y = Softmax<axis = 3>(Z)"),
    (12, "Y = LogSoftmax<axis = -2>(Z)"),
    (11, "a, Y = Split<axis = 1, split = [1, 3]>(Z)"),
    (13, "a, Y = Split<axis = 3>(Z)"),
    (12, "a = ReduceSum<axes = [1]>(Z) b = Squeeze<axes = [1]>(a) Y = Unsqueeze<axes = [3]>(b)"),
    (17, "Y = ReduceMean<axes = [1, -1]>(Z)"),
    (13, "Y = MeanVarianceNormalization(Z)"),
    (16, constant("v", [1, 2, 3, 4]) + "Y = BatchNormalization(Z, v, v, v, v)"),
    (8, constant("v", [1, 2, 3, 4]) + "Y = BatchNormalization<spatial = 1>(Z, v, v, v, v)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD)
def test_an_old_opset_keeps_its_meaning(opset, body):
    assert_trains(parse(f"Z = Mul(X, W) {body}", IMAGES, opset, W=(4, 4, 6)), X)


NEW = [
    (23, "Y = RMSNormalization(Z, W)"),
    (24, 'c = Cast<to = 1, round_mode = "up">(Z) Y = Swish<alpha = 2.0>(c)'),
    (28, "Y = SwiGLU(Z, X)"),
    (28, 'Y = SpaceToDepth<blocksize = 2, mode = "DCR">(Z)'),
    (28, 'Y = SpaceToDepth<blocksize = 2, mode = "CRD">(Z)'),
    (28, constant("m", [-0.7]) + "Y = Mod(Z, m)"),
    (29, "Y = MeanVarianceNormalization<epsilon = 0.5>(Z)"),
    (29, "Y = Gemm<alpha = 0.5, transB = 1>(Z, V, W)"),
    (29, "e = Expm1(Z) a = Abs(e) Y = Log1p(a)"),
]


@pytest.mark.parametrize(("opset", "body"), [each for each in NEW if each[0] <= NEWEST])
def test_a_newer_opset_comes_down(opset, body):
    model = parse(f"Z = Mul(X, W) {body}", IMAGES, opset, W=(6,), V=(6, 6))
    trainer = assert_trains(model, X, ReferenceEvaluator(model).run(None, {"X": X})[0])
    (exported,) = ReferenceEvaluator(trainer.to_onnx()).run(None, {"X": X})
    np.testing.assert_allclose(exported, trainer.predict(X), rtol=1e-4, atol=1e-5)


def test_group_normalization_had_a_scale_for_each_group():
    model = parse("Y = GroupNormalization<num_groups = 2>(X, S, B)", IMAGES, 18, S=(2,), B=(2,))
    groups = X.reshape(2, 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(
        groups.var(2, keepdims=True) + 1e-5
    )
    expected = standard * normal(2, 1, seed=1) + normal(2, 1, seed=2)
    assert_trains(model, X, expected.reshape(X.shape))


def test_layer_normalization_with_one_output_an_integer_initializer_and_the_newest_opset():
    body = "Z = MatMul(X, W) L = LayerNormalization(Z, S) Y = Reshape(L, shape)"
    model, rows = parse(body, opset=NEWEST, W=(3, 4), S=(4,), shape=[-1, 4]), normal(5, 3)
    trainer = assert_trains(model, rows, ReferenceEvaluator(model).run(None, {"X": rows})[0])
    assert trainer.trainable == ["W", "S"]
    assert trainer.to_onnx().graph.initializer[2] == model.graph.initializer[2]
    assert trainer.to_onnx().opset_import == model.opset_import


@pytest.mark.skipif(NEWEST < 26, reason="onnx is too old to know BitCast")
def test_a_new_operator_with_no_definition_is_named():
    model = parse("P = BitCast<to = 1>(X) Y = Mul(P, W)", opset=26, W=(3,))
    with pytest.raises(ValueError, match=r"BitCast 'P' is not supported.*opset 21"):
        Trainer(model).predict(normal(2, 3))


@pytest.mark.parametrize(
    ("opset", "remedy"), [(6, "Export it again"), (NEWEST + 1, "Upgrade onnx")]
)
def test_an_opset_out_of_range_is_refused(opset, remedy):
    with pytest.raises(ValueError, match=f"has opset {opset}.*{remedy}"):
        Trainer(parse("Y = Mul(X, W)", opset=opset, W=(3,)))
