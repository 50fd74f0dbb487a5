"""`add`, `remove` and `snapshot`: correctness, atomicity and concurrency."""

import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.indexes import Index
from tests import oracle
from tests.interrupts import assert_update_is_atomic

each_index_class = pytest.mark.parametrize(
    "index_class", [Index, nk.BruteForce, nk.KDTree, nk.BallTree]
)


@each_index_class
@pytest.mark.parametrize("metric", ["manhattan", "correlation"])
@pytest.mark.parametrize("round_trip", [False, True], ids=["in_place", "pickled"])
def test_updated_index_equals_fresh_index(rng, index_class, metric, round_trip):
    rows = rng.integers(0, 4, (300, 5))
    queries = rng.random((20, 5))
    index = index_class(rows, metric=metric)
    live_ids = np.arange(300)
    for added_count in (1, 40, 3, 500, 2, 2):
        new_rows = rng.integers(0, 8, (added_count, 5)) / 2
        added_ids = index.add(new_rows)
        assert added_ids.tolist() == list(range(len(rows), len(rows) + added_count))
        removed_ids = rng.choice(live_ids, 30, replace=False)
        index.remove(removed_ids)
        rows = np.vstack([rows, new_rows])
        live_ids = np.setdiff1d(np.union1d(live_ids, added_ids), removed_ids)
        if round_trip:
            index = pickle.loads(pickle.dumps(index))
        fresh_index = index_class(rows[live_ids], metric=metric)
        np.testing.assert_array_equal(index.data, rows[live_ids])
        for X in (queries, None):
            distances, ids = index.query(X, 6)
            expected_distances, expected_positions = fresh_index.query(X, 6)
            np.testing.assert_array_equal(distances, expected_distances)
            np.testing.assert_array_equal(ids, live_ids[expected_positions])
    with pytest.raises(KeyError, match=str(removed_ids[0])):
        index.remove([live_ids[0], removed_ids[0]])
    assert len(index) == len(live_ids)


@pytest.mark.parametrize("source", ["dense", "transformed", "sparse", "disk"])
@pytest.mark.parametrize(
    "update",
    [
        lambda index: index.add(np.eye(4)[:1]),
        lambda index: index.add(np.tile(np.eye(4), (10, 1))),
        lambda index: index.remove([5]),
        lambda index: index.remove(range(30, 67)),
    ],
    ids=["add", "add_and_merge", "remove", "remove_and_compact"],
)
def test_interrupted_update_leaves_old_or_new_state(rng, source, update):
    rows = rng.random((70, 4))

    def create_index():
        match source:
            case "dense":
                index = nk.KDTree(rows[:60])
            case "transformed":
                index = nk.BruteForce(rows[:60], metric="correlation")
            case "sparse":
                index = nk.BruteForce(sparse.csr_array(rows[:60]))
            case "disk":
                index = nk.BruteForce(nk.DiskRows(rows[:60], memory="1 MB"))
        index.remove([0])
        index.add(rows[60:])
        return index

    def observe(index):
        restored = pickle.loads(pickle.dumps(index))
        results = [each.query(rows[:3], len(index)) for each in (index, restored)]
        return index.id_count, index.ids.tolist(), np.array(results).tolist()

    assert_update_is_atomic(create_index, update, observe, max_steps=15)


@pytest.mark.usefixtures("frequent_thread_switches")
def test_concurrent_writers_lose_no_row(rng):
    rows = rng.standard_normal((2100, 4))
    index = nk.BruteForce(rows[:100])

    def add_and_remove_first(batch):
        ids = index.add(batch)
        index.remove(ids[:1])
        return ids[1:]

    batches = np.split(rows[100:], 200)
    with ThreadPoolExecutor(4) as pool:
        id_batches = list(pool.map(add_and_remove_first, batches))
    assert len(index) == 100 + 200 * 9
    for batch, ids in zip(batches, id_batches, strict=True):
        np.testing.assert_array_equal(index.rows_of(ids), batch[1:])


@pytest.mark.usefixtures("frequent_thread_switches")
def test_query_during_updates_sees_one_whole_state(rng):
    index = nk.KDTree(10 + rng.random((200, 3)))
    near_rows = rng.random((60, 3))
    origin = np.zeros((1, 3))
    index.query_radius(origin, 2)
    index.query(origin, 60)
    is_done = threading.Event()

    def count_near_rows():
        counts = set()
        while not is_done.is_set():
            counts.add(int((index.query(origin, 60)[0] < 2).sum()))
            counts.add(len(index.query_radius(origin, 2)[0]))
        return counts

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(count_near_rows) for _ in range(2)]
        try:
            for _ in range(150):
                index.remove(index.add(near_rows))
        finally:
            is_done.set()
    assert set.union(*(reader.result() for reader in readers)) == {0, 60}


@pytest.mark.parametrize("index_class", [nk.BruteForce, nk.KDTree, partial(nk.HNSW, breadth=8)])
@pytest.mark.parametrize("k", [1, 7, 100])
def test_single_query_equals_batch_after_updates(rng, index_class, k):
    rows = rng.integers(0, 6, (2500, 4)).astype(np.float64)
    queries = rng.integers(0, 6, (30, 4)).astype(np.float64)
    index = index_class(rows[:2200])
    index.add(rows[2200:])
    near_ids = index.query(queries[0], 200)[1]
    for removed_ids in ([], np.union1d(near_ids, rng.integers(2500, size=200))):
        index.remove(removed_ids)
        single_results = [index.query(query, k) for query in queries]
        np.testing.assert_array_equal(np.stack(single_results, axis=1), index.query(queries, k))


def test_snapshots_diverge_independently(rng):
    rows = rng.random((200, 3))
    original = nk.KDTree(rows)
    original.remove([0])
    first = original.snapshot()
    second = original.snapshot()
    first.add([[5, 5, 5]])
    first.remove([200, 1])
    second.add([[7, 7, 7]])
    assert original.ids.tolist() == list(range(1, 200))
    assert first.ids.tolist() == list(range(2, 200))
    assert second.ids.tolist() == list(range(1, 201))
    assert second.query([[7, 7, 7]])[1] == 200
    expected = oracle.find_nearest_ids(oracle.compute_distances(rows[:9], rows[1:]), 3) + 1
    np.testing.assert_array_equal(original.query(rows[:9], 3)[1], expected)


def test_update_allocates_in_proportion_to_changed_rows(rng):
    index = nk.BruteForce(rng.random((500_000, 2)))
    index.remove([0])
    index.add([[0.5, 0.5]])
    tracemalloc.start()
    for row_id in range(1, 20):
        index.add([[0.5, 0.5]])
        index.remove([row_id])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100_000


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
def test_pickle_has_no_removed_row_and_no_internal_class(rng, metric):
    rows = rng.random((100, 4))
    index = nk.KDTree(rows, metric=metric)
    index.remove([7])
    store = index._store
    pickled = pickle.dumps(index)
    assert rows[8].tobytes() in pickled
    assert rows[7].tobytes() not in pickled
    assert b"nearkin." not in pickled
    assert index._store is store


def test_add_rejects_rows_that_overflow_when_transformed(rng):
    index = nk.KDTree(rng.random((50, 3)), leaf_size=2, metric="mahalanobis")
    with pytest.raises(ValueError, match="overflow"):
        index.add(rng.choice([-1e308, 1e308], (50, 3)))
    assert len(index) == 50
