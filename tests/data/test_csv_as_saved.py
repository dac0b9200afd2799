"""A table as people really save it gives the clean one's rows, or says what to do."""

import re
import warnings

import numpy as np
import pytest

from ortdata.data import read_csv

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = "name,price,day\noak,1234.5,2024-02-01\ncafé,-0.25,2024-12-25\nash,,2023-07-04\n"
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "t.csv").write_bytes(data)
        return read_csv(tmp_path / "t.csv", **options)[:]

    return read


def assert_clean(rows):
    assert list(rows) == ["name", "price", "day"]
    assert rows.name.tolist() == ["oak", "café", "ash"]
    np.testing.assert_array_equal(rows.price, [1234.5, -0.25, np.nan])
    np.testing.assert_array_equal(
        rows.day, np.array(["2024-02-01", "2024-12-25", "2023-07-04"], "M8")
    )


def dated(template):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", template, CLEAN)


SAME = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "brackets": CLEAN.replace("-0.25", "(0.25)"),
    "minus sign": CLEAN.replace("-0.25", "\u22120.25"),
    "trailing minus": CLEAN.replace("-0.25", "0.25-"),
    "byte-order mark": '\ufeff"name"' + CLEAN[4:],
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "null padding": CLEAN.replace("oak", "oak\0\0"),
    "day first": dated(r"\3/\2/\1"),
    "month first": dated(r"\2/\3/\1"),
    "dotted dates": dated(r"\3.\2.\1"),
    "month names": CLEAN.replace("2024-02-01", "1 Feb 2024").replace(
        "2024-12-25", '"December 25, 2024"'
    ),
    "zones": CLEAN.replace("2024-02-01", "2024-01-31T18:30:00-05:30").replace(
        "12-25", "12-25 12:00 AM"
    ),
} | {word: CLEAN.replace(",,", f",{word},") for word in ["NA", "n/a", "NULL", "-", "?", "#DIV/0!"]}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_same_rows(read, content):
    assert_clean(read(content))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Sales report,,\n,,\n" + CLEAN, "line 1: what stands above"),
        ('"Q1" sales; all\n# Source: a, b\nExported,2024-08-25\n' + CLEAN, "line 1 to line 3"),
        ("Details,,Values\n" + CLEAN, "line 1: what stands above"),
        (CLEAN + "Total,1234.25,\n", "line 5 is a row of totals"),
        (CLEAN.replace("1234.5", "$1234.5").replace("-0.", "-$0."), r"without the unit '\$'"),
        (CLEAN.replace("5,2", "5 kg,2"), "without the unit 'kg'"),
    ],
)
def test_what_is_left_out_is_told(read, content, note):
    with pytest.warns(UserWarning, match=note):
        assert_clean(read(content))


