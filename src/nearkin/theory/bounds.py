"""The Bayes error, and the asymptotic error of 1-NN relative to it."""

import math
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from nearkin.utils.arrays import Floats
from nearkin.utils.validation import check_parameter, is_integer

_PROBABILITY_TOLERANCE = 1e-5  # accepts probabilities computed in float32


def check_fraction(name: str, value: float) -> float:
    check_parameter(isinstance(value, Real) and 0 <= float(value) <= 1, name, value, "from 0 to 1")
    return float(value)


def _check_probabilities(probabilities: ArrayLike) -> Floats:
    """Return validated class probabilities of shape (n_points, n_classes)."""
    matrix = np.atleast_1d(np.asarray(probabilities, np.float64))
    if matrix.ndim > 2 or not matrix.size:
        raise ValueError(
            "probabilities must have shape (n_points, n_classes), or (n_points,) for one of two "
            f"classes. Got shape {matrix.shape}."
        )
    out_of_range = ~((matrix >= 0) & (matrix <= 1))
    if out_of_range.any():
        raise ValueError(
            f"probabilities must be from 0 to 1, but one is {matrix[out_of_range][0]}."
        )
    if matrix.ndim == 1:
        return np.column_stack([1 - matrix, matrix])
    row_sums = matrix.sum(axis=1)
    invalid_rows = np.flatnonzero(abs(row_sums - 1) > _PROBABILITY_TOLERANCE)
    if len(invalid_rows):
        raise ValueError(
            f"Each row of probabilities must sum to 1, but row {invalid_rows[0]} sums to "
            f"{row_sums[invalid_rows[0]]:g}."
        )
    return matrix


def _compute_chance_error(n_classes: int) -> float:
    """Return the error rate of a uniformly random guess."""
    check_parameter(
        is_integer(n_classes) and n_classes >= 2, "n_classes", n_classes, "an int of 2 or more"
    )
    return (int(n_classes) - 1) / int(n_classes)


def bayes_error(probabilities: ArrayLike) -> float:
    """Compute the Bayes error: the lowest error rate that any classifier can reach.

    Parameters
    ----------
    probabilities : array-like of shape (n_points, n_classes) or (n_points,)
        True class probabilities at points sampled from the data distribution. A vector holds the
        probability of one of two classes.

    Returns
    -------
    float
        The error rate of always predicting the most probable class.

    Examples
    --------
    >>> round(bayes_error([0.9, 0.2]), 2)
    0.15
    """
    return float(np.mean(1 - _check_probabilities(probabilities).max(axis=1)))


def nearest_neighbor_limit(probabilities: ArrayLike) -> float:
    """Compute the asymptotic error rate of 1-NN.

    Parameters
    ----------
    probabilities : array-like of shape (n_points, n_classes) or (n_points,)
        As for `bayes_error`.

    Returns
    -------
    float
        The probability that two labels drawn at one point differ, since in the limit the nearest
        neighbor coincides with the query.

    Examples
    --------
    >>> round(nearest_neighbor_limit([0.9, 0.2]), 2)
    0.25
    """
    matrix = _check_probabilities(probabilities)
    return float(np.mean((matrix * (1 - matrix)).sum(axis=1)))


def cover_hart_bounds(bayes_error: float, n_classes: int = 2) -> tuple[float, float]:
    """Bound the asymptotic error rate of 1-NN, given the Bayes error.

    Parameters
    ----------
    bayes_error : float
        From 0 to `1 - 1 / n_classes`.
    n_classes : int, default=2

    Returns
    -------
    lower, upper : float

    References
    ----------
    Cover and Hart, "Nearest neighbor pattern classification", 1967.

    Examples
    --------
    >>> [round(bound, 2) for bound in cover_hart_bounds(0.1)]
    [0.1, 0.18]
    """
    lower = check_fraction("bayes_error", bayes_error)
    chance_error = _compute_chance_error(n_classes)
    check_parameter(
        lower <= chance_error + _PROBABILITY_TOLERANCE,
        "bayes_error",
        bayes_error,
        f"at most {chance_error:.4g}, the error of guessing among {n_classes} classes",
    )
    return lower, max(lower, lower * (2 - lower / chance_error))


def bayes_error_range(nearest_neighbor_error: float, n_classes: int = 2) -> tuple[float, float]:
    """Bound the Bayes error, given the error rate of 1-NN: the inverse of `cover_hart_bounds`.

    The bounds are asymptotic. With few rows, many features or a poor metric, 1-NN is above its
    limit, and another model can then beat the lower bound.

    Parameters
    ----------
    nearest_neighbor_error : float
        From 0 to 1. It is clipped to the error of guessing, `1 - 1 / n_classes`.
    n_classes : int, default=2

    Returns
    -------
    lower, upper : float

    Examples
    --------
    >>> [round(bound, 2) for bound in bayes_error_range(0.18)]
    [0.1, 0.18]
    """
    chance_error = _compute_chance_error(n_classes)
    upper = min(check_fraction("nearest_neighbor_error", nearest_neighbor_error), chance_error)
    return upper / (1 + math.sqrt(1 - upper / chance_error)), upper
