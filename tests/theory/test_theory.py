"""Each closed form is compared with a simulation."""

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin import datasets, theory

THREE_CLASSES = datasets.GaussianMixture([[[0, 0]], [[1.5, 0]], [[0, 1.5]]], spread=0.8)


@pytest.mark.parametrize("mixture", [datasets.GaussianMixture(), THREE_CLASSES])
def test_bayes_error_and_nearest_neighbor_limit_match_simulation(mixture):
    X, y = mixture.sample(60_000)
    probabilities = mixture.predict_proba(X)
    bayes = theory.bayes_error(probabilities)
    limit = theory.nearest_neighbor_limit(probabilities)
    assert bayes == pytest.approx(np.mean(mixture.predict(X) != y), abs=0.005)
    leave_one_out_predictions = nk.KNeighborsClassifier(1).fit(X, y).predict(None)
    assert limit == pytest.approx(np.mean(leave_one_out_predictions != y), abs=0.007)


@pytest.mark.parametrize("n_classes", [2, 3, 10])
def test_cover_hart_bounds_are_valid_tight_and_invertible(rng, n_classes):
    for dirichlet_alpha in (0.05, 1, 20):
        probabilities = rng.dirichlet(np.full(n_classes, dirichlet_alpha), 200)
        bayes = theory.bayes_error(probabilities)
        limit = theory.nearest_neighbor_limit(probabilities)
        lower, upper = theory.cover_hart_bounds(bayes, n_classes)
        assert bayes == lower <= limit <= upper <= 2 * bayes
        assert theory.bayes_error_range(upper, n_classes) == pytest.approx((bayes, upper))
        uniform_errors = [[1 - bayes, *[bayes / (n_classes - 1)] * (n_classes - 1)]]
        assert theory.nearest_neighbor_limit(uniform_errors) == pytest.approx(upper)


def test_error_bounds_match_known_values():
    assert theory.cover_hart_bounds(0.1) == pytest.approx((0.1, 0.18))
    assert theory.bayes_error([0.9, 0.2]) == pytest.approx(0.15)
    assert theory.nearest_neighbor_limit([0.9, 0.2]) == pytest.approx(0.25)
    assert theory.bayes_error_range(0, 5) == (0, 0)
    assert theory.bayes_error_range(0.7, 2) == (0.5, 0.5)


@pytest.mark.parametrize("weights", ["uniform", "distance", "tricube", "optimal"])
def test_bias_variance_matches_resampled_noise(rng, weights):
    X, _ = datasets.noisy_sine(60)
    queries = np.linspace(0, 6, 50)[:, None]
    decomposition = theory.bias_variance(np.sin, X, queries, [1, 7, 60], 0.3, weights=weights)
    noisy_targets = np.sin(X) + rng.normal(0, 0.3, (60, 4000))
    for k_index, k in enumerate(decomposition.k):
        predictions = (
            nk.KNeighborsRegressor(k, weights=weights).fit(X, noisy_targets).predict(queries)
        )
        bias = predictions.mean(axis=1) - np.sin(queries[:, 0])
        assert decomposition.squared_bias[k_index] == pytest.approx(
            np.mean(bias**2), rel=0.03, abs=3e-4
        )
        assert decomposition.variance[k_index] == pytest.approx(
            predictions.var(axis=1).mean(), rel=0.06
        )
    if weights == "uniform":
        assert decomposition.variance == pytest.approx(0.09 / decomposition.k)
        assert decomposition.best_k == 7


def test_relative_spread_and_contrast_match_known_values():
    assert theory.relative_spread([1, 3]) == 0.5
    assert theory.relative_contrast([[2, 3, 8], [1, 1, 2], [1, 9, 10]]) == 3
    assert theory.relative_contrast([0, 1]) == np.inf
    assert theory.relative_contrast([0, 0]) == theory.relative_spread([0, 0]) == 0


@pytest.mark.parametrize(("feature_count", "relative_error"), [(2, 0.12), (10, 0.04), (300, 0)])
def test_cube_spread_matches_simulation(feature_count, relative_error):
    rows = datasets.uniform_cube(1000, feature_count)
    queries = datasets.uniform_cube(400, feature_count, 1)
    result = theory.concentration(rows, queries)
    np.testing.assert_allclose(result.distances, np.sort(cdist(queries, rows)))
    assert theory.cube_spread(feature_count) / result.spread == pytest.approx(
        1 - relative_error, abs=0.02
    )


def test_concentration_excludes_each_query_row(rng):
    rows = rng.random((40, 3))
    expected = np.sort(cdist(rows, rows, "cityblock"))[:, 1:]
    for X in (rows, sparse.csr_array(rows)):
        np.testing.assert_allclose(theory.concentration(X, metric="l1").distances, expected)


@pytest.mark.parametrize("feature_count", [1, 10, 100])
def test_neighborhood_edge_encloses_requested_fraction(feature_count):
    is_inside = datasets.uniform_cube(20_000, feature_count).max(
        axis=1
    ) <= theory.neighborhood_edge(0.1, feature_count)
    assert is_inside.mean() == pytest.approx(0.1, abs=0.007)


@pytest.mark.parametrize(
    ("sample_count", "feature_count"), [(1, 2), (50, 1), (200, 3), (30, 8), (100, 40), (5, 500)]
)
def test_expected_nearest_distance_matches_simulation(rng, sample_count, feature_count):
    points = rng.random(
        (min(2_000_000 // (sample_count * feature_count), 50_000), sample_count, feature_count)
    )
    for origin, scale in ((0, 1), (0.5, 0.5)):
        nearest = np.linalg.norm(points - origin, axis=2).min(axis=1)
        expected = scale * theory.expected_nearest_distance(sample_count, feature_count)
        assert expected == pytest.approx(nearest.mean(), abs=4 * stats.sem(nearest))


def test_expected_nearest_distance_matches_closed_forms():
    assert theory.expected_nearest_distance(10**12, 1) == pytest.approx(
        1 / (10**12 + 1), rel=1e-9, abs=0
    )
    square = (np.sqrt(2) + np.arcsinh(1)) / 3
    assert theory.expected_nearest_distance(1, 2) == pytest.approx(square, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.bayes_error, ([0.5, 1.2],), "from 0 to 1, but one is 1.2"),
        (theory.bayes_error, ([np.nan],), "from 0 to 1"),
        (theory.bayes_error, ([],), "shape"),
        (theory.nearest_neighbor_limit, ([[0.5, 0.5], [0.5, 0.6]],), "row 1 sums to 1.1"),
        (theory.cover_hart_bounds, (0.6, 2), "guessing among 2 classes"),
        (theory.cover_hart_bounds, (0.1, 1), "n_classes"),
        (theory.bayes_error_range, (1.1, 2), "nearest_neighbor_error"),
        (theory.neighborhood_edge, (-0.1, 2), "fraction"),
        (theory.cube_spread, (0,), "n_features"),
        (theory.expected_nearest_distance, (10, 10**6), "at most 100,000"),
        (theory.relative_contrast, ([1, -1],), "non-negative"),
        (theory.relative_spread, ([1],), "at least 2 rows"),
        (theory.concentration, ([[1], [2]],), "at least 3 rows"),
        (theory.bias_variance, (np.sin, [[0], [1]], [[0]], 3, 0.1), "from 1 to the 2 rows"),
        (theory.bias_variance, (np.sin, [[0], [1]], [[0]], 1, -1), "noise"),
        (theory.bias_variance, (np.sin, [[0, 1]], [[0, 1]], 1, 1), "one finite number"),
    ],
)
def test_theory_functions_reject_invalid_arguments(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
