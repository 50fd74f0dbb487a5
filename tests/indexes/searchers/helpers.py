"""Build and run searchers directly, without the planner."""

import numpy as np

from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.planner.query_planner import plan_filtered_scans
from nearkin.indexes.searchers.box_scan import BoxScan
from nearkin.indexes.searchers.dot_product import AffineTransform
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.partitioned import PartitionedScan, fit_centroids
from nearkin.indexes.searchers.pca import PCAScan, PCATransform
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.kernels.box_scan import MAX_FEATURES


def get_vectors(index):
    return index._store.segments[0].vectors


def build_partitioned_scan(vectors, transform, partition_count=20):
    centroids = fit_centroids(vectors, transform, partition_count, thread_count=2)
    return PartitionedScan(vectors, centroids, thread_count=2)


def build_searchers(vectors, rng):
    """Yield every searcher that supports `vectors`."""
    yield FlatScan(vectors)
    vectors = vectors.deduplicate_rows()
    for candidate in plan_filtered_scans(vectors, 5):
        yield candidate.build(2)
    if vectors.is_sparse:
        return
    leaf_size = int(rng.choice([1, 2, 7, 30, 100]))
    p = vectors.lower_bound.norm.p if vectors.lower_bound else None
    if p is not None:
        yield TreeSearcher(vectors, leaf_size, ball=False, thread_count=2)
    if vectors.metric.triangle if p is None else p >= 1:
        yield TreeSearcher(vectors, leaf_size, ball=True, thread_count=2)
    if p in (1, 2) and vectors.feature_count <= MAX_FEATURES and not vectors.metric.allows_nan:
        yield BoxScan(vectors)
    if p == 2:
        yield build_partitioned_scan(vectors, AffineTransform(vectors))
    if p == 2 and vectors.feature_count > 4:
        shape = (vectors.feature_count, vectors.feature_count - 2)
        axes = np.linalg.qr(rng.standard_normal(shape)).Q.T
        transform = PCATransform(AffineTransform(vectors), axes)
        yield PCAScan(vectors, transform, thread_count=2)
        yield build_partitioned_scan(vectors, transform)


def run_search(searcher, queries, params, query_cost=1e3, thread_count=1):
    return ParallelSearch(searcher, queries, params, query_cost, thread_count).find_neighbors()
