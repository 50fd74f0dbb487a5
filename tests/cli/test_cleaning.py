import datetime
import json

import openpyxl
import polars as pl

from tests.cli.runner import parse_output, run_command

FLATS = """\
ref;area;rent;change;zone;since;remark
007;30,5;1.000 €;-2 kg;north;01.02.2024;=A1 and more
008;31,0;1.020 €;-4 kg; north;02.02.2024;"a;b"
009;31,5;n/a;?;;;
010;32,0;1.040 €;-6 kg;north;03.02.2024;
011;90,0;2.500 €;5 kg;south;13.06.2024;
012;91,0;2.600 €;7 kg;south;14.06.2024;
"""
OPTIONS = ("--ignore", "remark", "--ignore", "ref", "-k", 3)


def write_flats(directory):
    path = directory / "flats.csv"
    path.write_text(FLATS, "utf-8")
    return path


def test_impute_changes_only_the_missing_cells(tmp_path):
    result = run_command("impute", write_flats(tmp_path), *OPTIONS)
    filled_line = "009;31,5;1.020 €;-4 kg;north;02.02.2024;"
    assert result.stdout.replace(" north", "north") == FLATS.replace(
        "009;31,5;n/a;?;;;", filled_line
    ).replace(" north", "north")
    assert "Filled 4 cells" in result.stderr


def test_impute_writes_typed_columns_to_parquet(tmp_path):
    run_command("impute", write_flats(tmp_path), *OPTIONS, "-o", tmp_path / "filled.parquet")
    row = pl.read_parquet(tmp_path / "filled.parquet").row(2)
    assert row[:6] == ("009", 31.5, "1.020 €", "-4 kg", row[4], datetime.date(2024, 2, 2))


def test_impute_keeps_the_cell_types_of_a_workbook(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [
        ("id", "area", "rent", "garden", "since", "zone"),
        (1, 30.5, 500, True, day, "=north"),
        (2, 31.5, None, True, day, "=north"),
        (3, 90.25, 1400, False, day, "south"),
    ]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell in workbook.active["F"]:
        cell.data_type = "s"
    workbook.save(source := tmp_path / "flats.xlsx")
    run_command("impute", source, "-k", 1, "-o", tmp_path / "filled.xlsx")
    rows[2] = (2, 31.5, 500, *rows[2][3:])
    assert list(openpyxl.load_workbook(tmp_path / "filled.xlsx").active.values) == rows
    assert "'=north" in run_command("impute", source).stdout


def test_impute_reports_empty_rows_that_it_leaves_out():
    result = run_command("impute", "-", input='x,kind\n1,"a\nb"\n2,c\n,\n,c\n')
    assert "not data: 1, the first after line 4" in result.stderr


def test_impute_rejects_overwriting_its_input(tmp_path):
    path = write_flats(tmp_path)
    assert "overwrite" in run_command("impute", path, "-o", path, code=1).stderr
    assert path.read_text("utf-8") == FLATS


def test_outliers_gives_one_ranking_on_screen_as_json_and_as_a_table():
    lines = [f"P{index},{20 + index % 7}.{index},{3700 + index}" for index in range(30)]
    lines[12] = "P12,25.12,37120"
    table = "\n".join(["bird,bill,mass", *lines])
    screen = run_command("outliers", "-", input=table).stdout.splitlines()
    assert len(screen) == 12
    assert screen[1].split()[0] == "P12"
    assert "mass 37120 (neighbors: 37" in screen[1]

    records = json.loads(run_command("outliers", "-", "--json", input=table).stdout)
    flat = parse_output(run_command("outliers", "-", "-o", "-", "--top", 4, input=table))
    assert len(records) == 30
    assert flat["id"].to_list() == [record["id"] for record in records[:4]]
    assert flat["neighbor_2"].to_list() == [record["neighbors"][1] for record in records[:4]]
    assert flat.select("column_1", "value_1").row(0) == ("mass", 37120)


def test_outliers_prints_dates_as_json_ids(tmp_path):
    days = pl.date_range(datetime.date(2024, 1, 1), datetime.date(2024, 1, 6), eager=True)
    pl.DataFrame({"day": days, "sales": [5, 6, 7, 8, 9, 90]}).write_parquet(tmp_path / "t.parquet")
    result = run_command("outliers", tmp_path / "t.parquet", "--id", "day", "--json")
    assert json.loads(result.stdout)[0]["id"] == "2024-01-06"
