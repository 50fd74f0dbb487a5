import pytest

from nearkin.tables.errors import TableError
from tests.tables.samples import read_content


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        ("Report, final\n\nname;x\na;1,5\nb;2,5\n", 2),
        ("^a$,*\n1,x\n2,y\n\x1a", 2),
        ("a,b\n1,1\n2,2\n3,3\n", 3),
        ("a,b\n\n1,2\n3,4\n", 2),
        (",a,b\nx,p,q\ny,r,s\nz,t,u\n", 3),
        ("a,b,c\n1,,\n4,5,6\n7,8,9\n", 3),
        ("a,b,c\nNA,NA,NA\n4,5,6\n7,8,9\n", 3),
        ("0,1,2\n5,3,8\n1,1,4\n", 2),
        ("land,2019,2020\nx,3,8\ny,1,4\n", 2),
        ("# id,a\n1,3\n2,4\n", 2),
        ('a,b\n5" disk,1\n3" disk,2\n', 2),
        ("x\n1\n2\n", 2),
        ("name,x,y\n,-,-\na,1,2\nb,3,4\n", 2),
    ],
)
def test_header_detection_keeps_data_rows(content, row_count):
    assert len(read_content(content)) == row_count


def test_second_table_in_file_is_not_chosen_silently():
    upper = "name,x,y\na,1,2\nb,2,2\nc,3,2\nd,4,2\n\n"
    lower = "city,x,q,r\nu,1,2,3\nv,4,5,6\nw,1,1,1\n"
    for labels in ([], ["x"]):
        with pytest.raises(TableError, match=r"Line 1 .* line 7 another.*header_line=7"):
            read_content(upper + lower, labels=labels)
    assert read_content(upper + lower, header_line=7).frame["city"].to_list() == ["u", "v", "w"]
    assert len(read_content(upper + lower, labels=["city"])) == 3
    assert len(read_content("Exported,2024-01-01\nBy,me\nRows,3\nVersion,2\n\n" + lower)) == 3


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", " "])
def test_header_without_row_name_cell_is_read(delimiter):
    content = '"mass"|"span"\n"a"|1.5|7\n"b"|2.5|9\n"c"|3.5|8\n'.replace("|", delimiter)
    table = read_content(content)
    assert table.frame.to_dict(as_series=False) == {
        "unnamed_0": ["a", "b", "c"],
        "mass": [1.5, 2.5, 3.5],
        "span": [7, 9, 8],
    }
    assert read_content(content, table.schema.select(["span"])).frame["span"].to_list() == [7, 9, 8]


def format_body(row_count):
    return "".join(
        f"{index}.5,{index % 7},{'yes' if index % 3 else 'no'}\n" for index in range(row_count)
    )


@pytest.mark.parametrize("row_count", [12, 150])
@pytest.mark.parametrize(
    "metadata",
    [
        "continuous,continuous,discrete\n,,class\n",
        "How old are you?,How many visits?,Would you return?\n"
        '"{""ImportId"":""Q1""}","{""ImportId"":""Q2""}","{""ImportId"":""Q3""}"\n',
        "#age,#visits,#returns\n",
        "float,int,string\n",
        "years,count,\n",
    ],
    ids=["types and flags", "survey", "tags", "types", "units"],
)
def test_metadata_rows_below_header_are_skipped(metadata, row_count):
    header = "age,visits,returns\n"
    table = read_content(header + metadata + format_body(row_count))
    assert table.frame.equals(read_content(header + format_body(row_count)).frame)
    assert len(table.notes) == metadata.count("\n")


def test_metadata_row_above_categories_is_skipped():
    body = "".join(
        f"{'agree' if index % 2 else 'disagree'},{'ab'[index % 2]},{'xyz'[index % 3]}\n"
        for index in range(30)
    )
    content = "q1,q2,q3\nIs it good?,Which group?,Which site?\n" + body
    assert len(read_content(content)) == 30
    assert len(read_content(content, header_line=1)) == 31


@pytest.mark.parametrize("first_row", ["absent,absent,no\n", "lost,3,maybe\n", "53 kg,<5,maybe\n"])
def test_first_row_with_invalid_cells_is_not_metadata(first_row):
    with pytest.raises(TableError, match="Line 2 "):
        read_content("age,visits,returns\n" + first_row + format_body(60))
