import gc
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from ortdata.data import Container, Dataset, read_hdf5
from tests import systems

STORED = Path(__file__).parents[1] / "stored" / "cache_v1"


def numbers(n=6):
    return Dataset.from_arrays(np.arange(n))


def values(ds):
    return [element.tolist() for element in ds]


def entries(folder):
    return sorted(path for path in folder.iterdir() if path.is_dir())


def every_kind():
    return Container(
        x={"image": np.arange(12, dtype=np.float32).reshape(3, 2, 2), "flag": np.arange(3) > 0},
        tokens=[np.array([1, 2], np.int16), np.array([], np.int16), np.array([3], np.int16)],
        name=np.array(["é", "", "a\nb"]),
        cell=np.array(["=1", None, b"\x00"], object),
        words=[np.array(["a"]), np.array(["b", "long"]), np.array(["c"])],
        day=np.array(["2020-01-01", "2021-02-03", "1999-12-31"], "M8[D]"),
    )


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else None


def test_every_kind_of_column_comes_back(folder):
    ds = Dataset.from_arrays(every_kind()).cache(folder)
    assert ds[[2, 0, 1]] == every_kind()[[2, 0, 1]]
    assert ds[:].dtype == every_kind().dtype


def test_a_cache_from_the_first_release_opens():
    ds = Dataset.from_cache(STORED)
    assert ds[:] == every_kind()[1:]
    assert ds.with_ids()[:].id.tolist() == [1, 2]


def records():
    fields = [("name", object), ("age", "i2"), ("marks", object), ("at", "f4", 2)]
    return np.array([("é", 3, np.arange(2), [1, 2]), (b"oak", 4, np.arange(3), [3, 4])], fields)


def assert_records(found):
    assert found.dtype == records().dtype
    assert (found["name"].tolist(), found["age"].tolist()) == (["é", b"oak"], [3, 4])
    assert [marks.tolist() for marks in found["marks"]] == [[0, 1], [0, 1, 2]]
    assert found["at"].tolist() == [[1, 2], [3, 4]]


def test_a_cache_of_version_2_opens():
    rows = Dataset.from_cache(STORED.with_name("cache_v2"))[:]
    assert_records(rows.pop("records"))
    assert rows == every_kind()[1:]


@pytest.mark.parametrize("group", [lambda ds: ds, lambda ds: ds.repeat(2).batch(3)])
def test_records_with_text_are_stored_as_text(group, tmp_path):
    cached = group(Dataset.from_arrays(records())).cache(tmp_path)
    assert_records((cached.unbatch() if cached._is_batched else cached)[:2])
    assert any(b"oak" in file.read_bytes() for file in entries(tmp_path)[0].iterdir())


def test_records_that_the_first_release_stored_as_addresses_are_refused(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "copy") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["columns"][0] = {"dtype": [["name", "|O"], ["x", "<f8"]], "shape": []}
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="addresses of texts"):
        Dataset.from_cache(tmp_path / "copy")


