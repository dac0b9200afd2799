import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortdata import OrtDataLoader
from ortdata.loader import _order
from ortdata.loader._order import permutation
from tests.loader.probes import ITERATORS, MODES, ids

LAST_BATCH = ("short", "drop", "overlap")
options = st.fixed_dictionaries(
    {
        "batch_size": st.integers(-1, 12),
        "random_iter": st.sampled_from(MODES),
        "last_batch": st.sampled_from(LAST_BATCH),
        "seed": st.integers(0, 2**70),
    }
)


def numbered(n, **settings):
    return OrtDataLoader(np.arange(n), **settings)


def flat(batches):
    return [row for batch in batches for row in batch]


def reunited(loaders):
    return [flat(shares) for shares in zip(*map(ids, loaders), strict=True)]


def test_the_order_is_the_same_in_every_release_and_on_every_device(device):
    loader = numbered(10, batch_size=4, seed=7, device=device)
    assert [ids(loader), ids(loader)] == [
        [[0, 1, 5, 7], [6, 9, 4, 3], [2, 8]],
        [[9, 8, 5, 6], [2, 3, 7, 0], [1, 4]],
    ]
    assert ids(numbered(9, batch_size=2, seed=7, random_iter="batches", device=device)) == [
        [6, 7],
        [2, 3],
        [4, 5],
        [0, 1],
        [8],
    ]
    assert permutation(6, 2**40, 3).tolist() == [4, 2, 3, 1, 0, 5]
    assert permutation(2**21, 7, 1)[:: 2**19].tolist() == [2074379, 10648, 1912148, 337016]
    large = permutation(2**21 + 1, 7, 1)
    assert large[:: 2**19].tolist() == [712774, 542050, 1152598, 834808, 843972]
    assert np.array_equal(np.sort(large), np.arange(2**21 + 1))


