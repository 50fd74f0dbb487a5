"""An explanation's weights and targets must reproduce the model's prediction."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neighbors
from sklearn.metrics import pairwise
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.auto import trials
from tests.samples import generate_homes


def reconstruct_prediction(explanation, y):
    """Return the probabilities or the value implied by the neighbors and their weights."""
    np.testing.assert_array_equal(explanation.targets, y[explanation.ids])
    votes = explanation.targets
    if explanation.classes is not None:
        votes = explanation.targets[:, None] == explanation.classes
    assert explanation.weights.sum() + explanation.prior_weight == pytest.approx(1)
    return explanation.weights @ votes + explanation.prior_weight * explanation.prior


def assert_explains_predictions(model, X, y):
    explanations = nk.explain(model, X)
    np.testing.assert_array_equal(
        [explanation.prediction for explanation in explanations], model.predict(X)
    )
    expected = getattr(model, "predict_proba", model.predict)(X)
    actual = np.reshape(
        [reconstruct_prediction(explanation, y) for explanation in explanations], expected.shape
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    for explanation in explanations:
        assert (np.diff(np.abs(explanation.weights)) <= 1e-15).all()
        assert explanation.contributions.shape == (len(explanation.ids), len(explanation.columns))
        np.testing.assert_allclose(
            explanation.contributions.sum(axis=1), explanation.distances, atol=1e-9
        )
    return explanations


@pytest.mark.parametrize(
    "model",
    [
        nk.KNeighborsClassifier(),
        nk.KNeighborsClassifier(7, weights="gaussian", class_weight="balanced", p=1),
        nk.KNeighborsClassifier(4, tied_rows="share", tied_votes="nearest", metric="hamming"),
        nk.KNeighborsClassifier(metric="cosine", weights="distance"),
        nk.KNeighborsClassifier(metric="gower"),
        nk.KNeighborsRegressor(metric="chebyshev", weights="triangular"),
        nk.KNeighborsRegressor(12, aggregate="linear"),
        nk.RadiusNeighborsClassifier(2.5, weights="tricube"),
        nk.RadiusNeighborsRegressor(2.5),
        nk.DANNClassifier(),
        nk.KNeighborsClassifierCV(n_neighbors=[3, 5], scaling=["standard"]),
        make_pipeline(StandardScaler(), nk.KNeighborsRegressor()),
    ],
    ids=lambda model: " ".join(str(model).split()),
)
def test_estimator_weights_reproduce_prediction(rng, model):
    X = pd.DataFrame(rng.standard_normal((130, 3)).round(1), columns=["a", "b", "c"])
    y = (X.a + rng.standard_normal(130) > 0.5).to_numpy() * 3
    explanations = assert_explains_predictions(model.fit(X[:120], y[:120]), X[120:], y)
    assert explanations[0].columns == ["a", "b", "c"]


def test_weights_and_contributions_match_formulas(rng):
    X = rng.standard_normal((60, 4))
    y = rng.standard_normal(60)
    query = rng.standard_normal((1, 4))
    model = nk.KNeighborsRegressor(weights="distance").fit(X, y)
    (explanation,) = nk.explain(model, query)
    (distances,), (ids,) = neighbors.NearestNeighbors().fit(X).kneighbors(query)
    assert explanation.ids.tolist() == ids.tolist()
    np.testing.assert_allclose(explanation.weights, 1 / distances / (1 / distances).sum())
    np.testing.assert_allclose(
        explanation.contributions, (X[ids] - query) ** 2 / distances[:, None]
    )

    (explanation,) = nk.explain(model, X[[7]] + [0, 0, 0.05, 0])
    assert (explanation.ids[0], explanation.far(0), set(explanation.near(0))) == (
        7,
        ["x2"],
        {"x0", "x1", "x3"},
    )
    assert "row 7" in repr(explanation)


def test_explain_ids_excludes_query_row(rng):
    X = rng.standard_normal((50, 2))
    y = rng.integers(3, size=50)
    model = nk.KNeighborsClassifier().fit(X, y)
    model.remove([0, 1])
    explanations = nk.explain(model, ids=[9, 4])
    np.testing.assert_array_equal(
        [explanation.probabilities for explanation in explanations],
        model.predict_proba(None)[[7, 2]],
    )
    auto_model = nk.AutoKNNClassifier(time_budget=0).fit(X, y, groups=np.arange(50) // 5)
    assert not set(nk.explain(auto_model, ids=7)[0].ids) & set(range(5, 10))
    for fitted in (model, auto_model):
        assert nk.explain(fitted, ids=[]) == []
        with pytest.raises(KeyError, match="id 50"):
            nk.explain(fitted, ids=[50])


def test_explain_handles_sparse_precomputed_and_empty_neighborhoods(rng):
    X = sparse.random_array((60, 5000), density=0.01, rng=rng).tocsr()
    y = rng.integers(2, size=60)
    for model in (nk.KNeighborsClassifier(metric="cosine"), nk.AutoKNNClassifier()):
        (explanation,) = assert_explains_predictions(model.fit(X[1:], y[1:]), X[:1], y[1:])
        nonzero_features = np.union1d(X[:1].indices, X[explanation.ids + 1].indices)
        assert explanation.columns == [f"x{feature}" for feature in nonzero_features]

    distances = pairwise.euclidean_distances(X)
    model = nk.KNeighborsClassifier(metric="precomputed").fit(distances, y)
    (explanation,) = nk.explain(model, distances[:1])
    assert (explanation.ids.tolist(), explanation.columns, explanation.far(0)) == (
        np.argsort(distances[0])[:5].tolist(),
        [],
        [],
    )

    model = nk.RadiusNeighborsClassifier(0.1, outlier_label="most_frequent")
    (explanation,) = nk.explain(model.fit([[0], [1], [2]], ["a", "b", "b"]), [[9]])
    assert (explanation.prediction, len(explanation.ids)) == ("b", 0)
    with pytest.raises(TypeError, match="not a KNeighborsClassifier from sklearn"):
        nk.explain(neighbors.KNeighborsClassifier(), [[0]])


def test_ensemble_weights_reproduce_prediction(rng, monkeypatch):
    monkeypatch.setattr(trials, "_MIN_GAIN_PER_COST", -1)  # keep every member
    X, price = generate_homes(rng, 420)
    queries = X[400:].astype(object)
    queries.loc[400, "area"] = np.nan
    queries.loc[401] = None
    queries.loc[402:405, "kind"] = "igloo"
    X.loc[380:399, "kind"] = "igloo"
    labels = np.where(np.arange(420) >= 390, "new", np.where(price > 17, "expensive", "cheap"))
    for model, y in [
        (nk.AutoKNNClassifier(class_weight="balanced"), labels),
        (nk.AutoKNNRegressor(), price),
    ]:
        model.fit(X[:380], y[:380]).add(X[380:400], y[380:400])
        model.remove(range(0, 400, 9))
        explanations = assert_explains_predictions(model, queries, y)
        assert len({vote["view"] for vote in model.describe()}) > 1
        assert all((explanation.ids % 9).all() for explanation in explanations)
        assert 0 < explanations[0].prior_weight < explanations[1].prior_weight == 1
        assert [explanation.unusual for explanation in explanations] == model.unusual(
            queries
        ).tolist()
    assert any(vote["ridge"] for vote in model.describe())
    typical = np.mean([explanation.typical for explanation in explanations[6:]], axis=0)
    assert explanations[6].columns[typical.argmax()] == "area"
    assert 0.6 < typical.sum() < 1.5


def test_geographic_distances_are_in_kilometers():
    cities = pd.DataFrame(
        {"lat": [51.5074, 48.8566, 40.7128, -33.87], "lon": [-0.1278, 2.3522, -74.006, 151.21]}
    )
    model = nk.AutoKNNRegressor(n_neighbors=2, metric="haversine").fit(cities[1:], [1, 2, 3])
    (explanation,) = nk.explain(model, cities[:1])
    expected = pairwise.haversine_distances(np.radians(cities))[0, 1:3] * 6371.0088
    assert explanation.unit == "km"
    np.testing.assert_allclose(
        [explanation.distances, explanation.kilometres["lat and lon"]], [expected] * 2
    )


def test_explain_returns_one_probability_vector_per_output(rng):
    X = rng.standard_normal((40, 2))
    y = np.column_stack([rng.integers(2, size=40), rng.integers(3, size=40)])
    model = nk.KNeighborsClassifier(tied_rows="share").fit(X, y)
    probabilities = model.predict_proba(X[:3])
    for query_index, explanation in enumerate(nk.explain(model, X[:3])):
        np.testing.assert_array_equal(explanation.targets, y[explanation.ids])
        for output in range(2):
            np.testing.assert_array_equal(explanation.classes[output], model.classes_[output])
            np.testing.assert_array_equal(
                explanation.probabilities[output], probabilities[output][query_index]
            )
