"""When a tree is planned, and when a named tree is bypassed."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.searchers import trees
from tests import oracle
from tests.indexes.searchers.helpers import get_vectors


@pytest.mark.parametrize("tree_class", [nk.KDTree, nk.BallTree])
def test_named_tree_is_bypassed_only_where_it_prunes_nothing(tree_class):
    rows = np.random.default_rng(0).standard_normal((4000, 16))
    queries = rows[:100]
    index = tree_class(rows)
    segment = index._store.segments[0]
    densities = index.kernel_density(queries, 1.0)

    distances, ids = index.query(queries, 10)
    assert segment.planner.searcher.name != index.algorithm
    oracle.assert_true_neighbors(distances, ids, oracle.compute_distances(queries, rows))
    assert segment.searcher.name == index.algorithm
    np.testing.assert_array_equal(index.kernel_density(queries, 1.0), densities)

    if tree_class is nk.KDTree:  # boxes prune well for a radius of 0
        np.testing.assert_array_equal(index.query_radius(rows, 0, count_only=True), 1)
        assert segment.planner.searcher.name == index.algorithm


def test_named_tree_serves_rows_that_it_prunes():
    rows = np.random.default_rng(0).random((20_000, 2))
    index = nk.BallTree(rows)
    index.query(rows, 3)
    assert index._store.segments[0].planner.searcher.name == "ball_tree"


def test_no_tree_is_planned_where_distances_concentrate():
    rng = np.random.default_rng(0)
    isotropic = rng.standard_normal((5000, 64))
    assert trees.plan_kd_tree(get_vectors(Index(isotropic)), 5, np.inf, 1) is None
    planar = isotropic[:, :2] @ rng.standard_normal((2, 64))
    assert trees.plan_kd_tree(get_vectors(Index(planar)), 5, np.inf, 1) is not None


def test_query_order_is_the_same_on_any_number_of_threads():
    rows = np.random.default_rng(0).random((70_000, 2))
    index = nk.KDTree(rows)
    searcher = index._store.segments[0].searcher
    queries = index.convert_queries(rows)
    order = searcher.order_queries(queries, 1)
    np.testing.assert_array_equal(np.sort(order), np.arange(len(rows)))
    np.testing.assert_array_equal(searcher.order_queries(queries, 3), order)
    assert np.linalg.norm(np.diff(rows[order], axis=0), axis=1).mean() < 0.1
