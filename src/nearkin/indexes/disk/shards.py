"""A shard: the rows of one file or array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nearkin.utils.arrays import BFLOAT16, Array, Ints
from nearkin.utils.file_watch import get_file_stamp, watch_mapped_array
from nearkin.utils.validation import check_values, has_numeric_dtype, is_integer

_MAX_COPY_VALUES = 2**17  # bounds the temporary arrays of a read
_FINGERPRINT_ROWS = 16
_FINGERPRINT_COLUMNS = 64

type ColumnKey = str | int


def copy_exactly(target: Array, values: Array, first_row: int) -> None:
    """Copy `values` to `target`, and reject integers that float64 would round."""
    if values.dtype.kind in "iu":
        check_values(values, False, first_row)
    with np.errstate(over="ignore"):  # infinity is rejected later, with its row and column
        target[...] = values


class WatchedPath:
    """A file that must not change, since row ids and labels depend on row positions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp = get_file_stamp(path)

    def check_unchanged(self) -> None:
        if get_file_stamp(self.path) != self.stamp:
            raise OSError(f"{self.path} has changed since DiskRows opened it. Open and fit again.")


class Shard(ABC):
    name: str
    row_count: int
    feature_count: int
    dtype: np.dtype[Any]
    """A type that holds every column."""
    column_names: list[str] | None = None
    is_encoded: ClassVar[bool] = False
    """Whether reading takes far longer than copying."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise OSError if the rows have changed since the shard was opened."""

    def get_view(self) -> Array | None:
        """Return all rows without reading them, or None if that is impossible."""
        return None

    @abstractmethod
    def read(self, positions: slice | Ints, target: Array) -> None:
        """Fill `target` with the rows at `positions`, which ascend."""


class _MatrixShard(Shard):
    """Rows that NumPy can index directly."""

    def __init__(self, array: Array, name: str, columns: Sequence[ColumnKey] | None) -> None:
        if array.ndim != 2 or not has_numeric_dtype(array):
            raise ValueError(
                f"{name} must hold a two-dimensional array of numbers, not one of "
                f"{array.dtype} with shape {array.shape}."
            )
        self.name = name
        self.dtype = array.dtype
        self.row_count, self.feature_count = array.shape
        self._columns: Ints | None = None
        if columns is not None:
            valid_columns = range(self.feature_count)
            if not all(is_integer(column) and column in valid_columns for column in columns):
                raise ValueError(
                    f"For {name}, columns must be positions below {self.feature_count}."
                )
            self._columns = np.array(columns, np.int64)
            self.feature_count = len(columns)

    @abstractmethod
    def get_array(self) -> Array:
        """Return all rows and columns, after `check_unchanged`."""

    def get_view(self) -> Array | None:
        return self.get_array() if self._columns is None else None

    def read(self, positions: slice | Ints, target: Array) -> None:
        array = self.get_array()
        chunk_size = 1 + _MAX_COPY_VALUES // array.shape[1]
        for start in range(0, len(target), chunk_size):
            target_chunk = target[start : start + chunk_size]
            if isinstance(positions, slice):
                first_row = positions.start + start
                values = array[first_row : first_row + len(target_chunk)]
            else:
                first_row = 0
                values = array[positions[start : start + chunk_size]]
            if self._columns is not None:
                values = values[:, self._columns]
            copy_exactly(target_chunk, values, first_row)


class ArrayShard(_MatrixShard):
    """An array, usually a memory map, that the caller has opened."""

    def __init__(self, array: Array, columns: Sequence[ColumnKey] | None) -> None:
        self._array = np.asarray(array)
        super().__init__(self._array, "The array", columns)
        self._watch = watch_mapped_array(array)
        # A write through a mapping does not always update the file's modification time.
        self._sample = self._array[:: 1 + len(array) // _FINGERPRINT_ROWS, :_FINGERPRINT_COLUMNS]
        self._fingerprint = self._sample.tobytes()

    def check_unchanged(self) -> None:
        if self._watch is not None:
            self._watch.check_unchanged()  # first, since reading a truncated file is fatal
        if self._sample.tobytes() != self._fingerprint:
            raise OSError("The array has changed since DiskRows opened it. Open and fit again.")

    def get_array(self) -> Array:
        self.check_unchanged()
        return self._array


class NpyShard(_MatrixShard):
    """Maps its file for each read, so that a directory of thousands keeps no files open."""

    def __init__(self, file: WatchedPath, columns: Sequence[ColumnKey] | None) -> None:
        self._file = file
        super().__init__(self.get_array(), str(file.path), columns)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def get_array(self) -> Array:
        self.check_unchanged()
        path = self._file.path
        try:
            array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except ValueError as error:
            raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
        # `numpy.save` records bfloat16 as two untyped bytes.
        return array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array
