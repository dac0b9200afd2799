import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from ortdata import OrtTableClassifier, OrtTableRegressor
from tests.tabular.shops import visits


@pytest.mark.parametrize("classes", [2, 3])
def test_the_scores_of_classes_are_scikit_learns(classes):
    X, y = visits(400)
    y = pd.qcut(y, [0, 0.7, 0.9, 1] if classes == 3 else [0, 0.94, 1], labels=False)
    model = OrtTableClassifier(epochs=2, random_state=0).fit(X, y)
    report, found = model.evaluate(X, y), model.predict_proba(X)
    prior = np.tile(np.bincount(y) / len(y), (len(y), 1))
    for scores, p in [(report.scores, found), (report.baseline, prior)]:
        auc = metrics.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr")
        expected = [metrics.accuracy_score(y, p.argmax(1)), auc, metrics.log_loss(y, p)]
        np.testing.assert_allclose(list(scores.values()), expected, atol=1e-3)
    recall = metrics.recall_score(y, model.predict(X), average=None)
    np.testing.assert_allclose(list(report.recall.values()), recall)
    drawn = [int(text.get_text()) for text in report.plot().texts]
    assert drawn == metrics.confusion_matrix(y, model.predict(X)).ravel().tolist()


def test_the_scores_of_numbers_and_each_columns_importance():
    X, y = visits(400)
    X = X.assign(noise=np.random.default_rng(5).random(400))
    model = OrtTableRegressor(epochs=8, random_state=0).fit(X[:300], y[:300])
    X, y = X[300:], y[300:]
    report, found = model.evaluate(X, y), model.predict(X)
    assert report.scores["r2"] == pytest.approx(metrics.r2_score(y, found))
    assert report.scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, found))
    assert report.baseline["mae"] == pytest.approx(abs(y - y.median()).mean())
    np.testing.assert_allclose(report.plot().collections[0].get_offsets()[:, 1], y - found)
    importance = model.permutation_importance(X, y)
    assert importance.index[-1] == "noise"
    assert abs(importance["noise"]) < 0.03 < importance.iloc[-2]


def test_the_fits_own_report_is_not_fooled_by_memorised_noise():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((200, 30)), rng.standard_normal(200)
    assert OrtTableRegressor(random_state=0).fit(X, y).report_.scores["r2"] < 0.05


def test_it_warns_of_leaks_and_row_ids_alone():
    X, y = visits(200)
    ids = np.random.default_rng(0).permutation(200)
    X = X.assign(taxed=np.log(y + 9), customer_id=ids * 977, ticket=ids + 1000)
    with warnings.catch_warnings(record=True, action="always") as caught:
        OrtTableRegressor(epochs=1).fit(X, y)
    texts = [str(each.message) for each in caught]
    assert [text.split("'")[1] for text in texts] == ["ticket", "customer_id", "taxed"]
    assert ["row id" in text for text in texts] == [True, True, False]
    assert "leak" in texts[2]
    assert {each.filename for each in caught} == {__file__}
