import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnxruntime as ort
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortdata import OrtDataLoader
from ortdata.data import Container, Dataset, Splits, interleave
from tests import systems


def numbers(*bounds):
    return Dataset.from_arrays(np.arange(*bounds))


def table(n=10):
    y = np.arange(n)
    return Dataset.from_arrays({"x": {"a": y[:, None] * [1.0, 2.0], "b": -y}, "y": y})


def values(ds):
    return [element.tolist() for element in ds]


@pytest.mark.stock_only
def test_import_is_light():
    heavy = "{'pandas', 'h5py', 'PIL', 'pyarrow', 'sklearn', 'onnx'}"
    program = f"import sys, ortdata.data; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_indexing():
    ds = table()
    assert ds[3] == {"x": {"a": [3.0, 6.0], "b": -3}, "y": 3}
    assert ds[-1].y == 9
    assert ds[8:20].y.tolist() == [8, 9]
    assert ds[::-4].y.tolist() == [9, 5, 1]
    assert ds[np.array([4, -1, 4], np.int8)].x.b.tolist() == [-4, -9, -4]
    assert ds[np.arange(10) > 7].y.tolist() == [8, 9]
    assert ds[5:5].x.a.shape == ds[[]].x.a.shape == (0, 2)
    with pytest.raises(IndexError, match="Index 10 is outside this Dataset of 10"):
        ds[10]
    for index in ("y", 1.5, (1, 2), [[1]], [True, False]):
        with pytest.raises(TypeError, match="An index is"):
            ds[index]


def test_an_index_or_slice_wraps_round_a_repeated_dataset():
    endless = numbers(5).repeat()
    assert (endless[13], endless[-1]) == (3, 4)
    assert endless[3:8].tolist() == numbers(5).repeat(2)[3:8].tolist() == [3, 4, 0, 1, 2]
    assert endless[-2:2].tolist() == [3, 4, 0, 1]
    assert values(endless.batch(3).take(3)) == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]
    assert endless._is_endless
    assert not endless.take(3)._is_endless


@pytest.mark.parametrize(
    "use",
    [
        len,
        lambda ds: ds.shuffle(),
        lambda ds: ds.shuffle(by_file=True),
        lambda ds: ds.cache(),
        lambda ds: ds.split("[:50%]"),
        lambda ds: ds.window(2),
        lambda ds: ds.batch(2).unbatch(),
        lambda ds: ds.concatenate(ds),
        lambda ds: ds.to_loader("y"),
        lambda ds: ds[3:],
        lambda ds: interleave([ds, ds.take(1)]),
    ],
)
def test_what_needs_an_end_refuses_an_endless_dataset(use):
    with pytest.raises((TypeError, ValueError, IndexError), match="for ever"):
        use(table().repeat())


def test_an_empty_dataset():
    empty = numbers(0)
    assert values(empty.window(2).shuffle().batch(3).unbatch().repeat(3)) == []
    with pytest.raises(ValueError, match="no elements"):
        next(iter(empty.repeat()))


