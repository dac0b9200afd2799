"""Metrics of retrieval, which equal those of sentence-transformers' evaluator."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np

from ortdata._options import check_number
from ortdata.metrics._base import Arrays, Metric, ScoredBatch
from ortdata.metrics._metrics import label_ranks, weighted_mean

_SCORES_AT_ONCE = 2**22


class _Ranking(Metric):
    """Scores where each query's passages rank among all passages, or a label among the classes."""

    needs_target = False

    def collect(self, batch: ScoredBatch) -> Arrays:
        if not batch.is_contrastive:
            logits, labels, weights = batch.labelled
            return label_ranks(logits, labels), weights
        embeddings, weights = batch.prediction, batch.sample_weight
        rows = embeddings.shape[:-1]
        if batch.target.size and len(rows) == 2:
            return embeddings.copy(), batch.target.copy(), weights
        are_items = all(isinstance(x, np.ndarray) and x.shape[: len(rows)] == rows for x in batch.X)
        keys = _keys(rows, *(batch.X if are_items else [embeddings]))
        if batch.target.size:
            partners = batch.target.reshape(embeddings.shape)
            embeddings = np.stack([embeddings, partners], 1)
            return embeddings, np.stack([keys, _keys(rows, partners)], 1), weights
        if len(rows) == 1:
            return embeddings.reshape(-1, 2, embeddings.shape[1]), keys.reshape(-1, 2), weights[::2]
        return embeddings.copy(), keys, weights

    def result(self, *collected: Any) -> float:
        if len(collected) == 2:
            ranks, weights = collected
            queries = np.arange(len(ranks))
        else:
            queries, ranks, weights = _retrieved(*collected)
        counts = np.bincount(queries)
        return weighted_mean(self._by_query(queries, ranks), np.bincount(queries, weights) / counts)

    def _by_query(self, queries: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class MRR(_Ranking):
    """The mean of 1 / rank of each query's best passage. By name: ``"mrr"``.

    Under InfoNCE, passages are ranked by cosine similarity among all those of the data, with the
    hard negatives. A query or a passage that several rows hold counts once. Under any other loss
    it is the label's rank among the classes.
    """

    def _by_query(self, queries: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        best = np.zeros(queries.max() + 1)
        np.maximum.at(best, queries, 1 / ranks)
        return best


@dataclass(frozen=True)
class Recall(_Ranking):
    """The share of a query's passages in the first `k`, as `MRR` ranks. By name: ``"recall@10"``.

    Parameters
    ----------
    k : int
        Any number serves in the name too, as in ``"recall@1"``.
    """

    k: int = 10

    def __post_init__(self) -> None:
        check_number("k", self.k, 1, whole=True)

    @property
    def name(self) -> str:
        return f"recall@{self.k}"

    def _by_query(self, queries: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return np.bincount(queries, ranks <= self.k) / np.bincount(queries)


def _keys(shape: tuple[int, ...], *arrays: np.ndarray) -> np.ndarray:
    """A number for each item of these first axes, which equal items share."""
    items = (b"".join(np.asarray(x[at]).tobytes() for x in arrays) for at in np.ndindex(shape))
    digests = b"".join(blake2b(item, digest_size=8).digest() for item in items)
    return np.frombuffer(digests, np.uint64).reshape(shape)


def _retrieved(embeddings: np.ndarray, keys: np.ndarray, weights: np.ndarray) -> Arrays:
    """The query's index, the passage's rank and the weight, for each distinct pair."""
    unit = embeddings / np.linalg.norm(embeddings, axis=2, keepdims=True).clip(1e-12)
    passages, first = np.unique(keys[:, 1:], return_index=True)
    corpus = unit[:, 1:].reshape(-1, unit.shape[2])[first]
    pairs = np.unique(keys[:, :2], axis=0, return_index=True)[1]
    ranks = []
    for rows in np.array_split(pairs, 1 + len(pairs) * len(corpus) // _SCORES_AT_ONCE):
        scores = unit[rows, 0] @ corpus.T
        own = np.take_along_axis(scores, np.searchsorted(passages, keys[rows, 1:2]), 1)
        # A tie counts against the model, so that one whose embeddings collapse scores worst.
        ranks.append((~(scores < own)).sum(axis=1))
    return np.unique(keys[pairs, 0], return_inverse=True)[1], np.concatenate(ranks), weights[pairs]
