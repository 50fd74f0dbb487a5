"""Merges and builds in the background: no call waits for them, and no answer depends on them."""

import pickle
import threading

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.ann import graph_build
from nearkin.indexes.planner.query_planner import QueryPlanner
from nearkin.indexes.store import segment_store
from tests.samples import generate_embeddings

TIMEOUT_SECONDS = 120


@pytest.fixture
def block_in_background(monkeypatch):
    """Return a function that makes `owner.name` wait, off this thread, for the event it returns."""
    may_continue = threading.Event()
    test_thread = threading.current_thread()

    def block(owner, name, forbid_foreground=False):
        function = getattr(owner, name)

        def wait_and_call(*arguments, **keywords):
            if threading.current_thread() is test_thread:
                assert may_continue.is_set() or not forbid_foreground
            else:
                assert may_continue.wait(TIMEOUT_SECONDS)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wait_and_call)
        return may_continue

    yield block
    may_continue.set()


@pytest.mark.usefixtures("background_merges")
@pytest.mark.parametrize("index_class", [nk.BruteForce, nk.KDTree])
@pytest.mark.parametrize("metric", ["manhattan", "correlation"])
def test_updates_during_a_merge_survive_it(rng, block_in_background, index_class, metric):
    rows = rng.random((130, 4))
    index = index_class(rows[:100], metric=metric)
    may_continue = block_in_background(segment_store, "merge_run")
    index.remove(range(30))
    index.add(rows[100:110])
    snapshot = index.snapshot()
    index.remove([50, 105])
    for row in rows[110:]:
        index.add([row])
    assert index._store.merges

    def assert_equals_fresh_index(version):
        distances, positions = index_class(rows[version.ids], metric=metric).query(rows, 5)
        np.testing.assert_array_equal(version.query(rows, 5), (distances, version.ids[positions]))
        np.testing.assert_array_equal(version.data, rows[version.ids])

    for version in (index, snapshot, pickle.loads(pickle.dumps(index))):
        assert_equals_fresh_index(version)
    may_continue.set()
    for version, live_count in ((index, 98), (snapshot, 80)):
        version.finish_merges()
        assert len(version) == live_count
        assert len(version._store.segments) <= 2
        assert_equals_fresh_index(version)


@pytest.mark.usefixtures("background_merges")
def test_query_applies_a_finished_merge(rng):
    index = nk.BruteForce(rng.random((100, 4)))
    index.remove(range(30))
    index._store.merges[0].task.get_result()
    index.query(np.zeros((1, 4)))
    assert len(index._store.single_segment.vectors.ids) == 70


@pytest.mark.usefixtures("background_merges")
def test_updates_wait_for_merges_that_they_outrun(rng, monkeypatch):
    class NeverStartedPool:
        def submit(self, function):
            pass

    monkeypatch.setattr("nearkin.utils.background._pool", NeverStartedPool())
    index = nk.BruteForce(rng.random((10, 2)))
    for row in rng.random((300, 2)):
        index.add([row])
        assert len(index._store.segments) <= 49


def test_single_updates_leave_graph_and_calibration_to_the_background(block_in_background):
    rows = generate_embeddings(3900, 32)
    index = nk.HNSW(rows[:3000])
    index.query(rows[:1], 10)
    may_continue = block_in_background(graph_build, "build_layers", forbid_foreground=True)
    for row_id in range(3000, 3900, 4):
        index.add(rows[row_id : row_id + 4])
        assert index.query(rows[row_id : row_id + 1])[1] == row_id
    may_continue.set()
    index.finish_merges()
    searcher = index._store.segments[0].ann_searcher
    assert searcher.generator.vectors.row_count > 3700
    assert searcher.calibration is not None


def test_single_queries_do_not_wait_for_a_searcher(rng, block_in_background):
    rows = rng.random((40_000, 3))
    index = Index(rows)
    expected = index.query(rows[:1], 5)
    may_continue = block_in_background(QueryPlanner, "_select_searcher", forbid_foreground=True)
    for _ in range(3):
        np.testing.assert_array_equal(index.query(rows[:1], 5), expected)
    planner = index._store.segments[0].planner
    assert planner.searcher.name == "flat"
    may_continue.set()
    planner._planning_task.get_result()
    assert planner.searcher.name != "flat"
    np.testing.assert_array_equal(index.query(rows[:1], 5), expected)
