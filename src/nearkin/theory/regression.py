"""The exact bias-variance decomposition of k-NN regression for a known function."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes import Index
from nearkin.prediction.aggregation import compute_weighted_mean
from nearkin.prediction.weights import WEIGHT_KERNELS, VoteParams, compute_neighbor_weights
from nearkin.utils.arrays import Floats, Ints, Rows
from nearkin.utils.validation import as_rows, check_choice, check_parameter, check_positive_int


@dataclass(frozen=True, eq=False)
class BiasVariance:
    """The two terms of the squared error for each k, averaged over the queries.

    Attributes
    ----------
    k : ndarray of shape (n_k,)
    squared_bias, variance : ndarray of shape (n_k,)
    """

    k: Ints
    squared_bias: Floats
    variance: Floats

    @property
    def error(self) -> Floats:
        """The expected squared error against the true function. A noisy target adds `noise**2`."""
        return self.squared_bias + self.variance

    @property
    def best_k(self) -> int:
        """The k with the lowest `error`."""
        return int(self.k[self.error.argmin()])


def _evaluate_function(function: Callable[[Any], ArrayLike], rows: Rows) -> Floats:
    """Return `function(rows)` with shape (n_rows, 1)."""
    values = np.array(function(rows), np.float64)
    row_count = rows.shape[0]
    if values.shape not in ((row_count,), (row_count, 1)) or not np.isfinite(values).all():
        raise ValueError(
            f"function must return one finite number for each of its {row_count} input rows. "
            f"Got shape {values.shape}, with {np.sum(~np.isfinite(values))} non-finite values."
        )
    return values.reshape(row_count, 1)


def bias_variance(
    function: Callable[[Any], ArrayLike],
    X: ArrayLike,
    queries: ArrayLike,
    k: ArrayLike,
    noise: float,
    *,
    weights: str = "uniform",
    metric: Any = "euclidean",
) -> BiasVariance:
    """Decompose the error of `KNeighborsRegressor` on targets `function(X)` plus independent noise.

    X is held fixed, so each prediction is a fixed weighted mean. Its bias is that mean of the true
    values minus the true value at the query. Its variance is `noise**2` times the sum of the
    squared weights, which is `noise**2 / k` for uniform weights.

    Parameters
    ----------
    function : callable
        Maps rows of shape (n, n_features) to true values of shape (n,) or (n, 1).
    X : array-like of shape (n_rows, n_features)
    queries : array-like of shape (n_queries, n_features)
    k : int or sequence of int
    noise : float
        The standard deviation of the noise.
    weights : str, default="uniform"
        Any weight kernel that `KNeighborsRegressor` accepts by name.
    metric : str, callable or Metric, default="euclidean"

    Returns
    -------
    BiasVariance

    Examples
    --------
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> bias_variance(np.sin, X, X, k=[1, 4], noise=1.0).variance
    array([1.  , 0.25])
    """
    check_parameter(
        isinstance(noise, Real) and 0 <= float(noise) < np.inf, "noise", noise, "0 or more"
    )
    check_choice("weights", weights, WEIGHT_KERNELS)
    index = Index(X, metric=metric)
    k_values = [check_positive_int("k", value) for value in np.ravel(k).tolist()]
    check_parameter(
        k_values and max(k_values) <= len(index), "k", k, f"from 1 to the {len(index)} rows of X"
    )
    neighbors = index.search(queries, max(k_values) + 1)  # some kernels need neighbor k + 1
    targets = _evaluate_function(function, as_rows(X))
    true_values = _evaluate_function(function, as_rows(queries))
    squared_biases = []
    variances = []
    for neighbor_count in k_values:
        params = VoteParams(neighbor_count, weights, feature_count=index.n_features)
        voters = compute_neighbor_weights(neighbors, params)
        predictions = compute_weighted_mean(voters, targets)
        squared_biases.append(np.mean((predictions - true_values) ** 2))
        is_voter = neighbors.get_ranks() < neighbor_count
        weight_matrix = voters.weights[is_voter].reshape(-1, neighbor_count)
        variance_ratios = (weight_matrix**2).sum(axis=1) / weight_matrix.sum(axis=1) ** 2
        variances.append(noise**2 * np.mean(variance_ratios))
    return BiasVariance(np.array(k_values), np.array(squared_biases), np.array(variances))
