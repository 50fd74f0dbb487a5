"""The approximate self-join, through the public searches that it serves."""

from functools import cache

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes.ann import self_join
from nearkin.indexes.ann.named import LazyHNSW
from nearkin.indexes.ann.partitioned_join import PartitionedJoin
from nearkin.indexes.params import SearchParams
from tests.indexes.ann.samples import assert_exact_distances, compute_recall

ROW_COUNT = 12_000
SAMPLE = np.arange(5, ROW_COUNT, 9)


@cache
def generate_rows(feature_count=21, rank=6):
    """Six clusters, whose scales span a factor of 100,000."""
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=ROW_COUNT)
    offsets = rng.normal(size=(ROW_COUNT, rank)) @ rng.normal(size=(rank, feature_count))
    rows = 3 * rng.normal(size=(6, feature_count))[labels] + 0.1 ** labels[:, None] * offsets
    rows.flags.writeable = False
    return rows


@pytest.fixture
def probe_counts(monkeypatch):
    """The number of probes of each join that has run."""
    counts = []
    find_neighbors = PartitionedJoin.find_neighbors

    def record_join(join, query_slots, params, probe_count):
        counts.append(probe_count)
        return find_neighbors(join, query_slots, params, probe_count)

    monkeypatch.setattr(PartitionedJoin, "find_neighbors", record_join)
    return counts


def check_join(rows, k, recall, metric="euclidean"):
    """Check the recall, and that the lists hold other rows, in order, at their exact distances."""
    index = LazyHNSW(rows, metric, recall=recall)
    distances, ids = index.query(None, k)
    assert index.structure_bytes == 0
    assert (ids != np.arange(len(rows))[:, None]).all()
    exact_index = nk.BruteForce(rows, metric=metric)
    true_distances, _ = exact_index.query(rows[SAMPLE], k + 1)
    assert compute_recall(distances[SAMPLE], true_distances) >= recall
    checked = SAMPLE[::40]
    assert_exact_distances(distances[checked], ids[checked], exact_index, rows[checked])
    return distances, ids


@pytest.mark.parametrize(
    ("k", "recall"), [(1, 0.9), (15, 0.5), (15, 0.95), (15, 0.995), (100, 0.95)]
)
def test_join_delivers_recall_at_uneven_density(k, recall, probe_counts):
    check_join(generate_rows(), k, recall)
    assert len(probe_counts) == 1


@pytest.mark.parametrize(
    "metric", ["cosine", "correlation", "manhattan", "sqeuclidean", "seuclidean"]
)
def test_join_serves_metric(metric, probe_counts):
    rows = generate_rows().copy()
    rows[::1000] = 0
    check_join(rows, 10, 0.95, metric)
    assert len(probe_counts) == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-120, 0), (1e120, 0), (1, 1e8)])
def test_join_is_independent_of_units(scale, offset, probe_counts):
    check_join(generate_rows() * scale + offset, 10, 0.95)
    assert len(probe_counts) == 1


def test_join_serves_byte_rows_with_ties(probe_counts):
    rows = np.random.default_rng(0).integers(9, size=(ROW_COUNT, 6), dtype=np.uint8)
    check_join(rows, 10, 0.95)
    assert len(probe_counts) == 1


def test_join_tolerates_extreme_outliers(probe_counts):
    rows = generate_rows().copy()
    rows[SAMPLE[:3]] *= np.array([[1e8], [1e30], [1e200]])
    check_join(rows, 10, 0.95)
    assert len(probe_counts) == 1


