import io
import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest
import xlsxwriter

from nearkin.tables.errors import TableError
from tests.tables.samples import create_workbook, read_content


def test_stored_numbers_are_not_ambiguous():
    workbook = create_workbook(a=[["x", "y"], [1.234, 0.1 + 0.7], ["2,5", 1e-20]])
    assert read_content(workbook).frame.rows() == [(1.234, 0.1 + 0.7), (2.5, 1e-20)]


def test_sheet_is_chosen_by_option_or_expected_column():
    workbook = create_workbook(a=[["x", "y"], [1, 2], [3, 4]], b=[["z"], [date(2024, 1, 2)]])
    for options in ({"sheet": "B"}, {"sheet": "2"}, {"labels": ["z"]}, {"required": ["Z"]}):
        assert read_content(workbook, **options).cells["z"][0] == "2024-01-02"
    with pytest.raises(TableError, match="Its sheets are 'a', 'b'"):
        read_content(workbook, sheet="c")


def test_merged_cell_fills_each_of_its_rows():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["land", "x"])
        sheet.write_column("B2", [1, 2, 3])
        sheet.merge_range("A2:A3", "Peru")
    assert read_content(file.getvalue()).frame["land"].to_list() == ["Peru", "Peru", None]


def save_with_openpyxl(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def test_time_cells_are_times_of_day():
    times = [time(13, 54), time(0, 0), time(23, 59, 59)]
    workbook = save_with_openpyxl([["opens", "n"], *([value, 1] for value in times)])
    assert read_content(workbook).frame["opens"].to_list() == times


@pytest.mark.parametrize("save", [save_with_openpyxl, lambda rows: create_workbook(a=rows)])
def test_formula_without_saved_value_is_reported(save):
    workbook = save([["x", "double"], [1, "=1*2"], [2, "=2*2"], [3, 6]])
    with pytest.raises(
        TableError, match=r"(?s)column 'double'.*formula without a saved value.*2 cells"
    ):
        read_content(workbook)
    table = read_content(workbook, invalid_as_na=True)
    assert table.frame["double"].to_list() == [None, None, 6]
    assert len(read_content(workbook, table.schema.select(["x"]))) == 3
    assert "formulas without a saved value" in read_content(workbook, labels=["double"]).notes[0]


def test_formula_with_saved_value_is_read():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["x", "double"])
        sheet.write_column("A2", [0, 2])
        sheet.write_formula("B2", "=A2*2", None, 0)
        sheet.write_formula("B3", "=A3*2", None, 4)
    assert read_content(file.getvalue()).frame["double"].to_list() == [0, 4]


def test_ods_is_read():
    def format_cell(kind, value):
        attribute = {"float": "value", "date": "date-value", "time": "time-value"}.get(kind)
        stored = f' office:{attribute}="{value}"' if attribute else ""
        text = f"<text:p>{value}</text:p>"
        return f'<table:table-cell office:value-type="{kind}"{stored}>{text}</table:table-cell>'

    rows = [
        [("string", "x"), ("string", "sold"), ("string", "opens")],
        [("float", 1.234), ("date", "2024-01-02"), ("time", "PT13H54M00S")],
    ]
    body = "".join(
        f"<table:table-row>{''.join(format_cell(*cell) for cell in row)}</table:table-row>"
        for row in rows
    )
    sheet = f'<table:table table:name="a">{body}</table:table>'
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:spreadsheet>{sheet}</office:spreadsheet>",
        )
    assert read_content(file.getvalue()).frame.rows() == [
        (1.234, datetime(2024, 1, 2), time(13, 54))
    ]


def test_truncated_workbook_is_rejected():
    with pytest.raises(TableError, match="damaged"):
        read_content(create_workbook(a=[["x"], [1]])[:900])
