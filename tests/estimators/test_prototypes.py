"""Prototype selection, against direct implementations."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import nearkin as nk
from tests import oracle


@pytest.mark.parametrize("has_ties", [False, True])
def test_condensing_matches_sequential_hart_rule(rng, has_ties):
    X = rng.integers(0, 25, (1300, 2)) if has_ties else rng.random((1300, 2)) * 25
    y = (X.sum(axis=1) + rng.standard_normal(1300) > 25).astype(int)
    distances = oracle.compute_distances(X, X, "manhattan")
    selected_ids = [0]
    selected_count = 0
    while selected_count < (selected_count := len(selected_ids)):
        for row in range(1300):
            if (
                row not in selected_ids
                and y[selected_ids[distances[row, selected_ids].argmin()]] != y[row]
            ):
                selected_ids = sorted([*selected_ids, row])
    assert (
        nk.CondensedNearestNeighbors(metric="manhattan", shuffle=False)
        .fit(X, y)
        .sample_indices_.tolist()
        == selected_ids
    )


def test_condensed_set_classifies_every_training_row():
    X, y = datasets.load_digits(return_X_y=True, as_frame=True)
    prototypes, labels = nk.CondensedNearestNeighbors().fit_resample(X, y)
    assert isinstance(prototypes, pd.DataFrame)
    assert len(prototypes) < len(X) / 8
    assert nk.KNeighborsClassifier(1).fit(prototypes, labels).score(X, y) == 1


def test_editing_drops_rows_that_knn_misclassifies(rng):
    X = rng.random((300, 2))
    y = (X[:, 0] > 0.5) ^ (rng.random(300) < 0.1)
    is_correct = (
        y[oracle.find_nearest_ids(oracle.compute_distances(X, X), 4)[:, 1:]].mean(axis=1) > 0.5
    ) == y
    np.testing.assert_array_equal(nk.EditedNearestNeighbors().fit_resample(X, y)[0], X[is_correct])
