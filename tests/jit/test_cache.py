"""The disk cache of compiled code."""

import pytest

from tests.jit.package_copy import CALL_KERNEL, PackageCopy
from tests.jit.processes import start_script, wait_for_output

SEARCH_SCRIPT = """
import sys
from numba.core import event
with event.install_recorder("numba:run_pass") as recorder:
    import nearkin as nk
    model = nk.NearestNeighbors(n_neighbors=2, metric=sys.argv[1])
    assert not recorder.buffer
    distance = model.fit([[0, 0], [3, 4]]).kneighbors([[0, 0]])[0][0, 1]
print(distance, "compiled" if recorder.buffer else "cached")"""

# Permissions do not restrict root, so this simulates a read-only mount at sys.argv[1].
MOUNT_READ_ONLY = """
import errno, os, sys

def reject_writes(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write or event == "os.mkdir") and str(arguments[0]).startswith(sys.argv[1]):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

sys.addaudithook(reject_writes)
"""


@pytest.fixture
def package(tmp_path):
    return PackageCopy(tmp_path)


def test_cache_tolerates_concurrent_writers_and_corrupt_entries(tmp_path):
    def search_concurrently(*metrics):
        processes = [
            start_script(SEARCH_SCRIPT, metric, NUMBA_CACHE_DIR=tmp_path) for metric in metrics
        ]
        return [wait_for_output(process) for process in processes]

    assert search_concurrently("euclidean", "manhattan") == ["5.0 compiled", "7.0 compiled"]
    assert search_concurrently("euclidean", "manhattan") == ["5.0 cached", "7.0 cached"]
    for path in tmp_path.rglob("*measure_rows*.kernel"):
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert search_concurrently("euclidean") == ["5.0 compiled"]


def test_edit_after_import_leaves_no_stale_entry(package):
    script = "import nearkin.kernels.example\n" + package.get_edit_statement(22) + CALL_KERNEL
    assert package.run_script(script) == "1 compiled"
    assert package.run_script(CALL_KERNEL) == "22 compiled"


def test_edit_between_imports_neither_reads_nor_replaces_old_entries(package):
    assert package.run_script(CALL_KERNEL) == "1 compiled"
    script = "import nearkin.kernels.copying\n" + package.get_edit_statement(22) + CALL_KERNEL
    assert package.run_script(script) == "22 compiled"
    package.write_kernel(1)
    assert package.run_script(CALL_KERNEL) == "1 cached"

    package.write_kernel(333)
    assert package.run_script(CALL_KERNEL) == "333 compiled"
    assert len(list(package.root.rglob("*.kernel"))) == 1


def test_read_only_installation_uses_its_warm_cache(package):
    assert package.run_script(CALL_KERNEL) == "1 compiled"
    script = MOUNT_READ_ONLY + CALL_KERNEL
    assert package.run_script(script, package.directory) == "1 cached"
    assert package.run_script(script, package.root) == "1 cached"


def test_read_only_numba_cache_dir_is_used(package):
    directory = package.root / "cache"
    assert package.run_script(CALL_KERNEL, cache_directory=directory) == "1 compiled"
    script = MOUNT_READ_ONLY + CALL_KERNEL
    assert package.run_script(script, package.root, cache_directory=directory) == "1 cached"
