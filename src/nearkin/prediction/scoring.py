"""Evaluation metrics, with scikit-learn's definitions but without its input validation.

Samples are on the last axis. Leading axes broadcast, so one call scores many parameter settings or
outputs. `weights=None` weights the samples equally.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nearkin.utils.arrays import Array, Floats, Ints

type ClassMetric = Literal["precision", "recall", "f1"]
type ClassAverage = Literal["binary", "macro", "weighted", "balanced"]


def compute_mean(values: Array, weights: Floats | None = None) -> Floats:
    if weights is None:
        return values.mean(axis=-1)
    return (values * weights).sum(axis=-1) / weights.sum()


def compute_accuracy(y_true: Array, y_pred: Array, weights: Floats | None = None) -> Floats:
    return compute_mean(y_true == y_pred, weights)


def compute_mean_squared_error(
    y_true: Floats, y_pred: Floats, weights: Floats | None = None
) -> Floats:
    return compute_mean((y_true - y_pred) ** 2, weights)


class RegressionMoments(NamedTuple):
    """The sufficient statistics of R², which can be merged across blocks of samples."""

    total_weight: float
    mean: Floats
    variance: Floats
    mean_squared_error: Floats

    @classmethod
    def from_predictions(
        cls, y_true: Floats, y_pred: Floats, weights: Floats | None = None
    ) -> RegressionMoments:
        """The `weights` must have a positive sum."""
        mean = compute_mean(y_true, weights)
        return cls(
            y_true.shape[-1] if weights is None else float(weights.sum()),
            mean,
            compute_mean_squared_error(y_true, np.expand_dims(mean, -1), weights),
            compute_mean_squared_error(y_true, y_pred, weights),
        )

    @classmethod
    def merge(cls, blocks: Sequence[RegressionMoments]) -> RegressionMoments:
        weights, means, variances, errors = map(np.array, zip(*blocks, strict=True))
        mean = np.average(means, axis=0, weights=weights)
        return cls(
            float(weights.sum()),
            mean,
            np.average(variances + (means - mean) ** 2, axis=0, weights=weights),
            np.average(errors, axis=0, weights=weights),
        )

    def compute_r2(self) -> Floats:
        """Return R². A constant target scores 1 if it is predicted exactly, and otherwise 0."""
        is_constant = self.variance == 0
        unexplained = self.mean_squared_error / np.where(is_constant, 1, self.variance)
        return np.where(is_constant, self.mean_squared_error == 0, 1 - unexplained)


def compute_r2(y_true: Floats, y_pred: Floats, weights: Floats | None = None) -> Floats:
    """Return the coefficient of determination, which is NaN for fewer than two samples."""
    if y_true.shape[-1] < 2:
        return np.full(y_pred.shape[:-1], np.nan)
    return RegressionMoments.from_predictions(y_true, y_pred, weights).compute_r2()


def compute_log_likelihoods(true_class_probabilities: Floats) -> Floats:
    """Return each sample's negative log loss, with probabilities clipped away from 0 and 1."""
    epsilon = np.finfo(np.float64).eps
    return np.log(np.clip(true_class_probabilities, epsilon, 1 - epsilon))


def _sum_by_code(codes: Array, weights: Floats, code_count: int) -> Array:
    """Return a weighted `bincount` of each row of `codes`."""
    cells = codes + code_count * np.arange(len(codes))[:, None]
    cell_weights = np.broadcast_to(weights, codes.shape).ravel()
    return np.bincount(cells.ravel(), cell_weights, code_count * len(codes)).reshape(-1, code_count)


def compute_class_metric(
    metric: ClassMetric, average: ClassAverage, y_true: Ints, y_pred: Ints, weights: Floats
) -> Floats:
    """Return precision, recall or F1 for each row of class codes in `y_pred`.

    The "balanced" average is over the classes with positive weight in `y_true`.
    """
    class_count = max(int(y_true.max()), int(y_pred.max()), 1) + 1
    true_totals = np.bincount(y_true, weights, class_count)
    predicted_totals = _sum_by_code(y_pred, weights, class_count)
    correct_totals = _sum_by_code(y_pred, weights * (y_true == y_pred), class_count)
    denominators = {
        "recall": true_totals,
        "precision": predicted_totals,
        "f1": (true_totals + predicted_totals) / 2,
    }[metric]
    scores = correct_totals / np.where(denominators > 0, denominators, 1)
    if average == "binary":
        return scores[:, 1]
    class_weights: Array
    if average == "macro":  # over the classes that occur, even with weight 0
        class_weights = np.tile(np.bincount(y_true, minlength=class_count) > 0, (len(y_pred), 1))
        class_weights[np.arange(len(y_pred))[:, None], y_pred] = True
    else:
        class_weights = true_totals if average == "weighted" else true_totals > 0
    return (scores * class_weights).sum(axis=-1) / class_weights.sum(axis=-1)


def compute_roc_auc(y_true: Array, y_score: Floats, weights: Floats) -> Floats:
    """Return the ROC AUC of each row of `y_score`; NaN unless `y_true` has both 0 and 1."""
    order = np.argsort(y_score, axis=1)
    sorted_scores = np.take_along_axis(y_score, order, axis=1)
    dense_ranks = np.cumsum(np.diff(sorted_scores, prepend=sorted_scores[:, :1]) > 0, axis=1)
    positives = _sum_by_code(dense_ranks, (weights * (y_true == 1))[order], len(y_true))
    negatives = _sum_by_code(dense_ranks, (weights * (y_true == 0))[order], len(y_true))
    pair_weight = positives.sum(axis=1) * negatives.sum(axis=1)
    concordant_weight = (positives * (np.cumsum(negatives, axis=1) - negatives / 2)).sum(axis=1)
    return concordant_weight / np.where(pair_weight > 0, pair_weight, np.nan)
