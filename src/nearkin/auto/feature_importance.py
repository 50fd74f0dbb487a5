"""Univariate feature importance, which audits report and which weights missing values."""

import numpy as np

from nearkin.auto.training_fold import TrainingFold, sum_by_code
from nearkin.utils.arrays import Bools, Floats, Ints

_SIGNIFICANCE_THRESHOLD = 11  # three standard deviations of a chi-square over eight bins


def _score_category(codes: Ints, response: Floats) -> tuple[float, bool]:
    """Return the sum of squares that the levels explain in new rows, and its significance."""
    _, levels, level_sizes = np.unique(codes, return_inverse=True, return_counts=True)
    level_count = len(level_sizes)
    between_squares = (sum_by_code(levels, level_count, response) ** 2 / level_sizes[:, None]).sum()
    within_squares = (response**2).sum() - between_squares
    between_freedom = level_count - 1
    within_freedom = len(codes) - level_count
    excess = between_squares - between_freedom * within_squares / max(within_freedom, 1)
    if not (between_freedom and within_freedom and between_squares > 0 and excess > 0):
        return 0.0, False
    covariance = response.T @ response / len(codes)
    variance = 2 * (covariance**2).sum() * between_freedom * len(codes) / within_freedom
    # Only the fraction `excess / between_squares` of a level's mean generalizes.
    return float(excess**2 / between_squares), bool(excess**2 > 9 * variance)


def compute_feature_importance(fold: TrainingFold) -> tuple[Floats, Bools]:
    """Return each table column's importance, summing to 1, and whether it exceeds chance."""
    if fold.scaler is None:  # a sparse matrix counts as one column
        return np.ones(1), np.ones(1, np.bool_)
    dataset = fold.dataset
    columns = fold.get_source_columns("rank")
    explained_squares = fold.relevance * len(dataset)
    column_count = dataset.rows.unknown.shape[1]  # a category without levels has no feature
    is_significant = (
        np.bincount(columns, explained_squares > _SIGNIFICANCE_THRESHOLD, column_count) > 0
    )
    # The chance scores of a column's many features must not accumulate.
    divisors = np.where(
        is_significant, 1, np.maximum(np.bincount(columns, minlength=column_count), 1)
    )
    totals = np.bincount(columns, explained_squares, column_count) / divisors
    # Target encodings were fitted to these targets, so their relevance is inflated.
    coded_columns = dataset.layout.source_columns[len(dataset.layout.kinds) :]
    for column, codes in zip(coded_columns, dataset.rows.codes.T, strict=True):
        score, is_significant[column] = _score_category(codes, dataset.response)
        totals[column] = max(score, 0.1)
    return totals / totals.sum(), is_significant
