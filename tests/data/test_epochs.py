import json
import pickle
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from ortdata.data import Dataset


def numbers(n=10):
    return Dataset.from_arrays(np.arange(n))


def add_noise(x, rng):
    return x + rng.random()


def values(elements):
    return [element.tolist() for element in elements]


def test_the_epoch_advances_with_the_last_element():
    ds = numbers().shuffle(0).batch(4)
    first = next(iter(ds))
    assert (ds.epoch, ds.position) == (0, 1)
    again = iter(ds)
    assert next(again).tolist() == first.tolist()
    assert [(ds.epoch, ds.position) for _ in again] == [(0, 2), (1, 0)]
    assert ds[0].tolist() != first.tolist()
    ds.set_epoch(0)
    assert ds[0].tolist() == first.tolist()


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 4])
def test_resume_is_exact_even_with_drawn_seeds(stop, prefetch):
    def make():
        ds = numbers(14).shuffle().random_map(add_noise)
        ds = ds.batch(3).unbatch().batch(4)
        return ds.prefetch(3) if prefetch else ds

    ds, resumed = make(), make()
    list(ds), list(resumed)
    running = iter(ds)
    list(islice(running, stop))
    resumed.load_state_dict(json.loads(json.dumps(ds.state_dict())))
    assert resumed.state_dict() == ds.state_dict()
    if stop < 4:
        assert values(resumed) == values(running)
    assert values(resumed) == values(ds)
    assert resumed.epoch == 3


def test_only_the_next_pass_resumes():
    ds = numbers()
    ds.load_state_dict(ds.state_dict() | {"position": 7})
    assert [next(iter(ds)), next(iter(ds))] == [7, 0]


def test_an_endless_dataset_resumes():
    ds, resumed = (numbers().shuffle().repeat().batch(3) for _ in range(2))
    running = iter(ds)
    list(islice(running, 11))
    resumed.load_state_dict(ds.state_dict())
    assert values(islice(resumed, 9)) == values(islice(running, 9))


def test_one_shards_state_resumes_another():
    first, second = (numbers(5).shuffle(0).shard(index, 2) for index in range(2))
    expected = second[:].tolist()
    running = iter(first)
    for done in (1, 2):
        next(running)
        second.load_state_dict(first.state_dict())
        assert (values(second), second.epoch) == (expected[done:], 1)


@pytest.mark.parametrize(
    "other", [numbers(11).shuffle(0).batch(4), numbers().shuffle(0).batch(5), numbers().batch(4)]
)
def test_another_pipelines_state_is_refused(other):
    with pytest.raises(ValueError, match=r"rows\(10\)\.shuffle\(\)\.batch\(4\)"):
        other.load_state_dict(numbers().shuffle(0).batch(4).state_dict())


def test_a_state_cannot_move_rows_across_a_split():
    one, other = (numbers().shuffle(reshuffle=False).split("[:80%]") for _ in range(2))
    with pytest.raises(ValueError, match="seed="):
        other.load_state_dict(one.state_dict())


def test_foreign_states_are_refused():
    with pytest.raises(ValueError, match="not a Dataset's"):
        numbers().load_state_dict({"version": 1, "seed": 0})
    with pytest.raises(ValueError, match="Upgrade ortdata"):
        numbers().load_state_dict({"version": 2})


def test_callbacks_run_on_the_callers_thread_around_each_epoch():
    log = []
    ds = numbers(2).on_epoch_begin(lambda epoch: log.append(f"begin {epoch}")).prefetch()
    ds.on_epoch_end(lambda epoch: log.append(f"end {epoch} {threading.current_thread().name}"))
    for x in ds:
        log.append(x)
    log.extend(islice(ds, 2))
    assert values(ds._peek()) == [0, 1]
    assert ds.epoch == 2
    next(iter(ds))
    name = threading.current_thread().name
    assert log == ["begin 0", 0, 1, f"end 0 {name}", "begin 1", 0, 1, f"end 1 {name}", "begin 2"]


def test_a_pickle_keeps_the_seeds_and_the_epoch():
    ds = numbers().shuffle().random_map(add_noise).prefetch()
    list(ds)
    assert values(pickle.loads(pickle.dumps(ds))) == values(ds)


def test_the_orders_of_past_epochs_are_not_all_kept(monkeypatch):
    monkeypatch.setattr("ortdata.data._stage._TABLE_BYTES", 2**18)
    ds = numbers(100_000).shuffle(0)
    tracemalloc.start()
    for epoch in range(5):
        ds.set_epoch(epoch)
        ds[0]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * 100_000
