"""Calibrated probabilities, and predictions within the range of a non-negative target."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import nearkin as nk
from nearkin.auto.calibration import ProbabilityCalibration
from tests.samples import generate_loans


def test_fit_recovers_parameters_of_simulated_targets(rng):
    prior = np.array([0.6, 0.3, 0.1])
    votes = rng.dirichlet([0.5] * 3, 20_000)
    expected = ProbabilityCalibration(1.6, 0.4, 0.2)
    masses = votes**1.6 * (prior / 0.6) ** 0.4 + 0.2 * prior
    probabilities = masses / masses.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(expected.apply(votes, prior)[0], probabilities)
    targets = rng.multinomial(1, probabilities).argmax(axis=1)
    actual = ProbabilityCalibration.fit(votes, targets, np.ones(20_000), prior, keep_majority=False)
    np.testing.assert_allclose(actual, expected, atol=0.06)


def test_rare_class_probabilities_are_near_true_ones(rng):
    X, y = generate_loans(rng, 7000)
    model = nk.AutoKNNClassifier().fit(X[:2000], y[:2000])
    probabilities = model.predict_proba(X[2000:])
    assert probabilities.min() > 1e-4
    best_loss = metrics.log_loss(y[2000:], special.expit(1.1 * X[2000:, 0] - 3.5))
    assert metrics.log_loss(y[2000:], probabilities) < 1.05 * best_loss
    assert model.held_out_scores().beats_baseline
    assert model.unusual(X[2000:]).mean() < 0.02


def test_added_class_leaves_no_probability_at_zero(rng):
    X = rng.standard_normal((100, 2))
    model = nk.AutoKNNClassifier(time_budget=0).fit(X, 1 * (X[:, 0] > 0))
    model.add(X[:10] + 30, [2] * 10)
    queries = np.vstack([X[:5] + 30.1, X[:5]])
    assert model.predict_proba(queries).min() > 0
    assert (model.predict(queries)[:5] == 2).all()


def test_single_neighbor_keeps_its_label(rng):
    X = rng.standard_normal((300, 2))
    y = rng.random(300) < 0.1
    model = nk.AutoKNNClassifier(n_neighbors=1, time_budget=0).fit(X, y)
    np.testing.assert_array_equal(model.predict(X + 1e-9), y)


def test_nonnegative_target_has_no_negative_prediction_or_bound(rng):
    X = rng.standard_normal((900, 3))
    y = np.maximum(0, 400 * X[:, 0] + 300 * X[:, 1] + rng.normal(0, 60, 900))
    model = nk.AutoKNNRegressor().fit(X[:400], y[:400])
    answers = model.answer(X[400:], coverage=0.9)
    assert answers.predictions.min() == answers.intervals.min() == 0
    assert model.held_out_scores().predictions.min() == 0

    explanations = nk.explain(model, X[400:][answers.predictions == 0])
    assert max(explanation.prior_weight for explanation in explanations) > 0
    for explanation in explanations:
        prior_term = explanation.prior_weight * explanation.prior[0]
        assert explanation.weights @ explanation.targets + prior_term == pytest.approx(0, abs=1e-9)
        assert explanation.weights.sum() + explanation.prior_weight == pytest.approx(1)

    model.add(X[:20] + 0.01, np.full(20, -500))
    assert model.predict(X[:20] + 0.01).min() < 0
