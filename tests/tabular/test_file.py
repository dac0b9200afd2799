"""The exported file, on a stock runtime, against `predict` and against pandas' own parsing."""

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from ortdata import OrtTableRegressor, tabular
from ortdata._backends import serialize
from ortdata._ir import Graph
from ortdata.data import Reading, read_column
from ortdata.tabular._encoding import dates
from tests.tabular.shops import run_alone, visits


@pytest.fixture(scope="module")
def model():
    return OrtTableRegressor(epochs=15, random_state=0, threads=1).fit(*visits(800))


def test_it_learns_from_every_kind_of_column(model):
    X, y = visits(300, seed=1)
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    (alone,) = run_alone(model.to_onnx(), X)
    assert r2_score(y, alone) > 0.97
    np.testing.assert_allclose(model.predict(X), alone, atol=1e-5)


@pytest.mark.parametrize(
    ("column", "groups"),
    [
        ("member", [["no", "No", "NO ", " no", "no\t", "no\xa0"], ["yes", "YES"], ["maybe", "?!"]]),
        ("member", [["Très Souvent", "TRÈS SOUVENT", "très  souvent ", "Tre\u0300s Souvent"]]),
        ("member", [["", None, np.nan, pd.NA, "nan", "NA", " "], ["no"], ["unseen"]]),
        ("zone", [["3", 3, 3.0, "3.0", " 3"], [1, "1.0"], [9, "3.5", None]]),
        ("day", [["06/11/2022", "6.11.2022", "06/11/2022 00:00"], ["11/06/2022"]]),
        ("day", [["", None, "?", "N/A", "NaT"], ["28/02/2022"]]),
        ("at", [["21:30", "9:30 PM", "21:30:00"], ["09:30", "9:30"], ["", "-", None]]),
    ],
)
def test_spellings_of_one_value_give_one_result(model, column, groups):
    cells = pd.Series([cell for group in groups for cell in group], dtype=object)
    X = visits(1)[0].loc[[0] * len(cells)].reset_index(drop=True).assign(**{column: cells})
    (alone,) = run_alone(model.to_onnx(), X)
    np.testing.assert_allclose(model.predict(X), alone, atol=1e-5)
    same = np.repeat(range(len(groups)), list(map(len, groups)))
    np.testing.assert_array_equal(abs(alone[:, None] - alone) < 1e-5, same[:, None] == same)


def test_codes_that_a_missing_value_has_turned_into_floats(model):
    X, _ = visits(50, seed=1)
    floats = X.assign(zone=X.zone.astype(float).mask(X.index == 0))
    np.testing.assert_array_equal(model.predict(floats)[1:], model.predict(X)[1:])


def read_seconds(texts, kind, order):
    cells = Graph().input("texts", object, ["rows"])
    seconds, is_unreadable = dates.seconds(cells, kind, order, None)
    return run_alone(serialize({"a": seconds, "b": is_unreadable}).model, {"texts": texts})


def test_no_category_or_number_makes_it_fail(model):
    rng = np.random.default_rng(0)
    pieces = [*"0123456789-/.:+ Tz,\t", "99999999999999999999", "pm", "jan", "é", "\uff11", "2020"]
    texts = ["".join(rng.choice(pieces, rng.integers(12))) for _ in range(2000)]
    columns = {"member": texts, "zone": texts, "day": [""] * 2000, "at": [""] * 2000}
    columns["age"] = rng.choice([np.nan, np.inf, -np.inf, 1e300, 1e30, 0], len(texts))
    assert np.isfinite(run_alone(model.to_onnx(), columns)[0]).all()
    assert run_alone(model.to_onnx(), dict.fromkeys(columns, ()))[0].shape == (0,)
    for kind in ("date", "time"):
        seconds, is_unreadable = read_seconds(texts, kind, "dmy")
        assert is_unreadable.mean() > 0.8
        assert np.isnan(seconds[is_unreadable]).all()


@pytest.mark.parametrize(
    ("column", "cell"),
    [("day", "soon"), ("day", "31/02/2022"), ("day", "45323"), ("at", "25:00"), ("at", "noon")],
)
def test_a_text_that_is_no_date_or_time_is_refused(model, column, cell):
    X = visits(30)[0]
    X.loc[7, column] = cell
    with pytest.raises(ValueError, match=f"'{column}'.*'{cell}'"):
        model.predict(X)
    with pytest.raises(Exception, match=f"{column} must be a (date|time)"):
        run_alone(model.to_onnx(), X)


def test_the_file_takes_dates_in_iso_or_in_trainings_order_alone(model):
    X = visits(3)[0].assign(day=["2022-11-06", "6 Nov 2022", "06/11/2022"])
    np.testing.assert_allclose(
        run_alone(model.to_onnx(), X)[0], model.predict(X.assign(day="2022-11-06")), 1e-6
    )
    # Read in its own order, it would hide that the 06/11 beside it is meant as June.
    with pytest.raises(Exception, match="such as 25/12/2024"):
        run_alone(model.to_onnx(), X.assign(day=["12/25/2022", "", "06/11/2022"]))


@pytest.mark.parametrize(
    ("notation", "order"),
    [
        ("%Y-%m-%dT%H:%M:%S", None),
        ("%Y/%m/%d %H:%M:%S.%f", None),
        ("%Y-%m-%d %H:%M:%S%z", None),
        ("%d.%m.%Y %H:%M:%S", "dmy"),
        ("%m/%d/%y %I:%M:%S %p", "mdy"),
        ("%y/%m/%d %H:%M:%S", "ymd"),
        ("%d %b %Y %H:%M:%S", None),
        ("%B %d, %Y, %H:%M:%S", None),
    ],
)
def test_the_file_and_the_reader_read_dates_as_pandas_writes_them(notation, order):
    seconds = np.random.default_rng(0).integers(0, 2e9, 200)
    moments = pd.to_datetime(seconds, unit="s", utc=True)
    moments = moments.tz_convert("-03:30") if "%z" in notation else moments
    texts = np.array(moments.strftime(notation), object)
    np.testing.assert_array_equal(read_seconds(texts, "date", order)[0], seconds)
    found, _ = read_column(texts, "day", Reading("date", date_order=order))
    np.testing.assert_array_equal(found, seconds.astype("M8[s]"))


def test_a_date_that_reads_two_ways_is_not_guessed():
    X = pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 5})
    with pytest.raises(ValueError, match="date_order='dmy'"):
        OrtTableRegressor().fit(X, range(10))
    assert read_seconds([*X.day, "24/01/31"], "date", None)[1].all()


def test_the_description_says_what_to_feed(model):
    forms = {port.name: port.doc_string for port in model.to_onnx().graph.input}
    assert "25/12/2024" in forms["day"]
    assert "09:30" in forms["at"]
    assert all(f"{name}: {form}" in model.to_onnx().doc_string for name, form in forms.items())


def test_a_file_opens_as_an_estimator(model, tmp_path):
    onnx.save(model.to_onnx(), tmp_path / "m.onnx")
    X, _ = visits(20, seed=1)
    loaded = tabular.load(tmp_path / "m.onnx")
    np.testing.assert_array_equal(loaded.predict(X.iloc[:, ::-1]), model.predict(X))
    assert loaded.to_onnx() == model.to_onnx()
