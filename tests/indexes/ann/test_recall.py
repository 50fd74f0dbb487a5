"""The recall of approximate indexes, against exact search."""

from functools import cache

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes.ann.execution import BatchExecutor
from nearkin.indexes.ann.index import _get_searchers
from nearkin.indexes.params import SearchParams
from nearkin.kernels.ann.search import STAT_WIDTH
from tests.indexes.ann.samples import (
    INDEX_TYPES,
    METRICS,
    QUERIES,
    ROWS,
    assert_exact_distances,
    compute_recall,
    for_each_index_type,
    get_index,
)
from tests.samples import generate_embeddings


@for_each_index_type
@pytest.mark.parametrize("metric", METRICS)
def test_query_meets_recall_with_exact_distances(index_type, metric):
    index = get_index(index_type, metric)
    exact = nk.BruteForce(ROWS, metric=metric)
    distances, ids = index.query(QUERIES, 10)
    assert 0.94 <= compute_recall(distances, exact.query(QUERIES, 10)[0]) < 1
    assert index.measured_recall(10) >= 0.95
    assert_exact_distances(distances[:50], ids[:50], exact, QUERIES[:50])


@for_each_index_type
@pytest.mark.parametrize("recall", [0.7, 0.9, 0.99])
def test_one_calibration_meets_recall_for_every_k(index_type, recall, monkeypatch):
    index = get_index(index_type)
    assert index.calibrate(recall=recall) >= recall
    monkeypatch.delattr("nearkin.indexes.ann.searcher.calibrate_segment")
    true_distances = nk.BruteForce(ROWS).query(QUERIES, 150)[0]
    for k in (1, 3, 10, 17, 24, 25, 60, 100, 150):
        assert compute_recall(index.query(QUERIES, k)[0], true_distances[:, :k]) >= recall - 0.01
        assert index.measured_recall(k) >= recall


def generate_near_duplicates(rng):
    items = rng.normal(size=(1500, 24)) @ rng.normal(size=(24, 48))
    rows = np.repeat(items[:1000], 15, axis=0)
    return rows + 0.4 * rng.normal(size=rows.shape), items[1000:]


def generate_midpoints(rng):
    centers = 6 * rng.normal(size=(60, 48))
    offsets = rng.normal(size=(16_000, 16)) @ rng.normal(size=(16, 48)) / 4
    points = centers[rng.integers(60, size=16_000)] + offsets
    return points[:15_000], (points[15_000:15_500] + points[15_500:]) / 2


def generate_off_manifold(rng):
    rows = generate_embeddings(15_000)
    return rows, QUERIES[:500] + rng.normal(size=(500, 48)) * rng.uniform(1, 6, (500, 1))


def generate_isolated(rng):
    outliers = rng.normal(size=(500, 48)) * rng.uniform(2, 8, (500, 1))
    return np.vstack([generate_embeddings(14_500), outliers]), outliers


@cache
def get_hard_case(generate):
    rows, queries = generate(np.random.default_rng(0))
    return rows, queries, nk.BruteForce(rows).query(queries, 100)[0]


@pytest.mark.parametrize("index_type", ["hnsw", "ivfpq", "lsh"])
@pytest.mark.parametrize(
    "generate",
    [generate_near_duplicates, generate_midpoints, generate_off_manifold, generate_isolated],
)
def test_hard_queries_meet_recall_alone_and_in_batches(index_type, generate):
    rows, queries, true_distances = get_hard_case(generate)
    index = INDEX_TYPES[index_type](rows)
    for k in (1, 10, 40, 100):
        distances = index.query(queries, k)[0]
        assert compute_recall(distances, true_distances[:, :k]) >= 0.94, k
        single_distances = np.vstack([index.query(query[None], k)[0] for query in queries[:20]])
        np.testing.assert_array_equal(single_distances, distances[:20])


@pytest.mark.parametrize("index_type", ["hnsw", "ivfpq", "lsh"])
def test_isolated_new_rows_meet_recall(index_type):
    rows = generate_embeddings(15_000)
    queries = generate_embeddings(2000, seed=1)
    true_distances = nk.BruteForce(rows).query(queries, 100)[0]
    isolated = np.argsort(true_distances[:, 9])[-500:]
    index = INDEX_TYPES[index_type](rows)
    for k in (10, 24, 100):
        distances = index.query(queries[isolated], k)[0]
        assert compute_recall(distances, true_distances[isolated, :k]) >= 0.94, k


