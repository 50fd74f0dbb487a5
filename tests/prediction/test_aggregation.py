"""Kernels, weights and tie rules, against their definitions."""

import numpy as np
import pytest
from scipy.stats import norm

import nearkin as nk
from nearkin.prediction.weights import WEIGHT_KERNELS
from tests import oracle

PODS = [[5, 4], [2, 3], [5.5, 1.5], [4, 0.5], [5.9, 4.9], [1, 5], [2.5, 6], [8, 6]]
VARIETIES = list("BABABAAB")


def compute_reference_weights(kernel, distances, k, feature_count, bandwidth=None):
    d = distances[:, :k]
    rank = np.arange(1.0, k + 1)
    u = np.clip(
        d / (bandwidth or distances[:, min(k, distances.shape[1] - 1), None]), 1e-6, 1 - 1e-6
    )
    q = -norm.ppf(1 / (2 * (k + 1)))
    increments = rank ** (1 + 2 / feature_count) - (rank - 1) ** (1 + 2 / feature_count)
    return (
        np.ones_like(d)
        * {
            "uniform": 1,
            "distance": 1 / d,
            "distance_squared": d**-2,
            "triangular": 1 - u,
            "epanechnikov": 1 - u**2,
            "tricube": (1 - u**3) ** 3,
            "gaussian": np.exp(-((d / bandwidth if bandwidth else q * u) ** 2) / 2),
            "rank": k + 1 - rank,
            "optimal": (
                1 + feature_count / 2 - feature_count / (2 * k ** (2 / feature_count)) * increments
            )
            / k,
        }[kernel]
    )


@pytest.mark.parametrize("kernel", WEIGHT_KERNELS)
@pytest.mark.parametrize(("k", "bandwidth"), [(7, None), (7, 0.4), (60, None)])
def test_kernels_match_definitions_with_sample_weights(rng, kernel, k, bandwidth):
    X, queries, labels, weights = (
        rng.random((60, 3)),
        rng.random((15, 3)),
        rng.integers(3, size=60),
        rng.uniform(0.5, 2, 60),
    )
    table = oracle.compute_distances(queries, X).astype(float)
    ids = oracle.find_nearest_ids(table, k)
    votes = compute_reference_weights(kernel, np.sort(table), k, 3, bandwidth) * weights[ids]
    probabilities = np.einsum("qk,qkc->qc", votes, np.eye(3)[labels[ids]]) / votes.sum(
        axis=1, keepdims=True
    )
    classifier = nk.KNeighborsClassifier(k, weights=kernel, bandwidth=bandwidth).fit(
        X, labels, weights
    )
    np.testing.assert_allclose(classifier.predict_proba(queries), probabilities, atol=1e-5)
    np.testing.assert_array_equal(classifier.predict(queries), probabilities.argmax(axis=1))
    regressor = nk.KNeighborsRegressor(k, weights=kernel, bandwidth=bandwidth).fit(
        X, labels, weights
    )
    np.testing.assert_allclose(regressor.predict(queries), probabilities @ [0, 1, 2], atol=1e-5)


def test_worked_example_has_documented_votes():
    def fit_model(**parameters):
        return nk.KNeighborsClassifier(4, **parameters).fit(PODS, VARIETIES)

    assert [
        fit_model(tied_votes=rule).predict([[4, 3]])[0] for rule in ("lowest", "nearest", "reduce")
    ] == ["A", "B", "B"]
    np.testing.assert_allclose(
        fit_model(weights="distance").predict_proba([[4, 3]]), [[0.4330, 0.5670]], atol=5e-5
    )


def test_reduce_tie_rule_differs_from_nearest():
    X, y = [[1], [2], [3], [4]], list("abba")
    assert [
        nk.KNeighborsClassifier(4, tied_votes=rule).fit(X, y).predict([[0]])[0]
        for rule in ("nearest", "reduce")
    ] == ["a", "b"]


def test_random_ties_are_unbiased_seeded_and_batch_independent(rng):
    queries = rng.random((2000, 1))
    first, second = (
        nk.KNeighborsClassifier(4, tied_votes="random", random_state=seed).fit(
            [[0], [1], [2], [3]], [0, 0, 1, 1]
        )
        for seed in (1, 2)
    )
    predictions = first.predict(queries)
    assert 0.45 < predictions.mean() < 0.55
    assert 0.45 < (predictions == second.predict(queries)).mean() < 0.55
    np.testing.assert_array_equal(first.predict(queries[::-3]), predictions[::-3])


@pytest.mark.parametrize("seed", [np.int32(3), -1, 2**64 - 1])
def test_any_integer_seeds_random_ties(seed):
    model = nk.KNeighborsClassifier(2, tied_votes="random", random_state=seed)
    assert model.fit([[0], [1]], [0, 1]).predict([[0]]) in (0, 1)


@pytest.mark.parametrize("kernel", ["distance", "distance_squared"])
def test_zero_distance_neighbors_take_all_weight(kernel):
    assert (
        nk.KNeighborsRegressor(3, weights=kernel)
        .fit([[0], [0], [1e-9]], [1, 3, 100])
        .predict([[0]])
        == 2
    )


@pytest.mark.parametrize("kernel", WEIGHT_KERNELS)
def test_shared_ties_make_the_row_order_irrelevant(rng, kernel):
    X, y, queries = rng.integers(0, 4, (200, 2)), rng.random(200), rng.integers(0, 8, (40, 2)) / 2
    predictions = [
        nk.KNeighborsRegressor(9, weights=kernel, tied_rows="share")
        .fit(X[order], y[order])
        .predict(queries)
        for order in (np.arange(200), rng.permutation(200))
    ]
    np.testing.assert_allclose(*predictions)


