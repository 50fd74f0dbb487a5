"""Fit a data-dependent metric on all rows, so that every shard uses the same one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from distributed import Client, worker_client

from nearkin.distributed.blocks import Block, RowBlocks
from nearkin.distributed.dask_compat import TaskGraph
from nearkin.metrics import Metric, resolve_metric
from nearkin.metrics.base import compute_feature_min_max
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.validation import as_rows, check_values

_READ_AHEAD_VALUES = 2**22


def _convert_dense_block(block: Block) -> Array:
    rows = as_rows(block)
    if not isinstance(rows, np.ndarray):
        raise ValueError("This metric is not valid for sparse input. Use dense blocks.")
    return np.ascontiguousarray(rows)  # the memory layout determines the order of summation


def _compute_block_min_max(block: Block) -> Floats:
    return np.array(compute_feature_min_max(_convert_dense_block(block)))


class _RemoteRows:
    """Persisted blocks, which a metric reads by slices as it does `DiskRows`."""

    def __init__(self, client: Client, blocks: RowBlocks) -> None:
        self.shape = len(blocks), *blocks.row_shape
        self._client = client
        self._blocks = blocks
        self._buffer = np.empty(0)
        self._buffer_start = 0

    def __len__(self) -> int:
        return self.shape[0]

    def _fetch_ranges(self, row_ranges: Iterable[tuple[int, int]]) -> Array:
        graph = TaskGraph()
        tasks = [
            graph.add_task(
                "dense", _convert_dense_block, self._blocks.add_row_range(graph, start, stop)
            )
            for start, stop in row_ranges
        ]
        return np.concatenate(self._client.gather(graph.submit(self._client, tasks)))

    def __getitem__(self, row_slice: slice) -> Array:
        start, stop, step = row_slice.indices(len(self))
        if step > 1:
            return self._fetch_ranges((row, row + 1) for row in range(start, stop, step))
        if not self._buffer_start <= start <= stop <= self._buffer_start + len(self._buffer):
            buffer_stop = min(stop + _READ_AHEAD_VALUES // self.shape[1], len(self))
            self._buffer = self._fetch_ranges([(start, buffer_stop)])
            self._buffer_start = start
            check_values(self._buffer, False, start)
        return self._buffer[start - self._buffer_start : stop - self._buffer_start]


def _resolve_on_worker(metric: Any, metric_params: dict[str, Any], rows: RowBlocks) -> Metric:
    """Read all rows in order on one worker, since per-shard sums would round differently."""
    with worker_client() as client:
        return resolve_metric(metric, metric_params, _RemoteRows(client, rows))


def resolve_global_metric(
    client: Client, rows: RowBlocks, metric: Any, metric_params: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the `metric` and `metric_params` that give each shard the single-machine metric."""
    if metric == "gower":
        min_max_rows = np.concatenate(rows.gather_block_stats(client, _compute_block_min_max))
        return resolve_metric(metric, metric_params, min_max_rows), {}
    is_sklearn_mahalanobis = type(metric).__name__.startswith("MahalanobisDistance")
    needs_variances = metric == "seuclidean" and metric_params.get("V") is None
    if metric == "mahalanobis" or is_sklearn_mahalanobis or needs_variances:
        # Only the keys are sent. The futures in `rows` keep the blocks on the cluster.
        block_keys = replace(rows, graph=TaskGraph(), meta=None)
        future = client.submit(_resolve_on_worker, metric, metric_params, block_keys, pure=False)
        return future.result(), {}
    return metric, metric_params
