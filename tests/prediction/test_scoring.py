"""Evaluation metrics against scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score

from nearkin.prediction.scoring import RegressionMoments, compute_accuracy, compute_r2


@pytest.mark.parametrize("is_weighted", [False, True])
def test_metrics_match_sklearn_for_each_setting(rng, is_weighted):
    y_true = rng.integers(3, size=50).astype(float)
    y_pred = rng.integers(3, size=(4, 50)).astype(float)
    weights = rng.random(50) if is_weighted else None
    for function, reference in ((compute_r2, r2_score), (compute_accuracy, accuracy_score)):
        expected = [reference(y_true, row, sample_weight=weights) for row in y_pred]
        np.testing.assert_allclose(function(y_true, y_pred, weights), expected)


def test_r2_of_constant_target_is_one_only_if_exact():
    assert compute_r2(np.ones(3), np.array([[1.0, 1, 1], [1, 1, 2]])).tolist() == [1, 0]


def test_merged_moments_match_sklearn_for_each_output(rng):
    y_true, y_pred = rng.random((2, 3, 50)) + np.arange(50)
    weights = rng.random(50)
    blocks = [
        RegressionMoments.from_predictions(y_true[:, block], y_pred[:, block], weights[block])
        for block in (slice(0, 1), slice(1, 30), slice(30, 50))
    ]
    expected = r2_score(y_true.T, y_pred.T, sample_weight=weights, multioutput="raw_values")
    np.testing.assert_allclose(RegressionMoments.merge(blocks).compute_r2(), expected)