def test_any_flipped_bit_is_noticed_or_harmless(tmp_path):
    rng, source, refusals = random.Random(0), Dataset.from_arrays(every_kind()), 0
    source.cache(tmp_path)
    data = [file for file in entries(tmp_path)[0].iterdir() if file.name != "manifest.json"]
    for file in [*data, *[data[0].with_name("manifest.json")] * 12, tmp_path / "latest"]:
        content, status = bytearray(file.read_bytes()), file.stat()
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        file.write_bytes(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            assert Dataset.from_cache(tmp_path)[:] == every_kind()
        except ValueError:
            refusals += 1
        assert source.cache(tmp_path)[:] == every_kind()
    assert refusals >= len(data) + 10


def test_a_worker_checks_only_a_cache_that_has_been_touched(tmp_path, monkeypatch):
    message = pickle.dumps(numbers().cache(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr("ortdata.data._caching.disk_format._file_checksum")
        assert pickle.loads(message)[5] == 5
    (file := entries(tmp_path)[0] / "0.values").write_bytes(bytes(48))
    os.utime(file, (0, 0))
    with pytest.raises(ValueError, match=r"0\.values has changed"):
        pickle.loads(message)


def test_noise_repeats_only_with_the_cache_after_it(folder):
    def noisy(ds):
        return ds.random_map(lambda x, rng: np.float64(x + rng.random()), 0)

    pipelines = noisy(numbers()), noisy(numbers().cache(folder)), noisy(numbers()).cache(folder)
    assert [values(ds) == values(ds) for ds in pipelines] == [False, False, True]


@pytest.mark.parametrize(
    "finish",
    [
        lambda ds, folder: ds,
        lambda ds, folder: ds.cache(folder),
        lambda ds, folder: ds.batch(2, pad=0).cache(folder),
        lambda ds, folder: ds.cache(folder).batch(2, pad=0).unbatch(),
    ],
)
def test_an_edit_in_place_does_not_reach_the_next_epoch(finish, folder):
    data = {"x": np.ones((3, 2)), "ragged": [np.ones(n) for n in (1, 1, 2)]}
    ds = finish(Dataset.from_arrays(data), folder)
    for _ in range(2):
        for element in ds:
            assert element.x.all()
            assert element.ragged.any()
            element.x[...] = element.ragged[...] = 0


def test_batches_and_tuples_survive_alone(tmp_path):
    data = {"x": np.arange(5.0), "y": np.arange(5)}
    Dataset.from_arrays(data).supervised(["x"], "y").batch(2).cache(tmp_path / "a")
    ds = Dataset.from_cache((tmp_path / "a").rename(tmp_path / "b"))
    assert ds._is_batched
    assert [(X.x.tolist(), y.tolist()) for X, y in ds][1:] == [([2, 3], [2, 3]), ([4], [4])]
    assert ds.unbatch()[4][1] == 4


@pytest.mark.parametrize("cells", [[0, 1, 0.5], [np.nan, "a", "b"], ["a", "b", 1], [[], [1], []]])
def test_a_type_that_widens_in_a_later_chunk(cells, folder):
    ds = numbers(3).map(lambda i: cells[i]).cache(folder)
    np.testing.assert_equal([np.asarray(cell).tolist() for cell in ds], cells)


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    "make",
    [
        lambda k: numbers().map(times(k)),
        lambda k: numbers().random_map(lambda x, rng: rng.random(1), k),
        lambda k: numbers().shuffle(k),
        lambda k: numbers().shuffle(k, reshuffle=False),
        lambda k: numbers().shard(k, 4),
        lambda k: numbers().split(f"[{k}:]"),
        lambda k: numbers().batch(k).map(np.sum),
        lambda k: numbers().window(k),
        lambda k: numbers().repeat(k),
        lambda k: numbers().map(times(k)).cache(),
        lambda k: Dataset.from_arrays(np.arange(6) * k),
    ],
)
def test_the_key_changes_with_the_pipeline_and_only_then(make, tmp_path):
    for k, n_entries in [(2, 1), (2, 1), (3, 2)]:
        assert values(make(k).cache(tmp_path)) == values(make(k))
        assert len(entries(tmp_path)) == n_entries
    assert values(Dataset.from_cache(tmp_path)) == values(make(3))


def test_a_function_that_reads_the_environment_or_a_file_gives_fresh_values(tmp_path, monkeypatch):
    offsets, state = tmp_path / "offsets.npy", threading.local()

    def cached():
        ds = numbers(300).map(lambda x: x * int(os.environ["K"]) + np.load(offsets)[x] + state.more)
        return ds.cache(tmp_path / "cache")

    found = []
    for k, offset, state.more in [(2, 0, 0), (3, 0, 0), (3, 1, 0), (3, 1, 5), (3, 1, 5)]:
        monkeypatch.setenv("K", str(k))
        np.save(offsets, np.where(np.arange(300) == 137, offset, 0))
        found.append(cached())
    assert [ds[137] for ds in found] == [274, 411, 412, 417, 417]
    assert len(entries(tmp_path / "cache")) == 4


def test_a_name_stands_for_the_functions_but_not_for_the_source(tmp_path):
    def cached(n, factor, name, **options):
        return numbers(n).map(times(factor)).cache(tmp_path, name=name, **options)

    assert [cached(3, factor, name)[-1] for factor, name in [(2, "a"), (9, "a"), (3, "b")]] == [
        4,
        4,
        6,
    ]
    assert cached(4, 5, "a")[-1] == 15
    for factor in (6, 7):
        later = cached(3, factor, "a", overwrite=True).skip(1).cache(tmp_path)
        assert later[-1] == 2 * factor


def test_an_hdf5_file_whose_rows_lie_in_another(tmp_path):
    with h5py.File(tmp_path / "front.h5", "w") as file:
        file["x"] = h5py.ExternalLink(tmp_path / "back.h5", "x")
    for last in (1, 2):
        Container(x=[0, last]).to_hdf5(tmp_path / "back.h5")
        assert read_hdf5(tmp_path / "front.h5").cache(tmp_path / "cache")[1].x == last


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5000))
    return tmp_path / "x.npy"


