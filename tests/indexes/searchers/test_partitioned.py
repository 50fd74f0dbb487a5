"""Partitions save work on clustered rows, cost nothing on others, and never change a result."""

import numpy as np
import pytest

from nearkin.indexes import Index
from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers import dot_product, partitioned
from nearkin.indexes.searchers.dot_product import AffineTransform
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.partitioned import Centroids, PartitionedScan
from nearkin.kernels.result_handler import STAT_DISTANCES, STAT_REFINED
from tests import oracle
from tests.indexes.searchers.helpers import build_partitioned_scan, get_vectors, run_search


def generate_clusters(rng, row_count, feature_count, min_scale=1e-3):
    """Return rows in 12 clusters, whose scales range from `min_scale` to 0.3."""
    labels = rng.integers(12, size=row_count)
    scales = np.geomspace(min_scale, 0.3, 12)[labels, None]
    centers = rng.standard_normal((12, feature_count))
    return centers[labels] + scales * rng.standard_normal((row_count, feature_count))


def assert_matches_flat_scan(scan, queries, params):
    expected = run_search(FlatScan(scan.vectors), queries, params)
    actual = run_search(scan, queries, params, query_cost=1e5, thread_count=2)
    np.testing.assert_array_equal(actual.offsets, expected.offsets)
    np.testing.assert_array_equal(actual.ids, expected.ids)
    np.testing.assert_array_equal(actual.distances, expected.distances)
    return actual


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 10, 40, 700])
def test_partitioned_scan_is_exact_with_filters_and_radii(rng, metric, k):
    rows = generate_clusters(rng, 3150, 21, min_scale=1e-9)
    rows, queries = rows[:3000], rows[3000:]
    queries[::10] = (queries[::10] + queries[1::10]) / 2  # between two clusters
    index = Index(rows, metric=metric)
    vectors = get_vectors(index)
    scan = build_partitioned_scan(vectors, AffineTransform(vectors), partition_count=30)
    batch = index.convert_queries(queries)

    distances, ids = assert_matches_flat_scan(scan, batch, SearchParams(k)).table(k)
    true_distances = oracle.compute_distances(queries[:12], rows, metric)
    oracle.assert_true_neighbors(distances[:12], ids[:12], true_distances, atol=1e-15)
    groups = (rows[:, 0] > 0).astype(np.int64)  # a query's group covers its whole cluster
    for params in (
        SearchParams(None, distances[:, -1]),
        SearchParams(k, id_mask=rng.random(len(rows)) < 0.01),
        SearchParams(k, groups=groups, excluded_groups=(queries[:, 0] > 0).astype(np.int64)),
    ):
        assert_matches_flat_scan(scan, batch, params)


@pytest.mark.parametrize("offset", [0, 1e3, 1e7, 1e12, 1e200])
def test_partitioned_scan_keeps_ties_at_partition_boundaries(rng, offset):
    # On a line the bound is attained, so only its slack for rounding keeps the tied rows.
    line = np.arange(1500.0)[:, None] * [3, 4, 0, 12]
    rows = np.concatenate([line, line[:500] + offset])[rng.permutation(2000)]
    index = Index(rows)
    vectors = get_vectors(index)
    scan = build_partitioned_scan(vectors, AffineTransform(vectors), partition_count=60)
    queries = index.convert_queries(rows)
    assert_matches_flat_scan(scan, queries, SearchParams(2))
    assert_matches_flat_scan(scan, queries, SearchParams(None, np.full(len(rows), 13.0)))


def test_partitioned_scan_is_exact_with_repeated_and_unused_centroids(rng):
    rows = generate_clusters(rng, 1000, 9)
    index = Index(rows)
    vectors = get_vectors(index)
    transform = AffineTransform(vectors)
    points, _ = transform.sample_points(vectors, np.arange(10), thread_count=1)
    centroids = Centroids(transform, np.concatenate([points, points, points + 50]))
    scan = PartitionedScan(vectors, centroids, thread_count=2)
    queries = np.concatenate([rows[:50], rows[:50] + 50 / transform.unit])
    assert_matches_flat_scan(scan, index.convert_queries(queries), SearchParams(5))


@pytest.mark.parametrize("has_avx512", [False, True])
def test_partitioned_scan_is_exact_with_microkernels_for_other_cpus(monkeypatch, rng, has_avx512):
    monkeypatch.setattr(dot_product, "has_host_feature", lambda _: has_avx512)
    rows = generate_clusters(rng, 900, 261)
    index = Index(rows)
    vectors = get_vectors(index)
    scan = build_partitioned_scan(vectors, AffineTransform(vectors))
    assert_matches_flat_scan(scan, index.convert_queries(rows[:100] + 1e-4), SearchParams(5))


def test_partitioned_scan_skips_other_clusters_and_resolves_tight_ones(rng):
    rows = generate_clusters(rng, 12_000, 40, min_scale=1e-5)
    index = Index(rows)
    vectors = get_vectors(index)
    scan = build_partitioned_scan(vectors, AffineTransform(vectors), partition_count=48)
    scan.compute_query_cost = lambda search_stats: search_stats
    search = ParallelSearch(scan, index.convert_queries(rows[:2000]), SearchParams(10), 1e3, 1)
    search.find_neighbors()
    search_stats = search.measure_query_cost()
    assert search_stats[STAT_DISTANCES] * scan.microkernel.block_size < 0.12 * len(rows)
    assert 10 <= search_stats[STAT_REFINED] < 100


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_self_join_of_clustered_rows_uses_partitions_and_skips_removed_rows(rng, dtype):
    rows = generate_clusters(rng, 16_000, 48, min_scale=0.02).astype(dtype)
    index = Index(rows)
    index.remove(np.arange(100, 1100))
    distances, ids = index.query(None, 5)
    assert index._store.segments[0].searcher.name == "partitioned"
    true_distances = oracle.compute_distances(rows[:20], rows)
    true_distances[:, 100:1100] = np.inf
    np.fill_diagonal(true_distances, np.inf)
    oracle.assert_true_neighbors(distances[:20], ids[:20], true_distances)


@pytest.mark.parametrize(("feature_count", "query_count"), [(16, 4000), (64, 40_000)])
def test_planner_fits_no_centroids_to_gaussian_rows(rng, monkeypatch, feature_count, query_count):
    monkeypatch.setattr(partitioned, "fit_centroids", lambda *_: pytest.fail("fitted centroids"))
    vectors = get_vectors(Index(rng.standard_normal((100_000, feature_count), np.float32)))
    query_cost = 3e4
    budget = query_count * query_cost
    assert not partitioned.plan_partitioned_scan(vectors, 10, budget, 1, query_count, query_cost)
