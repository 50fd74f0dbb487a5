"""Results on a local cluster of worker processes are compared with single-machine results."""

import os
import pickle
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import nearkin as nk
from nearkin.indexes.planner import cost_model
from nearkin.prediction.aggregation import TIE_RULES
from nearkin.prediction.weights import WEIGHT_KERNELS
from tests import samples

distributed = pytest.importorskip("distributed", reason="needs the 'distributed' extra")

import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402

from nearkin.distributed import files  # noqa: E402

# With --dist loadgroup, one pytest-xdist worker runs the whole group, so only one cluster starts.
pytestmark = pytest.mark.xdist_group("cluster")

UNEVEN_CHUNKS = (0, 70, 1, 0, 2, 47)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    """Split even these few queries into several batches."""
    monkeypatch.setattr(cost_model, "MIN_DASK_TASK_NS", 0)


def to_dask_array(array, row_counts=UNEVEN_CHUNKS):
    return da.from_array(array, (row_counts, *array.shape[1:]))


def assert_computes_to(lazy, expected):
    if not isinstance(expected, tuple | list):
        lazy, expected = [lazy], [expected]
    for lazy_array, actual, expected_array in zip(lazy, dask.compute(*lazy), expected, strict=True):
        assert lazy_array.dtype == expected_array.dtype
        assert lazy_array.shape[1:] == expected_array.shape[1:]
        np.testing.assert_array_equal(actual, expected_array, strict=True)


def fit_both(name, X, *targets, n_shards=3, **parameters):
    """Fit the same model on the cluster and on one machine."""
    remote = getattr(nk.distributed, name)(**parameters)
    remote.fit(
        to_dask_array(X),
        *(to_dask_array(values, (60, 60)) for values in targets),
        n_shards=n_shards,
    )
    return remote, getattr(nk, name)(**parameters).fit(X, *targets)


@pytest.fixture
def tied_data(rng):
    """Rows and queries on a small grid, so that nearly every distance ties."""
    return rng.integers(4, size=(120, 3)).astype(float), rng.integers(4, size=(150, 3)) / 1


@pytest.mark.parametrize("n_shards", [None, 2, 40])
def test_kneighbors_matches_single_machine(client, tied_data, n_shards):
    X, Q = tied_data
    remote, local = fit_both("NearestNeighbors", X, n_shards=n_shards, n_neighbors=7)
    distances, ids = remote.kneighbors(to_dask_array(Q, (0, 149, 1)))
    assert ids.chunks == ((0, 149, 1), (7,))
    assert_computes_to((distances, ids), local.kneighbors(Q))
    true_results = np.sqrt(((Q[:, None] - X) ** 2).sum(axis=2))
    assert_computes_to(ids, np.argsort(true_results, axis=1, kind="stable")[:, :7])
    assert_computes_to(remote.kneighbors(Q[:3], 120), local.kneighbors(Q[:3], 120))


@pytest.mark.parametrize("n_shards", [1, 4])
def test_self_join_radius_and_filters_match_single_machine(client, tied_data, rng, n_shards):
    X, Q = tied_data
    remote, local = fit_both("NearestNeighbors", X, n_shards=n_shards)
    assert_computes_to(remote.kneighbors(), local.kneighbors())
    assert_computes_to(remote.kneighbors(None, 119), local.kneighbors(None, 119))
    mask = np.arange(120) > 40
    groups = rng.choice(list("abc"), 120)
    query_groups = np.repeat(["a", "z"], 75)
    assert_computes_to(
        remote.kneighbors(groups=to_dask_array(groups)), local.kneighbors(groups=groups)
    )
    assert_computes_to(
        remote.kneighbors(
            to_dask_array(Q, (50, 0, 100)), mask=mask, groups=groups, query_groups=query_groups
        ),
        local.kneighbors(Q, mask=mask, groups=groups, query_groups=query_groups),
    )
    for queries in (Q, None):
        actual = dask.compute(*remote.radius_neighbors(queries, 1.0))
        for lists, expected_array in zip(actual, local.radius_neighbors(queries, 1.0), strict=True):
            assert list(map(list, lists)) == list(map(list, expected_array))


