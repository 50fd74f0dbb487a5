"""The curse of dimensionality: how distances behave as the number of features grows."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes import Index
from nearkin.theory.bounds import check_fraction
from nearkin.utils.arrays import Floats
from nearkin.utils.validation import as_rows, check_parameter, check_positive_int

_MAX_SAMPLED_QUERIES = 100
_MAX_FEATURES = 100_000
_MAX_SAMPLES = 10**15
_MIN_PROBABILITY = 1e-30  # negligible even when multiplied by _MAX_SAMPLES


def _check_distances(distances: ArrayLike) -> Floats:
    """Return validated distances of shape (n_queries, n_rows)."""
    matrix = np.asarray(distances, np.float64)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] < 2 or not matrix.size:
        raise ValueError(
            "distances must have shape (n_rows,) or (n_queries, n_rows), with at least 2 rows. "
            f"Got shape {matrix.shape}."
        )
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise ValueError("distances must be finite and non-negative.")
    return np.atleast_2d(matrix)


def _compute_median_ratio(numerators: Floats, denominators: Floats) -> float:
    # A mean would be dominated by one query that nearly duplicates a row.
    ratios = np.where(numerators > 0, np.inf, 0.0)
    np.divide(numerators, denominators, out=ratios, where=denominators > 0)
    return float(np.median(ratios))


def relative_spread(distances: ArrayLike) -> float:
    """Compute the coefficient of variation of a query's distances to all rows.

    Parameters
    ----------
    distances : array-like of shape (n_rows,) or (n_queries, n_rows)

    Returns
    -------
    float
        The standard deviation divided by the mean; for several queries, the median.

    Examples
    --------
    >>> relative_spread([1, 3])
    0.5
    """
    matrix = _check_distances(distances)
    return _compute_median_ratio(matrix.std(axis=1), matrix.mean(axis=1))


def relative_contrast(distances: ArrayLike) -> float:
    """Compute (farthest - nearest) / nearest. Near 0, the nearest neighbor is uninformative.

    Parameters
    ----------
    distances : array-like of shape (n_rows,) or (n_queries, n_rows)

    Returns
    -------
    float
        For several queries, the median.

    Examples
    --------
    >>> relative_contrast([2, 3, 8])
    3.0
    """
    matrix = _check_distances(distances)
    return _compute_median_ratio(np.ptp(matrix, axis=1), matrix.min(axis=1))


@dataclass(frozen=True, eq=False)
class Concentration:
    """The concentration of the distances from some queries to all rows.

    Attributes
    ----------
    n_features : int
    spread : float
        See `relative_spread`.
    contrast : float
        See `relative_contrast`.
    distances : ndarray of shape (n_queries, n_rows)
        Each query's distances, ascending.
    """

    n_features: int
    spread: float
    contrast: float
    distances: Floats = field(repr=False)


def concentration(
    X: ArrayLike, queries: ArrayLike | None = None, *, metric: Any = "euclidean"
) -> Concentration:
    """Measure `relative_spread` and `relative_contrast` on a data set.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_rows, n_features)
        At least 3 rows.
    queries : {array-like, sparse matrix} of shape (n_queries, n_features), optional
        By default, up to 100 evenly spaced rows of X, each compared with the other rows.
    metric : str, callable or Metric, default="euclidean"

    Returns
    -------
    Concentration

    Examples
    --------
    >>> concentration([[1], [2], [4]], queries=[[0]]).contrast
    3.0
    """
    rows = as_rows(X)
    index = Index(rows, metric=metric)
    row_count = rows.shape[0]
    check_parameter(row_count >= 3, "X", f"{row_count} rows", "at least 3 rows")
    if queries is None:
        query_count = min(row_count, _MAX_SAMPLED_QUERIES)
        query_ids = np.linspace(0, row_count - 1, query_count).astype(np.int64)
        k = row_count - 1
        neighbors = index.search(
            rows[query_ids], k, groups=np.arange(row_count), query_groups=query_ids
        )
    else:
        k = row_count
        neighbors = index.search(queries, k)
    distances, _ = neighbors.table(k)
    return Concentration(
        index.n_features, relative_spread(distances), relative_contrast(distances), distances
    )


def cube_spread(n_features: int) -> float:
    """Approximate the `relative_spread` of Euclidean distances in a uniform cube.

    Each feature adds 1/6 to the mean of a query's squared distances and 1/30 to their variance,
    and the square root halves a small relative spread. The approximation is 12% low at two
    features and 4% low at ten.

    Parameters
    ----------
    n_features : int

    Returns
    -------
    float
        `sqrt(0.3 / n_features)`.

    Examples
    --------
    >>> round(cube_spread(30), 3)
    0.1
    """
    return math.sqrt(0.3 / check_positive_int("n_features", n_features))


def neighborhood_edge(fraction: float, n_features: int) -> float:
    """Compute the edge length of a cube that holds `fraction` of a uniform unit cube.

    Parameters
    ----------
    fraction : float
        From 0 to 1.
    n_features : int

    Returns
    -------
    float
        `fraction ** (1 / n_features)`.

    Examples
    --------
    >>> round(neighborhood_edge(0.01, 10), 2)
    0.63
    """
    return check_fraction("fraction", fraction) ** (
        1 / check_positive_int("n_features", n_features)
    )


def _compute_squared_norm_cdf(n_features: int) -> tuple[Floats, Floats]:
    """Return a grid of squared norms of a uniform point of the unit cube, and the CDF on it."""
    step_count = max(32, int(2048 / math.sqrt(n_features)))
    # Discretize one squared coordinate, splitting each interval's mass so as to keep its mean.
    roots = np.sqrt(np.arange(step_count + 1) / step_count)
    interval_mass = np.diff(roots)
    upper_mass = step_count * np.diff(roots**3) / 3 - np.arange(step_count) * interval_mass
    coordinate_pmf = np.append(interval_mass - upper_mass, 0) + np.append(0, upper_mass)
    # Sum the coordinates by repeated squaring. An FFT's rounding error would exceed the lower
    # tail, which determines the nearest distance.
    pmf = np.ones(1)
    grid_offset = 0
    for bit in f"{n_features:b}":
        pmf = np.convolve(pmf, pmf)
        if bit == "1":
            pmf = np.convolve(pmf, coordinate_pmf)
        support = np.flatnonzero(pmf > _MIN_PROBABILITY)
        pmf = pmf[support[0] : support[-1] + 1]
        grid_offset = 2 * grid_offset + int(support[0])
    return (grid_offset + np.arange(len(pmf)) + 0.5) / step_count, np.cumsum(pmf)


def expected_nearest_distance(n_samples: int, n_features: int) -> float:
    """Compute the mean distance from a corner of the unit cube to the nearest uniform sample.

    The distance is Euclidean; from the center it is half as large. Radii up to 1 have a closed
    form that shrinks as `n_samples ** (-1 / n_features)`. Larger balls are clipped by the cube's
    faces, and are integrated numerically.

    Parameters
    ----------
    n_samples : int
        At most 10**15.
    n_features : int
        At most 100,000.

    Returns
    -------
    float

    Examples
    --------
    >>> round(expected_nearest_distance(9, 1), 3)
    0.1
    """
    from scipy import special

    n_samples = check_positive_int("n_samples", n_samples)
    n_features = check_positive_int("n_features", n_features)
    check_parameter(n_samples <= _MAX_SAMPLES, "n_samples", n_samples, f"at most {_MAX_SAMPLES:,}")
    check_parameter(
        n_features <= _MAX_FEATURES, "n_features", n_features, f"at most {_MAX_FEATURES:,}"
    )
    # The mean is the integral over r of the probability that no sample lies within r.
    log_orthant_volume = n_features / 2 * math.log(math.pi / 4) - math.lgamma(n_features / 2 + 1)
    orthant_volume = min(math.exp(log_orthant_volume), 1.0)  # of the unit ball, inside the cube
    exponent = 1 / n_features
    if n_samples * orthant_volume < 1e-12:
        inner_integral = 1.0
    else:
        unclipped_mean = (
            math.gamma(1 + exponent)
            / special.poch(n_samples + 1, exponent)
            / orthant_volume**exponent
        )
        inner_integral = unclipped_mean * special.betainc(exponent, n_samples + 1, orthant_volume)
    squared_norms, cdf = _compute_squared_norm_cdf(n_features)
    is_outer = squared_norms > 1
    radii = np.sqrt(np.append(1, squared_norms[is_outer]))
    volumes = np.append(orthant_volume, cdf[is_outer]).clip(0, 1)
    with np.errstate(divide="ignore"):
        survival = np.exp(n_samples * np.log1p(-volumes))
    return float(inner_integral + np.trapezoid(survival, radii))
