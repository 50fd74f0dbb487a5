"""Identify the version of the sources that a process compiles."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


def compute_digest(content: bytes) -> str:
    """Return a 64-bit checksum of `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()[:16]


def _get_file_version(path: Path) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


class SourceSnapshot:
    """The files under `root` that match the glob `patterns`, as they are at construction."""

    def __init__(self, root: Path, patterns: Iterable[str]) -> None:
        paths = sorted(path for pattern in patterns for path in root.glob(pattern))
        try:
            # Versions are read first, so that a write during hashing counts as a change.
            self._versions = {path: _get_file_version(path) for path in paths if path.is_file()}
            content = b"\0".join(path.read_bytes() for path in self._versions)
        except OSError:
            self._versions = {}
            content = b""
        self.digest = compute_digest(content)

    def is_current(self) -> bool:
        """Return whether the files could be read, and none has been written since.

        Modules load lazily, so after a write the process may hold a mixture of versions, which no
        digest describes.
        """
        try:
            versions = {path: _get_file_version(path) for path in self._versions}
        except OSError:
            return False
        return bool(versions) and versions == self._versions
