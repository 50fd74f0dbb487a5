"""Programs written for sklearn.neighbors run unchanged."""

import inspect
import warnings

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn import cluster, datasets, ensemble, manifold, neighbors
from sklearn.exceptions import NotFittedError
from sklearn.metrics import DistanceMetric, pairwise_distances
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

import nearkin as nk

PREDICTORS = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
]
ESTIMATORS = [
    *PREDICTORS,
    "NearestNeighbors",
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
]
BOOLEAN_METRICS = {
    "dice",
    "jaccard",
    "rogerstanimoto",
    "russellrao",
    "sokalmichener",
    "sokalsneath",
    "yule",
}


def call_both(name, *arguments, **parameters):
    return [getattr(module, name)(*arguments, **parameters) for module in (nk, neighbors)]


def get_expected_failures(estimator):
    checks = [
        f"check_sample_weight_equivalence_on_{variant}_data" for variant in ("dense", "sparse")
    ]
    if isinstance(estimator, nk.RadiusNeighborsRegressor | nk.KernelDensity):
        return {}
    if isinstance(estimator, nk.RadiusNeighborsClassifier):
        reason = "its rows lie farther apart than the radius"
        checks += ["check_class_weight_classifiers", "check_classifiers_one_label_sample_weights"]
        return dict.fromkeys(checks, reason)
    if isinstance(estimator, nk.KNeighborsClassifierCV):
        return {"check_class_weight_classifiers": "accuracy picks k = 1, where weights do nothing"}
    if isinstance(estimator, nk.KNeighborsRegressorCV):
        return {}
    reason = "a weight multiplies a vote, and a repeated row would be several of the k neighbors"
    return dict.fromkeys(checks, reason)


