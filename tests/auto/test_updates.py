"""`add`, `remove` and `partial_fit`."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nearkin as nk
from nearkin.auto.estimators import get_auto_model, wrap_auto_model
from tests.auto.assertions import assert_same_answers, state_contains
from tests.interrupts import assert_update_is_atomic


def test_updates_match_model_rebuilt_from_live_rows(model_and_data, rng):
    model, X, y = model_and_data
    live_ids = set(range(300))
    next_id = 300
    for removed_count, added_count in [(1, 0), (0, 1), (40, 60), (200, 3), (5, 80)]:
        ids = rng.choice(sorted(live_ids), removed_count, replace=False)
        model.remove(ids)
        live_ids -= set(ids)
        if added_count:
            added = slice(next_id, next_id + added_count)
            ids = model.add(X[added], y[added])
            assert ids.tolist() == list(range(added.start, added.stop))
            live_ids |= set(ids)
            next_id = added.stop
        assert model.ids_.tolist() == sorted(live_ids)
        assert set(model.held_out_scores().ids) <= live_ids
        assert_same_answers(model, pickle.loads(pickle.dumps(model)), X[450:])


def test_updates_match_brute_force_search(rng):
    X = rng.standard_normal((400, 1))
    y = rng.standard_normal(400)
    model = nk.AutoKNNRegressor(n_neighbors=1, time_budget=0).fit(X[:200], y[:200])
    model.predict(X[:1])
    model.partial_fit(X[200:], y[200:]).remove(range(0, 400, 3))
    queries = rng.standard_normal((100, 1))
    is_live = np.arange(400) % 3 > 0
    expected = y[is_live][np.abs(queries - X[is_live].T).argmin(axis=1)]
    np.testing.assert_allclose(model.predict(queries), expected)


def test_added_class_is_predicted_from_feature_that_tuning_ignored(rng):
    y = np.arange(600) % 3
    X = rng.standard_normal((600, 4)) + np.array([[0, 0, 0, 0], [4, 0, 0, 0], [0, 0, 0, 7]])[y]
    labels = np.array(["b", "c", "a new one"])[y]
    train_indices = np.flatnonzero(y[:300] < 2)
    model = nk.AutoKNNClassifier().fit(X[train_indices], labels[train_indices].astype("U1"))
    original_probabilities = model.predict_proba(X[300:])
    model.held_out_score()
    ids = model.add(X[2:60:3], labels[2:60:3])
    assert model.classes_.tolist() == ["a new one", "b", "c"]
    assert model.score(X[300:], labels[300:]) > 0.95
    assert model.unusual(X[300:]).mean() < 0.05
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert model.predict_set(X[2:3])[0, 0]
    added_only = copy.deepcopy(model)
    added_only.remove(range(len(train_indices)))
    assert set(added_only.predict(X)) == {"a new one"}
    model.remove(ids)
    np.testing.assert_array_equal(model.predict_proba(X[300:]), original_probabilities)
    assert not state_contains(model, "a new one")


def test_added_levels_are_distinguished(fitted_models):
    model, X, _ = copy.deepcopy(fitted_models["regression"])
    assert model.unusual(X[400:].assign(kind="igloo")).all()
    model.add(X[300:350].assign(kind="Igloo"), np.full(50, 100.0))
    model.add(X[350:400].assign(kind="yurt"), np.full(50, -100.0))
    assert np.median(model.predict(X[400:].assign(kind="igloo"))) > 40
    assert np.median(model.predict(X[400:].assign(kind="yurt"))) < -20
    assert model.unusual(X[400:].assign(kind="igloo")).mean() < 0.2


def test_rejected_update_leaves_state_unchanged(fitted_models):
    model, X, y = copy.deepcopy(fitted_models["classification"])
    expected_state = copy.deepcopy(model.get_state())
    for error, message, update in [
        (ValueError, "holds 'big'", lambda: model.add(X[:1].assign(kind="hut", area="big"), ["x"])),
        (ValueError, "same kind", lambda: model.add(X[:1].assign(kind="hut"), [3])),
        (ValueError, "inconsistent numbers", lambda: model.add(X[:2], y[:3])),
        (KeyError, "id 300", lambda: model.remove([3, 300])),
        (KeyError, "id -1", lambda: model.remove(-1)),
        (ValueError, "integers", lambda: model.remove([True])),
        (ValueError, "at least 2 rows", lambda: model.remove(range(299))),
    ]:
        with pytest.raises(error, match=message):
            update()
    np.testing.assert_equal(model.get_state(), expected_state)


def test_rows_without_target_consume_ids():
    with pytest.warns(UserWarning, match="no target"):
        model = nk.AutoKNNClassifier().partial_fit([[0.5], [1], [2], [3]], [0, None, 1, 1])
    with pytest.warns(UserWarning, match="no target"):
        assert model.add([[7], [8]], [np.nan, 2]).tolist() == [5]
    assert model.ids_.tolist() == [0, 2, 3, 5]
    assert model.predict([[8]]).dtype == model.classes_.dtype == np.int64


def test_remove_accepts_set_of_ids():
    model = nk.AutoKNNRegressor().fit(np.arange(8)[:, None] / 7, np.arange(8))
    model.remove({1, 5})
    assert model.ids_.tolist() == [0, 2, 3, 4, 6, 7]


def test_updates_from_one_state_leave_it_and_each_other_unchanged(model_and_data):
    estimator, X, y = model_and_data
    queries = X[300:]
    estimator.answer(queries, coverage=0.8)  # builds the indexes that the updates share
    original = get_auto_model(estimator)
    updates = [
        lambda model: model,
        lambda model: model.with_rows(X[300:330], y[300:330])[0],
        lambda model: model.with_rows(X[400:420], y[400:420])[0],
        lambda model: model.without_rows(range(0, 300, 9)),
        lambda model: model.without_rows(range(200)),
    ]
    branches = [update(original) for update in updates]
    for update, branch in zip(updates, branches, strict=True):
        expected = update(get_auto_model(pickle.loads(pickle.dumps(estimator))))
        assert_same_answers(branch, expected, queries)
        np.testing.assert_array_equal(branch.ids, expected.ids)


@pytest.mark.parametrize("operation", ["add", "remove", "compact"])
def test_interrupted_update_is_atomic(rng, operation):
    X = rng.standard_normal((60, 2))
    y = np.where(X[:, 0] > 0, "p", "n")
    state = get_auto_model(nk.AutoKNNClassifier(time_budget=0).fit(X[:40], y[:40]))
    update = {
        "add": lambda model: model.add(X[40:], ["new"] * 20),
        "remove": lambda model: model.remove(range(5)),
        "compact": lambda model: model.remove(range(30)),
    }[operation]

    def observe(model):
        restored = pickle.loads(pickle.dumps(model))
        return model.predict_proba(X).tolist(), model.classes_.tolist(), restored.ids_.tolist()

    assert_update_is_atomic(lambda: wrap_auto_model(state), update, observe, max_steps=40)


def test_predict_during_updates_sees_whole_state(rng):
    X = rng.standard_normal((900, 3))
    y = np.where(X[:, 0] * X[:, 1] > 0, "p", "n")
    y[300::3] = "added"
    model = nk.AutoKNNClassifier().fit(X[:300], y[:300])
    queries = X[-20:]
    valid_results = [model.predict_proba(queries).tolist()]
    ids = model.add(X[300:], y[300:])
    valid_results.append(model.predict_proba(queries).tolist())
    model.remove(ids)
    is_finished = threading.Event()

    def read_until_finished():
        while not is_finished.is_set():
            assert model.predict_proba(queries).tolist() in valid_results

    with ThreadPoolExecutor(2) as executor:
        readers = [executor.submit(read_until_finished) for _ in range(2)]
        try:
            for _ in range(20):
                model.remove(model.add(X[300:], y[300:]))
        finally:
            is_finished.set()
        for reader in readers:
            reader.result()


def test_concurrent_partial_fit_loses_no_rows(rng):
    X = rng.standard_normal((400, 2))
    y = rng.standard_normal(400)
    model = nk.AutoKNNRegressor(n_neighbors=1, time_budget=0)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(model.partial_fit, np.split(X, 20), np.split(y, 20)))
    assert model.ids_.tolist() == list(range(400))
    np.testing.assert_allclose(model.predict(X), y)
