"""The float32 filter never drops a row that the flat scan returns."""

import numpy as np
import pytest

from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.masked_scan import MaskedScan
from tests import samples
from tests.indexes.searchers.helpers import get_vectors, run_search


def assert_matches_flat_scan(rows, queries, rng):
    for values in (rows, queries):
        values[rng.random(values.shape) < 0.3] = np.nan
    index = Index(rows, metric="nan_euclidean")
    vectors = get_vectors(index)
    batch = index.convert_queries(queries)
    expected = run_search(FlatScan(vectors), batch, SearchParams(7))
    actual = run_search(MaskedScan(vectors, 1), batch, SearchParams(7))
    for name in ("ids", "distances", "offsets"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("distribution", samples.DISTRIBUTIONS)
def test_masked_scan_matches_flat_scan(distribution):
    rng = np.random.default_rng(0)
    for feature_count in (5, 70):
        data = samples.generate_rows_and_queries(distribution, rng, 700, feature_count)
        assert_matches_flat_scan(*(values.astype(np.float64) for values in data), rng)


@pytest.mark.parametrize("exponent", [8, 30, 300])
def test_masked_scan_matches_flat_scan_beyond_float32_precision_and_range(exponent):
    rng = np.random.default_rng(exponent)
    clusters = rng.choice(
        [0, 10.0**-exponent, 1, 10.0**exponent], (1000, 1), p=[0.1, 0.2, 0.5, 0.2]
    )
    rows = clusters * (1 + 1e-7 * rng.normal(size=(1000, 6)))
    assert_matches_flat_scan(rows[:900], rows[850:].copy(), rng)


def test_planner_selects_masked_scan_for_many_queries():
    rows = np.random.default_rng(0).normal(size=(3000, 20))
    index = Index(rows, metric="nan_euclidean")
    index.query(rows[:500], 5)
    assert isinstance(index._store.segments[0].planner.searcher, MaskedScan)