def test_weight_kernels_and_tie_rules_match_single_machine(client, tied_data, rng):
    X, Q = tied_data
    y = rng.choice(["a", "b", "c"], 120)
    weights = rng.integers(3, size=120) / 3
    y[-1] = "z"  # a class in only one shard
    weights[:40] = 0  # a shard without weight
    models = fit_both("KNeighborsClassifier", X, y, weights, n_neighbors=6)
    assert list(models[0].classes_) == ["a", "b", "c", "z"]
    kernels = [*WEIGHT_KERNELS, lambda distances: 1 / (1 + distances)]
    settings = [{"weights": "uniform", "tied_votes": rule, "random_state": 3} for rule in TIE_RULES]
    settings += [{"weights": kernel} for kernel in kernels] + [
        {"weights": "gaussian", "bandwidth": 2}
    ]
    lazy = []
    expected = []
    for tied_rows in ("lowest", "share"):
        for setting in settings:
            for model, results in zip(models, (lazy, expected), strict=True):
                model.set_params(**{"bandwidth": None, "tied_rows": tied_rows, **setting})
                method = model.predict if "tied_votes" in setting else model.predict_proba
                results.append(method(Q[:60]))
    assert_computes_to(lazy, expected)


@pytest.mark.parametrize("class_weight", [None, "balanced", [{0: 0, 1: 2.5}, {2: 0.1}]])
def test_class_weight_with_multiple_outputs_matches_single_machine(
    client, tied_data, rng, class_weight
):
    X, Q = tied_data
    y = np.sort(rng.choice(3, (120, 2), p=[0.6, 0.3, 0.1]), axis=0)
    remote, local = fit_both(
        "KNeighborsClassifier", X, y, n_neighbors=4, class_weight=class_weight, tied_votes="random"
    )
    assert_computes_to(remote.predict(to_dask_array(Q, (0, 150))), local.predict(Q))
    assert_computes_to(remote.predict_proba(None), local.predict_proba(None))


@pytest.mark.parametrize(
    ("aggregate", "shape", "n_shards"), [("mean", (), 1), ("median", (2,), 3), ("linear", (1,), 3)]
)
def test_regressor_matches_single_machine(client, tied_data, rng, aggregate, shape, n_shards):
    X, Q = tied_data
    y = rng.random((120, *shape), np.float32)
    weights = rng.random(120)
    remote, local = fit_both(
        "KNeighborsRegressor", X, y, weights, aggregate=aggregate, n_shards=n_shards
    )
    assert_computes_to(remote.predict(to_dask_array(Q, (0, 150))), local.predict(Q))
    for model in (remote, local):
        model.set_params(weights="tricube", tied_rows="share")
    assert_computes_to(remote.predict(None), local.predict(None))
    score = remote.score(to_dask_array(X), y, weights)
    assert score == pytest.approx(local.score(X, y, weights), rel=1e-5)


@pytest.mark.parametrize(
    "parameters",
    [
        {"metric": "cosine"},
        {"metric": "gower"},
        {"metric": "mahalanobis"},
        {"metric": "seuclidean"},
        {"metric": "mahalanobis", "metric_params": {"V": np.eye(5) + 0.3}},
        {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 6)}},
        {"p": 1, "algorithm": "kd_tree"},
    ],
    ids=str,
)
def test_metrics_are_shared_by_all_shards(client, rng, parameters):
    X, Q = samples.generate_rows_and_queries("sorted", rng, 120, 5)
    remote, local = fit_both("NearestNeighbors", X, **parameters)
    assert_computes_to(remote.kneighbors(Q), local.kneighbors(Q))


