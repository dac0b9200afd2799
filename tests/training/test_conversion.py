"""Feeds that are not rows of numbers: scalars, text, rows on another axis, and an absent cache."""

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ortdata import OrtDataLoader, Trainer, optim
from tests.importer.files import assert_pickles, assert_trains, normal, parse, run

LSTM = """all, h = LSTM<hidden_size = 4>(X, W, R, "", "", state) Y = Squeeze({})"""
RECURRENT = {"W": (1, 16, 3), "R": (1, 16, 4), "first": [0], "second": [1]}


def feed(rows, **shapes):
    return {n: normal(*(rows if x == "N" else x for x in shape)) for n, shape in shapes.items()}


@pytest.mark.parametrize(
    ("ports", "body", "shapes"),
    [
        ("float[N, 3] X, float t", "Z = Mul(X, t) Y = MatMul(Z, V)", {"X": ("N", 3), "t": ()}),
        ("float[1] t, float[N, 3] X", "Z = Mul(X, t) Y = MatMul(Z, V)", {"t": (1,), "X": ("N", 3)}),
        (
            "float[N, 3] X, float[M, 3] table",
            "Z = MatMul(X, V) Y = Gemm<transB = 1>(Z, table)",
            {"X": ("N", 3), "table": (5, 3)},
        ),
        (
            "float[?, 3] X, float[2, ?, 3] state",
            "Z = Mul(X, state) S = ReduceSum<keepdims = 0>(Z, first) Y = MatMul(S, V)",
            {"X": ("N", 3), "state": (2, "N", 3)},
        ),
        (
            "float[?, ?, 3] X, float[1, ?, 4] state",
            LSTM.format("h, first"),
            {"X": (40, "N", 3), "state": (1, "N", 4)},
        ),
        (
            "float[?, ?, 3] X, float[1, ?, 4] state",
            LSTM.format("all, second"),
            {"X": (1100, "N", 3), "state": (1, "N", 4)},
        ),
        (
            "float[steps, batch, 3] X",
            "S = ReduceSum<keepdims = 0>(X, first) Y = MatMul(S, V)",
            {"X": (1100, "N", 3)},
        ),
    ],
)
def test_any_feed_that_the_runtime_takes_trains(ports, body, shapes):
    model = parse(body, f"({ports}) => (float Y)", V=(3, 3), **RECURRENT)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    trainer = assert_trains(model, feed(7, **shapes), optimizer=optim.SGD(2e-4))
    exported, batches, errors = trainer.to_onnx(), [], []
    for rows in (1, 2, 5, 3, 4, 40):
        X = feed(rows, **shapes)
        (expected,) = run(exported, X)
        np.testing.assert_allclose(trainer.predict(X), expected, rtol=1e-3, atol=1e-4)
        batches.append((X, expected + 1))
        errors.append(trainer.evaluate(batches[-1]))
    assert errors == pytest.approx([1] * 6, rel=1e-3)
    assert trainer.fit(batches[:2], validation=batches[:2])["val_loss"][0] < 1


def test_a_lone_array_is_found_to_be_time_major_by_its_target():
    body = "S = ReduceSum<keepdims = 0>(X, first) Y = MatMul(S, V)"
    model = parse(body, "(float[?, ?, 3] X) => (float[?, 3] Y)", V=(3, 3), first=[0])
    X, trainer = normal(6, 4, 3), Trainer(model)
    assert trainer.gradients(X, run(model, X)[0] + 2)[0] == pytest.approx(4, rel=1e-4)
    with pytest.raises(ValueError, match="same number of rows, but X has 6, y has 5"):
        trainer.step(X, normal(5, 3))


def test_inputs_of_one_batch_axis_must_agree_beside_a_scalar():
    ports = "(float[N, 3] A, float[N, 3] B, float t) => (float[N, 3] Y)"
    trainer = Trainer(parse("S = Sum(A, B, t) Y = Mul(S, V)", ports, V=(3,)))
    with pytest.raises(ValueError, match="same number of rows, but A has 4, B has 1"):
        trainer.predict({"A": normal(4, 3), "B": normal(1, 3), "t": 1.0})
    with pytest.raises(ValueError, match=r"X\['t'\] holds NaN"):
        trainer.predict({"A": normal(4, 3), "B": normal(4, 3), "t": np.nan})


