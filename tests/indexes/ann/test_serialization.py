"""Files and pickles of approximate indexes, and rows on disk."""

import pickle

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

import nearkin as nk
from tests.indexes.ann.samples import (
    INDEX_TYPES,
    QUERIES,
    ROWS,
    compute_recall,
    for_each_index_type,
    get_index,
)
from tests.jit.processes import run_script


@for_each_index_type
def test_save_keeps_settings_and_results(index_type, tmp_path):
    rows = np.vstack([ROWS[:1500], np.repeat(ROWS[:5], 200, axis=0), ROWS[:20] * 2])
    index = INDEX_TYPES[index_type](rows, "cosine", recall=0.8, random_state=3)
    index.add(ROWS[3000:3050])
    index.calibrate(QUERIES[300:], k=4)
    for breadth in (None, 7):
        index.breadth = breadth
        nk.save(index, path := tmp_path / f"index-{breadth}")
        for copy in (nk.load(path), nk.load(path, mmap=True), pickle.loads(pickle.dumps(index))):
            assert (type(copy), copy.recall, copy.breadth) == (type(index), 0.8, breadth)
            for k in (4, 9):
                np.testing.assert_array_equal(copy.query(QUERIES, k), index.query(QUERIES, k))


@for_each_index_type
def test_save_omits_removed_row_and_leaves_index_unchanged(index_type, tmp_path):
    index = INDEX_TYPES[index_type](ROWS[:1000])
    index.remove([17])
    expected = index.query(QUERIES, 5)
    nk.save(index, tmp_path / "index")
    content = (tmp_path / "index").read_bytes()
    assert ROWS[18].tobytes() in content
    assert ROWS[17].tobytes() not in content
    np.testing.assert_array_equal(index.query(QUERIES, 5), expected)
    true_distances = nk.BruteForce(np.delete(ROWS[:1000], 17, axis=0)).query(QUERIES, 5)[0]
    distances, ids = nk.load(tmp_path / "index").query(QUERIES, 5)
    assert compute_recall(distances, true_distances) >= 0.94
    assert 17 not in ids


@pytest.mark.parametrize("save_queries", [False, True])
def test_calibration_queries_are_saved_only_on_request(save_queries, tmp_path):
    queries = QUERIES.astype(np.float64) + 0.1
    index = get_index("ivfpq")
    recall = index.calibrate(queries, save_queries=save_queries)
    nk.save(index, tmp_path / "index")
    loaded = nk.load(tmp_path / "index")
    for content in ((tmp_path / "index").read_bytes(), pickle.dumps(index), pickle.dumps(loaded)):
        assert (queries[0].tobytes() in content) == save_queries
    assert loaded.measured_recall() == recall
    np.testing.assert_array_equal(loaded.query(queries, 10), index.query(queries, 10))


def test_loaded_index_keeps_effort_of_calibration_queries_after_merge():
    index = nk.IVFPQ(ROWS[:3000], recall=0.8)
    default_width = index.search_width
    true_distances = nk.BruteForce(ROWS[:3000]).query(ROWS[3000:], 10)[0]
    recalls = (index.query(ROWS[3000:], 10)[0] <= true_distances[:, -1:]).mean(axis=1)
    index.calibrate(ROWS[3000:][np.argsort(recalls)[:100]])
    assert index.search_width > default_width
    loaded = pickle.loads(pickle.dumps(index))
    loaded.add(ROWS[3000:])
    assert loaded.search_width > nk.IVFPQ(ROWS, recall=0.8).search_width


def test_calibrations_of_old_files_are_ignored():
    index = get_index("hnsw")
    state = index.get_state()
    del state["min_efforts"]
    structure = state["segments"][0]["structure"]
    del structure["calibration"]
    structure["calibrations"] = {10: {"breadth": 10, "recall": 0.995, "reach": None}}
    loaded = nk.HNSW.from_state(state)
    assert loaded.measured_recall(10) == index.measured_recall(10)
    np.testing.assert_array_equal(loaded.query(QUERIES, 10), index.query(QUERIES, 10))


def test_graph_calibration_of_another_stopping_rule_is_ignored():
    index = get_index("hnsw")
    state = index.get_state()
    structure = state["segments"][0]["structure"]
    del structure["calibration"]["rule_version"]
    del structure["finder"]["placer"]["origins"], structure["finder"]["placer"]["metric_error"]
    structure["calibration"]["points"][10]["effort"] = -1.5
    loaded = nk.HNSW.from_state(state)
    np.testing.assert_array_equal(loaded.query(QUERIES, 10), index.query(QUERIES, 10))