def test_queries_between_clusters_do_not_widen_typical_searches():
    rows, queries, true_distances = get_hard_case(generate_midpoints)
    index = nk.HNSW(rows)
    assert index.search_width < 100
    index.breadth = 100
    assert compute_recall(index.query(queries, 10)[0], true_distances[:, :10]) < 0.9


def test_ood_margin_decays_as_search_widens():
    rows, queries, _ = get_hard_case(generate_off_manifold)
    searcher = _get_searchers(nk.HNSW(rows)._store)[0]
    params = searcher.get_plan(10, 10, 1).params

    def measure_widths(rule):
        results = BatchExecutor(searcher.generator).search_rows(
            queries, True, SearchParams(10), params._replace(rule=rule), 1.0, 1
        )
        return results.stats[:, STAT_WIDTH]

    constant_widths = measure_widths(params.rule._replace(ood_decay_width=np.inf))
    assert measure_widths(params.rule).mean() < 0.9 * constant_widths.mean()


def test_graph_searches_exactly_where_codes_cannot_resolve_rows(rng, monkeypatch):
    # As for a cluster that is too small to appear in the encoder's sample.
    monkeypatch.setattr("nearkin.indexes.ann.encoder.select_origins", lambda *_: [])
    dense_cluster = ROWS[0] + 0.02 * rng.normal(size=(600, 48))
    rows = np.vstack([generate_embeddings(20_000), dense_cluster[100:]])
    index = nk.HNSW(rows)
    index.query(QUERIES, 10)
    assert not index.is_exact
    assert index.exact_fallback_count < 10
    true_distances = nk.BruteForce(rows).query(dense_cluster[:100], 10)[0]
    assert compute_recall(index.query(dense_cluster[:100], 10)[0], true_distances) >= 0.94
    assert index.exact_fallback_count >= 20
    assert f"exact_fallback_count={index.exact_fallback_count}" in repr(index)


def generate_uneven_density(row_count, rng):
    """Clusters whose widths span four orders of magnitude."""
    labels = rng.integers(8, size=row_count)
    offsets = rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, 48))
    return rng.normal(size=(8, 48))[labels] + np.geomspace(1e-5, 0.1, 8)[labels, None] * offsets


@pytest.mark.parametrize("index_type", ["hnsw", "lean", "ivfpq"])
def test_tight_clusters_need_no_exact_search(index_type, rng):
    queries, rows = np.split(generate_uneven_density(8400, rng), [400])
    true_distances = nk.BruteForce(rows).query(queries, 10)[0]
    index = INDEX_TYPES[index_type](rows)
    distances = index.query(queries, 10)[0]
    assert compute_recall(distances, true_distances) >= 0.94
    assert index.search_width < 60
    assert index.exact_fallback_count < 10
    loaded = type(index).from_state(index.get_state())
    np.testing.assert_array_equal(loaded.query(queries, 10)[0], distances)
    np.testing.assert_array_equal(index.query(queries[:1], 10)[0], distances[:1])


@pytest.mark.parametrize("index_type", ["hnsw", "ivfpq", "lsh"])
@pytest.mark.parametrize("metric", ["correlation", "manhattan"])
def test_correlation_and_manhattan_meet_recall(index_type, metric, rng):
    rows, queries = ROWS, QUERIES
    if metric == "correlation":  # offsets that would dominate the cosine
        rows, queries = (part + rng.normal(0, 20, (len(part), 1)) for part in (rows, queries))
    index = INDEX_TYPES[index_type](rows, metric)
    exact = nk.BruteForce(rows, metric=metric)
    for k in (1, 10):
        distances, ids = index.query(queries, k)
        assert compute_recall(distances, exact.query(queries, k)[0]) >= 0.94
        assert not index.is_exact or index_type == "lsh"
    assert_exact_distances(distances[:50], ids[:50], exact, queries[:50])
    np.testing.assert_array_equal(index.query(queries[:1], 10)[0], distances[:1])
    loaded = type(index).from_state(index.get_state())
    np.testing.assert_array_equal(loaded.query(queries, 10)[0], distances)


