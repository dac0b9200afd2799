"""Shards cover the rows, parts stay apart, and the trainer can tell what a Dataset holds."""

import copy
import shutil

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, layers
from ortdata.data import Container, Dataset, interleave, read_hdf5


def numbers(n=40):
    return Dataset.from_arrays(np.arange(n))


def flat(*passes):
    return [int(row) for batches in passes for batch in batches for row in np.ravel(batch)]


SHUFFLES = [
    lambda ds: ds.shuffle(),
    lambda ds: ds.shuffle(buffer=9),
    lambda ds: ds.shuffle(by_file=True, buffer=5),
    lambda ds: ds.shuffle().random_map(lambda x, rng: x).batch(3).shuffle(),
    lambda ds: ds.take(10).shuffle(1).concatenate(ds.skip(10).shuffle()),
    lambda ds: copy.deepcopy(ds.shuffle().repeat(1)),
]


@pytest.mark.parametrize(
    "shard",
    [
        *(lambda i, shuffle=shuffle: shuffle(numbers()).shard(i, 3) for shuffle in SHUFFLES),
        lambda i: OrtDataLoader(np.arange(40), batch_size=7, shard=(i, 3)),
        lambda i: OrtDataLoader(np.arange(40), None, None, 7, "cpu", "batches", shard=(i, 3)),
    ],
)
def test_shards_with_no_seed_cover_every_row_in_a_new_order(shard):
    shards = [shard(i) for i in range(3)]
    first, second = flat(*shards), flat(*shards)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(40))


def test_a_given_seed_outlasts_sharding():
    ds = numbers().shuffle().random_map(lambda x, rng: x, 77).shuffle(99)
    assert ds.shard(0, 2).state_dict()["seeds"][1:] == [77, 99]


def test_a_frozen_order_with_no_seed_is_not_sharded(tmp_path):
    shuffled = numbers().shuffle()
    for ds in (numbers().shuffle(reshuffle=False), shuffled.cache(), shuffled.cache(tmp_path)):
        with pytest.raises(ValueError, match=r"overlap\. Give shuffle a seed"):
            ds.batch(2).shard(0, 2)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("cut", [Dataset.take, Dataset.skip, lambda ds, n: ds.split(f"[:{n}]")])
def test_a_reshuffled_dataset_is_not_cut(shuffle, cut):
    with pytest.raises(ValueError, match=r"would leak.*reshuffle=False"):
        cut(shuffle(numbers()), 8)


def test_cuts_that_cannot_leak():
    for ds in (numbers().shuffle(0, reshuffle=False), numbers().shuffle(0).cache()):
        held_out, rest = ds.take(8), ds.skip(8).shuffle(1)
        assert set(flat(held_out, held_out)).isdisjoint(flat(rest, rest))
    assert len(numbers().shuffle(0).skip(0).take(99)) == 40
    sample = numbers().shuffle(0).repeat().take(8)
    assert set(flat(sample)) != set(flat(sample))


def by_pairs(epoch):
    return np.arange(40).reshape(-1, 2)[np.random.default_rng(epoch).permutation(20)].ravel()


@pytest.mark.parametrize(
    ("data", "splits"),
    [
        (OrtDataLoader(np.ones(40)), True),
        (OrtDataLoader(np.ones(40), order=lambda epoch: np.roll(by_pairs(epoch), 1)), True),
        (OrtDataLoader(np.ones(40), order=by_pairs), False),
        (OrtDataLoader(np.ones(40), random_iter="batches"), False),
        (numbers().shuffle(0).batch(8).map(np.negative), True),
        (numbers().shuffle(0, buffer=3).repeat().batch(8), True),
        (numbers().shuffle(0, reshuffle=False).batch(8).cache(), True),
        (numbers().shard(0, 2).batch(8), True),
        (numbers().batch(8).shuffle(0), False),
        (numbers().batch(2).shuffle(0).unbatch().batch(8), False),
        (Dataset.from_arrays(np.ones((20, 2))).shuffle(0).unbatch().batch(8), False),
        (numbers().shuffle(0).batch(4).map(lambda batch: batch.repeat(2)), False),
        (interleave([numbers(), numbers()]).batch(8), False),
        (interleave([numbers().shuffle(0), numbers().shuffle(0)]).batch(8), False),
        (interleave([numbers().shuffle(0), numbers().shuffle(1)]).batch(8), True),
    ],
)
def test_whether_batches_split_pairs(data, splits):
    state = data.state_dict()
    assert (data._splits_pairs(), data.state_dict()) == (splits, state)


def test_the_source_checksum_follows_the_content_alone(tmp_path):
    def checksums(y, folder):
        folder.mkdir()
        np.save(folder / "y.npy", y)
        Container(y=y).to_hdf5(folder / "y.h5")
        given = Dataset.from_arrays({"y": y, "name": [folder.parent] * len(y)})
        datasets = [
            given.shuffle().map(dict),
            Dataset.from_arrays([y[:1], y[1:]]).cache(),
            Dataset.from_arrays(y).cache(folder / "cache"),
            Dataset.from_arrays(folder / "y.npy"),
            numbers().concatenate(read_hdf5(folder / "y.h5")),
        ]
        found = np.array([ds._source_checksum() for ds in datasets])
        # Windows removes no file that is mapped.
        datasets.clear()
        shutil.rmtree(folder)
        return found

    y = np.arange(5000)
    first = checksums(y, tmp_path / "a")
    assert (first == checksums(y, tmp_path / "b")).all()
    assert (first != checksums(np.where(y == 1234, 0, y), tmp_path / "a")).all()


def test_the_source_checksum_that_checkpoints_hold_never_changes():
    assert (
        Dataset.from_arrays({"x": np.arange(3.0), "t": ["a", "b", "c"]})._source_checksum()
        == 3053119345
    )


@pytest.mark.parametrize("seed", [0, None])
def test_a_shard_of_a_reshuffled_dataset_is_no_held_out_set(seed):
    rows = Dataset.from_arrays((np.ones((12, 1)), np.ones((12, 1))))

    def fit(training, validation):
        trainer = Trainer(layers.sequential([layers.Linear(1)], 1))
        return trainer.fit(training.batch(3), validation=validation.batch(3))

    shuffled = rows.shuffle(seed)
    with pytest.raises(ValueError, match="rows would leak"):
        fit(shuffled.shard(0, 3).concatenate(shuffled.shard(1, 3)), shuffled.shard(2, 3))
    fixed = rows.shuffle(0, reshuffle=False)
    assert fit(fixed.shard(0, 2).shuffle(seed), fixed.shard(1, 2))["val_loss"]
    # One process's share of two parts.
    assert fit(*(part.shuffle(seed).shard(1, 2) for part in (rows.take(6), rows.skip(6))))["loss"]