def test_correlation_rejects_rows_on_disk(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS[:600])
    with pytest.raises(ValueError, match="Subtract each row's mean"):
        nk.IVFPQ(nk.DiskRows(tmp_path / "rows.npy"), "correlation")


def iterate_arrays(state):
    for value in state.values() if isinstance(state, dict) else state:
        if isinstance(value, dict | list):
            yield from iterate_arrays(value)
        elif isinstance(value, np.ndarray) and value.size:
            yield value


@for_each_index_type
def test_corrupt_structure_is_rejected_or_returns_valid_ids(index_type, rng):
    index = INDEX_TYPES[index_type](np.vstack([ROWS[:700], ROWS[:3]]), breadth=12)
    pickled_state = pickle.dumps(index.get_state())
    rejected_count = 0
    for _ in range(60):
        state = pickle.loads(pickled_state)
        arrays = list(iterate_arrays(state["segments"][0]["structure"]))
        corrupted = arrays[rng.integers(len(arrays))].reshape(-1).view(np.uint8)
        corrupted[rng.integers(len(corrupted), size=3)] = rng.choice([0, 1, 127, 255], 3)
        try:
            with np.errstate(all="ignore"):
                ids = type(index).from_state(state).query(QUERIES[:20], 5)[1]
        except nk.ModelFileError:
            rejected_count += 1
        else:
            assert ((ids >= 0) & (ids < 703)).all()
    assert rejected_count


@pytest.mark.parametrize("key", ["effort", "ood_effort", "mean_width", "recall"])
def test_corrupt_calibration_is_rejected(key):
    state = get_index("hnsw").get_state()
    state["segments"][0]["structure"]["calibration"]["points"][10][key] = float("nan")
    with pytest.raises(nk.ModelFileError, match=key):
        nk.HNSW.from_state(state)


@pytest.mark.parametrize("index_type", ["ivfpq", "lsh"])
def test_inverted_lists_search_rows_on_disk(index_type, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    index = INDEX_TYPES[index_type](nk.DiskRows(tmp_path / "rows.npy", memory="1 MB"), "cosine")
    expected = get_index(index_type, "cosine").query(QUERIES, 10)
    np.testing.assert_array_equal(index.query(QUERIES, 10), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(index)).query(QUERIES, 10), expected)
    index.remove(expected[1][0])
    index.add(QUERIES[:1])
    nk.save(index, tmp_path / "index")
    for copy in (index, nk.load(tmp_path / "index"), nk.load(tmp_path / "index", mmap=True)):
        ids = copy.query(QUERIES[:1], 10)[1]
        assert ids[0, 0] == len(ROWS)
        assert not np.isin(ids, expected[1][0]).any()
        assert copy.structure_bytes > 0


HASH_RESULTS_SCRIPT = """
import hashlib, pathlib, sys, numpy as np, nearkin as nk
from tests.indexes.ann.samples import INDEX_TYPES
from tests.samples import generate_embeddings
rows = generate_embeddings(5000, 71)
queries = generate_embeddings(200, 71, seed=1)
true_ids = nk.BruteForce(rows).query(queries, 10)[1]
for name, create_index in INDEX_TYPES.items():
    built = create_index(rows, breadth=2)
    path = pathlib.Path(sys.argv[1], name)
    if not path.exists():
        calibrated = built.snapshot()
        calibrated.calibrate(recall=0.7)
        nk.save(calibrated, path)
    for index in (built, nk.load(path)):
        results = index.query(queries, 10)
        assert (results[1] != true_ids).any(), f"{name} searched exactly"
        print(name, hashlib.sha256(np.array(results)).hexdigest())"""
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+fma,+popcnt",
}


def test_results_are_equal_on_other_cpus(tmp_path):
    def hash_results(**environment):
        return run_script(HASH_RESULTS_SCRIPT, tmp_path, **environment).splitlines()

    native = hash_results()
    # Without fused multiply-add, principal axes round differently, so only loaded indexes agree.
    assert hash_results(NUMBA_CPU_NAME="generic")[1::2] == native[1::2]
    if get_host_cpu_features().get("avx512bw"):  # otherwise AVX2 is native, or cannot run
        assert hash_results(**AVX2_ENVIRONMENT) == native