@pytest.mark.parametrize(
    ("content", "message", "option", "first"),
    [
        ("a;b\n1.234;0,5\n", "line 2, column 'a': '1.234' may have", {"decimal": ","}, 1234),
        ('a,b\n"1,234",5\n', "line 2, column 'a': '1,234' may have", {"decimal": "."}, 1234),
        ('a\n1.234\n"0,5"\n', "line 2, column 'a': '1.234' may have", {"decimal": ","}, 1234),
        (
            "a\n01/02/2024\n",
            "'01/02/2024' may have",
            {"date_order": "mdy"},
            np.datetime64("2024-01-02"),
        ),
        ("a,b\n1,1\n2,1\nca. 3,1\n", "line 4, column 'a': 'ca. 3'", {"types": {"a": "text"}}, "1"),
        ("a,b\n1,1\n2,1\ntbd,1\n", "line 4, column 'a': 'tbd'", {"missing": ["tbd"]}, 1),
        ("a,b\nkg,m\n1,1\n2,1\n", "line 2, column 'a': 'kg'", {"skip_lines": [2]}, 1),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells", {"skip_lines": [3]}, 1),
        ("a,b\n1,2\n3,4\n5", "line 4 has 1 cell", {"skip_lines": [4]}, 1),
        ("Oak, elm\nMay, 2nd\na;b\nx;1,5\ny;2,5\n", "line 3 has 1", {"delimiter": ";"}, "x"),
        ("5.1,3.5,oak\n4.9,3.0,elm\n", "line 1 holds values", {"header": 0}, 5.1),
        ("400.5,410.5\n0.1,0.2\n", "line 1 holds values", {"header": 1}, 0.1),
        (
            "a,b\nx,1\ny,café\n".encode("cp1252"),
            "line 3, column 6 is not UTF-8",
            {"encoding": "cp1252"},
            "x",
        ),
        ("a,b\n1,2\n".encode("utf-16"), "line 1, column 1 is not UTF-8", {"encoding": "utf-16"}, 1),
    ],
)
def test_the_message_names_the_place_and_an_option_that_works(
    read, content, message, option, first
):
    warnings.filterwarnings("ignore", ".*above the header")
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"{re.escape(message)}.*{re.escape(f'{name}={value!r}')}"):
        read(content)
    assert next(iter(read(content, **option).values()))[0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "a;b\n0,5;1\n0.25;1\n",
            "line 2, column 'a': '0,5' has a decimal comma, but '0.25' in line 3",
        ),
        ("a\n25/12/2024\n12/25/2024\n", "line 2, column 'a': '25/12/2024' has the day first"),
        ("a\n2023-02-28\n2023-02-29\n", "line 3, column 'a': '2023-02-29' is not a date"),
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3: a quote is not closed"),
        ("a\n1 kg\n2 kg\n3 lb\n", "line 4, column 'a': '3 lb' is not in the same unit"),
        ("a\n1\n2\n1_0\n", "'1_0' is not a number"),
        ("a\n2024-01-01 10:00:99\n", "'2024-01-01 10:00:99' has no valid time of day"),
        ("", "holds no table"),
    ],
)
def test_what_no_option_can_mend(read, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


def test_columns_settle_each_others_notation(read):
    assert read("a;b\n1,234;0,5\n").a[0] == 1.234
    assert read('a,b\n"1,234",0.5\n').a[0] == 1234
    assert read("a;b\n1.234;1.000,5\n").a[0] == 1234
    assert read("a,b\n01/02/24,12/25/24\n").a[0] == np.datetime64("2024-01-02")


def test_a_no_break_space_is_a_space(read):
    assert read("a\nred\xa0oak\xa0\nred oak\n").a.tolist() == ["red oak"] * 2


def test_a_column_of_codes_is_text(read):
    with pytest.warns(
        UserWarning, match=r"line 5, column 'a': '3\+' is not a number.*read as text"
    ):
        assert read("a\n" + "0\n1\n2\n3+\n" * 3).a[0] == "0"


@pytest.mark.parametrize("word", ["unknown", "<0.5"])
@pytest.mark.parametrize("every", [300, 4, 1])
def test_a_word_among_many_distinct_numbers_is_refused_however_often(read, word, every):
    cells = "".join(f"{n / 4}\n" + f"{word}\n" * 2 * (n % every == 0) for n in range(300))
    with pytest.raises(ValueError, match=f"line 3, column 'a': '{word}' is not a number"):
        read("a\n" + cells)


def test_names_that_look_like_missing_values_stay(read):
    names = ["Na", "Nat", "Nan", "Null", "na", "NAT"]
    rows = read("name,n,only\n" + "".join(f"{x},{x},Nan\n" for x in names) + "NA,1,Nan\nnull,2,Nat")
    assert rows.name.tolist() == [*names, "", ""]
    np.testing.assert_array_equal(rows.n, [np.nan] * 6 + [1, 2])
    assert set(rows.only) == {"Nan", "Nat"}


@pytest.mark.parametrize("mark", ";\t|,")
def test_points_that_may_group_thousands(read, mark):
    content = "k;n\na;1.234\nb;987\nc;12.500\n".replace(";", mark)
    with pytest.raises(ValueError, match=r"line 2, column 'n': '1.234' may have.*decimal=','"):
        read(content)
    assert read(content, decimal=",").n.tolist() == [1234, 987, 12500]
    assert read(content + f"d{mark}0.5").n.tolist() == [1.234, 987, 12.5, 0.5]


def test_three_decimals_between_commas_are_decimals(read):
    assert read("a,b\n1.234,1.234\n12.500,987\n").a.tolist() == [1.234, 12.5]


@pytest.mark.parametrize(
    "cells", ["24/01/31 24/02/15", "24.01.31 24.02.15", "05/12/01 24/01/01", "25/12/24"]
)
def test_a_short_year_may_come_first(read, cells):
    content = "day\n" + cells.replace(" ", "\n")
    with pytest.raises(ValueError, match=r"line 2, column 'day'.*date_order='ymd'"):
        read(content)
    wanted = [np.datetime64("20" + re.sub(r"\D", "-", cell)) for cell in cells.split()]
    np.testing.assert_array_equal(read(content, date_order="ymd").day, wanted)


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        ("31/01/24 15/02/24", "2024-01-31"),
        ("13/01/99 01/01/01", "1999-01-13"),
        ("99/01/13 01/01/01", "1999-01-13"),
        ("02.11.2024", "2024-11-02"),
        ("01/01/2024", "2024-01-01"),
        ("31/12/9999", "9999-12-31"),
    ],
)
def test_dates_that_settle_their_order(read, cells, first):
    assert read("day\n" + cells.replace(" ", "\n")).day[0] == np.datetime64(first)


