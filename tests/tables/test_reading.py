import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.errors import TableError
from nearkin.tables.reading import read_chunks
from nearkin.tables.schema import Schema
from nearkin.tables.sources import estimate_row_count
from tests.tables.samples import (
    CLEAN_CSV,
    CLEAN_FRAME,
    GERMAN_CSV,
    create_workbook,
    open_content,
    read_content,
)

VARIANTS = {
    "clean": CLEAN_CSV,
    "german": GERMAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": CLEAN_CSV.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": GERMAN_CSV.encode("cp1252"),
    "carriage returns": CLEAN_CSV.replace("\n", "\r"),
    "decomposed": CLEAN_CSV.replace("é", "e\u0301"),
    "thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "spaces in numbers": GERMAN_CSV.replace("1.234", "1\u202f234"),
    "currency": CLEAN_CSV.replace("1234.5", '"$1,234.50"').replace("-7.5", "($7.50)"),
    "title": "Sales, 2024\n\n" + CLEAN_CSV,
    "details": "Exported:,2025-01-01\nBy:,Ops\n\n" + CLEAN_CSV,
    "groups": "Who,,,What,\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + GERMAN_CSV,
    "units": CLEAN_CSV.replace("sold\n", "sold\n,,,EUR,\n"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,,\n  \n"),
    "totals": CLEAN_CSV + "Total,,,1239.25,\n\nSource: the shop\n",
    "padding": CLEAN_CSV.replace(",", " , "),
    "padded quotes": CLEAN_CSV.replace(",DE,", ', "DE" ,'),
    "empty columns": "".join(f",{line},\n" for line in CLEAN_CSV.splitlines()),
    "repeated header": CLEAN_CSV.replace("Zoë", "name,country,zip,price,sold\nZoë"),
    "missing markers": CLEAN_CSV.replace(",,", ",N/A,").replace("5,\n", "5,-\n"),
    "month names": CLEAN_CSV.replace("2024-01-15", "15 Jan 2024").replace(
        "2024-02-03", '"Feb 3rd, 2024"'
    ),
    "month first": CLEAN_CSV.replace("2024-01-15", "1/15/2024").replace("2024-02-03", "2/3/24"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_table_gives_same_frame_for_every_variant(variant):
    assert read_content(VARIANTS[variant]).frame.equals(CLEAN_FRAME)
    for training_content in (CLEAN_CSV, GERMAN_CSV):
        schema = read_content(training_content).schema
        assert read_content(VARIANTS[variant], schema).frame.equals(CLEAN_FRAME)


def test_read_table_gives_same_frame_for_every_source(tmp_path):
    CLEAN_FRAME.write_parquet(tmp_path / "a [1].parquet")
    CLEAN_FRAME.write_ipc(tmp_path / "a.feather")
    CLEAN_FRAME.write_ipc_stream(tmp_path / "a.arrows")
    CLEAN_FRAME.write_json(tmp_path / "a.json")
    CLEAN_FRAME.write_ndjson(tmp_path / "a.jsonl")
    rows = [["Sales"], [], CLEAN_FRAME.columns, *CLEAN_FRAME.rows()]
    workbook = create_workbook(notes=[["Read me"]], sales=rows)
    columns = CLEAN_FRAME.to_dict(as_series=False)
    frames = [CLEAN_FRAME, CLEAN_FRAME.lazy(), CLEAN_FRAME.to_arrow(), pd.DataFrame(columns)]
    for source in [
        *tmp_path.iterdir(),
        open_content(workbook),
        *frames,
        columns,
        CLEAN_FRAME.to_dicts(),
    ]:
        assert nk.read_table(source).frame.equals(CLEAN_FRAME), source
    assert read_content(workbook).locate_row(0) == "row 5 of the table"


def test_read_table_reads_standard_input_without_heavy_imports():
    code = (
        "import sys, nearkin; print(nearkin.read_table('-').frame['price'].sum(), "
        "{'sklearn', 'pandas', 'pyarrow', 'numba'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], input=VARIANTS["utf-16"], capture_output=True
    )
    assert process.stdout.strip() == b"1239.25 set()"


def test_skipped_rows_are_reported_and_counted_in_lines():
    table = read_content("Sales\n\n" + VARIANTS["totals"].replace("Anna", '"An\nna"'))
    assert table.lines.tolist() == [4, 5, 7, 8]
    assert [note.split(" of ")[0] for note in table.notes] == [
        f"Skipped line {line}" for line in (1, 9, 11)
    ]
    assert not read_content("a,b\n1,2\n").notes
    assert read_content(GERMAN_CSV).cells["price"][0] == "1.234,5"


def test_schema_matches_reordered_and_respelled_columns():
    schema = read_content(CLEAN_CSV).schema.select(["country", "zip", "price"])
    table = read_content("extra,ZIP, Country \n?!,1234,NA\n", schema, optional=["price"])
    assert table.frame.to_dicts() == [{"country": "NA", "zip": "01234"}]
    with pytest.raises(TableError, match="Did you mean 'prize'"):
        read_content("country,zip,prize\nDE,1,2\n", schema)
    assert read_content("country,zip,price\n", schema).frame.dtypes == [
        pl.String,
        pl.String,
        pl.Float64,
    ]


def test_schema_state_round_trips_and_is_validated():
    schema = read_content(
        VARIANTS["currency"], na=["lost"], dates="mdy", max_year=2030, encoding="utf-8"
    ).schema
    state = schema.get_state()
    assert dataclasses.astuple(Schema.from_state(state)) == dataclasses.astuple(schema)
    state["columns"][0]["digits"] = 10**9
    with pytest.raises(nk.ModelFileError):
        Schema.from_state(state)


@pytest.mark.usefixtures("small_batches")
def test_read_chunks_concatenate_to_whole_table():
    rows = [
        f'"row\n{index}",{index}.5\n' if index % 50 == 7 else f"r{index},{index}.5\n"
        for index in range(300)
    ]
    content = "name,x\n" + "".join(rows) + "Total,45000\n"
    whole = read_content(content)
    chunks = list(read_chunks(open_content(content), whole.schema))
    assert len(chunks) > 10
    assert pl.concat(chunk.frame for chunk in chunks).equals(whole.frame)
    assert whole.frame["x"].to_list() == [index + 0.5 for index in range(300)]
    expected_lines = [2 + index + (index + 42) // 50 for index in range(300)]
    assert np.concatenate([chunk.lines for chunk in chunks]).tolist() == expected_lines
    assert sum(len(chunk.notes) for chunk in chunks) == 1


def test_wide_table_keeps_each_column_apart(rng):
    formats = ["{}", "{}.5", '"{},000.25"', "{} kg", "w{}"]
    values = rng.integers(1, 99, (5, 400))
    lines = [",".join(f"c{index}" for index in range(400))]
    lines += [
        ",".join(formats[index % 5].format(value) for index, value in enumerate(row))
        for row in values
    ]
    frame = read_content("\n".join(lines)).frame
    for offset, expected in enumerate([values, values + 0.5, 1000 * values + 0.25, values]):
        np.testing.assert_array_equal(frame[:, offset::5], expected[:, offset::5])
    assert frame["c399"].to_list() == [f"w{value}" for value in values[:, 399]]


def test_find_column_ignores_single_quotes():
    assert read_content("'age','vote'\n30,1\n").find_column("vote") == "'vote'"


def test_select_and_take_keep_lines():
    table = read_content(CLEAN_CSV).select(["price"]).take(np.array([3, 0]))
    assert table.frame.to_dict(as_series=False) == {"price": [-7.5, 1234.5]}
    assert table.locate_row(0) == "line 5 of the table"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("decimal", "dot"),
        ("dates", "dm"),
        ("separator", "::"),
        ("header_line", -1),
        ("encoding", "rot13"),
        ("quotes", "no"),
        ("max_year", 30),
    ],
)
def test_read_table_rejects_invalid_option(option, value):
    with pytest.raises(TableError, match=f"^{option} must be .*; got {value!r}"):
        read_content(CLEAN_CSV, **{option: value})


def test_read_table_rejects_unknown_keyword():
    with pytest.raises(TypeError, match="'delimiter'"):
        read_content(CLEAN_CSV, delimiter=",")


def test_estimate_row_count_is_close(tmp_path):
    frame = pl.DataFrame({"x": np.arange(100_000, 200_000)})
    frame.write_csv(tmp_path / "a.csv")
    frame.write_parquet(tmp_path / "a.parquet")
    assert estimate_row_count(tmp_path / "a.csv") == pytest.approx(100_000, rel=0.01)
    assert estimate_row_count(tmp_path / "a.parquet") == 100_000
    assert estimate_row_count("-") is None
