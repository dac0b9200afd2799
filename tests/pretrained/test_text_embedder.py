import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import normalize

import ortdata
from tests.pretrained.encoders import config_of, encoder, pairs, served, texts, write_folder

Embedder = partial(ortdata.OrtTextEmbedder, learning_rate=0.02, threads=1)
X, Y = texts(12)
ANSWERS = [("ball", "soup"), ("goal", "rice"), ("team", "salt"), ("drum", "a"), ("song", "the")]
POOLINGS = {
    "mean_tokens": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1)[:, None],
    "cls_token": lambda states, mask: states[:, 0],
    "lasttoken": lambda states, mask: states[np.arange(len(mask)), mask.sum(1) - 1],
}


def modules(*names):
    return {"modules.json": [{"type": f"sentence_transformers.models.{name}"} for name in names]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("base"))


def test_it_learns_and_its_folder_gives_the_tokens_states(base, tmp_path):
    embedder = Embedder(base, epochs=30)
    assert embedder.score(ANSWERS) < 0.7
    assert embedder.fit(pd.DataFrame(ANSWERS)).score(ANSWERS) == 1
    embedder.save(tmp_path)
    wanted = embedder.transform(X)
    found = normalize(POOLINGS["mean_tokens"](*served(tmp_path, X)))
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    np.testing.assert_allclose(Embedder(tmp_path).transform(X), wanted, atol=1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(embedder)).transform(X), wanted)
    assert [x["path"] for x in config_of(tmp_path, "modules.json")] == [
        "",
        "1_Pooling",
        "2_Normalize",
    ]


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_prompts_and_case_are_the_folders(tmp_path, mode):
    prompts = {"prompts": {"query": "ask ", "passage": "tell "}, "default_prompt_name": "query"}
    files = modules("Transformer", "Pooling") | {
        "1_Pooling/config.json": {f"pooling_mode_{each}": each == mode for each in POOLINGS},
        "config_sentence_transformers.json": prompts,
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
    }
    embedder = Embedder(write_folder(tmp_path / "base", files=files), epochs=1).fit(pairs(8))
    embedder.save(tmp_path / "tuned")
    for name, prompt in [(None, "ask "), ("document", "tell ")]:
        wanted = POOLINGS[mode](*served(tmp_path / "tuned", [prompt + text for text in X]))
        found = embedder.transform([text.upper() for text in X], name)
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def first_loss(base, rows):
    return Embedder(base, epochs=1).fit(rows).history_["loss"][0]


def test_duplicates_are_no_negatives_and_hard_negatives_are(base):
    assert first_loss(base, [("ball", "soup"), ("goal", "soup")]) == 0
    assert first_loss(base, [("ball", "soup"), ("ball", "rice")]) == 0
    assert first_loss(base, [("ball", "soup"), ("soup", "ball")]) == 0
    query, passage, wrong = Embedder(base).transform(row := ["ball", "soup", "the ball"])
    wanted = np.logaddexp(0, (query @ wrong - query @ passage) / 0.05)
    assert first_loss(base, [row]) == pytest.approx(wanted, rel=1e-4)


def test_a_query_is_held_out_with_all_its_passages(base):
    rows = [(query, passage) for query, _ in ANSWERS for _, passage in ANSWERS[:4]]
    assert Embedder(base, epochs=1, test_fraction=0.35).fit(rows).n_test_rows_ == 4


def test_an_embedder_that_was_never_fitted_is_not_saved(base, tmp_path):
    (embedder := Embedder(base)).transform(X)
    with pytest.raises(NotFittedError, match="has finished no fit"):
        embedder.save(tmp_path)


def test_it_validates_and_cross_validates(base):
    embedder = Embedder(base, epochs=30).fit(ANSWERS, validation=ANSWERS)
    assert embedder.history_["val_mrr"][0] < embedder.score(ANSWERS) == 1
    assert cross_val_score(Embedder(base, epochs=30), ANSWERS * 2, cv=2).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.fit(X), r"Row 0 has 1 text\(s\), but X must hold \(query, passage\) pairs"),
        (lambda x: x.fit([("a", "a"), ("a", "")]), "Row 1 has an empty text"),
        (lambda x: x.fit(ANSWERS[:1]), "X has one pair"),
        (lambda x: x.fit(X, X), "takes no y"),
        (lambda x: x.set_params(batch_size=1).fit(ANSWERS), "batch_size is 1"),
        (lambda x: x.transform(ANSWERS), "must hold single texts"),
        (lambda x: x.transform(X, "title"), "prompt_name is 'title'"),
    ],
)
def test_bad_input_is_named(base, call, message):
    with pytest.raises(ValueError, match=message):
        call(Embedder(base))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"files": modules("Transformer", "Pooling", "Dense")}, "has a 'Dense' module"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode": "max"}}}, "pools by 'max'"),
        ({"model": encoder(logits=2)}, "gives logits"),
    ],
)
def test_a_model_that_would_embed_otherwise_elsewhere_is_refused(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        Embedder(write_folder(tmp_path, **contents)).transform(X)
