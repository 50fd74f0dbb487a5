import numpy as np
import polars as pl
import pytest

from nearkin.tables.errors import TableError
from nearkin.tables.reading import read_table
from nearkin.tables.writing import write_table
from tests.tables.samples import read_content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("1.5,2,x\n3.5,4,y\n5.5,6,z\n", "header_line=0"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 .* 3 cells"),
        ("a,b\nx,1,5\ny,2,5\n", "Line 2 .* 3 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "Line 2 .*quote"),
        ('a,b\n1,"x\n2,"y"\n3,z\n', "Line 2 .*quote"),
        ("a,b\n1," + "x" * 140_000 + "\n", "131,072"),
        ("a,b\n" + "1,x\n" * 200 + "1," + "x" * 140_000 + "\n", "Line 202 .*131,072"),
        (",".join(f"c{index}" for index in range(20_000)) + "\n", "limit is 16,384"),
        (np.random.default_rng(0).bytes(5000), "encoding option"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_file_is_rejected_with_cause(content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)


def test_nul_after_cell_is_padding():
    assert read_content("name,x\nAl\0,1\nBo,2\n").frame["name"].to_list() == ["Al", "Bo"]


def test_short_row_has_missing_values_and_note():
    table = read_content("1.5,2,x\n3.5,4\n", header_line=0)
    assert table.frame.rows() == [(1.5, 2, "x"), (3.5, 4, None)]
    assert "Line 2" in table.notes[0]


@pytest.mark.parametrize("start", ["x^2", "x\x01", "BZh9", "PAR1", "ORC", "[id]", "{x}"])
def test_text_that_resembles_signature_is_read(start):
    assert read_content(f"term,weight\n{start},1\nz,2\n").frame.rows() == [(start, 1), ("z", 2)]
    assert read_content(f"{start},weight\na,1\nz,2\n").frame.columns == [start, "weight"]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("closing_row", [3, 8, 150])
@pytest.mark.parametrize("column_count", [2, 3])
def test_stray_quotes_never_merge_rows_silently(delimiter, closing_row, column_count):
    comments = ["ok"] * 200
    comments[2] = '"best fit'
    comments[closing_row] = 'screen of 24"'
    rows = [
        ["id", "comment", "score"],
        *([str(index), comment, "5"] for index, comment in enumerate(comments)),
    ]
    content = "".join(delimiter.join(row[:column_count]) + "\n" for row in rows)
    with pytest.raises(
        TableError, match=f"Line 4 .* line {closing_row + 2} closes.*quotes='literal'"
    ):
        read_content(content)
    assert read_content(content, quotes="literal").frame["comment"].to_list() == comments
    assert len(read_content(content, quotes="multiline")) == 202 - closing_row


@pytest.mark.parametrize(
    "cell",
    ["two\nlines", "Hi, there\nyou", "12 Main St,\nTown,\nUK", "costs 1,000\nor more", "a\n\nb, c"],
)
def test_cell_with_line_break_is_one_cell(cell):
    assert read_content(f'text,label\n"{cell}",x\nplain,y\n').frame["text"].to_list() == [
        cell,
        "plain",
    ]
    assert read_content(f'n,text\n1,"{cell}"\n2,plain\n').frame["text"].to_list() == [cell, "plain"]


@pytest.mark.parametrize("last_line", ["", "'tis,short\n"])
def test_escaped_formulas_round_trip(tmp_path, last_line):
    texts = ["+ve", "-ve", "@bo", "=A1", "'s-Hertogenbosch"]
    path = tmp_path / "escaped.csv"
    write_table(pl.DataFrame({"a": texts, "b": texts, "n": range(5)}), path)
    assert "'+ve" in path.read_text()
    path.write_text(path.read_text() + last_line)
    assert read_table(path).frame["a"].to_list()[:5] == texts


@pytest.mark.parametrize(
    "content",
    ['a, c\nx, "best\ny, ok\nz, fit"\nw, k\n', 'id,c,y\n1,"best,2\n2,ok\n3,fit",4\n4,ok,5\n'],
    ids=["padded delimiters", "short row"],
)
def test_stray_quotes_around_irregular_rows_are_rejected(content):
    with pytest.raises(TableError, match=r"Line 2 .* line 4 closes"):
        read_content(content)
    assert len(read_content(content, quotes="literal")) == 4
