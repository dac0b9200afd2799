import datetime
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

from ortdata import OrtTableClassifier, OrtTableRegressor, tabular
from ortdata.cli import main
from tests.tabular.shops import run_alone, visits

QUICK = {"epochs": 8, "random_state": 0}


def expected_failures(estimator):
    return {
        "check_sample_weight_equivalence_on_dense_data": "Batches and folds are drawn by row.",
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [OrtTableClassifier(epochs=12), OrtTableRegressor(epochs=12)],
    expected_failed_checks=expected_failures,
)
def test_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.stock_only
def test_the_default_is_ahead_of_boosted_trees_on_a_real_table():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    with threadpool_limits(1):
        ours, trees = (
            cross_val_score(kind(random_state=0), X, y, cv=2).mean()
            for kind in (OrtTableRegressor, HistGradientBoostingRegressor)
        )
    assert ours > max(trees, 0.44)


def test_pandas_polars_and_arrow_give_one_model():
    X, y = visits(60)
    X = X.assign(
        zone=X.zone.astype(str).astype("category"),
        day=pd.to_datetime(X.day, dayfirst=True),
        at=[datetime.time.fromisoformat(text) for text in X["at"]],
        count=pd.array([None, *np.arange(59) % 7], "Int64"),
        flag=X.age > 40,
    )
    tables = [X, pa.Table.from_pandas(X), pl.from_arrow(pa.Table.from_pandas(X))]
    models = [OrtTableRegressor(epochs=1, random_state=0).fit(table, y) for table in tables]
    assert models[0].to_onnx() == models[1].to_onnx() == models[2].to_onnx()
    for table in tables:
        np.testing.assert_array_equal(models[0].predict(table), models[0].predict(X))


def test_numbers_and_dates_that_a_missing_value_has_left_as_text_give_a_clean_tables_model():
    X, y = visits(60)
    X.loc[::9, ["day", "at"]] = None
    codes = {"zip": ["01234", "99.5"] * 30, "grade": ["1", "2"] * 30}
    X = X.assign(share=X.age / 8, **codes)
    texts = X.astype({"age": "Int64"}).astype({"age": object, "share": object})
    texts = texts.fillna({"age": "?", "share": " ", "day": "NA", "at": "-"})
    texts = texts.astype({"age": str, "share": str})
    clean, messy = (OrtTableRegressor(epochs=1, random_state=0).fit(x, y) for x in (X, texts))
    assert clean.to_onnx().graph == messy.to_onnx().graph
    np.testing.assert_array_equal(clean.predict(texts), clean.predict(X))
    assert all(port.doc_string.startswith("text") for port in clean.to_onnx().graph.input[-2:])


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b"), (object, "i")])
def test_labels_in_pandas_own_types_stay_what_they_are(dtype, kind):
    y = pd.Series([0, 1] * 10, dtype=dtype)
    model = OrtTableClassifier(epochs=1).fit(pd.DataFrame({"x": np.arange(20) % 3}), y)
    assert model.classes_.dtype.kind == kind


