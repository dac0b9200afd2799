"""One table in every kind of file, and from every library, gives the same rows."""

import json
import pickle
import random
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from ortdata.data import Dataset, read_csv, read_table
from ortdata.data._tables import json_lines

FRAME = pd.DataFrame(
    {
        "id": 2**62 + np.arange(100),
        "x": np.arange(100) / 4,
        "tree": ["oak", "café", None, "ash, white"] * 25,
        "sold": np.arange(100) % 3 == 0,
        "at": pd.date_range("2024-01-01", periods=100, freq="7h"),
    }
)


def write(path):
    if ".jsonl" in path.suffixes:
        FRAME.to_json(path, orient="records", lines=True, date_format="iso")
    elif path.suffix == ".feather":
        FRAME.to_feather(path, chunksize=30)
    elif path.suffix == ".parquet":
        FRAME.to_parquet(path, row_group_size=30)
    elif path.suffix == ".zst":
        with pa.output_stream(path) as file:
            file.write(FRAME.to_csv(index=False).encode())
    else:
        FRAME.to_csv(path, index=False)
    return path


COMPRESSED = ["csv.gz", "csv.bz2", "csv.xz", "csv.zst", "csv.zip", "jsonl.gz"]


@pytest.mark.parametrize("suffix", [*COMPRESSED, "jsonl", "feather", "parquet"])
def test_gives_what_the_plain_csv_gives(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_PIECE_BYTES", 1000)
    rows, wanted = read_table(write(tmp_path / f"t.{suffix}")), read_csv(write(tmp_path / "t.csv"))
    assert wanted[:].id.tolist() == FRAME.id.tolist()
    assert rows[[99, 3, 3, 40]] == wanted[[99, 3, 3, 40]]
    assert rows[:].dtype == wanted[:].dtype
    assert rows.cache()[:] == pickle.loads(pickle.dumps(rows))[:] == wanted[:]
    assert read_table(tmp_path / f"t.{suffix}", columns=["X"])[5] == {"X": 1.25}


@pytest.mark.parametrize("suffix", [*COMPRESSED, "feather", "parquet"])
def test_a_file_cut_short_is_refused(suffix, tmp_path):
    path = write(tmp_path / f"t.{suffix}")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=rf"t\.{suffix} cannot be (unpacked|read as)"):
        len(read_table(path))


