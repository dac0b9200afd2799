import csv
import re
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score

from ortdata import tabular
from ortdata.data._tables import csv as _csv
from ortdata.tabular import _predictor
from tests.cli.tables import orders

STORED = Path(__file__).parents[1] / "stored"


def cells(path, **options):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **options))


def test_writes_the_inputs_rows_in_order(ortdata, trained, monkeypatch):
    monkeypatch.setattr(_csv, "_MAX_PIECE_BYTES", 1000)
    frame = orders(300, seed=1).assign(remark='007, "two"\nlines').iloc[:, ::-1]
    frame.rename(columns=str.title).to_csv("t.csv", index=False)
    assert "Wrote 300 rows" in ortdata(f"predict {trained}/price.onnx t.csv --out p.csv").out
    assert [row[:-1] for row in cells("p.csv")] == cells("t.csv")
    assert r2_score(frame.price, pd.read_csv("p.csv").prediction) > 0.97


def test_a_cell_past_the_csv_modules_usual_limit(ortdata, trained):
    frame = orders(3).assign(shape=["POLYGON (0 0, " * 20_000, "", "x"])
    frame.to_csv("t.csv", index=False)
    ortdata(f"predict {trained}/price.onnx t.csv --out p.csv")
    pd.testing.assert_frame_equal(pd.read_csv("p.csv").iloc[:, :-1], pd.read_csv("t.csv"))


def test_probabilities_over_several_files(ortdata, trained):
    frame = orders(60, seed=1)
    frame[:30].to_parquet("1.parquet", index=False)
    frame[30:].iloc[:, ::-1].to_parquet("2.parquet", index=False)
    ortdata(f"predict {trained}/size.onnx *.parquet --out p.csv --probabilities")
    rows = pd.read_csv("p.csv")
    pd.testing.assert_frame_equal(rows[frame.columns], frame)
    np.testing.assert_allclose(rows.probability_large + rows.probability_small, 1, atol=1e-6)
    assert ((rows.probability_large > 0.5) == (rows.prediction == "large")).all()


def test_keeps_the_inputs_notation(ortdata, trained):
    frame = orders(20, seed=1)
    frame.to_csv("t.csv", index=False)
    frame.to_csv("u.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    for name in "tu":
        ortdata(f"predict {trained}/price.onnx {name}.csv --out {name}2.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv("t2.csv"), pd.read_csv("u2.csv", sep=";", decimal=",")
    )
    assert Path("u2.csv").read_bytes().startswith(b"\xef\xbb\xbfweight;")


def test_unseen_categories_missing_values_and_formulas(ortdata, trained):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "\t=A1"]
    lines = [f"{text},,-1.5,,-" for text in texts]
    Path("t.csv").write_text("\n".join(["wood,weight,rating,day,=prediction", *lines]))
    notes = ortdata(f"predict {trained}/price.onnx t.csv --out p.csv").err
    assert "'wood' has a category that the model has not learnt, such as '=1+1', in 5 rows" in notes
    header, *rows = cells("p.csv")
    assert header[-2:] == ["'=prediction", "prediction"]
    assert [row[:-1] for row in rows] == [[f"'{text}", "", "-1.5", "", "-"] for text in texts]
    assert all(4000 < float(row[-1]) < 6000 for row in rows)


def test_another_spelling_of_a_category(ortdata, trained):
    woods = ["oak", "OAK", "\uff2f\uff41\uff4b", "café", "CAFE\u0301", "teak"]
    Path("t.csv").write_text("wood,weight,rating,day\n" + ",1e9,3,\n".join([*woods, ""]), "utf-8")
    notes = ortdata(f"predict {trained}/price.onnx t.csv --out p.csv").err
    rows = pd.read_csv("p.csv")
    assert rows.wood.tolist() == woods
    assert pd.factorize(rows.prediction.round(1))[0].tolist() == [0, 0, 0, 1, 1, 2]
    assert "such as 'OAK' for 'oak', in 3 rows" in notes
    assert "not learnt, such as 'teak', in 1 row" in notes
    assert re.findall("reads '(.*)', which is empty in every row of t.csv", notes) == ["day"]


def test_a_column_named_prediction_is_kept(ortdata, trained):
    orders(2).assign(prediction="mine")[:0].to_csv("t.csv", index=False)
    ortdata(f"predict {trained}/price.onnx t.csv --out p.csv")
    assert [row[-2:] for row in cells("p.csv")] == [["prediction", "prediction_2"]]


def test_remembers_what_was_missing_in_training(ortdata):
    Path("t.csv").write_text("a,y\n" + "1,1.5\n2,2.5\n-999,9.5\n" * 9)
    Path("u.csv").write_text("a,b\n-999,x\n,x\n")
    ortdata("train t.csv --target y --missing=-999 --out m.onnx --epochs 1")
    ortdata("predict m.onnx u.csv --out p.csv")
    assert pd.read_csv("p.csv").prediction.round(4).nunique() == 1