@pytest.mark.filterwarnings("ignore:.*may leak the target")
def test_a_parquet_file_and_its_table_are_read_alike(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moments = pd.date_range("2020", periods=40, freq="37h", tz="Europe/Paris")
    columns = {"moment": moments, "time": moments.time, "wait": moments - moments[0]}
    table = pa.table(columns | {"flag": [True, None] * 20, "y": np.arange(40) / 3})
    parquet.write_table(table, "t.parquet")
    for line in ("train t.parquet --target y --epochs 1", "predict out t.parquet"):
        assert main([*line.split(), "--out", "p.csv" if "out" in line else "out"]) == 0
    own = OrtTableRegressor(epochs=1, random_state=0).fit(table.drop(["y"]), table["y"])
    for model in (own, tabular.load("out")):
        np.testing.assert_allclose(model.predict(table), pd.read_csv("p.csv").prediction, 1e-5)


@pytest.mark.filterwarnings("ignore:.*may leak the target")
@pytest.mark.parametrize("trained", [np.float64, np.float32])
def test_fractions_are_the_same_categories_in_any_float(trained):
    cells = np.array([0.1, 0.2, 1e-5] * 10)
    model = OrtTableRegressor(types={"x": "text"}, **QUICK)
    model.fit(pd.DataFrame({"x": cells.astype(trained)}), [0, 1, 2] * 10)
    narrow = cells.astype(np.float32)
    for given in (cells, narrow, narrow.astype(float), pd.Categorical(narrow), cells.astype(str)):
        X = pd.DataFrame({"x": given})
        for found in (model.predict(X), run_alone(model.to_onnx(), X)[0]):
            np.testing.assert_array_equal(found.round(), [0, 1, 2] * 10)


@pytest.mark.filterwarnings("ignore:.*may leak the target")
@pytest.mark.parametrize("dtype", ["int64", "Int64", object])
def test_long_ids_stay_exact(dtype):
    ids = [2**53 + n for n in range(3)] * 20
    X = pd.DataFrame({"shop": pd.Series(ids, dtype=dtype)})
    model = OrtTableClassifier(**QUICK).fit(X, X.shop)
    assert model.predict(X).tolist() == run_alone(model.to_onnx(), X)[0].tolist() == ids
    with pytest.raises(ValueError, match=r"'shop'.*may have lost digits"):
        model.predict(X.astype(float))


@pytest.mark.parametrize("names", [[2023, 2024], [0, 1], [1, 0], [0.5, 1.5], [1, "b"]])
def test_columns_with_numbers_for_names_are_matched_by_name(names):
    X = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=names)
    model = OrtTableRegressor(**QUICK).fit(X, X.iloc[:, 0] - X.iloc[:, 1])
    for each in (model, tabular.load(model.to_onnx())):
        for given in (X.iloc[:, ::-1], X.to_numpy()):
            np.testing.assert_array_equal(each.predict(given), model.predict(X))


def test_durations_and_plain_numbers_are_not_taken_for_each_other():
    X = pd.DataFrame({"wait": np.arange(30) % 7 * 60.0})
    waits = X.assign(wait=pd.to_timedelta(X.wait, "s"))
    model = OrtTableRegressor(epochs=1).fit(waits, np.arange(30))
    for given in (X, X.assign(wait=[f"0:0{n % 7}:00" for n in range(30)])):
        np.testing.assert_array_equal(model.predict(given), model.predict(waits))
    with pytest.raises(ValueError, match="'wait'"):
        model.fit(X, np.arange(30)).predict(waits)


def test_the_command_line_writes_the_estimators_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = visits(100)
    X.assign(y=y).to_csv("t.csv", index=False)
    line = "train t.csv --target y --type zone=text --epochs 2 --out m.onnx"
    assert main(line.split()) == 0
    fitted = OrtTableRegressor(epochs=2, random_state=0).fit(X, y)
    np.testing.assert_allclose(tabular.load("m.onnx").predict(X), fitted.predict(X), atol=1e-4)


def test_in_a_pipeline_and_a_pickle():
    X, y = visits(300)
    labels = np.where(y > y.median(), "high", "low")
    pipeline = make_pipeline(FunctionTransformer(), OrtTableClassifier(**QUICK)).fit(X, labels)
    copy = pickle.loads(pickle.dumps(pipeline))
    np.testing.assert_array_equal(copy.predict_proba(X), pipeline.predict_proba(X))
    assert copy.score(X, labels) > 0.85
    assert repr(copy[-1].report_) == repr(pipeline[-1].report_)
    assert b"ortdata.tabular._" not in pickle.dumps(pipeline)


