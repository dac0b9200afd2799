"""The network of a new model: an ensemble of perceptrons, as one batched graph.

Each member embeds every number through a learnt piecewise-linear function, as in TabM (Gorishniy
et al., 2025), and learns a scale for each input, as in RealMLP (Holzmüller et al., 2024). Members
are on the first axis and rows on the last, so that no embedding has to be transposed.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from ortdata._ir import Tensor

PREFIX = "network."
MAX_WIDTH = 200_000
SCALES = [f"{PREFIX}*.scale"]

_BINS, _NUMBER_EMBEDDING, _MAX_EMBEDDED = 48, 4, 256
_MAX_ONE_HOT, _CATEGORY_EMBEDDING = 32, 8
_EMBEDDING_SIZE = 0.5
# A number is bounded, since a network's guesses far beyond its training rows are wild. One that
# has an embedding too counts for less.
_BOUND, _BESIDE_EMBEDDING = 2.5, 0.5
# A scale is stored divided by this, so it learns that much faster than the weights.
_SCALE_GAIN = 8.0
# From this many rows on, members and their hidden widths. More rows leave less to average out.
_SIZES = {
    0: (16, (64, 64)),
    4_000: (8, (64, 64)),
    10_000: (6, (64, 64, 64)),
    80_000: (4, (96, 96, 96)),
    1_000_000: (2, (128, 128, 128)),
}
_MAX_FIRST_WEIGHTS = 2**22

Weights = dict[str, np.ndarray]


class Ensemble:
    """The shape of the network for one table.

    Parameters
    ----------
    sample : array
        Encoded rows: numbers, and then a column for each of `counts`.
    counts : list of int
        How many codes each of those columns has.
    rows : int
        How many rows it is trained on.
    """

    def __init__(self, sample: np.ndarray, counts: Sequence[int], rows: int) -> None:
        self.width = sample.shape[1]
        self._numbers = self.width - len(counts)
        if (spread := self._numbers + sum(counts)) > MAX_WIDTH:
            raise ValueError(
                f"The table gives {spread:,} numbers and categories a row, but the limit is "
                f"{MAX_WIDTH:,}. Leave columns out, or train a model of your own."
            )
        coded = dict(enumerate(counts, self._numbers))
        self._one_hot = {place: n for place, n in coded.items() if n <= _MAX_ONE_HOT}
        self._looked_up = {place: n for place, n in coded.items() if n > _MAX_ONE_HOT}
        # So many numbers are an image or an embedding already.
        binned = range(self._numbers if self._numbers <= _MAX_EMBEDDED else 0)
        edges = {place: _bin_edges(sample[:, place]) for place in binned}
        self._edges = {place: own for place, own in edges.items() if len(own) > 2}
        self._inputs = {
            "plain": self._numbers + sum(self._one_hot.values()),
            "numbers": len(self._edges) * _NUMBER_EMBEDDING,
            "categories": len(self._looked_up) * _CATEGORY_EMBEDDING,
        }
        self._power = (
            np.square(sample[:, : self._numbers], dtype=np.float64).sum(axis=1).mean()
            + len(self._one_hot)
            + (self._inputs["numbers"] + self._inputs["categories"]) * _EMBEDDING_SIZE**2
        )
        members, self._hidden = _SIZES[max(least for least in _SIZES if least <= rows)]
        fitting = _MAX_FIRST_WEIGHTS // (sum(self._inputs.values()) * self._hidden[0])
        self.members = int(np.clip(fitting, 1, members))

    def start(self, first_scores: np.ndarray, seed: int) -> Weights:
        """Weights with which each member gives about these scores for any row."""
        rng, hidden = np.random.RandomState(seed), self._hidden

        def normal(deviation: float, *shape: int) -> np.ndarray:
            return rng.standard_normal((self.members, *shape)) * deviation

        def scale(*shape: int) -> np.ndarray:
            return np.full((self.members, *shape), 1 / _SCALE_GAIN)

        weights = {"plain.scale": scale(1, self._inputs["plain"])} if self._inputs["plain"] else {}
        if count := len(self._edges):
            deviation = _EMBEDDING_SIZE / math.sqrt(_BINS)
            weights["numbers.embedding"] = normal(deviation, count, _NUMBER_EMBEDDING, _BINS)
            weights["numbers.scale"] = scale(count, 1, 1)
        if self._looked_up:
            # Near zero, so that a rare or unseen category says little.
            slots = sum(self._looked_up.values()) + len(self._looked_up)
            weights["categories.embedding"] = normal(0.01, slots, _CATEGORY_EMBEDDING)
            weights["categories.scale"] = scale(len(self._looked_up), 1, 1)
        for kind in filter(self._inputs.get, self._inputs):
            deviation = max(self._power, 1) ** -0.5
            weights[f"{kind}.weight"] = normal(deviation, hidden[0], self._inputs[kind])
        weights["0.bias"] = normal(0.3, hidden[0], 1)
        for layer, (inputs, outputs) in enumerate(pairwise([*hidden, len(first_scores)]), 1):
            is_last = layer == len(hidden)
            gain = 0.1 if is_last else math.sqrt(2)
            weights[f"{layer}.weight"] = normal(gain / math.sqrt(inputs), outputs, inputs)
            weights[f"{layer}.bias"] = np.zeros((self.members, outputs, 1))
        weights[f"{len(hidden)}.bias"] += first_scores[:, None]
        return {PREFIX + name: weight.astype(np.float32) for name, weight in weights.items()}

    def scores(self, features: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        """Of shape (members, rows, scores), for as many members as the weights have."""
        w = {name.removeprefix(PREFIX): weight for name, weight in weights.items()}
        columns = features.transpose(1, 0)
        parts = [self._from_plain(columns, w)] if self._inputs["plain"] else []
        if self._edges:
            parts.append(w["numbers.weight"] @ self._embedded_numbers(columns, w))
        if self._looked_up:
            parts.append(w["categories.weight"] @ self._embedded_categories(columns, w))
        x = sum(parts[1:], parts[0]) + w["0.bias"]
        for layer in range(1, len(self._hidden) + 1):
            x = w[f"{layer}.weight"] @ (x * x.op("Sigmoid")) + w[f"{layer}.bias"]
        return x.transpose(0, 2, 1)

    def _from_plain(self, columns: Tensor, w: Mapping[str, Tensor]) -> Tensor:
        """The scale goes on the weights, so all members share one input and one matmul."""
        parts = []
        if self._numbers:
            bounded = (columns.slice(0, 0, self._numbers) * (1 / _BOUND)).op("Tanh")
            shares = [_BESIDE_EMBEDDING if n in self._edges else 1 for n in range(self._numbers)]
            parts.append(bounded * (np.array(shares)[:, None] * _BOUND))
        if self._one_hot:
            places = [place for place, count in self._one_hot.items() for _ in range(count)]
            codes = np.concatenate([np.arange(count) for count in self._one_hot.values()])
            parts.append(columns.op("Gather", places).equals(codes[:, None]).cast(np.float32))
        weight = w["plain.weight"] * (w["plain.scale"] * _SCALE_GAIN)
        members, hidden, inputs = weight.shape
        product = weight.reshape([members * hidden, inputs]) @ columns.graph.concat(parts, 0)
        return product.reshape([members, hidden, columns.shape[1]])

    def _embedded_numbers(self, columns: Tensor, w: Mapping[str, Tensor]) -> Tensor:
        """Each bin is a ramp from -1 to 1, and an embedding is a weighted sum of ramps."""
        slopes, offsets = np.zeros((2, len(self._edges), _BINS, 1))
        for slope, offset, edges in zip(slopes, offsets, self._edges.values(), strict=True):
            slope[: len(edges) - 1, 0] = 2 / np.diff(edges)
            offset[: len(edges) - 1, 0] = -(edges[1:] + edges[:-1]) / np.diff(edges)
        values = columns.op("Gather", list(self._edges)).unsqueeze(1)
        ramps = (values * slopes + offsets).maximum(-1).minimum(1)
        table = w["numbers.embedding"] * (w["numbers.scale"] * _SCALE_GAIN)
        (members, count, size, _), rows = table.shape, columns.shape[1]
        embedded = table.transpose(1, 0, 2, 3).reshape([count, members * size, _BINS]) @ ramps
        by_member = embedded.reshape([count, members, size * rows]).transpose(1, 0, 2)
        return by_member.reshape([members, count * size, rows])

    def _embedded_categories(self, columns: Tensor, w: Mapping[str, Tensor]) -> Tensor:
        # Each column's first slot is for its code of -1.
        sizes = np.array(list(self._looked_up.values())) + 1
        firsts = (np.cumsum(sizes) - sizes + 1)[:, None]
        slots = columns.op("Gather", list(self._looked_up)).cast(np.int64) + firsts
        found = w["categories.embedding"].op("Gather", slots, axis=1).transpose(0, 1, 3, 2)
        scaled = found * (w["categories.scale"] * _SCALE_GAIN)
        return scaled.reshape([scaled.shape[0], self._inputs["categories"], columns.shape[1]])


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Quantiles, in which no one value takes up more than a bin."""
    # Values that differ in their last bits alone would make a ramp too steep for float32.
    distinct, counts = np.unique(values.astype(np.float64).round(4), return_counts=True)
    if len(distinct) <= _BINS + 1:
        return distinct
    reached = np.cumsum(np.minimum(counts, max(len(values) // _BINS, 1)))
    return np.unique(distinct[reached.searchsorted(np.linspace(0, reached[-1], _BINS + 1))])
