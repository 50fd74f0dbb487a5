"""`rank_outliers`: score a table's rows, and show what sets each apart from its neighbors."""

import logging
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
import polars as pl

from nearkin.auto.training_fold import build_membership_matrix
from nearkin.cleaning.columns import (
    ComparedTable,
    EncodedTable,
    select_typical_rows,
)
from nearkin.cleaning.donors import TableDonorSearch
from nearkin.diagnostics.attribution import DistanceAttributor
from nearkin.estimators.index_selection import select_index_factory
from nearkin.join.inputs import NoteCallback
from nearkin.metrics import Metric
from nearkin.prediction.outlier_factor import compute_outlier_factors, find_stored_neighbors
from nearkin.tables.encoding import ColumnEncoder
from nearkin.tables.errors import TableError
from nearkin.tables.messages import Option
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.parsing.text import format_cells, trim_cells
from nearkin.tables.roles import describe_exclusion
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Floats, Ints
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range
from nearkin.utils.validation import check_positive_int

LISTED_NEIGHBOR_COUNT = 3
LISTED_COLUMN_COUNT = 3

_DEFAULT_K = 20
_MIN_ROWS_PER_NEIGHBOR = 3  # if every row were a neighbor of all others, all would score alike
_MIN_ROW_COUNT = 3
_DONOR_COUNT = 5
_MIN_LISTED_FRACTION = 0.1
_VALUES_PER_TASK = 2**17


def _find_ids(compared: ComparedTable, id: str | None) -> tuple[pl.Series, str | None]:
    """Return each row's id, and the name of the column that holds the ids, if one does."""
    table = compared.table
    candidates = [table.cells[name] for name, role in compared.roles.items() if role == "id"]
    candidates = [ids for ids in candidates if ids.drop_nulls().n_unique() == len(ids)]
    if id is not None:
        candidates = [table.require_ids(id)]
    elif table.index is not None:
        candidates.insert(len(candidates) if table.index.name == "index" else 0, table.index)
    if not candidates:
        return pl.int_range(1, len(table) + 1, eager=True), None
    ids = candidates[0]
    return trim_cells(ids) if ids.dtype == pl.String else ids, ids.name


def _fill_missing_features(encoded: EncodedTable) -> EncodedTable:
    """Impute from similar rows, since a column's usual value would make many rows outliers."""
    search = TableDonorSearch(encoded, _DONOR_COUNT)
    points = encoded.points.copy()
    for column, keys in enumerate(encoded.keys):
        if 0 < np.count_nonzero(np.isnan(keys)) < len(keys):
            source_rows, _ = search.find_fill_values(column)
            is_feature = encoded.feature_sources == column
            points[:, is_feature] = points[np.ix_(source_rows, is_feature)]
    return encoded._replace(points=points)


