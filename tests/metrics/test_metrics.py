import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as theirs

from ortdata import OrtDataLoader, Trainer, callbacks, layers, losses, metrics, optim
from tests.models import blobs, mlp

X, y = blobs(90)
# Repeated rows with other labels give tied scores.
X, y = np.concatenate([X, X[:30]]), np.concatenate([y, y[30:60]])
WEIGHT = np.random.RandomState(0).uniform(size=len(y))


def scored(stack, loss, y, wanted):
    trainer = Trainer(layers.sequential(stack, 4, dtype=np.float64, seed=0), loss)
    loader = OrtDataLoader(X, y, WEIGHT, batch_size=30)
    return trainer.predict(X), trainer.score(loader, wanted)


@pytest.mark.parametrize("ending", [[], [layers.Softmax()]])
def test_many_classes(ending):
    wanted = ["accuracy", metrics.TopK(2), "f1", "f1_weighted", "auc", "perplexity"]
    output, found = scored([layers.Linear(3), *ending], "cross_entropy", y, wanted)
    p, w = output if ending else softmax(output, 1), {"sample_weight": WEIGHT}
    assert found == pytest.approx(
        {
            "accuracy": theirs.accuracy_score(y, p.argmax(1), **w),
            "top_2": theirs.top_k_accuracy_score(y, p, k=2, **w),
            "f1": theirs.f1_score(y, p.argmax(1), average="macro", **w),
            "f1_weighted": theirs.f1_score(y, p.argmax(1), average="weighted", **w),
            "auc": theirs.roc_auc_score(y, p, multi_class="ovr", **w),
            "perplexity": np.exp(theirs.log_loss(y, p, **w)),
        }
    )


@pytest.mark.parametrize(
    ("stack", "loss", "positive"),
    [
        ([layers.Linear(1)], "binary_cross_entropy", lambda z: expit(z[:, 0])),
        ([layers.Linear(1), layers.Sigmoid()], "binary_cross_entropy", lambda p: p[:, 0]),
        ([layers.Linear(2)], "cross_entropy", lambda z: softmax(z, 1)[:, 1]),
    ],
)
def test_two_classes(stack, loss, positive):
    output, found = scored(stack, loss, y == 1, ["accuracy", "f1", "auc"])
    p, w = positive(output), {"sample_weight": WEIGHT}
    wanted = [theirs.accuracy_score(y == 1, p > 0.5, **w), theirs.f1_score(y == 1, p > 0.5, **w)]
    assert list(found.values()) == pytest.approx([*wanted, theirs.roc_auc_score(y == 1, p, **w)])


def test_several_labels_in_a_row():
    labels, w = X[:, :3] > [0.5, -1, 99], {"sample_weight": WEIGHT}
    wanted = ["f1", "f1_macro", "f1_weighted", "auc"]
    output, found = scored([layers.Linear(3)], "binary_cross_entropy", labels, wanted)
    averages = ("micro", "macro", "weighted")
    f1 = [theirs.f1_score(labels, output > 0, average=a, zero_division=0, **w) for a in averages]
    area = theirs.roc_auc_score(labels, output, average="micro", **w)
    assert list(found.values()) == pytest.approx([*f1, area])


def test_regression_and_functions():
    def bias(prediction, target):
        return (prediction - target).mean()

    wanted = {"r2": "r2", "bias": bias, "explained": theirs.explained_variance_score}
    output, found = scored([layers.Linear(2)], "huber", X[:, :2], wanted)
    assert found["r2"] == pytest.approx(theirs.r2_score(X[:, :2], output, sample_weight=WEIGHT))
    assert found["bias"] == pytest.approx((output - X[:, :2]).mean())
    assert found["explained"] == pytest.approx(theirs.explained_variance_score(X[:, :2], output))


def test_tokens_of_any_length_count_once_each_and_padding_not_at_all():
    model = layers.sequential([layers.Embedding(9, 3), layers.Linear(9)], [None], seed=0)
    trainer = Trainer(model, losses.CrossEntropy(ignore_index=-100))
    ids = [np.random.RandomState(n).randint(9, size=(4, n), dtype=np.int64) for n in (3, 7, 12)]
    batches = [(each, np.where(each < 3, -100, each[:, ::-1])) for each in ids]
    found = trainer.score(batches, ["perplexity", "accuracy"])
    assert found["perplexity"] == pytest.approx(np.exp(trainer.evaluate(batches)))
    right = [(trainer.predict(X).argmax(2) == y)[y >= 0] for X, y in batches]
    assert found["accuracy"] == pytest.approx(np.concatenate(right).mean())


def test_a_callback_watches_a_metric_in_its_own_direction():
    trainer, stopper = (
        Trainer(mlp(), "cross_entropy", optim.Adam(0.02)),
        callbacks.EarlyStopping(3, monitor="val_accuracy"),
    )
    options = {"validation": (X, y), "metrics": ["accuracy"], "callbacks": [stopper]}
    curve = trainer.fit(OrtDataLoader(X, y, seed=0), 8, **options)["val_accuracy"]
    assert trainer.score((X, y), "accuracy") == {"accuracy": max(curve)}
    assert max(curve) > curve[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["accuracy"]}, "give `validation`"),
        ({"metrics": ["acc"], "validation": (X, y)}, "A metric is 'acc'"),
        ({"metrics": ["f1", metrics.F1()], "validation": (X, y)}, "called 'f1'"),
        ({"metrics": ["r2"], "validation": (X, y)}, "r2 needs a y of the output's shape"),
    ],
)
def test_a_metric_that_cannot_be_computed_is_refused_before_training(options, message):
    trainer = Trainer(mlp(), "cross_entropy")
    with pytest.raises(ValueError, match=message):
        trainer.fit([(X, y)], **options)
    assert trainer.steps == 0
