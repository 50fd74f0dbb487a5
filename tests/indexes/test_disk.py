"""`DiskRows` gives the results of rows in memory, within a memory budget."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

import nearkin as nk
from nearkin import DiskRows
from nearkin.indexes import Index
from tests import oracle, samples

MIN_BUDGET = 2**16


def write_npy(rows, directory):
    np.save(directory / "rows.npy", rows)
    return directory / "rows.npy"


def write_fortran_npy(rows, directory):
    return write_npy(np.asfortranarray(rows, rows.dtype.newbyteorder(">")), directory)


def write_npy_directory(rows, directory):
    boundaries = [1, 1, 9, *np.linspace(20, len(rows), 9, endpoint=False).astype(int)]
    for number, part in enumerate(np.split(rows, boundaries)):  # more than ten, and one empty
        np.save(directory / f"part.{number}.npy", part)
    np.save(directory / "_scratch.npy", rows[:, :1])
    return directory


def write_parquet_columns(rows, directory):
    frame = pl.DataFrame(rows, orient="row")
    frame[:333].write_parquet(directory / "a.parquet", row_group_size=100)
    frame[333:, ::-1].write_parquet(directory / "b.parquet")
    return directory


def write_parquet_lists(rows, directory):
    frame = pd.DataFrame({"vector": list(rows)}, index=np.arange(len(rows)) ** 2)
    frame.to_parquet(directory / "rows.parquet", row_group_size=700)
    return [directory / "rows.parquet"]


DATASET_WRITERS = [
    write_npy,
    write_fortran_npy,
    write_npy_directory,
    write_parquet_columns,
    write_parquet_lists,
]


def assert_neighbors_equal(actual, expected):
    for name in ("distances", "ids", "offsets"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64])
def test_indexing_matches_array(rng, tmp_path, write_dataset, dtype):
    rows = (rng.random((1500, 5)) * 200).astype(dtype)
    disk = DiskRows(write_dataset(rows, tmp_path), memory=MIN_BUDGET)
    positions = rng.integers(1500, size=60)
    for key in (slice(None), slice(5, 340), slice(340, 900), slice(3, None, 7), positions, 4, []):
        np.testing.assert_array_equal(disk[key], rows[key])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(disk))[900:], rows[900:])


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
def test_search_matches_in_memory_index(rng, tmp_path, write_dataset):
    rows, queries = samples.generate_rows_and_queries("ties", rng, 2000, 5)
    disk = Index(DiskRows(write_dataset(rows, tmp_path), memory=MIN_BUDGET), n_jobs=2)
    in_memory = Index(rows)
    groups = rng.integers(3, size=2000)
    for options in (
        {"k": 5},
        {"k": 700},
        {"k": 3, "keep_ties": True},
        {"radius": 1.5},
        {"k": 4, "mask": np.arange(2000) > 1200},
        {"k": 40, "mask": np.arange(2000) % 90 == 0},
        {"k": 4, "groups": groups, "query_groups": groups[:13]},
    ):
        assert_neighbors_equal(
            disk.search(queries, **options), in_memory.search(queries, **options)
        )
    oracle.assert_true_neighbors(*disk.query(queries, 5), oracle.compute_distances(queries, rows))


@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "cosine", "correlation", "mahalanobis", "gower"]
)
@pytest.mark.parametrize(("feature_count", "k"), [(3, 5), (24, 5), (24, 50)])
def test_search_matches_when_blocks_build_searchers(rng, tmp_path, metric, feature_count, k):
    rows = rng.standard_normal((12_000, feature_count))
    queries = rng.standard_normal((300, feature_count))
    rows[6000:9000] = rows[:3000]  # ties between blocks
    disk = Index(
        DiskRows(write_npy(rows, tmp_path), memory=len(rows) * feature_count * 12), metric=metric
    )
    assert_neighbors_equal(disk.search(queries, k), Index(rows, metric=metric).search(queries, k))


@pytest.mark.parametrize(
    "model",
    [
        nk.KNeighborsClassifier(weights="distance", metric="correlation"),
        nk.KNeighborsRegressor(8, aggregate="linear"),
        nk.RadiusNeighborsClassifier(0.15, outlier_label=0),
    ],
)
def test_estimator_on_disk_supports_updates_and_saving(rng, tmp_path, model):
    X = rng.random((700, 4))
    y = rng.integers(3, size=700)
    disk = DiskRows(write_parquet_lists(X[:600], tmp_path), memory=3 * MIN_BUDGET)
    expected = clone(model).fit(X[:600], y[:600])
    model = clone(model).fit(disk, y[:600])
    assert model.index_._store.disk_segment.block_size < 600
    for estimator in (expected, model):
        estimator.add(X[600:], y[600:])
        estimator.remove(range(0, 700, 3))
    nk.save(model, tmp_path / "model")
    loaded_models = [nk.load(tmp_path / "model", mmap) for mmap in (False, True)]
    assert [restored.index_._store.disk_segment is not None for restored in loaded_models] == [
        False,
        True,
    ]
    for restored in (model, pickle.loads(pickle.dumps(model)), *loaded_models):
        np.testing.assert_array_equal(restored.predict(None), expected.predict(None))
        np.testing.assert_array_equal(restored.predict(disk), expected.predict(X[:600]))


def test_tuned_model_scales_disk_queries(rng, tmp_path):
    X = rng.random((900, 4))
    y = rng.integers(3, size=(900, 2))
    model = nk.KNeighborsClassifierCV([3], scaling="standard", cv=2, scoring=lambda *_: 0).fit(X, y)
    disk = DiskRows(write_npy(X, tmp_path), memory=MIN_BUDGET)
    np.testing.assert_array_equal(model.predict(disk), model.predict(X))
    np.testing.assert_array_equal(model.predict_proba(disk), model.predict_proba(X))


def test_memmap_without_disk_rows_is_copied(rng, tmp_path):
    rows = np.load(write_npy(rng.random((9, 2)), tmp_path), mmap_mode="r+")
    index = nk.BruteForce(rows)
    rows[:] = 0
    assert index.data.all()


def test_parquet_columns_are_matched_by_name(tmp_path):
    frame = pl.DataFrame({"name": ["x", "y"], "a": [1, None], "b": [True, False]})
    frame.write_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"'name' of .* not numbers.*columns="):
        DiskRows(path)
    with pytest.raises(ValueError, match="no column 'c'"):
        DiskRows(path, columns=["c"])
    disk = DiskRows(path, columns=["a", "b"])
    np.testing.assert_array_equal(disk[:], [[1, 1], [np.nan, 0]])
    model = nk.NearestNeighbors(n_neighbors=1, metric="nan_euclidean").fit(disk)
    assert model.kneighbors(frame["a", "b"])[1].tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="same order"):
        model.kneighbors(DiskRows(path, columns=["b", "a"]))


def test_numeric_hive_partition_keys_are_columns(tmp_path):
    frame = pd.DataFrame(
        {"a": [0.5, 1.5, 2.5], "year": [2020, 2021, 2021], "site": ["7", "7", "x"]}
    )
    frame.set_axis([30, 10, 20]).to_parquet(tmp_path, partition_cols=["year", "site"])
    disk = DiskRows(tmp_path)
    assert disk.column_names == ["a", "year"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(disk))[:], frame[["a", "year"]])
    assert DiskRows(tmp_path, columns=["year"])[[2, 0]].tolist() == [[2021], [2020]]
    assert DiskRows(tmp_path / "year=2021").shape == (2, 1)


def test_partition_column_inside_files_is_read_once(tmp_path):
    frame = pl.DataFrame({"key": [1, None], "a": [0.5, 1.5]})
    frame.write_parquet(tmp_path, partition_by="key")
    np.testing.assert_array_equal(DiskRows(tmp_path)[:], frame.to_numpy())


def test_delta_lake_directory_is_rejected(tmp_path):
    pl.DataFrame({"a": [1.0]}).write_parquet(tmp_path / "part.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        DiskRows(tmp_path)


def test_pickle_holds_paths_and_checks_files(rng, tmp_path):
    rows = rng.random((1000, 16))
    path = write_npy(rows, tmp_path)
    index = Index(DiskRows(path))
    index.remove([3])
    pickled = pickle.dumps(index)
    assert rows[0].tobytes() not in pickled
    assert_neighbors_equal(pickle.loads(pickled).search(rows[:9], 3), index.search(rows[:9], 3))
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_every_parquet_read_rejects_invalid_value(rng, tmp_path, invalid_value):
    rows = rng.random((3000, 4))
    rows[2500, 1] = invalid_value
    disk = DiskRows(write_parquet_columns(rows, tmp_path), memory=MIN_BUDGET)
    index = Index(disk, n_jobs=2)
    message = "in row 2500, column 1.*given to fit"
    for call in (
        lambda: index.query(rows[:1]),
        lambda: index.query(rows[:1], mask=np.arange(3000) > 2000),
        lambda: index.query(rows[:1], mask=np.arange(3000) == 2500),
        lambda: index.query_radius(rows[:1], 1, count_only=True),
        lambda: nk.save(index, tmp_path / "model"),
        lambda: Index(disk, metric="mahalanobis"),
        lambda: nk.IVFPQ(disk),
        lambda: Index(DiskRows(tmp_path)),  # all within what fit checks
    ):
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(disk[:], rows)


def test_errors_name_invalid_file(rng, tmp_path):
    with pytest.raises(ValueError, match="holds no"):
        DiskRows(tmp_path)
    with pytest.raises(FileNotFoundError):
        DiskRows(tmp_path / "absent.npy")
    rows = rng.random((3000, 4))
    path = write_npy(rows, tmp_path)
    for memory in ("lots", "5 parsecs", 100, True, np.nan):
        with pytest.raises(ValueError, match="memory"):
            DiskRows(path, memory=memory)
    assert DiskRows(path, memory="1.5 MiB").memory == 3 * 2**19
    with pytest.raises(TypeError, match="in memory"):
        nk.DANNClassifier().fit(DiskRows(path), np.zeros(3000))

    indexes = [Index(DiskRows(path, memory=memory)) for memory in (MIN_BUDGET, None)]
    rows[2500, 1] = np.nan
    np.save(path, rows)
    os.utime(path, (0, 0))
    for index in indexes:
        with pytest.raises(OSError, match="has changed"):
            index.query(rows[:1])
    with pytest.raises(ValueError, match="NaN in row 2500, column 1"):
        Index(DiskRows(path, memory=MIN_BUDGET))
    np.save(tmp_path / "z.npy", np.full((2, 3), 2**53 + 1))
    with pytest.raises(ValueError, match=r"z.npy has 3 features"):
        DiskRows(tmp_path)
    with pytest.raises(ValueError, match="precision"):
        Index(DiskRows(tmp_path / "z.npy"))
    os.truncate(path, 500)
    with pytest.raises(ValueError, match=r"rows.npy is not a whole"):
        DiskRows(path)

    pl.DataFrame({"v": [[1.0, 2.0], [3.0]]}).write_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="row 1 has 1 values"):
        Index(DiskRows(path))
    os.truncate(path, 50)
    with pytest.raises(ValueError, match=r"t.parquet is not a whole"):
        DiskRows(path)


@pytest.mark.parametrize(
    ("feature_count", "write_dataset"), [(3, write_npy), (32, write_npy), (32, write_npy_directory)]
)
def test_search_stays_within_memory_budget(rng, tmp_path, feature_count, write_dataset):
    rows = rng.random((2**22 // feature_count, feature_count), np.float32)
    budget = 2**22
    index = Index(DiskRows(write_dataset(rows, tmp_path), memory=budget), n_jobs=2)
    index.query(rows[:600], 3)  # loads the compiled code
    tracemalloc.start()
    index.query(rows[:600], 3)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < budget


MEMORY_LIMIT_SCRIPT = """
import resource, sys
import numpy as np, psutil
import nearkin as nk
from nearkin import DiskRows

source, model = sys.argv[1:]
rows = np.load(source, mmap_mode="r")
nk.BruteForce(rows[:20_000], n_jobs=1).query(rows[:100])  # loads the libraries
nk.save(nk.BruteForce(rows[:1]), model)
limit = psutil.Process().memory_info().data + rows.nbytes // 4
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    nk.BruteForce(rows, n_jobs=1)
except MemoryError:
    print("MemoryError")
index = nk.BruteForce(DiskRows(source), n_jobs=1)
print(index.query(rows[::4000], return_distance=False).sum())
nk.save(index, model)
print(nk.load(model, mmap=True).query(rows[::4000], return_distance=False).sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers all memory only on Linux")
def test_rows_four_times_larger_than_memory_limit(rng, tmp_path):
    source = write_npy(rng.random((200_000, 256), np.float32), tmp_path)
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, source, tmp_path / "model"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == ["MemoryError", *[str(sum(range(0, 200_000, 4000)))] * 2], (
        process.stderr
    )
    for file in tmp_path.iterdir():
        file.unlink()