def test_tied_rows_share_the_remaining_vote():
    model = nk.KNeighborsClassifier(2, tied_rows="share").fit(
        [[0], [1], [1], [-1], [5]], list("abbca")
    )
    np.testing.assert_allclose(model.predict_proba([[0]]), [[1 / 2, 1 / 3, 1 / 6]])


def test_zero_weight_rows_are_not_neighbors(rng):
    X, y, has_weight = rng.random((50, 2)), rng.random(50), rng.random(50) < 0.5
    weighted = nk.KNeighborsRegressor().fit(X, y, has_weight)
    np.testing.assert_array_equal(
        weighted.predict(X), nk.KNeighborsRegressor().fit(X[has_weight], y[has_weight]).predict(X)
    )
    assert has_weight[weighted.kneighbors(X)[1]].all()


@pytest.mark.parametrize(
    ("class_weight", "expected"), [("balanced", [0.5, 0.5]), ({"b": 9}, [0.25, 0.75])]
)
def test_class_weight_multiplies_votes(class_weight, expected):
    for model in (
        nk.KNeighborsClassifier(4, class_weight=class_weight),
        nk.RadiusNeighborsClassifier(9, class_weight=class_weight),
    ):
        np.testing.assert_allclose(
            model.fit([[0], [1], [2], [3]], list("aaab")).predict_proba([[0]]), [expected]
        )


@pytest.mark.parametrize("k", [1, 4, 5, 60])
def test_weighted_median_matches_repeated_values(rng, k):
    X, y, weights = rng.random((80, 2)), rng.random((80, 2)), rng.integers(1, 4, 80)
    model = nk.KNeighborsRegressor(k, aggregate="median").fit(X, y, weights)
    expected = [
        np.median(np.repeat(y[ids], weights[ids], axis=0), axis=0) for ids in model.kneighbors()[1]
    ]
    np.testing.assert_allclose(model.predict(None), expected)


@pytest.mark.parametrize("feature_count", [2, 30])
def test_linear_aggregate_matches_ridge_regression(rng, feature_count):
    X, y, queries = (
        rng.random((100, feature_count)),
        rng.random(100),
        rng.random((10, feature_count)),
    )
    model = nk.KNeighborsRegressor(12, weights="distance", aggregate="linear", ridge=0.1).fit(X, y)
    for query, prediction, distances, ids in zip(
        queries, model.predict(queries), *model.kneighbors(queries), strict=True
    ):
        weights = 1 / distances / (1 / distances).sum()
        centered = X[ids] - weights @ X[ids]
        scatter = centered.T * weights @ centered
        slope = np.linalg.solve(
            scatter + 0.1 * np.trace(scatter) / feature_count * np.eye(feature_count),
            centered.T * weights @ y[ids],
        )
        assert prediction == pytest.approx(weights @ y[ids] + slope @ (query - weights @ X[ids]))


def test_linear_aggregate_of_identical_rows_is_mean():
    assert nk.KNeighborsRegressor(3, aggregate="linear").fit([[0.1, 7]] * 3, [1, 2, 6]).predict(
        [[5, 5]]
    ) == pytest.approx(3)


def test_radius_is_default_bandwidth():
    model = nk.RadiusNeighborsRegressor(4, weights="triangular").fit([[1], [3], [9]], [10, 2, 99])
    assert model.predict([[0]]) == pytest.approx(0.75 * 10 + 0.25 * 2)


def test_invalid_weights_are_rejected():
    with pytest.raises(ValueError, match="'weights' parameter must be one of"):
        nk.KNeighborsRegressor(weights=np.ones(8)).fit(PODS, range(8))
    with pytest.raises(ValueError, match="inner products"):
        nk.KNeighborsRegressor(weights="distance", metric="inner_product").fit(PODS, range(8))
    with pytest.raises(ValueError, match="finite weight"):
        nk.KNeighborsRegressor(weights=lambda distances: distances + np.inf).fit(
            PODS, range(8)
        ).predict(PODS)
    with pytest.raises(ValueError, match="zero weight"):
        nk.KNeighborsRegressor(weights=np.zeros_like).fit(PODS, range(8)).predict(PODS)
    with pytest.raises(ValueError, match="non-negative"):
        nk.KNeighborsRegressor().fit(PODS, range(8), [-1] + [1] * 7)


@pytest.mark.parametrize("weights", ["uniform", "distance", "rank"])
def test_means_of_the_largest_targets_do_not_overflow(rng, weights):
    X, y, queries = rng.random((30, 2)), rng.uniform(-0.5, 1, (30, 2)), rng.random((20, 2))
    small, large = (
        nk.KNeighborsRegressor(weights=weights).fit(X, y * scale).predict(queries)
        for scale in (1, 1.7e308)
    )
    np.testing.assert_allclose(large / 1.7e308, small, atol=1e-14)
    largest = np.full(30, np.finfo(float).max)
    actual = nk.KNeighborsRegressor(7, weights=weights).fit(X, largest).predict(queries)
    np.testing.assert_allclose(actual, largest[0], rtol=1e-14)


def test_values_whose_sums_would_overflow_are_rejected(rng):
    X, y = rng.random((30, 2)), rng.random(30)
    with pytest.raises(ValueError, match="weight reaches 1e"):
        nk.KNeighborsRegressor().fit(X, y, np.full(30, 1e308))
    with pytest.raises(ValueError, match="y reaches"):
        nk.AutoKNNRegressor().fit(X, y * -1e308)
    weighted_predictions = nk.KNeighborsRegressor().fit(X, y * 1e100, np.full(30, 1e280)).predict(X)
    np.testing.assert_allclose(
        weighted_predictions / 1e100, nk.KNeighborsRegressor().fit(X, y).predict(X)
    )
