"""The kernels behind learned feature weights, at sizes on both sides of a block boundary."""

import numpy as np
import pytest

from nearkin.kernels.pair_differences import PairDifferences


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    ("feature_count", "neighbor_count", "anchor_count"),
    [(1, 1, 3), (16, 8, 5), (35, 7, 9), (3, 4, 0)],
)
def test_weighted_sums_match_numpy(rng, power, feature_count, neighbor_count, anchor_count):
    points = rng.standard_normal((20, feature_count))
    anchors = rng.integers(20, size=anchor_count)
    neighbors = rng.integers(20, size=(anchor_count, neighbor_count))
    terms = np.abs(points[neighbors.T] - points[anchors]) ** power
    differences = PairDifferences(points, anchors, neighbors, power)
    feature_weights = rng.random(feature_count)
    pair_weights = rng.random((neighbor_count, anchor_count))
    np.testing.assert_allclose(
        differences.sum_by_pair(feature_weights), terms @ feature_weights, rtol=1e-4
    )
    np.testing.assert_allclose(
        differences.sum_by_column(pair_weights), np.tensordot(pair_weights, terms), rtol=1e-4
    )
