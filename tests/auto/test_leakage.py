"""Columns that determine the target."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import nearkin as nk
from nearkin.auto.estimators import get_auto_model
from nearkin.tables.errors import LeakageWarning

pytestmark = pytest.mark.filterwarnings("ignore::nearkin.tables.errors.LeakageWarning")


def find_leaks(estimator_class, X, y):
    model = get_auto_model(estimator_class(time_budget=0).fit(X, y))
    return [column.label for column, _ in model.find_leaking_columns()]


@pytest.mark.parametrize(
    "kind", ["category", "noisy", "amount", "noisy amount", "score", "missing", "many levels"]
)
def test_leak_of_class_is_found(rng, kind):
    y = rng.random(600) < 0.2
    leaks = {
        "category": np.where(y, "closed", "open"),
        "noisy": np.where(y ^ (np.arange(600) % 150 == 0), "closed", "open"),
        "amount": y * rng.lognormal(size=600),
        "noisy amount": (y ^ (np.arange(600) % 150 == 0)) * rng.lognormal(size=600),
        "score": y + rng.random(600),
        "missing": np.where(y, rng.standard_normal(600), np.nan),
        "many levels": [f"reason {code}" for code in 2 * rng.integers(40, size=600) + y],
    }
    X = pd.DataFrame({"honest": y + rng.normal(0, 0.4, 600), "leak": leaks[kind]})
    assert find_leaks(nk.AutoKNNClassifier, X, y) == ["leak"]


def test_monotonic_function_of_target_is_found(rng):
    X = pd.DataFrame({"area": rng.standard_normal(300)})
    prices = np.exp(X["area"] + 0.3 * rng.standard_normal(300))
    X["tax"] = np.sqrt(prices).round(2)
    assert find_leaks(nk.AutoKNNRegressor, X, prices) == ["tax"]


def test_strong_columns_and_copies_are_no_leak(rng):
    assert not find_leaks(nk.AutoKNNClassifier, *datasets.load_breast_cancer(return_X_y=True))
    X = np.tile(rng.standard_normal((60, 20)), (15, 1))
    assert not find_leaks(nk.AutoKNNClassifier, X, np.tile(rng.integers(2, size=60), 15))


def test_fit_warns_of_leak_until_column_is_ignored(rng, recwarn):
    y = rng.random(200) < 0.3
    X = pd.DataFrame({"tenure": rng.random(200), "refund": y * rng.uniform(1, 2, 200)})
    nk.AutoKNNClassifier(n_neighbors=3, roles={"refund": "ignore"}).fit(X, y)
    nk.AutoKNNClassifier(n_neighbors=3).fit(X.to_numpy(), y)
    assert not recwarn
    with pytest.warns(LeakageWarning, match="'refund' alone.*roles={'refund': 'ignore'}") as caught:
        nk.AutoKNNClassifier(n_neighbors=3).fit(X, y)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("row_count", [100, 150])
def test_measurements_that_separate_species_are_no_leak(row_count):
    X, y = datasets.load_iris(return_X_y=True, as_frame=True)
    assert not find_leaks(nk.AutoKNNClassifier, X[:row_count], y[:row_count])


def test_measurement_with_overlapping_classes_is_no_leak(rng):
    y = rng.integers(3, size=3000)
    X = pd.DataFrame({"length": 4.5 * y + rng.standard_normal(3000), "noise": rng.random(3000)})
    assert not find_leaks(nk.AutoKNNClassifier, X, y)