@pytest.mark.parametrize(
    ("algorithm", "n_shards", "index_name"),
    [("auto", 2, "LazyHNSW"), ("hnsw", 1, "HNSW"), ("ivfpq", 2, "IVFPQ"), ("lsh", 2, "LSH")],
)
def test_approximate_shards_reach_recall(client, rng, algorithm, n_shards, index_name):
    X, Q = samples.generate_rows_and_queries("low_rank", rng, 3000, 16, 200)
    model = nk.distributed.NearestNeighbors(algorithm=algorithm, recall=0.9)
    ids = model.fit(to_dask_array(X, (1000, 2000)), n_shards=n_shards).kneighbors(Q)[1].compute()
    true_results = nk.BruteForce(X).query(Q, 5)[1]
    assert (ids[:, :, None] == true_results[:, None]).any(axis=2).mean() > 0.85
    name = client.submit(lambda shard: type(shard.index).__name__, model.index_.shards[-1])
    assert name.result() == index_name
    tiny_result = model.fit(X[:9], n_shards=4).kneighbors()  # shards smaller than k
    assert_computes_to(tiny_result, nk.NearestNeighbors().fit(X[:9]).kneighbors())


def test_datetime_queries_are_converted_to_stored_unit(client):
    days = np.arange(120).astype("datetime64[D]")[:, None]
    model = nk.distributed.NearestNeighbors(n_neighbors=1).fit(to_dask_array(days), n_shards=2)
    ids = model.kneighbors(days[[7, 100]].astype("datetime64[h]"), return_distance=False)
    assert ids.compute().tolist() == [[7], [100]]


def test_sparse_blocks_match_single_machine(client, rng):
    X, Q = samples.generate_rows_and_queries("mostly_zero", rng, 120, 9)
    remote = nk.distributed.NearestNeighbors().fit(
        to_dask_array(X, (50, 70)).map_blocks(sparse.csr_array), n_shards=3
    )
    local = nk.NearestNeighbors().fit(sparse.csr_array(X))
    assert_computes_to(remote.kneighbors(sparse.csr_array(Q)), local.kneighbors(Q))
    assert_computes_to(remote.kneighbors(), local.kneighbors())


def test_frame_predictions_align_with_partitions(client, tied_data, rng):
    table = pd.DataFrame(tied_data[0], columns=list("abc")).assign(
        label=rng.choice(["x", "y"], 120)
    )
    frame = dd.from_pandas(table, npartitions=4).loc[lambda part: part.index % 60 >= 30]
    table = table[table.index % 60 >= 30]
    features = list("abc")
    remote = nk.distributed.KNeighborsClassifier().fit(frame[features], frame.label, n_shards=2)
    local = nk.KNeighborsClassifier().fit(table[features], table.label)
    assert list(remote.feature_names_in_) == features
    labeled = frame.assign(prediction=remote.predict(frame[features])).compute()
    assert list(labeled.prediction) == list(local.predict(table[features]))
    assert remote.score(frame[features], frame.label) == local.score(table[features], table.label)
    with pytest.raises(ValueError, match="feature names"):
        remote.predict(frame[list("cba")])


def test_fit_pairs_targets_with_shuffled_rows(client, rng):
    table = pd.DataFrame({"x": np.arange(400.0), "key": rng.integers(9, size=400)})
    frame = dd.from_pandas(table.assign(y=table.x * 2), npartitions=8).shuffle("key")
    model = nk.distributed.KNeighborsRegressor(1).fit(frame[["x"]], frame.y, n_shards=2)
    assert_computes_to(model.predict(table[["x"]]), np.arange(400.0) * 2)
    assert model.score(frame[["x"]], frame.y) == 1


