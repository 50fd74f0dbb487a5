"""What the commands say about the columns and sheets that they read."""

import polars as pl
import pytest
import xlsxwriter

from tests.cli.runner import run_command


@pytest.mark.parametrize("command", [["fit", "-t", "y", "-k", 3], ["neighbors"], ["outliers"]])
def test_code_note_is_omitted_once_role_is_number(tmp_path, rng, command):
    path = tmp_path / "parts.csv"
    sizes = ["007", "012", "0031", "0450", "02"] * 6
    pl.DataFrame({"size": sizes, "mass": rng.random(30), "y": rng.random(30)}).write_csv(path)
    assert "read as text" in run_command(*command, path).stderr
    assert "read as text" not in run_command(*command, path, "--role", "size=number").stderr


def test_neighbors_names_sheet_without_features(tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        pl.DataFrame({"id": [1, 2, 3], "version": [4, 4, 4]}).write_excel(workbook, "Cover")
        pl.DataFrame({"x": [1.5, 2.5, 4], "y": [3.5, 1, 2.5]}).write_excel(workbook, "Data")
    message = run_command("neighbors", path, code=1).stderr
    assert "No column can serve" in message
    assert "sheet 'Cover'" in message
    assert "--sheet" in message


def test_impute_names_complete_columns_that_it_does_not_compare(tmp_path):
    path = tmp_path / "flats.csv"
    path.write_text("id,area,rent\n1,30,500\n2,32,\n3,34,540\n4,90,990\n")
    assert "'id' is left out, since it looks like an id" in run_command("impute", path).stderr
