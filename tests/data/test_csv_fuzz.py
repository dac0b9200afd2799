"""Seeded random tables, against Python's own csv, float and datetime."""

import csv
import gzip
import io
import random
import warnings
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from ortdata.data import read_csv, read_table
from ortdata.data._tables import csv as _csv

FRAGMENTS = ["a", "é", "7", " ", ",", ";", '"', "\n", "\r\n", "\r", "\t", "§"]
CELLS = ["1", "-2", "007", "0,5", "1.234", "1e5", "(3)", "$4", "5 kg", "\u22126", "\u0663", "inf"]
CELLS += ["", " ", "NA", "-", "#DIV/0!", "true", "oak", "a.png", "9" * 25, "1" * 100_000, "\0"]
CELLS += ["2024-02-30", "2024-02-03 25:00", "01/02/24", "3 May 2024", '"', '"a"b', "\ufeff", "\n"]

ODD_NUMBERS = "007 0X1F NAN 1e400 9007199254740993 2024-02-30 tRue "
ODD_NUMBERS += "NA -inf +1 1e3 (2) nan(1) 0x10 1- - 5, ,5 5. 1,e3 1,5e3 1,234 1.234 1.234,5 1,2,3"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_csv, "_MAX_PIECE_BYTES", 200)
    monkeypatch.setattr(_csv, "_KEPT_BYTES", 2000)


@pytest.mark.parametrize("seed", range(24))
def test_cells_and_lines_are_the_csv_modules(seed, tmp_path):
    rng = random.Random(seed)
    delimiter, end = rng.choice(",;\t §"), rng.choice(["\n", "\r\n", "\r"])
    text, rows, lines = f"n{delimiter}a{delimiter}b{end}", [], []
    for number in range(rng.randrange(1, 90)):
        text += end * (rng.random() < 0.1)
        lines.append(len(text.encode().splitlines()) + 1)
        rows.append([f"x{''.join(rng.choices(FRAGMENTS, k=rng.randrange(5)))}z" for _ in "ab"])
        cells, out = [number, *rows[-1], *[""] * (rng.random() < 0.1)], io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(out, delimiter=delimiter, quoting=quoting).writerow(cells)
        text += out.getvalue().removesuffix("\r\n") + end
    encoding, path = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), tmp_path / "t.csv"
    data = rng.choice([text, text.removesuffix(end)]).encode(encoding)
    if seed % 3 == 0:
        path, data = tmp_path / "t.csv.gz", gzip.compress(data)
    path.write_bytes(data)
    gone = rng.randrange(1, len(rows) + 1)
    options = {"delimiter": delimiter, "encoding": encoding, "skip_lines": lines[gone : gone + 1]}
    wanted = [[number, *row] for number, row in enumerate(rows) if number != gone]
    table, order = read_csv(path, **options), rng.choices(range(len(wanted)), k=9)
    assert [list(row.values()) for row in table.cache()] == wanted
    assert [list(row.values()) for row in table[order].unstack()] == [wanted[n] for n in order]


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("seed", range(4))
def test_numbers_in_any_notation(seed, decimal, tmp_path):
    rng = random.Random(seed)
    numbers = [round(rng.gauss(0, 10 ** rng.randrange(9)), 2) for _ in range(100)]
    cells = []
    for number in numbers:
        size = format(abs(number), rng.choice([",.2f", ".2f", ".12e"]))
        size = size.replace(",", rng.choice(", '\xa0"))
        size = size.translate(str.maketrans(".,", ",.")) if decimal == "," else size
        signs = ["-{}", "({})", "{}-", "\u2212{}"] if number < 0 else ["{}", "+{}", " {} "]
        cells.append(rng.choice(signs).format(size))
    (tmp_path / "t.csv").write_text("a;b\nNA;0\n" + "".join(f"{c};0\n" for c in cells), "utf-8")
    np.testing.assert_array_equal(read_csv(tmp_path / "t.csv").cache()[:].a, [np.nan, *numbers])


@pytest.mark.parametrize("usual", ["0.25", "0,25", "7", "true", "2024-01-31"])
@pytest.mark.parametrize("odd", ["", *ODD_NUMBERS.split()])
def test_one_odd_cell_among_bare_numbers(usual, odd, tmp_path, monkeypatch):
    """pyarrow's parser gives what the survey of text gives."""
    monkeypatch.undo()
    (tmp_path / "t.csv").write_text("a;b\n" + f"{usual};0\n" * 20 + f"{odd};0\n{usual};0\n")

    def outcome():
        try:
            return repr(read_csv(tmp_path / "t.csv")[:].a)
        except ValueError as error:
            return str(error)

    quick = outcome()
    monkeypatch.setattr(_csv, "_bare_form", lambda spellings: None)
    assert quick == outcome()


@pytest.mark.parametrize("day", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y"])
@pytest.mark.parametrize("time", ["", " %H:%M", " %I:%M:%S %p", "T%H:%M:%S.%f%z"])
def test_dates_in_any_notation(day, time, tmp_path):
    rng, cells = random.Random(day + time), []
    for _ in range(50):
        zone = timezone(timedelta(minutes=30 * rng.randrange(-20, 20)))
        cells.append(datetime.fromtimestamp(rng.uniform(1e5, 3e9), zone).strftime(day + time))
    (tmp_path / "t.csv").write_text("a;b\n" + "".join(f"{cell};0\n" for cell in cells))
    moments = [datetime.strptime(cell, day + time) for cell in cells]
    wanted = [m.astimezone(UTC).replace(tzinfo=None) if m.tzinfo else m for m in moments]
    assert read_csv(tmp_path / "t.csv")[:].a.tolist() == wanted


@pytest.mark.parametrize("seed", range(10))
def test_any_cells_give_rows_or_a_short_error_that_names_the_file(seed, tmp_path, monkeypatch):
    monkeypatch.undo()
    rng, path = random.Random(seed), tmp_path / "t.csv"
    for _ in range(20):
        pools = [rng.sample(CELLS, rng.randrange(1, 3)) + 4 * [rng.choice(CELLS)] for _ in "ab"]
        rows = [[rng.choice(pool) for pool in pools] for _ in range(rng.randrange(6))]
        header = [rng.choice(["a", "a", rng.choice(CELLS)]), "b"]
        path.write_text("\n".join(map(";".join, [header, *rows])), "utf-8")
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            try:
                table = read_table(path, decode=rng.random() < 0.5)
                messages = []
                assert len(table) <= len(rows)
                assert not table or table[:].n_rows == len(table.cache())
            except (ValueError, FileNotFoundError) as error:
                messages = [str(error)]
        for message in messages + [str(warning.message) for warning in told]:
            assert "t.csv" in message
            assert len(message) < 1000
