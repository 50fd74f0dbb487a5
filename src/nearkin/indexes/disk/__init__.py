"""Rows that stay in files: `rows` reads them, and `segment` searches them a block at a time."""

from nearkin.indexes.disk.rows import DiskRows, as_row_source

__all__ = ["DiskRows", "as_row_source"]
