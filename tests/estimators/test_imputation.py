import numpy as np
import pandas as pd
import pytest
from sklearn import impute
from sklearn.utils.estimator_checks import check_estimator

import nearkin as nk

NAN = np.nan


def generate_rows(seed, row_count, missing_fractions):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, len(missing_fractions)))
    rows[rng.random(rows.shape) < missing_fractions] = NAN
    return rows


def assert_matches_sklearn(rows, queries, **parameters):
    actual = nk.KNNImputer(**parameters).fit(rows)
    expected = impute.KNNImputer(**parameters).fit(rows)
    filled = actual.transform(queries)
    np.testing.assert_allclose(filled, expected.transform(queries), atol=1e-7)
    names = actual.get_feature_names_out()
    assert len(names) == filled.shape[1]
    if not actual.keep_empty_features:  # scikit-learn omits the names of the kept features
        np.testing.assert_array_equal(names, expected.get_feature_names_out())


def compute_manhattan(x, y, *, missing_values):
    is_observed = (x != missing_values) & (y != missing_values)
    return np.abs(x - y)[is_observed].mean() if is_observed.any() else NAN


@pytest.mark.filterwarnings("ignore")
def test_passes_check_estimator():
    check_estimator(nk.KNNImputer())


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
@pytest.mark.parametrize(
    "missing_fractions",
    [[0.1] * 9, [0.6] * 6, [0, 0.02, 0.5, 0.9, 0.995, 1], [0.3, 0, 0]],
    ids=["light", "heavy", "uneven", "one-column"],
)
def test_transform_matches_sklearn(missing_fractions, weights):
    rows = generate_rows(0, 900, missing_fractions)
    queries = np.vstack([rows, generate_rows(1, 50, missing_fractions)])
    assert_matches_sklearn(rows, queries, weights=weights)


def test_transform_matches_sklearn_when_nearest_rows_lack_the_same_columns():
    rows = generate_rows(0, 600, [0] * 4)
    rows[rows[:, 0] > 0, 2] = NAN
    rows[rows[:, 1] > 0, 3] = NAN
    assert_matches_sklearn(rows, rows)


@pytest.mark.parametrize("keep_empty_features", [False, True])
@pytest.mark.parametrize("add_indicator", [False, True])
@pytest.mark.parametrize("marker", [NAN, 0, -1])
def test_degenerate_rows_and_columns_match_sklearn(marker, add_indicator, keep_empty_features):
    rows = np.array(
        [[1, NAN, 7, 2], [NAN, NAN, NAN, NAN], [4, NAN, NAN, 3], [NAN, NAN, 7, 9], [6, NAN, 7, 5]]
    )
    queries = np.vstack([rows, [[NAN, 3, NAN, NAN]]])
    assert_matches_sklearn(
        *(np.where(np.isnan(values), marker, values) for values in (rows, queries)),
        missing_values=marker,
        n_neighbors=50,
        add_indicator=add_indicator,
        keep_empty_features=keep_empty_features,
    )


def test_callable_metric_matches_sklearn():
    rows = np.nan_to_num(generate_rows(0, 40, [0.4] * 4), nan=-9)
    assert_matches_sklearn(rows, rows, metric=compute_manhattan, missing_values=-9, n_neighbors=3)


def test_exact_matches_take_all_distance_weight():
    imputer = nk.KNNImputer(weights="distance").fit([[1, 10], [1, 20], [2, 90]])
    assert imputer.transform([[1, NAN]]).tolist() == [[1, 15]]


def test_equally_distant_donors_are_taken_in_training_order():
    imputer = nk.KNNImputer(n_neighbors=2).fit([[1, value] for value in range(100)])
    assert imputer.transform([[0, NAN]]).tolist() == [[0, 0.5]]


def test_copy_false_fills_in_place_without_changing_donors():
    rows = generate_rows(0, 200, [0.3] * 5).astype(np.float32)
    original = rows.copy()
    expected = nk.KNNImputer().fit_transform(rows)
    np.testing.assert_array_equal(rows, original)
    imputer = nk.KNNImputer(copy=False)
    assert imputer.fit_transform(rows) is rows
    np.testing.assert_array_equal(rows, expected, strict=True)
    np.testing.assert_array_equal(imputer.transform(original), expected)


@pytest.mark.parametrize("marker", [NAN, None, pd.NA])
def test_frame_with_nullable_columns_keeps_names_and_index(marker):
    frame = pd.DataFrame({"a": [1, None, 5], "b": [2, 3, 9]}, index=list("xyz"), dtype="Int64")
    imputer = nk.KNNImputer(n_neighbors=1, missing_values=marker).set_output(transform="pandas")
    pd.testing.assert_frame_equal(imputer.fit_transform(frame), frame.fillna(1).astype(float))


@pytest.mark.parametrize(
    ("weights", "message"),
    [(np.zeros_like, "zero weight"), (lambda distances: distances + np.inf, "finite weight")],
)
def test_transform_rejects_unusable_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        nk.KNNImputer(weights=weights).fit_transform([[1, 2], [3, NAN]])


@pytest.mark.parametrize(
    "parameters",
    [{"missing_values": "?"}, {"n_neighbors": 0}, {"weights": "rank"}, {"metric": "euclidean"}],
    ids=str,
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        nk.KNNImputer(**parameters).fit([[1.0]])