SWITCH = parse(
    """c = Equal(mode, two) Y = If(c) <
        then_branch = yes () => (float[N, 3] a) { a = MatMul(X, W) },
        else_branch = no () => (float[N, 3] b) { b = Mul(X, V) }>""",
    "(int64 mode, float[N, 3] X) => (float[N, 3] Y)",
    W=(3, 3),
    V=(3,),
    two=2,
)


def test_constants_choose_a_branch_and_let_a_loader_feed_the_rest(tmp_path):
    X, y = normal(8, 3), normal(8, 3, seed=1)
    trainer = Trainer(SWITCH, constants={"mode": np.int32([2])}, seed=0)
    assert trainer.trainable == ["W"]
    trainer.fit(OrtDataLoader(X, y, batch_size=4))
    (expected,) = run(trainer.to_onnx(), {"X": X, "mode": np.array(2)})
    np.testing.assert_allclose(trainer.predict(X), expected, rtol=1e-5)
    trainer.save(tmp_path / "saved")
    assert Trainer.load(tmp_path / "saved").step(X, y) == trainer.step(X, y)
    assert_pickles(trainer, X, y)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"rate": 2}, "has 'rate', but the model's inputs are 'mode', 'X'"),
        *(({"mode": value}, "takes finite int64 of shape") for value in (2.5, "2", [1, 2], None)),
        ({"mode": 2, "X": normal(2, 3)}, "leaves none for the data"),
    ],
)
def test_bad_constants_are_named(constants, message):
    with pytest.raises(ValueError, match=message):
        Trainer(SWITCH, constants=constants)


def test_a_cache_that_is_not_given_is_empty():
    ports = "(float[N, T, 3] X, float[N, P, D] past_key) => (float[N, 3] Y)"
    body = """K = MatMul(X, V) all = Concat<axis = 1>(past_key, K)
        Y = ReduceMean<keepdims = 0>(all, second)"""
    model, X = parse(body, ports, V=(3, 3), second=[1]), normal(4, 2, 3)
    trainer = assert_trains(model, X, run(model, {"X": X, "past_key": normal(4, 0, 3)})[0])
    given = {"X": X, "past_key": normal(4, 5, 3)}
    np.testing.assert_allclose(trainer.predict(given), run(trainer.to_onnx(), given)[0], rtol=1e-4)


TABLE = pd.DataFrame(
    {
        "city": ["Köln", "Oslo", "東京", "Oslo"] * 6,
        "size": ["small", "large", "large"] * 8,
        "age": normal(24),
    }
)
LABELS = np.arange(24) % 4 == 1


def test_a_linear_model_behind_one_hot_text_trains():
    X, y = TABLE[["city", "size"]].to_numpy(object), normal(24)
    fitted = make_pipeline(OneHotEncoder(), Ridge(alpha=30)).fit(X, y)
    model = to_onnx(fitted, initial_types=[("X", StringTensorType([None, 2]))])
    trainer = assert_trains(model, X)
    assert [name.partition(".")[2] for name in trainer.trainable] == ["coefficients", "intercepts"]
    assert trainer.evaluate((X.astype(str), y)) == trainer.evaluate((TABLE[["city", "size"]], y))
    with pytest.raises(ValueError, match="'X' takes text, but is given None"):
        trainer.predict([["Oslo", None]])
    with pytest.raises(ValueError, match=r"cannot encode this text.*Unknown Category"):
        trainer.predict([["Rome", "small"]])


def test_a_table_feeds_text_and_numbers_by_column():
    columns = make_column_transformer(
        (OneHotEncoder(), ["city", "size"]), (StandardScaler(), ["age"])
    )
    fitted = make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS)
    trainer = Trainer(to_onnx(fitted, TABLE[:1]), "cross_entropy", optim.Adam(0.1))
    np.testing.assert_allclose(trainer.predict(TABLE), fitted.predict_proba(TABLE), atol=1e-5)
    history = trainer.fit([(TABLE[:12], LABELS[:12]), (TABLE[12:], LABELS[12:])], epochs=3)
    assert history["loss"][-1] < history["loss"][0]
    with pytest.raises(ValueError, match="Nothing feeds the model's input 'size'"):
        trainer.predict(TABLE[["city", "age"]])


def test_a_linear_model_behind_tf_idf_trains():
    texts = np.array(["good film", "bad film", "very good", "very very bad"], object)
    y = np.array([1.0, 0, 1, 0])
    fitted = make_pipeline(TfidfVectorizer(lowercase=False), Ridge()).fit(texts, y)
    assert_trains(to_onnx(fitted, initial_types=[("X", StringTensorType([None]))]), texts)
