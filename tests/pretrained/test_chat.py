import pickle
import shutil

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import log_softmax
from sklearn.model_selection import GridSearchCV, cross_val_score

from ortdata import OrtChatModel, Trainer
from tests.folders.chats import chat, decoder, tokenizer, write_folder
from tests.folders.samples import contents, served
from tests.models import linear

CHATS = [chat("a" * n, "yes", *["b", "no"] * (n % 2)) for n in range(1, 9)]
QUICK = {"learning_rate": 0.03, "epochs": 4, "batch_size": 4, "threads": 1}


@pytest.fixture
def base(tmp_path):
    return write_folder(tmp_path / "base")


def score_by_the_runtime(folder, chats):
    """Each chat alone, with no padding, and its answers found as they are joined."""
    scores = []
    for messages in chats:
        ids, counted = [], []
        for role, text in (message.values() for message in messages):
            for at, part in enumerate([f"<start>{role}:", f"{text}<end>", ";"]):
                ids += (tokens := tokenizer().encode(part).ids)
                counted += [role == "assistant" and at == 1] * len(tokens)
        del ids[-1]
        feeds = {"input_ids": [ids], "position_ids": [range(len(ids))], "use_cache_branch": [False]}
        feeds = {n: np.array(x) for n, x in feeds.items()} | {
            "past_key": np.ones((1, 1, 0, 16), "f")
        }
        logits = log_softmax(served(folder / "model.onnx", feeds)["logits"][0], axis=-1)
        scores += [logits[at - 1, ids[at]] for at in np.flatnonzero(counted)]
    return pytest.approx(np.mean(scores), rel=1e-4)


def test_it_learns_the_answers_and_its_folder_serves_them(base, tmp_path):
    model, out = OrtChatModel(base, **QUICK), tmp_path / "out"
    assert (before := model.score(CHATS)) == score_by_the_runtime(base, CHATS)
    assert (after := model.fit(CHATS).score(CHATS)) > before + 1
    model.save(out)
    assert after == score_by_the_runtime(out, CHATS)
    assert OrtChatModel(out, threads=1).score(CHATS) == pytest.approx(after, rel=1e-4)

    saved, original = onnx.load(out / "model.onnx").graph, decoder().graph
    assert (saved.input, saved.output) == (original.input, original.output)
    pairs = zip(saved.initializer, original.initializer, strict=True)
    assert [ours.name for ours, theirs in pairs if ours != theirs] == ["dense"]
    change = np.subtract(*(onnx.numpy_helper.to_array(x.initializer[2]) for x in (saved, original)))
    assert np.linalg.matrix_rank(change, 1e-5) == 8
    assert all(contents(out)[n] == x for n, x in contents(base).items() if n != "model.onnx")

    shutil.rmtree(base)
    (again := pickle.loads(pickle.dumps(model))).save(tmp_path / "again")
    assert again.score(CHATS) == after
    assert contents(tmp_path / "again") == contents(out)


@pytest.mark.stock_only
def test_a_folder_with_a_switchable_adapter_opens_tuned(base, tmp_path):
    model = OrtChatModel(base, **QUICK).fit(CHATS)
    model.save(out := tmp_path / "out", adapter_inputs=True)
    assert OrtChatModel(base, threads=1).score(CHATS) == score_by_the_runtime(out, CHATS)
    assert OrtChatModel(out, threads=1).score(CHATS) == pytest.approx(model.score(CHATS), rel=1e-4)


def test_it_works_in_model_selection(base):
    model = OrtChatModel(base, **QUICK)
    search = GridSearchCV(model, {"learning_rate": [1e-6, 0.03]}, cv=2, error_score="raise")
    assert search.fit(CHATS).best_params_ == {"learning_rate": 0.03}
    assert cross_val_score(model, CHATS, cv=2).mean() == search.best_score_


def test_chats_come_as_files_and_tables_hold_them(base):
    model, rows = OrtChatModel(base, threads=1), [{"messages": each} for each in CHATS]
    rows[0] = {"messages": [{"name": "x"} | message for message in CHATS[0]]}
    frame = pa.Table.from_pylist(rows).to_pandas()
    trailing = [[*each, {"role": "user", "content": "z" * 999}] for each in CHATS]
    for X in (rows, frame, frame.messages, pd.DataFrame(rows), iter(CHATS), trailing):
        assert model.score(X) == model.score(CHATS)


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        ([{"role": "bot", "content": "a"}], "has the role 'bot'"),
        ([{"from": "gpt", "value": "a"}], "has .* in place of a 'role'"),
        (chat("a", " \n"), "has an empty text"),
        (chat("a", None), "has None in place of a text"),
        (chat("a", "\ufdd0"), "has a text with the noncharacter"),
        (chat("a"), "has no answer"),
        ([], "has no answer"),
        ("Hello", "is 'Hello', but must be a conversation"),
        (chat("a" * 108, "bc"), "has 130 tokens, but max_length is 128"),
        ([*chat("a"), {"role": "assistant", "content": "b", "weight": 0}], "has .* 'weight'"),
        ([*chat("a"), {"role": "assistant", "tool_calls": [{}]}], "has .* 'tool_calls'"),
        ({"messages": chat("a", "b"), "tools": [{}]}, "has the key 'tools'"),
    ],
)
def test_a_bad_chat_is_named_before_any_training(base, bad, fault, monkeypatch):
    monkeypatch.delattr(Trainer, "fit")
    with pytest.raises(ValueError, match=f"^Row 2 {fault}"):
        OrtChatModel(base).fit([*CHATS[:2], bad])


def test_an_answer_that_just_fits_is_kept_whole(base):
    chats = [chat("a" * 106, "bc")]
    assert OrtChatModel(base, threads=1).score(chats) == score_by_the_runtime(base, chats)
    with pytest.raises(ValueError, match="max_length is 127"):
        OrtChatModel(base, max_length=127).score(chats)


def test_other_misuse_is_explained(base):
    with pytest.raises(ValueError, match="answers belong in X"):
        OrtChatModel(base).fit(CHATS, range(8))
    with pytest.raises(ValueError, match="no rows"):
        OrtChatModel(base).fit([])
    with pytest.raises(ValueError, match="Row 1 has the key 'tools'"):
        OrtChatModel(base).fit(pd.DataFrame({"messages": CHATS[:2], "tools": [None, [{}]]}))
    write_folder(base, "{{ raise_exception('No system role') }}")
    with pytest.raises(ValueError, match="Row 0 does not fit the chat template: No system role"):
        OrtChatModel(base).fit(CHATS)
    onnx.save(linear([[1.0]]), write_folder(base) / "model.onnx")
    with pytest.raises(ValueError, match="a chat model takes 'input_ids'"):
        OrtChatModel(base).fit(CHATS)
