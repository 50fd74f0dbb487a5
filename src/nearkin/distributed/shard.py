"""The worker side: search one shard, and merge the results of several."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
from dask.sizeof import sizeof
from zlib_ng.zlib_ng import crc32

from nearkin.distributed.blocks import Block, concatenate_rows
from nearkin.estimators.unsupervised import NearestNeighbors
from nearkin.exceptions import ParameterError
from nearkin.indexes.filters import Filters
from nearkin.indexes.params import ALLOW_ALL, SearchParams
from nearkin.metrics import Metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_FLOATS, Rows, compute_offsets
from nearkin.utils.time_units import convert_time_unit, get_time_dtype
from nearkin.utils.validation import as_rows

type Payload = dict[str, Any]
"""Arrays or Polars frames, by name, with one row for each stored row or for each neighbor."""
type PayloadBuilder = Callable[..., Payload]
"""Validates a shard's row count and its block of each input other than X, and converts them."""

# Search structures are built lazily, but must count toward a worker's memory from the start.
_INDEX_SIZE_RATIO = 1.5


@contextlib.contextmanager
def locate_errors(location: str | None) -> Iterator[None]:
    """Add `location` to data errors, because a task numbers its rows from the start of a block."""
    try:
        yield
    except ValueError as error:
        if location is None or isinstance(error, ParameterError):
            raise
        raise ValueError(f"{error} (Counting from {location}.)") from error


class ShardSearchParams(NamedTuple):
    """Selects the `k` nearest rows or, if `k` is None, all rows within `radius`."""

    k: int | None
    radius: float = 0.0
    keep_ties: bool = False
    return_payload: bool = False
    return_rows: bool = False
    """Whether to return the queries, and each neighbor's features as the payload "rows"."""
    n_jobs: int = 1


class BatchOrigin(NamedTuple):
    """The position of a batch of consecutive queries."""

    location: str | None
    """For error messages; None for the first batch."""
    first_id: int | None
    """If the queries are stored rows, which exclude themselves, the global id of the first."""


@dataclass
class ShardResult:
    """A batch's neighbors under global ids, and the payload of each neighbor."""

    neighbors: Neighbors
    payload: Payload
    location: str | None
    queries: Rows | None = None
    """Only with `return_rows`, and only from the first shard."""

    def __sizeof__(self) -> int:
        neighbor_bytes = self.neighbors.ids.nbytes + self.neighbors.distances.nbytes
        return neighbor_bytes + sum(map(sizeof, [self.queries, *self.payload.values()]))

    def renumber_neighbors(self, first_id: int = 0) -> Neighbors:
        """Return the neighbors with consecutive ids, which index the payload from `first_id`."""
        ids = np.arange(first_id, first_id + len(self.neighbors.ids))
        return Neighbors(self.neighbors.distances, ids, self.neighbors.offsets)


def merge_results(params: ShardSearchParams, *results: ShardResult) -> ShardResult:
    """Merge the results of shards, which must be in ascending order of ids."""
    # At equal distance, positions in the concatenated results are ordered as the global ids are.
    # So positions can replace ids in the merge, and then select each neighbor's id and payload.
    offsets = compute_offsets(np.array([len(result.neighbors.ids) for result in results]))
    merged = Neighbors.merge(
        [result.renumber_neighbors(start) for result, start in zip(results, offsets, strict=False)]
    )
    if params.k is not None:
        merged = merged.head_with_ties(params.k) if params.keep_ties else merged.head(params.k)
    positions = merged.ids
    ids = np.concatenate([result.neighbors.ids for result in results])[positions]
    payload = {
        name: concatenate_rows(*(result.payload[name] for result in results))[positions]
        for name in results[0].payload
    }
    neighbors = Neighbors(merged.distances, ids, merged.offsets)
    return ShardResult(neighbors, payload, results[0].location, results[0].queries)


def _compute_checksum(rows: Rows, payload: Payload) -> int:
    """Return a CRC-32 of the rows, including a sparse matrix's structure, and of the targets."""
    if isinstance(rows, np.ndarray):
        arrays = [np.ascontiguousarray(rows).view(np.uint8)]  # bfloat16 exports no buffer
    else:
        arrays = [rows.data, rows.indices, rows.indptr]
    # A frame is read from the same file as its rows, so it cannot be reordered separately.
    arrays += [values for values in payload.values() if isinstance(values, np.ndarray)]
    checksum = 0
    for array in arrays:
        checksum = crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


