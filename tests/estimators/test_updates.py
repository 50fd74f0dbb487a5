"""Adding and removing rows gives what a new fit on the live rows gives."""

import copy
import pickle
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.utils.dynamic_array import append_rows, reserve_capacity

LABELS = np.array(["m", "c", "x", "a", "longer"])
MODELS = [
    nk.KNeighborsClassifier(),
    nk.KNeighborsClassifier(4, tied_votes="random", random_state=3, algorithm="kd_tree"),
    nk.KNeighborsClassifier(class_weight="balanced", weights="distance", metric="correlation"),
    nk.KNeighborsClassifier(class_weight={"m": 3, "c": 0}, tied_rows="share"),
    nk.RadiusNeighborsClassifier(0.8, outlier_label="most_frequent"),
    nk.DANNClassifier(3, neighborhood_size=12),
    nk.KNeighborsRegressor(weights="gaussian", algorithm="ball_tree"),
    nk.KNeighborsRegressor(9, aggregate="linear"),
    nk.RadiusNeighborsRegressor(4, aggregate="median"),
]


def generate_grid_rows(rng, row_count):
    return rng.integers(0, 6, (row_count, 3)) / 2


@pytest.mark.parametrize("template", MODELS, ids=repr)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_updates_equal_new_fit_on_live_rows(rng, tmp_path, template, is_weighted):
    is_weighted &= not isinstance(template, nk.DANNClassifier)
    X = generate_grid_rows(rng, 400)
    queries = generate_grid_rows(rng, 40)
    weights = np.ones(400)
    y = rng.random(400)
    if is_classifier(template):  # later rows bring new classes
        y = LABELS[(y * (2 + np.arange(400) // 100)).astype(int)]
    if is_weighted:  # only the added rows have weights
        weights[80:] = rng.integers(0, 4, 320)
    model = clone(template).fit(X[:80], y[:80].tolist())
    live_ids = np.arange(80)
    for step, (start, stop) in enumerate([(80, 81), (81, 150), (150, 155), (155, 400)]):
        added = slice(start, stop)
        ids = model.add(X[added], y[added].tolist(), weights[added] if is_weighted else None)
        assert ids.tolist() == list(range(start, stop))
        live_ids = np.concatenate([live_ids, ids])
        removed_ids = rng.choice(live_ids, (3, 50, 0, 20)[step], replace=False)
        if step == 3 and is_classifier(template):
            removed_ids = live_ids[y[live_ids] == "a"]
        model.remove(removed_ids)
        live_ids = np.setdiff1d(live_ids, removed_ids)
        if step == 2:
            nk.save(model, tmp_path / "model")
            model = nk.load(tmp_path / "model", mmap=is_weighted)

        fit_parameters = {"sample_weight": weights[live_ids]} if is_weighted else {}
        refitted = clone(template).fit(X[live_ids], y[live_ids], **fit_parameters)
        assert model.n_samples_fit_ == len(live_ids)
        for query_rows in (queries, None):
            np.testing.assert_array_equal(model.predict(query_rows), refitted.predict(query_rows))
        if is_classifier(template):
            np.testing.assert_array_equal(model.classes_, refitted.classes_)
            np.testing.assert_array_equal(
                *(estimator.predict_proba(queries) for estimator in (model, refitted))
            )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_rows_keep_ids_after_updates(rng, convert):
    X = generate_grid_rows(rng, 200)
    queries = generate_grid_rows(rng, 20)
    model = nk.NearestNeighbors().partial_fit(convert(X[:150])).partial_fit(X[150:])
    model.remove(range(0, 200, 3))
    live_ids = np.flatnonzero(np.arange(200) % 3)
    distances, ids = nk.NearestNeighbors().fit(convert(X[live_ids])).kneighbors(queries)
    np.testing.assert_array_equal(model.kneighbors(queries), (distances, live_ids[ids]))
    assert model.kneighbors_graph().shape == (len(live_ids), 200)
    masked_ids = model.kneighbors(queries, mask=np.arange(200) < 12)[1]
    assert set(masked_ids.ravel()) <= set(live_ids[:8])


def test_add_with_multiple_outputs(rng):
    X, y = rng.random((60, 2)), rng.integers(3, size=(60, 2))
    y[50:, 1] = -4
    for estimator_class in (nk.KNeighborsClassifier, nk.KNeighborsRegressor):
        model = estimator_class().fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])
        np.testing.assert_array_equal(model.predict(X), estimator_class().fit(X, y).predict(X))
        with pytest.raises(ValueError, match="1 columns, but the model was fitted on 2"):
            model.add(X, y[:, 0])


def test_partial_fit_declares_classes_without_rows():
    model = nk.KNeighborsClassifier(1).partial_fit([[0], [1]], [5, 7], classes=[7, 6, 5])
    assert model.predict_proba([[1]]).tolist() == [[0, 0, 1]]
    model.partial_fit([[2]], [6.0]).remove([0])
    assert model.classes_.tolist() == [6, 7]
    assert model.classes_.dtype.kind == "i"


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda model: model.add([[np.nan, 0]], [9]), ValueError, "NaN"),
        (lambda model: model.add([[0, 0, 0]], [9]), ValueError, "3 features"),
        (lambda model: model.add([[0, 0]], [1, 2]), ValueError, "inconsistent"),
        (lambda model: model.add([[0, 0]], ["1"]), ValueError, "same kind"),
        (lambda model: model.add([[0, 0]], [0.5]), ValueError, "continuous"),
        (lambda model: model.add([[0, 0]], [9], [-1]), ValueError, "non-negative"),
        (lambda model: model.partial_fit([[0, 0]], [9], classes=3), ValueError, "classes"),
        (lambda model: model.remove([0, 30]), KeyError, "id 30"),
        (lambda model: model.remove([0.5]), ValueError, "integers"),
        (lambda model: model.remove(range(30)), ValueError, "at least one"),
    ],
)
def test_rejected_update_leaves_model_unchanged(rng, update, error, message):
    X, y = rng.random((31, 2)), np.arange(31) % 3
    model = nk.KNeighborsClassifier().fit(X[:30], y[:30])
    with pytest.raises(error, match=message):
        update(model)
    assert model.add(X[30:], y[30:]).tolist() == [30]
    expected = nk.KNeighborsClassifier().fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_update_rejects_invalid_model_or_columns(rng):
    frame, y = pd.DataFrame(rng.random((9, 2)), columns=["a", "b"]), np.arange(9) % 2
    with pytest.raises(NotFittedError):
        nk.KNeighborsRegressor().add(frame, y)
    model = nk.KNeighborsClassifier().fit(frame, y)
    with pytest.raises(ValueError, match="feature names"):
        model.add(frame[["b", "a"]], y)
    model.index_.add(frame)
    with pytest.raises(ValueError, match="without their y"):
        model.predict(frame)
    with pytest.raises(ValueError, match="precomputed"):
        nk.NearestNeighbors(metric="precomputed").fit(np.ones((3, 3))).remove([0])


