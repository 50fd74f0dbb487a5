"""Search the rows of many files on a Dask cluster, whose workers read the files themselves."""

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from distributed import Client, Future

from nearkin.distributed.blocks import RowBlocks, concatenate_rows, persist_blocks
from nearkin.distributed.dask_compat import TaskGraph
from nearkin.distributed.global_metric import resolve_global_metric
from nearkin.distributed.shard import Payload, Shard, ShardResult, ShardSearchParams
from nearkin.distributed.sharded_index import PendingShards, ShardedIndex, submit_shards
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Rows
from nearkin.utils.parallel import split_range
from nearkin.utils.validation import check_positive_int

type FileReader = Callable[[Path], tuple[Rows, pl.DataFrame]]

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_PREFETCHED_BATCHES = 2  # keeps workers busy while the caller writes, in bounded memory
_SELF_JOIN_BATCH_ROWS = 2**16


class Matches(NamedTuple):
    """The result for one batch of queries."""

    neighbors: Neighbors
    """Ids number the rows of all files in order, from 0."""
    cells: pl.DataFrame
    """One row for each entry of `neighbors.ids`."""
    query_cells: pl.DataFrame | None
    """In a self-join, one row for each query."""


@contextlib.contextmanager
def _connect(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Cannot reach a Dask scheduler at {address!r}. Check that it is running, and give "
            f"its address as tcp://HOST:PORT. ({error})"
        ) from None
    with contextlib.closing(client):
        try:
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ConnectionError(f"The Dask scheduler at {address!r} has no workers.") from None
        yield client


def _create_file_blocks(files: Sequence[Path], read: FileReader) -> list[RowBlocks]:
    """Return the blocks of rows and the blocks of cells, with one block per file."""
    graph = TaskGraph()
    # Paths are made absolute because a worker has its own working directory.
    contents = [graph.add_task("read", read, Path(file).absolute()) for file in files]
    return [
        RowBlocks(
            name,
            graph,
            [graph.add_task(name, operator.getitem, content, position) for content in contents],
            row_counts=[np.nan] * len(files),
            block_names=list(map(str, files)),
        )
        for position, name in enumerate(("rows", "cells"))
    ]


def _build_cell_payload(row_count: int, cells: pl.DataFrame) -> Payload:
    return {"cells": cells}


def _submit_file_shards(
    client: Client, blocks: list[RowBlocks], n_shards: int | None, index_params: dict[str, Any]
) -> PendingShards:
    rows, cells = persist_blocks(client, *blocks)
    rows.check_matrix()
    metric, metric_params = resolve_global_metric(
        client,
        rows,
        index_params.get("metric", "euclidean"),
        index_params.get("metric_params") or {},
    )
    index_params = {"n_jobs": 1} | index_params | {"metric": metric, "metric_params": metric_params}
    return submit_shards(client, rows, [cells], _build_cell_payload, index_params, n_shards)


def _collect_matches(
    radius: float | None, query_cells: pl.DataFrame | None, *batches: ShardResult
) -> Matches:
    neighbors = Neighbors.concatenate([batch.neighbors for batch in batches])
    cells = concatenate_rows(*(batch.payload["cells"] for batch in batches))
    if radius is None:
        return Matches(neighbors, cells, query_cells)
    is_within_radius = neighbors.distances <= radius
    return Matches(neighbors.filter(is_within_radius), cells.filter(is_within_radius), query_cells)


def _submit_search(
    index: ShardedIndex, batch: Rows | range, k: int | None, radius: float | None
) -> Future:
    queries = batch if isinstance(batch, range) else RowBlocks.from_collection(batch, "queries")
    search = index.search(queries, ShardSearchParams(k, radius or 0.0, return_payload=True), {})
    graph = search.graph
    query_cells = None
    if isinstance(batch, range):
        cell_blocks = index.read_stored_blocks(graph, batch, Shard.get_cells)
        query_cells = graph.add_task("cells", concatenate_rows, *cell_blocks.refs)
    results = [result for batches in search.batches_by_block for result in batches]
    matches = graph.add_task("matches", _collect_matches, radius, query_cells, *results)
    return graph.submit(index.client, [matches])[0]


def find_nearest_in_files(
    files: Sequence[Path],
    queries: Iterable[Rows] | None,
    k: int | None,
    *,
    scheduler: str,
    read: FileReader,
    radius: float | None = None,
    n_shards: int | None = None,
    **index_params: Any,
) -> Iterator[Matches]:
    """Yield up to `k` nearest rows of `files` for each batch of `queries`.

    Parameters
    ----------
    queries : iterable of arrays, or None
        With None, each stored row is a query and excludes itself.
    k : int or None
        With a `radius`, None or 0 selects every row within it.
    scheduler : str
        The address of a running Dask scheduler. Its workers must see the files at the same paths.
    read : callable
        Runs on the workers. Maps a path to the rows to search, and a frame with the cells to
        return for each of them.
    **index_params
        Parameters of `NearestNeighbors`.
    """
    if k or radius is None:
        check_positive_int("k", k)
    if not files:
        raise ValueError("There are no files to search.")
    with _connect(scheduler) as client:
        blocks = _create_file_blocks(files, read)
        index = _submit_file_shards(client, blocks, n_shards, index_params).wait(
            has_fixed_order=True
        )
        batches: Iterable[Rows | range]
        if queries is None:
            row_slices = split_range(len(index), _SELF_JOIN_BATCH_ROWS)
            batches = [range(row_slice.start, row_slice.stop) for row_slice in row_slices]
        else:
            batches = queries
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(_submit_search(index, batch, k or None, radius))
            if len(pending) > _MAX_PREFETCHED_BATCHES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
