import numpy as np
import pytest
import torch
from torch.nn import functional

from ortdata import losses
from tests.losses.test_sequence_losses import assert_matches


@pytest.mark.parametrize("items", [2, 3])
def test_info_nce_takes_no_text_that_fits_a_query_for_its_negative(items):
    rng = np.random.RandomState(items)
    ids = rng.randint(7, size=(8, items))
    pairs, others = {(row[0], row[1]) for row in ids}, ids[:, 1:].T.ravel()
    fits = [[other == query or (query, other) in pairs for other in others] for query in ids[:, 0]]
    hidden = torch.tensor(np.array(fits) & ~np.eye(8, len(others), dtype=bool))
    assert hidden.sum() > 8

    def theirs(z):
        z = functional.normalize(z, dim=2)
        scores = z[:, 0] @ z[:, 1:].transpose(0, 1).flatten(0, 1).T / 0.3
        return functional.cross_entropy(scores.masked_fill(hidden, -torch.inf), torch.arange(8))

    assert_matches(losses.InfoNCE(0.3), theirs, rng.normal(size=(8, items, 4)), ids)
