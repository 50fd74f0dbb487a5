"""Updates are atomic under interrupts and threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import nearkin as nk
from tests.interrupts import assert_update_is_atomic

X = np.random.default_rng(0).random((40, 2))
Y = np.r_[0, np.arange(29) % 2 + 1, np.full(10, 3)]  # row 0 and the last ten have their own class
SMALL_GRID = {"weights": "distance", "metric": "euclidean", "cv": [(np.r_[:20], np.r_[20:30])]}
TEMPLATES = {
    "classifier": nk.KNeighborsClassifier(3, class_weight="balanced"),
    "regressor": nk.RadiusNeighborsRegressor(2, weights="distance"),
    "unsupervised": nk.NearestNeighbors(),
    "tuned": nk.KNeighborsClassifierCV([3], scaling="rank", **SMALL_GRID),
}
UPDATES = {
    "fit": lambda model: model.fit(pd.DataFrame(X[10:], columns=["a", "b"]), Y[10:]),
    "partial_fit": lambda model: model.partial_fit(X[30:], Y[30:]),
    "remove": lambda model: model.remove([0, 5]),
}


def observe_model(model):
    names = getattr(model, "feature_names_in_", None)
    queries = X if names is None else pd.DataFrame(X, columns=names)
    method = next(
        name for name in ("predict_proba", "predict", "kneighbors") if hasattr(model, name)
    )
    results = np.asarray(getattr(model, method)(queries))
    return results.tolist(), list(getattr(model, "classes_", [])), names is None


@pytest.mark.parametrize("update_name", UPDATES)
@pytest.mark.parametrize("model_name", TEMPLATES)
def test_interrupted_update_leaves_old_or_new_state(model_name, update_name):
    assert_update_is_atomic(
        lambda: clone(TEMPLATES[model_name]).fit(X[:30], Y[:30]),
        UPDATES[update_name],
        observe_model,
        max_steps=30,
    )


def test_rejected_classes_leave_tuned_estimator_unfitted():
    model = clone(TEMPLATES["tuned"])
    with pytest.raises(ValueError, match="same kind"):
        model.partial_fit(X, Y, classes=["a"])
    assert not hasattr(model, "best_estimator_")


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize(
    "template", [nk.KNeighborsRegressor(1), nk.KNeighborsRegressorCV([1], **SMALL_GRID)], ids=repr
)
def test_concurrent_writers_keep_each_row_with_its_target(rng, template):
    rows = rng.random((630, 2))
    values = rng.random(630)
    model = clone(template).fit(rows[:30], values[:30])
    with ThreadPoolExecutor(3) as pool:
        ids = list(pool.map(model.add, np.split(rows[30:], 60), np.split(values[30:], 60)))
    assert sorted(np.concatenate(ids)) == list(range(30, 630))
    np.testing.assert_array_equal(model.predict(rows), values)


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize("model_name", ["classifier", "tuned"])
def test_query_during_updates_sees_one_state(model_name):
    # The added class sorts first, so every class code changes with each update.
    model = clone(TEMPLATES[model_name]).fit(X[:30], Y[:30])
    valid_results = [model.predict_proba(X).tolist()]
    ids = model.add(X[30:], -Y[30:])
    valid_results.append(model.predict_proba(X).tolist())
    model.remove(ids)
    is_done = threading.Event()

    def run_reader():
        seen_states = set()
        while not is_done.is_set():
            seen_states.add(valid_results.index(model.predict_proba(X).tolist()))
        return seen_states

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(run_reader) for _ in range(2)]
        try:
            for _ in range(100):
                model.remove(model.add(X[30:], -Y[30:]))
        finally:
            is_done.set()
    assert set.union(*(reader.result() for reader in readers)) <= {0, 1}
    assert model.predict_proba(X).tolist() == valid_results[0]