STEPS = {
    "take": (lambda ds, k: ds.take(k), lambda xs, k: xs[:k]),
    "skip": (lambda ds, k: ds.skip(k), lambda xs, k: xs[k:]),
    "repeat": (lambda ds, k: ds.repeat(k % 3), lambda xs, k: xs * (k % 3)),
    "shard": (lambda ds, k: ds.shard(k // 2, k), lambda xs, k: xs[k // 2 :: k]),
    "split": (lambda ds, k: ds.split(f"[-{k}:]+[:{k}]"), lambda xs, k: xs[-k:] + xs[:k]),
    "map": (lambda ds, k: ds.map(lambda row: row), lambda xs, k: xs),
    "cache": (lambda ds, k: ds.cache() if ds else ds, lambda xs, k: xs),
    "concatenate": (lambda ds, k: ds.skip(k).concatenate(ds), lambda xs, k: xs[k:] + xs),
    "rebatch": (lambda ds, k: ds.batch(k).unbatch(), lambda xs, k: xs),
    "drop": (
        lambda ds, k: ds.batch(k, True).map(lambda batch: batch).unbatch(),
        lambda xs, k: xs[: len(xs) // k * k],
    ),
    "window": (
        lambda ds, k: ds.window(2, k).unbatch(),
        lambda xs, k: [x for i in range(0, len(xs) - 1, k) for x in xs[i : i + 2]],
    ),
}


@given(
    st.integers(1, 30),
    st.lists(st.tuples(st.sampled_from([*STEPS]), st.integers(1, 7)), max_size=4),
)
def test_any_pipeline_equals_the_same_steps_on_a_list(n, steps):
    ds, expected = numbers(n), list(range(n))
    for name, k in steps:
        ds, expected = STEPS[name][0](ds, k), STEPS[name][1](expected, k)
    assert len(ds) == len(expected)
    assert values(ds) == expected
    assert [x for batch in ds.batch(4) for x in batch] == expected
    assert [
        x for batch in ds.with_ids().shuffle(0, buffer=1).batch(3) for x in batch.id
    ] == expected


def test_sources(tmp_path):
    matrix = np.arange(24).reshape(6, 4)
    np.save(tmp_path / "x.npy", np.asfortranarray(matrix))
    ds = Dataset.from_arrays({"x": tmp_path / "x.npy", "back": matrix[::-1], "y": list("abcdef")})
    assert ds[[4, 1]] == {"x": matrix[[4, 1]], "back": matrix[[1, 4]], "y": ["e", "b"]}
    assert values(Dataset.from_arrays(str(tmp_path / "x.npy"))) == matrix.tolist()
    assert Dataset.from_arrays((matrix, [0, 1, 2, 3, 4, 5]))[2][1] == 2
    frame = pd.DataFrame({"a": [1.5, 2.5], "b": ["u", "v"], "c": [[1], [2, 3]]}, index=[7, 3])
    assert Dataset.from_arrays(frame)[1] == {"a": 2.5, "b": "v", "c": [2, 3]}


@systems.changes_mapped_files
def test_a_file_that_was_cut_short_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5000))
    ds = Dataset.from_arrays(tmp_path / "x.npy")
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"x\.npy cannot be mapped"):
        ds[4999]


