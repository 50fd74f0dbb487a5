from datetime import datetime, time

import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.errors import TableError
from nearkin.tables.reading import read_chunks
from tests.tables.samples import format_column, open_content, read_column, read_content


def infer_column_schema(*cells, **options):
    return read_content(format_column(cells), **options).schema


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (
            ["7", "1.234"],
            "Line 3 .*'1.234' in column 'x'.*decimal='comma'",
            {"decimal": "comma"},
            1234,
        ),
        (["7", "1,234"], "1.234 or 1234", {"decimal": "comma"}, 1.234),
        (["1.5", "2,5", "1.234"], "decimal='point'", {"decimal": "point"}, 1.234),
        (["01/02/2024"], "Line 2 .*'x'.*dates='mdy'", {"dates": "mdy"}, datetime(2024, 1, 2)),
        (["24-01-31"], "2031 or 31 January 2024", {"dates": "ymd"}, datetime(2024, 1, 31)),
        (["1.5", "2", "x", "-999,0"], r"na=\['x'\]", {"na": ["x", "-999"]}, None),
        (["1.5", "2", "lost"], r"Line 4 .*'lost'.*na=\['lost'\]", {"na": ["Lost"]}, None),
        (["1.5", "2", "3 million"], r"text=\['x'\]", {"text": ["X"]}, "3 million"),
        (["1.5", "2", "inf"], "finite", {"na": "inf"}, None),
        (["2024-01-01", "2024-01-02", "2024-02-30"], "not a date", {"na": ["2024-02-30"]}, None),
        (["13/01/2024", "01/13/2024"], "Line 3 .*dates option", {"text": "x"}, "01/13/2024"),
        (["5 kg", "7 kg", "300 g"], "in 'kg' like", {"text": "x"}, "300 g"),
        (["5 kg", "7 kg", "300"], "Line 4 .*in 'kg' like", {"invalid_as_na": True}, None),
        (["5", "5", "inf"], "finite", {"invalid_as_na": True}, None),
        (["13:54"] * 10 + ["noonish"], "Line 12 .*not a time", {"invalid_as_na": True}, None),
        (
            ["1/31/52", "1/31/48"],
            "Line 3 .*'1/31/48'.*max_year=",
            {"max_year": 2020},
            datetime(1948, 1, 31),
        ),
    ],
)
def test_error_names_option_that_resolves_it(cells, message, options, expected):
    with pytest.raises(TableError, match=message):
        read_column(*cells)
    assert read_column(*cells, **options)[-1] == expected


def test_one_column_resolves_another():
    table = read_content("a;b;c;d\n1.234;0,5;01/02/2024;13/02/2024\n")
    assert table.frame.row(0)[::2] == (1234, datetime(2024, 2, 1))
    assert read_column("1.234", delimiter=",") == [1.234]


def test_schema_resolves_only_files_of_its_dialect():
    german = infer_column_schema("1,5")
    day_first = infer_column_schema("13/01/2024")
    assert read_column("1.234", schema=german) == [1234]
    assert read_column("1.234", "0.5", schema=german) == [1.234, 0.5]
    assert read_column("1.234", schema=german, delimiter=",") == [1.234]
    assert read_column("01/02/2024", schema=day_first) == [datetime(2024, 2, 1)]
    assert read_column("01/02/2024", "01/13/2024", schema=day_first)[0] == datetime(2024, 1, 2)
    for cell, schema in (("1.234", german), ("01/02/2024", day_first)):
        with pytest.raises(TableError, match="can mean"):
            read_column(cell, schema=schema, delimiter="\t")


def test_serial_numbers_become_dates_and_times():
    dates = read_column("45306", "20240115", schema=infer_column_schema("13/01/2024"))
    assert dates == [datetime(2024, 1, 15)] * 2
    assert read_column("0.75", "6:30", schema=infer_column_schema("13:54")) == [
        time(18),
        time(6, 30),
    ]


def test_changed_unit_is_rejected():
    with pytest.raises(TableError, match="unit was 'kg'"):
        read_column("5 lb", schema=infer_column_schema("5 kg"))
    with pytest.raises(TableError, match="percentages"):
        read_column("45", schema=infer_column_schema("5%"))


