"""Every searcher returns the oracle's neighbors, and all return bit-identical results."""

import zlib

import numpy as np
import pytest
from scipy import sparse

from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers.flat_scan import FlatScan, should_transpose
from tests import oracle, samples
from tests.indexes.searchers.helpers import build_searchers, get_vectors, run_search

MAIN_METRICS = [
    ("euclidean", {}),
    ("manhattan", {}),
    ("chebyshev", {}),
    ("cosine", {}),
    ("minkowski", {"p": 3}),
    ("minkowski", {"p": 0.4}),
    ("minkowski", {"p": 17.5}),
]
OTHER_METRICS = sorted(set(oracle.DISTANCE_FUNCTIONS) - {name for name, _ in MAIN_METRICS})


def create_rng(*test_parameters):
    return np.random.default_rng(zlib.crc32(repr(test_parameters).encode()))


def assert_searchers_match_oracle(rows, queries, metric, parameters, rng, atol=0.0):
    index = Index(rows, metric=metric, **parameters)
    true_distances = oracle.compute_distances(queries, rows, metric, **parameters)
    max_k = int((~np.isnan(true_distances)).sum(axis=1).min())
    k = min(int(rng.choice([1, 2, 10, 60])), max_k)
    batch = index.convert_queries(queries)
    expected = None
    for searcher in build_searchers(get_vectors(index), rng):
        # These two vary how the work is split.
        query_cost = rng.choice([1e2, 1e7])
        thread_count = int(rng.integers(1, 4))
        nearest = run_search(searcher, batch, SearchParams(k), query_cost, thread_count)
        distances, ids = nearest.table(k)
        radius_params = SearchParams(None, distances[:, -1])
        in_radius = run_search(searcher, batch, radius_params, query_cost, thread_count)
        actual = distances, ids, in_radius.ids, in_radius.distances, in_radius.offsets
        if expected is None:
            oracle.assert_true_neighbors(distances, ids, true_distances, atol)
            np.testing.assert_array_equal(in_radius.head(k).table(k)[1], ids)
            expected = actual
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=searcher.name)


@pytest.mark.parametrize("distribution", samples.DISTRIBUTIONS)
@pytest.mark.parametrize(("metric", "parameters"), MAIN_METRICS, ids=str)
def test_searchers_match_oracle_for_norms_and_cosine(metric, parameters, distribution):
    rng = create_rng(metric, parameters, distribution)
    atol = 1e-15 if metric == "cosine" else 0.0
    for feature_count in (rng.choice([2, 3]), rng.integers(5, 20), rng.integers(60, 200)):
        row_count = rng.choice([1, 37, 300, 700])
        data = samples.generate_rows_and_queries(distribution, rng, row_count, feature_count)
        assert_searchers_match_oracle(*data, metric, parameters, rng, atol)


@pytest.mark.parametrize("feature_count", [1, 2, 3, 4, 5, 6, 7, 8, 9, 63, 64, 65, 129, 1100])
def test_searchers_match_oracle_around_vector_sizes(feature_count):
    rng = create_rng(feature_count)
    for metric, parameters in MAIN_METRICS[:4]:
        data = samples.generate_rows_and_queries("normal", rng, 200, feature_count)
        assert_searchers_match_oracle(*data, metric, parameters, rng, atol=1e-15)


@pytest.mark.parametrize("p", [1, 2, 2.5, np.inf])
def test_searchers_match_oracle_for_weighted_norms(p):
    rng = create_rng(p)
    for distribution, feature_count in (("normal", 3), ("offset", 9), ("ties", 70)):
        weights = 10.0 ** rng.uniform(-2, 2, feature_count)
        weights[1] = 0
        data = samples.generate_rows_and_queries(distribution, rng, 400, feature_count)
        assert_searchers_match_oracle(*data, "minkowski", {"p": p, "w": weights}, rng)


