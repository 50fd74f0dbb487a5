"""Statistics of a sample of dense rows, which the planning of several searchers shares."""

import math
from typing import NamedTuple

import numpy as np

from nearkin.kernels.distance import DistanceComputer, DistanceKernel
from nearkin.utils.arrays import Floats, divide_round_up

_CONCENTRATION_QUERY_COUNT = 12


def fit_center_and_unit(points: Floats, axis_scales: Floats) -> tuple[Floats, float]:
    """Return a center that ignores outliers, and the power of two that scales residuals near 1."""
    subsample = points[:: 1 + len(points) // 16]
    median = np.sort(subsample, axis=0)[len(subsample) // 2]
    with np.errstate(over="ignore", invalid="ignore"):
        residuals = points - median
        norms = np.fmin(np.abs(residuals * axis_scales).max(axis=1), np.inf)  # without NaN
        # The median of the non-zero norms.
        typical_norm = np.sort(norms)[(len(norms) + np.count_nonzero(norms == 0) - 1) // 2]
        center = median + residuals[norms <= 8 * typical_norm].mean(axis=0)
    center[~np.isfinite(center)] = 0
    exponent = min(max(math.frexp(typical_norm)[1], -1000), 1000)
    return center, math.ldexp(1, -exponent)


class Concentration(NamedTuple):
    """For a few rows, the distance to the nearest row of a sample, relative to two quantiles.

    No index prunes rows for which these are near 1 (Beyer et al., "When Is 'Nearest Neighbor'
    Meaningful?", 1999).
    """

    first_quintile_ratios: Floats
    median_ratios: Floats


def measure_concentration(points: Floats, norm: DistanceKernel) -> Concentration:
    computer = DistanceComputer(norm, points)
    queries = points[:: divide_round_up(len(points), _CONCENTRATION_QUERY_COUNT)]
    distances = np.sort([computer.compute_distances(query) for query in queries])
    # The first distance is that of a query to itself.
    nearest = distances[:, min(1, len(points) - 1)]
    with np.errstate(divide="ignore", invalid="ignore"):
        return Concentration(
            nearest / distances[:, len(points) // 5], nearest / distances[:, len(points) // 2]
        )
