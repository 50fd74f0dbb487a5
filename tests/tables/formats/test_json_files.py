import pandas as pd
import pytest

from nearkin.tables.errors import TableError
from nearkin.tables.reading import read_chunks
from tests.tables.samples import open_content, read_content


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_pandas_orientations_are_read(orient):
    frame = pd.DataFrame({"x": [1.5, None, 3], "kind": ["a", "b", "a"]})
    table = read_content(frame.to_json(orient=orient, indent=1).encode("utf-8-sig"))
    assert table.frame["x", "kind"].rows() == [(1.5, "a"), (None, "b"), (3, "a")]


@pytest.mark.parametrize(
    "content",
    [
        '{"x": [1], "y": ["a"]}',
        '{"x": 1, "y": "a"}\n',
        '{"rows": [{"x": 1, "y": "a"}]}',
        '{"count": 1, "rows": [{"x": 1, "y": "a"}]}',
    ],
)
def test_single_object_is_read(content):
    assert read_content(content).frame.to_dicts() == [{"x": 1, "y": "a"}]


@pytest.mark.usefixtures("small_batches")
def test_json_lines_may_vary_in_keys_and_types():
    content = (
        '{"x": 1, "on": null}\n' * 30 + '\n{"x": "N/A", "late": "a"}\n{"x": 2.5, "on": true}\n'
    )
    table = read_content(content)
    assert table.frame.tail(3).rows() == [(1, None, None), (None, None, "a"), (2.5, "true", None)]
    assert table.lines[-3:].tolist() == [30, 32, 33]


@pytest.mark.usefixtures("small_batches")
def test_nested_values_do_not_stop_reading():
    nested = ["null"] * 20 + ['{"a": 1}', '{"b": [{}]}', '[1, "x", []]'] * 5
    table = read_content("".join(f'{{"x": 1, "extra": {value}}}\n' for value in nested))
    assert (table.schema.kinds, len(table)) == ({"x": "number", "extra": "other"}, 35)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"x": 1}\n{"x": 2}\n{"x": }\n', "line 3, column 7"),
        ('[{"x": 1},\n {"x": 2]', "line 2, column 9"),
        ('{"x": 1}\n[2]\n', "Line 2 .* not a JSON object"),
        ("[[1, 2], [3, 4]]", "not an array of objects"),
        ('[{"x": 1}, 2]', "Record 2"),
        ('{"x": [1, 2], "y": [1]}', "one length"),
        ("[" * 200_000, "JSON"),
        ("{}", "no rows"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_json_is_rejected_with_location(content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)


@pytest.mark.parametrize("body", ['[{"x": 1}, {"x": 2}]', '{"x": 1}\n{"x": 2}'])
@pytest.mark.parametrize("template", ["```json\n{}\n```\n", "# export\n{}\n", "// export\n\n{}"])
def test_comment_lines_are_skipped(body, template):
    assert read_content(template.format(body)).frame["x"].to_list() == [1, 2]


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_orientation_with_text_keys_follows_value_types(orient):
    frame = pd.DataFrame({"x": [1.5, 2.5], "kind": ["a", "b"]}, ["first", "second"])
    table = read_content(frame.to_json(orient=orient))
    assert table.frame["x", "kind"].rows() == [(1.5, "a"), (2.5, "b")]


@pytest.mark.usefixtures("small_batches")
def test_read_chunks_finds_key_that_first_appears_in_later_chunk():
    schema = read_content("x,late\n1,2.5\n").schema
    content = '{"x": 1}\n' * 100 + '{"x": 2, "late": 7}\n'
    chunks = list(read_chunks(open_content(content), schema))
    assert len(chunks) > 1
    assert [value for chunk in chunks for value in chunk.frame["late"]] == [None] * 100 + [7]


def test_integer_beyond_float_range_is_not_a_crash():
    table = read_content(f'[{{"x": {10**400}}}, {{"x": 1.5}}]')
    assert table.frame["x"].to_list() == [str(10**400), "1.5"]
