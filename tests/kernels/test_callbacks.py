"""Calls from kernels to a Python metric."""

import sys
import tracemalloc

import numpy as np
import pytest

import nearkin as nk


def test_function_is_called_once_for_each_pair_and_owns_its_arguments(rng):
    rows = rng.random((11, 2))
    arguments = []

    def compute_distance(a, b):
        distance = np.abs(a - b).sum()
        arguments.append(b)
        a[:] = -1
        b += 1
        return distance

    distances, ids = nk.BruteForce(rows, metric=compute_distance).query([[0.0, 0.0]], 11)
    np.testing.assert_array_equal(distances[0], rows.sum(axis=1)[ids[0]])
    np.testing.assert_array_equal(arguments, rows + 1)


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, KeyError])
def test_first_exception_propagates_and_stops_further_calls(error_class):
    pending_errors = [error_class()]
    call_count = 0

    def compute_distance(a, b):
        nonlocal call_count
        call_count += 1
        if pending_errors:
            raise pending_errors.pop()
        return abs(a - b)[0]

    index = nk.BruteForce(np.arange(200.0).reshape(100, 2), metric=compute_distance)
    with pytest.raises(error_class):
        index.query([[0, 0]])
    assert call_count == 1
    assert index.query([[7.5, 0]])[1] == 4


@pytest.mark.parametrize("result", [None, "1"])
def test_result_that_is_not_a_number_raises_type_error(result):
    with pytest.raises(TypeError, match=type(result).__name__):
        nk.BruteForce([[0, 0]], metric=lambda a, b: result).query([[0, 0]])


def test_calls_leak_no_objects():
    distance = float("1.5")
    index = nk.BruteForce(np.arange(600.0).reshape(2, 300), metric=lambda a, b: distance)
    queries = np.zeros((1000, 300))
    index.query(queries)
    reference_count = sys.getrefcount(distance)
    tracemalloc.start()
    index.query(queries)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sys.getrefcount(distance) == reference_count
    assert retained_bytes < 50_000


@pytest.mark.parametrize("row_count", [1, 9, 17, 33, 700])
def test_ball_tree_with_python_metric_finds_true_neighbors(rng, row_count):
    rows = rng.normal(size=(row_count, 2))
    queries = rng.normal(0, 2, (40, 2))
    tree = nk.BallTree(rows, leaf_size=4, metric=lambda a, b: np.abs(a - b).sum())
    k = min(row_count, 3)
    expected = nk.BruteForce(rows, metric="manhattan").query(queries, k)
    np.testing.assert_array_equal(tree.query(queries, k), expected)
