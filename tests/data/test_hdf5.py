import shutil
import signal
import sys
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest

from ortdata.data import Container, read_hdf5
from ortdata.data._sources import hdf5_drafts
from tests import systems
from tests.loader.probes import python


def rows(start, stop):
    y = np.arange(start, stop)
    image = np.repeat(y, 6).reshape(-1, 2, 3).astype(np.float32)
    return Container(y=y, x={"name": np.array([f"é{i}" for i in y]), "image": image})


@pytest.fixture
def path(tmp_path):
    rows(0, 10).to_hdf5(tmp_path / "rows.h5")
    return tmp_path / "rows.h5"


def test_round_trip_keeps_order_and_is_plain_hdf5(path):
    loaded = Container.from_hdf5(path)
    assert loaded == rows(0, 10)
    assert [chain for chain, _ in loaded.flat()] == ["y", "x/name", "x/image"]
    assert Container.from_hdf5(path, slice(3, 7)) == rows(3, 7)
    with h5py.File(path) as file:
        assert file["x/image"][4, 1, 2] == 4


def test_writing_at_a_row_overwrites_and_grows(path):
    rows(50, 54).to_hdf5(path, at=8)
    rows(90, 91).to_hdf5(path, at="end")
    assert Container.from_hdf5(path) == Container.concat([rows(0, 8), rows(50, 54), rows(90, 91)])


def test_size(tmp_path):
    for _ in range(2):
        Container(a=np.ones((5, 3), "f4"), b=np.ones(5, "i2")).to_hdf5(tmp_path / "a.h5", at="end")
    assert Container.hdf5_size(tmp_path / "a.h5") == (10, 10 * (12 + 2))


@pytest.mark.parametrize(
    ("change", "at", "message"),
    [
        ({}, 11, "gap"),
        ({}, -1, "row number"),
        ({"z": np.ones(2)}, "end", "has the keys"),
        ({"x/image": np.ones((2, 3, 2))}, "end", "do not fit"),
        ({"y": np.array([0.5, 1])}, 0, "do not fit"),
        ({"y": [np.ones(1), np.ones(2)]}, None, "differ in shape"),
        ({"y": np.array([None, 1])}, None, "numbers and text"),
    ],
)
def test_a_refused_write_leaves_the_file_whole(path, change, at, message):
    new = rows(20, 22)
    new.update(change)
    with pytest.raises((ValueError, TypeError), match=message):
        new.to_hdf5(path, at=at)
    assert Container.from_hdf5(path) == rows(0, 10)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("max_bytes", [1, 300, 10**6])
def test_shuffling_a_file_equals_shuffling_in_memory(path, max_bytes):
    Container.shuffle_hdf5(path, 5, max_bytes=max_bytes)
    assert Container.from_hdf5(path) == rows(0, 10).shuffle(5) != rows(0, 10)