@pytest.mark.parametrize("distribution", ["normal", "ties", "mostly_zero", "duplicates"])
@pytest.mark.parametrize("metric", OTHER_METRICS)
def test_searchers_match_oracle_for_other_metrics(metric, distribution):
    rng = create_rng(metric, distribution)
    for feature_count in [2] if metric == "haversine" else [7, 300]:
        data = samples.generate_rows_and_queries(distribution, rng, 300, feature_count)
        rows, queries = (values.astype(np.float64) for values in data)
        queries[2] /= 1e6
        factor = rng.standard_normal((feature_count, feature_count))
        parameters = {
            "seuclidean": {"V": rng.uniform(0.1, 10, feature_count)},
            "mahalanobis": {"VI": factor @ factor.T + np.eye(feature_count)},
            "gower": {"ranges": rng.uniform(1, 5, feature_count), "categorical": [0, 3]},
        }.get(metric, {})
        if metric == "haversine":
            rows, queries = (np.sin(values) * [np.pi / 2, np.pi] for values in (rows, queries))
        if metric == "bit_hamming":
            rows, queries = (np.rint(50 * values) % 256 for values in (rows, queries))
            rows = rows.astype(np.uint8)
        if metric in ("gower", "nan_euclidean"):
            for values in (rows, queries[:, 1:]):
                values[rng.random(values.shape) < 0.4] = np.nan
        assert_searchers_match_oracle(rows, queries, metric, parameters, rng, atol=1e-12)


@pytest.mark.parametrize(
    "distribution", ["offset", "uneven_columns", "uneven_rows", "heavy_tails", "tight_clusters"]
)
def test_searchers_match_oracle_for_badly_scaled_inner_products(distribution):
    rng = create_rng(distribution)
    data = samples.generate_rows_and_queries(distribution, rng, 500, 24)
    assert_searchers_match_oracle(*data, "inner_product", {}, rng)


@pytest.mark.parametrize("values", ["counts", "signed", "unit", "uneven"])
@pytest.mark.parametrize(
    "metric",
    ["cosine", "euclidean", "sqeuclidean", "manhattan", "inner_product", "chebyshev", "jaccard"],
)
def test_searchers_match_oracle_for_sparse_rows(metric, values):
    rng = create_rng(metric, values)
    for feature_count in (30, 4000):
        shape = (320, feature_count)
        is_nonzero = rng.random(shape) < 0.6 / (1 + np.arange(feature_count))  # Zipf's law
        dense = rng.integers(1, 3, shape) if values == "counts" else rng.standard_normal(shape)
        dense *= is_nonzero
        if values == "unit":
            dense = np.abs(dense) / np.maximum(np.linalg.norm(dense, axis=1, keepdims=True), 1e-300)
        if values == "uneven":
            dense *= 10.0 ** rng.uniform(-5, 5, (len(dense), 1))
            dense[-2:] *= [[1e-40], [1e40]]
        matrix = sparse.csr_array(dense)
        assert_searchers_match_oracle(matrix[:300], matrix[295:], metric, {}, rng, atol=1e-15)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "braycurtis", "nan_euclidean"])
def test_transposed_scan_is_bit_identical_to_single_queries(metric):
    rng = create_rng(metric)
    cases = (1301, 9, np.float64), (1000, 74, np.float32), (37, 403, np.uint8)
    for row_count, feature_count, dtype in cases:
        rows = (200 * rng.random((row_count, feature_count))).astype(dtype)
        queries = rng.random((20, feature_count))
        index = Index(rows, metric=metric)
        scan = FlatScan(get_vectors(index))
        true_distances = oracle.compute_distances(queries, rows, metric)
        assert should_transpose(scan.vectors, len(queries))
        for k in (3, 30):
            batched, *single = (
                run_search(scan, index.convert_queries(batch), SearchParams(k), 1e7, 3).table(k)
                for batch in (queries, *queries[:3, None])
            )
            oracle.assert_true_neighbors(*batched, true_distances, 1e-15)
            np.testing.assert_array_equal(np.array(batched)[:, :3], np.concatenate(single, axis=1))
