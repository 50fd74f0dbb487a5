"""The methods that all indexes share: queries, access to rows, and units of time."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import neighbors

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from tests import oracle

DAYS = np.arange("2020-01-01", "2021-01-01", dtype="datetime64[D]")[:, None]


@pytest.mark.parametrize("index_class", [Index, nk.BruteForce, nk.KDTree, nk.BallTree])
def test_queries_match_scikit_learn(rng, index_class):
    rows = rng.random((400, 3))
    queries = rng.random((30, 3))
    radii = rng.uniform(0, 0.3, 30)
    index = index_class(rows, 10, "minkowski", p=3)
    reference = neighbors.KDTree(rows, 10, "minkowski", p=3)
    np.testing.assert_allclose(
        index.query(queries, 4, True, True, True), reference.query(queries, 4)
    )
    np.testing.assert_array_equal(
        index.query(queries, return_distance=False), reference.query(queries)[1]
    )
    np.testing.assert_array_equal(
        index.query_radius(queries, 0.2, count_only=True),
        reference.query_radius(queries, 0.2, count_only=True),
    )
    options = {"return_distance": True, "sort_results": True}
    actual_lists = index.query_radius(queries, radii, **options)
    expected_lists = reference.query_radius(queries, radii, **options)
    for actual, expected in zip(actual_lists, expected_lists, strict=True):
        assert actual.dtype == object
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected))
    np.testing.assert_array_equal(index.data, rows)


@pytest.mark.parametrize(
    "container", [np.array, list, tuple, pd.Series, pl.Series, sparse.coo_array]
)
def test_one_dimensional_query_gives_one_dimensional_result(rng, container):
    rows = rng.random((600, 3))
    vector = rng.random(3)
    distances = oracle.compute_distances(vector[None], rows)
    expected_ids = oracle.find_nearest_ids(distances, 600)[0].tolist()
    within_count = int((distances <= 0.3).sum())
    index = nk.KDTree(rows)
    query = container(vector)
    actual_distances, ids = index.query(query, 4)
    assert actual_distances.shape == (4,)
    assert ids.tolist() == index.search(query, 4).ids.tolist() == expected_ids[:4]
    assert index.query_radius(query, 0.3).tolist() == expected_ids[:within_count]
    assert index.query_radius(query, 0.3, count_only=True) == within_count


def test_one_dimensional_query_needs_all_features():
    with pytest.raises(ValueError, match="X has 3 features, but the index holds rows of 1"):
        nk.KDTree([[0], [1]]).query([1, 2, 3])


@pytest.mark.parametrize("removed_ids", [[3], [3, 4, 5, 6]], ids=["tombstone", "compacted"])
@pytest.mark.parametrize("invalid_id", [3, -1, 10])
def test_rows_of_rejects_id_that_is_not_stored(removed_ids, invalid_id):
    index = nk.BruteForce(np.arange(20.0).reshape(10, 2))
    index.remove(removed_ids)
    with pytest.raises(KeyError, match=f"id {invalid_id}"):
        index.rows_of([7, invalid_id])


@pytest.mark.parametrize("ids", [[7, 41, 7], range(3), [], 41, np.array([[1, 40], [0, 2]], "u1")])
def test_rows_of_indexes_like_an_array(rng, ids):
    rows = rng.random((42, 2))
    index = nk.KDTree(rows[:40], leaf_size=2)
    index.add(rows[40:])
    np.testing.assert_array_equal(index.rows_of(ids), rows[np.array(ids, int)], strict=True)


def test_data_is_computed_once_per_state(rng):
    rows = rng.random((50, 3), np.float32)
    index = nk.KDTree(rows)
    assert index.data is index.data
    assert index.data.dtype == np.float64
    with pytest.raises(ValueError, match="read-only"):
        index.data[0] = 0
    index.remove([0])
    np.testing.assert_array_equal(index.data, rows[1:])


@pytest.mark.parametrize("read_from_store", [False, True])
def test_stored_queries_exclude_their_row_or_group(rng, read_from_store):
    rows = rng.integers(3, size=(80, 2)) * 1.0
    query_ids = np.array([70, 3, 4, 55])
    X = None if read_from_store else rows[query_ids]
    index = Index(rows)
    distances = oracle.compute_distances(rows[query_ids], rows)
    groups = np.arange(80) % 5
    for filters, labels in ({}, np.arange(80)), ({"groups": groups}, groups):
        search = index.create_search(X, SearchParams(6), filters, 1, query_ids=query_ids)
        allowed_distances = np.where(labels == labels[query_ids, None], np.inf, distances)
        expected = oracle.find_nearest_ids(allowed_distances, 6)
        np.testing.assert_array_equal(search.find_neighbors().table(6)[1], expected)


@pytest.mark.parametrize(
    "container", [np.array, lambda times: list(map(list, times)), pd.DataFrame]
)
def test_dates_are_converted_to_the_stored_unit(tmp_path, container):
    index = nk.KDTree(DAYS)
    nk.save(index, tmp_path / "index")
    evening = container(np.array([["2020-04-10T18:00"]], "datetime64[s]"))
    for restored in (index, nk.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        np.testing.assert_array_equal(restored.query(evening, 2), [[[0.25, 0.75]], [[101, 100]]])
        assert restored.add(evening).tolist() == [366]
        np.testing.assert_array_equal(restored.query(DAYS[[101]], 2), [[[0, 0.25]], [[101, 366]]])


def test_dir_and_repr_show_no_internals():
    index = nk.KDTree(np.eye(3), metric="manhattan")
    assert repr(index) == "<KDTree: 3 x 3, metric='manhattan'>"
    assert {"query", "add", "rows_of", "data"} <= set(dir(index))
    assert not {"create_search", "get_state", "live_ids"} & set(dir(index))
