"""Prediction intervals and sets."""

import numpy as np
import pytest
from sklearn import datasets

import nearkin as nk


@pytest.mark.parametrize("coverage", [0.9, 0.6])
def test_predict_interval_covers_new_rows(homes_regressor, coverage):
    model, _, (X, y) = homes_regressor
    lower, upper = model.predict_interval(X, coverage).T
    # The outer folds' models have fewer rows, and each bin rounds its quantile up.
    assert -0.01 < ((lower <= y) & (y <= upper)).mean() - coverage < 0.07


def test_predict_set_covers_new_rows():
    X, y = datasets.make_classification(
        4500, 10, n_informative=5, n_classes=4, flip_y=0.1, random_state=0
    )
    sets = nk.AutoKNNClassifier(time_budget=0).fit(X[:2500], y[:2500]).predict_set(X[2500:])
    assert 0.88 <= sets[np.arange(2000), y[2500:]].mean() <= 0.94
    assert sets.any(axis=1).all()


@pytest.mark.parametrize("coverage", [0, 1, 90, None, "0.9"])
def test_invalid_coverage_is_rejected(fitted_models, coverage):
    regressor, X, _ = fitted_models["regression"]
    for predict in (regressor.predict_interval, fitted_models["classification"][0].predict_set):
        with pytest.raises(ValueError, match="coverage"):
            predict(X[:1], coverage)


@pytest.mark.parametrize("positive_rate", [1, 0.5, 0.1])
def test_intervals_cover_each_fifth_of_skewed_target(rng, positive_rate):
    X = rng.standard_normal((5000, 3))
    risk = X[:, 0] + 0.5 * rng.standard_normal(5000)
    costs = np.exp(8 + X[:, 1] + 0.7 * rng.standard_normal(5000))
    y = np.where(risk >= np.quantile(risk, 1 - positive_rate), costs, 0)
    answers = nk.AutoKNNRegressor(time_budget=0).fit(X[:1500], y[:1500]).answer(X[1500:], 0.9)
    lower, upper = answers.intervals.T
    assert ((lower >= 0) & (lower <= answers.predictions) & (answers.predictions <= upper)).all()
    is_covered = (lower <= y[1500:]) & (y[1500:] <= upper)
    fifths = np.split(is_covered[np.argsort(answers.predictions)], 5)
    assert min(map(np.mean, fifths)) >= 0.8
    # If 90% of the targets are 0, nearly any interval covers the lower fifths.
    assert (is_covered if positive_rate > 0.1 else fifths[-1]).mean() < 0.97
    assert (~is_covered & (lower > 0)).sum() <= 0.2 * (lower > 0).sum()


def test_intervals_include_zero_where_most_targets_are_zero():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 3))
    y = (rng.random(4000) < 0.02 + X[:, 0] / 4) * rng.lognormal(7, 1, 4000)
    model = nk.AutoKNNRegressor(n_neighbors=64).fit(X[:900], y[:900])
    lower_bounds = model.answer(X[900:], coverage=0.9).intervals[:, 0]
    assert np.mean(lower_bounds > 0) < 0.002


def test_intervals_exclude_zero_where_zeros_are_predictable():
    rng = np.random.default_rng(0)
    X = rng.random((150, 1))
    y = (X[:, 0] > 0.4) * rng.normal(1000, 10, 150)
    model = nk.AutoKNNRegressor(n_neighbors=3).fit(X, y)
    assert model.answer([[0.8]], coverage=0.9).intervals[0, 0] > 500
