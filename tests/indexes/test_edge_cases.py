"""Numerically difficult and invalid inputs to exact search."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import nearkin as nk
from tests import oracle

ALGORITHMS = ["auto", "brute", "kd_tree", "ball_tree"]
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def find_nearest(rows, queries, k=5, **parameters):
    return nk.NearestNeighbors(n_neighbors=k, **parameters).fit(rows).kneighbors(queries)


def assert_results_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@each_algorithm
def test_large_feature_offset_does_not_change_result(rng, algorithm):
    shifted = rng.standard_normal((600, 16))
    shifted[:, 0] = 1.7e9 + rng.uniform(0, 60, 600)
    centered = shifted - 1.7e9 * (np.arange(16) == 0)
    assert_results_equal(
        find_nearest(shifted[:300], shifted[300:], algorithm=algorithm),
        find_nearest(centered[:300], centered[300:]),
    )


def test_result_is_independent_of_batch_size_and_threads(rng):
    values = (1000 + 0.1 * rng.standard_normal((12_200, 32))).astype(np.float32)
    rows = values[:4000]
    queries = values[4000:]
    expected = find_nearest(rows, queries[:100], n_jobs=1)
    oracle.assert_true_neighbors(*expected, oracle.compute_distances(queries[:100], rows))
    assert_results_equal([array[:100] for array in find_nearest(rows, queries, n_jobs=3)], expected)
    model = nk.NearestNeighbors().fit(rows)
    single_results = [model.kneighbors(queries[row : row + 1]) for row in range(100)]
    assert_results_equal(map(np.concatenate, zip(*single_results, strict=True)), expected)


@each_algorithm
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis", "correlation"])
def test_stored_row_has_zero_self_distance(rng, algorithm, metric):
    rows = (50 + rng.standard_normal((500, 20))).astype(np.float32)
    model = nk.NearestNeighbors(radius=0, metric=metric, algorithm=algorithm).fit(rows)
    distances, ids = map(np.concatenate, model.radius_neighbors(rows))
    assert_results_equal((distances, ids), (np.zeros(500), np.arange(500)))


@each_algorithm
def test_cosine_is_accurate_and_scale_invariant(rng, algorithm):
    rows = (rng.standard_normal(40) + 3e-4 * rng.standard_normal((400, 40))).astype(np.float32)
    distances, ids = find_nearest(rows, rows[:50], metric="cosine", algorithm=algorithm)
    oracle.assert_true_neighbors(
        distances, ids, oracle.compute_distances(rows[:50], rows, "cosine"), rtol=1e-9
    )
    scaled = rows * rng.choice([1e-17, 1e20], (400, 1))
    np.testing.assert_array_equal(
        find_nearest(scaled, rows[:50], metric="cosine", algorithm=algorithm)[1], ids
    )


@each_algorithm
def test_cosine_distance_to_zero_row_is_one(algorithm):
    distances, ids = find_nearest(
        [[0, 0], [1, 0], [-1, 0]], [[2, 0], [0, 0]], 3, metric="cosine", algorithm=algorithm
    )
    assert_results_equal((distances, ids), ([[0, 1, 2], [1, 1, 1]], [[1, 0, 2], [0, 1, 2]]))


@each_algorithm
@pytest.mark.parametrize(
    ("p", "scale"), [(2, 1e160), (2, 1e-170), (100, 1e4), (100, 1e-3), (3, 1e160)]
)
def test_extreme_scale_does_not_change_neighbors(rng, algorithm, p, scale):
    rows = rng.random((500, 6))
    queries = rng.random((200, 6))
    distances, ids = find_nearest(rows * scale, queries * scale, p=p, algorithm=algorithm)
    oracle.assert_true_neighbors(
        distances / scale, ids, oracle.compute_distances(queries, rows, "minkowski", p=p)
    )


@each_algorithm
def test_radius_equal_to_reported_distance_includes_neighbor(rng, algorithm):
    model = nk.NearestNeighbors(algorithm=algorithm).fit(rng.random((800, 7)))
    distances, ids = model.kneighbors(queries := rng.random((300, 7)))
    np.testing.assert_array_equal(
        np.stack(model.radius_neighbors(queries, distances[:, -1])[1]), ids
    )


def test_haversine_accepts_large_radius_and_rejects_degrees(rng):
    coordinates = rng.uniform(-1, 1, (300, 2)) * [np.pi / 2, np.pi]
    tree = nk.BallTree(coordinates, metric="haversine")
    assert (tree.query_radius(coordinates, 3.5, count_only=True) == 300).all()
    with pytest.raises(ValueError, match="radians"):
        nk.BallTree(np.degrees(coordinates), metric="haversine")
    with pytest.raises(ValueError, match=r"Row 1 .*radians"):
        tree.query([[0.1, 0.2], [48.9, 2.4]])


def compute_fourth_power_distance(a, b):
    return float(((a - b) ** 2).sum() ** 2)


@pytest.mark.parametrize(
    "parameters",
    [
        {"metric": "braycurtis"},
        {"metric": "braycurtis", "algorithm": "ball_tree"},
        {"p": 0.5},
        {"p": 0.5, "algorithm": "kd_tree"},
        {"metric": compute_fourth_power_distance},
    ],
)
def test_non_metrics_are_not_pruned_by_the_triangle_inequality(rng, parameters):
    rows = rng.standard_normal((600, 3))
    queries = rng.standard_normal((40, 3))
    if parameters.get("metric") is compute_fourth_power_distance:
        all_distances = oracle.compute_distances(queries, rows) ** 4
    elif "p" in parameters:
        all_distances = oracle.compute_distances(queries, rows, "minkowski", p=0.5)
    else:
        all_distances = oracle.compute_distances(queries, rows, "braycurtis")
    oracle.assert_true_neighbors(*find_nearest(rows, queries, **parameters), all_distances)


@pytest.mark.parametrize("metric", ["manhattan", lambda a, b: np.abs(a - b).sum()])
def test_uint8_differences_do_not_overflow(metric):
    rows = np.array([[3, 0], [250, 0], [9, 0]], np.uint8)
    assert_results_equal(
        find_nearest(rows, np.array([[5, 0]], np.uint8), 3, metric=metric),
        ([[2, 4, 245]], [[0, 2, 1]]),
    )


@pytest.mark.parametrize(
    "container", [np.array, list, pd.DataFrame, lambda rows: pl.DataFrame(rows, orient="row")]
)
def test_fit_rejects_integers_that_float64_rounds(container):
    other = 1 if container is np.array else 0.5
    with pytest.raises(ValueError, match=r"row 1, column 0.*precision"):
        nk.NearestNeighbors().fit(container([[17 * 10**17, other], [17 * 10**17 + 1, other]]))


def test_nat_is_read_as_nan():
    days = np.array([[0, 0], [9, 0], [2, 0]], "M8[D]")
    days[0, 1] = "NaT"
    assert_results_equal(
        find_nearest(days, days[2:], 3, metric="nan_euclidean"), ([[0, 8**0.5, 7]], [[2, 0, 1]])
    )
    with pytest.raises(ValueError, match="NaN in row 0, column 1"):
        find_nearest(days, days)


@each_algorithm
@pytest.mark.parametrize("leaf_size", [1, 5, 40])
def test_ties_are_ordered_by_id(rng, algorithm, leaf_size):
    rows = rng.permutation(np.indices((12, 12)).reshape(2, -1).T)
    queries = np.indices((11, 11)).reshape(2, -1).T + 0.5
    for k in (2, 3, 41):
        ids = find_nearest(rows, queries, k, algorithm=algorithm, leaf_size=leaf_size)[1]
        np.testing.assert_array_equal(
            ids, oracle.find_nearest_ids(oracle.compute_distances(queries, rows, "sqeuclidean"), k)
        )


@each_algorithm
def test_self_is_identified_by_id_among_duplicates(algorithm):
    rows = np.repeat([[0.0, 0], [5, 5]], 50, axis=0)
    row_ids = np.arange(100)
    model = nk.NearestNeighbors(n_neighbors=3, algorithm=algorithm).fit(rows)
    expected = [
        [other for other in range(row // 50 * 50, 100) if other != row][:3] for row in row_ids
    ]
    np.testing.assert_array_equal(model.kneighbors()[1], expected)
    assert (nk.kneighbors_graph(model, 3, include_self=True).diagonal() == 1).all()
    graph = nk.KNeighborsTransformer(n_neighbors=3, algorithm=algorithm).fit_transform(rows)
    assert (graph.indices.reshape(100, 4) == row_ids[:, None]).any(axis=1).all()


def test_radius_regressor_without_neighbors_predicts_nan():
    model = nk.RadiusNeighborsRegressor().fit([[0], [1]], np.array([3, 4]))
    with pytest.warns(UserWarning, match="no neighbors"):
        np.testing.assert_array_equal(model.predict([[0.5], [9]]), [3.5, np.nan])


@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
def test_row_without_shared_feature_is_not_a_neighbor(metric):
    rows = [[np.nan, 1], [4, np.nan], [6, 2]]
    query = [[5, np.nan]]
    model = nk.KNeighborsRegressor(3, metric=metric).fit(rows, [100, 1, 3])
    assert model.predict(query) == [2]
    with pytest.raises(ValueError, match="query 0 has only 2"):
        model.kneighbors(query)
    with pytest.raises(ValueError, match="shares no column"):
        model.predict([[np.nan, np.nan]])


def test_gower_excludes_mostly_missing_row(rng):
    rows = np.column_stack([np.zeros(200), rng.random((200, 5))])
    rows[0, 1:] = np.nan
    assert not (find_nearest(rows, rows[1:], metric="gower")[1] == 0).any()


def test_invalid_input_raises_and_leaves_model_unchanged(rng):
    rows = rng.random((30, 4))
    labels = np.arange(30) % 3
    model = nk.KNeighborsClassifier().fit(rows, labels)
    expected = model.predict(rows)
    rows_with_nan = rows.copy()
    rows_with_nan[12, 3] = np.nan
    rows_with_inf = rows.copy()
    rows_with_inf[4, 1] = np.inf
    for call, message in [
        (lambda: model.fit(rows_with_nan, labels), "NaN in row 12, column 3"),
        (lambda: model.predict(rows_with_inf), "infinity in row 4, column 1"),
        (lambda: model.predict(rows[:, :3]), "3 features.*4 features"),
        (lambda: model.fit(rows[:, :2], labels[:5]), r"\[30, 5\]"),
        (lambda: model.fit(rows[:, :2], labels + 0.5), "continuous"),
        (lambda: model.fit(rows[:0], labels[:0]), "0 sample"),
        (lambda: model.kneighbors(rows, 31), "n_neighbors = 31, n_samples_fit = 30"),
        (lambda: nk.KDTree(rows).query(rows, 31), "31.*30"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
        np.testing.assert_array_equal(model.predict(rows), expected)


@each_algorithm
def test_result_is_independent_of_dtype_and_memory_layout(rng, tmp_path, algorithm):
    rows = rng.integers(0, 200, (300, 9)).astype(np.float64)
    expected = find_nearest(rows, rows[:40])
    read_only = rows.copy()
    read_only.flags.writeable = False
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    strided = np.repeat(rows, 2, axis=1)[:, ::2]
    casts = (
        rows.astype(dtype)
        for dtype in (">f8", ">i4", "f4", "f2", "u1", "i8", np.longdouble, object)
    )
    for variant in (read_only, np.asfortranarray(rows), strided, mapped, rows.tolist(), *casts):
        assert_results_equal(find_nearest(variant, variant[:40], algorithm=algorithm), expected)
        assert_results_equal(find_nearest(rows, variant[:40], algorithm=algorithm), expected)


def test_fit_copies_its_input(rng):
    rows = rng.random((50, 3))
    y = rng.random(50)
    model = nk.KNeighborsRegressor().fit(rows, y)
    queries = rows.copy()
    expected = model.predict(queries)
    rows[:] = 0
    y[:] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(queries), expected)


def test_cosine_self_search_has_bounded_memory(rng):
    rows = rng.standard_normal((5000, 20))
    find_nearest(rows, None, metric="cosine")  # loads the kernels
    tracemalloc.start()
    find_nearest(rows, None, metric="cosine")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10e6


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_include_self_adds_row_that_is_not_its_own_neighbor(rng, container):
    rows = rng.integers(1, 9, (70, 3)).astype(float)
    all_distances = -rows @ rows.T
    graph = nk.kneighbors_graph(
        container(rows), 3, mode="distance", metric="inner_product", include_self=True
    )
    np.testing.assert_array_equal(graph.diagonal(), all_distances.diagonal())
    others = np.sort(np.where(np.eye(70), np.inf, all_distances))[:, :2]
    expected = np.sort(np.column_stack([others, all_distances.diagonal()]))
    np.testing.assert_array_equal(graph.data.reshape(70, 3), expected)

    rows[[0, 40]] = 0
    with_self, without_self = (
        nk.radius_neighbors_graph(
            container(rows), 0.01, metric="cosine", include_self=include_self
        ).toarray()
        for include_self in (True, False)
    )
    np.testing.assert_array_equal(with_self, without_self + np.eye(70))


@pytest.mark.parametrize("name", ["leaf_size", "n_jobs", "metric", "X"])
def test_metric_parameter_may_share_name_with_index_parameter(name):
    with pytest.raises(ValueError, match=f"takes no parameters, but got {name}"):
        nk.NearestNeighbors(metric="cosine", metric_params={name: 2}).fit(np.eye(3))
    model = nk.NearestNeighbors(metric=lambda a, b, **params: params[name], metric_params={name: 7})
    assert model.fit(np.eye(3)).kneighbors(n_neighbors=1)[0].tolist() == [[7]] * 3


@pytest.mark.parametrize(
    ("estimator_class", "name"),
    [
        (nk.KNeighborsRegressor, "aggregate"),
        (nk.RadiusNeighborsRegressor, "bandwidth"),
        (nk.KNeighborsClassifier, "tied_votes"),
        (nk.KNeighborsClassifier, "tied_rows"),
    ],
)
def test_predict_validates_parameters_set_after_fit(estimator_class, name):
    model = estimator_class().fit(np.eye(6), np.arange(6) % 2).set_params(**{name: "typo"})
    with pytest.raises(ValueError, match=name):
        model.predict(np.eye(6))


@pytest.mark.parametrize("dtype", ["string", object])
def test_missing_label_error_names_row(dtype):
    labels = pd.Series(["a", pd.NA, "b"], dtype=dtype)
    with pytest.raises(ValueError, match="missing label, in row 1"):
        nk.KNeighborsClassifier(1).fit(np.eye(3), labels)