def _attribute_distances(
    encoded: EncodedTable, metric: Metric, rows: Ints, neighbor_rows: Ints, distances: Floats
) -> tuple[Ints, Floats]:
    """Return the columns that add most to each row's neighbor distances, and their fractions."""
    column_count = len(encoded.encoders)
    membership = build_membership_matrix(encoded.feature_sources[:, None], column_count)
    attributor = DistanceAttributor(metric, membership)
    k = neighbor_rows.shape[1]

    def attribute_batch(batch: slice) -> tuple[Ints, Floats]:
        contributions = attributor.attribute_distances(
            encoded.points[rows[batch].repeat(k)],
            encoded.points[neighbor_rows[batch].ravel()],
            distances[batch].ravel(),
            None,
        )
        totals = contributions.reshape(-1, k, column_count).sum(axis=1)
        fractions = totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300)
        columns = np.argsort(-fractions, axis=1, stable=True)[:, :LISTED_COLUMN_COUNT].copy()
        return columns, np.take_along_axis(fractions, columns, 1)

    batches = split_range(len(rows), 1 + _VALUES_PER_TASK // (k * encoded.points.shape[1]))
    columns, fractions = zip(
        *run_tasks(attribute_batch, batches, get_thread_count(None)), strict=True
    )
    return np.concatenate(columns), np.concatenate(fractions)


def _format_rows(compared: ComparedTable, encoder: ColumnEncoder, rows: Ints) -> pl.Series:
    """Return the cells of a column, or of a pair of coordinates, as text."""
    parts = [
        trim_cells(format_cells(compared.table.cells[str(name)][rows])) for name in encoder.names
    ]
    return pl.select(pl.concat_str(parts, separator=", ")).to_series()


def _list_columns(
    compared: ComparedTable,
    encoded: EncodedTable,
    metric: Metric,
    rows: Ints,
    neighbor_rows: Ints,
    distances: Floats,
) -> pl.Series:
    """Return for each row a list of the columns that set it apart."""
    columns, fractions = _attribute_distances(encoded, metric, rows, neighbor_rows, distances)
    is_listed = fractions >= _MIN_LISTED_FRACTION
    is_listed[:, 0] = fractions[:, 0] > 0
    entries = []
    for column_index, encoder in enumerate(encoded.encoders):
        positions, ranks = np.nonzero(is_listed & (columns == column_index))
        keys = encoded.keys[column_index]
        candidates = neighbor_rows[positions]
        typical_rows = select_typical_rows(keys[candidates], candidates, encoder.role)
        values, typical_values = (
            _format_rows(compared, encoder, selection)
            for selection in (rows[positions], typical_rows)
        )
        entry = {
            "position": positions,
            "column": pl.repeat(encoder.label, len(positions), eager=True),
            "value": values,
            "typical": typical_values.set(pl.Series(np.isnan(keys[typical_rows])), None),
            "fraction": fractions[positions, ranks],
        }
        # The neighbors' own spread adds distance even where the row has their usual value.
        is_typical = keys[rows[positions]] == keys[typical_rows]
        if len(encoder.names) > 1:
            is_typical &= (values == typical_values).fill_null(False).to_numpy()
        entries.append(pl.DataFrame(entry).filter(~is_typical & ~np.isnan(keys[rows[positions]])))
    lists = (
        pl.concat(entries)
        .sort("fraction", descending=True, maintain_order=True)
        .group_by("position")
        .agg(columns=pl.struct("column", "value", "typical", "fraction"))
    )
    all_positions = pl.DataFrame({"position": np.arange(len(rows))})
    return all_positions.join(lists, "position", "left", maintain_order="left")[
        "columns"
    ].fill_null([])


def rank_outliers(
    table: Source,
    *,
    k: int | None = None,
    top: int | None = None,
    id: str | None = None,
    ignore: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    recall: float | None = None,
    notify: NoteCallback | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Rank a table's rows by their local outlier factor, over all its standardized columns.

    Missing cells are first filled from similar rows, so they do not make a row unusual.

    Parameters
    ----------
    table : table
        Anything that `read_table` accepts.
    k : int, optional
        The number of neighbors that a row is compared with: 20, or a third of a smaller table.
    top : int, optional
        The number of rows to return. By default, all.
    id : str, optional
        The column of row ids. By default, a pandas index or the first column that looks like ids,
        or else row numbers from 1.
    ignore : list of str
        Columns not to compare.
    roles : dict, optional
        Overrides the inferred role of a column, such as ``{"zone": "category"}``.
    recall : float, optional
        Allow an approximate search that finds this fraction of the true neighbors.
    notify : callable, optional
        Receives a note on each thing that was skipped or assumed. By default, notes are logged.
    **read_options
        As for `read_table`.

    Returns
    -------
    ranking : polars.DataFrame
        The most unusual row first, with `rank`, `id` and `score`, which is about 1 for an ordinary
        row. `neighbors` and `distances` list its three nearest rows. `columns` lists up to three
        that set it apart, each with the `column`, the row's `value`, the `typical` value among its
        k neighbors, and the column's `fraction` of the distances to them.

    Examples
    --------
    >>> import nearkin as nk
    >>> flats = {"area": [30, 32, 34, 36, 38, 40], "rent": [500, 520, 540, 5600, 580, 600]}
    >>> first = nk.rank_outliers(flats).row(0, named=True)
    >>> first["id"], first["columns"][0]["column"], first["columns"][0]["value"]
    (4, 'rent', '5600')
    """
    for name, count in {"k": k, "top": top}.items():
        if count is not None:
            check_positive_int(name, count)
    report = notify or logging.getLogger("nearkin").warning
    compared = ComparedTable.read(
        table, as_name_tuple(ignore), roles or {}, read_options, report, id=id
    )
    ids, id_name = _find_ids(compared, id)
    for name, role in compared.roles.items():
        if name not in compared.columns and name != id_name:
            report(describe_exclusion(name, role, compared.table.schema.kinds[name]))
    encoded = EncodedTable.fit(compared, {name: compared.roles[name] for name in compared.columns})
    if len(empty_rows := np.flatnonzero(~encoded.is_comparable)):
        report(
            f"Rows excluded for having no value in the compared columns: {len(empty_rows):,}, the "
            f"first on {compared.table.locate_row(empty_rows[0])}."
        )
    scored_rows = np.flatnonzero(encoded.is_comparable)
    row_count = len(scored_rows)
    if row_count < _MIN_ROW_COUNT:
        raise TableError(
            f"Outlier scores need at least {_MIN_ROW_COUNT} rows with values, but "
            f"{compared.table.source} has {row_count}."
        )
    k = k or min(_DEFAULT_K, row_count // _MIN_ROWS_PER_NEIGHBOR)
    if k >= row_count:
        raise TableError(t"{Option('k', k)} must be less than the {row_count:,} rows with values.")

    encoded = _fill_missing_features(encoded)
    points = encoded.points[scored_rows]
    index = select_index_factory(points, "euclidean", "auto", recall, "cpu")(
        points, metric="euclidean"
    )
    neighbors = find_stored_neighbors(index, k, None)
    _, scores = compute_outlier_factors(index, neighbors, k, None)
    order = np.argsort(-scores, stable=True)[:top]
    rows = scored_rows[order]
    all_distances, neighbor_positions = neighbors.table(k)
    distances = all_distances[order]
    neighbor_rows = scored_rows[neighbor_positions[order]]
    nearest_rows = neighbor_rows[:, :LISTED_NEIGHBOR_COUNT]
    return pl.DataFrame(
        {
            "rank": np.arange(1, len(rows) + 1),
            "id": ids[rows],
            "score": scores[order],
            "neighbors": ids[nearest_rows.ravel()].reshape(nearest_rows.shape).arr.to_list(),
            "distances": pl.Series(distances[:, :LISTED_NEIGHBOR_COUNT].copy()).arr.to_list(),
            "columns": _list_columns(
                compared, encoded, index.metric, rows, neighbor_rows, distances
            ),
        }
    )


def flatten_ranking(ranking: pl.DataFrame) -> pl.DataFrame:
    """Return the result of `rank_outliers` with numbered columns in place of its lists."""
    columns = [pl.col("rank", "id", "score")]
    for index in range(LISTED_COLUMN_COUNT):
        entry = pl.col("columns").list.get(index, null_on_oob=True)
        columns.append(entry.struct.unnest().name.suffix(f"_{index + 1}"))
    for index in range(LISTED_NEIGHBOR_COUNT):
        for name in ("neighbor", "distance"):
            entry = pl.col(f"{name}s").list.get(index, null_on_oob=True)
            columns.append(entry.alias(f"{name}_{index + 1}"))
    return ranking.select(columns)
