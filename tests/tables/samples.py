"""Small tables, and helpers that read them from memory."""

import io
from datetime import datetime

import polars as pl
import xlsxwriter

from nearkin.tables.reading import read_table

CLEAN_CSV = """name,country,zip,price,sold
José,NA,01234,1234.5,2024-01-15
Anna,DE,90210,12.25,2024-02-03
Zoë,FR,02139,,2024-03-28
Carl,DE,10001,-7.5,
"""
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1234,5", "1.234,5")
CLEAN_FRAME = pl.DataFrame(
    {
        "name": ["José", "Anna", "Zoë", "Carl"],
        "country": ["NA", "DE", "FR", "DE"],
        "zip": ["01234", "90210", "02139", "10001"],
        "price": [1234.5, 12.25, None, -7.5],
        "sold": [datetime(2024, 1, 15), datetime(2024, 2, 3), datetime(2024, 3, 28), None],
    }
)


def open_content(content):
    return io.BytesIO(content if isinstance(content, bytes) else content.encode())


def read_content(content, schema=None, **options):
    return read_table(open_content(content), schema, **options)


def format_column(cells, delimiter=";"):
    """Return a file whose column "x" has these cells."""
    rows = [f"r{index}{delimiter}{cell}\n" for index, cell in enumerate(cells)]
    return f"row{delimiter}x\n" + "".join(rows)


def read_column(*cells, delimiter=";", schema=None, **options):
    return read_content(format_column(cells, delimiter), schema, **options).frame["x"].to_list()


def create_workbook(**sheets):
    """Return an xlsx file in which each table starts at B2."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index + 1, 1, row)
    return file.getvalue()