MAPPED = [pytest.param(f"{k}.values", marks=systems.changes_mapped_files) for k in (0, 1)]


@pytest.mark.parametrize("name", [*MAPPED, "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 40)])
def test_a_damaged_cache_is_built_again(npy, tmp_path, name, damage):
    folder = tmp_path / "cache"
    earlier = Dataset.from_arrays(npy).cache(folder)
    for reopen in (lambda: earlier, lambda: Dataset.from_arrays(npy).cache(folder)):
        damage(folder / (folder / "latest").read_text() / name)
        with pytest.raises(ValueError, match="cannot be opened"):
            Dataset.from_cache(folder)
        assert reopen()[:].tolist() == list(range(5000))


@systems.changes_mapped_files
@pytest.mark.parametrize("cached", [False, True])
def test_a_file_cut_short_during_a_pass(cached, npy, tmp_path):
    rows = Dataset.from_arrays(npy)
    batches = iter((rows.cache(tmp_path) if cached else rows).batch(2000))
    next(batches)
    os.truncate(entries(tmp_path)[0] / "0.values" if cached else npy, 200)
    with pytest.raises(ValueError, match="holds 200 bytes"):
        next(batches)


def test_a_source_that_is_written_through_a_memory_map(npy, tmp_path, monkeypatch):
    folder, mapped = tmp_path / "cache", np.load(npy, mmap_mode="r+")
    for mapped[7] in (-1, -2):
        assert Dataset.from_arrays(npy).cache(folder)[7] == mapped[7]
    monkeypatch.delattr("ortdata.data._caching.disk_format.write")
    ds = Dataset.from_arrays(npy).cache(folder)
    if not systems.IS_WINDOWS:
        npy.unlink()
    assert (ds[7], len(entries(folder))) == (-2, 1)


def test_a_cache_that_is_in_use_is_overwritten_and_leaves_nothing_behind(tmp_path):
    def cached(factor, **options):
        return numbers().map(times(factor)).cache(tmp_path, name="a", **options)

    earlier = cached(2)
    assert (cached(3, overwrite=True)[1], cached(4)[1], earlier[1]) == (3, 3, 3)
    del earlier
    gc.collect()
    assert (cached(5)[1], Dataset.from_cache(tmp_path)[1], len(entries(tmp_path))) == (3, 3, 1)


def test_a_failed_build_leaves_no_cache(tmp_path):
    with pytest.raises(ZeroDivisionError):
        numbers().map(lambda x: 1 // (4 - int(x))).cache(tmp_path)
    with pytest.raises(TypeError, match="'a'"):
        numbers().map(lambda x: {"a": object()}).cache(tmp_path)
    assert entries(tmp_path) == []
    with pytest.raises(FileNotFoundError, match="holds no cache"):
        Dataset.from_cache(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    manifest = shutil.copytree(STORED, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        Dataset.from_cache(tmp_path / "copy")


def test_of_several_processes_one_builds_even_after_a_kill(tmp_path):
    program = """
import os, time
from ortdata.data import Dataset
def slow(x):
    if x == 2 and os.getenv("DIE"):
        os._exit(9)
    time.sleep(0.05)
    with open("calls", "a") as calls:
        calls.write("." * (str(x) in {"0", "1", "2", "3", "4"}))
    return x * 2
print(Dataset.from_arrays(range(5)).map(slow).cache("cache", name="doubled")[:])
"""

    def start(**env):
        env = os.environ | env | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", program]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE)

    assert start(DIE="1").communicate()[0] == b""
    processes = [start(PYTHONHASHSEED=str(seed)) for seed in range(3)]
    assert [process.communicate()[0].strip() for process in processes] == [b"[0 2 4 6 8]"] * 3
    assert (tmp_path / "calls").read_text() == "." * (2 + 5)
    assert len(entries(tmp_path / "cache")) == 1


def test_building_holds_only_a_few_chunks(tmp_path):
    tracemalloc.start()
    ds = numbers(400).map(lambda x: np.full(2**15, x)).cache(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ds[399][-1] == 399
    assert peak < 400 * 2**18 / 2
