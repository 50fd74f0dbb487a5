import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from nearkin.kernels.softmax_vote import SoftmaxVote


def compute_reference_estimates(points, targets, groups, is_classification, is_squared):
    distances = cdist(points, points, "sqeuclidean" if is_squared else "euclidean")
    distances[groups[:, None] == groups] = np.inf
    values = targets[:, None] == targets if is_classification else targets
    return (softmax(-distances, axis=1) * values).sum(axis=1)


@pytest.mark.parametrize(
    ("dtype", "is_classification", "is_squared", "tolerance"),
    [
        (np.float64, True, True, 1e-7),
        (np.float32, True, False, 1e-4),
        (np.float32, False, False, 1e-4),
    ],
)
def test_estimates_and_gradient_match_dense_reference(
    rng, dtype, is_classification, is_squared, tolerance
):
    points = rng.normal(5, 2, (37, 3))
    options = rng.integers(3, size=37), rng.integers(20, size=37), is_classification, is_squared
    queries = slice(4, 15)
    slopes = rng.normal(size=11)
    vote = SoftmaxVote(points.astype(dtype), *options)
    result = vote.compute_estimates(queries)
    gradient = np.zeros(points.shape, dtype)
    vote.add_gradient(result, slopes.astype(dtype), gradient)

    def compute_loss(values):
        return slopes @ compute_reference_estimates(values, *options)[queries]

    steps = 1e-5 * np.eye(points.size).reshape(-1, *points.shape)
    differences = [compute_loss(points + step) - compute_loss(points - step) for step in steps]
    expected_estimates = compute_reference_estimates(points, *options)[queries]
    np.testing.assert_allclose(result.estimates, expected_estimates, atol=tolerance)
    np.testing.assert_allclose(gradient.ravel(), np.array(differences) / 2e-5, atol=tolerance)


def test_query_without_voters_has_zero_estimate_and_gradient(rng):
    points = rng.normal(size=(5, 2)).astype(np.float32)
    vote = SoftmaxVote(points, np.ones(5), np.zeros(5, np.int64), True, False)
    result = vote.compute_estimates(slice(0, 5))
    assert not result.estimates.any()
    assert not result.derivatives.any()
