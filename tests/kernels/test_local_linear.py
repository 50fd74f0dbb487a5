"""Local linear weights, at sizes on both sides of a block boundary."""

import numpy as np
import pytest

from nearkin.kernels.local_linear import apply_local_linear_weights
from nearkin.kernels.voting import NeighborWeights
from nearkin.utils.arrays import compute_offsets


@pytest.mark.parametrize("feature_count", [1, 5, 6, 7, 18, 19, 24, 25, 45])
def test_local_linear_weights_evaluate_ridge_regression(rng, feature_count):
    rows = rng.random((50, feature_count))
    y = rng.random(50)
    counts = np.array([40, 2, 8, 0, 17, 9, 50])
    queries = rng.random((len(counts), feature_count))
    offsets = compute_offsets(counts)
    ids = np.concatenate([rng.permutation(50)[:count] for count in counts])
    weights = rng.random(len(ids))
    voters = NeighborWeights(ids, weights.copy(), offsets, counts)
    apply_local_linear_weights(voters, rows, queries, 0.01)
    for query in np.flatnonzero(counts):
        entries = slice(offsets[query], offsets[query + 1])
        X = rows[ids[entries]]
        targets = y[ids[entries]]
        fractions = weights[entries] / weights[entries].sum()
        centered = X - fractions @ X
        scatter = centered.T * fractions @ centered
        scatter += 0.01 * np.trace(scatter) / feature_count * np.eye(feature_count)
        slope = np.linalg.solve(scatter, centered.T * fractions @ targets)
        expected = fractions @ targets + slope @ (queries[query] - fractions @ X)
        assert voters.weights[entries] @ targets == pytest.approx(expected, rel=1e-9)


def test_local_linear_weights_do_not_depend_on_other_queries(rng):
    rows = rng.random((50, 5))
    counts = rng.integers(1, 50, size=11)
    queries = rng.random((len(counts), 5))
    offsets = compute_offsets(counts)
    ids = rng.integers(50, size=offsets[-1])
    together = NeighborWeights(ids, rng.random(len(ids)), offsets, counts)
    separate_weights = together.weights.copy()
    apply_local_linear_weights(together, rows, queries, 0.01)
    for query in range(len(counts)):
        voters = NeighborWeights(ids, separate_weights, offsets[query:], counts[query : query + 1])
        apply_local_linear_weights(voters, rows, queries[query : query + 1], 0.01)
    np.testing.assert_array_equal(separate_weights, together.weights)
