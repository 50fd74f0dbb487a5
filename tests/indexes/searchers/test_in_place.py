"""Scans that read int8 rows and packed bits in place return what a flat scan does."""

from functools import partial

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.indexes.searchers import binary, int8
from nearkin.indexes.searchers.base import PlanCandidate
from nearkin.indexes.searchers.dot_product import AffineTransform
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.partitioned import fit_centroids
from tests.indexes.searchers.helpers import get_vectors, run_search


def generate_int8_rows(rng, distribution, shape):
    if distribution == "extreme":
        return rng.choice(np.array([-128, 127], np.int8), shape)
    values = rng.standard_normal(shape)
    if distribution == "skewed":
        values = 20 * values**2 - 128
    elif distribution == "outliers":
        values *= 2
        values[5] = -128
        values[7] = 0
    else:
        values *= 30
    return values.clip(-128, 127).astype(np.int8)


def generate_queries(rng, rows):
    queries = rows[rng.integers(len(rows), size=13)].astype(np.float64)
    queries[:8] += rng.standard_normal((8, rows.shape[1]))
    queries[:5] *= np.array([0, 1e-30, 1e3, 1e12, -1e100])[:, None]
    queries[8] = rows[5]
    return queries


def plan_partitioned_scan(vectors, k):
    centroids = fit_centroids(vectors, AffineTransform(vectors), 20, thread_count=2)
    return [PlanCandidate("", 0, 0, partial(int8.PartitionedInt8Scan, vectors, centroids))]


def assert_scan_matches_flat_scan(index, queries, plan_scan):
    vectors = get_vectors(index)
    (candidate,) = plan_scan(vectors, 5)
    searchers = FlatScan(vectors), candidate.build(2)
    for subset, k in (queries, 5), (queries[-1:], 1), (queries, 40):
        batch = index.convert_queries(subset)
        nearest = run_search(searchers[0], batch, SearchParams(k))
        for params in SearchParams(k), SearchParams(None, nearest.table(k)[0][:, -1]):
            expected, actual = (
                run_search(searcher, batch, params, query_cost=1e7, thread_count=2)
                for searcher in searchers
            )
            np.testing.assert_array_equal(actual.ids, expected.ids)
            np.testing.assert_array_equal(actual.distances, expected.distances)


@pytest.mark.parametrize("distribution", ["normal", "skewed", "outliers", "extreme"])
@pytest.mark.parametrize(
    "metric", ["euclidean", "seuclidean", "cosine", "inner_product", "manhattan", "chebyshev"]
)
def test_int8_scan_is_exact(rng, metric, distribution):
    for shape in (64, 9), (3000, 117):
        rows = generate_int8_rows(rng, distribution, shape)
        parameters = {"V": 10 ** rng.uniform(-2, 2, shape[1])} if metric == "seuclidean" else {}
        index = Index(rows, metric=metric, **parameters)
        assert_scan_matches_flat_scan(index, generate_queries(rng, rows), int8.plan_int8_scan)


@pytest.mark.parametrize("spread", [0.3, 10])
@pytest.mark.parametrize("metric", ["euclidean", "seuclidean", "cosine"])
def test_partitioned_int8_scan_is_exact(rng, metric, spread):
    centers = rng.uniform(-128, 127, (12, 117))
    centers[:, 3] = 1e3  # clipped to a constant, which has no weight under seuclidean
    values = centers[rng.integers(12, size=3000)] + spread * rng.standard_normal((3000, 117))
    rows = values.clip(-128, 127).astype(np.int8)
    queries = np.vstack([generate_queries(rng, rows), rows[-60:]])
    assert_scan_matches_flat_scan(Index(rows, metric=metric), queries, plan_partitioned_scan)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_scans_for_other_cpus_are_exact(monkeypatch, rng, has_avx512):
    for module in int8, binary:
        monkeypatch.setattr(module, "has_host_feature", lambda _: has_avx512)
    rows = generate_int8_rows(rng, "extreme", (700, 37))
    assert_scan_matches_flat_scan(Index(rows), generate_queries(rng, rows), int8.plan_int8_scan)
    rows = generate_int8_rows(rng, "normal", (700, 37))
    index = Index(rows, metric="bit_hamming")
    assert_scan_matches_flat_scan(index, rows[:13], binary.plan_binary_scan)


@pytest.mark.parametrize("byte_count", [1, 8, 31, 32, 100])
def test_bit_hamming_counts_differing_bits(rng, byte_count):
    bits = rng.random((2030, 8 * byte_count)) < 0.5
    bits[0] = ~bits[-1]
    packed = np.packbits(bits, axis=1)
    true_distances = np.array([(bits[:2000] != query).sum(axis=1) for query in bits[2000:]])
    expected_ids = np.argsort(true_distances, axis=1, kind="stable")[:, :7]
    index = Index(packed[:2000], metric="bit_hamming")
    distances, ids = index.query(packed[2000:], 7)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_array_equal(distances, np.take_along_axis(true_distances, ids, axis=1))
    assert_scan_matches_flat_scan(index, packed[2000:], binary.plan_binary_scan)


def test_bit_hamming_serves_trees_updates_and_files(tmp_path):
    index = nk.BallTree(np.array([[0, 255], [1, 0]], np.uint8), metric="bit_hamming")
    index.add(np.array([[-128, 3]], np.int8))
    nk.save(index, tmp_path / "index.nearkin")
    distances, ids = nk.load(tmp_path / "index.nearkin").query([[128, 1]], 3)
    assert distances.tolist() == [[1, 3, 8]]
    assert ids.tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("value", [0.5, 256, -129])
def test_bit_hamming_rejects_values_that_are_not_bytes(value):
    index = nk.BruteForce([[1, 2]], metric="bit_hamming")
    for use_rows in index.query, index.add:
        with pytest.raises(ValueError, match=f"has {value} in row 1, column 0.*packbits"):
            use_rows([[0, 0], [value, 0]])
