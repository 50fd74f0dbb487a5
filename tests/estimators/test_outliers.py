import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors as sklearn_neighbors
from sklearn.utils.estimator_checks import check_estimator

import nearkin as nk

ROWS = np.random.default_rng(0).standard_t(4, (300, 4))
QUERIES = 2 * np.random.default_rng(1).normal(size=(40, 4))


def fit_both(rows, **parameters):
    classes = nk.LocalOutlierFactor, sklearn_neighbors.LocalOutlierFactor
    return [estimator_class(**parameters).fit(rows) for estimator_class in classes]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("novelty", [False, True])
def test_passes_check_estimator(novelty):
    check_estimator(nk.LocalOutlierFactor(novelty=novelty))


@pytest.mark.parametrize(
    "parameters",
    [{}, {"n_neighbors": 1}, {"metric": "cosine"}, {"p": 1, "contamination": 0.07}],
    ids=str,
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_scores_match_sklearn(parameters, convert):
    actual, expected = fit_both(convert(ROWS), novelty=True, **parameters)
    np.testing.assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)
    assert actual.offset_ == pytest.approx(expected.offset_)
    for method in ("score_samples", "decision_function", "predict"):
        results = [getattr(model, method)(convert(QUERIES)) for model in (actual, expected)]
        np.testing.assert_allclose(*results)
    labels = nk.LocalOutlierFactor(**parameters).fit_predict(convert(ROWS))
    np.testing.assert_array_equal(labels, expected.predict())


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_float32_rows_give_float32_scores(convert):
    model = nk.LocalOutlierFactor(novelty=True).fit(convert(ROWS.astype(np.float32)))
    assert model.negative_outlier_factor_.dtype == np.float32
    assert model.decision_function(convert(QUERIES.astype(np.float32))).dtype == np.float32
    assert model.score_samples(convert(QUERIES)).dtype == np.float64


def test_n_neighbors_above_row_count_uses_all_other_rows():
    with pytest.warns(UserWarning, match="greater than the total number of samples"):
        actual, expected = fit_both(ROWS[:6])
    assert actual.n_neighbors_ == 5
    np.testing.assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
@pytest.mark.parametrize("copy_count", [21, 300])
def test_duplicates_leave_planted_outlier_on_top(metric, copy_count):
    rng = np.random.default_rng(2)
    rows = rng.normal(5, 1, (300, 4))
    noise = 1 + 1e-15 * rng.integers(3, size=(copy_count, 1))
    rows = np.vstack([[[-20, 5, 5, 5]], rows, rows[0] * noise])
    model = nk.LocalOutlierFactor(metric=metric)
    model.fit(cdist(rows, rows) if metric == "precomputed" else rows)
    factors = -model.negative_outlier_factor_
    assert factors.argmax() == 0
    assert factors[1:].max() < 5
    np.testing.assert_allclose(factors[-copy_count:], 1, rtol=0.1)


def test_rows_far_from_duplicates_keep_sklearn_scores():
    rows = np.vstack([ROWS, np.full((30, 4), 1e3)])
    actual, expected = fit_both(rows)
    np.testing.assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)


def test_only_row_that_differs_is_an_outlier():
    rows = np.vstack([np.zeros((99, 2)), [[3, 4]]])
    model = nk.LocalOutlierFactor()
    assert model.fit_predict(rows).tolist() == [1] * 99 + [-1]
    assert model.negative_outlier_factor_[-1] == pytest.approx(-10)


def test_identical_rows_are_inliers():
    model = nk.LocalOutlierFactor(novelty=True).fit(np.ones((50, 2)))
    np.testing.assert_allclose(model.negative_outlier_factor_, -1)
    assert model.predict([[1, 1], [2, 2]]).tolist() == [1, -1]
    assert model.score_samples([[2, 2]]) > -100


def test_updates_give_scores_of_a_new_fit():
    model = nk.LocalOutlierFactor(novelty=True, contamination=0.1).fit(ROWS[:200])
    model.add(ROWS[200:])
    model.remove(range(0, 300, 3))
    expected = sklearn_neighbors.LocalOutlierFactor(novelty=True, contamination=0.1)
    expected.fit(np.delete(ROWS, slice(0, 300, 3), axis=0))
    for restored in (model, pickle.loads(pickle.dumps(model))):
        factors = restored.negative_outlier_factor_
        np.testing.assert_allclose(factors, expected.negative_outlier_factor_)
        margins = restored.decision_function(QUERIES)
        np.testing.assert_allclose(margins, expected.decision_function(QUERIES))


def test_scoring_rejects_index_updated_directly():
    model = nk.LocalOutlierFactor(novelty=True).fit(ROWS)
    model.index_.add(QUERIES)
    with pytest.raises(ValueError, match="index_ was updated"):
        model.predict(QUERIES)


def test_assigned_offset_applies_until_next_fit():
    model = nk.LocalOutlierFactor(novelty=True).fit(ROWS)
    model.offset_ = 0.0
    assert (model.predict(QUERIES) == -1).all()
    assert model.fit(ROWS).offset_ == -1.5


@pytest.mark.parametrize("options", [{"algorithm": "hnsw"}, {"device": "torch:cpu"}], ids=str)
def test_other_indexes_give_similar_scores(options):
    if "device" in options:
        pytest.importorskip("torch")
    rows = np.vstack([ROWS, np.repeat(ROWS[:1], 25, axis=0)])
    expected = nk.LocalOutlierFactor().fit(rows).negative_outlier_factor_
    actual = nk.LocalOutlierFactor(recall=0.99, **options).fit(rows).negative_outlier_factor_
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.parametrize(
    "parameters",
    [{"contamination": 0.6}, {"novelty": "yes"}, {"n_neighbors": 0}, {"metric": "inner_product"}],
    ids=str,
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        nk.LocalOutlierFactor(**parameters).fit(ROWS)
