"""Exact results on nearest neighbors: error bounds, bias and variance, distance concentration."""

from nearkin.theory.bounds import (
    bayes_error,
    bayes_error_range,
    cover_hart_bounds,
    nearest_neighbor_limit,
)
from nearkin.theory.dimension import (
    Concentration,
    concentration,
    cube_spread,
    expected_nearest_distance,
    neighborhood_edge,
    relative_contrast,
    relative_spread,
)
from nearkin.theory.regression import BiasVariance, bias_variance

__all__ = [
    "BiasVariance",
    "Concentration",
    "bayes_error",
    "bayes_error_range",
    "bias_variance",
    "concentration",
    "cover_hart_bounds",
    "cube_spread",
    "expected_nearest_distance",
    "nearest_neighbor_limit",
    "neighborhood_edge",
    "relative_contrast",
    "relative_spread",
]