@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.sort_values("key"),
        lambda frame: frame.shuffle("key", shuffle_method="tasks"),
        lambda frame: frame.merge(frame[["key"]], on="key", broadcast=False),
        lambda frame: frame.merge(frame[["key"]], on="key", broadcast=True),
    ],
)
def test_order_dependent_calls_reject_shuffled_frame(client, rng, reorder):
    table = pd.DataFrame({"x": np.arange(40.0), "key": rng.integers(9, size=40)})
    frame = reorder(dd.from_pandas(table, npartitions=2))
    model = nk.distributed.KNeighborsRegressor(1).fit(frame[["x"]], frame.x)
    for action in (
        lambda: model.predict(frame[["x"]]),
        lambda: model.predict(None),
        lambda: model.kneighbors(table[["x"]]),
        lambda: model.fit(frame[["x"]], table.x),
        lambda: nk.distributed.NearestNeighbors().fit(frame),
    ):
        with pytest.raises(ValueError, match=r"shuffle, sort or join.*persist"):
            action()
    frame = frame.persist()
    model.fit(frame[["x"]].to_dask_array(), frame.x.to_dask_array()).fit(frame[["x"]], frame.x)
    labeled = frame.assign(prediction=model.predict(frame[["x"]])).compute()
    assert list(labeled.prediction) == list(labeled.x)


def test_kneighbors_raises_after_client_closes(client, tied_data):
    with (
        distributed.Client(client.scheduler.address, set_as_default=False) as other_client,
        other_client.as_current(),
    ):
        model = nk.distributed.NearestNeighbors().fit(tied_data[0])
    with pytest.raises(RuntimeError, match="closed or restarted"):
        model.kneighbors(tied_data[1])


def test_parquet_predictions_align_with_partitions(client, rng, tmp_path):
    table = pd.DataFrame(rng.random((120, 6)), columns=list("abcdef"))
    dd.from_pandas(table, npartitions=6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)  # Dask may join files, the more the fewer columns it reads
    remote = nk.distributed.KNeighborsRegressor().fit(frame[["a", "b"]], frame.b, n_shards=2)
    expected = nk.KNeighborsRegressor().fit(table[["a", "b"]], table.b).predict(table[["a", "b"]])
    labeled = frame.assign(prediction=remote.predict(frame[["a", "b"]]))
    assert list(labeled.compute().prediction) == list(expected)


def get_shard_workers(client, model):
    workers_by_key = client.who_has(model.index_.shards)
    return [sorted(workers_by_key[shard.key]) for shard in model.index_.shards]


def test_searches_run_on_worker_that_holds_shard(client, rng):
    def slow_metric(a, b):  # the other worker is idle, so it would steal tasks
        time.sleep(0.02 * (b[0] < 0))
        return abs(a[0] - b[0])

    X = np.array([[-1.0], [1.0]])
    model = nk.distributed.NearestNeighbors(n_neighbors=1, metric=slow_metric)
    before = get_shard_workers(client, model.fit(X, n_shards=2))
    assert len(before[0]) == len(before[1]) == 1
    assert before[0] != before[1]
    with distributed.get_task_stream(client) as stream:
        dask.compute(*model.kneighbors(da.ones((40, 1), chunks=2)))
    searches = [task["worker"] for task in stream.data if "search" in str(task["key"])]
    assert searches.count(before[0][0]) == searches.count(before[1][0]) == 20
    assert get_shard_workers(client, model) == before


@pytest.mark.parametrize("is_reversed", [False, True])
def test_shards_are_built_where_their_rows_are(client, rng, is_reversed):
    workers = sorted(client.nthreads(), reverse=is_reversed)
    # Keys from a hash would equal the previous test's, whose release can still be pending.
    blocks = [client.scatter(rng.random((20, 2)), workers=worker, hash=False) for worker in workers]
    X = da.concatenate([da.from_delayed(block, (20, 2), float) for block in blocks])
    model = nk.distributed.NearestNeighbors().fit(X, n_shards=2)
    assert get_shard_workers(client, model) == [[worker] for worker in workers]


