"""int8, float16 and bfloat16 rows keep their size, and give the answers of float64 rows."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.searchers import trees
from nearkin.utils.arrays import BFLOAT16
from tests import oracle

DTYPES = [np.dtype(np.int8), np.dtype(np.float16), BFLOAT16]
for_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def generate_rows(rng, dtype, row_count, feature_count=21):
    return (30 * rng.standard_normal((row_count, feature_count))).clip(-128, 127).astype(dtype)


def generate_extreme_rows(rng, dtype, row_count):
    """Return rows that include the extreme values of `dtype`."""
    extremes = [-128, 127, 0]
    if dtype != np.int8:
        limits = ml_dtypes.finfo(dtype)
        extremes = [limits.max, limits.min, limits.smallest_subnormal, limits.smallest_normal, -0.0]
    rows = generate_rows(rng, dtype, row_count)
    is_extreme = rng.random(rows.shape) < np.linspace(0, 1, row_count)[:, None] ** 4
    rows[is_extreme] = rng.choice(np.array(extremes, dtype), is_extreme.sum())
    return rows


def assert_same_answers(index, reference, queries, k=5):
    float_queries = None if queries is None else queries.astype(np.float64)
    expected = reference.query(float_queries, k)
    for actual_array, expected_array in zip(index.query(queries, k), expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


def assert_stores_exactly(index, rows):
    stored_rows = index.rows_of(index.ids)
    assert stored_rows.dtype == rows.dtype
    assert stored_rows.tobytes() == rows.tobytes()


@pytest.mark.parametrize(("position", "metric"), list(enumerate(oracle.DISTANCE_FUNCTIONS)))
def test_every_metric_gives_the_bits_of_float64(rng, position, metric):
    dtype = DTYPES[position % len(DTYPES)]  # each pair of metric and dtype is compiled
    rows = generate_extreme_rows(rng, dtype, 60)
    if metric == "haversine":
        rows = rng.uniform(-1.5, 1.5, (60, 2)).astype(dtype)
    if metric == "bit_hamming":
        rows = generate_extreme_rows(rng, np.int8, 60).astype(dtype)
    reference = nk.BruteForce(rows.astype(np.float64), metric=metric)
    assert_same_answers(nk.BruteForce(rows, metric=metric), reference, rows[::13])


@for_each_dtype
@pytest.mark.parametrize("index_class", [Index, nk.KDTree, nk.BallTree])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_exact_indexes_give_the_bits_of_float64(rng, index_class, dtype, metric):
    rows = generate_extreme_rows(rng, dtype, 1500)
    index = index_class(rows, metric=metric)
    reference = nk.BruteForce(rows.astype(np.float64), metric=metric)
    for queries in None, rows[:2], 30 * rng.standard_normal((40, 21)):
        assert_same_answers(index, reference, queries)
    assert_stores_exactly(index, rows)


@pytest.mark.parametrize(
    ("index_class", "metric", "dtype"),
    [(nk.KDTree, "euclidean", DTYPES[0]), (nk.BallTree, "cosine", DTYPES[2])],
)
def test_tree_is_built_without_a_widened_copy(rng, monkeypatch, index_class, metric, dtype):
    monkeypatch.setattr(trees, "_MAX_SUBTREE_VALUES", 2**14)
    points = rng.standard_normal((9001, 3)) @ rng.standard_normal((3, 64))
    rows = (15 * points).clip(-128, 127).astype(dtype)
    reference = nk.BruteForce(rows.astype(np.float64), metric=metric)
    assert_same_answers(index_class(rows, 5, metric), reference, rows[::20])
    tracemalloc.start()
    index_class(rows, 200, metric, n_jobs=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * rows.nbytes  # the copy, the sorted copy, and nodes and ids


@pytest.mark.parametrize(
    ("dtype", "metric"),
    [(DTYPES[0], "cosine"), (DTYPES[0], "manhattan"), (DTYPES[1], "euclidean")],
    ids=str,
)
def test_scan_keeps_few_bytes_beside_the_rows(rng, dtype, metric):
    rows = generate_rows(rng, dtype, 8000, 117)
    nk.BruteForce(rows, metric=metric).query(rows[:1000], 5)  # compiles
    tracemalloc.start()
    index = nk.BruteForce(rows, metric=metric)
    index.query(rows[:1000], 5)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert index._store.segments[0].searcher.name != "flat"
    assert kept_bytes <= 1.6 * rows.nbytes + 32 * len(rows)


@for_each_dtype
@pytest.mark.parametrize("index_class", [nk.BruteForce, nk.HNSW, nk.IVFPQ, nk.LSH])
def test_files_and_pickles_keep_the_dtype(rng, tmp_path, index_class, dtype):
    rows = generate_rows(rng, dtype, 600)
    index = index_class(rows)
    nk.save(index, path := tmp_path / "index.nearkin")
    for restored in nk.load(path), nk.load(path, mmap=True), pickle.loads(pickle.dumps(index)):
        assert_stores_exactly(restored, rows)
        distances, ids = restored.query(rows[:20], 3)
        np.testing.assert_array_equal(ids[:, 0], np.arange(20))
        true_distances = oracle.compute_distances(
            rows[:20].astype(np.float64), rows.astype(np.float64)
        )
        expected = np.take_along_axis(true_distances, ids, axis=1).astype(np.float64)
        np.testing.assert_allclose(distances, expected, rtol=1e-14)


def test_lean_graph_keeps_no_full_codes_of_int8_rows(rng):
    rows = generate_rows(rng, np.int8, 4200, 256)  # no projection of these is accurate
    index = nk.HNSW(rows, lean=True, build_breadth=10)
    assert index._store.segments[0].ann_searcher.generator.encoder.dimension == 192


@for_each_dtype
def test_added_rows_that_fit_do_not_widen_the_index(rng, dtype):
    rows = generate_rows(rng, dtype, 300)
    index = nk.BruteForce(rows[:100])
    index.add(rows[100:200].astype(np.float64))
    index.add(rows[200:].astype(np.float32))
    index.remove(np.arange(100))
    assert_stores_exactly(index, rows[100:])


@for_each_dtype
@pytest.mark.parametrize("added_dtype", [*DTYPES, np.dtype(np.uint8), np.dtype(float)], ids=str)
def test_added_rows_are_never_rounded(rng, dtype, added_dtype):
    rows = generate_extreme_rows(rng, dtype, 50)
    index = nk.BruteForce(rows)
    expected = [rows.astype(np.float64)]
    for row_count in 2, 50:  # the first stays a segment, and the second is merged
        added_rows = rng.uniform(0, 127 if added_dtype == np.int8 else 255, (row_count, 21))
        index.add(added_rows.astype(added_dtype))
        expected.append(added_rows.astype(added_dtype).astype(np.float64))
        np.testing.assert_array_equal(index.data, np.concatenate(expected))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("value", "name"), [(-np.inf, "infinity"), (np.nan, "NaN")])
def test_non_finite_values_are_rejected(rng, dtype, value, name):
    rows = generate_rows(rng, dtype, 7000)
    index = nk.BruteForce(rows)
    rows[6999, 4] = value
    for use_rows in nk.BruteForce, index.add, index.query:
        with pytest.raises(ValueError, match=f"{name} in row 6999, column 4"):
            use_rows(rows)


def test_missing_value_is_not_rounded_to_float16():
    rows = np.array([[-10_000, 0], [0, 5]], np.float16)  # -9999 rounds to the first value
    index = nk.BruteForce(rows, metric="nan_euclidean", missing_values=-9999)
    assert index.query([[0, 0]], 2)[0].tolist() == [[5, 10_000]]


@for_each_dtype
def test_estimators_keep_the_dtype(rng, dtype):
    rows = generate_rows(rng, dtype, 200)
    float_rows = rows.astype(np.float64)
    y = rng.integers(3, size=200)
    for estimator_class in nk.KNeighborsClassifier, nk.KNeighborsRegressor:
        model = estimator_class(weights="distance").fit(rows[20:], y[20:])
        reference = estimator_class(weights="distance").fit(float_rows[20:], y[20:])
        assert_stores_exactly(model.index_, rows[20:])
        for queries in rows[:20], list(rows[:20]):
            np.testing.assert_array_equal(
                model.predict(queries), reference.predict(float_rows[:20])
            )


def test_metric_learning_takes_bfloat16_rows(rng):
    rows = generate_rows(rng, BFLOAT16, 30, 4)
    model = nk.NeighborhoodComponentsAnalysis(init="identity", max_iter=1)
    actual, expected = (
        model.fit_transform(X, np.arange(30) % 2) for X in (rows, rows.astype(np.float64))
    )
    np.testing.assert_array_equal(actual, expected)


def test_trace_describes_a_scan_of_int8_rows(rng):
    rows = generate_rows(rng, np.int8, 8000, 117)
    index = nk.BruteForce(rows)
    index.query(rows[:1000], 5)
    assert nk.trace(index, rows[0], k=5).method == "quantized scan"


@for_each_dtype
def test_keyed_index_keeps_the_dtype(rng, dtype):
    rows = generate_extreme_rows(rng, dtype, 40)
    index = nk.KeyedIndex()
    for key in range(40):
        index.upsert([key], rows[key : key + 1])
    stored_rows = pickle.loads(pickle.dumps(index)).get_vectors(list(range(40)))
    assert stored_rows.dtype == dtype
    assert stored_rows.tobytes() == rows.tobytes()


@for_each_dtype
def test_tensors_keep_the_dtype(rng, dtype):
    torch = pytest.importorskip("torch")
    rows = generate_rows(rng, dtype, 50)
    tensor = torch.tensor(rows.astype(np.float32)).to(getattr(torch, dtype.name))
    index = nk.BruteForce(tensor.requires_grad_(dtype != np.int8))
    assert_stores_exactly(index, rows)
    assert index.query(tensor[7], 1)[1].tolist() == [7]


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [*((dtype, "npy") for dtype in DTYPES), *((dtype, "parquet") for dtype in DTYPES[:2])],
    ids=str,
)
def test_disk_rows_keep_the_dtype(rng, tmp_path, dtype, suffix):
    rows = generate_extreme_rows(rng, dtype, 3000)
    path = tmp_path / f"rows.{suffix}"
    if suffix == "npy":
        np.save(path, rows)
    else:
        pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 21)}), path)
    index = nk.BruteForce(nk.DiskRows(path, memory="1 MB"))
    assert_same_answers(index, nk.BruteForce(rows.astype(np.float64)), rows[::100])
    index.remove([0])
    nk.save(index, tmp_path / "index.nearkin")
    assert_stores_exactly(nk.load(tmp_path / "index.nearkin", mmap=True), rows[1:])


def test_null_in_parquet_bytes_is_missing(tmp_path):
    column = pa.array([[1, None], [-128, 4]], pa.list_(pa.int8()))
    pq.write_table(pa.table({"x": column}), path := tmp_path / "rows.parquet")
    np.testing.assert_array_equal(nk.DiskRows(path)[:], [[1, np.nan], [-128, 4]])
