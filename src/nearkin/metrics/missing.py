"""Metrics for rows with missing values, which are NaN.

A feature is *observed* in a pair if neither row lacks it. A row that has no observed feature with a
query is not its neighbor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin.jit.simd import F64, Lanes, maximum, minimum, sqrt, where
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import Metric, compute_feature_min_max, validate_feature_parameter
from nearkin.metrics.minkowski import Euclidean, guard_float_range
from nearkin.utils.arrays import COMPACT_DTYPES, Array, Floats


def _is_not_nan(value: Lanes) -> Lanes:
    return value == value


class _ObservedEuclidean(Euclidean):
    """The Euclidean distance over the observed features, without overflow."""

    def reduce_differences(
        self, reduce: Callable[..., Lanes], term: Callable[..., Lanes], *arguments: Any
    ) -> Lanes:
        def compute_term(a: Lanes, b: Lanes, *values: Lanes) -> Lanes:
            difference = a - b
            return term(where(_is_not_nan(difference), difference, 0.0), *values)

        return reduce(compute_term, *arguments)


@dataclass(frozen=True, eq=False)
class NanEuclidean(Metric):
    """The Euclidean distance over the observed features, scaled up to all features.

    See Dixon, "Pattern Recognition with Partly Missing Data" (1979).
    """

    missing_value: float = np.nan
    allows_nan = True

    @property
    def name(self) -> str:
        return "nan_euclidean"

    def transform_rows(self, rows: Array) -> Array:
        if np.isnan(self.missing_value):
            return rows
        transformed = np.array(rows, np.float64, order="C")
        # NumPy rounds `missing_value` to the dtype of the rows, and a 16-bit one is too coarse.
        compared = transformed if rows.dtype in COMPACT_DTYPES else rows
        transformed[compared == self.missing_value] = np.nan
        return transformed

    def measure(self, pair: Pair) -> Lanes:
        def compute_terms(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
            return maximum((a - b) ** 2, 0.0), _is_not_nan(a - b)  # `maximum` maps NaN to 0

        total, observed_count = pair.sum(compute_terms)
        feature_count = pair.feature_count.astype(F64)
        return guard_float_range(
            total,
            sqrt(total * feature_count / observed_count),
            lambda: _ObservedEuclidean().measure(pair) * sqrt(feature_count / observed_count),
        )


def create_nan_euclidean(rows: Array, missing_values: float = np.nan) -> NanEuclidean:
    return NanEuclidean(float(missing_values))


@dataclass(frozen=True, eq=False)
class Gower(Metric):
    """The weighted mean, over the observed features, of |a - b| / range or, for categories, a != b.

    If less than `min_overlap` of the query's weight is observed, the deficit counts as a mismatch.
    Otherwise a row with almost no values would be near every query. See Gower, "A General
    Coefficient of Similarity and Some of Its Properties" (1971).
    """

    slopes: Floats
    """Each feature's weight over its range; infinite for a categorical feature."""
    caps: Floats
    """Each feature's maximum term: its weight if it is categorical, otherwise infinite."""
    weights: Floats
    min_overlap: float
    allows_nan = True

    def measure(self, pair: Pair) -> Lanes:
        def compute_terms(
            a: Lanes, b: Lanes, slope: Lanes, cap: Lanes, weight: Lanes
        ) -> tuple[Lanes, Lanes, Lanes]:
            return (
                minimum(maximum(abs(a - b) * slope, 0.0), cap),  # NaN and 0 * inf become 0
                where(_is_not_nan(a - b), weight, 0.0),
                where(_is_not_nan(a), weight, 0.0),
            )

        total, observed_weight, query_weight = pair.sum(
            compute_terms, self.slopes, self.caps, self.weights
        )
        deficit = maximum(query_weight * self.min_overlap - observed_weight, 0.0)
        return where(observed_weight > 0, (total + deficit) / (observed_weight + deficit), np.nan)


def create_gower(
    rows: Array,
    categorical: Sequence[int] | Array = (),
    w: ArrayLike | None = None,
    ranges: ArrayLike | None = None,
    min_overlap: float = 0.5,
) -> Gower:
    """`categorical` selects the features that hold category codes, by index or as a mask."""
    feature_count = rows.shape[1]
    weights = np.ones(feature_count)
    if w is not None:
        weights = validate_feature_parameter(w, "w", feature_count)
    if ranges is None:
        minima, maxima = compute_feature_min_max(rows)
        ranges = np.nan_to_num(maxima - minima)
    ranges = validate_feature_parameter(ranges, "ranges", feature_count)
    if not 0 <= min_overlap <= 1:
        raise ValueError(f"min_overlap must be between 0 and 1; got {min_overlap!r}.")
    is_categorical = ranges == 0  # without a range, values can only be tested for equality
    try:
        is_categorical[np.asarray(categorical) if len(categorical) else []] = True
    except IndexError as error:
        raise ValueError(
            f"categorical must hold indices or a mask for {feature_count} columns: {error}"
        ) from None
    slopes = np.where(is_categorical, np.inf, weights / np.where(is_categorical, 1, ranges))
    caps = np.where(is_categorical, weights, np.inf)
    return Gower(slopes, caps, weights, float(min_overlap))
