import contextlib
import dataclasses
import io
import struct
from datetime import datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nearkin as nk
from nearkin.tables.columns import ColumnSource
from nearkin.tables.errors import TableError
from nearkin.tables.formats.arrow import list_parquet_parts
from nearkin.tables.roles import infer_roles
from tests.tables.samples import read_content


def write_parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def write_feather(table):
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def test_int96_dates_outside_nanosecond_range_are_kept():
    dates = [datetime(9999, 12, 31), datetime(1650, 6, 1)]
    content = write_parquet(
        pa.table({"until": dates}), use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read_content(content).frame["until"].to_list() == dates


class GeometryType(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return b"{}"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


@pytest.mark.parametrize("write", [write_parquet, write_feather])
def test_unusual_arrow_types_are_read_or_left_out(write):
    point = struct.pack("<BIdd", 1, 1, 1.0, 2.0)
    columns = {
        "offset": pa.array([0], pa.timestamp("us", "+05:30")),
        "wide_decimal": pa.array([Decimal("1.5")], pa.decimal256(50, 2)),
        "short_decimal": pa.array([Decimal("2.5")], pa.decimal256(9, 2)),
        "json": pa.array(["{}"], pa.json_()),
        "month": pa.array(pd.period_range("1970-03", periods=1, freq="M")),
        "geometry": pa.ExtensionArray.from_storage(GeometryType(), pa.array([point])),
        "nested": pa.array([[Decimal(1)]], pa.list_(pa.decimal256(50, 2))),
    }
    table = read_content(write(pa.table(columns)))
    assert table.frame.row(0)[:5] == (datetime(1970, 1, 1, 5, 30), 1.5, 2.5, "{}", 2)
    assert list(table.schema.kinds.values())[5:] == ["other", "other"]


def test_integer_categorical_in_feather_stays_categorical():
    table = pa.Table.from_pandas(pd.DataFrame({"shop": pd.Categorical([7, 2, None])}))
    assert read_content(write_feather(table)).frame["shop"].to_list() == ["7", "2", None]


def test_pandas_index_is_not_a_feature():
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5]}, [7, 7, 2])
    assert read_content(frame.to_parquet()).schema.names == ["x"]
    named = read_content(frame.rename_axis("shop").to_parquet())
    assert infer_roles(ColumnSource(named), None)[0] == {"x": "number", "shop": "id"}


@pytest.fixture
def hive_directory(tmp_path):
    frame = pd.DataFrame(
        {"x": [1.5, 2.5, 3.5, 4.5], "year": [9, 10, 10, 9], "city": ["a/b", "c", None, "a/b"]}
    )
    frame.to_parquet(tmp_path / "table", partition_cols=["year", "city"])
    (tmp_path / "table" / "_SUCCESS").touch()
    return tmp_path / "table"


def test_hive_partitions_are_columns(hive_directory):
    expected = [(1.5, 9, "a/b"), (4.5, 9, "a/b"), (3.5, 10, None), (2.5, 10, "c")]
    table = nk.read_table(hive_directory)
    assert (table.frame.rows(), table.lines.tolist()) == (expected, [1, 2, 3, 4])
    heads = [dataclasses.replace(part, row_count=1) for part in list_parquet_parts(hive_directory)]
    assert nk.read_table(heads).frame.rows() == [expected[0], *expected[2:]]


def test_directory_with_other_columns_is_rejected(hive_directory):
    pl.DataFrame({"z": [1]}).write_parquet(hive_directory / "z.parquet")
    with pytest.raises(TableError, match=r"z\.parquet has other columns"):
        nk.read_table(hive_directory)


def test_delta_lake_directory_is_rejected(hive_directory):
    (hive_directory / "_delta_log").mkdir()
    with pytest.raises(TableError, match="Delta Lake"):
        nk.read_table(hive_directory)


def test_truncated_parquet_file_is_rejected():
    with pytest.raises(TableError, match="damaged Parquet file"):
        read_content(b"PAR1\x15\x00 cut short")


@pytest.mark.parametrize("write", [write_parquet, write_feather])
def test_flipped_bit_raises_only_table_error(write, rng, capfd):
    frame = pd.DataFrame({"x": rng.random(20), "word": rng.choice(["a", "bb"], 20)})
    content = write(pa.Table.from_pandas(frame))
    read_count = 0
    for bit in rng.integers(0, 8 * len(content), 120):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(TableError):
            read_content(bytes(damaged))
            read_count += 1
    assert 0 < read_count < 120
    assert not capfd.readouterr().err


def test_negative_value_count_in_page_header_is_rejected():
    """Polars' reader aborts the process on this file, when it allocates for the values."""
    frame = pl.DataFrame({"x": [1.5, 2.5, None], "w": ["a", "bb", "a"]})
    frame.write_parquet(file := io.BytesIO(), statistics=False)
    content = bytearray(file.getvalue())
    assert content[12] == 2 * len(frame)  # zigzag-encoded, so the lowest bit is the sign
    content[12] ^= 1
    with pytest.raises(TableError, match="damaged Parquet file"):
        read_content(bytes(content))


@pytest.mark.parametrize(
    "create_source",
    [
        lambda table: table,
        lambda table: io.BytesIO(write_parquet(table)),
        lambda table: io.BytesIO(table.to_pandas().to_json(orient="records", lines=True).encode()),
    ],
    ids=["frame", "Parquet", "JSON Lines"],
)
def test_empty_and_pattern_names_are_escaped_as_in_csv(create_source):
    table = pa.table({"x": [1, 2], "": [3, 4], "*": [5, 6], "^a$": ["b", "c"]})
    expected = read_content("x,,*,^a$\n1,3,5,b\n2,4,6,c\n").frame
    assert expected.columns == ["x", "unnamed_1", "*_", "^a$_"]
    assert nk.read_table(create_source(table)).frame.equals(expected)
