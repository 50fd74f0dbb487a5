"""`nearest_rows`: validate the arguments, choose the compared columns, and run the join."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

import polars as pl

from nearkin.indexes.ann.config import check_recall
from nearkin.join.columns import ColumnOptions, select_columns
from nearkin.join.execution import JoinExecutor
from nearkin.join.featurizers import VectorFeaturizer
from nearkin.join.inputs import (
    JoinInput,
    NoteCallback,
    PointBatch,
    concatenate_batches,
    create_array_batch,
    find_parquet_parts,
    load_if_small,
    open_array,
    sample_parquet_parts,
)
from nearkin.join.text import TextFeaturizer
from nearkin.metrics import METRIC_NAMES
from nearkin.tables.errors import TableError
from nearkin.tables.messages import Option
from nearkin.tables.options import ReadOptions, as_name_tuple, is_path
from nearkin.tables.reading import TableReader, read_chunks
from nearkin.tables.sources import Source, get_source_name
from nearkin.utils.arrays import Rows
from nearkin.utils.validation import check_choice, check_parameter, check_positive_int


def _check_max_distance(within: float | None, metric: str | None) -> None:
    if within is None:
        return
    if metric == "inner_product":
        check_parameter(not math.isnan(within), "within", within, "a number")
    else:
        check_parameter(within >= 0, "within", within, "a distance of 0 or more")


def _join_batches(
    executor: JoinExecutor,
    stored_batches: Iterable[PointBatch],
    queries: Iterable[PointBatch] | None,
    source_name: str,
) -> Iterator[pl.DataFrame]:
    with tempfile.TemporaryDirectory() as spill_directory:
        stored = concatenate_batches(stored_batches, Path(spill_directory))
        if stored is None:
            raise TableError(f"{source_name} has no rows to search.")
        yield from executor.run_locally(stored, queries)


def _join_arrays(
    executor: JoinExecutor, stored_rows: Rows, query_rows: Rows | None
) -> Iterator[pl.DataFrame]:
    if query_rows is not None and query_rows.shape[1] != stored_rows.shape[1]:
        raise TableError(
            f"The query array has {query_rows.shape[1]} columns, but the searched array has "
            f"{stored_rows.shape[1]}."
        )
    queries = None if query_rows is None else [create_array_batch(query_rows)]
    return executor.run_locally(create_array_batch(load_if_small(stored_rows)), queries)


def nearest_rows(
    table: Source,
    other: Source = None,
    *,
    k: int = 5,
    id: str | None = None,
    other_id: str | None = None,
    ignore: Sequence[str] = (),
    show: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    latitude: str | None = None,
    longitude: str | None = None,
    easting: str | None = None,
    northing: str | None = None,
    metric: str | None = None,
    scale: bool | None = None,
    within: float | None = None,
    recall: float | None = None,
    scheduler: str | None = None,
    notify: NoteCallback | None = None,
    **read_options: Unpack[ReadOptions],
) -> Iterator[pl.DataFrame]:
    """For each row of `table`, find the k nearest rows of `other`, or of `table` itself.

    Parameters
    ----------
    table : table or array of shape (n_queries, n_columns)
        Anything that `read_table` accepts, an array or a .npy file.
    other : table or array of shape (n_rows, n_columns), optional
        The rows to search. The searched table decides the columns' roles and scales. `table` must
        have the compared columns, unless the two share only a pair of coordinates.
    k : int, default=5
        The number of neighbors per row.
    id, other_id : str, optional
        The column of row ids, and its name in `other` if that differs. By default, a pandas
        frame's own unique index; or else a table's rows are numbered from 1 and an array's from 0.
    ignore : list of str
        Columns not to compare.
    show : list of str
        Columns of the neighbors to include in the result.
    roles : dict, optional
        Overrides the inferred role of a column, such as ``{"zone": "category"}``. Columns with
        the role "text", such as names, titles and addresses, are compared by character trigrams.
    latitude, longitude : str, optional
        Columns in degrees. Only these are then compared, by great-circle distance in km.
    easting, northing : str, optional
        Columns of projected coordinates. Only these are then compared, in their own unit.
    metric : str, default="euclidean"
        The name of any metric. For text, the default is the cosine distance.
    scale : bool, optional
        Whether to standardize the columns. By default they are, unless all are numbers and the
        metric measures angles, proportions or matches. Arrays and columns of vectors never are.
    within : float, optional
        The maximum distance of a neighbor.
    recall : float, optional
        Allow an approximate search that finds this fraction of the true neighbors.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers read and search the Parquet files.
    notify : callable, optional
        Receives a note on each thing that was skipped or assumed. By default, notes are logged.
    **read_options
        As for `read_table`.

    Returns
    -------
    iterator of polars.DataFrame
        A record for each pair, in the order of `table`: id, rank, neighbor, and distance or
        distance_km.

    Examples
    --------
    >>> import polars as pl
    >>> import nearkin as nk
    >>> homes = pl.DataFrame({"name": ["Ada"], "lat": [51.45], "lon": [-0.97]})
    >>> shops = pl.DataFrame({"name": ["Paris", "London"], "lat": [48.9, 51.5], "lon": [2.4, -0.1]})
    >>> pl.concat(nk.nearest_rows(homes, shops, k=1, id="name"))["neighbor"].to_list()
    ['London']
    """
    check_positive_int("k", k)
    check_choice("metric", metric or "euclidean", METRIC_NAMES - {"precomputed", "pyfunc"})
    _check_max_distance(within, metric)
    check_recall(recall)
    coordinates = {
        "latitude": latitude,
        "longitude": longitude,
        "easting": easting,
        "northing": northing,
    }
    options = ColumnOptions(
        id_names=[name for name in (id, other_id) if name],
        ignore=as_name_tuple(ignore),
        roles=roles or {},
        coordinate_names={role: name for role, name in coordinates.items() if name is not None},
        metric=metric,
        scale=scale,
    )
    report = notify or logging.getLogger("nearkin").warning
    searched = table if other is None else other
    if is_path(table) and is_path(other) and str(table) == str(other) == "-":
        raise TableError("Only one of the two tables can come from standard input.")
    stored_rows = open_array(searched)
    query_rows = None if other is None else open_array(table)
    parts = find_parquet_parts(searched) if stored_rows is None else None
    if scheduler and parts is None:
        raise TableError(
            t"With {Option('scheduler')}, the searched table must be a directory of Parquet files."
        )

    if stored_rows is not None or query_rows is not None:
        if stored_rows is None or (query_rows is None and other is not None):
            raise TableError("Join two tables or two arrays, not one of each.")
        if id or other_id or ignore or show or roles or options.coordinate_names or scale:
            raise TableError("An array has no named columns to select or scale.")
        vectors = VectorFeaturizer([], metric or "euclidean", stored_rows.shape[1])
        return _join_arrays(JoinExecutor(vectors, k, within, recall), stored_rows, query_rows)

    shown_names = as_name_tuple(show)
    named_columns = [*options.coordinate_names.values(), *options.roles, *options.ignore]
    sample_parts = parts and sample_parquet_parts(parts)
    searched_reader = TableReader(
        sample_parts or searched,
        [*named_columns, *shown_names, *as_name_tuple(other_id or id)],
        read_options,
        is_whole=True,
        name=get_source_name(searched),
    )
    query_reader = None
    if other is not None:
        expected_names = list(options.coordinate_names.values()) or searched_reader.column_names
        query_reader = TableReader(table, expected_names, read_options, is_whole=False)
    sample, featurizer, notes = select_columns(searched_reader, query_reader, options)
    if notify:
        notify(f"Comparing rows by {featurizer.describe()}.")
    for note in notes:
        report(note)

    schema = sample.schema.select(featurizer.names)
    # One of two tables may lack the column `id`, unless `other_id` is given too.
    has_searched_id = id is not None and sample.has_ids(id)
    stored_input = JoinInput(
        featurizer,
        schema,
        other_id or (id if has_searched_id or other is None else None),
        shown_names=[sample.find_column(name) for name in shown_names],
        read_options=read_options,
    )
    queries = None
    if query_reader is not None:
        query_input = JoinInput(featurizer, schema, id, has_searched_id and not other_id)
        queries = query_input.convert_chunks(query_reader.read_chunks(schema), report)
    if isinstance(featurizer, TextFeaturizer):
        recall = None  # sparse search is exact, which meets any recall
    executor = JoinExecutor(featurizer, k, within, recall)
    if scheduler and parts:
        return executor.run_on_cluster(scheduler, parts, stored_input, queries, report)
    stored_chunks = (
        [sample] if sample_parts == parts else read_chunks(searched, schema, **read_options)
    )
    stored_batches = stored_input.convert_chunks(stored_chunks, report)
    return _join_batches(executor, stored_batches, queries, sample.source)
