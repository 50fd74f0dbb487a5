"""Saving a graph after removals repairs its edges instead of building it again."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import nearkin as nk
from nearkin.indexes.ann import graph_build
from tests.indexes.ann.samples import (
    METRICS,
    QUERIES,
    ROWS,
    assert_exact_distances,
    compute_recall,
    get_index,
)


def reload_without_build(index, monkeypatch):
    monkeypatch.delattr(graph_build, "build_layers")
    return pickle.loads(pickle.dumps(index))


def count_components(links):
    sources, slots = np.nonzero(np.arange(links.shape[1] - 1) < links[:, :1])
    edges = sources, links[sources, slots + 1]
    matrix = sparse.coo_array((np.ones(len(sources)), edges), (len(links), len(links)))
    return connected_components(matrix, connection="strong")[0]


@pytest.mark.parametrize(
    ("index_type", "metric"), [("lean", "euclidean"), *(("hnsw", metric) for metric in METRICS)]
)
def test_repaired_graph_keeps_recall(rng, monkeypatch, index_type, metric):
    index = get_index(index_type, metric)
    exact = nk.BruteForce(ROWS, metric=metric)
    removed_ids = rng.choice(len(ROWS), len(ROWS) // 6, replace=False)
    index.remove(removed_ids)
    exact.remove(removed_ids)
    loaded = reload_without_build(index, monkeypatch)
    distances, ids = loaded.query(QUERIES, 10)
    assert loaded.structure_bytes > 0
    assert compute_recall(distances, exact.query(QUERIES, 10)[0]) >= 0.95
    assert_exact_distances(distances[:20], ids[:20], exact, QUERIES[:20])


def test_graph_stays_connected_when_the_rows_between_clusters_are_removed(monkeypatch):
    rows = np.arange(2000.0)[:, None] * np.ones(2)
    index = nk.HNSW(rows, breadth=20)
    index.remove(np.flatnonzero(np.arange(2000) % 500 >= 410))
    loaded = reload_without_build(index, monkeypatch)
    layers = loaded.get_state()["segments"][0]["structure"]["finder"]["layers"]
    assert count_components(layers[0]["links"]) == 1
    np.testing.assert_array_equal(loaded.query(rows[index.ids])[1][:, 0], index.ids)


@pytest.mark.parametrize("copy_count", [1, 200])
def test_duplicates_of_a_removed_row_remain(monkeypatch, copy_count):
    """Few duplicates share a vertex, and many are stored once."""
    rows = np.vstack([ROWS[:1500], np.repeat(ROWS[:6], copy_count, axis=0)])
    index = nk.HNSW(rows, breadth=300)
    exact = nk.BruteForce(rows)
    removed_ids = [0, 1, 9, *range(1500 + copy_count, 1500 + 3 * copy_count)]
    index.remove(removed_ids)
    exact.remove(removed_ids)
    loaded = reload_without_build(index, monkeypatch)
    np.testing.assert_array_equal(loaded.data, exact.data)
    np.testing.assert_array_equal(loaded.query(ROWS[:10], 3), exact.query(ROWS[:10], 3))


def test_saved_encoder_and_calibration_do_not_depend_on_removed_row():
    index = get_index("hnsw")
    index.remove([17])
    segment = index.get_state()["segments"][0]
    assert segment["structure"]["calibration"] is None
    refitted = nk.HNSW(segment["rows"], breadth=20).get_state()["segments"][0]
    centers = [state["structure"]["finder"]["placer"]["centre"] for state in (segment, refitted)]
    np.testing.assert_array_equal(*centers)