@pytest.mark.parametrize(
    "content",
    ["k,n\na,10\nb,20\nTotal,60", "k,n\na,1000\nb,2000\nSum,3001", "k,n\na,0\nb,0\nTotal,0"],
)
def test_a_last_row_named_total_that_is_no_sum_stays(read, content):
    assert read(content).n_rows == 3


@pytest.mark.parametrize(
    "content",
    [
        "k;n\na;1.000,33\nb;0,33\nTotal;1.000,67",
        "k,n,mean\na,10,3\nb,20,6\nTotal,30,4.5",
        "k,n\na,-5\nb,5\nTotal:,0",
    ],
)
def test_a_row_of_sums_goes_whichever_columns_are_read(read, content):
    with pytest.warns(UserWarning, match="line 4 is a row of totals"):
        assert read(content, columns=["k"]).k.tolist() == ["a", "b"]


def test_a_row_with_a_sum_and_another_number_is_refused(read):
    content = "k,rank,n\na,1,10\nb,2,20\nTotal,3,60\n"
    with pytest.raises(ValueError, match=r"line 4 has some .* '60' is none.*skip_lines=\[0\]"):
        read(content)
    assert read(content, skip_lines=[0]).n.tolist() == [10, 20, 60]


def test_a_row_of_data_is_not_taken_for_the_header(read):
    assert read("name,,age\nAl,x,NA\nBo,y,3\n").name.tolist() == ["Al", "Bo"]
    with pytest.raises(ValueError, match=r"in line 1 or in line 2.*header=2"):
        read("a,b\nc,d,e,f,g\nh,i,j,k,l\n")


@pytest.mark.parametrize("end", ["", ".0"])
@pytest.mark.parametrize("place", [0, 400])
def test_an_id_among_decimals_keeps_its_digits(read, end, place):
    cells = ["0.5"] * 400
    cells.insert(place, f"{2**53 + 1}{end}")
    assert read("a\n" + "\n".join(cells)).a.tolist() == cells
    assert read(f"a\n0.5\n{10**17}{end}\n").a.tolist() == [0.5, 1e17]


@pytest.mark.parametrize("cell", ["007", " 007", '"007"'])
def test_a_padded_code_far_down_a_column_of_integers(read, cell):
    assert read("a,b\n" + "1,2\n" * 400 + f"1,{cell}\n").b[-2:].tolist() == ["2", "007"]


