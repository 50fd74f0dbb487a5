"""The float32 filter never rejects a neighbor, and rejects most other rows."""

import numpy as np
import pytest
from scipy import sparse

from nearkin.indexes import Index
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers import float_scan
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.kernels.result_handler import STAT_DISTANCES
from tests import oracle, samples
from tests.indexes.searchers.helpers import get_vectors, run_search


class _FilteredScan(FlatScan):
    def search(self, queries, partition, result_handler):
        self._float_scanner.scan(queries, 0, self.vectors.row_count, result_handler)


class _UnfilteredScan(FlatScan):
    def search(self, queries, partition, result_handler):
        self.scan(queries.records, 0, self.vectors.row_count, result_handler)


def assert_filter_changes_nothing(rows, queries, params, metric="euclidean", **parameters):
    index = Index(rows, metric=metric, **parameters)
    batch = index.convert_queries(queries)
    scans = [scan_class(get_vectors(index)) for scan_class in (_UnfilteredScan, _FilteredScan)]
    nearest = run_search(scans[0], batch, params)
    radius_params = params._replace(k=None, radii=nearest.get_kth_distances(params.k))
    for search_params in (params, radius_params):
        expected, actual = (run_search(scan, batch, search_params) for scan in scans)
        np.testing.assert_array_equal(actual.ids, expected.ids)
        np.testing.assert_array_equal(actual.distances, expected.distances)
        np.testing.assert_array_equal(actual.offsets, expected.offsets)


@pytest.mark.parametrize("distribution", samples.DISTRIBUTIONS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "seuclidean"])
def test_filter_keeps_every_neighbor(metric, distribution):
    rng = np.random.default_rng(list(samples.DISTRIBUTIONS).index(distribution))
    for row_count, feature_count, query_count in ((1100, 9, 127), (37, 257, 7), (520, 531, 4)):
        rows, queries = samples.generate_rows_and_queries(
            distribution, rng, row_count, feature_count, query_count
        )
        parameters = (
            {"V": 10 ** rng.uniform(-3, 3, feature_count)} if metric == "seuclidean" else {}
        )
        params = SearchParams(min(int(rng.choice([1, 5, 100])), row_count))
        assert_filter_changes_nothing(rows, queries, params, metric, **parameters)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("row_scale", [1e-44, 1e-22, 1e-15, 1, 1e17, 1e19, 1e37])
def test_filter_keeps_every_neighbor_near_float32_limits(metric, row_scale):
    rng = np.random.default_rng(0)
    rows = (row_scale * rng.standard_normal((600, 12))).astype(np.float32)
    query_scales = np.r_[row_scale, row_scale, 10.0 ** np.arange(-50, 60, 4)]
    queries = query_scales[:, None] * rng.standard_normal((len(query_scales), 12))
    assert_filter_changes_nothing(rows, queries, SearchParams(3), metric)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("feature_count", [16, 3000])
def test_filter_keeps_neighbors_that_float32_cannot_rank(metric, feature_count):
    rng = np.random.default_rng(0)
    points = 1 + rng.random(feature_count) + 1e-7 * rng.standard_normal((210, feature_count))
    rows = points[:200]
    rows[[0, -1]] = 0  # these determine the center
    assert_filter_changes_nothing(rows, points[200:], SearchParams(4), metric)


def test_filter_searches_on_if_a_mask_excludes_the_nearest_rows():
    rng = np.random.default_rng(0)
    rows = rng.integers(256, size=(700, 20), dtype=np.uint8)
    params = SearchParams(5, id_mask=rng.random(len(rows)) < 0.05)
    assert_filter_changes_nothing(rows, rows[:9], params)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("max_exponent", [0, 1e-7, 25, 100])
def test_filter_keeps_every_neighbor_of_sparse_rows(metric, max_exponent):
    rng = np.random.default_rng(0)
    points = rng.integers(-2, 3, (640, 30)) * (rng.random((640, 30)) < 0.1)
    points = sparse.csr_array(points * 10 ** (max_exponent * rng.uniform(-1, 1, (640, 1))))
    assert_filter_changes_nothing(points[:600], points[600:], SearchParams(4), metric)


def test_wide_panels_match_oracle(monkeypatch):
    monkeypatch.setattr(float_scan, "has_host_feature", lambda feature: True)
    rows, queries = samples.generate_rows_and_queries("normal", np.random.default_rng(0), 555, 300)
    distances, ids = Index(rows).query(queries, 5)
    oracle.assert_true_neighbors(distances, ids, oracle.compute_distances(queries, rows))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_flat_scan_refines_few_rows(metric):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((410, 2000)) + (1000 if metric == "euclidean" else 0)
    index = Index(points[:400], metric=metric)
    handler = create_result_handler(SearchParams(5), 10)
    FlatScan(get_vectors(index)).search(index.convert_queries(points[400:]), (0, 1), handler)
    assert 50 <= handler.search_stats[STAT_DISTANCES] <= 100
