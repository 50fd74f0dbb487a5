"""Read the rows to predict or explain, in chunks."""

from collections.abc import Iterator

import polars as pl

from nearkin.table_model.column_roles import ColumnRoles
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.row_ids import create_row_numbers
from nearkin.table_model.source_rows import format_source_cells
from nearkin.tables.names import match_names
from nearkin.tables.options import ReadOptions
from nearkin.tables.reading import TypedTable, read_chunks
from nearkin.tables.sources import Source
from nearkin.utils.prefetch import prefetch


def _get_query_ids(chunk: TypedTable, columns: ColumnRoles, row_offset: int) -> pl.Series:
    """Return the chunk's id column, or else its pandas index, or else row numbers."""
    ids = columns.find_ids(chunk)
    if ids is None:
        return create_row_numbers(row_offset + 1, len(chunk)).rename("row")
    if columns.id and match_names([columns.id], [ids.name]):
        name = columns.id
    else:
        name = "row" if ids.name == "index" else ids.name
    return (ids if ids.dtype.is_integer() else format_source_cells(ids)).rename(name)


def read_queries(
    source: Source, columns: ColumnRoles, read_options: ReadOptions
) -> Iterator[tuple[pl.Series, TypedTable]]:
    """Yield the ids and the rows of each chunk, and issue the reader's notes as warnings."""
    row_offset = 0
    for chunk in prefetch(read_chunks(source, columns.query_schema, **read_options)):
        for note in chunk.notes:
            warn_about_table(note)
        yield _get_query_ids(chunk, columns, row_offset), chunk
        row_offset += len(chunk)