def test_a_stated_missing_value_may_be_padded(read):
    rows = read("a,b\n" + "1,2\n" * 400 + "1, -999\n", missing=["-999"])
    np.testing.assert_array_equal(rows.b[-2:], [2, np.nan])


def test_words_that_may_be_data_stay(read):
    rows = read("sex,n\nTotal,3\nNone,1\n-,2\nTotal,4\n")
    assert rows.sex.tolist() == ["Total", "None", "-", "Total"]
    assert read("a,n\nx,1\nTotal,3\n", skip_lines=[]).n.tolist() == [1, 3]
    rows = read("country,n\nNA,-999\nDE,1\n", missing=["-999"])
    assert (rows.country[0], np.isnan(rows.n[0])) == ("NA", True)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("country,2019,2020\nPeru,1.5,2\n", ["country", "2019", "2020"]),
        ("#rooms,#\n3,1\n", ["#rooms", "#"]),
        ("0,1,2\n0.5,1,2\n", ["0", "1", "2"]),
        (",a\n0,x\n1,y\n", ["column_1", "a"]),
        ("a,,c\nx,y,z\nu,v,w\n", ["a", "column_2", "c"]),
        ("price, EUR;weight, kg\n1,5;2,5\n", ["price, EUR", "weight, kg"]),
        ("a,b,c,d\n1,,,\n2,,,\n3,,,\n4,,,\n5,6,7,8\n", ["a", "b", "c", "d"]),
    ],
)
def test_unusual_headers(read, content, names):
    rows = read(content)
    assert list(rows) == names
    assert len(rows[names[0]]) == content.count("\n") - 1


@pytest.mark.parametrize(
    "cell", ["+0,125", " 0,125", "(0,125)", "\u22120,125", "€0,125", "€ 0,125"]
)
def test_a_leading_zero_never_starts_thousands(read, cell):
    warnings.filterwarnings("ignore", ".*without the unit")
    assert abs(read(f'a,b\n"{cell}",1.5\n').a[0]) == 0.125
    assert abs(read(f'a;b\n"{cell.replace(",", ".")}";1.000,5\n').a[0]) == 0.125


def test_a_typeset_minus_costs_no_integer_a_digit(read):
    assert read(f"a\n{2**62 + 1}\n\u22121\n").a.tolist() == [2**62 + 1, -1]


@pytest.mark.parametrize("cell", ["1.2.3", "1-2", "--1", "-.", "1" * 70, "x"])
def test_a_slip_far_down_a_column_of_decimals(read, cell):
    with pytest.raises(ValueError, match=r"line 1502, column 'a'.* unlike 1000 of .* 1001 values"):
        read("a,b\n" + "0.5,1\n-2,1\n,1\n" * 500 + f"{cell},1\n")


@pytest.mark.parametrize("line", ["", ",", " ,\t", '"x",7', " x,  7", "x,7,"])
@pytest.mark.parametrize("place", [0, 31, 32, 600])
def test_one_odd_line_among_plain_ones(read, tmp_path, line, place):
    lines, numbers = [f"x,{n}" for n in range(600)], list(range(600))
    lines.insert(place, line)
    numbers[place:place] = [7] * ("7" in line)
    assert read("\n".join(["a,b", *lines])).b.tolist() == numbers
    streamed = read_csv(tmp_path / "t.csv").cache()[:]
    assert (set(streamed.a), streamed.b.tolist()) == ({"x"}, numbers)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"header": 9}, "ends before line 9"), ({"encoding": "hex"}, "'hex' is not known")],
)
def test_an_option_that_cannot_hold(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize("title", ["Title\n", "Title\n\n"])
def test_decimal_commas_round_a_quoted_line_break(read, title):
    with pytest.warns(UserWarning, match="above the header"):
        rows = read(title + "a;b;c\n" + '0,5;"x\ny";1,5\n' * 300)
    assert (rows.n_rows, rows.a[-1], rows.b[-1], rows.c[-1]) == (300, 0.5, "x\ny", 1.5)
