"""The exact indexes: tree structure, supported metrics and user-defined metrics."""

import pickle
from dataclasses import dataclass

import numba
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.kernels import tree_search
from nearkin.metrics import Metric
from tests import oracle, samples

POINTS = [[5, 4], [2, 3], [5.5, 1.5], [4, 0.5], [5.9, 4.9], [1, 5], [2.5, 6], [8, 6]]


def test_kd_tree_splits_at_medians_and_prunes():
    index = nk.KDTree(POINTS, leaf_size=2)
    searcher = index._store.segments[0].searcher
    assert (searcher.tree.split_features.tolist(), searcher.tree.split_values.tolist()) == (
        [0, 1, 1],
        [5, 5, 4.9],
    )
    assert searcher.tree.nodes[1].tolist() == [1, 0.5, 4, 6]
    trace = np.zeros((20, 2), np.int64)
    query = np.array([[4.0, 3.0]])
    tree_search.trace_tree(
        searcher.tree,
        searcher.vectors.kernel_view,
        query,
        create_result_handler(SearchParams(1), 1),
        trace,
    )
    descend = tree_search.DESCEND
    scan = tree_search.SCAN
    prune = tree_search.PRUNE
    steps = [[descend, 0], [descend, 1], [scan, 3], [prune, 4], [descend, 2], [scan, 5], [prune, 6]]
    assert trace[1 : trace[0, 0] + 1].tolist() == steps


@pytest.mark.parametrize("distribution", ["normal", "ties", "heavy_tails", "sorted"])
def test_kd_tree_has_balanced_splits_and_tight_boxes(rng, distribution):
    index = nk.KDTree(samples.DISTRIBUTIONS[distribution](rng, 30_001, 9), leaf_size=7)
    searcher = index._store.segments[0].searcher
    tree = searcher.tree
    rows = searcher.vectors.rows
    pending_nodes = [(0, 0, len(rows))]
    while pending_nodes:
        node, start, stop = pending_nodes.pop()
        low = rows[start:stop].min(axis=0)
        high = rows[start:stop].max(axis=0)
        assert tree.nodes[node].tolist() == [*low, *high]
        if stop - start > 7:
            axis = tree.split_features[node]
            middle = (start + stop) // 2
            assert axis == (high.astype(float) - low).argmax()
            assert (
                rows[start:middle, axis].max()
                <= tree.split_values[node]
                == rows[middle:stop, axis].min()
            )
            pending_nodes += [(2 * node + 1, start, middle), (2 * node + 2, middle, stop)]


@pytest.mark.parametrize(
    ("index_class", "metric", "suggestion"),
    [
        (nk.KDTree, "hamming", "BallTree"),
        (nk.KDTree, "braycurtis", "Use BruteForce"),
        (nk.BallTree, "inner_product", "BruteForce"),
        (nk.BruteForce, "precomputed", "NearestNeighbors"),
    ],
)
def test_unsupported_metric_error_suggests_index(index_class, metric, suggestion):
    with pytest.raises(ValueError, match=suggestion):
        index_class(POINTS, metric=metric)


@pytest.mark.parametrize(
    "columns", [[0, 1, 2], [0, 1, 1, 2], [0, 3, 2]], ids=["full", "repeated", "constant"]
)
def test_mahalanobis_accepts_singular_covariance(rng, columns):
    rows = np.column_stack(
        [rng.standard_normal((200, 3)) @ rng.random((3, 3)) * [1, 50, 0.1], np.ones(200)]
    )[:, columns]
    queries = rows[:20] + rng.standard_normal((20, len(columns)))
    expected_distances = oracle.compute_distances(
        queries, rows, "mahalanobis", VI=np.linalg.pinv(np.cov(rows.T), 1e-12)
    )
    oracle.assert_true_neighbors(
        *nk.KDTree(rows, metric="mahalanobis").query(queries, 5), expected_distances, rtol=1e-7
    )


def compute_scaled_l1(a, b, scale=1.0):
    return scale * np.abs(a - b).sum()


