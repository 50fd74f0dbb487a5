"""`only_groups`, against distances that are computed directly."""

import numpy as np
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.indexes import Index, group_search, group_table
from nearkin.indexes.group_table import NO_GROUP, GroupTable
from tests import oracle
from tests.samples import generate_embeddings


def find_expected_ids(distances, is_allowed, k):
    order = np.argsort(distances, axis=1, kind="stable")
    return [ids[allowed[ids]][:k].tolist() for ids, allowed in zip(order, is_allowed, strict=True)]


def list_ids(neighbors):
    return [ids.tolist() for ids in neighbors.split(neighbors.ids)]


@pytest.fixture(params=["scan", "mixed"])
def strategy(request, monkeypatch):
    """With "mixed", the groups of over a tenth of the rows are searched under a mask."""
    if request.param == "mixed":
        monkeypatch.setattr(group_search, "_MASKED_SEARCH_NS", 0)
        monkeypatch.setattr(group_search, "_MASK_ID_NS", 1)


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize("source", ["dense", "tree", "sparse", "disk"])
@pytest.mark.parametrize("k", [3, 100])
def test_query_finds_exactly_the_nearest_rows_of_its_group(rng, source, k):
    rows = rng.integers(0, 3, (900, 3)).astype(np.float64)  # with duplicates across groups
    queries = rng.integers(0, 3, (40, 3)).astype(np.float64)
    groups = np.where(rng.random(900) < 0.5, -1, rng.integers(0, 60, 900))
    only_groups = np.r_[-1, -1, 1000, rng.integers(-1, 60, 37)]
    convert = {"sparse": sparse.csr_array, "disk": nk.DiskRows}.get(source, np.asarray)
    index = (nk.KDTree if source == "tree" else Index)(convert(rows[:800]))
    index.add(rows[800:])
    removed_ids = rng.choice(900, 300, replace=False)
    index.remove(removed_ids[:250])
    index.remove(removed_ids[250:])
    mask = rng.random(900) < 0.9
    is_allowed = (groups == only_groups[:, None]) & ~np.isin(np.arange(900), removed_ids)
    distances = oracle.compute_distances(queries, rows)
    filters = {"groups": groups, "only_groups": only_groups}

    neighbors = index.search(queries, k, **filters)
    assert list_ids(neighbors) == find_expected_ids(distances, is_allowed, k)
    query_indices = neighbors.repeat_per_neighbor(np.arange(40))
    np.testing.assert_allclose(neighbors.distances, distances[query_indices, neighbors.ids])
    masked = index.search(queries, k, mask=mask, **filters)
    assert list_ids(masked) == find_expected_ids(distances, is_allowed & mask, k)
    is_within = is_allowed & (distances <= 1.1)
    within = index.search(queries, radius=1.1, **filters)
    assert list_ids(within) == find_expected_ids(distances, is_within, 900)
    counts = index.query_radius(queries, 1.1, count_only=True, **filters)
    np.testing.assert_array_equal(counts, is_within.sum(axis=1))


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize(("index_class", "min_recall"), [(nk.BruteForce, 1), (nk.HNSW, 0.95)])
def test_self_join_excludes_only_the_row_itself(rng, index_class, min_recall):
    rows = rng.random((600, 4))
    groups = rng.choice(["a", "b", "c"], 600)
    ids = index_class(rows).query(None, 2, groups=groups, only_groups=groups)[1]
    is_allowed = (groups == groups[:, None]) & ~np.eye(600, dtype=bool)
    assert np.take_along_axis(is_allowed, ids, axis=1).all()
    expected = find_expected_ids(oracle.compute_distances(rows, rows), is_allowed, 2)
    assert (ids == expected).mean() >= min_recall


def test_partitioned_self_join_does_not_cross_groups():
    rows = generate_embeddings(9000, 16)
    groups = np.arange(9000) % 300
    ids = nk.HNSW(rows, build_breadth=8).query(None, 3, groups=groups, only_groups=groups)[1]
    assert (groups[ids] == groups[:, None]).all()


def test_precomputed_distances_are_restricted_to_the_group(rng):
    distances = rng.random((30, 30))
    groups = np.arange(30) % 3
    index = nk.NearestNeighbors(metric="precomputed").fit(distances).index_
    ids = index.query(distances[:4], 2, groups=groups, only_groups=1)[1]
    assert ids.tolist() == find_expected_ids(distances[:4], np.tile(groups == 1, (4, 1)), 2)


def test_approximate_search_of_large_groups_keeps_recall(rng, monkeypatch):
    monkeypatch.setattr(group_search, "_GATHER_ROW_NS", 1e6)
    rows = generate_embeddings(4000, 32)
    queries = generate_embeddings(100, 32, seed=1)
    groups = rng.integers(3, size=4000)
    filters = {"groups": groups, "only_groups": rng.integers(3, size=100)}
    distances, ids = nk.HNSW(rows, breadth=40).query(queries, 5, **filters)
    assert (groups[ids] == filters["only_groups"][:, None]).all()
    true_distances = nk.BruteForce(rows).query(queries, 5, **filters)[0]
    assert (distances <= true_distances[:, -1:]).mean() >= 0.95


def test_unsigned_label_does_not_match_negative_label():
    index = nk.BruteForce([[0.0], [1.0]])
    groups = np.array([2**64 - 1, 5], np.uint64)
    assert index.search([[0.0]], 1, groups=groups, only_groups=[-1]).counts == [0]


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"only_groups": [0]}, ValueError, "needs groups"),
        ({"groups": [0, 1], "only_groups": [0], "query_groups": [1]}, ValueError, "query_groups"),
        ({"groups": [0, 1], "only_groups": [0, 1]}, ValueError, "each of the 1 queries"),
        ({"groups": [0, 1], "only_groups": ["0"]}, TypeError, "never match"),
        ({"groups": [0, 1], "only_groups": [2]}, ValueError, "query 0 has only 0"),
    ],
)
def test_query_rejects_invalid_only_groups(filters, error, message):
    with pytest.raises(error, match=message):
        nk.BruteForce([[0.0], [1.0]]).query([[0.0]], 1, **filters)


def test_group_table_counts_ids_across_merges_of_recent_entries(rng, monkeypatch):
    monkeypatch.setattr(group_table, "_MIN_RECENT_CAPACITY", 8)
    monkeypatch.setattr(group_table, "_RECENT_CAPACITY_RATIO", 1)
    table = GroupTable()
    for _ in range(60):
        table = table.add(rng.integers(NO_GROUP, 5, rng.integers(1, 6)))
        expected = [0, *np.bincount(table.codes + 1, minlength=7)[1:]]
        assert table.count_ids(np.arange(NO_GROUP, 6)).tolist() == expected
    assert len(table.entries) > len(table.recent_entries)
