"""A mapped file that changes between calls raises an error. Replacing its path does not."""

import os
import shutil

import joblib
import numpy as np
import pytest
from scipy import sparse

import nearkin as nk

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows locks mapped files")


def overwrite(path):
    copy_path = shutil.copyfile(path, path.with_name("copy"))
    shutil.copyfile(copy_path, path)


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("modify", [overwrite, truncate])
@pytest.mark.parametrize("source", ["model", "sparse_model", "joblib", "memmap"])
def test_every_use_of_modified_mapping_raises(rng, tmp_path, source, modify):
    rows = rng.random((2000, 8))
    path = tmp_path / "mapped.npy"
    match source:
        case "model":
            nk.save(nk.BruteForce(rows), path)
        case "sparse_model":
            nk.save(nk.BruteForce(sparse.csr_array(rows)), path)
        case "joblib":
            joblib.dump(nk.BruteForce(rows), path)
        case "memmap":
            np.save(path, rows)
    os.utime(path, (0, 0))  # the file system's clock may not tick during this test
    match source:
        case "joblib":
            index = joblib.load(path, mmap_mode="r")
        case "memmap":
            index = nk.BruteForce(nk.DiskRows(np.load(path, mmap_mode="r")))
        case _:
            index = nk.load(path, mmap=True)
    assert index.query(rows[5:6])[1] == 5
    modify(path)
    calls = [
        lambda: index.query(rows[:1]),
        lambda: index.query(None),
        lambda: index.query_radius(rows[:1], 1),
        lambda: index.rows_of([0]),
        lambda: index.data,
        lambda: nk.save(index, tmp_path / "saved"),
    ]
    if source != "memmap":  # a disk segment is never merged, so updates do not read it
        calls += [lambda: index.add(rows), lambda: index.remove(range(1000))]
    for call in calls:
        with pytest.raises(OSError, match=r"mapped\.npy has changed"):
            call()


def test_write_through_writable_memmap_raises(rng, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float64, "w+", shape=(500, 4))
    rows[:] = rng.random((500, 4))
    index = nk.BruteForce(nk.DiskRows(rows))
    assert index.query(rows[5:6])[1] == 5
    rows[:] = rng.random((500, 4))
    with pytest.raises(OSError, match="has changed"):
        index.query(rows[5:6])


def test_mapped_index_survives_replacement_and_deletion_of_its_path(rng, tmp_path):
    rows, other_rows = rng.random((2, 500, 4))
    path = tmp_path / "index"
    nk.save(nk.BruteForce(rows), path)
    index = nk.load(path, mmap=True)
    nk.save(nk.BruteForce(other_rows), path)
    assert index.query(rows[5:6])[0] == 0
    path.unlink()
    np.testing.assert_array_equal(index.data, rows)
