"""Random tables, saved in random ways, give the right values or a clear error."""

import contextlib
import csv
import io
import random
from datetime import datetime, timedelta

import pytest

from nearkin.tables.errors import TableError
from nearkin.tables.formats import delimited
from nearkin.tables.reading import read_chunks, read_table

WORDS = ["red", "Grüße", "a, b", "x;y", 'say "hi"', "it's", "two\nlines", "+", "None", "5 Main St"]
DATE_FORMATS = {
    "%Y-%m-%d": "ymd",
    "%d/%m/%Y": "dmy",
    "%m/%d/%Y": "mdy",
    "%d.%m.%Y": "dmy",
    "%d-%b-%y": "dmy",
    "%B %d, %Y": "mdy",
    "%m/%d/%y %I:%M %p": "mdy",
}


def generate_column(rng, row_count):
    generate_value = rng.choice(
        [
            lambda: float(rng.randrange(-50, 5000)),
            lambda: round(rng.uniform(1, 900), 3),
            lambda: round(rng.uniform(-1e6, 1e6), 2),
            lambda: datetime(2020, 1, 1) + timedelta(rng.randrange(rng.choice([10, 900]))),
            lambda: rng.choice(WORDS),
        ]
    )
    return [
        None if index and rng.random() < 0.1 else generate_value() for index in range(row_count)
    ]


def format_table(rng, columns):
    """Return a file in a random dialect, and the options that describe it."""
    decimal = rng.choice(".,")
    date_format = rng.choice(list(DATE_FORMATS))
    separator = rng.choice(";\t|" + "," * 3 * (decimal == "."))
    thousands = rng.choice(["", "", "\u00a0", "," if decimal == "." else "."])
    missing_marker = rng.choice(["", "N/A", "NULL"])
    padding = rng.choice(["", "", " "])

    def format_value(value):
        if isinstance(value, float):
            marks = str.maketrans({",": thousands, ".": decimal})
            return f"{value:,}".removesuffix(".0").translate(marks)
        return (
            value.strftime(date_format) if isinstance(value, datetime) else value or missing_marker
        )

    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    line_terminator = rng.choice(["\n", "\r\n"])
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_terminator)
    writer.writerows(rng.choice([[], [], [["Report, final"], []]]))
    writer.writerow(columns)
    for row in zip(*columns.values(), strict=True):
        writer.writerow([padding + format_value(value) for value in row])
        writer.writerows([[]] * (rng.random() < 0.05))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    return text.getvalue().encode(encoding), {
        "decimal": decimal,
        "dates": DATE_FORMATS[date_format],
    }


def generate_table(rng):
    row_count = rng.choice([1, 2, 5, 30])
    columns = {"key": [f"k{index}" for index in range(row_count)]}
    return columns | {name: generate_column(rng, row_count) for name in "abcd"[: rng.randint(1, 4)]}


@pytest.mark.parametrize("seed", range(4))
def test_random_table_is_read_exactly_or_reported_ambiguous(seed, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 300)
    rng = random.Random(seed)
    for _ in range(25):
        columns = generate_table(rng)
        data, options = format_table(rng, columns)
        try:
            table = read_table(io.BytesIO(data))
            message = None
        except TableError as error:
            table = read_table(io.BytesIO(data), **options)
            message = str(error)
        assert message is None or "can mean" in message, data
        assert table.frame.to_dict(as_series=False) == columns, data
        data, options = format_table(rng, columns)
        chunks = read_chunks(io.BytesIO(data), table.schema, **options)
        rows = [row for chunk in chunks for row in chunk.frame.rows()]
        assert rows == list(zip(*columns.values(), strict=True)), data


@pytest.mark.parametrize("seed", range(2))
def test_damaged_file_raises_only_table_error(seed):
    rng = random.Random(seed)
    read_count = 0
    for _ in range(60):
        data = bytearray(format_table(rng, generate_table(rng))[0])
        for _ in range(rng.randint(1, 5)):
            index = rng.randrange(len(data) + 1)
            data[index : index + rng.choice([0, 1, 40])] = rng.choices(b'",;\n\0\xff-1e%(', k=2)
        with contextlib.suppress(TableError):
            table = read_table(io.BytesIO(data))
            assert len(table.frame) == len(table.cells) == len(table.lines) > 0
            read_count += 1
    assert read_count


def test_no_present_cell_becomes_missing_without_error():
    rng = random.Random(0)
    spellings = [
        "7",
        "0.25",
        "3 kg",
        "4 lb",
        "$5",
        "6%",
        "inf",
        "lost",
        "2024-01-31",
        "13:54",
        "095",
    ]
    read_count = 0
    for _ in range(80):
        usual, rare = rng.sample(spellings, 2)
        cells = [usual] * 12 + [rare]
        with contextlib.suppress(TableError):
            assert read_table({"x": cells}).frame["x"].null_count() == 0, cells
            read_count += 1
    assert 0 < read_count < 80
