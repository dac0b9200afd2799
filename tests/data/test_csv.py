"""read_csv as a source: types, chunks, nnabla's conventions and the cache."""

import multiprocessing
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ortdata.data import read_csv
from ortdata.data._tables import csv as _csv
from tests import systems


@pytest.fixture
def table(tmp_path):
    def write(text, name="t.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_csv, "_MAX_PIECE_BYTES", 100)


def test_types(table):
    text = "i,f,b,d,t,zip,gap\n1,.5,true,2024-02-29,a,007,1\n-2,1e3,FALSE,,NA,120,\n"
    rows = read_csv(table(text))[:]
    dtypes = ["int64", "float64", "bool", "datetime64[us]", "object", "object", "float64"]
    assert [str(column.dtype) for column in rows.values()] == dtypes
    assert rows.f.tolist() == [0.5, 1000]
    assert rows.b.tolist() == [True, False]
    assert rows.d.astype("M8[D]").astype(str).tolist() == ["2024-02-29", "NaT"]
    assert (rows.t.tolist(), rows.zip.tolist()) == (["a", ""], ["007", "120"])
    np.testing.assert_array_equal(rows.gap, [1, np.nan])


def test_long_integers_lose_no_digit(table):
    big = 2**62 + 1
    rows = read_csv(table(f"a,b,c\n{big},{big},{2**64}\n1,,1\n"))[:]
    assert rows.a.tolist() == [big, 1]
    assert (rows.b[0], rows.c[0]) == (str(big), str(2**64))


@pytest.mark.usefixtures("small_chunks")
def test_the_last_row_decides_the_type_of_the_first(table):
    rows = read_csv(table("a,b,c\n" + "1,2,\n" * 500 + "0.5,,oak\n"))
    for batch in rows.batch(100):
        assert [batch.a.dtype, batch.b.dtype, batch.c.dtype] == [float, float, object]
    assert (len(rows), rows[-1].c) == (501, "oak")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_any_row_can_be_looked_up(tmp_path, encoding, end):
    lines = [f'{n},"é{n}{end}x"' + end * (n % 7 == 0) for n in range(300)]
    (tmp_path / "t.csv").write_bytes(end.join(["n,text", *lines]).encode(encoding))
    rows = read_csv(tmp_path / "t.csv", encoding=encoding)
    order = np.random.default_rng(0).integers(300, size=200)
    assert rows[order].text.tolist() == [f"é{n}{end}x" for n in order]
    assert rows.cache()[:] == rows[:] == pickle.loads(pickle.dumps(rows))[:]


TEXTS = st.text('ab ,;\t"\n\r|é=', max_size=8).map("q{}z".format)
ROWS = st.tuples(st.integers(-(10**12), 10**12), st.floats(), TEXTS)


@given(st.lists(ROWS, min_size=1, max_size=40), st.sampled_from([",.", ";,", "\t.", ";.", "|,"]))
def test_reads_what_pandas_writes(tmp_path_factory, rows, marks):
    frame = pd.DataFrame([(0, 0.25, "oak"), *rows], columns=["n", "x", "text"])
    path = tmp_path_factory.getbasetemp() / "pandas.csv"
    frame.to_csv(path, index=False, sep=marks[0], decimal=marks[1], lineterminator="\r\n")
    for name, column in read_csv(path)[:].items():
        np.testing.assert_array_equal(column, frame[name].to_numpy())


def test_several_files_share_types_but_not_notation(table, tmp_path):
    table("x,Y\n1,a\n2,b\n", "1.csv")
    table("y;x\nc;3,5\n", "2.csv")
    rows = read_csv(tmp_path / "*.csv")
    assert rows[[2, 0]] == {"x": np.array([3.5, 1]), "Y": np.array(["c", "a"], object)}
    assert rows[0].x.dtype == float
    table("x,y,z\n1,a,2\n", "3.csv")
    with pytest.raises(ValueError, match=r"1\.csv has no column 'z'"):
        read_csv(tmp_path / "*.csv")


def test_chosen_columns_keep_the_callers_spelling(table):
    path = table("Unit  Price ,a,a,junk\n2,1,1,1\n3,1,1,2\n4,1,1,oops\n")
    assert read_csv(path, columns=["unit_price"])[:] == {"unit_price": np.array([2, 3, 4])}
    with pytest.raises(ValueError, match="nearest name is 'Unit Price'"):
        read_csv(path, columns=["Unit Prize"])
    with pytest.raises(ValueError, match=r"Columns 2 and 3 .* both named 'a'"):
        read_csv(path)


def test_nnabla_header(table):
    text = "#id,x__1,y:label;cat;dog,x__0,# of rooms,Time: in,Time: out\nfoo,2,0,1.5,3,1,2\n"
    row = read_csv(table(text))[0]
    assert list(row) == ["x", "y", "# of rooms", "Time: in", "Time: out"]
    assert (row.x.tolist(), row.y) == ([1.5, 2], 0)


@pytest.fixture
def pictures(table, tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(3):
        Image.new("RGB", (4, 2), (n, 51, 255)).save(tmp_path / f"in/{n}.png")
        np.save(tmp_path / f"in/{n}.npy", np.arange(n + 1))
    return table("x:image,v\n" + "".join(f"in/{n}.png,in\\{n}.npy\n" for n in range(3)))


def test_cells_that_name_files(pictures, tmp_path):
    rows = read_csv(pictures)[:]
    assert (rows.x.shape, rows.x.dtype) == ((3, 3, 2, 4), np.uint8)
    assert rows.x[2, :, 0, 0].tolist() == [2, 51, 255]
    assert [row.tolist() for row in rows.v] == [[0], [0, 1], [0, 1, 2]]
    np.testing.assert_allclose(read_csv(pictures, normalize=True)[0].x[:, 0, 0], [0, 0.2, 1])
    assert read_csv(pictures, decode=False)[1].x == str(tmp_path / "in/1.png")
    assert read_csv(pictures, types={"x": "text"})[1].x == "in/1.png"


def test_files_are_decoded_on_demand(pictures, tmp_path):
    (tmp_path / "in/1.png").unlink()
    rows = read_csv(pictures)
    assert rows[2].x[0, 0, 0] == 2
    with pytest.raises(
        FileNotFoundError, match=r"line 3, column 'x': there is no file 'in/1\.png'"
    ):
        rows[1]


def test_a_cache_follows_the_images(pictures, tmp_path):
    assert read_csv(pictures).cache(tmp_path / "cache")[1].x[0, 0, 0] == 1
    Image.new("RGB", (4, 2), (9, 9, 9)).save(tmp_path / "in/1.png")
    assert read_csv(pictures).cache(tmp_path / "cache")[1].x[0, 0, 0] == 9


def cached_values(path):
    return read_csv(path).cache(path.parent / "cache")[:].x.tolist()


def test_a_current_cache_saves_the_survey(table, monkeypatch):
    path = table("x\n1\n2\n")
    cached_values(path)
    monkeypatch.delattr(_csv.CsvFile, "_gather")
    assert cached_values(path) == [1, 2]


def test_a_pickle_saves_the_survey_while_the_file_is_unchanged(table, monkeypatch):
    rows = read_csv(table("x;\n1,5;\n2;\n"))
    assert len(rows) == 2
    stored = pickle.dumps(rows)
    with monkeypatch.context() as patch:
        patch.delattr(_csv.CsvFile, "_gather")
        assert pickle.loads(stored)[1] == {"x": 2}
    table("x\nelm\noak\n")
    assert pickle.loads(stored)[1] == {"x": "oak"}


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 8)])
def test_a_damaged_cache_is_built_again(table, tmp_path, damage):
    path = table("x\n1\n2\n")
    cached_values(path)
    damage(next(tmp_path.glob("cache/*/0.values")))
    assert cached_values(path) == [1, 2]


