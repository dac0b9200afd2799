"""What training recorded of a column settles how its cells are read, in a file or in memory."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from ortdata.data import Dataset, Reading, TableOptions, TableSource, read_column


@pytest.fixture(params=["memory", "csv", "jsonl", "parquet"])
def read(request, tmp_path):
    def read(cells, reading=None, **options):
        cells, path = cells.split("|"), tmp_path / f"t.{request.param}"
        if request.param == "memory":
            return read_column(cells, "a", reading, TableOptions(**options))
        frame = pd.DataFrame({"a": cells, "b": "x"})
        frame.to_csv(tmp_path / "t.csv", index=False)
        frame.to_parquet(tmp_path / "t.parquet")
        frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
        given = TableOptions(["a"], {"a": reading} if reading else {}, **options)
        source = TableSource([path], given, tell=lambda note: None)
        return Dataset(source)[:].a, source.table.readings["a"]

    return read


def trained_on(cells, **options):
    """The record, after a round trip through JSON."""
    _, reading = read_column(cells.split("|"), "a", None, TableOptions(**options))
    return Reading(**json.loads(json.dumps(reading._asdict())))


@pytest.mark.parametrize(
    ("training", "options", "given", "wanted"),
    [
        ("1|2", {"decimal": ","}, "3.500", [3500]),
        ("1.200,5|2", {}, "3.500", [3500]),
        ("1,5", {}, "3,500", [3.5]),
        ("1,200.5", {}, "3,500", [3500]),
        ("1,5", {}, "3.500|0.5", [3.5, 0.5]),
        ("80 kg|70 kg", {}, "60 kg|50|n/a", [60, 50, np.nan]),
        ("1|2", {}, "$3", [3]),
        ("12.25.2024", {}, "02.11.2024", ["2024-02-11"]),
        ("12/25/2024", {}, "02/11/2024|25/12/2024", ["2024-11-02", "2024-12-25"]),
        ("24/01/31", {"date_order": "ymd"}, "24/02/03|-", ["2024-02-03", "NaT"]),
        ("1:00|49:59", {"infer_durations": True}, "2:30|1:00:01.5", [150_000_000, 3_601_500_000]),
    ],
)
def test_cells_are_read_as_in_training(read, training, options, given, wanted):
    values, _ = read(given, trained_on(training, **options))
    np.testing.assert_array_equal(values, np.array(wanted, values.dtype))


@pytest.mark.parametrize(
    ("training", "given", "message"),
    [
        ("80 kg", "70 kg|80000 g", "'80000 g' is not in 'kg', as in training"),
        ("80", "70|80000 g", "'80000 g' is not a number with no unit"),
        ("$80", "$70|€5", "'€5' is not in '$'"),
        ("1,5", "2|3.500", "'3.500' may have a decimal point or a thousands point"),
        ("1.5", "2|3,500", "'3,500' may have a decimal comma or a thousands comma"),
        ("2024-01-31", "2024-01-01|soon", "'soon' is not a date"),
        ("2024-01-31", "2024-01-01|2024-02-30", "'2024-02-30' is not a date"),
        ("2024-01-31", "2024-01-01|01/02/2024", "'01/02/2024' may have"),
    ],
)
def test_what_does_not_fit_is_refused_by_its_cell(read, training, given, message):
    with pytest.raises(ValueError, match=f"[23], column 'a': {re.escape(message)}"):
        read(given, trained_on(training))


def test_an_option_wins_over_the_record(read):
    assert read("3.500", trained_on("1.200,5"), decimal=".")[0].tolist() == [3.5]


def test_the_record_has_what_the_cells_showed(read):
    assert read("1.200,5 kg|3 kg", Reading("number"))[1] == Reading("number", ",", ".", "kg")
    assert read("12/25/2024", Reading("date"))[1] == Reading("date", date_order="mdy")


def test_a_column_may_have_its_own_missing_values(read):
    assert read("NA|DE|?", Reading("text", missing=("?",)))[0].tolist() == ["NA", "DE", ""]


def test_only_a_model_takes_long_clock_times_for_durations():
    assert trained_on("1:00|49:59").kind == trained_on("9:30", infer_durations=True).kind == "text"
    times, _ = read_column(["9:30 PM", "00:15", None], "a", Reading("time"))
    np.testing.assert_array_equal(times / np.timedelta64(1, "m"), [21 * 60 + 30, 15, np.nan])


def test_stored_durations_are_not_the_numbers_of_training(tmp_path):
    pd.DataFrame({"a": pd.to_timedelta([1], "s"), "n": [1]}).to_parquet(tmp_path / "t.parquet")

    def readings(**types):
        return TableSource([tmp_path / "t.parquet"], TableOptions(types=types)).table.readings

    assert readings() == {"a": Reading("duration"), "n": Reading("number", unit="")}
    with pytest.raises(ValueError, match=r"column 'a' is duration.* had numbers in training"):
        readings(a=readings()["n"])


def test_one_word_among_numbers_in_memory():
    with pytest.raises(ValueError, match="row 300, column 'a': 'unknown' is not a number"):
        read_column([*map(str, range(299)), "unknown"], "a")


@pytest.mark.parametrize(
    ("content", "wanted"),
    [("a,b\n1,2\n,\n\n3,4\n", [1, np.nan, 3]), ('a\n1\n""\n\n3\n', [1, np.nan, np.nan, 3])],
)
def test_prediction_keeps_rows_with_no_values(content, wanted, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    options = TableOptions(["a"], keep_empty_rows=True)
    rows = Dataset(TableSource([tmp_path / "t.csv"], options))
    np.testing.assert_array_equal(rows[:].a, wanted)
    assert rows[-1].a == 3


def test_years_of_paydays_are_not_taken_for_days():
    paydays = pd.date_range("2010-01-01", "2024-12-31", freq="MS").strftime("%y/%m/25")
    with pytest.raises(ValueError, match="more than one order"):
        read_column(paydays, "a")
    days = pd.date_range("2010-01-01", "2024-12-31", freq="5D")
    np.testing.assert_array_equal(read_column(days.strftime("%d/%m/%y"), "a")[0], days)
