"""Decodes a Parquet file in small batches, however large its row groups are.

This uses PyArrow, since Polars decodes a whole row group at once.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nearkin.indexes.disk.shards import ColumnKey, Shard, WatchedPath, copy_exactly
from nearkin.utils.arrays import COMPACT_DTYPES, Array, Ints, compute_offsets

_READ_BUFFER_BYTES = 2**14
_MAX_BATCH_VALUES = 2**19
_BUDGET_BYTES_PER_BATCH_VALUE = 256
# A column's decoder holds a dictionary, and one page both compressed and decompressed.
_DECODER_BYTES_PER_ROW = 24
_MAX_DECODER_BYTES = 3 * 2**20


def _is_list_type(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _may_have_nulls(metadata: pq.FileMetaData, name: str) -> bool:
    """Return False if the statistics of every row group rule out nulls in the column `name`."""
    paths = (metadata.schema.column(index).path for index in range(metadata.num_columns))
    indices = [index for index, path in enumerate(paths) if f"{path}.".startswith(f"{name}.")]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    statistics = (group.column(index).statistics for group in groups for index in indices)
    return any(entry is None or entry.null_count != 0 for entry in statistics)


def _get_numpy_dtype(field: pa.Field, metadata: pq.FileMetaData, file_name: str) -> np.dtype[Any]:
    value_type = field.type.value_type if _is_list_type(field.type) else field.type
    type_checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(is_type(value_type) for is_type in type_checks):
        raise ValueError(
            f"Column {field.name!r} of {file_name} holds {field.type}, not numbers. "
            "Name the features with columns=[...]."
        )
    dtype = np.dtype(value_type.to_pandas_dtype())
    is_byte_list = _is_list_type(field.type) and dtype in (np.int8, np.uint8)
    if is_byte_list and not _may_have_nulls(metadata, field.name):
        return dtype
    # A missing value is NaN.
    return np.result_type(dtype, np.float16 if dtype in COMPACT_DTYPES else np.float32)


class _Column(NamedTuple):
    name: str
    first_feature: int
    feature_count: int

    @property
    def features(self) -> slice:
        return slice(self.first_feature, self.first_feature + self.feature_count)


class _BatchCursor:
    """Reads forward from the start of a row group. The current batch has the rows `start:stop`."""

    def __init__(self, batches: Iterator[pa.RecordBatch], first_row: int) -> None:
        self._batches = batches
        self._batch = None
        self.start = self.stop = first_row

    def seek(self, row: int) -> pa.RecordBatch:
        """Return the batch that holds `row`."""
        while self.stop <= row:
            self._batch = batch = next(self._batches)
            self.start = self.stop
            self.stop += len(batch)
        return self._batch


class ParquetShard(Shard):
    """A column of numbers is one feature, and a column of equally long lists is several."""

    is_encoded = True

    def __init__(
        self,
        file: WatchedPath,
        partition_values: Mapping[str, float],
        columns: Sequence[ColumnKey] | None,
        memory: int,
    ) -> None:
        self.name = str(file.path)
        self._file = file
        self._memory = memory
        self._idle_cursors: dict[int, _BatchCursor] = {}  # by process id; removed while in use
        with self._translate_errors(), self._open() as reader:
            schema = reader.schema_arrow
            row_groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
            group_sizes = [row_group.num_rows for row_group in row_groups]
            self._group_offsets = compute_offsets(np.array(group_sizes, np.int64))
            self.row_count = sum(group_sizes)
            # Some writers repeat a partition's column inside its files.
            self._constants = {
                name: value for name, value in partition_values.items() if name not in schema.names
            }
            self.columns = self._select_columns(schema, columns)
            self._map_features(reader, schema)
        decoder_bytes = _READ_BUFFER_BYTES + _DECODER_BYTES_PER_ROW * max(group_sizes, default=0)
        self._max_open_columns = max(memory // 4 // min(decoder_bytes, _MAX_DECODER_BYTES), 1)

    def _select_columns(self, schema: pa.Schema, columns: Sequence[ColumnKey] | None) -> list[str]:
        names = [*schema.names, *self._constants]
        if columns is None:
            index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
            columns = [name for name in names if name not in index_columns]
        if unknown := [name for name in columns if names.count(name) != 1]:
            raise ValueError(f"{self.name} has no column {unknown[0]!r}, or has it twice.")
        return [str(name) for name in columns]

    def _map_features(self, reader: pq.ParquetFile, schema: pa.Schema) -> None:
        """Assign each column its features, and find a dtype that holds all columns."""
        self._stored_columns: list[_Column] = []
        self._constant_columns: list[_Column] = []
        self.feature_count = 0
        self.dtype = np.dtype(np.bool_)  # which every column's dtype holds
        self.column_names = self.columns
        for name in self.columns:
            column = _Column(name, self.feature_count, 1)
            if name in self._constants:
                value = self._constants[name]
                fits_float32 = np.isnan(float(value)) or (abs(value) < 2**24 and value % 1 == 0)
                dtype = np.dtype(np.float32 if fits_float32 else np.float64)
                self._constant_columns.append(column)
            else:
                field = schema.field(name)
                dtype = _get_numpy_dtype(field, reader.metadata, self.name)
                if _is_list_type(field.type):
                    column = column._replace(feature_count=self._read_list_length(reader, name))
                    self.column_names = None
                self._stored_columns.append(column)
            self.feature_count += column.feature_count
            self.dtype = np.result_type(self.dtype, dtype)

    def _read_list_length(self, reader: pq.ParquetFile, name: str) -> int:
        if not self.row_count:
            return 1
        first_list = next(reader.iter_batches(1, columns=[name], use_threads=False))[0][0]
        return len(first_list) if first_list.is_valid else 0

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def _open(self) -> pq.ParquetFile:
        self.check_unchanged()
        return pq.ParquetFile(
            self._file.path,
            page_checksum_verification=True,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
        )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, StopIteration) as error:
            raise ValueError(f"{self.name} is not a whole Parquet file: {error}") from None

    def read(self, positions: slice | Ints, target: Array) -> None:
        self.check_unchanged()
        if isinstance(positions, slice):
            rows = np.arange(positions.start, positions.stop)
        else:
            rows = positions
        for column in self._constant_columns:
            value = np.array([[self._constants[column.name]]])
            copy_exactly(target[:, column.features], value, int(rows[0]))
        with self._translate_errors():
            if not 0 < len(self._stored_columns) <= self._max_open_columns:
                for columns in batched(self._stored_columns, self._max_open_columns, strict=False):
                    self._read_columns(rows, columns, target, None)
                return
            cursor = self._idle_cursors.pop(os.getpid(), None)
            cursor = self._read_columns(rows, self._stored_columns, target, cursor)
            if cursor and isinstance(positions, slice) and positions.stop < self.row_count:
                self._idle_cursors[os.getpid()] = cursor  # the next block starts at this row

    def _read_columns(
        self, rows: Ints, columns: Sequence[_Column], target: Array, cursor: _BatchCursor | None
    ) -> _BatchCursor | None:
        """Fill the features of `columns` in `target`, and return the last cursor."""
        start = 0
        while start < len(rows):
            first_row = int(rows[start])
            cursor = self._get_cursor(first_row, columns, cursor)
            batch = cursor.seek(first_row)
            stop = int(np.searchsorted(rows, cursor.stop))
            batch_rows = rows[start:stop] - cursor.start
            is_contiguous = batch_rows[-1] - batch_rows[0] == len(batch_rows) - 1
            selection = slice(batch_rows[0], batch_rows[-1] + 1) if is_contiguous else batch_rows
            for column in columns:
                values = self._decode_column(batch[column.name], column, cursor.start)
                copy_exactly(target[start:stop, column.features], values[selection], first_row)
            start = stop
        return cursor

    def _get_cursor(
        self, row: int, columns: Sequence[_Column], cursor: _BatchCursor | None
    ) -> _BatchCursor:
        """Return `cursor` if it reaches `row` no later than a new one at the row's group would."""
        group = int(np.searchsorted(self._group_offsets, row, side="right")) - 1
        group_start = int(self._group_offsets[group])
        if cursor and cursor.start <= row and group_start <= cursor.stop:
            return cursor
        batch_values = min(_MAX_BATCH_VALUES, self._memory // _BUDGET_BYTES_PER_BATCH_VALUE)
        feature_count = sum(column.feature_count for column in columns)
        batches = self._open().iter_batches(
            batch_size=1 + batch_values // max(feature_count, 1),
            row_groups=range(group, len(self._group_offsets) - 1),
            columns=[column.name for column in columns],
            use_threads=False,
        )
        return _BatchCursor(batches, group_start)

    def _decode_column(self, values: pa.Array, column: _Column, first_row: int) -> Array:
        """Return one column of a batch, with shape (n_rows, column.feature_count)."""
        shape = len(values), column.feature_count
        if _is_list_type(values.type):
            lengths = np.nan_to_num(values.value_lengths().to_numpy(zero_copy_only=False))
            is_invalid = (lengths != column.feature_count) | (lengths == 0)
            if is_invalid.any():
                row = is_invalid.argmax()
                raise ValueError(
                    f"In {self.name}, the lists of column {column.name!r} must be equally long and "
                    f"not empty, but row {first_row + row} has {lengths[row]:.0f} values and row 0 "
                    f"has {column.feature_count}."
                )
            values = values.flatten()
        if values.null_count:
            values = values.cast(pa.float64())
        return values.to_numpy(zero_copy_only=False).reshape(shape)
