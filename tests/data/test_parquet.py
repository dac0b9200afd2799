import pickle
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortdata.data import read_csv, read_parquet


@pytest.fixture
def table(tmp_path):
    def write(columns, name="t.parquet"):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=2)
        return tmp_path / name

    return write


def test_gives_what_the_same_csv_gives(tmp_path):
    frame = pd.DataFrame({"x__0": np.arange(50) / 4, "x__1": 0.5, "#note": "a", "y:label": 3})
    frame["tree"] = pd.Categorical(["oak", None] * 25)
    frame["day"] = pd.date_range("2024-01-01", periods=50)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=7)
    rows, expected = read_parquet(tmp_path / "t.parquet"), read_csv(tmp_path / "t.csv")
    assert list(rows[0]) == ["x", "y", "tree", "day"]
    assert rows[[49, 3, 3, 20]] == expected[[49, 3, 3, 20]]
    assert rows.cache(tmp_path / "cache")[:] == pickle.loads(pickle.dumps(rows))[:] == expected[:]


def test_a_null_in_the_last_file_makes_floats_of_the_first(table, tmp_path):
    table({"n": [1, 2, 3], "small": np.ones(3, np.uint8)}, "1.parquet")
    table({"small": np.ones(3, np.uint8), "N": [4, 5, None]}, "2.parquet")
    rows = read_parquet(tmp_path / "*.parquet")
    assert (rows[0].n.dtype, rows[0].small.dtype) == (np.float64, np.uint8)
    np.testing.assert_array_equal(rows[:].n, [1, 2, 3, 4, 5, np.nan])
    table({"n": ["a"], "small": [1]}, "3.parquet")
    with pytest.raises(ValueError, match="'n' is int64 and large_string"):
        len(read_parquet(tmp_path / "*.parquet"))


def test_nested_and_other_types(table):
    columns = {
        "grid": [[[1, 2], [3, 4]]] * 3,
        "ragged": [[1.0], None, [2.0, 3.0]],
        "at": [{"x": 1, "deep": {"name": "a"}}] * 3,
        "price": [Decimal("1.25")] * 3,
        "day": [date(2024, 2, 29), None, None],
    }
    source = read_parquet(table(columns))
    for rows in (source[:], source.cache()[:]):
        assert rows.grid.tolist() == columns["grid"]
        assert [row.tolist() for row in rows.ragged] == [[1], [], [2, 3]]
        assert (rows["at.x"][0], rows["at.deep.name"][0], rows.price[0]) == (1, "a", 1.25)
        assert rows.day.astype("M8[D]").astype(str).tolist() == ["2024-02-29", "NaT", "NaT"]


def test_chosen_columns_stated_types_and_files(table, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    path = table({"Code": [7], "size": ["1.5"], "v": ["a.npy"], "other": ["x"]})
    row = read_parquet(
        path, columns=["code", "size", "v"], types={"code": "text", "size": "number"}
    )[0]
    assert (row.code, row["size"], row.v.tolist(), len(row)) == ("7", 1.5, [0, 1, 2], 3)
    with pytest.raises(ValueError, match="row 1, column 'other': 'x' is not a number"):
        read_parquet(path, types={"other": "number"})[0]


def test_long_ids_keep_their_digits(table, tmp_path):
    big = 2**53 + 1
    columns = {"id": [big, 1], "rare": [big, None], "wide": [10**30 + 1, 1], "small": [1, 2]}
    rows = read_parquet(table({k: pa.array(v, pa.decimal128(38)) for k, v in columns.items()}))[:]
    assert (rows.id.tolist(), rows.rare.tolist()) == ([big, 1], [str(big), ""])
    assert (rows.wide[0], rows.small.dtype) == (str(10**30 + 1), np.float64)
    files = [table({"id": [big]}, "1.parquet"), table({"id": [0.5]}, "2.parquet")]
    assert read_parquet(files)[:].id.tolist() == [str(big), "0.5"]


def test_sparks_timestamps_may_be_far_off(tmp_path):
    days = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2024, 2, 29, 1, 2, 3, 4)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"day": days}), tmp_path / "t.parquet", **options)
    assert read_parquet(tmp_path / "t.parquet")[:].day.tolist() == days


def test_bad_files(table):
    deep = [1]
    for _ in range(17):
        deep = [deep]
    with pytest.raises(ValueError, match="'deep' nests past the limit of 16"):
        read_parquet(table({"deep": deep}))
    path = table({"a": [1]})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"t\.parquet cannot be read as Parquet"):
        read_parquet(path)