def test_tuned_model_keeps_parameters_and_scaling_after_updates(rng):
    X, y = rng.random((90, 3)) * [1, 10, 100], rng.integers(2, size=90)
    X[60:] *= 2
    model = nk.KNeighborsClassifierCV([3], weights="distance", metric="l1", scaling="standard")
    model.partial_fit(X[:60], y[:60]).partial_fit(X[60:], y[60:]).remove([0, 1])
    scaled = StandardScaler().fit(X[:60]).transform(X)
    refitted = nk.KNeighborsClassifier(3, weights="distance", p=1).fit(scaled[2:], y[2:])
    np.testing.assert_array_equal(model.predict_proba(X), refitted.predict_proba(scaled))


def test_copies_are_updated_independently(rng, tmp_path):
    X, y = rng.random((40, 2)), np.arange(40) % 2
    model = nk.KNeighborsClassifier(1).fit(X, y, np.arange(40))
    model.remove([5])
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    copies = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), mapped]
    for label, model_copy in enumerate(copies):
        model_copy.add([[9, 9]], [label])
        model_copy.remove([10 + label])
    assert [model_copy.predict([[9, 9]])[0] for model_copy in copies] == [0, 1, 2, 3]
    assert [model_copy.n_samples_fit_ for model_copy in copies] == [39] * 4


def test_two_appends_to_one_array_are_independent():
    start = reserve_capacity(np.arange(3))
    first, second = append_rows(start, np.array([7])), append_rows(start, np.array([8]))
    assert (first.tolist(), second.tolist()) == ([0, 1, 2, 7], [0, 1, 2, 8])


@pytest.mark.parametrize("estimator_class", [nk.KNeighborsClassifier, nk.KNeighborsRegressor])
def test_update_allocation_is_proportional_to_changed_rows(rng, estimator_class):
    X, y = rng.random((200_000, 2)), rng.integers(5, size=200_000)
    model = estimator_class().fit(X, y, np.arange(len(X)))
    model.remove([0])
    tracemalloc.start()
    for step in range(1, 4):
        model.add(X[:100], y[:100], 2.0)
        model.remove([step])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) / 2  # less than any array with an entry for each row


def test_pickle_size_is_bounded_over_updates(rng):
    index = nk.BruteForce(rng.random((100, 4)), metric="correlation")
    size = len(pickle.dumps(index))
    for _ in range(30):
        index.remove(index.add(added := rng.random((50, 4))) - 100)
    assert len(pickle.dumps(index)) < 2 * size
    np.testing.assert_array_equal(index.data[-50:], added)