class WeightedFitMixin:
    """Declares `sample_weight`, without which `check_estimator` skips its checks of weights."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, sample_weight)


WEIGHTED_PREDICTORS = [
    type(f"Weighted{name}", (WeightedFitMixin, getattr(nk, name)), {}) for name in PREDICTORS
]


@pytest.mark.parametrize("estimator_class", WEIGHTED_PREDICTORS)
def test_sample_weight_passes_estimator_checks(estimator_class):
    expected_failures = get_expected_failures(estimator_class())
    checks = [
        (estimator, check)
        for estimator, check in estimator_checks_generator(estimator_class())
        if "sample_weight" in check.func.__name__ and check.func.__name__ not in expected_failures
    ]
    assert len(checks) >= 4
    for estimator, check in checks:
        with warnings.catch_warnings(action="default"):
            check(estimator)


@parametrize_with_checks(
    [
        *(getattr(nk, name)() for name in ESTIMATORS),
        nk.KNeighborsClassifierCV([1, 3, 5], cv=2),
        nk.KNeighborsRegressorCV([1, 3, 5], cv=2),
        nk.DANNClassifier(),
        nk.KernelDensity(),
        nk.AutoKNNClassifier(),
        nk.AutoKNNRegressor(),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_check_estimator(estimator, check):
    with warnings.catch_warnings(action="default"):
        check(estimator)


@pytest.mark.parametrize(
    "name", [*ESTIMATORS, "KernelDensity", "kneighbors_graph", "radius_neighbors_graph"]
)
def test_parameters_defaults_and_methods_match(name):
    actual, expected = getattr(nk, name), getattr(neighbors, name)
    signatures = [
        [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
        ]
        for function in (actual, expected)
    ]
    assert signatures[0][: len(signatures[1])] == signatures[1]
    assert {member for member in dir(expected) if member[0] != "_"} <= set(dir(actual))
    if name in ESTIMATORS:
        for metric in ("minkowski", "precomputed", "nan_euclidean"):
            assert get_tags(actual(metric=metric)) == get_tags(expected(metric=metric))


@pytest.mark.parametrize(
    "load_dataset",
    [datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits],
)
@pytest.mark.parametrize(
    "weights", ["uniform", "distance", lambda distances: np.exp(-distances / 50)]
)
def test_classifier_matches_on_real_datasets(load_dataset, weights):
    X, queries, y, _ = train_test_split(*load_dataset(return_X_y=True), random_state=0)
    actual, expected = (
        model.fit(X, y) for model in call_both("KNeighborsClassifier", weights=weights)
    )
    distances = actual.kneighbors(queries, 6)[0]
    np.testing.assert_allclose(distances, expected.kneighbors(queries, 6)[0], atol=1e-6)
    untied = queries[distances[:, 5] > distances[:, 4] + 1e-9]  # scikit-learn's ties are arbitrary
    np.testing.assert_array_equal(actual.predict(untied), expected.predict(untied))
    np.testing.assert_allclose(
        actual.predict_proba(untied), expected.predict_proba(untied), atol=1e-6
    )


def test_iris_accuracy_matches_published_value():
    scores = cross_val_score(nk.KNeighborsClassifier(), *datasets.load_iris(return_X_y=True))
    assert scores.mean() == pytest.approx(0.97, abs=0.005)


@pytest.mark.parametrize(
    "metric", sorted(set().union(*neighbors.VALID_METRICS.values()) - {"precomputed"})
)
def test_distances_match_for_every_metric_name(rng, metric):
    values = rng.random((140, 2 if metric == "haversine" else 12))
    values = values < 0.5 if metric in BOOLEAN_METRICS | {"hamming"} else values
    parameters = {
        "seuclidean": {"V": rng.random(12)},
        "mahalanobis": {"VI": np.eye(12) + 0.2},
        "pyfunc": {"func": lambda a, b: abs(a - b).max()},
    }
    algorithm = "ball_tree" if metric in ("p", "infinity", "pyfunc", "sokalmichener") else "brute"
    models = call_both(
        "NearestNeighbors", metric=metric, metric_params=parameters.get(metric), algorithm=algorithm
    )
    actual, expected = (model.fit(values[:120]).kneighbors(values[120:])[0] for model in models)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("manhattan", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 3, "w": np.arange(1.0, 4)}),
        ("seuclidean", {"V": np.arange(1.0, 4)}),
        ("mahalanobis", {"VI": np.eye(3) + 1}),
    ],
)
def test_fit_accepts_distance_metric_objects(rng, name, parameters):
    X, y, metric = (
        rng.random((40, 3)),
        rng.random(40),
        DistanceMetric.get_metric(name, **parameters),
    )
    distances = nk.KNeighborsRegressor(metric=metric).fit(X, y).kneighbors(X)[0]
    np.testing.assert_allclose(distances, np.sort(metric.pairwise(X))[:, :5], atol=1e-12)


@pytest.mark.parametrize("name", PREDICTORS)
@pytest.mark.parametrize("weights", [None, "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_predictions_shapes_and_attributes_match(rng, name, weights, outputs):
    X, y = rng.random((80, 3)), rng.choice(["b", "a", "c"], (80, *outputs))
    y = y if "Classifier" in name else rng.random(y.shape).astype(np.float32)
    models = [
        model.fit(X, y)
        for model in call_both(name, 0.6 if "Radius" in name else 4, weights=weights, p=1.5)
    ]
    for queries in (rng.random((25, 3)), None):
        actual, expected = (model.predict(queries) for model in models)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if "Classifier" in name:
            np.testing.assert_array_equal(actual, expected)
            actual, expected = (model.predict_proba(queries) for model in models)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    for attribute in (name for name in vars(models[1]) if name.endswith("_")):
        np.testing.assert_equal(*(getattr(model, attribute) for model in models))


@pytest.mark.parametrize(
    "labels",
    [
        [True, False],
        [2.0, -1.0],
        [10**12, 7],
        ["é", "e"],
        np.array([3, 1], object),
        np.array(["2024", "2021"], "M8[Y]"),
    ],
    ids=str,
)
def test_predict_preserves_label_type(labels):
    assert (
        nk.KNeighborsClassifier(1).fit([[0], [1]], labels).predict([[0], [1]]).tolist()
        == np.asarray(labels).tolist()
    )


@pytest.mark.parametrize("label", ["most_frequent", 1, -1])
def test_outlier_labels_and_warnings_match(label):
    models = [
        model.fit([[0], [0.5], [3]], [0, 0, 1])
        for model in call_both("RadiusNeighborsClassifier", outlier_label=label)
    ]
    for method in ("predict", "predict_proba"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            np.testing.assert_array_equal(*(getattr(model, method)([[9], [3]]) for model in models))
        assert len(caught) == 2 * (label == -1)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_data_frame_columns_are_recorded_and_checked(rng, frame):
    table = frame(
        {
            "a": rng.random(30),
            "b": rng.integers(0, 9, 30),
            "c": rng.random(30) < 0.5,
            "y": ["u", "v"] * 15,
        }
    )
    X = table[["a", "b", "c"]]
    actual, expected = (model.fit(X, table["y"]) for model in call_both("KNeighborsClassifier"))
    assert actual.feature_names_in_.tolist() == ["a", "b", "c"]
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))
    with pytest.raises(ValueError, match="feature names"):
        actual.predict(table[["b", "a", "c"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        actual.predict(np.zeros((1, 3)))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("metric", ["cosine", "manhattan", lambda a, b: abs(a - b).sum()])
def test_neighbors_match_for_every_sparse_format(rng, layout, metric):
    matrix = sparse.random_array((16, 30), density=0.4, rng=rng).asformat(layout)
    actual, expected = (model.fit(matrix) for model in call_both("NearestNeighbors", metric=metric))
    np.testing.assert_allclose(actual.kneighbors(), expected.kneighbors(), atol=1e-12)
    np.testing.assert_allclose(actual.kneighbors(matrix), expected.kneighbors(matrix), atol=1e-12)


def test_sparse_and_dense_mix_and_trees_fall_back(rng):
    X = rng.random((30, 4))
    expected = nk.NearestNeighbors().fit(X).kneighbors(X)
    with pytest.warns(UserWarning, match="using brute force"):
        model = nk.NearestNeighbors(algorithm="kd_tree").fit(sparse.csr_matrix(X))
    np.testing.assert_allclose(model.kneighbors(X), expected)
    np.testing.assert_array_equal(
        nk.NearestNeighbors().fit(X).kneighbors(sparse.csr_matrix(X)), expected
    )


@pytest.mark.parametrize("as_graph", [False, True])
def test_precomputed_distances_match(rng, as_graph):
    X, y = rng.random((60, 3)), rng.integers(3, size=60)
    table = (
        neighbors.KNeighborsTransformer(n_neighbors=40).fit_transform(X)
        if as_graph
        else pairwise_distances(X)
    )
    actual, expected = (
        model.fit(table)
        for model in call_both("NearestNeighbors", metric="precomputed", radius=0.3)
    )
    for queries in (None, table[:7]):
        np.testing.assert_array_equal(actual.kneighbors(queries), expected.kneighbors(queries))
        assert (
            actual.radius_neighbors_graph(queries) != expected.radius_neighbors_graph(queries)
        ).nnz == 0
    scores = cross_val_score(nk.KNeighborsClassifier(metric="precomputed"), table, y)
    np.testing.assert_array_equal(scores, cross_val_score(nk.KNeighborsClassifier(), X, y))


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [True, False, "auto"])
@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
def test_graphs_match(rng, mode, include_self, interface):
    X = rng.random((70, 3))
    with sklearn.config_context(sparse_interface=interface):
        pairs = [
            call_both(name, X, size, mode=mode, include_self=include_self, p=1)
            for name, size in (("kneighbors_graph", 4), ("radius_neighbors_graph", 0.4))
        ]
        pairs += [
            [model.fit_transform(X) for model in call_both(name, mode=mode)]
            for name in ESTIMATORS[-2:]
        ]
    for actual, expected in pairs:
        assert (type(actual), actual.nnz, actual.dtype) == (
            type(expected),
            expected.nnz,
            expected.dtype,
        )
        np.testing.assert_allclose(actual.toarray(), expected.toarray())


@pytest.mark.parametrize(
    ("transformer", "parameters", "consumer"),
    [
        ("RadiusNeighborsTransformer", {"radius": 0.9}, cluster.DBSCAN(0.9, metric="precomputed")),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 20},
            manifold.TSNE(
                perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0
            ),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 10},
            manifold.Isomap(n_neighbors=10, metric="precomputed"),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 10},
            cluster.SpectralClustering(2, affinity="precomputed_nearest_neighbors", random_state=0),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 20},
            neighbors.LocalOutlierFactor(metric="precomputed"),
        ),
    ],
)
def test_sklearn_estimators_accept_graphs(rng, transformer, parameters, consumer):
    X, method = (
        rng.standard_normal((80, 3)),
        "fit_predict" if hasattr(consumer, "fit_predict") else "fit_transform",
    )
    with warnings.catch_warnings(action="error"):
        actual = getattr(make_pipeline(call_both(transformer, **parameters)[0], consumer), method)(
            X
        )
    expected = getattr(make_pipeline(call_both(transformer, **parameters)[1], consumer), method)(X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_grid_search_matches_and_loads_memory_mapped(tmp_path):
    X, y = datasets.load_wine(return_X_y=True)
    grid = {"kneighborsclassifier__n_neighbors": [1, 5, 9], "kneighborsclassifier__p": [1, 2]}
    actual, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid).fit(X, y)
        for model in call_both("KNeighborsClassifier")
    )
    np.testing.assert_array_equal(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"]
    )
    joblib.dump(actual, tmp_path / "model")
    np.testing.assert_array_equal(
        joblib.load(tmp_path / "model", mmap_mode="r").predict(X), expected.predict(X)
    )


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda module, X: module.KNeighborsClassifier().predict(X),
        lambda module, X: module.NearestNeighbors(n_neighbors=0).fit(X),
        lambda module, X: module.NearestNeighbors(n_neighbors=2.5).fit(X),
        lambda module, X: module.NearestNeighbors(radius=-1).fit(X),
        lambda module, X: module.NearestNeighbors(leaf_size=0).fit(X),
        lambda module, X: module.NearestNeighbors(p=0).fit(X),
        lambda module, X: module.NearestNeighbors(metric="nope").fit(X),
        lambda module, X: module.NearestNeighbors(algorithm="nope").fit(X),
        lambda module, X: module.NearestNeighbors(metric="precomputed").fit(X),
        lambda module, X: module.NearestNeighbors(metric="precomputed").fit(-X @ X.T),
        lambda module, X: (
            module.NearestNeighbors(metric="precomputed")
            .fit(X @ X.T)
            .kneighbors(sparse.dok_array(X @ X.T))
        ),
        lambda module, X: module.NearestNeighbors(metric="haversine").fit(sparse.csr_array(X)),
        lambda module, X: module.NearestNeighbors().fit(X).kneighbors(X, 2.0),
        lambda module, X: module.NearestNeighbors().fit(X).kneighbors(None, 9),
        lambda module, X: module.NearestNeighbors().fit(X).kneighbors_graph(mode="nope"),
        lambda module, X: module.NearestNeighbors().fit(X).radius_neighbors(X, 1, False, True),
        lambda module, X: module.KNeighborsRegressor(weights="nope").fit(X, X[:, 0]),
        lambda module, X: (
            module.KNeighborsClassifier(weights=np.zeros_like).fit(X, [0, 1, 2] * 3).predict(X)
        ),
        lambda module, X: module.RadiusNeighborsClassifier().fit(X, [0, 1, 2] * 3).predict(X + 9),
        lambda module, X: module.RadiusNeighborsClassifier(outlier_label="a").fit(X, [0, 1, 2] * 3),
        lambda module, X: module.RadiusNeighborsClassifier(outlier_label=[0, 1]).fit(
            X, [0, 1, 2] * 3
        ),
        lambda module, X: module.kneighbors_graph(module.NearestNeighbors().fit(X), 2, p=1),
    ],
)
def test_error_types_match(rng, invalid_call):
    X = rng.random((9, 2))
    with pytest.raises((ValueError, TypeError)) as expected:
        invalid_call(neighbors, X)
    with pytest.raises((ValueError, TypeError)) as actual:
        invalid_call(nk, X)
    for variant in (ValueError, TypeError, NotFittedError):
        assert isinstance(actual.value, variant) >= isinstance(expected.value, variant)


def test_p_in_metric_params_overrides_with_warning():
    with pytest.warns(SyntaxWarning, match="metric_params"):
        assert (
            nk.NearestNeighbors(metric_params={"p": 1}).fit([[0]]).effective_metric_ == "manhattan"
        )


@pytest.mark.parametrize("name", PREDICTORS)
@pytest.mark.parametrize("is_routing", [False, True])
def test_bagging_matches(rng, name, is_routing):
    X = rng.random((200, 3))
    is_classifier = "Classifier" in name
    y = (X[:, 0] > rng.random(200)).astype(int) if is_classifier else rng.random(200)
    bagging_class = ensemble.BaggingClassifier if is_classifier else ensemble.BaggingRegressor
    method = "predict_proba" if is_classifier else "predict"
    with sklearn.config_context(enable_metadata_routing=is_routing):
        actual, expected = (
            bagging_class(model, max_samples=0.4, random_state=0).fit(X, y)
            for model in call_both(name)
        )
        np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X))
    assert {model.n_samples_fit_ for model in actual.estimators_} == {80}


@pytest.mark.parametrize("name", PREDICTORS)
@pytest.mark.parametrize("is_explicit", [False, True])
def test_routed_weights_reach_only_score_by_default(rng, name, is_explicit):
    X = rng.random((90, 2))
    y = (X[:, 0] > rng.random(90)).astype(float)
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            cross_validate(
                model.set_score_request(sample_weight=True) if is_explicit else model,
                X,
                y,
                params={"sample_weight": 1.0 + 3 * y},
            )["test_score"]
            for model in call_both(name)
        )
    np.testing.assert_allclose(actual, expected)


def test_routed_weights_reach_fit_on_request():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(nk.KNeighborsRegressor(2).set_fit_request(sample_weight=True))
        pipeline.fit([[0], [1]], [0, 4], sample_weight=[3, 1])
    assert pipeline.predict([[0]]).tolist() == [1]


@pytest.mark.parametrize("name", ESTIMATORS[-2:])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_transformer_lists_each_row_before_its_duplicates(rng, name, mode, metric):
    X = rng.permutation(np.repeat(rng.random((20, 3)), rng.integers(1, 9, 20), axis=0))
    graph = getattr(nk, name)(mode=mode, metric=metric).fit_transform(X)
    np.testing.assert_array_equal(graph.indices[graph.indptr[:-1]], np.arange(len(X)))
    row_indices = np.repeat(np.arange(len(X)), np.diff(graph.indptr))
    distances = pairwise_distances(X, metric=metric)[row_indices, graph.indices]
    assert len(set(zip(row_indices, graph.indices, strict=True))) == graph.nnz
    assert (np.diff(distances)[np.diff(row_indices) == 0] > -1e-7).all()
    np.testing.assert_allclose(graph.data, distances if mode == "distance" else 1, atol=1e-7)


def test_transform_of_training_rows_lists_each_row_first(rng):
    X = np.tile(rng.random((30, 3)), (3, 1))
    graph = nk.KNeighborsTransformer(n_neighbors=3).fit(X).transform(X)
    expected = [[0, 30, 60], [30, 0, 60], [60, 0, 30]]
    assert graph.indices.reshape(90, 4)[::30, :3].tolist() == expected


@pytest.mark.parametrize("name", PREDICTORS)
def test_infinite_weight_at_distance_zero_selects_exact_matches(rng, name):
    def invert_distances(distances):
        with np.errstate(divide="ignore"):
            return distances**-1.0

    X = rng.random((40, 2))
    y = rng.integers(3, size=40).astype(float)
    queries = np.vstack([X[:10], rng.random((10, 2))])
    actual = getattr(nk, name)(weights=invert_distances).fit(X, y)
    expected = getattr(neighbors, name)(weights="distance").fit(X, y)
    for method in {"predict", "predict_proba"} & set(dir(expected)):
        np.testing.assert_allclose(
            getattr(actual, method)(queries), getattr(expected, method)(queries)
        )


def test_every_public_name_exists():
    assert set(neighbors.__all__) <= set(nk.__all__)
    assert nk.NearestCentroid is neighbors.NearestCentroid