@for_each_index_type
def test_recall_of_one_is_exact(index_type):
    index = INDEX_TYPES[index_type](ROWS[:1000], recall=1)
    expected = nk.BruteForce(ROWS[:1000]).query(QUERIES, 7)
    np.testing.assert_array_equal(index.query(QUERIES, 7), expected)
    assert index.is_exact


@pytest.mark.parametrize("index_type", ["hnsw", "ivfpq"])
def test_calibrate_meets_recall_on_given_queries(index_type, rng):
    queries = rng.normal(0, 4, (1500, ROWS.shape[1]))
    index = get_index(index_type)
    assert index.calibrate(queries[:1000], k=10) >= 0.95
    exact = nk.BruteForce(ROWS)
    for test_queries in (queries[1000:], QUERIES):
        true_distances = exact.query(test_queries, 10)[0]
        assert compute_recall(index.query(test_queries, 10)[0], true_distances) >= 0.94


@for_each_index_type
def test_k_of_one_needs_no_exact_search(index_type):
    assert 0.95 <= get_index(index_type).measured_recall(1) < 1


@for_each_index_type
def test_measured_recall_with_breadth_matches_new_queries(index_type):
    index = get_index(index_type)
    index.breadth = 10 if index_type in ("hnsw", "lean") else 3
    recall = compute_recall(index.query(QUERIES, 10)[0], nk.BruteForce(ROWS).query(QUERIES, 10)[0])
    assert recall < 0.99
    assert index.measured_recall(10) == pytest.approx(recall, abs=0.04)


def test_graph_is_exact_where_that_is_faster(rng):
    rows = rng.normal(size=(2100, 64))
    index = nk.HNSW(rows[100:], recall=0.99)
    expected = nk.BruteForce(rows[100:]).query(rows[:100], 10)
    np.testing.assert_array_equal(index.query(rows[:100], 10), expected)
    assert index.is_exact
    assert index.search_width is None
    assert repr(index).endswith("recall=0.99, exact search>")


def test_graph_finds_largest_products_of_positive_rows(rng):
    factors = rng.gamma(0.5, size=(4200, 16)) @ rng.gamma(0.5, size=(16, 64))
    rows = factors[200:]
    queries = factors[:200]
    true_distances = nk.BruteForce(rows, metric="inner_product").query(queries, 10)[0]
    distances = nk.HNSW(rows, "inner_product", breadth=50).query(queries, 10)[0]
    assert compute_recall(distances, true_distances) > 0.99


@for_each_index_type
def test_filters_keep_recall(index_type, rng):
    index = get_index(index_type)
    exact = nk.BruteForce(ROWS)
    groups = np.sign(ROWS[:, 0])
    query_groups = np.sign(QUERIES[:, 0])
    for queries, filters in [
        (QUERIES, {"mask": rng.random(len(ROWS)) < 0.5}),
        (QUERIES, {"mask": rng.random(len(ROWS)) < 0.01}),
        (QUERIES, {"mask": ROWS[:, 1] > 0}),  # excludes all near rows of half of the queries
        (QUERIES, {"groups": groups, "query_groups": query_groups}),
        (None, {}),
    ]:
        distances, ids = index.query(queries, 10, **filters)
        assert compute_recall(distances, exact.query(queries, 10, **filters)[0]) >= 0.94
        if "mask" in filters:
            assert filters["mask"][ids].all()
        elif filters:
            assert (groups[ids] != query_groups[:, None]).all()
        else:
            assert (ids != np.arange(len(ROWS))[:, None]).all()


@for_each_index_type
def test_recall_holds_while_rows_are_replaced(index_type, rng):
    index = INDEX_TYPES[index_type](ROWS[:3000])
    exact = nk.BruteForce(ROWS[:3000])
    for seed in range(10, 20):
        removed_ids = rng.choice(exact.ids, 900, replace=False)
        added_rows = generate_embeddings(900, seed=seed)
        for target in (index, exact):
            for ids, rows in zip(np.split(removed_ids, 2), np.split(added_rows, 2), strict=True):
                target.remove(ids)
                target.add(rows)
    distances, ids = index.query(QUERIES, 10)
    assert compute_recall(distances, exact.query(QUERIES, 10)[0]) >= 0.94
    assert_exact_distances(distances[:50], ids[:50], exact, QUERIES[:50])


