"""Conformal prediction intervals and sets, calibrated on held-out predictions.

See Vovk, "Cross-conformal predictors" (2015), and Papadopoulos, Vovk and Gammerman, "Regression
conformal prediction with nearest neighbours" (2011). Intervals are calibrated separately by range
of the predicted value: Boström and Johansson, "Mondrian conformal regressors" (2020).
"""

import math
from numbers import Real
from weakref import WeakKeyDictionary

import numpy as np

from nearkin.auto.ensemble import EnsembleOutput
from nearkin.auto.evaluation import HeldOutPredictions
from nearkin.utils.arrays import Bools, Floats, Ints
from nearkin.utils.validation import check_parameter

_MIN_BIN_SIZE = 80
_MIN_MISSES_PER_BIN = 8
_RELATIVE_TOLERANCE = 1e-12


def check_coverage(coverage: object) -> None:
    is_valid = isinstance(coverage, Real) and 0 < float(coverage) < 1
    check_parameter(is_valid, "coverage", coverage, "between 0 and 1")


def _compute_threshold(nonconformity: Floats, coverage: float) -> float:
    """Return the conformal quantile, which is infinite if there are too few scores."""
    rank = math.ceil((len(nonconformity) + 1) * coverage - 1e-9)
    return float(np.sort(nonconformity)[rank - 1]) if rank <= len(nonconformity) else np.inf


def _compute_residual_bounds(residuals: Floats, coverage: float) -> Floats:
    """Return a range that includes 0, and misses new residuals equally often on either side."""
    miss_count = math.floor((len(residuals) + 1) * (1 - coverage) + 1e-9)
    if miss_count < 2:
        return np.abs(residuals).max() * np.array([-1, 1])
    residuals = np.sort(residuals)
    lower_count = miss_count // 2
    lower = residuals[lower_count - 1]
    upper = residuals[lower_count - miss_count]
    return np.array([min(lower, 0), max(upper, 0)])


def _compute_bin_edges(values: Floats, min_size: int, max_count: int) -> Floats:
    """Return the largest value of each bin but the last. Equal values share a bin."""
    values = np.sort(values)
    bin_size = len(values) // max(min(len(values) // min_size, max_count), 1)
    edges: list[float] = []
    stop = 0
    while stop + bin_size < len(values):
        edge = values[stop + bin_size - 1]
        stop = int(np.searchsorted(values, edge, "right"))
        if len(values) - stop < min_size:
            break
        edges.append(edge)
    return np.array(edges)


def _find_zero_inflated_bins(
    bins: Ints, lower_bounds: Floats, targets: Floats, bin_count: int, coverage: float
) -> Bools:
    """Return whether in each bin, the intervals that lie above 0 miss a target of 0 too often."""
    is_above_zero = lower_bounds > 0
    interval_counts = np.bincount(bins[is_above_zero], minlength=bin_count)
    zero_counts = np.bincount(bins[is_above_zero & (targets == 0)], minlength=bin_count)
    return zero_counts > (1 - coverage) * interval_counts


