"""The classifier of texts, and through it, what the four estimators share."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import softmax
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import ortdata
from ortdata import LoRA, callbacks
from ortdata._pretrained.text import TextJob
from ortdata._pretrained.tokens import Tokens
from tests.pretrained.encoders import config_of, encoder, served, texts, write_folder

Classifier = partial(ortdata.OrtTextClassifier, learning_rate=0.02, epochs=8, threads=1)
X, Y = texts(96)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("base"), architectures=["BertModel"])


@pytest.fixture(scope="module")
def fitted(base):
    return Classifier(base).fit(X, Y)


def weights_of(estimator, folder):
    estimator.save(folder)
    stored = onnx.load(folder / "model.onnx").graph.initializer
    return {each.name: onnx.numpy_helper.to_array(each) for each in stored}


def test_it_learns_and_its_folder_gives_the_same_numbers(fitted, tmp_path):
    assert fitted.score(*texts(30, seed=5)) == 1
    assert fitted.classes_.tolist() == ["food", "music", "sport"]
    fitted.save(tmp_path)
    wanted = fitted.predict_proba(X)
    np.testing.assert_allclose(softmax(served(tmp_path, X)[0], 1), wanted, atol=1e-6)
    np.testing.assert_allclose(Classifier(tmp_path).predict_proba(X), wanted, atol=1e-6)
    assert config_of(tmp_path)["id2label"] == {"0": "food", "1": "music", "2": "sport"}
    assert config_of(tmp_path)["architectures"] == ["BertForSequenceClassification"]


@pytest.mark.parametrize("labels", [[2, 10, -1], [True, False, True], ["2", "10", "é"]])
def test_labels_keep_their_type_in_a_folder(base, tmp_path, labels):
    Classifier(base).fit(X, y := labels * 32).save(tmp_path)
    found = Classifier(tmp_path).predict(X).tolist()
    assert (found, type(found[0])) == (y, type(y[0]))


def test_pairs_are_told_apart_by_their_order(base, tmp_path):
    rows = pd.DataFrame({"a": ["ball", "soup"] * 32, "b": ["soup", "ball"] * 32})
    classifier = Classifier(base, epochs=20).fit(rows, pd.Series([0, 1] * 32, dtype="category"))
    classifier.save(tmp_path)
    asked = [("soup", "ball"), ("ball", "soup")]
    assert classifier.predict(asked).tolist() == [1, 0]
    found = softmax(served(tmp_path, asked)[0], 1)
    np.testing.assert_allclose(found, classifier.predict_proba(asked), atol=1e-6)
    with pytest.raises(ValueError, match=r"fit had them in the order \['a', 'b'\]"):
        classifier.predict(rows[["b", "a"]])


@pytest.mark.parametrize(
    "form",
    [tuple, iter, np.array, pa.array, partial(pd.Series, index=range(96, 0, -1)), pd.DataFrame],
)
def test_texts_come_in_any_container(fitted, form):
    np.testing.assert_array_equal(fitted.predict_proba(form(X)), fitted.predict_proba(X))


def test_a_head_stays_for_its_own_labels_in_its_own_order(tmp_path):
    labels = {"0": "sport", "1": "food", "2": "music"}
    folder = write_folder(tmp_path / "base", encoder(logits=3), id2label=labels)
    (barely := Classifier(folder, learning_rate=1e-9, epochs=1).fit(X, Y)).save(tmp_path / "same")
    before = softmax(served(tmp_path / "same", X)[0], 1)[:, [1, 2, 0]]
    np.testing.assert_allclose(Classifier(folder).predict_proba(X), before, atol=1e-6)
    np.testing.assert_allclose(barely.predict_proba(X), before, atol=1e-6)
    (tuned := Classifier(folder, epochs=16).fit(X, Y)).save(tmp_path / "tuned")
    assert tuned.score(X, Y) == 1
    assert config_of(tmp_path / "tuned")["id2label"] == labels


@pytest.mark.parametrize("logits", [2, "tokens"])
def test_a_head_for_another_task_is_replaced(tmp_path, logits):
    folder = write_folder(tmp_path / "base", encoder(logits), id2label={"0": "no", "1": "yes"})
    classifier = Classifier(folder).fit(X, Y)
    assert classifier.score(X, Y) == 1
    assert "head" not in weights_of(classifier, tmp_path / "tuned")
    again = Classifier(tmp_path / "tuned").fit(X, y := [label == "food" for label in Y])
    assert again.score(X, y) == 1


def test_a_head_is_known_again_whatever_its_output_is_called(tmp_path):
    model = encoder(logits=2)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "output"
    folder = write_folder(tmp_path / "0", model)
    for turn, classes in enumerate([3, 4, 5], 1):
        classifier = Classifier(folder, epochs=1).fit(X, np.arange(96) % classes)
        weights = weights_of(classifier, folder := tmp_path / str(turn))
        assert [x.shape for name, x in weights.items() if "head" in name] == [
            (16, classes),
            (classes,),
        ]
        found = Classifier(folder).predict_proba(X)
        np.testing.assert_allclose(found, classifier.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"trainable": []}, set()),
        ({"trainable": ["types"]}, {"types"}),
        ({"trainable": ["!dense"]}, {"words", "types", "places"}),
        ({"adapter": LoRA()}, {"dense"}),
        ({"adapter": LoRA(), "learning_rate": None}, {"dense"}),
        ({"trainable": [], "learning_rate": None}, set()),
        ({"trainable": ["head.*"], "learning_rate": None}, set()),
    ],
)
def test_the_head_trains_beside_what_is_chosen(base, tmp_path, options, changed):
    after = weights_of(Classifier(base, **options).fit(X, Y), tmp_path)
    before = {x.name: onnx.numpy_helper.to_array(x) for x in encoder().graph.initializer}
    assert {name for name in before if (before[name] != after[name]).any()} == changed
    other = weights_of(Classifier(base, **options).fit(X, Y[::-1]), tmp_path)
    assert (after["head.1.weight"] != other["head.1.weight"]).all()


def test_a_large_table_of_tokens_trains_only_if_asked(base, tmp_path, monkeypatch):
    monkeypatch.setattr("ortdata._pretrained.text._LARGE_TABLE", 100)
    usual = weights_of(Classifier(base, learning_rate=None, epochs=1).fit(X, Y), tmp_path)
    asked = weights_of(Classifier(base, trainable=["*"], epochs=1).fit(X, Y), tmp_path)
    before = {x.name: onnx.numpy_helper.to_array(x) for x in encoder().graph.initializer}
    assert [name for name in before if (before[name] == usual[name]).all()] == ["words"]
    assert (before["words"] != asked["words"]).any()


def test_a_quantized_file_gets_an_adapter_and_batches_of_like_lengths(base, tmp_path, monkeypatch):
    from onnxruntime.quantization import quantize_dynamic

    folder, lengths, feed = shutil.copytree(base, tmp_path / "base"), [], Tokens.feed
    quantize_dynamic(base / "model.onnx", folder / "int8.onnx", op_types_to_quantize=["MatMul"])
    monkeypatch.setattr(Tokens, "feed", lambda *x: lengths.append(x[1]["lengths"]) or feed(*x))
    classifier = Classifier(folder, file="int8.onnx", epochs=16).fit(X, Y)
    assert max(map(np.ptp, lengths)) == 1
    assert classifier.score(X, Y) > 0.9
    classifier.save(tmp_path / "tuned")
    stored = onnx.load(tmp_path / "tuned" / "int8.onnx").graph.initializer
    assert any("lora" in weight.name for weight in stored)
    found = softmax(served(tmp_path / "tuned", X[:16], "int8.onnx")[0], 1)
    np.testing.assert_allclose(found, classifier.predict_proba(X[:16]), atol=1e-5)


def test_a_pickle_needs_neither_the_base_nor_private_names(base, tmp_path):
    own = Classifier(shutil.copytree(base, tmp_path / "base")).fit(X, Y)
    content = pickle.dumps(own)
    shutil.rmtree(tmp_path / "base")
    again = pickle.loads(content)
    np.testing.assert_array_equal(again.predict_proba(X), own.predict_proba(X))
    again.save(tmp_path / "tuned")
    assert Classifier(tmp_path / "tuned").predict(X).tolist() == Y
    assert b"ortdata._" not in content
    assert b"ortdata.estimators" not in content
    assert b"pathlib" not in content
    with pytest.raises(ValueError, match="Upgrade ortdata"):
        clone(own).__setstate__(own.__getstate__() | {"version": 2})


def test_it_works_in_scikit_learns_searches(base):
    assert cross_val_score(Classifier(base, epochs=16), X, Y, cv=2).min() == 1
    search = GridSearchCV(Classifier(base, epochs=12), {"learning_rate": [1e-9, 0.05]}, cv=2).fit(
        X, Y
    )
    assert search.best_params_ == {"learning_rate": 0.05}
    assert search.predict(X).tolist() == Y


def test_it_follows_scikit_learns_conventions(base, fitted):
    assert is_classifier(fitted)
    assert not is_classifier(ortdata.OrtTextEmbedder(base))
    other = clone(ortdata.OrtTextClassifier("folder")).set_params(max_length=9)
    assert repr(other) == "OrtTextClassifier(model='folder', max_length=9)"
    with pytest.raises(ValueError, match="no parameter 'epoch', only"):
        other.set_params(epoch=1)
    pipeline = make_pipeline(FunctionTransformer(list), clone(fitted))
    assert pipeline.fit(X, Y).predict(X).tolist() == Y
    with config_context(enable_metadata_routing=True):
        assert cross_val_score(clone(fitted), X, Y, cv=2, scoring="roc_auc_ovr").min() > 0.9
    wrong, weights = ["unseen", *Y[:40], *Y[40:-1]], np.arange(len(Y))
    wanted = accuracy_score(wrong, fitted.predict(X), sample_weight=weights)
    assert fitted.score(X, wrong, weights) == pytest.approx(wanted)
    with pytest.raises(ValueError, match="all must be text, or all numbers"):
        fitted.score(X, range(len(X)))


def test_the_fit_ends_on_the_epoch_that_validates_best(base):
    class Spoil(callbacks.Callback):
        def on_epoch_begin(self, run):
            if run.epoch == 3:
                run.set_weights({name: 0 * x for name, x in run.get_weights().items()})

    classifier = Classifier(base, epochs=4, callbacks=[Spoil()]).fit(X, Y, validation=(X, Y))
    scores = classifier.history_["val_accuracy"]
    assert scores[-1] < 0.6 < classifier.score(X, Y) == max(scores)
    given = Classifier(base).fit(X, Y, validation=(X[:3], ["food"] * 3))
    assert given.history_["val_accuracy"][-1] == pytest.approx(1 / 3)


def test_rows_are_held_out_by_default_only_where_there_are_enough(base, fitted):
    assert "val_loss" not in fitted.history_
    assert Classifier(base, batch_size=200).fit(*texts(2000)).history_["val_accuracy"][-1] == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_text_is_in_two_of_training_validation_and_test(base, monkeypatch, seed):
    parts, batches = [], TextJob.batches
    monkeypatch.setattr(TextJob, "batches", lambda *x: parts.append(x[1]) or batches(*x))
    rows, labels = [*X, *X[:48], "a", "a"], [*Y, *Y[:48], "rare", "rare"]
    options = {"validation_fraction": 0.2, "test_fraction": 0.2, "random_state": seed}
    classifier = Classifier(base, **options).fit(rows, labels)
    validation, test, training = parts
    assert (validation.n_rows, test.n_rows, training.n_rows) == (24, 30, 92)
    distinct = [{*map(bytes, part["X/ids"])} for part in parts]
    assert sum(map(len, distinct)) == len({*rows})
    assert {*training["y"]} == {0, 1, 2, 3}
    assert classifier.n_test_rows_ == 30
    assert classifier.initial_scores_["accuracy"] < classifier.scores_["accuracy"]


def test_an_interrupted_fit_resumes_to_the_same_weights(base, fitted, tmp_path):
    class Interrupt(callbacks.Callback):
        def on_batch_end(self, run):
            seen.append(run.trainer.steps)
            if len(seen) == 9:
                raise KeyboardInterrupt

    seen = []
    classifier = Classifier(
        base, callbacks=[callbacks.Checkpoint(tmp_path, every_steps=4), Interrupt()]
    )
    with pytest.raises(KeyboardInterrupt):
        classifier.fit(X, Y)
    with pytest.raises(NotFittedError, match="would save its model untuned"):
        classifier.save(tmp_path / "tuned")
    np.testing.assert_array_equal(classifier.fit(X, Y).predict_proba(X), fitted.predict_proba(X))
    assert seen == [*range(1, 10), *range(9, 49)]
    with pytest.raises(ValueError, match="data"):
        classifier.fit(X, [*Y[:-1], "food"])


def test_threads_share_an_estimator(fitted):
    parts = [X[start : start + 8] for start in range(0, 96, 8)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate([*pool.map(fitted.predict, parts)])
    assert found.tolist() == Y * 4


def test_long_texts_are_cut_and_counted(base, tmp_path):
    long = ["ball " * 30, "soup " * 23, "drum " * 22]
    with pytest.warns(UserWarning, match="2 of 3 texts were cut to max_length, 24 tokens"):
        Classifier(base, epochs=1).fit(long, Y[:3])
    Classifier(base, max_length=6).fit(X, Y).save(tmp_path)
    with pytest.warns(UserWarning, match="3 of 3 texts were cut to max_length, 6 tokens"):
        found = Classifier(tmp_path).predict_proba(long)
    np.testing.assert_allclose(softmax(served(tmp_path, long)[0], 1), found, atol=1e-6)


def test_verbose_shows_a_bar(base, capsys):
    Classifier(base, epochs=1, verbose=True).fit(X, Y)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (["a", " \n"], [0, 1], "Row 1 has an empty text"),
        (pd.Series(["a", None]), [0, 1], "Row 1 has (None|nan) in place of a text"),
        (["a", b"a"], [0, 1], "Row 1 has b'a' in place of a text"),
        (["a", "\udc80"], [0, 1], "Row 1 has a text that is not Unicode"),
        (["a", ("a", "a")], [0, 1], r"Row 1 has 2 text\(s\), but the first has 1"),
        ([("a", "a", "a")] * 2, [0, 1], "Row 0 has 3 .* texts, or pairs"),
        ("ab", [0, 1], "X is 'ab', but must be a list"),
        ([], [0, 1], "X has no rows"),
        (["a", "a"], ["x", None], "Row 1 has no label"),
        (["a", "a"], [1, np.nan], "Row 1 has no label"),
        (["a", "a"], pd.Series([1, pd.NA], dtype="Int64"), "Row 1 has no label"),
        (["a", "a"], ["x", ""], "Row 1 has no label"),
        (["a", "a"], ["x", 1], "Row 1 has the label 1, .* all must be text"),
        (["a", "a"], [0.5, 1], "y is continuous"),
        (["a", "a"], [[0, 1], [1, 1]], "one label for each row"),
        (["a", "a"], [1, 1], "only the class"),
        (["a", "a"], [0, 1, 0], "X has 2 rows, but y has 3"),
        (["a", "a"], None, "requires y"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(fitted, rows, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted.fit(rows, labels)
    assert fitted.predict(X[:3]).tolist() == Y[:3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 25}, "max_length is 25, .* at most 24"),
        ({"max_length": 2}, "special tokens alone take 2"),
        ({"epochs": 0}, "epochs is 0"),
        ({"adapter": "lora"}, "adapter is 'lora'"),
        ({"trainable": "dense"}, "must be a list"),
        ({"validation_fraction": 1}, "validation_fraction is 1"),
    ],
)
def test_bad_arguments_are_named(base, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Classifier(base, **options).fit(X, Y)


def test_what_a_folder_lacks_is_named(base, tmp_path):
    with pytest.raises(NotFittedError, match="call fit first"):
        Classifier(base).predict(X)
    with pytest.raises(ValueError, match="In validation: Row 0 has the label 'art'"):
        Classifier(base).fit(X, Y, validation=(["a"], ["art"]))
    several = {"id2label": {0: "a", 1: "b"}, "problem_type": "multi_label_classification"}
    with pytest.raises(NotFittedError, match="is for multi_label_classification"):
        Classifier(write_folder(tmp_path, encoder(logits=2), **several)).predict(X)
    (write_folder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        Classifier(tmp_path).fit(X, Y)