@pytest.mark.parametrize("index_class", [nk.BruteForce, nk.BallTree])
@pytest.mark.parametrize(
    "function", [compute_scaled_l1, numba.njit(compute_scaled_l1)], ids=["python", "numba"]
)
def test_callable_metric_survives_pickling(rng, index_class, function):
    rows = rng.random((200, 5)).astype(np.float32)
    queries = rng.random((10, 5))
    index = pickle.loads(pickle.dumps(index_class(rows, 8, function, scale=3.0)))
    oracle.assert_true_neighbors(
        *index.query(queries, 4), 3 * oracle.compute_distances(queries, rows, "manhattan")
    )


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (lambda a, b: 3 * np.abs(a - b).sum(), {}),
        (lambda a, b, scale=3: scale * np.abs(a - b).sum(), {}),
        (lambda a, b, *, scale=1: scale * np.abs(a - b).sum(), {"scale": 3}),
        (lambda a, b, w, scale: scale * (w * np.abs(a - b)).sum(), {"scale": 3, "w": np.ones(2)}),
    ],
    ids=["none", "default", "keyword", "array"],
)
def test_compiled_metric_receives_parameters(function, parameters):
    index = nk.BruteForce([[0, 0]], metric=numba.njit(function), **parameters)
    assert index.query([[1, 4]])[0] == 15


def test_sparse_callable_metric_gets_sparse_queries_and_rejects_nan():
    rows = sparse.csr_array(POINTS)
    model = nk.NearestNeighbors(metric=lambda a, b: abs(a.toarray() - b.toarray()).sum()).fit(rows)
    np.testing.assert_array_equal(model.kneighbors(POINTS), model.kneighbors(rows))
    with pytest.raises(ValueError, match="returned NaN"):
        nk.NearestNeighbors(metric=lambda a, b: np.nan).fit(rows).radius_neighbors(rows)


def fail_on_negative(a, b):
    if a[0] < 0:
        raise ZeroDivisionError("negative")
    return abs(a[0] - b[0])


@pytest.mark.parametrize(
    ("function", "error"),
    [(fail_on_negative, ZeroDivisionError), (numba.njit(fail_on_negative), ValueError)],
)
def test_index_is_usable_after_metric_raises(function, error):
    index = nk.BruteForce(POINTS, metric=function)
    for search in (
        lambda: index.query([[-1, 0]]),
        lambda: index.query_radius([[-1, 0]], 1, count_only=True),
    ):
        with pytest.raises(error):
            search()
    assert index.query([[2, 0]])[1] == 1
    assert index.query_radius([[2, 0], [8, 0]], 1, count_only=True).tolist() == [3, 1]


@dataclass(frozen=True, eq=False)
class Clipped(Metric):
    cap: float
    triangle = True

    def measure(self, pair):
        return pair.sum(lambda a, b: nk.metrics.minimum(abs(a - b), self.cap))


@pytest.mark.parametrize("index_class", [nk.BruteForce, nk.BallTree])
def test_metric_subclass_matches_scipy(rng, index_class):
    rows = rng.random((200, 6))
    queries = rng.random((10, 6))
    expected_distances = cdist(queries, rows, lambda a, b: np.minimum(abs(a - b), 0.3).sum())
    oracle.assert_true_neighbors(
        *index_class(rows, metric=Clipped(0.3)).query(queries, 4), expected_distances
    )


def test_wide_sparse_rows_use_inverted_index(rng):
    compact_rows = sparse.random_array((3000, 400), density=0.01, rng=rng, format="csr")
    columns = np.sort(rng.choice(10**6, 400, replace=False))
    wide_rows = sparse.csr_array(
        (compact_rows.data, columns[compact_rows.indices], compact_rows.indptr), shape=(3000, 10**6)
    )
    index = nk.BruteForce(wide_rows[:2500], metric="cosine")
    distances, ids = index.query(wide_rows[2500:], 5)
    assert index._store.segments[0].searcher.name == "inverted"
    oracle.assert_true_neighbors(
        distances[:30],
        ids[:30],
        oracle.compute_distances(compact_rows[2500:2530], compact_rows[:2500], "cosine"),
        atol=1e-15,
    )
