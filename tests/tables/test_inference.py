import math
from datetime import datetime, time
from decimal import Decimal

import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.errors import TableError
from tests.tables.samples import format_column, read_column, read_content


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "1,5"], [1234, 1.5]),
        (["1.234", "0.125"], [1.234, 0.125]),
        (["1,234", "1,234,567", "12,34,567"], [1234, 1234567, 1234567]),
        (["1'234.5", "\u22122", "3-", "1e3", "1,5E-1"], [1234.5, -2, -3, 1000, 0.15]),
        (["45%", "2,5 %", "0"], [0.45, 0.025, 0]),
        (["5 kg", "7kg"], [5, 7]),
        (["1", "NA", "null", "#DIV/0!", "?", "nan"], [1, *[None] * 5]),
        (["1E5", "2.5E3", "21E-2", "21E+2"], [1e5, 2500, 0.21, 2100]),
        (['="007"', '="12"'], ["007", "12"]),
        (["male", "female", "NA"], ["male", "female", None]),
        (["EMEA", "NA", "N/A"], ["EMEA", "NA", None]),
        (["big", "BIG.", "big", "small"], ["big", "big", "big", "small"]),
        (["01.02.2024"], [datetime(2024, 2, 1)]),
        (["13/2/99 12:05 AM"], [datetime(1999, 2, 13, 0, 5)]),
        (
            ["2024-03-01T10:00:00+02:00", "2024/3/2"],
            [datetime(2024, 3, 1, 10), datetime(2024, 3, 2)],
        ),
        (["3-Mar-24", "4. März 2024"], [datetime(2024, 3, 3), datetime(2024, 3, 4)]),
        (
            ["20141013T000000", "20150225T1354Z", "20150225T135407.5+0100"],
            [
                datetime(2014, 10, 13),
                datetime(2015, 2, 25, 13, 54),
                datetime(2015, 2, 25, 13, 54, 7, 500_000),
            ],
        ),
        (
            ["13:54", "1:54 PM", "12:05 a.m.", "9am"],
            [time(13, 54), time(13, 54), time(0, 5), time(9)],
        ),
        (["13h54", "9:05 Uhr", "15:30 AM"], [time(13, 54), time(9, 5), time(15, 30)]),
        (
            ["2024-01-31 13:54:07,250", "2024-07-31 13:54 CEST"],
            [datetime(2024, 1, 31, 13, 54, 7, 250_000), datetime(2024, 7, 31, 13, 54)],
        ),
        (
            ["24:00", "07:08:09.5", "07:08:09+01:00", "-"],
            [time(0), time(7, 8, 9, 500_000), time(7, 8, 9), None],
        ),
    ],
)
def test_cells_are_parsed(cells, expected):
    assert read_column(*cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["02139", *map(str, range(10_001, 10_200))],
        ["01067", "01069", "1067", "80331"],
        ["9007199254740993", "1"],
        ["21E2", "2100", "13E5", "4711"],
        ["0", "1", "2", "3+", "3+"],
        ["12A", "14C", "3rd"],
        ["1.2.10", "1.3.11"],
        ["+", "-", "None"],
        ["2010-11", "2011-12", "2012-13"],
        ["10:00 left", "11:00 last"],
        ["19:45", "21:30", "25:10"],
        ["10:00-12:00", "12:00-14:00"],
    ],
    ids=lambda cells: cells[0],
)
def test_codes_and_labels_stay_text(cells):
    assert read_column(*cells) == cells


@pytest.mark.parametrize("weights", [range(40, 240), range(100, 300)])
def test_one_zero_padded_value_leaves_column_numeric(weights):
    assert read_column("095", *map(str, weights)) == [95, *weights]


def test_one_zero_padded_value_of_four_digits_leaves_column_numeric():
    assert read_column("0950", *map(str, range(1000, 1060))) == [950, *range(1000, 1060)]


def test_rare_padding_that_makes_column_text_gets_note():
    table = read_content(format_column(["095", *map(str, range(100, 120))]))
    assert table.schema.kinds["x"] == "text"
    assert "roles={'x': 'number'}" in table.notes[0]


def test_words_among_times_are_invalid():
    with pytest.raises(TableError, match=r"not a time of day(.|\n)*na=\['late', 'tbd'\]"):
        read_column("13:54", "late", "9:15", "tbd", "14:00")


def test_note_on_mixed_column_lists_markers_that_make_it_numeric():
    markers = ["<5", ">100", "lost", "x"]
    content = format_column([*markers, *map(str, range(20))])
    assert f"na={markers}" in read_content(content).notes[0]
    assert read_content(content, na=markers).schema.kinds["x"] == "number"


def test_stacked_date_columns_keep_their_own_formats():
    columns = {
        "iso": ["2024-02-01", None],
        "day_first": ["01/02/2024", "13/02/2024"],
        "month_first": ["02/01/24", "02/13/24"],
        "month": ["2024-02", "2024-03"],
        "season": ["2011-12", "2012-13"],
        "clock": ["13:54", "9am"],
    }
    table = nk.read_table(columns)
    assert table.frame.row(0) == (*[datetime(2024, 2, 1)] * 4, "2011-12", time(13, 54))
    assert ["'month_first' has two-digit years" in note for note in table.notes] == [True]


def test_na_option_names_negative_infinity_in_float_column():
    assert nk.read_table({"x": [-math.inf, 1.5]}, na=["-inf"]).frame["x"].to_list() == [None, 1.5]


def test_column_named_like_code_keeps_inconsistent_padding():
    assert read_content("area code,n\n020,1\n30,2\n40,3\n").frame["area code"][0] == "020"


@pytest.mark.parametrize("date_format", ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B-%Y"])
def test_year_and_month_is_a_date(date_format):
    months = [datetime(2023, 12, 1), None, datetime(2024, 1, 1)]
    assert read_column(*(format(month, date_format) if month else "" for month in months)) == months


def test_sparse_column_of_long_table_is_numeric():
    cells = ["N/A"] * 9000
    cells[4001] = "7"
    assert read_content(format_column(cells)).frame["x"].drop_nulls().to_list() == [7]


def test_declared_types_decide_kind():
    frame = pl.DataFrame(
        {
            "long_decimal": [Decimal(10**17 + 1)],
            "decimal": [Decimal("1.5")],
            "clock": [time(13, 54)],
            "category": pl.Series(["12"], dtype=pl.Categorical),
            "list": [[1, 2]],
        }
    )
    table = nk.read_table(frame)
    assert list(table.schema.kinds.values()) == ["text", "number", "time", "text", "other"]
    assert table.frame.row(0) == (str(10**17 + 1), 1.5, time(13, 54), "12", [1, 2])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-99, 18, 44, 90], "na=['-99']"),
        ([-99, 0, 50_000, 200_000, 999_999], "na=['-99', '999999']"),
        ([-9999, -99, 18, 44, 90], "na=['-9999', '-99']"),
        ([1, 2, 5, 99], "na=['99']"),
        ([-999.9, -12.5, 30], "na=['-999.9']"),
        ([3, 50, 98, 99], None),
        ([-99, -60, 40], None),
        ([0, 99], None),
    ],
)
def test_sentinel_value_gets_note_with_na_option(values, expected):
    for source in ({"x": values}, {"x": list(map(str, values))}):
        notes = nk.read_table(source).notes
        assert [expected in note for note in notes] == [True] if expected else notes == []
