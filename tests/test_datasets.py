"""Each data set is compared with its definition."""

import numpy as np
import pytest
from scipy import stats

from nearkin import datasets


def test_gaussian_mixture_probabilities_match_densities():
    mixture = datasets.GaussianMixture()
    X = mixture.sample(50)[0]
    component_densities = [
        [stats.multivariate_normal(center, 0.55**2).pdf(X) for center in centers]
        for centers in mixture.centers
    ]
    densities = np.sum(component_densities, axis=1).T
    np.testing.assert_allclose(mixture.predict_proba(X), densities / densities.sum(axis=1)[:, None])
    assert mixture.predict_proba([[1e3, 0]]).sum() == 1


def test_noisy_sine_has_documented_distribution():
    X, y = datasets.noisy_sine(20_000, noise=0.2)
    assert stats.kstest(X[:, 0], "uniform", (0, 2 * np.pi)).pvalue > 0.001
    assert stats.kstest((y - np.sin(X[:, 0])) / 0.2, "norm").pvalue > 0.001


def test_add_noise_features_is_independent_of_input():
    cube = datasets.uniform_cube(2000, 2)
    extended = datasets.add_noise_features(cube, 2, scale=3)  # the same seed, and the same shape
    np.testing.assert_array_equal(extended[:, :2], cube)
    assert np.abs(np.corrcoef(extended.T) - np.eye(4)).max() < 0.1
    assert 2.99 < np.abs(extended[:, 2:]).max() <= 3


def test_shell_has_documented_distribution():
    X, y = datasets.shell(2000)
    reference = np.random.default_rng(1).chisquare(10, 300_000)
    squared_norms = (X**2).sum(axis=1)
    assert (
        stats.ks_2samp(
            squared_norms[y == 0], reference[(reference > 22.4) & (reference < 40)]
        ).pvalue
        > 0.001
    )
    assert stats.ks_2samp(squared_norms[y == 1], reference).pvalue > 0.001


@pytest.mark.parametrize(
    "generate", [datasets.GaussianMixture().sample, datasets.noisy_sine, datasets.shell]
)
def test_random_state_makes_data_set_reproducible(generate):
    first, repeated, other = (generate(20, random_state=seed)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (datasets.GaussianMixture, ([[0, 1]],), "n_classes, n_components, n_features"),
        (datasets.GaussianMixture, ([[[0]]], 0), "spread"),
        (datasets.GaussianMixture().predict, ([[0, 1, 2]],), "3 features"),
        (datasets.noisy_sine, (0,), "n_samples"),
        (datasets.add_noise_features, ([[0]], -1), "n_features"),
    ],
)
def test_data_sets_reject_invalid_arguments(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
