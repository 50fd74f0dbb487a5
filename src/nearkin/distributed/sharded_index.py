"""The client side: build the shards, and create the task graphs that search them."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import dask.array as da
import numpy as np
from distributed import Client, Future

from nearkin.distributed.blocks import (
    Block,
    Collection,
    RowBlocks,
    UnorderedRowsError,
    concatenate_rows,
    merge_graphs,
    persist_blocks,
    slice_rows,
)
from nearkin.distributed.dask_compat import (
    BROADCAST_KEY_PREFIX,
    SHARD_KEY_PREFIX,
    ShardAffinityPlugin,
    TaskGraph,
    TaskRef,
)
from nearkin.distributed.shard import (
    BatchOrigin,
    PayloadBuilder,
    Shard,
    ShardSearchParams,
    merge_results,
)
from nearkin.indexes.filters import Filters
from nearkin.indexes.planner import cost_model
from nearkin.indexes.searchers.base import get_partition_range
from nearkin.metrics import Metric
from nearkin.utils.arrays import Array, divide_round_up
from nearkin.utils.sample_weights import check_nonzero_weights
from nearkin.utils.validation import check_positive_int

_MAX_BROADCAST_VALUES = 2**24  # up to this size, copying a model costs less than merging shards
_MAX_SHARD_VALUES = 2**26
_MAX_BATCH_BYTES = 2**25  # of one shard's result for one batch of queries
_MIN_BATCH_QUERIES = 64  # amortizes one pass over a shard
_TASKS_PER_THREAD = 2
_MERGE_FAN_IN = 16
_EXPECTED_RADIUS_RESULTS = 64  # per query


class LazySearch(NamedTuple):
    """The task graph of a search, with one output task for each batch of each query block."""

    graph: TaskGraph
    row_counts: list[Any]
    batches_by_block: list[list[TaskRef]]
    """Each task returns a `ShardResult`, until `map_batches` is applied."""

    def map_batches(self, function: Callable[..., Any], *args: Any) -> LazySearch:
        """Apply `function(result, *args)` to each batch's result."""
        batches_by_block = [
            [self.graph.add_task("map", function, batch, *args) for batch in batches]
            for batches in self.batches_by_block
        ]
        return self._replace(batches_by_block=batches_by_block)

    def to_array(self, meta: Array) -> da.Array:
        """Return a lazy array with the blocks of the queries. Results must resemble `meta`."""
        return self.graph.to_array(concatenate_rows, self.batches_by_block, self.row_counts, meta)


def _choose_shard_count(rows: RowBlocks, n_shards: int | None, worker_count: int) -> int:
    if n_shards is not None:
        return min(check_positive_int("n_shards", n_shards), len(rows))
    if rows.value_count <= _MAX_BROADCAST_VALUES:
        return 1
    shards_per_worker = divide_round_up(rows.value_count, worker_count * _MAX_SHARD_VALUES)
    return min(worker_count * shards_per_worker, len(rows))


def _select_batch(block: Block, batch_index: int, batch_count: int) -> Block:
    return slice_rows(block, *get_partition_range(block.shape[0], (batch_index, batch_count)))


class PendingShards(NamedTuple):
    """Shards under construction. This holds no input blocks, so each is freed once it is used."""

    client: Client
    shards: list[Future]
    id_offsets: list[int]
    n_features: int
    values_per_row: int

    def wait(self, has_fixed_order: bool) -> ShardedIndex:
        """Return the index once every shard is built, or raise a shard's error."""
        infos = self.client.gather(self.client.map(Shard.get_info, self.shards))
        check_nonzero_weights(np.array([info.has_positive_weight for info in infos]))
        checksums = [info.checksum for info in infos]
        return ShardedIndex(*self, has_fixed_order, infos[0].metric, infos[0].is_sparse, checksums)


def _sort_workers_by_rows(client: Client, rows: RowBlocks) -> list[str]:
    """Order the workers by the mean position of their blocks, so that few rows move to a shard."""
    holders_by_key = client.who_has([rows.graph.get_future(ref) for ref in rows.refs])
    positions: dict[str, list[int]] = {worker: [] for worker in sorted(client.nthreads())}
    for position, ref in enumerate(rows.refs):
        for worker in positions.keys() & holders_by_key.get(ref.key, ()):
            positions[worker].append(position)
    return sorted(positions, key=lambda worker: fmean(positions[worker] or [len(rows.refs) / 2]))


