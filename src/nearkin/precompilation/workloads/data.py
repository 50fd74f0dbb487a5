"""Seeded synthetic inputs."""

import numpy as np
from numpy.typing import DTypeLike

from nearkin.utils.arrays import Array

FLOAT_DTYPES = tuple(map(np.dtype, (np.float32, np.float64)))


def generate_rows(row_count: int, feature_count: int, dtype: DTypeLike = np.float64) -> Array:
    """Return rows in [0, 1), or in [0, 100) for an integer `dtype`."""
    rows = np.random.default_rng(0).random((row_count, feature_count))
    return (rows * 100 if np.issubdtype(dtype, np.integer) else rows).astype(dtype)


def generate_clusters(row_count: int, feature_count: int, dtype: DTypeLike = np.float32) -> Array:
    """Return clustered rows near a subspace of few dimensions, which approximate search suits."""
    rng = np.random.default_rng(0)
    points = 4 * rng.standard_normal((16, 6))[rng.integers(16, size=row_count)]
    points += rng.standard_normal(points.shape)
    noise = 0.01 * rng.standard_normal((row_count, feature_count))
    return (points @ rng.standard_normal((6, feature_count)) + noise).astype(dtype)