def test_dealing_makes_every_order_equally_likely(monkeypatch):
    monkeypatch.setattr(_order, "_SHUFFLED_WHOLE", 0)
    monkeypatch.setattr(_order, "_PILES", 2)
    monkeypatch.setattr(_order, "_DEALT_AT_ONCE", 2)
    _, counts = np.unique([permutation(3, 0, k) for k in range(600)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert ((counts - 100) ** 2 / 100).sum() < 20.5  # Chi-squared, five degrees, p = 0.001.


def test_no_two_pairs_of_seed_and_epoch_share_an_order():
    pairs = list(itertools.product([0, 1, 2, 2**32, 2**32 + 1], repeat=2))
    assert len({tuple(permutation(30, *pair)) for pair in pairs}) == len(pairs)


def test_a_seed_is_drawn_once_without_numpys_global_state():
    before = np.random.get_state()
    first, second = numbered(50), numbered(50)
    rows = ids(first)
    first.set_epoch(0)
    assert ids(first) == rows != ids(second)
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("iterator", ITERATORS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("last_batch", "sizes", "distinct"),
    [("short", [5] * 20 + [1], 101), ("drop", [5] * 20, 100), ("overlap", [5] * 21, 101)],
)
def test_last_batch(last_batch, sizes, distinct, mode, iterator, device):
    loader = numbered(101, batch_size=5, last_batch=last_batch, random_iter=mode, device=device)
    batches = ids(loader, iterator)
    assert [len(batch) for batch in batches] == sizes
    assert (len(loader), loader.n_batches, len(set(flat(batches)))) == (101, len(sizes), distinct)


@pytest.mark.parametrize("last_batch", LAST_BATCH)
@pytest.mark.parametrize("batch_size", [-1, 0, 7, 8])
def test_one_batch_of_everything(batch_size, last_batch):
    loader = numbered(7, batch_size=batch_size, last_batch=last_batch, random_iter=False)
    assert ids(loader) == [list(range(7))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch_size", [3, 20_000])
def test_every_row_comes_once_across_many_blocks(mode, batch_size):
    rows = np.concatenate(list(numbered(50_000, batch_size=batch_size, random_iter=mode)))
    assert np.array_equal(np.sort(rows), np.arange(50_000))


@pytest.mark.parametrize("iterator", ITERATORS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("n", "sizes"), [(11, [3, 3, 3, 2]), (2, [1, 1, 0, 0, 0])])
def test_shards_are_not_padded(n, sizes, mode, iterator, device):
    shards = [(index, len(sizes)) for index in range(len(sizes))]
    options = {"seed": 0, "random_iter": mode, "device": device}
    passes = [ids(numbered(n, shard=shard, **options), iterator) for shard in shards]
    assert [len(share) for (share,) in passes] == sizes
    assert sorted(flat(flat(passes))) == list(range(n))


@given(st.integers(1, 40), options, st.integers(1, 6))
def test_global_batches_do_not_depend_on_the_shards(n, settings, count):
    shards = [numbered(n, shard=(index, count), **settings) for index in range(count)]
    assert reunited(shards) == ids(numbered(n, **settings))


@pytest.mark.parametrize("count", [3, 1])
def test_a_run_goes_on_with_another_number_of_shards(count):
    whole = ids(numbered(48, batch_size=12, seed=3))
    pair = [numbered(48, batch_size=12, seed=3, shard=(index, 2)) for index in range(2)]
    assert flat(next(iter(shard)) for shard in pair) == whole[0]
    shards = [numbered(48, batch_size=12, shard=(index, count)) for index in range(count)]
    for shard in shards:
        shard.load_state_dict(pair[1].state_dict())
    assert reunited(shards) == whole[1:]


@given(st.integers(1, 40), options, st.integers(0, 50))
def test_a_resumed_loader_goes_on_as_an_unbroken_one(n, settings, stop):
    unbroken, stopped = numbered(n, **settings), numbered(n, **settings)
    stop %= 2 * unbroken.n_batches
    expected = ids(unbroken) + ids(unbroken) + ids(unbroken)
    head = itertools.islice(itertools.chain(stopped, stopped), stop)
    seen = [batch.tolist() for batch in head]
    resumed = numbered(n, **settings | {"seed": None})
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    while len(seen) < len(expected):
        seen += ids(resumed)
    assert seen == expected


def test_only_the_next_pass_resumes():
    loader = numbered(6, batch_size=2, random_iter=False)
    next(iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert next(iter(loader)).tolist() == [2, 3]
    assert next(iter(loader)).tolist() == [0, 1]
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert next(iter(loader)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 7}, "rows=7, but this loader has rows=6"),
        ({"batch_size": 3}, "batch_size=3"),
        ({"random_iter": "batches"}, "random_iter='batches'"),
        ({"last_batch": "drop"}, "last_batch='drop'"),
        ({"version": 2}, "Upgrade ortdata"),
        ({"batch": 3}, "has only 3"),
        ({"epoch": -1}, "at least 0"),
        ({"seed": "1"}, "must be an integer"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    loader = numbered(6, batch_size=2)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state | {"seed": 5, "epoch": 9} | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("state", [None, {}, {"version": 1}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(ValueError, match="must be a loader's state_dict"):
        numbered(6).load_state_dict(state)


def test_the_epoch_advances_as_its_last_batch_is_handed_out():
    loader = numbered(4, batch_size=2)
    positions = [(loader.state_dict()["epoch"], loader.state_dict()["batch"]) for _ in loader]
    assert positions == [(0, 1), (1, 0)]


def test_iterators_have_their_own_cursors_and_advance_the_epoch_once():
    loader = numbered(9, batch_size=2)
    first, second = iter(loader), iter(loader)
    np.testing.assert_equal(list(first), list(second))
    assert loader.state_dict()["epoch"] == 1


def test_an_old_iterator_does_not_undo_set_epoch():
    loader = numbered(9, batch_size=2)
    old = iter(loader)
    loader.set_epoch(5)
    list(old)
    assert loader.state_dict()["epoch"] == 5


def test_order_replaces_the_shuffle_and_is_asked_once_an_epoch(device):
    asked = []

    def order(epoch):
        asked.append(epoch)
        return [2, 2, 0, 1, 0][: 3 + 2 * epoch]

    loader = numbered(3, batch_size=2, order=order, device=device)
    assert ids(loader) == [[2, 2], [0]]
    assert (loader.n_batches, loader.n_batches) == (3, 3)
    assert ids(loader) == [[2, 2], [0, 1], [0]]
    assert asked == [0, 1]


@pytest.mark.parametrize("indices", [[0, 3], [-1], [0.5], [True], [], [[0]], None])
def test_a_bad_order_is_refused(indices):
    with pytest.raises(ValueError, match=r"order\(0\) gave"):
        iter(numbered(3, order=lambda epoch: indices))


def test_blocks_advance_nothing_and_plain_ones_hold_each_row_as_stored():
    loader = numbered(7, batch_size=4, last_batch="drop", shard=(1, 2), order=lambda _: [6] * 8)
    state = loader.state_dict()

    def rows(blocks):
        return [X[start : start + n].tolist() for (X,), starts, n in blocks for start in starts]

    assert rows(loader._plain_blocks()) == [[2, 3], [6]]
    assert loader.state_dict() == state


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 2.5),
        ("batch_size", None),
        ("random_iter", "rows"),
        ("last_batch", "pad"),
        ("seed", -1),
        ("seed", 1.5),
        ("shard", (2, 2)),
        ("shard", (-1, 2)),
        ("shard", (0, 1.5)),
        ("shard", 3),
        ("order", [0, 1]),
        ("device", "tpu"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} is"):
        numbered(3, **{name: value})