def submit_shards(
    client: Client,
    rows: RowBlocks,
    payload_inputs: Sequence[RowBlocks],
    build_payload: PayloadBuilder,
    index_params: dict[str, Any],
    n_shards: int | None,
) -> PendingShards:
    """Start building shards of equal size from persisted blocks."""
    workers = _sort_workers_by_rows(client, rows)
    shard_count = _choose_shard_count(rows, n_shards, max(len(workers), 1))
    id_offsets = [len(rows) * index // shard_count for index in range(shard_count + 1)]
    inputs = [rows, *payload_inputs]
    graph = merge_graphs(*inputs)
    inputs_by_shard = [
        [blocks.add_slices(graph, start, stop) for blocks in inputs]
        for start, stop in pairwise(id_offsets)
    ]
    refs = [ref for shard_inputs in inputs_by_shard for slices in shard_inputs for ref in slices]
    futures = dict(zip((ref.key for ref in refs), graph.submit(client, refs), strict=True))
    key_name = f"{SHARD_KEY_PREFIX if shard_count > 1 else BROADCAST_KEY_PREFIX}-{uuid.uuid4().hex}"
    client.register_plugin(ShardAffinityPlugin())
    is_assigned = bool(workers) and shard_count > 1
    shards = [
        client.submit(
            Shard,
            index_params,
            id_offsets[index],
            build_payload,
            *([futures[ref.key] for ref in slices] for slices in shard_inputs),
            key=(key_name, index),
            # Adjacent shards share a worker, so the first merges need no network transfer.
            workers=workers[index * len(workers) // shard_count] if is_assigned else None,
            allow_other_workers=is_assigned,
        )
        for index, shard_inputs in enumerate(inputs_by_shard)
    ]
    values_per_row = 1 + rows.value_count // len(rows)
    return PendingShards(client, shards, id_offsets, rows.row_shape[0], values_per_row)


@dataclass(frozen=True)
class ShardedIndex:
    """A handle on shards that are held by the workers of a cluster."""

    client: Client
    shards: list[Future]
    id_offsets: list[int]
    """Shard i holds the ids `id_offsets[i]:id_offsets[i + 1]`."""
    n_features: int
    values_per_row: int
    """The mean number of stored values, which is below `n_features` for sparse rows."""
    has_fixed_order: bool
    """Whether ids are reproducible row positions in X."""
    metric: Metric
    is_sparse: bool
    checksums: list[int]

    def __len__(self) -> int:
        return self.id_offsets[-1]

    def __repr__(self) -> str:
        return f"ShardedIndex({len(self):,} rows, {len(self.shards):,} shards)"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A distributed model cannot be pickled or copied: its rows are on workers.")

    def check_available(self) -> None:
        if self.client.status != "running" or any(shard.cancelled() for shard in self.shards):
            raise RuntimeError(
                "This model's shards are lost: its Dask client was closed or restarted. Fit again."
            )

    def check_fixed_order(self) -> None:
        if not self.has_fixed_order:
            raise UnorderedRowsError("The X given to fit", "ids, filters and X=None are undefined")

    def read_stored_blocks(
        self, graph: TaskGraph, ids: range, read: Callable[[Shard, int, int], Block]
    ) -> RowBlocks:
        """Return blocks that cover `ids`, each from `read(shard, start_id, stop_id)`."""
        max_block_rows = 1 + _MAX_BATCH_BYTES // (8 * self.values_per_row)
        refs = []
        row_counts = []
        for shard, shard_ids in zip(self.shards, pairwise(self.id_offsets), strict=True):
            start_id = max(shard_ids[0], ids.start)
            stop_id = min(shard_ids[1], ids.stop)
            for start in range(start_id, stop_id, max_block_rows):
                stop = min(start + max_block_rows, stop_id)
                refs.append(graph.add_task("stored", read, graph.add_future(shard), start, stop))
                row_counts.append(stop - start)
        return RowBlocks("X", graph, refs, row_counts)

    def _ensure_row_counts(self, blocks: RowBlocks) -> RowBlocks:
        return blocks if blocks.has_known_row_counts else persist_blocks(self.client, blocks)[0]

    def _validate_filters(
        self, filters: Mapping[str, Collection], is_self_join: bool
    ) -> dict[str, RowBlocks]:
        """Return the blocks of each filter that is given, with known row counts."""
        if unknown := filters.keys() - Filters.__annotations__:
            raise TypeError(f"Unexpected keyword argument {unknown.pop()!r}.")
        filter_blocks = {
            name: RowBlocks.from_collection(data, name)
            for name, data in filters.items()
            if data is not None
        }
        needs_query_groups = "groups" in filter_blocks and not is_self_join
        if ("query_groups" in filter_blocks) != needs_query_groups:
            raise ValueError(
                "To exclude each query's group, pass groups (for the stored rows) and "
                "query_groups (for the queries), or groups alone with X=None."
            )
        if filter_blocks or is_self_join:
            self.check_fixed_order()
        for name, blocks in filter_blocks.items():
            if blocks.graph.find_shuffle_tasks():
                raise UnorderedRowsError(name, "its entries cannot be paired with rows")
            filter_blocks[name] = self._ensure_row_counts(blocks)
            if name != "query_groups":
                filter_blocks[name].check_length(len(self), "stored rows")
        return filter_blocks

    def _choose_batch_counts(self, params: ShardSearchParams, queries: RowBlocks) -> list[int]:
        """Split each block so that every thread has work and every task's result is bounded."""
        task_slots = sum(self.client.nthreads().values()) // params.n_jobs
        block_count = max(sum(row_count != 0 for row_count in queries.row_counts), 1)
        parallel_count = max(
            divide_round_up(_TASKS_PER_THREAD * task_slots, len(self.shards) * block_count), 1
        )
        if not queries.has_known_row_counts:
            return [parallel_count] * len(queries.row_counts)
        neighbor_bytes = 32 + (8 * self.n_features if params.return_rows else 0)
        query_bytes = neighbor_bytes * (params.k or _EXPECTED_RADIUS_RESULTS)
        max_batch_size = 1 + _MAX_BATCH_BYTES // query_bytes
        shard_values = self.id_offsets[1] * self.values_per_row
        query_ns = cost_model.DASK_QUERY_NS + shard_values * cost_model.get_feature_cost(
            self.metric
        )
        min_batch_size = max(_MIN_BATCH_QUERIES, int(cost_model.MIN_DASK_TASK_NS / query_ns))
        return [
            max(
                min(parallel_count, row_count // min_batch_size),
                divide_round_up(row_count, max_batch_size),
                1,
            )
            for row_count in queries.row_counts
        ]

    def search(
        self,
        queries: RowBlocks | range,
        params: ShardSearchParams,
        filters: Mapping[str, Collection],
    ) -> LazySearch:
        """A range of ids selects those stored rows as the queries, each excluding itself."""
        is_self_join = isinstance(queries, range)
        row_filters = self._validate_filters(filters, is_self_join)
        query_groups = row_filters.pop("query_groups", None)
        first_query = 0
        if isinstance(queries, range):
            first_query = queries.start
            queries = self.read_stored_blocks(TaskGraph(), queries, Shard.get_rows)
            query_groups = row_filters.get("groups")
        elif query_groups is not None:
            queries = self._ensure_row_counts(queries)
            query_groups.check_length(len(queries), "queries")
        graph = merge_graphs(queries, *row_filters.values())
        if query_groups is not None:
            graph = TaskGraph(graph, query_groups.graph)
        shard_refs = [graph.add_future(shard) for shard in self.shards]
        filters_by_shard = [
            {name: blocks.add_row_range(graph, start, stop) for name, blocks in row_filters.items()}
            for start, stop in pairwise(self.id_offsets)
        ]
        has_known_row_counts = queries.has_known_row_counts

        def add_batch_search(block_index: int, batch_index: int, batch_count: int) -> TaskRef:
            query_filters = {}
            if has_known_row_counts:
                block_start = first_query + int(queries.offsets[block_index])
                row_range = get_partition_range(
                    queries.row_counts[block_index], (batch_index, batch_count)
                )
                start, stop = (block_start + bound for bound in row_range)
                location = f"query {start}" if start else None
                origin = BatchOrigin(location, start if is_self_join else None)
                if query_groups is not None and start < stop:
                    query_filters["query_groups"] = query_groups.add_row_range(graph, start, stop)
            else:
                position = f"{batch_index}/{batch_count}" if batch_index else "the start"
                origin = BatchOrigin(f"{position} of {queries.describe_block(block_index)}", None)
            # A whole block needs no slicing task, which could queue behind a busy worker.
            batch = queries.refs[block_index]
            if batch_count > 1:
                batch = graph.add_task("queries", _select_batch, batch, batch_index, batch_count)
            results = [
                graph.add_task(
                    "search",
                    Shard.search,
                    shard,
                    checksum,
                    params,
                    batch,
                    origin,
                    **shard_filters,
                    **query_filters,
                )
                for shard, checksum, shard_filters in zip(
                    shard_refs, self.checksums, filters_by_shard, strict=True
                )
            ]
            return _add_merge_tree(graph, params, results)

        batches_by_block = [
            [add_batch_search(block_index, index, batch_count) for index in range(batch_count)]
            for block_index, batch_count in enumerate(self._choose_batch_counts(params, queries))
        ]
        return LazySearch(graph, queries.row_counts, batches_by_block)


def _add_merge_tree(graph: TaskGraph, params: ShardSearchParams, results: list[TaskRef]) -> TaskRef:
    while len(results) > 1:
        results = [
            graph.add_task("merge", merge_results, params, *group)
            for group in batched(results, _MERGE_FAN_IN, strict=False)
        ]
    return results[0]
