import csv
import json
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import openpyxl
import polars as pl
import pytest

from nearkin.tables import writing
from nearkin.tables.errors import TableError
from nearkin.tables.reading import read_table
from nearkin.tables.writing import write_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =A1", "{=1+1}"]
PLAIN = ["+", "-", "++", "+/-", "-5", "+1.5e3", "-1.234,5", "-4%", "a=b", "http://example.com"]
FRAME = pl.DataFrame(
    {"name": ["a,\n'b\"", None, "é"], "x": [1.5, None, -2e-30], "at": [datetime(2024, 1, 2, 3)] * 3}
)


@pytest.mark.parametrize("suffix", [".csv", ".TSV", ".parquet", ".xlsx"])
def test_chunks_round_trip_as_one_table(tmp_path, suffix):
    path = tmp_path / f"out [1]{suffix}"
    assert write_table(iter([FRAME[:0], FRAME[:2], FRAME[2:]]), path) == 3
    table = read_table(path)
    assert table.frame.equals(FRAME)
    write_table(FRAME[:0], path)
    assert read_table(path, table.schema).frame.equals(FRAME[:0])
    assert list(tmp_path.iterdir()) == [path]


def test_csv_escapes_formulas(capsys):
    write_table(pl.DataFrame({"=name": FORMULAS[:-1] + PLAIN, "x": -1}))
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    assert header == ["'=name", "x"]
    assert rows == [[cell, "-1"] for cell in ["'" + formula for formula in FORMULAS[:-1]] + PLAIN]


def test_xlsx_keeps_text_as_text(tmp_path):
    texts = [*FORMULAS, *PLAIN, "007", "<r>x</r>"]
    write_table(pl.DataFrame({"=name": texts}), tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=name", *texts]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


def test_xlsx_writes_unrepresentable_values_as_text(tmp_path):
    frame = pl.DataFrame({"id": 2**60 + 1, "x": float("inf"), "day": date(1850, 1, 2), "y": True})
    write_table(frame, tmp_path / "out.xlsx")
    row = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in row] == [str(2**60 + 1), "inf", "1850-01-02", True]


def test_write_table_rejects_oversized_sheet_and_unknown_suffix(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MAX_SHEET_ROWS", 5)
    for frames, name, message in [
        ([FRAME, FRAME], "a.xlsx", "holds 5 rows"),
        (pl.DataFrame({"x": ["x" * 40_000]}), "a.xlsx", "32,767 characters"),
        (pl.DataFrame({"x": ["x" * 40_000]}, {"x": pl.Categorical}), "a.xlsx", "32,767 characters"),
        (FRAME, "a.xls", "end its name with"),
    ]:
        with pytest.raises(TableError, match=message):
            write_table(frames, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_failed_write_keeps_old_file(tmp_path, name):
    def generate_frames():
        yield FRAME
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(generate_frames(), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_xlsx_keeps_long_decimals_and_utc_offsets(tmp_path):
    moment = datetime(2024, 1, 2, 3, tzinfo=ZoneInfo("Asia/Kolkata"))
    frame = pl.DataFrame(
        {"id": Decimal(10**17 + 1), "price": Decimal("1.500000000000000000"), "at": moment}
    )
    write_table(frame, tmp_path / "out.xlsx")
    row = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in row] == [str(10**17 + 1), 1.5, "2024-01-02 03:00:00+05:30"]
    write_table(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().endswith("2024-01-02 03:00:00+05:30\n")


def test_json_lines_keep_text_and_replace_infinity_by_null(tmp_path):
    frame = pl.DataFrame({"text": ["=1+1", "a\nb"], "bound": [1.5, float("inf")]})
    assert write_table([frame[:1], frame[:0], frame[1:]], tmp_path / "a.jsonl") == 2
    records = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert records == [{"text": "=1+1", "bound": 1.5}, {"text": "a\nb", "bound": None}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_column_names_that_polars_takes_for_patterns_are_written(tmp_path, suffix):
    path = tmp_path / f"table.{suffix}"
    write_table(pl.DataFrame({"*": ["x", "y"], "^a$": [1.5, 2.5]}), path)
    assert read_table(path).frame.to_dict(as_series=False) == {"*_": ["x", "y"], "^a$_": [1.5, 2.5]}
