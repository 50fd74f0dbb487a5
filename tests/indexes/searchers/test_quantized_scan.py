"""The scans' heuristics, and the microkernels for other CPUs, do not change results."""

import numpy as np
import pytest
from scipy import sparse

from nearkin.indexes import Index
from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner.query_planner import plan_filtered_scans
from nearkin.indexes.searchers import binary, dot_product
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.kernels.result_handler import STAT_REFINED
from tests import oracle, samples
from tests.indexes.searchers.helpers import get_vectors, run_search


def assert_scans_match_full_sort(rows, queries, metric, params):
    """Compare each scan with a stable sort of all distances, and some of those with the oracle."""
    index = Index(rows, metric=metric)
    vectors = get_vectors(index)
    batch = index.convert_queries(queries)
    all_distances = np.array(list(map(vectors.distance_computer.compute_distances, batch.records)))
    true_distances = oracle.compute_distances(queries[:2], rows, metric)
    np.testing.assert_allclose(all_distances[:2], true_distances, atol=1e-12)
    if len(params.id_mask):
        all_distances[:, ~params.id_mask] = np.inf
    if len(params.excluded_groups):
        all_distances[params.groups == params.excluded_groups[:, None]] = np.inf
    expected_ids = oracle.find_nearest_ids(all_distances, params.k)
    candidates = [plan for plan in plan_filtered_scans(vectors, 5) if plan.name != "sq16"]
    for searcher in (FlatScan(vectors), *(candidate.build(1) for candidate in candidates)):
        distances, ids = run_search(searcher, batch, params).table(params.k)
        np.testing.assert_array_equal(ids, expected_ids, err_msg=searcher.name)
        np.testing.assert_array_equal(distances, np.take_along_axis(all_distances, ids, axis=1))


def generate_params(k, row_count, query_count, rng):
    """Yield parameters without a filter, and with two filters that each reject 80% of the rows."""
    yield SearchParams(k)
    yield SearchParams(k, id_mask=rng.random(row_count) < 0.2)
    groups = (rng.random(row_count) < 0.2).astype(np.int64)
    yield SearchParams(k, groups=groups, excluded_groups=np.zeros(query_count, np.int64))


@pytest.mark.parametrize("k", [40, 150])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "hamming"])
def test_scan_recovers_from_underestimated_kth_distance(metric, k):
    rng = np.random.default_rng(k)
    # Runs of similar rows bias a sample of blocks, and integer values cause ties.
    rows = np.repeat(rng.integers(0, 40, (80, 12)), 50, axis=0) + rng.integers(0, 3, (4000, 12))
    queries = rows[::150] + (0.0 if metric == "hamming" else 0.5)
    for params in generate_params(k, len(rows), len(queries), rng):
        assert_scans_match_full_sort(rows, queries, metric, params)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan", "inner_product"])
def test_inverted_index_is_exact_with_short_posting_lists(metric, rng):
    dense = (rng.random((2020, 200)) < 0.015) * rng.choice([-1.0, 1, 1, 2], (2020, 200))
    for values in (dense, dense / np.maximum(np.linalg.norm(dense, axis=1, keepdims=True), 1)):
        matrix = sparse.csr_array(values)
        for params in (*generate_params(5, 2000, 20, rng), SearchParams(150)):
            assert_scans_match_full_sort(matrix[:2000], matrix[2000:], metric, params)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev"])
def test_uniform_scan_is_exact_for_uint8_rows(metric, rng):
    rows = rng.integers(0, 256, (900, 21), np.uint8)
    assert_scans_match_full_sort(rows, rng.uniform(-40, 300, (12, 21)), metric, SearchParams(7))


@pytest.mark.parametrize("has_avx512", [False, True])
def test_microkernels_for_other_cpus_are_exact(monkeypatch, rng, has_avx512):
    for module in (dot_product, binary):
        monkeypatch.setattr(module, "has_host_feature", lambda _: has_avx512)
    rows, queries = samples.generate_rows_and_queries("normal", rng, 400, 261)
    assert_scans_match_full_sort(rows, queries, "euclidean", SearchParams(5))
    assert_scans_match_full_sort(rows > 0, queries > 0, "hamming", SearchParams(5))


@pytest.mark.parametrize(("k", "max_refined_count"), [(10, 400), (500, 2000)])
def test_scan_of_sorted_rows_refines_few_candidates(rng, k, max_refined_count):
    rows = rng.standard_normal((40_000, 10)) * np.r_[5, np.ones(9)]
    index = Index(rows[np.argsort(rows[:, 0])])
    scan = plan_filtered_scans(get_vectors(index), 5)[0].build(1)
    scan.compute_query_cost = lambda search_stats: search_stats[STAT_REFINED]
    search = ParallelSearch(scan, index.convert_queries(rows[:40]), SearchParams(k), 1e3, 1)
    search.find_neighbors()
    assert k <= search.measure_query_cost() < max_refined_count