def test_several_targets():
    X, y = visits(400)
    numbers = pd.DataFrame({"a": y, "b": -1e6 * y})
    regressor = OrtTableRegressor(**QUICK).fit(X, numbers)
    assert [report.target for report in regressor.report_] == ["a", "b"]
    assert regressor.score(X, numbers) > 0.85
    labels = pd.DataFrame({"is_high": y > y.median(), "third": pd.qcut(y, 3, labels=[*"xyz"])})
    classifier = OrtTableClassifier(**QUICK).fit(X, labels)
    assert ((classifier.predict(X) == labels).mean() > 0.75).all()
    assert [p.shape for p in classifier.predict_proba(X)] == [(400, 2), (400, 3)]
    np.testing.assert_array_equal(
        run_alone(classifier.to_onnx(), X)[2], classifier.predict(X)[:, 1]
    )


def test_weights_move_the_prediction_to_the_weighted_mean():
    X, y = pd.DataFrame({"x": np.arange(400) // 4 % 2}), np.arange(400) % 4 == 0
    regressor = OrtTableRegressor(random_state=0).fit(X, y, sample_weight=1 + 8 * y)
    np.testing.assert_allclose(regressor.predict(X), 0.75, atol=0.06)
    classifier = OrtTableClassifier(class_weight="balanced", random_state=0).fit(X, y)
    np.testing.assert_allclose(classifier.predict_proba(X), 0.5, atol=0.06)


def test_a_warm_start_trains_the_same_model_further():
    X, y = visits(300)
    model = OrtTableRegressor(epochs=1, random_state=0, warm_start=True).fit(X, y)
    before = model.score(X, y)
    assert model.set_params(epochs=5).fit(X, y).score(X, y) > before + 0.05


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"epochs": 0}, None, "epochs"),
        ({"types": {"nope": "text"}}, None, "no such column"),
        ({"types": {"member": "number"}}, None, "'member'.* is not a number"),
        ({}, lambda X: X.set_axis([*"aabcd"], axis=1), "several columns named 'a'"),
        ({}, lambda X: X[:10], "inconsistent numbers of samples"),
    ],
)
def test_bad_input_is_named(settings, change, message):
    X, y = visits(40)
    with pytest.raises(ValueError, match=message):
        OrtTableRegressor(**settings).fit(change(X) if change else X, y)


@pytest.mark.stock_only
def test_a_stored_pickle_opens_with_its_model_of_format_2():
    stored = Path(__file__).parents[1] / "stored" / "OrtTableClassifier-1.pkl"
    table = pd.DataFrame({"wood": ["oak", "elm", "elm"], "a": [1, 1, 9]})
    assert pickle.loads(stored.read_bytes()).predict(table).tolist() == ["hard", "soft", "hard"]


def test_many_small_categories_are_learnt_but_no_stray_word_or_telephone_number():
    codes = np.arange(300) % 100
    X = pd.DataFrame(
        {"shop": [f"shop_{n}" for n in codes], "phone": [f"555-01{n:02}" for n in codes]}
    )
    X["wood"] = ["oak", "elm", "elm"] * 99 + ["hunter2"] * 3
    with pytest.warns(UserWarning, match="'phone' is left out"):
        model = OrtTableRegressor(epochs=30, random_state=0).fit(X, y := np.sin(codes))
    assert model.score(X, y) > 0.9
    assert not re.search(b"555-01|hunter2", pickle.dumps(model))


def test_the_options_that_a_message_names_settle_a_column():
    numbers = np.arange(40) * 50 + 1000.0
    X = pd.DataFrame({"x": [f"{x:,.0f}" for x in numbers[1:]] + ["tbd"], "z": numbers % 7})
    model = OrtTableRegressor(epochs=1, random_state=0)
    for option, value in [("missing", ["tbd"]), ("decimal", ".")]:
        with pytest.raises(ValueError, match=re.escape(f"{option}={value!r}")):
            model.fit(X, X.z + numbers % 3)
        model.set_params(**{option: value})
    loaded = tabular.load(model.fit(X, X.z + numbers % 3).to_onnx())
    np.testing.assert_array_equal(
        loaded.predict(X), model.predict(X.assign(x=[*numbers[1:], None]))
    )
