import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn import neighbors
from sklearn.datasets import load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

import nearkin as nk

X, y = load_wine(return_X_y=True)
X = scale(X)


def test_nca_passes_estimator_checks():
    results = check_estimator(nk.NeighborhoodComponentsAnalysis(max_iter=5), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (np.asarray, {}),
        (np.asarray, {"n_components": 2}),
        (np.asarray, {"n_components": 5}),
        (np.asarray, {"init": np.eye(3, 13), "tol": 1e-2}),
        (sparse.csc_array, {"n_components": 3, "init": "random"}),
    ],
)
def test_nca_matches_scikit_learn(convert, options):
    def fit_model(model_class):
        iterations = []
        model = model_class(**options, random_state=0, max_iter=8)
        model.set_params(callback=lambda components, iteration: iterations.append(iteration))
        return model.fit(convert(X), y), iterations

    model, iterations = fit_model(nk.NeighborhoodComponentsAnalysis)
    expected, expected_iterations = fit_model(neighbors.NeighborhoodComponentsAnalysis)
    assert (model.n_iter_, iterations) == (expected.n_iter_, expected_iterations)
    np.testing.assert_allclose(model.transform(convert(X)), expected.transform(X), atol=1e-6)
    assert list(model.get_feature_names_out()) == list(expected.get_feature_names_out())


def test_nca_warm_start_continues_from_fitted_components():
    model = nk.NeighborhoodComponentsAnalysis(2, max_iter=2, warm_start=True).fit(X, y)
    expected = nk.NeighborhoodComponentsAnalysis(init=model.components_, max_iter=2).fit(X, y)
    np.testing.assert_array_equal(model.fit(X, y).components_, expected.components_)
    with pytest.raises(ValueError, match="continues a fit on 13 features"):
        model.fit(X[:, :5], y)
    assert model.n_features_in_ == 13


def test_nca_needs_no_pair_matrix_and_ignores_thread_count():
    rows, labels = make_classification(4000, 4, random_state=0)
    expected = nk.NeighborhoodComponentsAnalysis(max_iter=1, n_jobs=2).fit(rows, labels)
    tracemalloc.start()
    try:
        model = nk.NeighborhoodComponentsAnalysis(max_iter=1, n_jobs=1).fit(rows, labels)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(rows) ** 2
    np.testing.assert_array_equal(model.components_, expected.components_)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"n_components": 14}, X, "n_components=14 exceeds"),
        ({"init": np.eye(14, 13)}, X, r"must have shape \(13, 13\)"),
        ({"init": np.eye(2, 13), "n_components": 3}, X, r"must have shape \(3, 13\)"),
        ({"init": "svd"}, X, "'init' parameter"),
        ({}, sparse.csr_array(X), "Sparse input needs"),
        ({}, X * 1e200, "overflow"),
    ],
)
def test_nca_rejects_invalid_input(options, rows, message):
    with pytest.raises(ValueError, match=message):
        nk.NeighborhoodComponentsAnalysis(**options).fit(rows, y)


def test_nca_verbose_prints_progress_and_warns(capsys):
    with pytest.warns(ConvergenceWarning):
        nk.NeighborhoodComponentsAnalysis(max_iter=1, verbose=1).fit(X, y)
    assert "Iteration 1: objective" in capsys.readouterr().out


@pytest.mark.parametrize("random_state", [0, np.random.RandomState(0)])
def test_nca_round_trips_through_file_and_pickle(tmp_path, random_state):
    model = nk.NeighborhoodComponentsAnalysis(2, max_iter=3, random_state=random_state).fit(X, y)
    nk.save(model, tmp_path / "model")
    for restored in (nk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.transform(X), model.transform(X))
        assert (restored.n_iter_, restored.n_components) == (model.n_iter_, 2)
