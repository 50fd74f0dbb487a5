"""Compilation under Numba's settings, and for other CPUs."""

from tests.jit.processes import run_script, start_script, wait_for_output


def test_numba_disable_jit_applies_only_to_user_functions(tmp_path):
    script = """
import numba, nearkin as nk
rows, query = [[0, 0], [3, 4]], [[0, 0]]
print(nk.KDTree(rows).query(query, 2)[0][0, 1])
metric = numba.njit(lambda a, b: abs(a - b).sum())
print(type(metric).__name__, nk.BruteForce(rows, metric=metric).query(query, 2)[0][0, 1])"""
    output = run_script(script, NUMBA_DISABLE_JIT=1, NUMBA_CACHE_DIR=tmp_path)
    assert output.splitlines() == ["5.0", "function 7.0"]


def test_portable_code_is_bit_identical_and_passes_bounds_checks():
    script = """
import hashlib, numpy as np
from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from tests.indexes.searchers.helpers import build_searchers, get_vectors, run_search
rng = np.random.default_rng(0)
digest = hashlib.sha256()
for metric in ("euclidean", "manhattan", "chebyshev", "hamming"):
    values = rng.standard_normal((321, 71))
    values = values > 0 if metric == "hamming" else values
    index = Index(values[:300], metric=metric)
    queries = index.convert_queries(values[300:])
    for searcher in build_searchers(get_vectors(index), rng):
        neighbors = run_search(searcher, queries, SearchParams(40))
        digest.update(neighbors.distances.tobytes() + neighbors.ids.tobytes())
print(digest.hexdigest())"""
    portable = start_script(script, NUMBA_CPU_NAME="generic", NUMBA_BOUNDSCHECK=1)
    native = start_script(script)
    assert wait_for_output(portable) == wait_for_output(native)