class IntervalTable:
    """Bounds on the scaled residual, for each range of the predicted value.

    Queries whose neighbors all have one target form a separate stratum. For a mostly zero target
    they are the majority, and would otherwise give every interval a width of 0. The misses
    below such a target's intervals would all fall on the few that exclude 0, so those extend to 0.
    """

    def __init__(self, held_out: HeldOutPredictions, coverage: float, max_bin_count: int) -> None:
        self.coverage = coverage
        predictions = held_out.estimates[:, 0]
        targets = held_out.targets
        self._min_spread = _compute_min_spread(held_out)
        scales = held_out.spreads + self._min_spread
        residuals = (targets - predictions) / scales
        self._is_bounded = np.isfinite(_compute_threshold(residuals, coverage))
        self._prior_bounds = _compute_residual_bounds(targets - targets.mean(), coverage)
        min_size = max(_MIN_BIN_SIZE, round(_MIN_MISSES_PER_BIN / (1 - coverage)))
        overall_bounds = _compute_residual_bounds(residuals, coverage)

        def compute_bounds(bin_residuals: Floats) -> Floats:
            if not len(bin_residuals):
                return overall_bounds
            bounds = _compute_residual_bounds(bin_residuals, coverage)
            if len(bin_residuals) >= min_size:
                return bounds
            return np.array([min(bounds[0], overall_bounds[0]), max(bounds[1], overall_bounds[1])])

        strata = self._assign_strata(predictions, held_out.spreads)
        self._strata: list[tuple[Floats, Floats, Bools]] = []
        for in_stratum in (strata == 0, strata == 1):
            edges = _compute_bin_edges(predictions[in_stratum], min_size, max_bin_count)
            bins = np.searchsorted(edges, predictions[in_stratum])
            stratum_residuals = residuals[in_stratum]
            bounds = np.array(
                [
                    compute_bounds(stratum_residuals[bins == index])
                    for index in range(len(edges) + 1)
                ]
            )
            lower_bounds = predictions[in_stratum] + bounds[bins, 0] * scales[in_stratum]
            includes_zero = _find_zero_inflated_bins(
                bins, lower_bounds, targets[in_stratum], len(bounds), coverage
            )
            self._strata.append((edges, bounds, includes_zero))

    @staticmethod
    def _assign_strata(predictions: Floats, spreads: Floats) -> Ints:
        return (spreads > _RELATIVE_TOLERANCE * np.abs(predictions)).astype(np.int64)

    def compute_intervals(self, output: EnsembleOutput) -> Floats:
        """Return bounds of shape (n_queries, 2), wider where the neighbors' targets disagree."""
        predictions = output.estimates[:, 0]
        if not self._is_bounded:
            return np.tile([-np.inf, np.inf], (len(predictions), 1))
        offsets = np.empty((len(predictions), 2))
        strata = self._assign_strata(predictions, output.spreads)
        reaches_zero = np.empty(len(predictions), np.bool_)
        for stratum, (edges, bounds, includes_zero) in enumerate(self._strata):
            in_stratum = strata == stratum
            bins = np.searchsorted(edges, predictions[in_stratum])
            offsets[in_stratum] = bounds[bins]
            reaches_zero[in_stratum] = includes_zero[bins]
        offsets *= (output.spreads + self._min_spread)[:, None]
        np.minimum(offsets[:, 0], -predictions, out=offsets[:, 0], where=reaches_zero)
        # With more values missing, the interval tends to that of the constant prediction.
        offsets += np.sqrt(output.missing_weights)[:, None] * (self._prior_bounds - offsets)
        # A bound that should equal a frequent target must not miss it by a rounding error.
        margins = _RELATIVE_TOLERANCE * (np.abs(output.estimates) + np.abs(offsets))
        return output.estimates + offsets + margins * [-1, 1]


_last_tables = WeakKeyDictionary[HeldOutPredictions, IntervalTable]()


def get_interval_table(
    held_out: HeldOutPredictions, coverage: float, max_bin_count: int
) -> IntervalTable:
    """Return an `IntervalTable`. The last one is cached, which keeps one-row queries fast."""
    table = _last_tables.get(held_out)
    if table is None or table.coverage != coverage:
        table = _last_tables[held_out] = IntervalTable(held_out, coverage, max_bin_count)
    return table


def _compute_min_spread(held_out: HeldOutPredictions) -> float:
    """Return the term that is added to every spread, since neighbors can agree by chance."""
    return 0.25 * held_out.spreads.mean() or 1.0


def compute_symmetric_intervals(
    held_out: HeldOutPredictions, output: EnsembleOutput, coverage: float
) -> Floats:
    """Return the intervals of a model from version 0.3.0 or earlier, which hold on average only."""
    targets = held_out.targets
    min_spread = _compute_min_spread(held_out)
    nonconformity = np.abs(held_out.estimates[:, 0] - targets) / (held_out.spreads + min_spread)
    half_widths = _compute_threshold(nonconformity, coverage) * (output.spreads + min_spread)
    prior_half_width = _compute_threshold(np.abs(targets - targets.mean()), coverage)
    if np.isfinite(prior_half_width):
        half_widths += np.sqrt(output.missing_weights) * (prior_half_width - half_widths)
    return output.estimates + np.outer(half_widths, [-1, 1])


def compute_prediction_sets(
    held_out: HeldOutPredictions, output: EnsembleOutput, coverage: float
) -> Bools:
    """Return a mask of shape (n_queries, n_class_codes) that includes the most probable class."""
    min_probability = -_compute_threshold(-held_out.true_probabilities, coverage)
    # The calibration does not hold for queries with missing values, so they get classes until
    # their probabilities sum to a part of the coverage that grows with the prior's weight.
    probabilities = output.estimates
    query_count, class_count = probabilities.shape
    descending = -np.sort(-probabilities, axis=1)
    required_mass = coverage * np.sqrt(output.missing_weights)[:, None]
    last_ranks = (np.cumsum(descending, axis=1) < required_mass).sum(axis=1)
    cutoffs = descending[np.arange(query_count), np.minimum(last_ranks, class_count - 1)]
    return probabilities >= np.minimum(min_probability - 1e-12, cutoffs)[:, None]
