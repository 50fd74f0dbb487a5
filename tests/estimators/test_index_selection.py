"""`algorithm`, `recall` and `device` reach the index, or are rejected."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.estimators import base
from nearkin.indexes import Index

X = np.random.default_rng(0).random((40, 3))
Y = np.arange(40) % 2
GRID = {"n_neighbors": [1, 3], "cv": 2}
FIT_FUNCTIONS = {
    "classifier": lambda **parameters: nk.KNeighborsClassifier(**parameters).fit(X, Y),
    "regressor": lambda **parameters: nk.KNeighborsRegressor(**parameters).fit(X, Y),
    "search": lambda **parameters: nk.NearestNeighbors(**parameters).fit(X),
    "transformer": lambda **parameters: nk.KNeighborsTransformer(**parameters).fit(X),
    "graph": lambda **parameters: nk.kneighbors_graph(X, 2, **parameters),
    "tuned classifier": lambda **parameters: nk.KNeighborsClassifierCV(**GRID, **parameters).fit(
        X, Y
    ),
    "tuned regressor": lambda **parameters: nk.KNeighborsRegressorCV(**GRID, **parameters).fit(
        X, Y
    ),
}


@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_recall_and_device_reach_every_index(monkeypatch, name):
    requested_options = set()

    def select_index_factory(rows, metric, algorithm, recall, device):
        requested_options.add((recall, device))
        return Index

    monkeypatch.setattr(base, "select_index_factory", select_index_factory)
    FIT_FUNCTIONS[name](recall=0.8, device="cuda:1")
    # The default grid's Manhattan distance is searched exactly, on the CPU.
    exact_options = {(None, "cpu")} if name.startswith("tuned") else set()
    assert requested_options == {(0.8, "cuda:1")} | exact_options


def test_saved_tuned_model_keeps_recall(tmp_path):
    nk.save(FIT_FUNCTIONS["tuned classifier"](recall=0.8, metric="euclidean"), tmp_path / "model")
    assert nk.load(tmp_path / "model").best_estimator_.index_.recall == 0.8


@pytest.mark.parametrize("algorithm", ["hnsw", "ivfpq", "lsh"])
@pytest.mark.parametrize(
    "estimator_class",
    [nk.RadiusNeighborsClassifier, nk.RadiusNeighborsRegressor, nk.RadiusNeighborsTransformer],
)
def test_radius_estimators_reject_approximate_algorithms(estimator_class, algorithm):
    with pytest.raises(ValueError, match=f"within a radius is exact\\. Got '{algorithm}'"):
        estimator_class(algorithm=algorithm).fit(X, Y)


def test_radius_search_is_exact_with_approximate_algorithm():
    actual, expected = (
        FIT_FUNCTIONS["search"](algorithm=algorithm, radius=0.4) for algorithm in ("hnsw", "brute")
    )
    assert (actual.radius_neighbors_graph(X) != expected.radius_neighbors_graph(X)).nnz == 0
