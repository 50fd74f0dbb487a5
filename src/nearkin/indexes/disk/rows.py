"""`DiskRows`: the rows of one or many files, read on demand."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes.disk.files import DataFile, find_data_files
from nearkin.indexes.disk.shards import ArrayShard, ColumnKey, NpyShard, Shard, WatchedPath
from nearkin.utils.arrays import (
    Array,
    Ints,
    MatrixLike,
    Rows,
    compute_offsets,
    find_storage_dtype,
    is_ascending,
)
from nearkin.utils.dataset_files import PARQUET_SUFFIXES
from nearkin.utils.filesystem import FilePath
from nearkin.utils.introspection import hide_members
from nearkin.utils.memory import parse_memory_budget
from nearkin.utils.parallel import run_tasks, split_range, split_range_evenly
from nearkin.utils.state import set_module
from nearkin.utils.validation import MAX_ROWS, as_rows, check_all_values, check_parameter

_MAX_VALIDATION_CHUNK_BYTES = 2**23
_MAX_VALIDATION_THREADS = 8


def _parse_paths(source: Any) -> list[Path]:
    is_collection = isinstance(source, Iterable) and not isinstance(source, str)
    paths = list(source) if is_collection else [source]
    check_parameter(
        all(isinstance(path, str | os.PathLike) for path in paths),
        "source",
        type(source),
        "a file, a directory, a list of those, or a memory map",
    )
    return [Path(path).expanduser() for path in paths]


@set_module("nearkin")
@hide_members(
    "as_map", "check_unchanged", "has_paths", "is_mapped", "split_into_blocks", "validate"
)
class DiskRows:
    """Rows that stay in their files. Pass it to `fit` or an index as X, or to a search as queries.

    Parameters
    ----------
    source : path, list of paths, or memory-mapped array
        .npy and Parquet files, or directories of them, whose files are read in natural sort order.
        They must not change while in use.
    columns : list, optional
        The features: names in Parquet, where a column of lists counts as many, or positions in
        .npy. By default all columns, including numeric Hive partition keys.
    memory : int or str, optional
        The memory that a search may use for rows and queries, in bytes or as "500 MB". By default
        a quarter of the available memory, up to 2 GiB.

    Attributes
    ----------
    shape : tuple of (n_rows, n_features)
    dtype : dtype
        uint8, int8, float16, bfloat16, float32 or float64: the first that holds every column.
    column_names : list of str, or None
        The feature names, if each feature is a Parquet column.

    Examples
    --------
    >>> import tempfile, numpy as np, nearkin as nk
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/rows.npy", [[0.0, 0.0], [3.0, 4.0]])
    ...     nk.BruteForce(nk.DiskRows(directory)).query([[3.0, 3.0]])
    (array([[1.]]), array([[1]]))
    """

    ndim = 2

    def __init__(
        self,
        source: FilePath | Iterable[FilePath] | Array,
        *,
        columns: Iterable[ColumnKey] | None = None,
        memory: float | str | None = None,
    ) -> None:
        self.memory = parse_memory_budget(memory)
        self._columns: Sequence[ColumnKey] | None = None
        if columns is not None:
            self._columns = [columns] if isinstance(columns, str) else list(columns)
        # Rows from this position on are validated when first read; see `validate`.
        self._validated_count = MAX_ROWS
        self._allows_nan = False
        if isinstance(source, np.ndarray):
            self._open(source)
        else:
            self._open(find_data_files(_parse_paths(source)))

    def _open(self, source: Array | list[DataFile], stamps: Sequence[Any] = ()) -> None:
        """Open the shards. Files must still have their `stamps`, if those are given."""
        self._source = source
        self._files: list[WatchedPath] = []
        if isinstance(source, np.ndarray):
            shards: Iterable[Shard] = [ArrayShard(source, self._columns)]
        else:
            self._files = [WatchedPath(file.path) for file in source]
            for file, stamp in zip(self._files, stamps, strict=False):
                file.stamp = stamp
            shards = self._open_file_shards(source)
        self._shards = [shard for shard in shards if shard.row_count]
        if not (self._shards and self._shards[0].feature_count):
            raise ValueError("DiskRows found no rows, or no features in the first row.")
        first = self._shards[0]
        for shard in self._shards:
            if shard.feature_count != first.feature_count:
                raise ValueError(
                    f"{shard.name} has {shard.feature_count} features, but {first.name} has "
                    f"{first.feature_count}."
                )
        self._shard_offsets = compute_offsets(np.array([shard.row_count for shard in self._shards]))
        self.shape = int(self._shard_offsets[-1]), first.feature_count
        if len(self) > MAX_ROWS:
            raise ValueError(f"The files hold {len(self):,} rows; the limit is {MAX_ROWS:,}.")
        self.column_names = first.column_names
        self.dtype = find_storage_dtype({shard.dtype for shard in self._shards})

    def _open_file_shards(self, data_files: list[DataFile]) -> Iterator[Shard]:
        parquet_columns = self._columns
        for file, data_file in zip(self._files, data_files, strict=True):
            if file.path.suffix.lower() not in PARQUET_SUFFIXES:
                yield NpyShard(file, self._columns)
                continue
            from nearkin.indexes.disk.parquet import ParquetShard  # needs an optional dependency

            shard = ParquetShard(file, data_file.partition_values, parquet_columns, self.memory)
            if shard.row_count:
                parquet_columns = shard.columns  # later files may have another column order
            yield shard

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data, so that a pickle does not depend on the shard classes."""
        source: Array | list[tuple[str, dict[str, float]]]
        if isinstance(self._source, np.ndarray):
            self.check_unchanged()
            source = np.asarray(self._source)
        else:
            source = [(str(file.path), file.partition_values) for file in self._source]
        return {
            "source": source,
            "stamps": [file.stamp for file in self._files],
            "columns": self._columns,
            "memory": self.memory,
            "validated_count": self._validated_count,
            "allows_nan": self._allows_nan,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.memory = state["memory"]
        self._columns = state["columns"]
        self._validated_count = state["validated_count"]
        self._allows_nan = state["allows_nan"]
        source = state["source"]
        if not isinstance(source, np.ndarray):
            source = [DataFile(Path(path), values) for path, values in source]
        self._open(source, state["stamps"])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<DiskRows: {len(self):,} x {self.shape[1]} {self.dtype}, memory={self.memory:,}>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "This needs its rows in memory, so it does not take DiskRows. If they fit, pass "
            "rows[:]; else a part, such as rows[::100]."
        )

    def __getitem__(self, key: slice | ArrayLike) -> Array:
        """Return C-contiguous rows, by slice or by positions. A slice may be a read-only view."""
        if isinstance(key, slice):
            start, stop, step = key.indices(len(self))
            if step == 1 and start < stop:
                return self._read_validated_range(start, stop)
            return self._take(np.arange(start, stop, step))
        positions = np.asarray(key)
        if isinstance(key, tuple) or (positions.dtype.kind not in "iu" and positions.size):
            raise TypeError("DiskRows takes a slice of rows, or their positions.")
        rows = self._take(positions.astype(np.int64, copy=False).ravel())
        return rows.reshape(*positions.shape, self.shape[1])

    @property
    def size(self) -> int:
        """The number of values."""
        return self.shape[0] * self.shape[1]

    @property
    def has_paths(self) -> bool:
        """Whether the source is files, rather than an array."""
        return bool(self._files)

    @property
    def is_mapped(self) -> bool:
        """Whether every slice is a view of one file."""
        return self._get_view(0, len(self)) is not None

    @property
    def _row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    def check_unchanged(self) -> None:
        """Raise OSError if any file has changed. A read checks only the files that it uses."""
        for shard in self._shards:
            shard.check_unchanged()

    def split_into_blocks(self, extra_row_bytes: float = 0) -> list[slice]:
        """Return even row slices that fit half of `memory`, with `extra_row_bytes` for each row."""
        max_block_size = 1 + int(self.memory / 2 / (self._row_bytes + extra_row_bytes))
        return split_range_evenly(len(self), max_block_size)

    def validate(self, allow_nan: bool, thread_count: int) -> Self:
        """Return these rows, checked for the values that `fit` rejects in memory.

        Decoding Parquet only to validate it would cost as much as a search. So only its first
        chunk is validated now, and the returned copy validates other rows when it first reads them.
        """
        chunk_bytes = min(self.memory // (2 * _MAX_VALIDATION_THREADS), _MAX_VALIDATION_CHUNK_BYTES)
        chunks = split_range(len(self), 1 + chunk_bytes // self._row_bytes)
        if any(shard.is_encoded for shard in self._shards):
            rows = object.__new__(type(self))
            rows.__dict__ = self.__dict__.copy()
            rows._validated_count = 0
            rows._allows_nan = allow_nan
            rows._read_validated_range(0, chunks[0].stop)
            return rows

        def validate_chunk(chunk: slice) -> None:
            check_all_values(self[chunk], allow_nan, chunk.start)

        run_tasks(validate_chunk, chunks, min(thread_count, _MAX_VALIDATION_THREADS))
        return self

    def as_map(self, positions: Ints) -> Array:
        """Return the rows at ascending `positions` as a map of their file or a temporary one."""
        if len(positions) == len(self) and (view := self._get_view(0, len(self))) is not None:
            return view
        with tempfile.TemporaryFile() as file:
            for block in self.split_into_blocks(self._row_bytes):
                start, stop = np.searchsorted(positions, [block.start, block.stop])
                file.write(self[block][positions[start:stop] - block.start].view(np.uint8).data)
            file.flush()
            return np.memmap(file, self.dtype, "r", shape=(len(positions), self.shape[1]))

    def _find_shard(self, row: int) -> int:
        return int(np.searchsorted(self._shard_offsets, row, side="right")) - 1

    def _get_view(self, start: int, stop: int) -> Array | None:
        """Return the rows `start:stop` without a copy, if one file has them in kernel layout."""
        shard_index = self._find_shard(start)
        if stop > self._shard_offsets[shard_index + 1]:
            return None
        view = self._shards[shard_index].get_view()
        if view is None or view.dtype != self.dtype:
            return None
        if not (view.flags.c_contiguous and view.flags.aligned):
            return None
        offset = self._shard_offsets[shard_index]
        return view[start - offset : stop - offset]

    def _read_range(self, start: int, stop: int) -> Array:
        if (view := self._get_view(start, stop)) is not None:
            return view
        rows = np.empty((stop - start, self.shape[1]), self.dtype)
        for shard_index in range(self._find_shard(start), self._find_shard(stop - 1) + 1):
            offset = self._shard_offsets[shard_index]
            read_start = max(start, offset)
            read_stop = min(stop, self._shard_offsets[shard_index + 1])
            target = rows[read_start - start : read_stop - start]
            self._shards[shard_index].read(slice(read_start - offset, read_stop - offset), target)
        return rows

    def _read_validated_range(self, start: int, stop: int) -> Array:
        rows = self._read_range(start, stop)
        if stop > self._validated_count:
            try:
                check_all_values(rows, self._allows_nan, start)
            except ValueError as error:
                raise ValueError(f"{error} (X is the DiskRows that was given to fit.)") from None
            if start <= self._validated_count:
                self._validated_count = stop
        return rows

    def _take(self, positions: Ints) -> Array:
        if not is_ascending(positions):
            distinct_positions, inverse = np.unique(positions, return_inverse=True)
            return self._take(distinct_positions)[inverse]
        if len(positions) and not 0 <= positions[0] <= positions[-1] < len(self):
            raise IndexError(f"Positions must lie between 0 and {len(self) - 1}.")
        if len(positions) and positions[-1] >= self._validated_count:
            # Whole blocks are validated, so that an error can name its row.
            for block in self.split_into_blocks(3 * self._row_bytes):
                if block.start <= positions[-1] and block.stop > self._validated_count:
                    self._read_validated_range(block.start, block.stop)
        rows = np.empty((len(positions), self.shape[1]), self.dtype)
        boundaries = np.searchsorted(positions, self._shard_offsets)
        for shard_index in np.flatnonzero(np.diff(boundaries)):
            row_slice = slice(boundaries[shard_index], boundaries[shard_index + 1])
            shard_positions = positions[row_slice] - self._shard_offsets[shard_index]
            self._shards[shard_index].read(shard_positions, rows[row_slice])
        return rows


def as_row_source(X: MatrixLike) -> Rows:
    """Return `as_rows(X)`, or X itself if it is `DiskRows`, for callers that read by slices."""
    return X if isinstance(X, DiskRows) else as_rows(X)