def test_a_file_from_elsewhere_is_read_and_keeps_its_metadata(tmp_path):
    path = tmp_path / "other.h5"
    with h5py.File(path, "w") as file:
        file.attrs["source"], file["rate"] = "lab", 50
        file.create_dataset("y", data=np.arange(6, dtype=">i4"), compression="gzip")
        file["label"] = np.array([b"a", b"b", b"c", b"d", b"e", b"f"])
        tokens = file.create_dataset("tokens", (6,), h5py.vlen_dtype("i8"))
        for row in range(6):
            tokens[row] = [row] * (1 + row // 4)
    Container.shuffle_hdf5(path, 0, max_bytes=120)
    with read_hdf5(path) as ds:
        assert [row.y for row in ds] == np.random.RandomState(0).permutation(6).tolist()
        assert all(row.label == "abcdef"[row.y] and row.tokens[-1] == row.y for row in ds)
    with h5py.File(path) as file:
        assert (file.attrs["source"], file["rate"][()], file["y"].compression) == (
            "lab",
            50,
            "gzip",
        )
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(6)
    with pytest.raises(ValueError, match="cannot grow past 6 rows"):
        Container(y=np.arange(2)).to_hdf5(path, at="end")


def test_shuffle_holds_a_bounded_part_of_the_file(tmp_path):
    Container(x=np.ones((2000, 1000))).to_hdf5(tmp_path / "a.h5")
    tracemalloc.start()
    Container.shuffle_hdf5(tmp_path / "a.h5", max_bytes=2**20)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * 2**20


def test_a_kill_during_a_shuffle_leaves_the_file_as_it_was(path):
    program = f"""
import os, h5py
from ortdata.data import Container
write, calls = h5py.Dataset.write_direct, []
def dying(self, *args, **options):
    write(self, *args, **options)
    self.file.flush()
    calls.append(1)
    if len(calls) == 4:
        os._exit(9)
h5py.Dataset.write_direct = dying
Container.shuffle_hdf5({str(path)!r}, 1, max_bytes=200)
"""
    assert python(program).returncode == 9
    assert Container.from_hdf5(path) == rows(0, 10)


def test_any_indices_near_or_far(tmp_path):
    data = rows(0, 3000)
    data.to_hdf5(tmp_path / "a.h5")
    with read_hdf5(tmp_path / "a.h5") as ds:
        for indices in ([2999, 0, 0], [7, 5, 5, 9], [3, 4]):
            assert ds[indices] == data[indices]


def test_a_dataset_follows_its_file(path):
    ds = read_hdf5(path)
    assert ds[:] == rows(0, 10)
    if systems.IS_WINDOWS:
        with pytest.raises(PermissionError, match="close that first"):
            Container.shuffle_hdf5(path, 1)
        assert ds[:] == rows(0, 10)
        ds.close()
    Container.shuffle_hdf5(path, 1)
    assert ds[:] == rows(0, 10).shuffle(1)
    ds.close()
    rows(0, 1).to_hdf5(path, at="end")
    with pytest.raises(ValueError, match="now has 11 rows, but had 10"):
        ds[0]


def test_bad_files_are_named(tmp_path):
    (tmp_path / "text.h5").write_text("x,y")
    with pytest.raises(OSError, match=r"text\.h5 cannot be opened as HDF5"):
        read_hdf5(tmp_path / "text.h5")
    with h5py.File(tmp_path / "uneven.h5", "w") as file:
        file["a"], file["b"] = np.ones(2), np.ones(3)
    with pytest.raises(ValueError, match="'a': 2, 'b': 3"):
        read_hdf5(tmp_path / "uneven.h5")


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"\.\[hdf5\]"):
        read_hdf5(path)


def test_an_append_that_fails_midway_adds_no_row(path, monkeypatch):
    write = h5py.Dataset.__setitem__

    def fill_the_disk(dataset, index, values):
        if dataset.name == "/x/name":
            raise OSError("No space left on device")
        write(dataset, index, values)

    monkeypatch.setattr(h5py.Dataset, "__setitem__", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        rows(10, 12).to_hdf5(path, at="end")
    assert Container.from_hdf5(path).y.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("name", ["a\0b"], "null character"), ("image", np.full((1, 2, 3), 1e300), "do not fit")],
)
def test_a_value_that_the_file_cannot_hold(path, key, value, message):
    row = rows(10, 11)
    row["x"][key] = value
    with pytest.raises(ValueError, match=message):
        row.to_hdf5(path, at=0)
    assert Container.from_hdf5(path).y.tolist() == list(range(10))


FULL_DISK = """
import errno, resource, sys
from pathlib import Path
from tests.data.test_hdf5 import Container, rows

path, more, failures = Path(sys.argv[1]), rows(0, 6000), 0
more.to_hdf5(path)
before, unlimited = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
changes = [
    lambda: more.to_hdf5(path, at="end"),
    lambda: rows(1, 9000).to_hdf5(path, at=0),
    lambda: rows(1, 9000).to_hdf5(path),
    lambda: Container(y=more.y[::-1], x=more.x).to_hdf5(path, at=0),
    lambda: Container.shuffle_hdf5(path, 0),
]
for limit, count in ((100, 5), (len(before) // 2, 5), (len(before), 3), (len(before) + 50_000, 3)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
    for change in changes[:count]:
        try:
            change()
        except OSError as error:
            failures += error.errno == errno.EFBIG
        assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
changes[0]()
print(failures, Container.from_hdf5(path) == Container.concat([more, more]))
"""


@systems.limits_file_sizes
def test_a_write_that_finds_no_room_changes_no_byte(path):
    done = python(FULL_DISK, path)
    assert (done.returncode, done.stdout.split()) == (0, ["16", "True"]), done.stderr


def test_a_file_that_is_being_read_is_not_changed(path):
    with read_hdf5(path) as ds:
        assert ds[0].y == 0
        with pytest.raises(OSError, match=r"rows\.h5 cannot be written.*open"):
            rows(10, 12).to_hdf5(path, at="end")


