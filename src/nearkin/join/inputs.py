"""The inputs of a join as batches: points to search, and the cells that go with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin.indexes import DiskRows
from nearkin.indexes.disk.files import list_data_files
from nearkin.join.featurizers import JoinFeaturizer
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import ParquetPart
from nearkin.tables.options import ReadOptions, is_path
from nearkin.tables.parsing.text import trim_cells
from nearkin.tables.reading import TypedTable, read_table
from nearkin.tables.schema import Schema
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Rows, stack_rows
from nearkin.utils.memory import parse_memory_budget

type NoteCallback = Callable[[str], None]

_MAX_SAMPLE_VALUES = 1 << 23
_MIN_SAMPLE_ROWS = 1000


class PointBatch(NamedTuple):
    points: Rows
    cells: pl.DataFrame
    """The column "id", and then any columns to show."""


def _get_path(source: Source) -> Path | None:
    return Path(str(source)) if is_path(source) else None


def open_array(source: Source) -> Rows | None:
    """Return the rows if `source` is an array or .npy files, which stay on disk; else None."""
    if path := _get_path(source):
        files = list_data_files(path) if path.is_dir() else [path]
        return DiskRows(files) if all(file.suffix.lower() == ".npy" for file in files) else None
    if isinstance(source, np.ndarray) and (source.ndim != 2 or not source.size):
        raise TableError(f"Expected a non-empty 2-D array; got the shape {source.shape}.")
    return source if isinstance(source, np.ndarray | DiskRows) else None


def create_array_batch(rows: Rows) -> PointBatch:
    """Return `rows` with their positions, from 0, as ids."""
    return PointBatch(rows, pl.DataFrame({"id": np.arange(len(rows))}))


def load_if_small(rows: Rows) -> Rows:
    """Read `DiskRows` into memory if they fit its budget."""
    is_small = isinstance(rows, DiskRows) and rows.size * rows.dtype.itemsize <= rows.memory
    return rows[:] if is_small else rows


def concatenate_batches(batches: Iterable[PointBatch], spill_directory: Path) -> PointBatch | None:
    """Return one batch, or None without rows. Dense points beyond the budget go to disk."""
    point_arrays: list[Rows] = []
    spill_files: list[Path] = []
    cell_frames = []
    remaining_bytes = parse_memory_budget(None)
    for points, cells in batches:
        if cells.is_empty():
            continue
        point_arrays.append(points)
        cell_frames.append(cells)
        if isinstance(points, np.ndarray):
            remaining_bytes -= points.nbytes
        while remaining_bytes < 0 and point_arrays:
            spill_files.append(spill_directory / f"{len(spill_files)}.npy")
            np.save(spill_files[-1], point_arrays.pop(0))
    if not cell_frames:
        return None
    return PointBatch(
        DiskRows(spill_files) if spill_files else stack_rows(point_arrays),
        pl.concat(cell_frames, how="vertical_relaxed", rechunk=True),
    )


def find_parquet_parts(source: Source) -> list[ParquetPart] | None:
    """Return the files, in order, if `source` is a Parquet file or a directory."""
    path = _get_path(source)
    if path is None or not (
        path.is_dir() or (path.suffix.lower() == ".parquet" and path.is_file())
    ):
        return None
    from nearkin.tables.formats.arrow import list_parquet_parts

    return list_parquet_parts(path.absolute())


def sample_parquet_parts(parts: list[ParquetPart]) -> list[ParquetPart]:
    """Return all the rows if they are few, else the first rows of each file."""
    row_limit = max(_MAX_SAMPLE_VALUES // max(parts[0].row_size, 1), _MIN_SAMPLE_ROWS)
    if sum(part.row_count for part in parts) <= row_limit:
        return parts
    part_limit = row_limit // len(parts) + 1
    return [replace(part, row_count=min(part.row_count, part_limit)) for part in parts]


@dataclass(frozen=True)
class JoinInput:
    """Converts one side of a join into batches. Ids default to a pandas index, or row numbers."""

    featurizer: JoinFeaturizer
    schema: Schema
    id: str | None
    is_id_optional: bool = False
    shown_names: Sequence[str] = ()
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def _get_ids(self, table: TypedTable, row_offset: int) -> pl.Series:
        if self.id and not self.is_id_optional:
            ids = table.require_ids(self.id)
        elif (optional_ids := table.find_ids(self.id)) is not None:
            ids = optional_ids
        else:
            return pl.Series(np.arange(len(table)) + row_offset + 1)
        return trim_cells(ids) if ids.dtype == pl.String else ids

    def convert(self, table: TypedTable, row_offset: int, notify: NoteCallback) -> PointBatch:
        """Return the rows of `table` that can be compared, and report the others."""
        for note in table.notes:
            notify(note)
        shown_cells = {
            f"neighbor_{name}": table.cells[table.find_column(name)] for name in self.shown_names
        }
        cells = pl.DataFrame({"id": self._get_ids(table, row_offset), **shown_cells})
        if not len(table):
            return PointBatch(np.empty((0, 0)), cells)
        points, is_comparable = self.featurizer.transform(table)
        if is_comparable.all():
            return PointBatch(points, cells)
        excluded_rows = np.flatnonzero(~is_comparable)
        notify(
            f"Rows excluded for missing values in the compared columns: {len(excluded_rows):,}, "
            f"the first on {table.locate_row(excluded_rows[0])}."
        )
        return PointBatch(points[is_comparable], cells.filter(is_comparable))

    def convert_chunks(
        self, chunks: Iterable[TypedTable], notify: NoteCallback
    ) -> Iterator[PointBatch]:
        row_offset = 0
        for chunk in chunks:
            yield self.convert(chunk, row_offset, notify)
            row_offset += len(chunk)

    def read_part(self, parts: Mapping[Path, tuple[ParquetPart, int]], path: Path) -> PointBatch:
        """Read one file on a Dask worker, which cannot deliver notes. `parts` has row offsets."""
        part, row_offset = parts[path]
        table = read_table(part, self.schema, **self.read_options)
        return self.convert(table, row_offset, lambda note: None)