DEGENERATE_TRANSFORMS = {
    "offset": lambda rows: rows.astype(np.float64) + 1.7e9,
    "huge": lambda rows: rows.astype(np.float64) * 1e160,
    "tiny": lambda rows: rows.astype(np.float64) * 1e-170,
    "one outlier": lambda rows: rows * np.r_[1e9, np.ones(len(rows) - 1)][:, None],
    "two features": lambda rows: rows[:, :2],
    "bytes": lambda rows: (rows * 8 + 128).clip(0, 255).astype(np.uint8),
    "few values": lambda rows: np.sign(rows[:, :12]),
    "zero rows": lambda rows: rows * (np.arange(len(rows)) % 7 > 0)[:, None],
    "far clusters": lambda rows: rows + 1e5 * (np.arange(len(rows)) % 3)[:, None],
    "constant": np.ones_like,
}


@pytest.mark.parametrize("case", DEGENERATE_TRANSFORMS)
@pytest.mark.parametrize(
    ("index_type", "metric"),
    [("hnsw", "euclidean"), ("lean", "cosine"), ("ivfpq", "euclidean"), ("lsh", "cosine")],
)
def test_degenerate_data_keep_recall(index_type, metric, case):
    rows = DEGENERATE_TRANSFORMS[case](ROWS[:2000])
    queries = DEGENERATE_TRANSFORMS[case](QUERIES[:400])
    exact = nk.BruteForce(rows, metric=metric)
    distances, ids = INDEX_TYPES[index_type](rows, metric).query(queries, 10)
    assert compute_recall(distances, exact.query(queries, 10)[0]) >= 0.94
    assert_exact_distances(distances[:20], ids[:20], exact, queries[:20])


@pytest.mark.parametrize("index_type", ["hnsw", "ivfpq"])
def test_pca_drops_noise_axes_and_keeps_recall(index_type):
    rows = generate_embeddings(5200, 300)
    queries = generate_embeddings(300, 300, seed=1)
    index = INDEX_TYPES[index_type](rows)
    (segment,) = index.get_state()["segments"]
    assert 0 < len(segment["structure"]["finder"]["placer"]["axes"]["codes"]) <= 128
    true_distances = nk.BruteForce(rows).query(queries, 10)[0]
    assert compute_recall(index.query(queries, 10)[0], true_distances) >= 0.94


def compute_id_recall(ids, true_ids):
    return (ids[:, :, None] == true_ids[:, None, :]).any(axis=2).mean()


@pytest.mark.parametrize("metric", METRICS)
def test_estimates_improve_with_bits_and_anisotropy(metric):
    rows = generate_embeddings(4000, 64)
    queries = generate_embeddings(500, 64, seed=1)
    true_distances, true_ids = nk.BruteForce(rows, metric=metric).query(queries, 10)

    def measure_recall(**options):
        index = nk.IVFPQ(rows, metric, rerank=False, breadth=10**6, **options)
        distances, ids = index.query(queries, 10)
        assert np.median(np.abs(distances / true_distances - 1)) < 0.4 / options["bits"] ** 2
        assert (distances != true_distances).any()
        return compute_id_recall(ids, true_ids)

    assert measure_recall(bits=4) > measure_recall(bits=2) > measure_recall(bits=1) > 0.3
    assert measure_recall(bits=1) > measure_recall(bits=1, anisotropy=1) + 0.02


def test_default_recall_without_rerank_is_relative_to_exhaustive_scan():
    true_ids = nk.BruteForce(ROWS).query(QUERIES, 10)[1]
    index = nk.IVFPQ(ROWS, rerank=False)
    recall = compute_id_recall(index.query(QUERIES, 10)[1], true_ids)
    assert index.search_width < 20
    index.breadth = 10**6
    assert recall >= 0.94 * compute_id_recall(index.query(QUERIES, 10)[1], true_ids)
    assert index.calibrate(recall=0.99) == 1
    np.testing.assert_array_equal(index.query(QUERIES, 10)[1], true_ids)
