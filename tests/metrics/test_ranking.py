import numpy as np
import pytest
from sklearn import metrics as theirs
from sklearn.metrics.pairwise import cosine_similarity

from ortdata import OrtDataLoader, Trainer, layers
from tests.models import blobs, mlp

WANTED = ["mrr", "recall@1", "recall@4"]


def embedder():
    return Trainer(layers.sequential([layers.Linear(3)], 5, seed=0), "info_nce", threads=1)


def searched(trainer, items, rows):
    """A search of the distinct passages, one distinct query at a time."""
    embeddings, corpus, scores = trainer.predict(items), np.unique(rows[:, 1:]), []
    for query in np.unique(rows[:, 0]):
        found = corpus[np.argsort(-cosine_similarity(embeddings[[query]], embeddings[corpus])[0])]
        hits = np.isin(found, rows[rows[:, 0] == query, 1])
        scores.append([1 / (1 + hits.argmax()), *(hits[:k].sum() / hits.sum() for k in (1, 4))])
    return pytest.approx(dict(zip(WANTED, np.mean(scores, 0), strict=True)))


@pytest.mark.parametrize("width", [2, 3])
def test_passages_rank_among_those_of_all_batches_and_repeats_count_once(width):
    rng, trainer = np.random.RandomState(width), embedder()
    items, rows = rng.normal(size=(40, 5)), rng.randint(40, size=(60, width))
    loader = OrtDataLoader(items[rows], batch_size=16)
    assert trainer.score(loader, WANTED) == searched(trainer, items, rows)


def test_pairs_may_come_as_rows_in_turn_or_as_y():
    rng, trainer = np.random.RandomState(0), embedder()
    items, rows = rng.normal(size=(40, 5)), rng.randint(40, size=(30, 2))
    wanted = searched(trainer, items, rows)
    assert trainer.score([items[rows.ravel()]], WANTED) == wanted
    assert trainer.score((items[rows[:, 0]], trainer.predict(items)[rows[:, 1]]), WANTED) == wanted


def test_embeddings_that_collapse_score_worst():
    trainer, X = embedder(), np.random.RandomState(0).normal(size=(10, 2, 5))
    trainer.set_parameters({"0.weight": np.zeros((5, 3)), "0.bias": [1, 0, 0]})
    assert list(trainer.score([X], WANTED).values()) == pytest.approx([0.1, 0, 0])
    with pytest.raises(ValueError, match="Metrics need a target"):
        trainer.score([X], ["mrr", "accuracy"])


def test_under_another_loss_the_label_ranks_among_the_classes():
    (X, y), trainer = blobs(90), Trainer(mlp(), "cross_entropy")
    scores, w = trainer.predict(X), {"sample_weight": np.random.RandomState(0).uniform(size=90)}
    assert trainer.score((X, y, *w.values()), ["mrr", "recall@2"]) == pytest.approx(
        {
            "mrr": theirs.label_ranking_average_precision_score(np.eye(3)[y], scores, **w),
            "recall@2": theirs.top_k_accuracy_score(y, scores, k=2, **w),
        }
    )
