"""The behavior of approximate indexes, apart from their recall and their files."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.indexes.ann import workloads
from nearkin.indexes.ann.inverted_lists import InvertedLists
from nearkin.indexes.planner import cost_model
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
from tests.interrupts import assert_update_is_atomic


@for_each_index_type
@pytest.mark.parametrize("metric", METRICS)
def test_results_do_not_depend_on_query_format_or_batch(index_type, metric):
    index = get_index(index_type, metric)
    queries = QUERIES[:40]
    expected = np.array(index.query(queries, 5))
    formats = [queries.astype(np.float64), np.asfortranarray(queries), queries.astype(">f4")]
    for formatted in [*formats, queries.tolist()]:
        np.testing.assert_array_equal(index.query(formatted, 5), expected)
    with ThreadPoolExecutor(2) as pool:
        single_results = list(pool.map(lambda query: index.query(query[None], 5), queries))
    np.testing.assert_array_equal(np.concatenate(single_results, axis=1), expected)
    np.testing.assert_array_equal(np.array(index.query(QUERIES, 5))[:, :40], expected)


@for_each_index_type
def test_index_depends_on_seed_but_not_on_thread_count(index_type):
    def query_ids(**options):
        return INDEX_TYPES[index_type](ROWS, breadth=5, **options).query(QUERIES, 5)[1]

    expected = query_ids(n_jobs=1)
    np.testing.assert_array_equal(query_ids(n_jobs=3), expected)
    assert (query_ids(random_state=1) != expected).any()


@pytest.mark.parametrize("index_type", ["hnsw", "lean"])
def test_graph_is_strongly_connected(index_type, rng):
    # Plain pruning disconnects both a hub that is every row's nearest and distant clusters.
    sphere = rng.normal(size=(1500, 200))
    clusters = rng.normal(0, 300, (6, 1, 200)) + rng.normal(0, 30, (6, 60, 200))
    index = INDEX_TYPES[index_type](np.vstack([np.zeros(200), sphere, *clusters]), build_breadth=10)
    (segment,) = index.get_state()["segments"]
    for layer in segment["structure"]["finder"]["layers"][:-1]:
        degrees = layer["links"][:, 0]
        edges = layer["links"][:, 1:]
        targets = edges[np.arange(edges.shape[1]) < degrees[:, None]]
        graph = sparse.csr_array((np.ones(len(targets)), targets, np.r_[0, np.cumsum(degrees)]))
        assert graph.has_canonical_format or graph.tocoo().nnz == graph.nnz
        assert sparse.csgraph.connected_components(graph, connection="strong")[0] == 1


@for_each_index_type
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_query_finds_every_duplicate(index_type, metric, rng):
    rows = np.vstack([np.repeat(ROWS[:10], 100, axis=0), ROWS[10:1000]])
    if metric == "cosine":  # duplicates in direction only
        rows = rows * 2.0 ** rng.integers(-40, 40, (len(rows), 1))
    index = INDEX_TYPES[index_type](rows, metric, breadth=120)
    ids = index.query(ROWS[:10], 100)[1]
    np.testing.assert_array_equal(np.sort(ids), np.arange(1000).reshape(10, 100))
    is_missed = index.query(rows[1000:], 1)[1][:, 0] != np.arange(1000, 1990)
    assert is_missed.sum() <= (2 if index_type == "lsh" else 0)


@for_each_index_type
def test_query_handles_rows_with_one_direction(index_type):
    rows = ROWS[:1] * 2.0 ** np.arange(-400, 400)[:, None]
    distances, ids = INDEX_TYPES[index_type](rows, "cosine").query(QUERIES[:5], 3)
    assert_exact_distances(distances, ids, nk.BruteForce(rows, metric="cosine"), QUERIES[:5])


@for_each_index_type
def test_query_always_returns_k_stored_rows(index_type):
    index = INDEX_TYPES[index_type](ROWS[:2000], breadth=1)
    distances, ids = index.query(QUERIES[:30], 300)
    assert_exact_distances(distances, ids, nk.BruteForce(ROWS[:2000]), QUERIES[:30])
    index.remove(np.arange(3, 2000))
    np.testing.assert_array_equal(np.sort(index.query(QUERIES[:1], 3)[1]), [[0, 1, 2]])
    with pytest.raises(ValueError, match="k = 4 is more than the 3"):
        index.query(QUERIES[:1], 4)


@for_each_index_type
def test_radius_search_is_exact(index_type):
    neighbors = get_index(index_type).search(QUERIES[:50], radius=15.0)
    expected = nk.BruteForce(ROWS).search(QUERIES[:50], radius=15.0)
    assert len(neighbors.ids)
    np.testing.assert_array_equal(neighbors.ids, expected.ids)


def test_single_query_sees_each_update():
    index = get_index("hnsw")
    query = QUERIES[:1]
    nearest_id = index.query(query, 3)[1][0, 0]
    index.remove([nearest_id])
    assert nearest_id not in index.query(query, 3)[1]
    assert index.add(query) == index.query(query, 3)[1][0, 0]


def test_single_queries_retain_bounded_scratch():
    index = get_index("ivfpq")
    index.query(QUERIES[:1], 300)
    tracemalloc.start()
    try:
        for k in range(1, 300):
            index.query(QUERIES[:1], k)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 3e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "update",
    [
        lambda index: index.add(ROWS[600:800]),
        lambda index: index.remove(np.arange(300)),
        lambda index: index.calibrate(QUERIES[:100], recall=0.8),
        lambda index: setattr(index, "recall", 0.8),
        lambda index: setattr(index, "breadth", 5),
    ],
    ids=["add", "remove", "calibrate", "recall", "breadth"],
)
def test_interrupted_update_is_atomic(update, monkeypatch):
    def observe_state(index):
        return len(index), index.recall, index.breadth, index.query(QUERIES[:50], 3)[1].tolist()

    # A short calibration: the interrupts at each of its steps would take long.
    monkeypatch.setattr(InvertedLists, "calibration_ks", (1, 10))
    monkeypatch.setattr(workloads, "_MIDPOINT_COUNT", 50)
    monkeypatch.setattr(workloads, "_PERTURBED_COUNT", 50)
    index = nk.IVFPQ(ROWS[:600], breadth=1)
    assert_update_is_atomic(index.snapshot, update, observe_state, max_steps=10)


def test_queries_during_calibration_see_one_whole_state():
    index = get_index("hnsw")
    updates = [
        lambda: index.calibrate(recall=0.6),
        lambda: setattr(index, "breadth", 12),
        lambda: setattr(index, "recall", 0.97),
    ]

    def query_ids():
        return index.query(QUERIES, 10)[1].tobytes()

    def apply_updates():
        results = set()
        for update in updates:
            update()
            results.add(query_ids())
        return results

    initial = query_ids()
    observed = set()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(apply_updates)
        while not writer.done():
            observed.add(query_ids())
    assert len(writer.result()) == len(updates)
    assert observed <= {initial, *writer.result()}


def test_settings_of_snapshot_are_independent():
    index = get_index("ivfpq")
    expected = index.query(QUERIES, 10)
    snapshot = index.snapshot()
    snapshot.calibrate(recall=0.5)
    snapshot.breadth = 1
    assert (index.recall, index.breadth) == (None, None)
    np.testing.assert_array_equal(index.query(QUERIES, 10), expected)


def test_repr_and_attributes_show_search_width():
    index = nk.IVFPQ(ROWS)
    assert repr(index) == "<IVFPQ: 6,000 x 48, metric='euclidean', recall=0.95, not calibrated yet>"
    index.query(QUERIES, 5)
    narrow_width = index.search_width
    assert repr(index).endswith(f"recall=0.95, search_width={narrow_width} at k=5>")
    index.query(QUERIES[:1], 100)
    assert index.search_width > narrow_width
    assert not index.is_exact
    index.breadth = 7
    assert index.search_width == 7
    assert "breadth=7, search_width=7" in repr(index)
    assert repr(nk.HNSW(ROWS[:100])).endswith("exact search>")


@pytest.mark.parametrize("algorithm", ["hnsw", "ivfpq", "lsh"])
def test_estimators_accept_algorithm_and_recall(algorithm, tmp_path):
    labels = ROWS[:, 0] > 0
    options = {"algorithm": algorithm, "recall": 0.9}
    model = nk.KNeighborsClassifier(**options).fit(ROWS, labels)
    exact = nk.KNeighborsClassifier().fit(ROWS, labels)
    assert 0.89 <= compute_recall(model.kneighbors(QUERIES)[0], exact.kneighbors(QUERIES)[0]) < 1
    assert (model.predict(QUERIES) == exact.predict(QUERIES)).mean() > 0.95
    nk.save(model, tmp_path / "model")
    probabilities = nk.load(tmp_path / "model").predict_proba(QUERIES)
    np.testing.assert_array_equal(probabilities, model.predict_proba(QUERIES))
    assert nk.KNeighborsTransformer(**options).fit_transform(ROWS[:900]).nnz == 900 * 6
    with pytest.raises(TypeError, match="exact"):
        nk.trace(model, QUERIES[0])


def test_auto_is_exact_until_queries_amortize_graph(monkeypatch, tmp_path):
    model = nk.NearestNeighbors(recall=0.8).fit(ROWS)
    expected = nk.NearestNeighbors().fit(ROWS).kneighbors(QUERIES)
    np.testing.assert_array_equal(model.kneighbors(QUERIES), expected)
    assert model.index_.structure_bytes == 0
    # These are negligible on many more rows.
    monkeypatch.setattr(cost_model, "estimate_graph_build_cost", lambda *_: 1.0)
    monkeypatch.setattr(cost_model, "estimate_prior_graph_cost", lambda *_: 1.0)
    distances = model.kneighbors(QUERIES)[0]
    assert 0.79 <= compute_recall(distances, expected[0]) < 1
    nk.save(model, tmp_path / "model")
    np.testing.assert_array_equal(nk.load(tmp_path / "model").kneighbors(QUERIES)[0], distances)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nk.HNSW(ROWS, recall=0), r"'recall'.*\(0, 1\]"),
        (lambda: nk.NearestNeighbors(recall=95).fit(ROWS), r"'recall'.*\(0, 1\]"),
        (lambda: nk.NearestNeighbors(recall="high", algorithm="brute").fit(ROWS), "'recall'"),
        (lambda: nk.IVFPQ(ROWS, "chebyshev"), "cannot serve the metric 'chebyshev'"),
        (lambda: nk.IVFPQ(ROWS, "manhattan", rerank=False), "cannot estimate Manhattan"),
        (lambda: nk.NearestNeighbors(recall=0.9, p=3).fit(ROWS), "cannot serve the metric"),
        (lambda: nk.NearestNeighbors(recall=0.9, metric="precomputed").fit(np.eye(3)), "serve"),
        (lambda: nk.LSH(sparse.csr_array(ROWS)), "dense rows"),
        (lambda: nk.HNSW(ROWS, recall=0.9, breadth=50), "None if recall is given"),
        (lambda: nk.IVFPQ(ROWS, bits=3), "'bits'"),
        (lambda: nk.HNSW(np.zeros((1, 70_000))), "up to 65,536 features"),
        (lambda: nk.HNSW(ROWS, M=16, ef_construction=200), "M, use lean.*use build_breadth"),
        (lambda: nk.HNSW(ROWS, "minkowski", efSearch=64), "For efSearch, use breadth"),
        (lambda: nk.IVFPQ(ROWS, nlist=64, nprobe=8), "nlist, use n_lists.*nprobe, use breadth"),
        (lambda: nk.LSH(ROWS, color=1), "LSH has no parameter 'color'"),
        (lambda: nk.HNSW(ROWS, metric="dot"), "metric='inner_product'"),
        (lambda: get_index("hnsw").query(ROWS[:, :5]), "5 features"),
        (lambda: get_index("hnsw").query(np.full((1, 48), np.inf)), "infinity in row 0"),
        (lambda: get_index("ivfpq").query(np.r_[QUERIES, [[np.nan] * 48]]), "NaN in row 600"),
    ],
)
def test_invalid_input_raises_specific_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