class ShardInfo(NamedTuple):
    """What the client needs to know about a built shard."""

    metric: Metric
    is_sparse: bool
    has_positive_weight: bool
    checksum: int


class Shard:
    """An index of the rows with global ids from `first_id`, and their payload."""

    def __init__(
        self,
        index_params: dict[str, Any],
        first_id: int,
        build_payload: PayloadBuilder,
        row_blocks: list[Block],
        *payload_blocks: list[Block],
    ) -> None:
        # Blocks are concatenated here, because a separate task might run on another worker.
        with locate_errors(f"row {first_id}" if first_id else None):
            block = concatenate_rows(*row_blocks)
            rows = as_rows(block)
            self.index = NearestNeighbors(**index_params).fit(rows).index_
            self.index.time_dtype = get_time_dtype(block)
            payload_inputs = [concatenate_rows(*blocks) for blocks in payload_blocks]
            self.payload = build_payload(len(self.index), *payload_inputs)
        self.first_id = first_id
        self._checksum = _compute_checksum(rows, self.payload)
        weights = self.payload.get("weights")
        self._id_mask = ALLOW_ALL if weights is None or weights.all() else weights > 0
        payload_bytes = sum(map(sizeof, self.payload.values()))
        self._byte_count = int(_INDEX_SIZE_RATIO * sizeof(rows)) + payload_bytes

    def __sizeof__(self) -> int:
        return self._byte_count

    def get_info(self) -> ShardInfo:
        has_positive_weight = not len(self._id_mask) or bool(self._id_mask.any())
        return ShardInfo(
            self.index.metric, self.index.is_sparse, has_positive_weight, self._checksum
        )

    def get_rows(self, start_id: int, stop_id: int) -> Rows:
        return self.index.rows_of(np.arange(start_id, stop_id) - self.first_id)

    def get_cells(self, start_id: int, stop_id: int) -> Block:
        return self.payload["cells"][start_id - self.first_id : stop_id - self.first_id]

    def search(
        self,
        expected_checksum: int,
        params: ShardSearchParams,
        query_block: Block,
        origin: BatchOrigin,
        **filters: Unpack[Filters],
    ) -> ShardResult:
        """Search one batch. `expected_checksum` is the shard's checksum at the end of `fit`."""
        if expected_checksum != self._checksum:
            raise RuntimeError(
                "A worker was lost, and X gave other rows, y or sample_weight other values, or one "
                "of them another order, when it was computed again. Fit again. Write shuffled or "
                "random inputs to files first, so that they are reproducible."
            )
        with locate_errors(origin.location):
            queries: Rows = np.empty((0, self.index.n_features))
            if query_block.shape[0]:
                queries = as_rows(convert_time_unit(query_block, self.index.time_dtype))
            neighbors = self._find_neighbors(params, queries, origin.first_id, filters)
        local_ids = neighbors.ids
        payload = {}
        if params.return_payload:
            payload = {name: values[local_ids] for name, values in self.payload.items()}
        if params.return_rows:
            no_rows = np.empty((0, self.index.n_features))
            payload["rows"] = self.index.rows_of(local_ids) if len(local_ids) else no_rows
        return ShardResult(
            Neighbors(neighbors.distances, local_ids + self.first_id, neighbors.offsets),
            payload,
            origin.location,
            queries if params.return_rows and self.first_id == 0 else None,
        )

    def _find_neighbors(
        self, params: ShardSearchParams, queries: Rows, first_query_id: int | None, filters: Filters
    ) -> Neighbors:
        query_count = queries.shape[0]
        if query_count == 0:
            return Neighbors(EMPTY_FLOATS, np.empty(0, np.int64), np.zeros(1, np.int64))
        query_ids = None
        # A batch of stored rows never spans two shards.
        if first_query_id is not None and 0 <= first_query_id - self.first_id < len(self.index):
            query_ids = first_query_id - self.first_id + np.arange(query_count)
            filters.pop("query_groups", None)  # the index derives them from query_ids
        if params.k is None:
            search_params = SearchParams(None, np.asarray(params.radius), self._id_mask)
        else:
            search_params = SearchParams(params.k, id_mask=self._id_mask)
        search = self.index.create_search(
            queries, search_params, filters, params.n_jobs, query_ids=query_ids
        )
        search.keep_ties = params.keep_ties
        return search.find_neighbors()