def test_single_shard_is_broadcast(client, tied_data):
    def slow_weights(distances):
        time.sleep(0.05)
        return np.ones_like(distances)

    model = nk.distributed.KNeighborsRegressor(weights=slow_weights).fit(
        to_dask_array(tied_data[0]), np.ones(120)
    )
    assert len(model.index_.shards) == 1
    with distributed.get_task_stream(client) as stream:
        assert model.predict(da.ones((2000, 3), chunks=(100, 3))).sum().compute() == 2000
    assert len({task["worker"] for task in stream.data if "search" in str(task["key"])}) == 2

    # Dask's memory manager drops idle replicas of other data, but not those of the model.
    other = client.scatter(np.zeros(3), broadcast=True)
    deadline = time.monotonic() + 30
    while len(client.who_has([other])[other.key]) > 1:
        assert time.monotonic() < deadline
        client.amm.run_once()
    assert len(get_shard_workers(client, model)[0]) == 2


def test_invalid_input_raises_and_keeps_fitted_state(client, tied_data):
    X, Q = tied_data
    searcher_class = nk.distributed.NearestNeighbors
    classifier_class = nk.distributed.KNeighborsClassifier
    with pytest.raises(NotFittedError):
        searcher_class().kneighbors(Q)
    model = searcher_class().fit(to_dask_array(X), n_shards=2)
    two_columns = da.from_delayed(dask.delayed(np.ones)((9, 2)), (9, 3), float)
    X_with_nan = X.copy()
    y = np.arange(120) % 2
    X_with_nan[100, 1] = np.nan
    for message, action in {
        r"same number of columns.*\(120, 3\).*\(9, 2\)": lambda: model.fit(
            da.vstack([X, two_columns])
        ),
        r"NaN in row 40, column 1.*from row 60": lambda: model.fit(
            to_dask_array(X_with_nan), n_shards=2
        ),
        r"NaN in row 27.*from query 73": lambda: model.kneighbors(to_dask_array(X_with_nan))[
            0
        ].compute(),
        "at least one row": lambda: model.fit(to_dask_array(X)[:0]),
        "two dimensions": lambda: model.fit(to_dask_array(y)),
        "n_shards": lambda: model.fit(X, n_shards=0),
        "expecting 3 features": lambda: model.kneighbors(to_dask_array(X[:, :2])),
        "n_samples_fit = 120": lambda: model.kneighbors(Q, 121),
        "mask needs one entry": lambda: model.kneighbors(Q, mask=np.ones(5, bool)),
        "pass groups": lambda: model.kneighbors(Q, groups=y),
        "has only 1": lambda: model.kneighbors(Q, mask=np.arange(120) == 0)[0].compute(),
        "NaN in row 100": lambda: searcher_class(metric="mahalanobis").fit(
            to_dask_array(X_with_nan)
        ),
        "Precomputed": lambda: searcher_class(metric="precomputed").fit(X),
        "y needs one entry": lambda: classifier_class().fit(to_dask_array(X), y[1:]),
        "requires y": lambda: classifier_class().fit(X, None),
        "non-zero": lambda: classifier_class().fit(X, y, y * 0),
        "cannot be combined": lambda: classifier_class(class_weight="balanced").fit(X, y, y),
    }.items():
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(NotImplementedError, match="stay on the cluster"):
        model.kneighbors_graph(Q)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    assert_computes_to(
        model.kneighbors(Q), nk.NearestNeighbors().fit(X).kneighbors(Q)
    )  # state unchanged
    assert clone(model).get_params() == nk.NearestNeighbors().get_params()


