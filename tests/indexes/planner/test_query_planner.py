"""The planner's choice of searcher, and the cost of that choice on adverse data."""

import pytest

from nearkin.indexes import Index
from nearkin.indexes.execution.parallel_search import ParallelSearch
from tests import oracle


@pytest.mark.parametrize(
    ("row_count", "rank", "feature_count", "query_count", "expected_name"),
    [
        (30_000, 3, 3, 2, "flat"),
        (30_000, 3, 3, 5000, "kd_tree"),
        (30_000, 40, 40, 500, "sq8"),
        (30_000, 2, 40, 40_000, "kd_tree"),
        (20_000, 20, 600, 3000, "pca"),
    ],
)
def test_searcher_depends_on_data_and_query_count(
    rng, row_count, rank, feature_count, query_count, expected_name
):
    rows = rng.standard_normal((row_count, rank))
    if feature_count > rank:
        rows = rows @ rng.standard_normal((rank, feature_count))
    index = Index(rows)
    queries = rows[:query_count] + 0.01
    distances, ids = index.query(queries, 5)
    assert index._store.segments[0].searcher.name == expected_name
    expected_distances = oracle.compute_distances(queries[:2], rows)
    oracle.assert_true_neighbors(distances[:2], ids[:2], expected_distances)


def measure_query_cost(monkeypatch, rows, queries, metric):
    """Return the cost of the final search, which is computed from counters and not from a clock."""
    searches = []
    find_neighbors = ParallelSearch.find_neighbors

    def record_search(search):
        searches.append(search)
        return find_neighbors(search)

    monkeypatch.setattr(ParallelSearch, "find_neighbors", record_search)
    distances, ids = Index(rows, metric=metric).query(queries, 5)
    expected_distances = oracle.compute_distances(queries[:5], rows, metric)
    oracle.assert_true_neighbors(distances[:5], ids[:5], expected_distances)
    return searches[-1].measure_query_cost()


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("case", ["outlier", "distant_queries", "constant", "four_distinct_rows"])
def test_adverse_data_costs_less_than_twice_as_much(rng, monkeypatch, metric, case):
    rows = rng.standard_normal((40_000, 24))
    queries = rng.standard_normal((400, 24))
    baseline_cost = measure_query_cost(monkeypatch, rows, queries, metric)
    match case:
        case "outlier":
            rows[7] *= 1e9
        case "distant_queries":
            queries += 1e6
        case "constant":
            rows[:] = 3
        case "four_distinct_rows":
            rows = rows[rng.integers(4, size=len(rows))]
    assert measure_query_cost(monkeypatch, rows, queries, metric) < 2 * baseline_cost


def test_flat_scan_is_avoided_where_its_float32_filter_prunes_nothing(rng):
    rows = rng.standard_normal((20_000, 32)) * 10 ** rng.uniform(-25, 25, (20_000, 1))
    queries = rows[:6000] * 1.01
    index = Index(rows)
    distances, ids = index.query(queries, 10)
    assert index._store.segments[0].searcher.name == "kd_tree"
    expected_distances = oracle.compute_distances(queries[:5], rows)
    oracle.assert_true_neighbors(distances[:5], ids[:5], expected_distances)


@pytest.mark.parametrize("query_scale", [1, 1e7])
def test_box_scan_is_selected_only_for_queries_near_the_rows(rng, query_scale):
    centers = 6 * rng.standard_normal((40, 8))
    rows = centers[rng.integers(40, size=9000)] + rng.standard_normal((9000, 8))
    index = Index(rows)
    index.query(query_scale * rows[:3000], 30)
    assert (index._store.segments[0].searcher.name == "box") == (query_scale == 1)
