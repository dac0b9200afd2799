"""`ortdata tune`, and `predict` and `evaluate` on its folder."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ortdata import OrtChatModel, OrtImageClassifier, OrtTextClassifier, OrtTextEmbedder
from ortdata.cli import _showing, _tune, main
from tests.folders import chats
from tests.folders.samples import contents
from tests.pretrained import encoders, vision

QUICK = "--learning-rate 0.05 --batch-size 8"
TEXTS, TOPICS = encoders.texts(90)
LABELS = [{"sport": "007", "food": "NA", "music": "1e3"}[topic] for topic in TOPICS]
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}


def write(name, **columns):
    WRITERS[Path(name).suffix[1:]](pd.DataFrame(columns), name)


def read(name):
    with open(name, encoding="utf-8", newline="") as file:
        return pd.DataFrame(csv.DictReader(file))


def scores(printed):
    return [*map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed.out).groups())]


@pytest.fixture
def encoder(tmp_path):
    return encoders.write_folder(tmp_path / "base")


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_classifier_is_the_estimators_and_text_stays_text(ortdata, encoder, suffix):
    texts, data = ["NA", "007", "1e3", *TEXTS[3:]], f"rows.{suffix}"
    write(data, id=range(90), Text=texts, label=LABELS)
    printed = ortdata(f"tune classify base {data} --out tuned {QUICK}")
    assert "'Text' to 'label', in 3 classes: 90 rows." in printed.out
    assert "accuracy on 9 held-out rows" in printed.out
    assert "epoch 3: loss" in printed.err
    assert "val_" not in printed.err
    same = OrtTextClassifier(encoder, learning_rate=0.05, batch_size=8, test_fraction=0.1)
    same.fit(texts, LABELS)
    wanted = [same.initial_scores_["accuracy"], same.scores_["accuracy"]]
    assert scores(printed) == pytest.approx(wanted, abs=1e-4)
    assert wanted[0] < wanted[1]

    ortdata(f"predict tuned {data} --out out.csv --probabilities")
    out = read("out.csv")
    assert out.Text.tolist() == texts
    assert out.prediction.tolist() == same.predict(texts).tolist()
    columns = ["probability_007", "probability_1e3", "probability_NA"]
    assert_allclose(out[columns].astype(float), same.predict_proba(texts), atol=1e-5)
    accuracy = same.score(texts, LABELS)
    assert f"Test accuracy: {accuracy:.4f}" in ortdata(f"evaluate tuned {data}").out


def test_pairs_of_texts_and_a_folder_that_an_estimator_saved(ortdata, encoder):
    pairs, labels = encoders.pairs(12), [10, 2] * 6
    (ours := OrtTextClassifier(encoder, epochs=1).fit(pairs, labels)).save("tuned")
    write("rows.csv", b=[b for _, b in pairs], a=[a for a, _ in pairs], y=labels)
    assert "Say which to read" in ortdata.error("evaluate tuned rows.csv")
    printed = ortdata("evaluate tuned rows.csv --input a --input b --plot confusion.png")
    assert f"Test accuracy: {ours.score(pairs, labels):.4f}" in printed.out
    assert Path("confusion.png").stat().st_size


def test_an_embedder(ortdata, encoder):
    queries, passages = zip(*(pairs := encoders.pairs(60)), strict=True)
    write("pairs.csv", id=range(60), passage=passages, query=queries)
    printed = ortdata(f"tune embed base pairs.csv --out tuned --validation 0.25 {QUICK}")
    assert "on 'query', 'passage': 60 rows." in printed.out
    assert "mean reciprocal rank on 15 held-out rows" in printed.out
    ours = OrtTextEmbedder("tuned")
    assert f"rank: {ours.score(pairs):.4f}" in ortdata("evaluate tuned pairs.csv").out
    for flag, texts in {"": queries, "--input passage": passages}.items():
        ortdata(f"predict tuned pairs.csv --out out.csv {flag}")
        found = read("out.csv").filter(like="embedding__").astype(float)
        assert_allclose(found, ours.transform(texts), atol=1e-6)
    write("texts.csv", sentence=passages)
    ortdata("predict tuned texts.csv --out again.csv")
    assert_allclose(read("again.csv").filter(like="embedding__").astype(float), found)
    assert "needs a classifier" in ortdata.error(
        "predict tuned pairs.csv --out o.csv --probabilities"
    )


@pytest.mark.parametrize(
    ("job", "columns", "message"),
    [
        ("embed", {"question": "ball", "answer": "goal", "Label": 0}, "has a column 'Label'"),
        ("chat", {"system": "a", "prompt": "b", "response": "c"}, "has a column 'system'"),
        ("chat", {"messages": chats.chat("a", "b"), "tools": [{"a": 1}]}, "has a column 'tools'"),
        ("embed", {"id": 1, "text": "ball"}, "Say which to read"),
        ("classify", {"id": 1, "text": "ball"}, "Say which to read"),
        ("classify", {"text": "ball", "label": [1, 2]}, "line 1 has several values in 'label'"),
    ],
)
def test_columns_that_would_teach_something_else_are_refused(ortdata, job, columns, message):
    write("rows.jsonl", **{name: [cell] * 2 for name, cell in columns.items()})
    assert message in ortdata.error(f"tune {job} base rows.jsonl --out tuned")


def test_two_pairs_both_train_and_give_no_score(ortdata, encoder):
    write("pairs.csv", question=["ball", "rice"], answer=["goal", "soup"], label=1)
    assert "too few distinct" in ortdata("tune embed base pairs.csv --out tuned --ignore label").err


@pytest.mark.parametrize("data", ["chats.jsonl", "chats.parquet", "chats.csv", "turns.csv"])
def test_a_chat_model(ortdata, tmp_path, data):
    base = chats.write_folder(tmp_path / "base")
    turns = [["a" * n, "yes", *["b", "no"] * (n % 2 and data != "turns.csv")] for n in range(1, 9)]
    rows = [chats.chat(*each) for each in turns]

    def save():
        if data == "turns.csv":
            write(data, prompt=[x[0]["content"] for x in rows], response=["yes"] * 8)
        else:
            write(data, messages=[*map(json.dumps, rows)] if data == "chats.csv" else rows)

    save()
    before, after = scores(ortdata(f"tune chat base {data} --out tuned {QUICK}"))
    same = OrtChatModel(base, learning_rate=0.05, batch_size=8, test_fraction=0.1).fit(rows)
    assert before > after == pytest.approx(same.scores_["loss"], abs=1e-4)
    assert f"Test loss: {-same.score(rows):.4f}" in ortdata(f"evaluate tuned {data}").out
    assert "onnxruntime-genai" in ortdata.error(f"predict tuned {data} --out out.csv")
    rows[2][0] = {"role": "bot", "content": ""}
    save()
    place = {"jsonl": "line 3", "parquet": "row 3", "csv": "line 4"}[data.partition(".")[2]]
    assert f"{data}, {place} has " in ortdata.error(f"tune chat base {data} --out tuned")


def test_images_from_a_folder_and_from_a_table(ortdata, tmp_path):
    vision.write_folder(tmp_path / "base")
    paths = vision.write_photos(Path("photos"), 30)
    labels = [path.parent.name for path in paths]
    write("list.csv", file=[path.as_posix() for path in paths], label=labels)
    assert scores(ortdata(f"tune images base photos --out tuned {QUICK}"))[1] == 1
    ortdata(f"tune images base list.csv --out listed {QUICK}")
    assert contents(Path("tuned"))["model.onnx"] == contents(Path("listed"))["model.onnx"]
    for data in ("photos", "list.csv"):
        assert "Test accuracy: 1.0000" in ortdata(f"evaluate tuned {data}").out
        ortdata(f"predict tuned {data} --out out.csv --probabilities")
        out = read("out.csv")
        assert [*map(Path, out.iloc[:, 0])] == paths
        assert out.prediction.tolist() == labels
    wanted = OrtImageClassifier("tuned").predict_proba(paths)
    assert_allclose(out.filter(like="probability_").astype(float), wanted, atol=1e-6)

    ortdata("tune images base photos --out head --head-only --epochs 1")
    assert vision.network().graph.initializer[0].raw_data in Path("head/model.onnx").read_bytes()
    paths[4].write_bytes(b"")
    assert f"{paths[4].name} cannot be decoded" in ortdata.error("tune images base photos --out x")
    assert "list.csv, line 6 has a bad image" in ortdata.error("tune images base list.csv --out x")


def test_an_interrupted_run_resumes_to_the_same_folder(ortdata, encoder, monkeypatch):
    def interrupt(self, run):
        if run.trainer.steps == 17:
            raise KeyboardInterrupt

    write("rows.csv", text=TEXTS, label=LABELS)
    line = f"tune classify base rows.csv {QUICK} --checkpoint run --out"
    monkeypatch.setattr(_tune, "_STEPS_PER_SAVE", 5)
    with monkeypatch.context() as patch:
        patch.setattr(_showing.EpochLines, "on_block_end", interrupt)
        assert main([*line.split(), "tuned"]) == 130
    assert not Path("tuned").exists()
    ortdata.capsys.readouterr()
    resumed, whole = ortdata(f"{line} tuned"), ortdata(f"{line} whole".replace("run", "other"))
    assert "Resuming" in resumed.err
    assert "epoch 1" not in resumed.err
    assert scores(resumed) == scores(whole)
    assert contents(Path("tuned")) == contents(Path("whole"))
    assert "differs in --epochs" in ortdata.error(f"{line} tuned --epochs 4")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('text,label\n"a\nball",x\n\n ,y\n', "", "rows.csv, line 5 has an empty text"),
        ("text,label\nball,x\nsoup,\nrice,y\n", "", "rows.csv, line 3 has no 'label'"),
        ("text,label\nball,x\nsoup,?\n", "--missing ?", "rows.csv, line 3 has no 'label'"),
        ("text,label\nball,x\nsoup,x\n", "", "needs two or more"),
        ("text,label\n", "", "has no rows"),
        ("id,review,label\n1,ball,x\n", "", "'id', 'review', 'label'. Say which to read"),
        ("review,stars\nball,x\n", "", "--input TEXT --target LABEL"),
        ("text,label\nball,x\n", "--target labl", "nearest name is 'label'"),
        ("text,label\nball,x\n", "--no-augment", "does not apply to 'classify'"),
        ("text,label\nball,x\n", "--out base", "holds the base model"),
        ("text,label\nball,x\n", "--out rows.csv", "a file"),
        ("text,label\nball,x\n", "--checkpoint tuned/run", "both need tuned"),
    ],
)
def test_a_mistake_is_named_before_any_training(ortdata, encoder, content, flags, message):
    Path("rows.csv").write_text(content, encoding="utf-8")
    assert message in ortdata.error(f"tune classify base rows.csv --out tuned {flags}")
    assert not Path("tuned").exists()


def test_cut_texts_and_odd_labels_are_notes_and_a_base_is_no_tuned_folder(ortdata, encoder):
    write("rows.csv", review=TEXTS, stars=["na", *LABELS[1:]])
    printed = ortdata("tune classify base rows.csv --target stars --out tuned --max-length 4")
    assert re.search(r"^note: \d+ of 90 texts were cut", printed.err, re.M)
    assert "note: 'stars' has both 'na' and 'NA'" in printed.err
    assert "neither `ortdata tune`" in ortdata.error("evaluate base rows.csv")
    assert "--out" in ortdata.error("predict tuned rows.csv --out rows.csv")


def test_train_points_to_tune_for_free_text(ortdata):
    words = np.random.RandomState(0).choice(encoders.WORDS[4:], (90, 8))
    write("rows.csv", text=[*map(" ".join, words)], label=TOPICS)
    assert "`ortdata tune classify`" in ortdata.error("train rows.csv --target label --out m.onnx")
