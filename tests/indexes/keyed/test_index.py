"""`KeyedIndex`, against a dict of vectors."""

import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.indexes.keyed import renumbering
from nearkin.utils.arrays import BFLOAT16
from tests import oracle
from tests.interrupts import assert_update_is_atomic
from tests.samples import generate_embeddings


@pytest.fixture
def frequent_renumbering(monkeypatch):
    monkeypatch.setattr(renumbering, "_MIN_SURPLUS_IDS", 0)
    monkeypatch.setattr(renumbering, "_MAX_FOREGROUND_ROWS", 2)
    monkeypatch.setattr(renumbering, "_CHUNK_SIZE", 4)


def assert_matches_dict(index, stored, queries, only_groups, metric="euclidean"):
    """`stored` maps each key, oldest first, to its vector and group."""
    assert list(index) == list(stored)
    assert len(index) == len(stored)
    keys = np.array(list(stored), object)
    vectors = np.reshape([vector for vector, _ in stored.values()], (-1, queries.shape[1]))
    groups = np.array([group for _, group in stored.values()], object)
    np.testing.assert_array_equal(index.get_vectors(keys), vectors)
    all_distances = oracle.compute_distances(queries, vectors, metric) if stored else None
    for labels in (None, only_groups):
        distances, result_keys = index.query(queries, 4, only_groups=labels)
        for query_index in range(len(queries)):
            row = all_distances[query_index] if stored else np.empty(0)
            order = np.argsort(row, kind="stable")
            if labels is not None:
                order = order[groups[order] == labels[query_index]]
            padding = max(4 - len(order), 0)
            assert result_keys[query_index].tolist() == [*keys[order[:4]], *[None] * padding]
            expected = np.r_[row[order[:4]], [np.inf] * padding].astype(np.float64)
            np.testing.assert_allclose(distances[query_index], expected, atol=1e-12)


@pytest.mark.usefixtures("frequent_renumbering", "background_merges")
@pytest.mark.parametrize(
    ("metric", "convert_key"), [("euclidean", int), ("correlation", "key {}".format)]
)
def test_random_updates_match_dict(rng, metric, convert_key):
    index = nk.KeyedIndex(metric)
    stored = {}
    for step in range(400):
        keys = [convert_key(key) for key in rng.choice(60, rng.integers(1, 6), replace=False) - 5]
        if step == 200 or (rng.random() < 0.2 and stored):
            keys = list(stored) if step == 200 else [key for key in keys if key in stored]
            index.remove(keys)
            stored = {key: value for key, value in stored.items() if key not in keys}
        else:
            vectors = rng.random((len(keys), 4))
            groups = [[0, 1, "1", None][choice] for choice in rng.integers(4, size=len(keys))]
            index.upsert(keys, vectors, groups)
            stored = {key: value for key, value in stored.items() if key not in keys}
            stored |= dict(zip(keys, zip(vectors, groups, strict=True), strict=True))
        assert [key in index for key in keys] == [key in stored for key in keys]
        if step % 10 == 0:
            for version in (index, pickle.loads(pickle.dumps(index))):
                assert_matches_dict(version, stored, rng.random((4, 4)), [0, 1, "1", 7], metric)
    assert index._state.rows.index.id_count <= 12 * 60


def test_recall_holds_while_growing_from_empty_and_after_replacing_vectors():
    vectors = generate_embeddings(5000, 32)
    queries = generate_embeddings(200, 32, seed=1)
    index = nk.KeyedIndex("cosine", recall=0.95)
    for start in range(0, 5000, 50):
        index.upsert(np.arange(start, start + 50) % 4000, vectors[start : start + 50])
    index._state.rows.index.finish_merges()
    assert index._state.rows.index.structure_bytes > 0
    true_ids = nk.BruteForce(vectors[1000:], metric="cosine").query(queries, 10)[1]
    true_keys = (true_ids + 1000) % 4000
    for version in (index, pickle.loads(pickle.dumps(index))):
        keys = version.query(queries, 10)[1]
        assert (keys[:, :, None] == true_keys[:, None]).any(axis=2).mean() >= 0.95


