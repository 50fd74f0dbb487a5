"""The box scan returns the flat scan's neighbors, bit for bit."""

import numpy as np
import pytest

from nearkin.indexes import Index
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers.box_scan import BoxScan
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.kernels.result_handler import STAT_REFINED
from tests import samples
from tests.indexes.searchers.helpers import get_vectors, run_search


def assert_matches_flat_scan(rows, queries, metric, params):
    index = Index(rows, metric=metric)
    vectors = get_vectors(index)
    batch = index.convert_queries(queries)
    expected = run_search(FlatScan(vectors), batch, params)
    actual = run_search(BoxScan(vectors.deduplicate_rows()), batch, params)
    for name in ("ids", "distances", "offsets"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("distribution", samples.DISTRIBUTIONS)
def test_box_scan_matches_flat_scan(rng, distribution, metric):
    rows, queries = samples.generate_rows_and_queries(distribution, rng, 1100, 6)
    for k in (1, 65, 200):
        assert_matches_flat_scan(rows, queries, metric, SearchParams(k))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("exponent", [8, 30, 90, 300])
def test_box_scan_matches_flat_scan_beyond_float32_precision_and_range(rng, exponent, metric):
    magnitudes = [0, 10.0**-exponent, 1, 10.0**exponent]
    clusters = rng.choice(magnitudes, (1000, 1), p=[0.1, 0.2, 0.5, 0.2])
    values = clusters * (1 + 1e-7 * rng.normal(size=(1000, 6)))
    for max_magnitude in magnitudes[1:]:
        rows = values[:900][clusters[:900, 0] <= max_magnitude]
        assert_matches_flat_scan(rows, values[850:], metric, SearchParams(65))


@pytest.mark.parametrize("allowed_fraction", [0.9, 0.1, 0.01])
def test_box_scan_finds_k_rows_under_a_filter(rng, allowed_fraction):
    rows = rng.normal(size=(1000, 6))
    params = SearchParams(65, id_mask=rng.random(len(rows)) < allowed_fraction)
    assert_matches_flat_scan(rows, rows[:50], "euclidean", params)


def test_box_scan_refines_few_more_than_k_rows(rng):
    index = Index(rng.normal(size=(4000, 6)))
    queries = index.convert_queries(rng.normal(size=(100, 6)))
    handler = create_result_handler(SearchParams(65), queries.count, 0)
    BoxScan(get_vectors(index)).search(queries, (0, 1), handler)
    assert 65 <= handler.search_stats[STAT_REFINED] / queries.count < 72


def test_planner_selects_box_scan_for_many_neighbors_in_small_table(rng):
    rows = rng.normal(size=(3000, 8))
    index = Index(rows)
    index.query(rows, 64)
    assert isinstance(index._store.segments[0].planner.searcher, BoxScan)