def test_nearest_in_files_matches_brute_force(client, tied_data, tmp_path):
    def read(path):
        table = pl.read_parquet(path)
        return table.drop("name").to_numpy(), table.select("name")

    X, Q = tied_data
    table = pl.DataFrame(X).with_columns(name=pl.Series([f"row {row}" for row in range(120)]))
    paths = [tmp_path / f"{file_index}.parquet" for file_index in range(4)]
    for path, part in zip(paths, (table[:3], table[:0], table[3:90], table[90:]), strict=True):
        part.write_parquet(path)
    options = {"scheduler": client.scheduler.address, "read": read, "n_shards": 3}
    index = nk.BruteForce(X)
    batches = [Q[:140], Q[140:141], Q[141:145], Q[145:]]
    for batch, matches in zip(
        batches, files.find_nearest_in_files(paths, batches, 4, **options), strict=True
    ):
        assert matches.neighbors.ids.tolist() == index.search(batch, 4).ids.tolist()
        assert matches.cells["name"].to_list() == [f"row {row}" for row in matches.neighbors.ids]
    for k in (0, 2):
        (matches,) = files.find_nearest_in_files(paths, None, k, radius=0.5, **options)
        expected = index.search(None, radius=0.5).head(k or 120)
        assert matches.neighbors.offsets.tolist() == expected.offsets.tolist()
        assert matches.cells["name"].to_list() == [f"row {row}" for row in expected.ids]
        assert matches.query_cells.equals(table.select("name"))
    table.drop("column_0").write_parquet(paths[2])
    with pytest.raises(
        ValueError, match=r"same number of columns.*2\.parquet has shape \(120, 2\)"
    ):
        next(files.find_nearest_in_files(paths, None, 1, **options))


def test_nearest_in_files_reports_unreachable_scheduler(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as reserved:  # bound but not listening, so it refuses connections
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"Cannot reach a Dask scheduler at '{address}'"):
            next(files.find_nearest_in_files([tmp_path], None, 1, scheduler=address, read=print))


def test_import_names_missing_extra():
    script = "import sys; sys.modules['dask'] = None; import nearkin.distributed"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the 'distributed' extra" in result.stderr


def test_search_recovers_from_worker_loss(client, tied_data, rng, tmp_path):
    def shuffle_rows(block):
        return np.random.default_rng().permutation(block)

    def exit_once(a, b):
        if a[0] == 99:
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os._exit(1)
        return np.abs(a - b).sum()

    X, Q = tied_data
    Q = Q[:40]
    y = rng.integers(3, size=120)
    Q[25, 0] = 99
    model = nk.distributed.KNeighborsClassifier(metric=exit_once)
    before = get_shard_workers(client, model.fit(to_dask_array(X), to_dask_array(y), n_shards=4))
    local = nk.KNeighborsClassifier(metric="manhattan").fit(X, y)
    irreproducible_rows = to_dask_array(X).map_blocks(lambda rows: rows + time.time() % 1)
    irreproducible_model = nk.distributed.NearestNeighbors().fit(irreproducible_rows, n_shards=2)
    # A one-hot matrix has the same `data` in any row order.
    one_hot = (
        to_dask_array(np.eye(120), (60, 60)).map_blocks(shuffle_rows).map_blocks(sparse.csr_array)
    )
    sparse_model = nk.distributed.NearestNeighbors().fit(one_hot, n_shards=2)
    shuffled_y = to_dask_array(np.arange(120), (60, 60)).map_blocks(shuffle_rows)
    classifier = nk.distributed.KNeighborsClassifier().fit(X, shuffled_y % 3, n_shards=2)
    regressor = nk.distributed.KNeighborsRegressor().fit(X, shuffled_y + 0.5, n_shards=2)
    weighted = nk.distributed.KNeighborsRegressor().fit(X, y, shuffled_y + 1, n_shards=2)
    queries = to_dask_array(Q, (10,) * 4)
    assert_computes_to(
        [model.predict_proba(queries), *model.kneighbors(queries)],
        [local.predict_proba(Q), *local.kneighbors(Q)],
    )
    assert (tmp_path / "died").exists()
    assert get_shard_workers(client, model) != before
    for result in (
        irreproducible_model.kneighbors(Q)[0],
        sparse_model.kneighbors(sparse.eye_array(120, format="csr"))[1],
        classifier.predict(Q),
        regressor.predict(Q),
        weighted.predict(Q),
    ):
        with pytest.raises(RuntimeError, match="X gave other rows"):
            result.compute()
