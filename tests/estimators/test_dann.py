"""`DANNClassifier`, against its definition."""

import numpy as np
import pytest
from sklearn import datasets

import nearkin as nk
from tests import oracle


def test_dann_has_lower_error_than_knn_on_shell_dataset(rng):
    train, test = nk.datasets.shell(250, rng), nk.datasets.shell(500, rng)
    dann_error, knn_error = (
        1 - model.fit(*train).score(*test)
        for model in (nk.DANNClassifier(), nk.KNeighborsClassifier())
    )
    assert dann_error < 0.75 * knn_error


@pytest.mark.parametrize("feature_count", [4, 45])
def test_dann_matches_definition(rng, feature_count):
    X, y, queries = (
        rng.standard_normal((120, feature_count)),
        rng.integers(3, size=120),
        rng.standard_normal((12, feature_count)),
    )
    model = nk.DANNClassifier(neighborhood_size=30, epsilon=0.5, weights="distance").fit(X, y)
    for query, probabilities, distances, ids in zip(
        queries, model.predict_proba(queries), *model.kneighbors(queries, 30), strict=True
    ):
        weights = (1 - (distances / distances[-1]) ** 3) ** 3 + 1e-17
        weights /= weights.sum()
        means = np.array(
            [np.average(X[ids], axis=0, weights=weights * (y[ids] == label)) for label in y[ids]]
        )
        within, between = (
            differences.T * weights @ differences
            for differences in (X[ids] - means, means - weights @ X[ids])
        )
        inverse = np.linalg.inv(
            within
            + (1e-3 + max(0, 2 * feature_count / 27 - 1))
            * np.trace(within)
            / feature_count
            * np.eye(feature_count)
        )
        adapted = oracle.compute_distances(
            [query], X[ids], "mahalanobis", VI=inverse @ between @ inverse + 0.5 * inverse
        )[0]
        votes = np.bincount(
            y[ids][adapted.argsort()[:5]], 1 / np.sort(adapted)[:5].astype(float), 3
        )
        np.testing.assert_allclose(probabilities, votes / votes.sum(), atol=1e-6)


def test_dann_handles_constant_and_repeated_features():
    X, y = datasets.load_digits(return_X_y=True)
    assert (nk.DANNClassifier().fit(X, y).predict(None) == y).mean() > 0.98
    duplicates = np.repeat([[0.0, 1], [1, 1]], 30, axis=0)
    assert nk.DANNClassifier().fit(duplicates, np.repeat([0, 1], 30)).predict(
        [[0.2, 1], [1, 1]]
    ).tolist() == [0, 1]