def test_json_keys_and_types_may_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_PIECE_BYTES", 50)
    early = {"n": 1, "day": "2024-01-01", "kg": "1,5", "gap": np.nan, "at": {"x": 1}, "v": [1, 2]}
    late = {"n": 0.5, "day": "25/12/2024", "gap": 2, "at": {"y": "a"}, "v": [3], "new": True}
    text = "\ufeff" + f"{json.dumps(early)}\r\n\r\n" * 9 + json.dumps(late)
    (tmp_path / "t.jsonl").write_bytes(text.encode())
    rows = read_table(tmp_path / "t.jsonl")[[0, 9]]
    assert rows.day.astype("M8[D]").astype(str).tolist() == ["2024-01-01", "2024-12-25"]
    np.testing.assert_array_equal(
        [rows.n, rows.kg, rows.gap], [[1, 0.5], [1.5, np.nan], [np.nan, 2]]
    )
    assert (rows["at.y"].tolist(), [v.tolist() for v in rows.v]) == (["", "a"], [[1, 2], [3]])
    np.testing.assert_array_equal([rows.new, rows["at.x"]], [[np.nan, 1], [1, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n{"a": "x"}\n', "line 3 cannot .* changed from number to string"),
        ('{"a": 1}\n{"a" 2}\n', "line 2 cannot be read as JSON Lines"),
        # The oldest pyarrow reads it.
        pytest.param(
            '{}\n{"a": -Infinity}', "line 2 .* no -Infinity", marks=pytest.mark.stock_only
        ),
        ('\n{"a": "01/02/2024"}', "line 2, column 'a'.*date_order='dmy'"),
        ('[{"a": 1}]', "Each line needs one object"),
        ('{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "nests past the limit"),
        ("\n", "holds no table"),
    ],
    ids=range(7),
)
def test_bad_json(text, message, tmp_path):
    (tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        len(read_table(tmp_path / "t.jsonl"))


def test_json_text_is_kept(tmp_path):
    columns = {"a": [" yes\n", " NA", "null", None], "b": ["NA"] * 4, "n": ["1", "NA", " 2", None]}
    pd.DataFrame(columns).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    rows = read_table(tmp_path / "t.jsonl")[:]
    assert (rows.a.tolist(), rows.b.tolist()) == ([" yes\n", " NA", "null", ""], ["NA"] * 4)
    np.testing.assert_array_equal(rows.n, [1, np.nan, 2, np.nan])


@pytest.mark.parametrize("piece_bytes", [20, 2**20])
@pytest.mark.parametrize(
    "ids", [[2**53 + 1, 0.5], [2**53 + 1, None], [2**63 + 1, 1], [-(10**25) - 1, 2]], ids=str
)
def test_long_json_ids_keep_their_digits(ids, piece_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_PIECE_BYTES", piece_bytes)
    lines = [json.dumps({"id": x, "in": {"id": x}, "v": [1e300], "s": "a 1"}) for x in ids]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    rows = read_table(tmp_path / "t.jsonl")[:]
    assert rows.id.tolist() == rows["in.id"].tolist() == [str(x or "") for x in ids]
    assert (rows.v.tolist(), rows.s.tolist()) == ([[1e300]] * 2, ["a 1"] * 2)


def test_npy(tmp_path):
    def read(array):
        np.save(tmp_path / "t.npy", array)
        rows = read_table(tmp_path / "t.npy")
        assert rows.cache()[[2, 0]] == rows[[2, 0]]
        return {name: column.tolist() for name, column in rows[[2, 0]].items()}

    matrix = np.arange(6, dtype=">f4").reshape(2, 3).T
    assert read(matrix) == {"column_1": [2, 0], "column_2": [5, 3]}
    assert read(np.arange(6).reshape(3, 1, 2)) == {"column_1": [[[4, 5]], [[0, 1]]]}
    fields = np.array([("a", [1, 2]), ("b", [3, 4]), ("é", [5, 6])], [("s", "U1"), ("v", int, 2)])
    assert read(fields) == {"s": ["é", "a"], "v": [[5, 6], [1, 2]]}
    with pytest.raises(ValueError, match=r"t\.npy cannot be read as"):
        read(np.array([{}] * 3))


@pytest.mark.parametrize("save", [pq.write_table, feather.write_feather, None])
def test_views_and_tensors(save, tmp_path):
    tensors = np.arange(72, dtype=np.float32).reshape(3, 2, 3, 4)
    turned = tensors.transpose(0, 2, 3, 1)
    table = pa.table(
        {
            "s": pa.array(["a", None, "more than twelve bytes"], pa.string_view()),
            "words": pa.array([["a"], [], ["b", "c"]], pa.list_(pa.string_view())),
            "t": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "turned": pa.ExtensionArray.from_storage(
                pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[1, 2, 0]),
                pa.FixedSizeListArray.from_arrays(tensors.ravel(), 24),
            ),
        }
    )
    path = tmp_path / ("t.parquet" if save is pq.write_table else "t.feather")
    if save:
        save(table, path)
    source = read_table(path) if save else Dataset.from_arrays(table)
    for rows in (source[[2, 1]], source.cache()[[2, 1]]):
        assert rows.s.tolist() == ["more than twelve bytes", ""]
        assert [row.tolist() for row in rows.words] == [["b", "c"], []]
        np.testing.assert_array_equal(rows.t, tensors[[2, 1]], strict=True)
        np.testing.assert_array_equal(rows.turned, turned[[2, 1]])


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, pl.DataFrame])
def test_a_table_in_memory_gives_its_columns(make):
    big = 2**62 + 1
    columns = {"id": [big, 1], "x": [0.5, None], "n": [None, 2], "rare": [big, None]}
    columns |= {"tree": ["oak", None], "day": [date(2024, 2, 29), None], "v": [[1, 2], [3, 4]]}
    rows = Dataset.from_arrays(make(columns))[:]
    assert list(rows) == list(columns)
    assert (rows.id.tolist(), rows.rare.tolist()) == ([big, 1], [str(big), ""])
    assert (rows.tree.tolist(), rows.v.tolist()) == (["oak", ""], columns["v"])
    np.testing.assert_array_equal([rows.x, rows.n], [[0.5, np.nan], [np.nan, 2]])
    np.testing.assert_array_equal(rows.day, np.array(["2024-02-29", "NaT"], "M8[us]"))


def test_polars_own_types(tmp_path):
    frame = pl.DataFrame(
        {"c": ["b", "a"], "e": ["x", "y"], "v": [[1, 2]] * 2, "s": [{"t": "u"}] * 2}
    )
    frame = frame.cast({"c": pl.Categorical, "e": pl.Enum(["y", "x"]), "v": pl.Array(pl.Int8, 2)})
    frame.write_ipc(tmp_path / "t.arrow")
    for rows in (Dataset.from_arrays(frame), read_table(tmp_path / "t.arrow")):
        assert rows[1] == {"c": "a", "e": "y", "v": [1, 2], "s.t": "u"}


@pytest.mark.parametrize("suffix", ["jsonl", "feather", "parquet", "csv.gz", "csv.zip"])
def test_a_flipped_bit_gives_rows_or_an_error_that_names_the_file(suffix, tmp_path):
    path, rng = write(tmp_path / f"t.{suffix}"), random.Random(0)
    whole, errors = path.read_bytes(), []
    for _ in range(30):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            read_table(path)[:]
        except ValueError as error:
            errors.append(str(error))
    assert errors
    assert [error for error in errors if path.name not in error or len(error) > 1000] == []


def test_tables_that_the_second_release_pickled_open(tmp_path, monkeypatch):
    """They name their files by relative paths. The first half had been read."""
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("x;y\n0,5;oak\n1,5;elm\n")
    Path("u.csv").write_bytes("title\nX|Y|z\n0,500|oak|-9\nbad\n1,500|elm|é\n".encode("cp1252"))
    frame = pd.DataFrame({"x": [0.5, 1.5], "y": ["oak", "elm"]})
    frame.to_parquet("t.parquet")
    frame.to_parquet("t.bin")
    frame.to_feather("t.feather")
    frame.to_json("t.jsonl", orient="records", lines=True)
    np.save("t.npy", np.array([(0.5, "oak"), (1.5, "elm")], [("x", float), ("y", "U3")]))
    datasets = pickle.loads((Path(__file__).parents[1] / "stored/tables-2.pkl").read_bytes())
    rows = [{"x": 0.5, "y": "oak"}, {"x": 1.5, "y": "elm"}]
    assert [list(dataset) for dataset in datasets] == [rows] * 14
