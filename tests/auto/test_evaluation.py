"""Held-out predictions and their scores."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics

import nearkin as nk


def test_held_out_score_keeps_groups_together(rng):
    groups = np.repeat(np.arange(60), 6)
    X = rng.standard_normal((60, 5))[groups] + 0.01 * rng.standard_normal((360, 5))
    y = rng.integers(2, size=60)[groups]
    assert nk.AutoKNNClassifier().fit(X, y).held_out_score() > 0.95
    model = nk.AutoKNNClassifier().fit(X, y, groups=[f"person {number}" for number in groups])
    assert model.held_out_score() < 0.7
    assert model.predict_proba(rng.standard_normal((200, 5))).max(axis=1).mean() < 0.8


def test_held_out_score_is_near_chance_on_noise(rng):
    y = np.arange(200) % 2
    model = nk.AutoKNNClassifier().fit(rng.standard_normal((200, 80)), y)
    ids, predictions = model.held_out_predictions()
    assert model.held_out_score() == (predictions == y[ids]).mean() < 0.6


@pytest.mark.parametrize("has_groups", [False, True])
def test_held_out_scores_with_times_predict_later_rows(rng, has_groups):
    days = rng.permutation(400)
    X = np.column_stack([days + rng.random(400), rng.standard_normal(400)])
    y = np.cumsum(rng.standard_normal(400))[days]  # a random walk, which cannot be extrapolated
    groups = rng.integers(30, size=400) if has_groups else None
    dates = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    random_split = nk.AutoKNNRegressor(time_budget=0).fit(X, y).held_out_scores()
    scores = [
        nk.AutoKNNRegressor(time_budget=0).fit(X, y, groups, times).held_out_scores()
        for times in (days, dates, dates.astype(str).tolist())
    ]
    assert scores[0].split == ("groups and time" if has_groups else "time")
    assert days[scores[0].ids].min() == 200
    assert scores[0].score == scores[1].score == scores[2].score > 1.5 * random_split.score


def test_held_out_predictions_use_no_later_target(rng):
    days = np.arange(200) // 4
    X = rng.standard_normal((200, 2))
    model = nk.AutoKNNRegressor(n_neighbors=3, time_budget=0).fit(X, days * 1.0, times=days)
    ids, predictions = model.held_out_predictions()
    assert (predictions < days[ids] - 0.99).all()
    with pytest.raises(ValueError, match="Row 3 has no time"):
        model.fit(X, days, times=np.where(np.arange(200) == 3, np.nan, days))


def test_held_out_scores_match_scikit_learn():
    X, y = datasets.make_classification(200, 6, n_informative=3, n_classes=3, random_state=0)
    y = np.array(["x", "b", "m"])[y]
    scores = nk.AutoKNNClassifier(time_budget=0).fit(X, y).held_out_scores()
    truth = y[scores.ids]
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        truth, scores.predictions, average=None
    )
    np.testing.assert_allclose(
        [scores.precision, scores.recall, scores.support], [precision, recall, support]
    )
    confusion = metrics.confusion_matrix(truth, scores.predictions)
    np.testing.assert_array_equal(scores.confusion, confusion)
    assert scores.baseline == support.max() / 200

    scores = nk.AutoKNNRegressor(time_budget=0).fit(X[:, 1:], X[:, 0]).held_out_scores()
    truth = X[scores.ids, 0]
    assert scores.r2 == pytest.approx(metrics.r2_score(truth, scores.predictions))
    assert scores.score == pytest.approx(metrics.root_mean_squared_error(truth, scores.predictions))
    assert scores.baseline == pytest.approx(X[:, 0].std())
    relative_errors = np.abs(scores.predictions / truth - 1)
    assert scores.mean_absolute_percentage_error == pytest.approx(relative_errors.mean())
    assert scores.median_absolute_percentage_error == pytest.approx(np.median(relative_errors))
    assert scores.probabilities is None


@pytest.mark.parametrize("weights", [[0.2, 0.8], [0.5, 0.3, 0.2]])
def test_probability_metrics_match_scikit_learn(weights):
    X, y = datasets.make_classification(
        300, 6, n_informative=3, n_classes=len(weights), weights=weights, random_state=0
    )
    y = np.array(["b", "m", "x"])[y]
    scores = nk.AutoKNNClassifier(time_budget=0).fit(X, y).held_out_scores()
    indicators = y[scores.ids, None] == scores.classes
    probabilities = scores.probabilities
    assert scores.log_loss == pytest.approx(metrics.log_loss(indicators, probabilities))
    prior = np.tile(indicators.mean(axis=0), (300, 1))
    assert scores.baseline_log_loss == pytest.approx(metrics.log_loss(indicators, prior))
    assert scores.roc_auc == pytest.approx(metrics.roc_auc_score(indicators, probabilities))
    assert scores.positive_class == ("b" if len(weights) == 2 else None)
    columns = slice(1 if len(weights) == 2 else None)
    expected = metrics.average_precision_score(indicators[:, columns], probabilities[:, columns])
    assert scores.average_precision == pytest.approx(expected)


def test_class_missing_from_fold_has_positive_held_out_probability(rng):
    X = rng.standard_normal((60, 2))
    y = np.where(np.arange(60) == 0, 2, X[:, 0] > 0)
    scores = nk.AutoKNNClassifier(time_budget=0).fit(X, y).held_out_scores()
    assert scores.probabilities.min() > 0
    assert scores.beats_baseline