def test_a_value_changed_at_the_same_size_and_time(table):
    path = table("x\n1\n2\n")
    uncached, status = read_csv(path), path.stat()
    assert cached_values(path) == uncached[:].x.tolist() == [1, 2]
    os.utime(table("x\n1\n3\n"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cached_values(path) == uncached[:].x.tolist() == [1, 3]
    table("x\n1\n")
    with pytest.raises(ValueError, match="now has 1 rows, but had 2"):
        uncached[1]


@systems.forks
def test_two_processes_build_one_cache(table, tmp_path):
    path = table("x\n" + "".join(f"{n}\n" for n in range(20_000)))
    context = multiprocessing.get_context("fork")
    start = context.Barrier(2)

    def build():
        start.wait()
        assert cached_values(path) == list(range(20_000))

    children = [context.Process(target=build) for _ in range(2)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert [child.exitcode for child in children] == [0, 0]
    assert len(list(tmp_path.glob("cache/*/manifest.json"))) == 1


def test_limits_and_bad_arguments(table, tmp_path):
    with pytest.raises(ValueError, match="20,001 columns, but the limit is 20,000"):
        read_csv(table(",".join(f"c{n}" for n in range(20_001))))
    with pytest.raises(FileNotFoundError, match="There is no file"):
        read_csv(tmp_path / "none*.csv")
    with pytest.raises(ValueError, match="is not a regular file"):
        read_csv(tmp_path)
    for options in ({"decimal": ";"}, {"encoding": "x"}, {"header": -1}, {"types": {"a": "int"}}):
        with pytest.raises(ValueError, match=r"must be|not known|line numbers"):
            read_csv(table("a\n1\n"), **options)
    assert len(read_csv(table("a,b\n", "[1].csv"))) == 0


def test_a_file_rewritten_during_a_pass(table):
    path = table("a,b\n" + "1.5,x\n" * 2000)

    def rewrite(batch):
        table("a,b\n" + "sold,x\n" * 2000)
        return batch

    rows = read_csv(path).batch(10).map(rewrite)
    with pytest.raises(RuntimeError, match=r"t\.csv changed while it was being read"):
        list(rows)
