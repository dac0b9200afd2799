"""A model reads each column as its training did, whichever door the two tables come through."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from ortdata import OrtTableClassifier, OrtTableRegressor, tabular
from tests.tabular.shops import run_alone

pytestmark = pytest.mark.filterwarnings("ignore:.*(may leak|is left out)")

ROWS = 60
RNG = np.random.default_rng(0)
NUMBERS = RNG.permutation(ROWS) * 97.5 + 1000
DAYS = pd.date_range("2024-01-05", periods=ROWS, freq="6D")
OTHER = RNG.random(ROWS).round(3)


def save(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


@pytest.fixture(params=["command", "estimator"])
def train(request, ortdata):
    """Writes m.onnx, from a column `x` of texts."""

    def train(cells):
        if request.param == "command":
            save("t.csv", x=cells, other=OTHER, y=OTHER + np.arange(ROWS))
            ortdata("train t.csv --target y --out m.onnx --epochs 1")
        else:
            X = pd.DataFrame({"x": cells, "other": OTHER})
            model = OrtTableRegressor(epochs=1, random_state=0).fit(X, OTHER + np.arange(ROWS))
            onnx.save(model.to_onnx(), "m.onnx")

    return train


def predictions(ortdata, cells):
    save("u.csv", x=cells, other=1)
    ortdata("predict m.onnx u.csv --out p.csv")
    found = tabular.load("m.onnx").predict(pd.DataFrame({"x": cells, "other": 1}))
    written = pd.read_csv("p.csv", dtype=str).prediction.str.replace(",", ".")
    np.testing.assert_allclose(written.astype(float), found, 1e-6)
    return found


def german(number):
    return f"{number:,.1f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    ("cells", "given", "meant", "refused"),
    [
        (list(map(german, NUMBERS)), ["3.500", "1,250"], [3500, 1.25], "3.5 kg"),
        ([f"{x:,.1f}" for x in NUMBERS], ["3.500", "1,250"], [3.5, 1250], "12%"),
        ([f"{x} kg" for x in NUMBERS], ["3500 kg", "1200 kg"], [3500, 1200], "80000 g"),
        ([f"${x}" for x in NUMBERS], ["3500", "1200"], [3500, 1200], "€3500"),
        (list(DAYS.strftime("%m.%d.%Y")), ["02.11.2024"], ["2024-02-11"], "soon"),
        (list(DAYS.strftime("%d/%m/%Y")), ["02/11/2024"], ["2024-11-02"], "45323"),
        (
            list(DAYS.strftime("%d/%m/%Y")),
            ["02/11/2024", "12/25/2024"],
            ["2024-02-11", "2024-12-25"],
            "week 7",
        ),
        ([f"{n % 50}:{n:02}" for n in range(ROWS)], ["2:30", "10:00"], [150, 600], "long"),
    ],
)
def test_notation_unit_and_order(ortdata, train, cells, given, meant, refused):
    train(cells)
    (expected,) = run_alone(onnx.load("m.onnx"), {"x": meant, "other": [1] * len(meant)})
    np.testing.assert_allclose(predictions(ortdata, given), expected, 1e-6)
    save("u.csv", x=[refused] * 3, other=1)
    assert "'x'" in ortdata.error("predict m.onnx u.csv --out p.csv")
    with pytest.raises(ValueError, match="'x'"):
        tabular.load("m.onnx").predict(pd.DataFrame({"x": [refused] * 3, "other": 1}))


def test_the_file_states_its_unit(train):
    train([f"{x} kg" for x in NUMBERS])
    assert "x: float64 in kg" in onnx.load("m.onnx").doc_string


def test_a_flag_of_training_is_remembered_and_one_of_prediction_wins(ortdata):
    save("t.csv", x=[f"{n}.250" for n in range(1, ROWS + 1)], y=np.arange(ROWS))
    ortdata("train t.csv --target y --out m.onnx --epochs 1 --decimal ,")
    Path("u.csv").write_text("x;note\n3.500;a\n")
    for flag, meant in [("", 3500), ("--decimal .", 3.5)]:
        ortdata(f"predict m.onnx u.csv --out p.csv {flag}")
        found = float(Path("p.csv").read_text().split(";")[-1].replace(",", "."))
        assert found == pytest.approx(run_alone(onnx.load("m.onnx"), {"x": [meant]})[0][0])


def test_the_unit_of_a_target(ortdata):
    save("t.csv", x=OTHER, y=[f"{x} kg" for x in NUMBERS])
    ortdata("train t.csv --target y --out m.onnx --epochs 1")
    save("u.csv", x=OTHER, true=[f"{x * 1000} g" for x in NUMBERS])
    assert "'true'" in ortdata.error("evaluate m.onnx u.csv --target true")


@pytest.mark.parametrize(
    "cells",
    [list(map(str, NUMBERS)), [f"{n % 24}:{n:02}" for n in range(ROWS)], list(DAYS.astype(str))],
)
def test_one_word_among_numbers_times_or_dates_is_named(train, cells):
    with pytest.raises((ValueError, AssertionError), match=r"'x'.*'unknown'"):
        train([*cells[1:], "unknown"])


def test_names_that_look_like_missing_values(ortdata, train):
    names = ["Na", "Null", "Nan", "", "Bo"]
    train(names * (ROWS // 5))
    found = predictions(ortdata, [*names, "Nat", "Zed", "NA"])
    assert pd.factorize(found.round(5))[0].tolist() == [0, 1, 2, 3, 4, 5, 5, 3]


def test_a_dataframes_category_and_class_na(ortdata):
    X = pd.DataFrame({"x": ["NA", "ZA", ""] * 20, "other": OTHER})
    model = OrtTableClassifier(epochs=8, random_state=0).fit(X, ["NA", "b", "c"] * 20)
    onnx.save(model.to_onnx(), "m.onnx")
    save("u.csv", **X, y=["NA", "b", "c"] * 20)
    assert "60 rows.\nTest accuracy: 1.0000" in ortdata("evaluate m.onnx u.csv").out


@pytest.mark.parametrize(
    "classes",
    [
        ["+", "-", "=", "+a", "@b"],
        ["250.1", "250.10", "250.2"],
        ["250.10", "250.25"],
        ["9007199254740993", "9007199254740992", "9007199254740995"],
        ["18446744073709551615", "18446744073709551614", "1"],
        ["Na", "Null", "Nan"],
    ],
)
def test_classes_and_categories_stay_exact(ortdata, classes):
    cells = classes * (ROWS // len(classes))
    save("t.csv", x=cells, y=cells)
    stated = "--type x=text" * classes[0].startswith("250")
    ortdata(f"train t.csv --target y --task classification --out m.onnx --epochs 8 {stated}")
    ortdata("predict m.onnx t.csv --out p.csv")
    written = pd.read_csv("p.csv", dtype=str, keep_default_na=False)
    assert written.prediction.str.lstrip("'").tolist() == cells
    # A row with no target turns a column of integers into one of floats or texts.
    save("u.csv", x=[*cells, cells[0]], y=[*cells, ""])
    for data in ("u.csv", "p.csv", "p.csv --target prediction"):
        printed = ortdata(f"evaluate m.onnx {data}")
        assert "Test accuracy: 1.0000" in printed.out
        assert "not learnt" not in printed.err


def test_prediction_writes_a_row_for_each_row(ortdata, train):
    train(list(map(str, NUMBERS)))
    Path("u.csv").write_text("x,other\n1200,1\n,\n1300,1\n,\n")
    assert "Wrote 4 rows" in ortdata("predict m.onnx u.csv --out p.csv").out
    expected = tabular.load("m.onnx").predict(pd.read_csv("u.csv"))
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, expected, 1e-6)


@pytest.mark.parametrize(
    "cells",
    [
        [f"user{n % 95}@example.org" for n in range(100)],
        [f"user{n % 25}@example.org" for n in range(100)],
        [f"user{n if n < 70 else n % 3}@example.org" for n in range(100)],
        [f"example.org {n % 25}" for n in range(100)],
        ["oak", "elm"] * 48 + ["user0@example.org"] * 4,
    ],
)
def test_no_rare_text_leaves_in_the_model(ortdata, monkeypatch, cells):
    # Such a table is parsed into files.
    monkeypatch.setattr(tabular._examples, "_SMALL_BYTES", 0)
    X = pd.DataFrame({"mail": cells, "wood": ["oak", "elm", "ash", "yew"] * 25})
    save("t.csv", **X, y=np.arange(100) / 3)
    ortdata("train t.csv --target y --out m.onnx --epochs 1 --checkpoint run --type mail=text")
    pickled = pickle.dumps(OrtTableRegressor(epochs=1).fit(X, np.arange(100)))
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    for stored in (Path("m.onnx").read_bytes(), pickled):
        assert b"yew" in stored
        assert not any(b"example.org" in each for each in (stored, *files))


@pytest.mark.parametrize("number", ["", "7"])
def test_a_short_name_in_four_rows_is_no_code(number):
    names = [f"Kov{first}{second}cs{number}" for first in "aeiou" for second in "aeiou"]
    X = pd.DataFrame({"name": names * 4, "shop": [f"shop_{n}" for n in range(25)] * 4})
    stored = OrtTableRegressor(epochs=1).fit(X, np.arange(100)).to_onnx().SerializeToString()
    assert b"shop_24" in stored
    assert not any(name.encode() in stored for name in names)


@pytest.mark.parametrize(
    ("training", "given", "plain"),
    [
        (NUMBERS.astype(str), ["2.087", "1.000,25"], [2087, 1000.25]),
        (DAYS.strftime("%m/%d/%Y"), ["01/02/2024", "25/03/2024"], ["2024-02-01", "2024-03-25"]),
    ],
)
def test_one_column_of_a_frame_shows_the_notation_of_another(training, given, plain):
    X = pd.DataFrame({"a": training, "b": training[::-1]})
    model = OrtTableRegressor(epochs=1, random_state=0).fit(X, np.arange(ROWS))
    found, wanted = (model.predict(pd.DataFrame([x], columns=["a", "b"])) for x in (given, plain))
    assert found == wanted


def test_a_frame_with_decimal_commas_leaves_a_point_in_doubt():
    X = pd.DataFrame({"a": [f"{n + 1}.087" for n in range(ROWS)], "b": OTHER.astype(str)})
    with pytest.raises(ValueError, match=r"'1\.087' may have a decimal point or a thousands"):
        OrtTableRegressor(epochs=1).fit(X.assign(b=X.b.str.replace(".", ",")), np.arange(ROWS))


def test_short_durations_can_be_stated(ortdata):
    save("t.csv", x=[f"{n % 20}:{n:02}" for n in range(ROWS)], other=OTHER, y=NUMBERS)
    ortdata("train t.csv --target y --out m.onnx --epochs 1 --type x=duration")
    (expected,) = run_alone(onnx.load("m.onnx"), {"x": [1800], "other": [1]})
    np.testing.assert_allclose(predictions(ortdata, ["30:00"]), expected, 1e-6)