def test_empty_index_answers_with_padding(tmp_path):
    nk.save(nk.KeyedIndex("minkowski", metric_params={"p": 1}), tmp_path / "index")
    index = nk.load(tmp_path / "index")
    distances, keys = index.query([[0.0, 1.0]], 2, only_groups="a")
    assert (distances.tolist(), keys.tolist()) == ([[np.inf] * 2], [[None] * 2])
    index.upsert([], np.empty((0, 3)))
    index.upsert("a", [1.0, 2.0])
    assert index.query([0.0, 0.0])[0].tolist() == [3.0]


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda index: index.upsert(["c", "c"], np.eye(2)), ValueError, "duplicate key 'c'"),
        (lambda index: index.remove(["a", "a"]), ValueError, "duplicate key 'a'"),
        (lambda index: index.remove(["a", "z"]), KeyError, "key 'z'"),
        (lambda index: index.get_vectors(["a", 3]), KeyError, "key 3"),
        (lambda index: index.upsert(["a"], np.ones((1, 3))), ValueError, "3 features"),
        (lambda index: index.query(np.ones((1, 3))), ValueError, "3 features"),
        (lambda index: index.upsert(["a", "c"], np.ones((1, 2))), ValueError, "2 entries for 1"),
        (lambda index: index.upsert(["a"], [[np.nan, 1]]), ValueError, "NaN"),
        (lambda index: index.upsert(["a"], [[1, 1]], [1, 2]), ValueError, "groups needs one"),
        (lambda index: index.upsert([1.5], [[1, 1]]), TypeError, "text or integers"),
        (lambda index: index.upsert([True], [[1, 1]]), TypeError, "text or integers"),
        (lambda index: index.upsert(b"a", [[1, 1]]), TypeError, "text or integers"),
        (lambda index: index.upsert({"a", "c"}, np.eye(2)), TypeError, "order"),
        (lambda index: index.query([[1, 1]], only_groups=[None]), TypeError, "text or integers"),
        (lambda index: index.query([[1, 1]], only_groups=[]), ValueError, "only_groups needs"),
        (lambda index: index.query([[1, 1]], k=0), ValueError, "'k'"),
        (lambda index: index.upsert("c", np.ones(2, "M8[s]")), TypeError, "dates or durations"),
        (lambda index: index.query(np.ones((1, 2), "m8[ms]")), TypeError, "dates or durations"),
    ],
)
def test_invalid_call_raises_and_changes_nothing(update, error, message):
    index = nk.KeyedIndex()
    index.upsert(["a", "b"], np.eye(2), groups=[1, 2])
    before = pickle.dumps(index)
    with pytest.raises(error, match=message):
        update(index)
    assert pickle.dumps(index) == before
    assert "c" not in index


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"metric": "seuclidean"}, "needs V"), ({"metric": "dice", "recall": 0.9}, "'metric'")],
)
def test_constructor_rejects_metric_that_it_cannot_serve(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.KeyedIndex(**arguments)


def test_empty_index_rejects_nan_query_unless_metric_allows_it():
    with pytest.raises(ValueError, match="NaN"):
        nk.KeyedIndex().query([np.nan, 1.0])
    assert nk.KeyedIndex("nan_euclidean").query([np.nan, 1.0])[1].tolist() == [None]


def test_metric_params_are_copied():
    variances = np.ones(2)
    index = nk.KeyedIndex("seuclidean", metric_params={"V": variances})
    variances[:] = 4
    index.upsert("a", [3.0, 4.0])
    assert index.query([0.0, 0.0])[0].tolist() == [5.0]


@pytest.mark.parametrize(
    "keys",
    [
        ["", "a\0", "a", "\ud800", "ключ", "1", 1],
        [-1, 2**63 - 1, 2**64, -(2**70)],
        np.array([0, 2**64 - 1], np.uint64),
        pd.Series(["x", "y"]),
    ],
)
def test_keys_and_groups_survive_file(keys, tmp_path):
    vectors = np.arange(len(keys))[:, None] * 1.0
    index = nk.KeyedIndex()
    for key, vector in zip(keys, vectors, strict=True):
        index.upsert(key, vector, groups=key)
    nk.save(index, tmp_path / "index")
    for version in (index, nk.load(tmp_path / "index", mmap=True)):
        assert version.query(vectors[::-1], only_groups=keys)[1][:, 0].tolist() == list(keys)
        np.testing.assert_array_equal(version.get_vectors(keys), vectors)


def test_file_has_no_removed_key_group_or_vector(rng, tmp_path):
    vectors = rng.random((50, 3))
    index = nk.KeyedIndex("mahalanobis", metric_params={"VI": np.eye(3)})
    index.upsert("secret key", vectors[0], groups="secret group")
    index.upsert(range(1, 50), vectors[1:], groups="other")
    index.remove("secret key")
    nk.save(index, tmp_path / "index")
    content = (tmp_path / "index").read_bytes()
    assert vectors[1].tobytes() in content
    assert vectors[0].tobytes() not in content
    assert b"secret" not in content


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BFLOAT16, np.int8, np.uint8])
def test_vectors_keep_their_dtype(rng, dtype, tmp_path):
    vectors = rng.integers(0, 100, (300, 8)).astype(dtype)
    index = nk.KeyedIndex()
    for keys in np.split(np.arange(300), [250, 251]):
        index.upsert(keys, vectors[keys], groups=keys % 2)
    nk.save(index, tmp_path / "index")
    expected = nk.BruteForce(vectors[::2].astype(np.float64)).query(vectors[:9], 3)
    for version in (index, nk.load(tmp_path / "index")):
        np.testing.assert_array_equal(version.get_vectors(range(300)), vectors, strict=True)
        assert {s.vectors.rows.dtype for s in version._state.rows.index._store.segments} == {
            np.dtype(dtype)
        }
        distances, keys = version.query(vectors[:9], 3, only_groups=0)
        np.testing.assert_array_equal((distances, keys // 2), expected)
    index.upsert(0, np.full(8, 0.1))
    assert index.get_vectors([0, 1]).tolist() == [[0.1] * 8, vectors[1].tolist()]


def test_sparse_vectors_stay_sparse():
    index = nk.KeyedIndex("cosine")
    index.upsert(["a", "b", "c"], sparse.eye_array(3), groups=[0, 0, 1])
    assert index.query([0.0, 1.0, 2.0], only_groups=0)[1].tolist() == ["b"]
    assert index.get_vectors(["c"]).toarray().tolist() == [[0, 0, 1]]


@pytest.mark.usefixtures("frequent_renumbering")
@pytest.mark.parametrize(
    ("update", "previous_count"),
    [
        (lambda index: index.upsert([0, 99], [[7.0], [8.0]], groups="new"), 0),
        (lambda index: index.upsert([0, 99], [[7.0], [8.0]], groups="new"), 8),
        (lambda index: index.remove([0, 1]), 0),
    ],
    ids=["upsert", "upsert_and_renumber", "remove"],
)
def test_interrupted_update_leaves_old_or_new_state(update, previous_count):
    def create_index():
        index = nk.KeyedIndex()
        index.upsert(range(3), [[0.0], [1.0], [2.0]], groups="old")
        for _ in range(min(previous_count, 6)):
            index.upsert(2, [2.0], groups="old")
        if previous_count:
            index.upsert([3], [[3.0]])
            index.upsert([2, 3], [[2.0], [3.0]])
            index.upsert([2, 3], [[2.0], [3.0]])
        return index

    def observe(index):
        keys = index.query([[0.0], [0.0]], 4, only_groups=["old", "new"])[1].tolist()
        vectors = index.get_vectors(list(index)).tolist()
        return keys, vectors, list(index), [key in index for key in (0, 1, 99)]

    assert_update_is_atomic(create_index, update, observe, max_steps=60)


@pytest.mark.usefixtures("frequent_renumbering", "background_merges", "frequent_thread_switches")
def test_readers_see_one_version_of_each_upsert(rng):
    index = nk.KeyedIndex()
    index.upsert(range(2, 40), 10 + rng.random((38, 2)), groups="far")
    index.upsert([0, 1], np.zeros((2, 2)), groups=0)
    is_done = threading.Event()

    def read_until_done():
        while not is_done.is_set():
            distances, keys = index.query(np.zeros(2), 3)
            assert keys[:2].tolist() == [0, 1]
            assert distances[0] == distances[1] < 10 < distances[2]
            grouped = index.query(np.zeros((2, 2)), 2, only_groups=[0, 1])[1].tolist()
            assert grouped in ([[0, 1], [None, None]], [[None, None], [0, 1]])
            first, second = index.get_vectors([0, 1]).tolist()
            assert first == second
            assert 0 in index
            assert len(index) == 40

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read_until_done) for _ in range(2)]
        try:
            for step in range(400):
                index.upsert([0, 1], np.full((2, 2), rng.random()), groups=step % 2)
        finally:
            is_done.set()
    for reader in readers:
        reader.result()