def test_booleans_are_numbers_only_in_binary_column():
    schema = infer_column_schema("1", "0")
    assert read_column("TRUE", "false", "1", "", schema=schema) == [1, 0, 1, None]
    with pytest.raises(TableError, match="'TRUE'"):
        read_column("TRUE", "7", schema=schema)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    ("training_cell", "ambiguous_cell", "late_cell"),
    [("0,5", "1.234", "0.5"), ("13/01/2024", "01/02/2024", "01/13/2024")],
)
def test_cell_that_contradicts_earlier_chunks_is_rejected(training_cell, ambiguous_cell, late_cell):
    content = format_column([ambiguous_cell] * 200 + [late_cell])
    with pytest.raises(TableError, match="Line 202 "):
        list(read_chunks(open_content(content), infer_column_schema(training_cell)))


def test_two_digit_years_get_note_and_schema_keeps_max_year():
    table = read_content(format_column(["1/31/52", "1/31/04"]))
    assert table.frame["x"].dt.year().to_list() == [1952, 2004]
    assert "max_year" in table.notes[0]
    schema = infer_column_schema("1/31/52", max_year=2020)
    assert read_column("1/31/45", schema=schema) == [datetime(1945, 1, 31)]


def test_birth_date_in_future_is_rejected():
    content = "n,date of birth\n1,1/31/85\n2,1/31/49\n"
    with pytest.raises(TableError, match=r"Line 3 .*a birth in 2049.*max_year="):
        read_content(content)
    assert read_content(content, max_year=2020).frame["date of birth"][1].year == 1949


def test_dotted_dates_get_note_only_if_order_is_assumed():
    assert "dates='mdy'" in read_content(format_column(["01.02.2024", "03.04.2024"])).notes[0]
    assert not read_content(format_column(["01.02.2024", "13.04.2024"])).notes
    assert read_column("01.02.2024", dates="mdy") == [datetime(2024, 1, 2)]


def create_content_with_invalid_cells():
    rows = [[f"{index}.5", f"{index}.25", f"2024-01-{1 + index % 28:02}"] for index in range(100)]
    rows[3][1] = "lost"
    rows[50][0] = "n.d."
    rows[60][0] = "n.d."
    rows[99][2] = "soon"
    return "a,b,c\n" + "\n".join(map(",".join, rows))


@pytest.mark.usefixtures("small_batches")
def test_one_error_lists_invalid_cells_of_all_chunks():
    content = create_content_with_invalid_cells()
    schema = read_content(content, invalid_as_na=True).schema
    for read in (
        lambda: read_content(content),
        lambda: list(read_chunks(open_content(content), schema)),
    ):
        with pytest.raises(TableError) as error:
            read()
        first_line, *column_lines, remedy = str(error.value).splitlines()
        assert first_line.startswith("Line 5 of the table has 'lost' in column 'b'")
        assert sorted(column_lines) == [
            "  In 'a', 2 cells are not a finite number: 'n.d.' (line 52)",
            "  In 'b', 1 cell is not a finite number: 'lost' (line 5)",
            "  In 'c', 1 cell is not a date: 'soon' (line 101)",
        ]
        assert all(word in remedy for word in ("'lost'", "'n.d.'", "'soon'", "invalid_as_na=True"))


def test_invalid_as_na_equals_listing_markers():
    content = create_content_with_invalid_cells()
    table = read_content(content, invalid_as_na=True)
    assert table.frame.null_count().row(0) == (2, 1, 1)
    assert table.frame.equals(read_content(content, na=["lost", "n.d.", "soon"]).frame)
    assert len(table.notes) == 3


def test_invalid_cell_is_reported_beside_ambiguous_one():
    with pytest.raises(TableError, match=r"'lost'.*can mean"):
        read_content("a;b\n1;01/02/2024\n2;01/02/2024\nlost;01/02/2024\n")


def test_date_beyond_microsecond_range_is_invalid():
    frame = pl.DataFrame({"x": [0, 2**62]}).cast(pl.Datetime("ms"))
    with pytest.raises(TableError, match=r"Row 2 .*out of range"):
        nk.read_table(frame)


def test_infinite_float_is_invalid():
    frame = pl.DataFrame({"x": [1.0, float("inf"), float("nan")]})
    with pytest.raises(TableError, match=r"Row 2 .*not a finite number"):
        nk.read_table(frame)
    assert nk.read_table(frame, invalid_as_na=True).frame["x"].to_list() == [1, None, None]