def test_a_model_from_skl2onnx(ortdata):
    X = np.random.default_rng(0).standard_normal((50, 2)).astype(np.float32)
    model = LogisticRegression().fit(X, np.where(X[:, 0] > X[:, 1], "oak", "elm"))
    onnx.save(to_onnx(model, X, target_opset=17), "m.onnx")
    pd.DataFrame(X, columns=["a", "b"]).assign(label="elm").to_csv("t.csv", index=False)
    assert "Leave columns out with --ignore" in ortdata.error("predict m.onnx t.csv --out p.csv")
    ortdata("predict m.onnx t.csv --out p.csv --probabilities --ignore label")
    rows = pd.read_csv("p.csv")
    assert rows.columns[:4].tolist() == ["a", "b", "label", "prediction"]
    assert rows.prediction.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(rows.probability_oak, model.predict_proba(X)[:, 1], atol=1e-5)


def test_a_fixed_batch_size(ortdata):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] a, float[2] b) => (float[2] c)'
    onnx.save(onnx.parser.parse_model(text + "{ c = Sub(a, b) }"), "m.onnx")
    Path("t.csv").write_text("B,A\n1,5\n2,7\n3,9\n")
    ortdata("predict m.onnx t.csv --out p.csv")
    assert pd.read_csv("p.csv").prediction.tolist() == [4, 5, 6]


@pytest.mark.parametrize("cell", ["1.5", "NA", "9007199254740993"])
def test_an_integer_input_is_never_rounded(ortdata, cell):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (int64[N] a) => (int64[N] c) { c = Neg(a) }'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    Path("t.csv").write_text(f"a\n1\n{cell}\n")
    assert "takes 'a' as int64" in ortdata.error("predict m.onnx t.csv --out p.csv")


def test_a_model_in_format_1(ortdata):
    Path("t.csv").write_text("wood,a\noak,1\nelm,1\nelm,9\n")
    ortdata(f"predict {STORED}/table-1.onnx t.csv --out p.csv")
    assert pd.read_csv("p.csv").prediction.tolist() == ["hard", "soft", "hard"]
    Path("t.csv").write_text("wood,a,y\n" + "oak,1,hard\nelm,1,soft\n" * 5)
    line = f"train t.csv --target y --model {STORED}/table-1.onnx --out m.onnx --epochs 1"
    assert "accuracy: 1.0" in ortdata(line).out


def test_a_model_in_format_2(ortdata):
    rows = pd.read_csv(STORED / "table-run-2/t.csv.gz")[:6]
    rows.to_csv("t.csv", index=False)
    ortdata(f"predict {STORED}/table-2.onnx t.csv --out p.csv")
    # What the release that wrote it predicts. It saw "teak" twice, and "ash" once.
    expected = [5281.4225, 5101.5692, 5338.8943, 5169.3896, 5063.4814, 5199.2548]
    assert pd.read_csv("p.csv").prediction.tolist() == pytest.approx(expected, rel=1e-6)
    loaded = tabular.load(STORED / "table-2.onnx")
    assert loaded.predict(rows).tolist() == pytest.approx(expected, rel=1e-6)
    # Alone, these dates leave the order open, which the model settles.
    rows.assign(day="06/11/2022").to_csv("t.csv", index=False)
    ortdata(f"predict {STORED}/table-2.onnx t.csv --out p.csv")
    expected = loaded.predict(rows.assign(day="2022-11-06")).tolist()
    assert pd.read_csv("p.csv").prediction.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("last_row", "options", "message"),
    [
        ("1,1,oak,2023-02-30", "", "line 102, column 'day': '2023-02-30' is not a date"),
        ("1,1,oak,45323", "", "line 102, column 'day': '45323' is not a date"),
        ("heavy,1,oak,", "", "line 102, column 'weight': 'heavy' is not a number"),
        ("", "--probabilities", "needs a classifier"),
        ("", "--header 0", "has no column 'weight'"),
        ("", "--ignore wood", "reads 'wood': it cannot be ignored"),
        ("", "--out t.csv", "also an input"),
        ("", "--out p.xlsx", "predict writes CSV"),
    ],
)
def test_a_failure_keeps_the_old_output(ortdata, trained, monkeypatch, last_row, options, message):
    monkeypatch.setattr(_csv, "_MAX_PIECE_BYTES", 100)
    Path("t.csv").write_bytes((orders(100).iloc[:, :4].to_csv(index=False) + last_row).encode())
    Path("p.csv").write_text("old")
    assert message in ortdata.error(f"predict {trained}/price.onnx t.csv --out p.csv {options}")
    assert Path("p.csv").read_text() == "old"
    assert len(list(Path().iterdir())) == 2


def test_the_cpu_checks_the_indices_of_a_model_for_cuda():
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[N] x, float[N] z) => (float[N] y)
    <float[3, 1] table = {1, 2, 3}, float[1] w = {2}>
    { i = Cast<to = 7>(x) e = Gather(table, i) h = MatMul(e, w) y = Add(h, z) }"""
    lookups, z = _predictor._lookups(onnx.parser.parse_model(text)), np.zeros(2, np.float32)
    assert lookups.run({"x": np.float32([2, -3]), "z": z})[0].tolist() == [[3], [1]]
    with pytest.raises(Exception, match="out of data bounds, idx=3"):
        lookups.run({"x": np.float32([0, 3]), "z": z})