def test_memory_stays_bounded_under_endless_upserts(rng):
    index = nk.KeyedIndex()
    vectors = rng.random((200, 4))
    index.upsert("oldest", vectors[0])
    peaks = []
    tracemalloc.start()
    for step in range(300):
        keys = [f"key {step} {number}" for number in range(200)]
        index.upsert(keys, vectors, groups=keys)
        index.remove(keys)
        if step in (99, 299):
            peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_updates_wait_for_renumbering_only_after_ids_have_grown(rng, monkeypatch):
    is_released = threading.Event()
    calling_thread = threading.current_thread()
    create_copy = renumbering._create_copy

    def create_copy_when_released(*arguments):
        assert threading.current_thread() is not calling_thread
        assert is_released.wait(timeout=10)
        return create_copy(*arguments)

    monkeypatch.setattr(renumbering, "_create_copy", create_copy_when_released)
    vectors = rng.random((20_000, 2))
    index = nk.KeyedIndex()
    index.upsert(range(20_000), vectors)
    for start in range(500, 20_000, 100):
        index.remove(range(start, start + 100))
    index.upsert(0, vectors[0])
    assert index._state.rows.index.id_count == 20_001
    monkeypatch.undo()
    is_released.set()
    for _ in range(200):
        index.upsert(range(500), vectors[:500])
        assert index._state.rows.index.id_count <= 81_000
    assert list(index) == list(range(500))


def test_upsert_allocates_in_proportion_to_its_batch(rng):
    index = nk.KeyedIndex()
    index.upsert(range(200_000), rng.random((200_000, 2)), groups=np.arange(200_000) % 100)
    index.upsert(0, [0.5, 0.5], groups=3)
    tracemalloc.start()
    for key in range(1, 20):
        index.upsert(key, [0.5, 0.5], groups=key)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100_000
