"""Detects that a memory-mapped file has been overwritten or truncated.

Reading such a mapping would return other data, or end the process with SIGBUS. Replacing or
deleting the file's path is harmless, since the mapping keeps the original file.
"""

import mmap
import os
import weakref
from typing import BinaryIO, Self

import numpy as np


def get_file_stamp(file: int | os.PathLike[str]) -> tuple[int, int]:
    """Return the size and modification time of a file, given its descriptor or path."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class MappedFileWatch:
    """Keeps a descriptor of `file`, which follows the mapped file rather than its path."""

    def __init__(self, file: BinaryIO) -> None:
        self._name = file.name
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._stamp = get_file_stamp(self._descriptor)

    def check_unchanged(self) -> None:
        """Raise OSError if the file has been written to since this watch was created."""
        if get_file_stamp(self._descriptor) != self._stamp:
            raise OSError(f"{self._name} has changed since it was memory-mapped. Load it again.")


class WatchedMapping(mmap.mmap):
    """A read-only mapping of a whole file, with a watch that starts before any byte is read."""

    watch: MappedFileWatch

    def __new__(cls, file: BinaryIO) -> Self:
        mapping = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.watch = MappedFileWatch(file)
        return mapping


def watch_mapped_array(array: object) -> MappedFileWatch | None:
    """Return a watch of the named file that `array` is a view of, or None if there is none."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            if array.mode in ("r+", "w+"):
                array.flush()  # only a write to a clean page updates the modification time
            try:
                with open(array.filename, "rb") as file:
                    return MappedFileWatch(file)
            except FileNotFoundError:  # nothing can open a deleted file to change it
                return None
        array = array.base
    return array.watch if isinstance(array, WatchedMapping) else None
