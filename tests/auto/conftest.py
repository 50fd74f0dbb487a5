"""Fitted models that several test modules share. Tests must update only copies of them."""

import copy

import numpy as np
import pytest
from scipy import sparse

import nearkin as nk
from tests.samples import generate_homes


@pytest.fixture(scope="package")
def homes_regressor():
    """A regressor, its training table and targets, and a test table and targets."""
    rng = np.random.default_rng(0)
    train = generate_homes(rng, 900)
    return nk.AutoKNNRegressor().fit(*train), train, generate_homes(rng, 1500)


@pytest.fixture(scope="package")
def fitted_models():
    """By task: a model fitted on the first 300 of 500 rows, with X and y for all 500."""
    rng = np.random.default_rng(1)
    table, prices = generate_homes(rng, 500)
    counts = sparse.csr_array(rng.poisson(0.3 + 0.2 * (prices[:, None] > 17), (500, 30)) * 1.0)
    price_classes = np.array(["low", "middle", "high"])[np.digitize(prices, [15.5, 18.5])]
    models = {
        "regression": (nk.AutoKNNRegressor(), table, prices),
        "classification": (nk.AutoKNNClassifier(class_weight="balanced"), table, price_classes),
        "sparse": (nk.AutoKNNClassifier(), counts, prices > 17),
    }
    for model, X, y in models.values():
        model.fit(X[:300], y[:300]).held_out_score()
    return models


@pytest.fixture(params=["regression", "classification", "sparse"])
def model_and_data(request, fitted_models):
    return copy.deepcopy(fitted_models[request.param])
