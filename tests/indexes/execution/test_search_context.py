"""The small-batch path."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.indexes import Index


@pytest.mark.parametrize("k", [1, 7, 30, 90])
@pytest.mark.parametrize("index_class", [Index, nk.KDTree])
def test_small_batch_equals_large_batch(rng, index_class, k):
    rows = rng.integers(4, size=(300, 6)) * 1.0
    queries = rng.integers(4, size=(6000, 6)) * 1.0
    index = index_class(rows)
    all_distances = cdist(queries[:128], rows)
    expected_ids = np.argsort(all_distances, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(index.query(queries, k)[1][:128], expected_ids)
    for query_count in (1, 2, 1, 128):
        distances, ids = index.query(queries[:query_count], k)
        np.testing.assert_array_equal(ids, expected_ids[:query_count])
        np.testing.assert_array_equal(distances, np.sort(all_distances[:query_count])[:, :k])


def test_retained_scratch_is_bounded_over_distinct_k(rng):
    rows = rng.random((2000, 4))
    index = nk.KDTree(rows)
    index.query(rows[:1], 1000)
    tracemalloc.start()
    for k in range(1000, 1500):
        index.query(rows[:1], k)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 1e6


def test_scratch_does_not_keep_deleted_index_alive(rng):
    index = nk.KDTree(rng.random((100, 3)))
    index.query(np.zeros((1, 3)))
    vectors = weakref.ref(index._store.segments[0].vectors)
    del index
    gc.collect()
    assert vectors() is None


@pytest.mark.parametrize("radius", [-1.0, 0.0, 2.0, np.inf])
@pytest.mark.parametrize("index_class", [Index, nk.KDTree])
def test_single_radius_query_matches_cdist(rng, index_class, radius):
    rows = rng.integers(6, size=(2500, 3)) * 1.0  # more than the initial pool holds
    mask = rng.random(len(rows)) < 0.9
    all_distances = cdist(rows[:1], rows)[0]
    order = np.argsort(all_distances, kind="stable")
    expected_ids = order[(all_distances[order] <= radius) & mask[order]]
    neighbors = index_class(rows).search(rows[:1], radius=radius, mask=mask)
    np.testing.assert_array_equal(neighbors.ids, expected_ids)
    np.testing.assert_array_equal(neighbors.distances, all_distances[expected_ids])
    assert neighbors.offsets.tolist() == [0, len(expected_ids)]
