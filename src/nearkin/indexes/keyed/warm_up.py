"""Loads the kernels of a growing index in advance, since each would stall its first query."""

import functools

import numpy as np

from nearkin.indexes.ann.named import HNSW
from nearkin.indexes.base import Index
from nearkin.indexes.execution.search_context import SearchContextCache
from nearkin.indexes.planner.query_planner import plan_filtered_scans
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.metrics import Metric
from nearkin.utils.arrays import Array, Rows, find_storage_dtype

PREPARED_K = 10
_SHAPE = (2000, 96)
_SMALL_ROW_COUNT = 300
_SMALL_KS = (1, 4, 8)  # k is capped at the size of a new index, and each has its own microkernel
_MAX_FEATURE_COUNT = 4096
_INTRINSIC_DIMENSION = 4  # so that calibration prefers the graph to a scan
_COMMON_METRICS = ("correlation", "cosine", "inner_product", "manhattan")


def _get_common_metric(metric: object) -> str:
    """Euclidean distance stands in for a metric that random rows may not suit."""
    name = metric.name if isinstance(metric, Metric) else metric
    return str(name) if name in _COMMON_METRICS else "euclidean"


def _generate_rows(row_count: int, feature_count: int) -> Array:
    return 100 * np.random.default_rng(0).random((row_count, feature_count), np.float32)


def _update_and_search(index: Index) -> None:
    query = index.rows_of([1])
    index.prepare_search(PREPARED_K)
    index.add(query)
    index.remove([0])
    groups = np.arange(index.id_count) % 2
    index.search(query, PREPARED_K)
    index.search(query, PREPARED_K, mask=groups == 0)
    index.search(query, PREPARED_K, groups=groups, only_groups=0)


@functools.cache
def _run_exact_index(metric: str, row_count: int, feature_count: int, dtype_name: str) -> None:
    rows = _generate_rows(row_count, feature_count).astype(dtype_name)
    index = Index(rows, metric=metric, n_jobs=1)
    for k in _SMALL_KS:
        index.search(rows[:1], k)
    # The planner selects other scans as a segment grows.
    vectors = VectorStore.from_rows(index.metric, index.get_transformed_rows(index.ids), index.ids)
    query = index.convert_queries(rows[:1])
    for candidate in plan_filtered_scans(vectors, PREPARED_K):
        SearchContextCache(candidate.build(1)).find_neighbors(query, PREPARED_K)
    _update_and_search(index)


@functools.cache
def _run_graph_index(metric: str) -> None:
    row_count, feature_count = _SHAPE
    basis = _generate_rows(_INTRINSIC_DIMENSION, feature_count) - 50
    rows = _generate_rows(row_count, _INTRINSIC_DIMENSION) @ basis
    _update_and_search(HNSW(rows, metric, n_jobs=1))


def load_common_kernels(metric: object, is_approximate: bool) -> None:
    """Load the kernels that do not depend on the vectors, which take the longest."""
    name = _get_common_metric(metric)
    _run_exact_index(name, *_SHAPE, "float32")
    if is_approximate:
        _run_graph_index(name)


def load_specialized_kernels(metric: object, vectors: Rows) -> None:
    """Load the microkernels for the dtype and the number of features of `vectors`."""
    feature_count = vectors.shape[1]
    if isinstance(vectors, np.ndarray) and 2 < feature_count <= _MAX_FEATURE_COUNT:
        dtype_name = find_storage_dtype([vectors.dtype]).name
        _run_exact_index(_get_common_metric(metric), _SMALL_ROW_COUNT, feature_count, dtype_name)
