"""One search gives GridSearchCV's scores."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, metrics, neighbors, preprocessing
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.pipeline import Pipeline

import nearkin as nk
from nearkin.model_selection import scorers
from nearkin.prediction.weights import WEIGHT_KERNELS

GRID = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance"]}


def get_split_scores(search):
    return np.array(
        [search.cv_results_[f"split{split}_test_score"] for split in range(search.n_splits_)]
    )


def assert_matches_grid_search(
    task,
    X,
    y,
    grid,
    module=neighbors,
    fixed_parameters=None,
    fit_parameters=None,
    **search_parameters,
):
    grid = {"metric": ["euclidean"], **grid}
    actual = getattr(nk, f"KNeighbors{task}CV")(
        **grid, **search_parameters, **fixed_parameters or {}
    ).fit(X, y, **fit_parameters or {})
    expected = selection.GridSearchCV(
        getattr(module, f"KNeighbors{task}")(**fixed_parameters or {}), grid, **search_parameters
    ).fit(X, y, **fit_parameters or {})
    np.testing.assert_allclose(
        get_split_scores(actual), get_split_scores(expected), rtol=1e-9, atol=1e-12
    )
    assert [
        {**candidate, "scaling": None} for candidate in expected.cv_results_["params"]
    ] == actual.cv_results_["params"]
    assert set(expected.cv_results_) <= set(actual.cv_results_)
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    return actual


def generate_classification(classes):
    return datasets.make_classification(90, 6, n_informative=4, n_classes=classes, random_state=0)


@pytest.mark.parametrize(
    "scoring", [*scorers.create_classification_scorers(2), "matthews_corrcoef", "average_precision"]
)
def test_classification_scorers_match_grid_search(scoring):
    binary_only = scoring == "average_precision" or getattr(
        scorers.create_classification_scorers(2).get(scoring), "is_binary", False
    )
    for classes in (2,) if binary_only else (2, 3):
        assert_matches_grid_search(
            "Classifier", *generate_classification(classes), GRID, cv=3, scoring=scoring
        )


@pytest.mark.parametrize(
    "scoring", [None, *scorers.REGRESSION_SCORERS, "neg_median_absolute_error"]
)
def test_regression_scorers_match_grid_search(scoring):
    assert_matches_grid_search(
        "Regressor", *datasets.make_friedman1(80, random_state=0), GRID, cv=3, scoring=scoring
    )


@pytest.mark.parametrize(
    "cv",
    [
        selection.GroupKFold(3),
        selection.TimeSeriesSplit(3),
        selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
        selection.LeaveOneOut(),
    ],
)
def test_splitters_match_grid_search(cv):
    X, y = generate_classification(3)
    groups = {"groups": np.arange(45) % 7} if isinstance(cv, selection.GroupKFold) else {}
    assert_matches_grid_search(
        "Classifier",
        X[:45],
        np.array(list("cab"))[y[:45]],
        GRID | {"metric": ["manhattan", "cosine"]},
        cv=cv,
        fit_parameters=groups,
    )


def test_kernels_ties_and_weights_match_grid_search(rng):
    X, y = rng.integers(0, 3, (120, 4)), rng.integers(3, size=120)
    grid = {
        "n_neighbors": [2, 7],
        "weights": [*WEIGHT_KERNELS, lambda distances: 1 / (1 + distances)],
    }
    fixed_parameters = {"tied_rows": "share", "tied_votes": "nearest", "class_weight": "balanced"}
    assert_matches_grid_search(
        "Classifier",
        X,
        y,
        grid,
        nk,
        fixed_parameters,
        {"sample_weight": rng.integers(0, 3, 120)},
        cv=3,
    )
    assert_matches_grid_search(
        "Regressor", X, rng.random((120, 2)), GRID, nk, {"aggregate": "linear"}, cv=3
    )


@pytest.mark.parametrize("scoring", ["f1_macro", "neg_log_loss", "neg_mean_absolute_error"])
def test_cumulative_votes_break_ties_as_separate_fits(rng, scoring):
    X, y = rng.integers(0, 3, (90, 3)), rng.integers(4, size=90)
    grid = {"n_neighbors": [6, 1, 2], "weights": ["uniform", "distance_squared", "rank"]}
    task = "Regressor" if "error" in scoring else "Classifier"
    weights = rng.integers(0, 3, 90)
    assert_matches_grid_search(
        task, X, y, grid, nk, fit_parameters={"sample_weight": weights}, cv=2, scoring=scoring
    )


def test_cumulative_votes_fall_back_on_overflow(rng):
    X, y = rng.random((70, 2)), np.full(70, 2.0**1020)
    search = nk.KNeighborsRegressorCV(
        [1, 32], weights="uniform", cv=2, scoring="neg_mean_absolute_error"
    )
    assert not get_split_scores(search.fit(X, y)).any()


@pytest.mark.parametrize("search", [{"recall": 0.99}, {"algorithm": "hnsw"}])
def test_approximate_search_accepts_default_grid(rng, search):
    X = rng.standard_t(1, (90, 8))  # heavy tails, which favor Manhattan distance
    y = np.sign(X).sum(axis=1)
    exact, approximate = (
        nk.KNeighborsRegressorCV(cv=2, **options).fit(X, y) for options in ({}, search)
    )
    assert approximate.best_params_ == exact.best_params_
    assert approximate.best_params_["metric"] == "manhattan"
    np.testing.assert_array_equal(approximate.predict(X + 0.1), exact.predict(X + 0.1))


def test_scorer_can_predict_other_rows():
    assert_matches_grid_search(
        "Classifier",
        *generate_classification(2),
        GRID,
        cv=3,
        scoring=lambda model, X, y: model.score(X[::2] + 0.3, y[::2]),
    )


def test_scorer_can_clone_model_and_read_its_parameters():
    def score_refitted(model, X, y):
        return clone(model).fit(X[::2], y[::2]).score(X, y) / model.n_neighbors

    assert_matches_grid_search(
        "Classifier", *generate_classification(2), GRID, cv=3, scoring=score_refitted
    )


def test_leave_one_out_scorer_gets_held_out_predictions():
    X, y = generate_classification(2)
    search = nk.KNeighborsClassifierCV(
        [1],
        weights="uniform",
        metric="euclidean",
        cv="loo",
        scoring=lambda model, X, y: model.score(X, y),
    )
    expected = (neighbors.KNeighborsClassifier(1).fit(X, y).predict(None) == y).mean()
    assert search.fit(X, y).best_score_ == expected < 1


def test_grid_with_recall_accepts_manhattan_alias():
    search = nk.KNeighborsClassifierCV([3], metric="cityblock", recall=0.9, algorithm="hnsw", cv=2)
    assert search.fit(*generate_classification(2)).best_estimator_.algorithm == "auto"


def test_scalings_are_fitted_inside_each_fold():
    X, y = datasets.load_wine(return_X_y=True)
    actual = nk.KNeighborsClassifierCV(
        [3],
        weights="distance",
        metric="euclidean",
        scaling=[None, "standard", "minmax", "robust", "rank"],
        cv=selection.KFold(2, shuffle=True, random_state=0),
        scoring="neg_brier_score",
    ).fit(X, y)
    scalers = [
        "passthrough",
        preprocessing.StandardScaler(),
        preprocessing.MinMaxScaler(),
        preprocessing.RobustScaler(),
        preprocessing.QuantileTransformer(n_quantiles=89),
    ]
    pipeline = Pipeline(
        [("scale", None), ("vote", neighbors.KNeighborsClassifier(3, weights="distance"))]
    )
    expected = selection.GridSearchCV(
        pipeline, {"scale": scalers}, cv=actual.cv, scoring=actual.scoring
    ).fit(X, y)
    np.testing.assert_allclose(get_split_scores(actual), get_split_scores(expected))
    assert actual.best_index_ == expected.best_index_
    assert actual.score(X, y) == 1


@pytest.mark.parametrize(
    ("scoring", "function"),
    [("r2", metrics.r2_score), ("explained_variance", metrics.explained_variance_score)],
)
def test_leave_one_out_pools_scores_undefined_for_one_row(scoring, function):
    X, y = datasets.make_friedman1(80, random_state=0)
    search = nk.KNeighborsRegressorCV(
        [5], weights="uniform", metric="euclidean", cv="loo", scoring=scoring
    ).fit(X, y)
    assert search.best_score_ == pytest.approx(
        function(y, neighbors.KNeighborsRegressor().fit(X, y).predict(None))
    )


def test_leave_one_out_scores_the_probabilities_of_several_outputs():
    X, y = datasets.make_multilabel_classification(120, n_classes=3, random_state=0)
    X += np.random.default_rng(0).normal(0, 0.01, X.shape)  # no ties
    search = nk.KNeighborsClassifierCV(
        [5], weights="uniform", metric="euclidean", cv="loo", scoring="average_precision"
    ).fit(X, y)
    outputs = neighbors.KNeighborsClassifier().fit(X, y).predict_proba(None)
    probabilities = np.column_stack([output[:, 1] for output in outputs])
    assert search.best_score_ == pytest.approx(metrics.average_precision_score(y, probabilities))


def test_tie_selects_smallest_k_then_first_candidate():
    X, y = datasets.make_blobs(60, centers=[[0, 0], [50, 50]], random_state=0)
    search = nk.KNeighborsClassifierCV(
        [9, 3, 5], weights=["distance", "uniform"], metric=["manhattan", "euclidean"]
    )
    assert search.fit(X, y).best_params_ == {
        "metric": "manhattan",
        "n_neighbors": 3,
        "scaling": None,
        "weights": "distance",
    }
    assert search.set_params(rule="one_se").fit(X, y).best_params_["n_neighbors"] == 9


def test_one_se_rule_selects_largest_k_within_error():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    search = nk.KNeighborsClassifierCV(
        range(1, 200), weights="uniform", metric="euclidean", rule="one_se"
    ).fit(X, y)
    scores = get_split_scores(search)
    best = scores.mean(axis=0).argmax()
    is_within_error = scores.mean(axis=0) >= scores[:, best].mean() - scores[:, best].std(
        ddof=1
    ) / np.sqrt(5)
    assert (
        best + 1 < search.best_params_["n_neighbors"] == np.flatnonzero(is_within_error).max() + 1
    )


def test_k_above_fold_size_scores_nan_on_sparse_rows():
    X, y = generate_classification(2)
    search = nk.KNeighborsClassifierCV([3, 80], scaling=["standard", "minmax"]).fit(
        sparse.csr_array(X), y
    )
    assert (
        np.isnan(search.cv_results_["mean_test_score"])
        == (search.cv_results_["param_n_neighbors"] == 80)
    ).all()
    with pytest.raises(ValueError, match="more than a fold's training rows"):
        nk.KNeighborsClassifierCV([80]).fit(X, y)


@pytest.mark.parametrize("scaling", ["standard", "minmax", "robust", "rank"])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "bfloat16", "int8"])
def test_compact_rows_are_scaled_in_float64(rng, dtype, scaling):
    max_value = 127 if dtype == "int8" else 60_000
    X = rng.uniform(-max_value, max_value, (60, 3)).astype(dtype)
    y = rng.standard_normal(60)
    expected_rows = X.astype(np.float64)
    model = nk.KNeighborsRegressorCV([3], weights="distance", metric="euclidean", scaling=scaling)
    expected = clone(model).fit(expected_rows[:50], y[:50])
    model.fit(X[:50], y[:50])
    np.testing.assert_array_equal(get_split_scores(model), get_split_scores(expected))
    np.testing.assert_array_equal(model.predict(X[50:]), expected.predict(expected_rows[50:]))