def test_join_resolves_groups_tighter_than_its_codes(probe_counts):
    rng = np.random.default_rng(0)
    rows = np.repeat(generate_rows()[: ROW_COUNT // 40], 40, axis=0)
    check_join(rows + 1e-9 * rng.normal(size=rows.shape), 5, 0.99)
    assert len(probe_counts) == 1


def test_join_finds_duplicates_with_the_lowest_ids(probe_counts):
    rows = generate_rows().copy()
    rows[1000:3000] = rows[0]
    distances, ids = check_join(rows, 3, 0.95)
    assert len(probe_counts) == 1
    assert not distances[1000:3000].any()
    assert ids[[0, 1000, 2999]].tolist() == [[1000, 1001, 1002], [0, 1001, 1002], [0, 1000, 1001]]


def test_join_does_not_depend_on_threads_or_earlier_searches(probe_counts):
    rows = generate_rows()
    expected = LazyHNSW(rows, recall=0.9, n_jobs=1).query(None, 10)
    index = LazyHNSW(rows, recall=0.9, n_jobs=4)
    index.query_radius(rows, 1e-9, count_only=True)  # which may reorder the stored rows
    np.testing.assert_array_equal(index.query(None, 10), expected)
    assert len(probe_counts) == 2


@pytest.mark.parametrize("filter_name", ["mask", "groups", None])
def test_join_applies_updates_and_filters(filter_name, probe_counts):
    rows = generate_rows()
    rng = np.random.default_rng(0)
    filters = {"mask": rng.random(ROW_COUNT) < 0.8, "groups": rng.integers(2, size=ROW_COUNT)}
    filters = {filter_name: filters[filter_name]} if filter_name else {}
    indexes = LazyHNSW(rows[:-100], recall=0.95), nk.BruteForce(rows[:-100])
    for index in indexes:
        index.add(rows[-100:])
        index.remove(np.arange(0, ROW_COUNT, 20))
    (distances, ids), (true_distances, _) = (index.query(None, 8, **filters) for index in indexes)
    assert len(probe_counts) == 1
    assert compute_recall(distances, true_distances) >= 0.95
    assert (ids % 20).all()
    query_ids = indexes[0].ids[:, None]
    np.testing.assert_allclose(distances, np.linalg.norm(rows[ids] - rows[query_ids], axis=2))
    assert filters.get("mask", np.ones(ROW_COUNT, bool))[ids].all()
    groups = filters.get("groups", np.arange(ROW_COUNT))
    assert (groups[ids] != groups[query_ids]).all()


def test_rows_whose_group_fills_their_probes_are_searched_exactly(probe_counts):
    rows = generate_rows().copy()
    rows[:300] = 1000 + np.random.default_rng(0).normal(size=(300, rows.shape[1]))
    groups = np.maximum(np.arange(ROW_COUNT), 299)
    distances, ids = LazyHNSW(rows, recall=0.7).query(None, 5, groups=groups)
    assert probe_counts
    assert np.isfinite(distances).all()
    assert (ids[:300] >= 300).all()


def test_join_delivers_recall_after_extra_refinement(probe_counts, monkeypatch):
    monkeypatch.setattr(self_join, "_MIN_PROBES_TO_REFINE", 1)
    check_join(generate_rows(), 15, 0.97)
    assert len(probe_counts) == 1


def test_join_repeats_if_the_sample_misses_the_recall(probe_counts, monkeypatch):
    monkeypatch.setattr(self_join, "_select_probe_count", lambda *_: 2)
    check_join(generate_rows(), 15, 0.97)
    assert probe_counts[:2] == [2, 4]


@pytest.mark.parametrize("keep_ties", [False, True])
def test_batches_come_from_one_join(keep_ties, probe_counts):
    index = LazyHNSW(generate_rows(), recall=0.9)
    expected = index.search(None, k=3, keep_ties=keep_ties)
    search = index.create_search(None, SearchParams(3), {}, n_jobs=None)
    search.keep_ties = keep_ties
    search.batch_bytes = 2**20
    batches = []
    search.for_each_batch(lambda _, neighbors: batches.append(neighbors.ids))
    assert len(batches) > 1
    assert len(probe_counts) == 2
    np.testing.assert_array_equal(np.concatenate(batches), expected.ids)


def test_join_keeps_ties(probe_counts):
    rows = np.random.default_rng(0).integers(9, size=(ROW_COUNT, 6)).astype(np.float32)
    neighbors = LazyHNSW(rows, recall=0.95).search(None, k=4, keep_ties=True)
    expected = nk.BruteForce(rows).search(None, k=4, keep_ties=True)
    assert len(probe_counts) == 1
    assert (neighbors.counts == expected.counts).mean() > 0.9
    assert (neighbors.get_kth_distances(4) == expected.get_kth_distances(4)).mean() > 0.9


@pytest.mark.parametrize(
    ("shape", "recall"),
    [((3, 10), 0.9), ((ROW_COUNT, 3), 0.9), ((9000, 10), 1), ((9000, 100), 0.99)],
)
def test_search_is_exact_where_a_join_does_not_pay(shape, recall, probe_counts):
    rows = np.random.default_rng(0).normal(size=shape)
    index = LazyHNSW(rows, recall=recall)
    np.testing.assert_array_equal(index.query(None, 2), nk.BruteForce(rows).query(None, 2))
    assert not probe_counts
    assert index.structure_bytes == 0


def test_estimators_use_the_join(probe_counts):
    rows = generate_rows()
    graph = nk.kneighbors_graph(rows, 10, recall=0.9)
    assert graph.multiply(nk.kneighbors_graph(rows, 10)).nnz >= 0.9 * graph.nnz
    graph = nk.KNeighborsTransformer(n_neighbors=10, recall=0.9).fit_transform(rows)
    np.testing.assert_array_equal(graph.indices[::11], np.arange(ROW_COUNT))
    factors = [
        nk.LocalOutlierFactor(recall=recall).fit(rows).negative_outlier_factor_
        for recall in (0.99, None)
    ]
    assert np.corrcoef(factors)[0, 1] > 0.99
    assert len(probe_counts) == 3


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_join_serves_compact_rows(dtype, probe_counts):
    rng = np.random.default_rng(0)
    rows = (4 * rng.normal(size=(ROW_COUNT, 5)) @ rng.normal(size=(5, 19))).astype(dtype)
    check_join(rows, 10, 0.95, "cosine")
    assert len(probe_counts) == 1


def test_only_groups_holds_in_a_search_of_stored_rows():
    groups = np.arange(ROW_COUNT) % 3
    _, ids = LazyHNSW(generate_rows(), recall=0.9).query(None, 2, groups=groups, only_groups=1)
    assert (groups[ids] == 1).all()
