"""Fitting and prediction on raw tables."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import datasets, metrics
from sklearn.exceptions import NotFittedError

import nearkin as nk
from nearkin.auto.estimators import get_auto_model
from tests.samples import generate_homes


def test_fit_infers_roles_and_learns_target(homes_regressor):
    model, _, (X, y) = homes_regressor
    assert model.ignored_ == {
        "listing_id": "id",
        "row": "id",
        "code": "id",
        "country": "constant",
        "notes": "id",  # one phrase and a serial number
    }
    used_roles = [role for name, role in model.roles_.items() if name not in model.ignored_]
    assert used_roles == [
        "number",
        *["category"] * 3,
        "ordinal",
        "category",
        "date",
        "latitude",
        "longitude",
    ]
    assert model.score(X, y) > 0.9
    assert -0.01 < model.score(X, y) - model.held_out_score() < 0.05  # outer folds have fewer rows
    assert sum(vote["share"] for vote in model.describe()) == pytest.approx(1)


def test_predict_matches_columns_by_name_in_any_frame(homes_regressor):
    model, _, (X, _) = homes_regressor
    X = X[:50]
    expected = model.predict(X)
    reordered = (
        X.drop(columns=list(model.ignored_))
        .iloc[:, ::-1]
        .assign(extra=1, kind=" " + X.kind.str.upper())
    )
    polars_frame = pl.DataFrame(
        {name: [None if pd.isna(cell) else cell for cell in X[name].tolist()] for name in X}
    )
    for equivalent in (
        reordered.rename(columns={"area": "Area "}),
        polars_frame,
        polars_frame.cast(pl.String),
        X.to_numpy(),
    ):
        np.testing.assert_array_equal(model.predict(equivalent), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X[7:8]), expected[7:8])
    with pytest.raises(ValueError, match=r"lacks the column 'area'\. Did you mean 'areas'"):
        model.predict(X.rename(columns={"area": "areas"}))
    with pytest.raises(ValueError, match="Row 0 of column 'area' holds 'big'"):
        model.predict(X.assign(area="big"))


def test_predict_returns_prior_when_all_values_are_missing(homes_regressor):
    model, (X, y), _ = homes_regressor
    queries = pd.DataFrame(None, index=[0, 1], columns=X.columns).assign(kind=[None, "igloo"])
    np.testing.assert_allclose(model.predict(queries), y.mean())
    lower, upper = model.predict_interval(queries)[0]
    assert ((lower <= y) & (y <= upper)).mean() > 0.85
    classifier = nk.AutoKNNClassifier().fit(X, y > np.quantile(y, 0.7))
    np.testing.assert_allclose(classifier.predict_proba(queries), [[0.7, 0.3]] * 2)
    assert classifier.predict_set(queries).all()


def test_answer_matches_separate_methods(fitted_models):
    regressor, X, _ = fitted_models["regression"]
    answers = regressor.answer(pd.concat([X] * 25), coverage=0.7)  # several batches
    np.testing.assert_array_equal(answers.predictions, np.tile(regressor.predict(X), 25))
    np.testing.assert_array_equal(answers.intervals[-500:], regressor.predict_interval(X, 0.7))
    classifier = fitted_models["classification"][0]
    answers = classifier.answer(X)
    np.testing.assert_array_equal(answers.predictions, classifier.predict(X))
    np.testing.assert_array_equal(answers.probabilities, classifier.predict_proba(X))


def test_roles_parameter_overrides_inferred_roles(homes_regressor):
    X, y = homes_regressor[1]
    model = nk.AutoKNNRegressor(roles={"area": "ignore", "row": "number"}, time_budget=0).fit(X, y)
    assert model.ignored_["area"] == "ignore"
    assert model.roles_["row"] == "number"
    assert len({vote["view"] for vote in model.describe()}) == 1
    with pytest.raises(ValueError, match="Did you mean 'area'"):
        nk.AutoKNNRegressor(roles={"aera": "ignore"}).fit(X, y)


@pytest.mark.parametrize("input_kind", ["table", "duplicates", "sparse"])
def test_fit_is_invariant_to_row_order_and_label_spelling(rng, input_kind):
    X, y = generate_homes(rng, 300)
    y = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    if input_kind != "table":
        X = (rng.random((300, 4)) < 0.3 + 0.2 * y[:, None]) * 1.0
        X = sparse.csr_array(X) if input_kind == "sparse" else X
    order = rng.permutation(300)
    labels = np.array(["z", "m", "a"])[y[order]]
    expected = nk.AutoKNNClassifier(n_jobs=1).fit(X, y).predict_proba(X)
    model = nk.AutoKNNClassifier().fit(X.iloc[order] if input_kind == "table" else X[order], labels)
    np.testing.assert_array_equal(model.predict_proba(X)[:, ::-1], expected)


def test_balanced_class_weight_raises_recall_of_rare_class():
    X, y = datasets.make_classification(
        4000, 6, weights=[0.96], class_sep=0.3, flip_y=0, random_state=1
    )
    recall, balanced_recall = (
        nk.AutoKNNClassifier(class_weight=class_weight)
        .fit(X[:2000], y[:2000])
        .predict(X[2000:])[y[2000:] == 1]
        .mean()
        for class_weight in (None, "balanced")
    )
    assert balanced_recall > recall + 0.05


def test_class_weight_integer_key_matches_numeric_text_label(rng):
    X = rng.standard_normal((60, 2))
    y = rng.choice(["1", "7"], 60)
    actual, expected = (
        nk.AutoKNNClassifier(class_weight=weights, time_budget=0).fit(X, y).predict_proba(X + 0.1)
        for weights in ({7: 5}, {"7": 5})
    )
    np.testing.assert_array_equal(actual, expected)


def test_fit_drops_missing_targets_with_warning():
    X, y = datasets.load_iris(return_X_y=True)
    for incomplete_y in (
        pl.Series([None, *y[1:].tolist()]),
        pd.Series([None, *y[1:]], dtype="Int64"),
        [np.nan, *map(str, y[1:])],
    ):
        with pytest.warns(UserWarning, match="1 of 150 rows have no target"):
            model = nk.AutoKNNClassifier().fit(X, incomplete_y)
        assert model.classes_.astype(str).tolist() == ["0", "1", "2"]


def test_fit_handles_tiny_tables_and_singleton_classes():
    model = nk.AutoKNNClassifier().fit([[0.0], [0.1], [5.0], [5.1], [9.0]], list("aabbc"))
    assert model.predict([[0.05], [5.05]]).tolist() == ["a", "b"]
    assert model.predict_set([[0.05]]).all()  # five rows cannot guarantee 90% coverage
    regressor = nk.AutoKNNRegressor().fit([[0], [1], [3]], [1, 2, 3])
    assert regressor.predict_interval([[1]]).tolist() == [[0, np.inf]]
    regressor.fit([[0], [1], [3]], [-1, 2, 3])
    assert np.isinf(regressor.predict_interval([[1]])).all()
    with pytest.raises(ValueError, match="at least 2 rows"):
        nk.AutoKNNClassifier().fit([[1]], [1])
    with pytest.raises(ValueError, match="No column can serve"):
        nk.AutoKNNClassifier().fit([[1], [1]], [0, 1])


def test_fit_uses_frequent_missing_values_and_rejects_invalid_cells(rng):
    y = rng.random(200) < 0.5
    X = pd.DataFrame({"reading": np.where(y, rng.random(200), np.nan)})
    assert nk.AutoKNNClassifier().fit(X, y).score(X, y) == 1
    with pytest.raises(ValueError, match="Row 1 of column 'reading' holds 'broken'"):
        nk.AutoKNNClassifier().fit(pd.DataFrame({"reading": [0.5, "broken", *rng.random(198)]}), y)


def test_fit_respects_fixed_k_and_metric(homes_regressor):
    X, y = (values[:200] for values in homes_regressor[1])
    (vote,) = nk.AutoKNNRegressor(n_neighbors=7).fit(X, y).describe()
    assert vote["k"] == 7
    assert vote["share"] == 1
    votes = nk.AutoKNNRegressor(metric="manhattan").fit(X, y).describe()
    assert {vote["metric"] for vote in votes} == {"manhattan"}
    model = nk.AutoKNNRegressor(n_neighbors=1, metric="haversine").fit(X[:150], y[:150])
    points = np.radians(X[["homeLat", "homeLon"]])
    nearest = metrics.pairwise.haversine_distances(points[150:], points[:150]).argmin(axis=1)
    np.testing.assert_allclose(model.predict(X[150:]), y[nearest])
    with pytest.raises(ValueError, match="needs one latitude and one longitude"):
        model.fit(X[["area"]], y)
    with pytest.raises(ValueError, match="at most the 200 rows"):
        nk.AutoKNNRegressor(n_neighbors=201).fit(X, y)


def test_fit_and_add_reject_too_many_classes():
    values = np.arange(2 * 100_001)
    with pytest.raises(ValueError, match="100,001 classes"):
        nk.AutoKNNClassifier().fit(values[:, None] / 7, values // 2)
    model = nk.AutoKNNClassifier().fit(values[:20, None] / 7, values[:20] % 2)
    with pytest.raises(ValueError, match="100,001 classes"):
        model.add(values[:, None] / 7, values // 2)
    assert model.classes_.tolist() == [0, 1]


def test_fitted_attributes_follow_latest_fit(rng):
    model = nk.AutoKNNRegressor(time_budget=0)
    with pytest.raises(NotFittedError):
        model.remove([0])
    assert not hasattr(model, "roles_")
    X = rng.standard_normal((20, 2))
    model.fit(pd.DataFrame(X, columns=["a", "b"]), X[:, 0])
    assert model.feature_names_in_.tolist() == ["a", "b"]
    model.fit(X[:, :1], X[:, 0])
    assert model.n_features_in_ == 1
    assert not hasattr(model, "feature_names_in_")


def test_set_params_after_fit_changes_thread_count_and_keeps_held_out_predictions(rng):
    X = rng.standard_normal((30, 2))
    model = nk.AutoKNNRegressor(time_budget=0).fit(X, X[:, 0]).set_params(n_jobs=1)
    held_out = get_auto_model(model).get_held_out()
    assert get_auto_model(model).ensemble.n_jobs == 1
    assert get_auto_model(model).cached_held_out is held_out