def test_a_compound_dataset_with_text_is_cached(tmp_path):
    dtype = np.dtype([("name", h5py.string_dtype()), ("age", "i4")])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["people"] = np.array([("Ann", 3), ("Zoë", 4)], dtype)
    read_hdf5(tmp_path / "a.h5").cache(tmp_path / "cache")
    program = "from ortdata.data import Dataset; print(Dataset.from_cache(sys.argv[1])[1].people)"
    assert python(program, tmp_path / "cache").stdout.strip() == str(("Zoë".encode(), 4))


def test_groups_nest_to_a_limit(tmp_path):
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["g/" * 200 + "x"] = [7]
    assert read_hdf5(tmp_path / "deep.h5")[0]["g/" * 200 + "x"] == 7
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["g/" * 2000 + "x"] = [7]
    with pytest.raises(ValueError, match="past the limit of 200"):
        read_hdf5(tmp_path / "deep.h5")


KILLED = """
import itertools, os, signal
from pathlib import Path
from tests.data.test_hdf5 import Container, rows
from ortdata.data._sources import hdf5_drafts

hdf5_drafts._SMALLEST_SPARE, path, outcomes = 0, Path(sys.argv[1]), set()
old, new = rows(0, 12), rows(0, 3000)
for point in itertools.count():
    rows(0, 10).to_hdf5(path)
    if not os.fork():
        for n in (10, 11):
            rows(n, n + 1).to_hdf5(path, at="end")
        more, calls = new[12:], itertools.count()
        def watch(frame, event, function):
            if event == "c_return" and function.__name__ in CHANGES and next(calls) == 3 * point:
                os.kill(os.getpid(), signal.SIGKILL)
        CHANGES = {"write", "truncate", "rename", "replace", "link", "unlink", "fsync"}
        sys.setprofile(watch)
        more.to_hdf5(path, at="end")
        os._exit(0)
    status = os.wait()[1]
    outcomes.add([old, new].index(Container.from_hdf5(path)))
    if not status:
        print(point > 5, *sorted(outcomes))
        break
"""


@systems.forks
def test_a_kill_at_any_write_leaves_the_old_rows_or_the_new(path):
    done = python(KILLED, path)
    assert done.stdout.split() == ["True", "0", "1"], done.stderr


def test_ctrl_c_inside_a_write_leaves_the_old_rows(path, monkeypatch):
    """HDF5 would crash if the write raised."""
    write, raised = hdf5_drafts.DraftFile.write, []

    def interrupted(file, data):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raised.append(True)
        return write(file, data)

    monkeypatch.setattr(hdf5_drafts.DraftFile, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    for change in (partial(rows(10, 12).to_hdf5, at="end"), Container.shuffle_hdf5):
        with pytest.raises(KeyboardInterrupt):
            change(path)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (raised, Container.from_hdf5(path)) == ([], rows(0, 10))


def test_many_edits_copy_the_file_only_when_another_program_has_touched_it(path, monkeypatch):
    copies, copy = [], shutil.copyfile
    monkeypatch.setattr(hdf5_drafts, "_SMALLEST_SPARE", 0)
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copy(*paths)))
    rng, wanted = np.random.default_rng(0), rows(0, 10)
    for turn in range(20):
        at, more = int(rng.integers(wanted.n_rows + 1)), rows(turn, turn + rng.integers(1, 900))
        more.to_hdf5(path, at=at)
        wanted = Container.concat([wanted[:at], more, wanted[at + more.n_rows :]])
        if turn == 9:
            with h5py.File(path, "r+") as file:
                file.attrs["note"] = "kept"
        if turn == 14:
            backup = path.with_name("backup.h5")
            backup.hardlink_to(path)
            backed_up = wanted
        assert Container.from_hdf5(path) == wanted
    with h5py.File(path) as file:
        assert file.attrs["note"] == "kept"
    assert Container.from_hdf5(backup) == backed_up
    assert len(copies) <= 5


def test_no_spare_copy_outlives_the_process(tmp_path):
    program = """
import numpy as np
from ortdata.data import Container
for _ in range(4):
    Container(x=np.ones((2, 2**17))).to_hdf5(sys.argv[1], at="end")
"""
    assert python(program, tmp_path / "a.h5").returncode == 0
    assert [file.name for file in tmp_path.iterdir()] == ["a.h5"]
    assert Container.hdf5_size(tmp_path / "a.h5")[0] == 8
