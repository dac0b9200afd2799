import re
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from PIL import Image
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

from tests.cli.tables import orders


def figure(printed, title):
    return float(re.search(rf"{title}\)?: (-?[\d.]+)", printed.out)[1])


def test_it_scores_what_predict_writes(ortdata, trained):
    orders(100, seed=1).to_csv("t.csv", index=False)
    printed = ortdata(f"evaluate {trained}/price.onnx t.csv --importance --plot p.png")
    ortdata(f"predict {trained}/price.onnx t.csv --out p.csv")
    rows = pd.read_csv("p.csv")
    assert figure(printed, "R2") == pytest.approx(r2_score(rows.price, rows.prediction), abs=1e-4)
    error = mean_absolute_error(rows.price, rows.prediction)
    assert figure(printed, "MAE") == pytest.approx(error, 1e-4)
    assert set(re.findall(r"\n  (\w+) ", printed.out)) == {"weight", "rating", "wood", "day"}
    assert Image.open("p.png").format == "PNG"


def test_a_class_that_the_model_lacks_counts_as_missed(ortdata, trained):
    frame = orders(100, seed=1)
    frame.loc[:9, "size"] = "huge"
    frame.loc[80:, "size"] = frame["size"].str.upper()
    frame.to_csv("t.csv", index=False)
    printed = ortdata(f"evaluate {trained}/size.onnx t.csv")
    assert "recall of 'huge': 0.0000 (baseline 0.0000) in 10 rows" in printed.out
    assert "'size' has 'huge', which the model cannot predict" in printed.err
    assert 0.85 < figure(printed, "accuracy") <= 0.9
    frame.drop(columns="size").to_csv("t.csv", index=False)
    assert "no column 'size'" in ortdata.error(f"evaluate {trained}/size.onnx t.csv")


def test_a_model_from_skl2onnx(ortdata):
    X = np.random.default_rng(0).standard_normal((80, 3)).astype(np.float32)
    y = np.where(X[:, 0] > X[:, 2], "oak", "elm")
    model = LogisticRegression().fit(X[:, :2], y)
    Path("m.onnx").write_bytes(to_onnx(model, X[:, :2], target_opset=17).SerializeToString())
    pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(y=y).to_csv("t.csv", index=False)
    assert "Give --target" in ortdata.error("evaluate m.onnx t.csv")
    expected = roc_auc_score(y, model.predict_proba(X[:, :2])[:, 1])
    printed = ortdata("evaluate m.onnx t.csv --target y")
    assert figure(printed, "AUC") == pytest.approx(expected, abs=1e-4)
    # With no step to speak of, training leaves the model's own probabilities.
    ortdata("train t.csv --target y --model m.onnx --out n.onnx --epochs 1 --learning-rate 1e-12")
    ortdata("predict n.onnx t.csv --out p.csv --probabilities")
    own = model.predict_proba(X[:, :2])[:, 1]
    np.testing.assert_allclose(pd.read_csv("p.csv").probability_oak, own, atol=1e-5)
    onnx.checker.check_model("n.onnx")