def test_bad_sources(tmp_path):
    with pytest.raises(ValueError, match="'a': 2, 'b/c': 3"):
        Dataset.from_arrays({"a": np.ones(2), "b": {"c": np.ones(3)}})
    with pytest.raises(ValueError, match="'a' is a single value"):
        Dataset.from_arrays({"a": 1})
    with pytest.raises(ValueError, match="name of its own"):
        Dataset.from_arrays(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(ValueError, match="masked"):
        Dataset.from_arrays(np.ma.masked_equal([1, -999], -999))
    with pytest.raises(ValueError, match="no arrays"):
        Dataset.from_arrays({})
    with pytest.raises(TypeError, match="from_arrays"):
        Dataset(np.ones(3))


def test_nothing_runs_until_asked_and_a_map_after_batch_runs_once_a_batch():
    calls = []
    ds = numbers(10).map(lambda x: calls.append("row") or x).batch(5)
    ds = ds.map(lambda x: calls.append("batch") or x)
    assert (len(ds), calls) == (2, [])
    assert ds[1].tolist() == [5, 6, 7, 8, 9]
    assert calls == ["row"] * 5 + ["batch"]


def test_what_a_map_may_return():
    def convert(i):
        row = {"v": [i, i], "n": {"text": "a" if i else np.nan}}
        return dict(reversed(row.items())) if i else row

    batch = numbers(2).map(convert).batch(2)[0]
    assert batch.v.tolist() == [[0, 0], [1, 1]]
    assert np.isnan(batch.n.text[0])
    with pytest.raises(TypeError, match="returned None"):
        numbers(2).map(lambda x: None)[0]
    with pytest.raises(ValueError, match=r"\['k0'\] and another \['k1'\]"):
        numbers(2).map(lambda x: {f"k{x}": x})[:]
    with pytest.raises(RuntimeError, match="StopIteration"):
        numbers(2).map(lambda x: next(iter([]))).cache()


def test_shuffle_has_the_loaders_order_in_every_release():
    ds = numbers(8).shuffle(0).batch(8)
    loader = OrtDataLoader(np.arange(8), batch_size=8, seed=0)
    for epoch in range(3):
        expected = np.random.RandomState([0, epoch]).permutation(8).tolist()
        assert values(ds) == [expected] == [batch.ravel().tolist() for batch in loader]


@pytest.mark.parametrize("options", [{}, {"buffer": 9}, {"by_file": True}])
def test_shuffles_are_seeded_complete_and_new_each_epoch(options):
    def epochs(seed, **more):
        ds = numbers(40).shuffle(seed, **options, **more)
        return values(ds), values(ds)

    first, second = epochs(1)
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second != epochs(2)[0]
    assert epochs(1) == (first, second)
    assert epochs(1, reshuffle=False) == (first, first)
    assert epochs(None) != epochs(None)
    assert values(numbers(40).shuffle(1, **options).repeat(2)) == first + second


@pytest.mark.parametrize("ds", [numbers(70_000), numbers(10**5).repeat()])
def test_a_buffer_bounds_how_far_an_element_moves(ds):
    order = ds.shuffle(0, buffer=100)[:70_000]
    assert 50 < np.abs(order - np.arange(70_000)).max() < 100
    assert len(set(order)) == 70_000


def test_shuffle_by_file_keeps_each_file_together():
    files = numbers(5)
    for start in range(5, 30, 5):
        files = files.concatenate(numbers(start, start + 5))
    for ds in (files, files.map(lambda x: x).cache()):
        mixed = ds.shuffle(0, by_file=True)[:].reshape(6, 5)
        kept = ds.shuffle(0, by_file=True, buffer=1)[:].reshape(6, 5)
        assert np.sort(mixed).tolist() == kept.tolist() != mixed.tolist()
        assert (np.diff(kept) == 1).all()
        assert kept[:, 0].tolist() != sorted(kept[:, 0])


def test_random_map_draws_depend_on_seed_epoch_and_index_alone():
    def noisy(seed):
        return numbers(6).random_map(lambda x, rng: np.float64(rng.random()), seed)

    ds = noisy(0)
    picked = ds[[4, 1]].tolist()
    first, second = values(ds), values(ds)
    assert picked == [first[4], first[1]]
    assert first == values(noisy(0))
    assert len({*first, *second, *values(noisy(1))}) == 18


@given(st.integers(0, 200), st.lists(st.integers(0, 1000), max_size=4))
def test_adjacent_splits_are_disjoint_and_complete(n, cuts):
    bounds = ["", *(f"{cut / 10}%" for cut in sorted(cuts)), ""]
    parts = [numbers(n).split(f"[{a}:{b}]") for a, b in pairwise(bounds)]
    assert [x for part in parts for x in values(part)] == list(range(n))


def test_splits():
    splits = Splits(train=numbers(100), test=numbers(100, 105))
    assert list(splits) == ["train", "test"]
    assert values(splits["train[:3%] + test"]) == [0, 1, 2, 100, 101, 102, 103, 104]
    assert values(splits["train[98:]"]) == values(splits["train[-2%:]"]) == [98, 99]
    for text in ("test", "test+train[50:]", "train[:10%]+test[2:]+train[90%:]"):
        rows = splits[text].shuffle(0).with_ids()[:]
        assert rows.id.tolist() == rows.data.tolist()
    with pytest.raises(KeyError, match=r"'val'.*'train', 'test'"):
        splits["val"]


@pytest.mark.parametrize(
    "text", ["", "90%", "[90%]", "[:0.9]", "[:101%]", "[::2]", "[:5]+", "a[:5]"]
)
def test_bad_splits(text):
    with pytest.raises(ValueError, match=r"split|percent"):
        numbers(10).split(text)


def test_a_split_that_would_leak_is_refused():
    shuffled = numbers(20).shuffle(0).map(lambda x: x)
    with pytest.raises(ValueError, match="leak"):
        shuffled.split("[:50%]")
    with pytest.raises(ValueError, match="leak"):
        Splits(train=shuffled)["train[:50%]"]
    fixed = numbers(20).shuffle(reshuffle=False)
    train, test = fixed.split("[:50%]").shuffle(), fixed.split("[50%:]")
    assert not set(values(train) + values(train)) & set(values(test))


def test_ids_follow_rows_through_shuffles_and_groups():
    ds = interleave([numbers(9), numbers(9, 20)]).shuffle(0).batch(3).shuffle(1).with_ids()
    assert all(batch.id.tolist() == batch.data.tolist() for batch in ds)
    with pytest.raises(ValueError, match="another key"):
        table().with_ids("y")[0]
    with pytest.raises(ValueError, match="before that map"):
        numbers(9).batch(3).map(lambda batch: batch[1:]).unbatch().with_ids()[0]


def test_interleave_gives_the_order_in_tf_datas_manual():
    parts = [Dataset.from_arrays([k] * 6) for k in range(1, 6)]
    assert "".join(map(str, interleave(parts, 2, 4))) == "111122221122333344443344555555"
    assert values(interleave([numbers(1), numbers(10, 13), numbers(0)])) == [0, 10, 11, 12]
    endless = interleave([numbers(3).repeat(), numbers(10, 11).repeat()], block_length=2)
    assert endless[:8].tolist() == [0, 1, 10, 10, 2, 0, 10, 10]


@pytest.fixture
def ragged():
    tokens = [np.arange(1, n + 1) for n in (2, 3, 0, 1, 2, 2)]
    return Dataset.from_arrays({"tokens": tokens, "y": np.arange(6)})


def test_unbatch_takes_ragged_elements(ragged):
    rows = ragged.map(lambda row: row.tokens).unbatch()
    assert values(rows) == [1, 2, 1, 2, 3, 1, 1, 2, 1, 2]
    assert rows.with_ids()[:].id.tolist() == [0, 0, 1, 1, 1, 3, 4, 4, 5, 5]
    shuffled = ragged.shuffle(0).map(lambda row: np.full(len(row.tokens), row.y)).unbatch()
    first, second = values(shuffled), values(shuffled)
    assert first != second
    assert sorted(first) == sorted(second) == [0, 0, 1, 1, 1, 3, 4, 4, 5, 5]
    with pytest.raises(ValueError, match="'y' is a single value"):
        len(ragged.unbatch())


def test_unbatch_refuses_a_length_that_changes():
    ds = numbers(9).random_map(lambda x, rng: np.ones(rng.integers(1, 99)), 0).unbatch()
    ds.set_epoch(1)
    with pytest.raises(ValueError, match="one length"):
        ds[0]


def test_padding(ragged):
    first, _, even = ragged.batch(2, pad=-1)
    assert first.tokens.tolist() == [[1, 2, -1], [1, 2, 3]]
    assert first.tokens_mask.tolist() == [[True, True, False], [True, True, True]]
    assert list(even) == list(first) == ["tokens", "y", "tokens_mask"]
    X, _ = ragged.supervised(["tokens", "tokens_mask"], "y").batch(2, pad={"tokens": 0})[1]
    assert X == {"tokens": [[0], [1]], "tokens_mask": [[False], [True]]}
    assert Dataset.from_arrays([[1], [], [2, 3]]).batch(3, pad=0)[0].data.dtype == np.int64
    with pytest.raises(ValueError, match=r"'tokens' differ in shape: \[\(2,\), \(3,\)\].*pad=0"):
        ragged.batch(2)[0]
    with pytest.raises(ValueError, match="cannot hold"):
        ragged.batch(2, pad=np.nan)[0]
    with pytest.raises(ValueError, match="Only the first axis"):
        Dataset.from_arrays([np.ones((1, 2)), np.ones((1, 3))]).batch(2, pad=0)[0]


def test_windows():
    assert values(numbers(7).window(3, 2)) == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    ds = Dataset.from_arrays({"t": np.arange(9), "car": list("aaabccccc")}).window(2, 2, by="car")
    assert ds[:].t.tolist() == [[0, 1], [4, 5], [6, 7]]
    with pytest.raises(ValueError, match="before shuffle"):
        numbers(7).shuffle().window(2)


@pytest.mark.parametrize("place", range(4))
def test_supervised_may_stand_anywhere(place):
    steps = [lambda d: d.shuffle(0), lambda d: d.batch(4), lambda d: d.prefetch()]
    steps.insert(place, lambda d: d.supervised({"net/in": "x/a"}, "y", "x/b"))
    ds = table()
    for step in steps:
        ds = step(ds)
    assert ds._is_batched
    assert not ds.unbatch()._is_batched
    for (X, y, w), expected in zip(ds, table().shuffle(0).batch(4), strict=True):
        assert list(X) == ["net/in"]
        assert Container(x={"a": X["net/in"], "b": w}, y=y) == expected


def test_supervised_names_what_is_wrong():
    with pytest.raises(KeyError, match=r"'label'.*'x/a', 'x/b', 'y'"):
        table().supervised("x", "label")[0]
    with pytest.raises(TypeError, match="dict of arrays"):
        numbers(3).supervised("x", "y")[0]
    with pytest.raises(TypeError, match="x must be a key"):
        table().supervised(0, "y")


def test_to_loader_copies_nothing_that_is_already_whole():
    X, y = np.ones((10, 3)), np.arange(10)
    ds = Dataset.from_arrays({"x": X, "y": y})
    assert np.shares_memory(ds.to_loader("x", "y").X_np, X)
    loader = ds.skip(3).batch(4).to_loader(["x"], "y", batch_size=5, random_iter=False)
    assert [(b["x"].shape, t[0, 0]) for b, t in loader] == [((5, 3), 3), ((2, 3), 8)]


def test_to_device():
    ds = table(5).batch(5).to_device("cpu").supervised("x/a", "y")
    ((X, y),) = ds
    assert isinstance(X, ort.OrtValue)
    assert (X.numpy()[4].tolist(), y.numpy().tolist()) == ([4, 8], [0, 1, 2, 3, 4])
    shares = table(5).batch(4).prefetch().to_device(["cpu"] * 3)
    assert [[s.y.numpy().tolist() for s in b] for b in shares] == [
        [[0, 1], [2], [3]],
        [[4], [], []],
    ]
    swapped = Dataset.from_arrays(np.arange(3, dtype=">f4")).to_device("cpu")
    assert [value.numpy().tolist() for value in swapped] == [0, 1, 2]
    with pytest.raises(TypeError, match="'name' has type"):
        Dataset.from_arrays({"name": ["a"]}).to_device("cpu")[0]
    with pytest.raises(ValueError, match="before to_device"):
        ds.map(print)


def test_cuda_is_used_or_refused():
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        with pytest.raises(RuntimeError, match="CUDA"):
            numbers(3).to_device("cuda")
        return
    batches = list(numbers(6).batch(2).prefetch().to_device("cuda"))
    assert {batch.device_name() for batch in batches} == {"cuda"}
    assert [batch.numpy().tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: ds.batch(0),
        lambda ds: ds.batch(2.0),
        lambda ds: ds.take(-1),
        lambda ds: ds.repeat(-1),
        lambda ds: ds.shard(2, 2),
        lambda ds: ds.shuffle(-1),
        lambda ds: ds.shuffle(buffer=0),
        lambda ds: ds.window(2, 0),
        lambda ds: ds.prefetch(0),
    ],
)
def test_bad_numbers_are_refused_at_once(use):
    with pytest.raises(ValueError, match="but must be"):
        use(numbers(5))


def test_a_pad_that_is_longer_than_any_text():
    words = Dataset.from_arrays({"t": [np.array(["a", "b"]), np.array(["c"])]})
    assert words.batch(2, pad="<pad>")[0].t.tolist() == [["a", "b"], ["c", "<pad>"]]
    with pytest.raises(ValueError, match="cannot hold"):
        Dataset.from_arrays({"t": [[1, 2], [3]]}).batch(2, pad="<pad>")[0]
