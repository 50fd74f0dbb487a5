"""Workloads for the exact searchers, the result handler and the copying of rows."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from scipy import sparse

from nearkin.indexes import BallTree, BruteForce, Index, KDTree
from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.keyed.index import KeyedIndex
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner.query_planner import plan_filtered_scans
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.searchers.box_scan import BoxScan
from nearkin.indexes.searchers.dot_product import AffineTransform
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.int8 import PartitionedInt8Scan
from nearkin.indexes.searchers.partitioned import PartitionedScan, fit_centroids
from nearkin.indexes.searchers.pca import plan_pca_scan
from nearkin.indexes.store.copying import copy_and_narrow
from nearkin.indexes.store.vector_store import VectorStore, transform_stored_rows
from nearkin.kernels.refine import Candidates, refine_candidates
from nearkin.metrics import Metric, resolve_metric
from nearkin.precompilation.workloads.data import FLOAT_DTYPES, generate_clusters, generate_rows
from nearkin.utils.arrays import NATIVE_DTYPES, Rows

_K = 5
_QUERY_COUNTS = (1, 64)  # a batch and a single query have different microkernels


def create_vectors(metric: Metric, rows: Rows) -> VectorStore:
    transformed_rows = transform_stored_rows(metric, rows)
    return VectorStore.from_rows(metric, transformed_rows, np.arange(rows.shape[0]))


def run_searchers(searchers: Iterable[Searcher]) -> None:
    """Search for stored rows directly, since the planner would select one searcher at most."""
    for searcher in searchers:
        vectors = searcher.vectors
        for query_count in _QUERY_COUNTS:
            queries = Queries.from_rows(vectors.metric, vectors.rows[:query_count])
            ParallelSearch(searcher, queries, SearchParams(_K), 1e3, 1).find_neighbors()


def run_scans(vectors: VectorStore) -> None:
    """Run the flat scan, and each filtering scan that supports `vectors`."""
    candidates = plan_filtered_scans(vectors, _K)
    run_searchers([FlatScan(vectors), *(candidate.build(1) for candidate in candidates)])
    # No filter pays when every row is a neighbor.
    queries = Queries.from_rows(vectors.metric, vectors.rows[: _QUERY_COUNTS[-1]])
    params = SearchParams(vectors.row_count)
    ParallelSearch(FlatScan(vectors), queries, params, 1e3, 1).find_neighbors()


def search_trees() -> None:
    for dtype in NATIVE_DTYPES:
        rows = generate_rows(3000, 3, dtype)
        for tree in (KDTree(rows, 8), BallTree(rows, 8)):
            tree.query(rows, _K)
        Index(rows).query(None, _K)
    for dtype, name in product(FLOAT_DTYPES, ("euclidean", "manhattan", "cosine")):
        rows = generate_rows(300, 8, dtype)
        run_searchers([BoxScan(create_vectors(resolve_metric(name, {}, rows), rows))])
    rows = generate_rows(300, 3)
    KDTree(rows, metric="cosine").query(rows)
    BallTree(rows, metric="canberra").query(rows)
    KDTree(rows).two_point_correlation(rows, [0.1, 0.2])


def search_sparse_rows() -> None:
    for dtype in FLOAT_DTYPES:
        rows = sparse.random_array((200, 300), density=0.05, format="csr", dtype=dtype, rng=0)
        for name in ("cosine", "euclidean", "manhattan", "inner_product", "jaccard"):
            run_scans(create_vectors(resolve_metric(name, {}, rows), rows))


def search_with_all_result_sizes() -> None:
    rows = generate_rows(3000, 3)
    index = BruteForce(rows)
    for k in (*range(1, 100), len(rows)):
        index.query(rows[:2], k)
    index.search(rows[:2], _K, keep_ties=True)
    for radius in (0.1, 10):
        index.query_radius(rows[:20], radius, return_distance=True, sort_results=True)
    index.query_radius(rows[:20], 0.1, count_only=True)
    index.add(rows[:100])
    index.remove([0])
    groups = np.arange(index.id_count) % 7
    index.query(rows[:20], _K, mask=groups > 1)
    index.query(rows[:20], _K, groups=groups, query_groups=groups[:20])


def scan_int8_and_incomplete_rows() -> None:
    """Run the scans that have their own kernels for int8 rows and for missing values."""
    for name, dtype in (("euclidean", np.int8), ("nan_euclidean", np.float64)):
        rows = generate_rows(200, 16, dtype)
        run_scans(create_vectors(resolve_metric(name, {}, rows), rows))
    rows = generate_rows(1000, 100, np.int8)
    vectors = create_vectors(resolve_metric("euclidean", {}, rows), rows)
    run_scans(vectors)
    centroids = fit_centroids(vectors, AffineTransform(vectors), 20, thread_count=1)
    run_searchers([PartitionedInt8Scan(vectors, centroids, thread_count=1)])


def refine_device_candidates() -> None:
    """Run the CPU's part of a GPU search, on an empty list of candidates."""
    rows = generate_rows(1, 16)
    refine_candidates(
        create_vectors(resolve_metric("euclidean", {}, rows), rows).kernel_view,
        0,
        rows,
        np.zeros(1, np.int64),
        Candidates(np.zeros((1, _K), np.int32), np.zeros(1, np.int64), np.zeros(1)),
        create_result_handler(SearchParams(_K), 1),
        np.zeros(1, np.bool_),
    )


def search_by_key() -> None:
    rows = generate_rows(300, 16, np.float32)
    keys = np.arange(len(rows))
    index = KeyedIndex()
    index.upsert(keys, rows, groups=keys % 10)
    index.query(rows[:20], _K, only_groups=keys[:20] % 10)


def copy_large_rows() -> None:
    """Copy each float dtype to each narrower one. A read-only source has its own signature."""
    for value in (1, 0.5, 0.1):
        for dtype in FLOAT_DTYPES:
            rows = np.full((2**16, 40), value, dtype)
            for is_writable in (True, False):
                rows.flags.writeable = is_writable
                copy_and_narrow(rows, allow_nan=False, n_jobs=1)


def scan_wide_rows() -> None:
    """Run the PCA and partitioned scans, and those whose microkernels vary by feature count."""
    for feature_count in (2**power for power in range(4, 13)):
        rows = generate_rows(64, feature_count)
        for name in ("euclidean", "hamming"):
            run_scans(create_vectors(resolve_metric(name, {}, rows), rows))
    rows = generate_clusters(5000, 128)
    vectors = create_vectors(resolve_metric("euclidean", {}, rows), rows)
    candidate = plan_pca_scan(vectors, _K, budget=np.inf, thread_count=1)
    assert candidate is not None
    centroids = fit_centroids(vectors, candidate.transform, 40, thread_count=1)
    run_searchers([candidate.build(1), PartitionedScan(vectors, centroids, thread_count=1)])
