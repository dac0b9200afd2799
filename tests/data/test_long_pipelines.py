"""Pipelines that a loop has built, and split strings that nobody should have written."""

import copy
import pickle
import random

import numpy as np
import pytest

from ortdata.data import Dataset, Splits


def numbers(*bounds):
    return Dataset.from_arrays(np.arange(*bounds))


def plus_one(x):
    return x + 1


CHAINS = {
    "concatenate": (lambda ds, n: ds.concatenate(numbers(n + 3, n + 4)), range(1003)),
    "prepend": (lambda ds, n: numbers(-n - 1, -n).concatenate(ds), range(-1000, 3)),
    "map": (lambda ds, n: ds.map(plus_one), range(1000, 1003)),
    "mixed": (
        lambda ds, n: (
            [ds.concatenate(ds).take(3), ds.map(plus_one), ds.repeat(1)][n % 3]
            if n < 9
            else [ds.skip(0), ds.map(plus_one), ds.repeat(1), ds.concatenate(numbers(0))][n % 4]
        ),
        range(251, 254),
    ),
}


@pytest.mark.parametrize(("grow", "wanted"), CHAINS.values(), ids=CHAINS)
def test_a_thousand_steps(grow, wanted, tmp_path):
    ds = numbers(3)
    for n in range(1000):
        ds = grow(ds, n)
    with ds:
        assert (len(ds), list(ds), ds[:].tolist()) == (len(wanted), [*wanted], [*wanted])
        assert ds.with_ids()[-1].id == len(wanted) - 1
        assert ds.cache(tmp_path)[-1] == pickle.loads(pickle.dumps(ds))[-1] == wanted[-1]


def test_a_long_random_pipeline_resumes():
    def pipeline():
        ds = numbers(9)
        for n in range(500):
            ds = ds.skip(0) if n % 100 else ds.shuffle()
        return ds

    first, second = pipeline(), copy.deepcopy(pipeline())
    second.load_state_dict(first.state_dict())
    assert second[:].tolist() == first[:].tolist()


def test_a_state_names_concatenations_as_the_first_release_did():
    ds = numbers(1).concatenate(numbers(2)).concatenate(numbers(3).concatenate(numbers(4)))
    assert ds.state_dict()["pipeline"] == "((rows(1) + rows(2)) + (rows(3) + rows(4)))"


@pytest.mark.timeout(20)
def test_any_split_string_gives_rows_or_a_short_error():
    rng, splits, found = random.Random(0), Splits(a=numbers(10), b=numbers(10, 15)), 0
    odd = ["[", "]", ":", "+", "%", "-", ".", "_", "a", "\n", "\u0663", "9" * 5000, " " * 50_000]
    for _ in range(500):
        start, stop = rng.randrange(-12, 12), rng.randrange(-12, 12)
        tokens = ["a", "[", str(start), ":", str(stop), "]", "+", "b"]
        assert splits["".join(tokens)][:].tolist() == [*range(10)[start:stop], *range(10, 15)]
        for _ in range(rng.randrange(1, 4)):
            tokens.insert(rng.randrange(len(tokens)), rng.choice(odd))
        try:
            assert set(splits["".join(tokens)].take(30)) <= set(range(15))
            found, message = found + 1, ""
        except (ValueError, KeyError) as error:
            message = str(error)
        assert len(message) < 400
        assert not message or "split" in message or "percent" in message
    assert found > 20
