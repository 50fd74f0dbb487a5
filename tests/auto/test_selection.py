"""Tuning: the ensemble selection, its BLAS limit and its feature importance."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from threadpoolctl import threadpool_info

import nearkin as nk
from nearkin.auto import selection
from nearkin.auto.candidates import list_candidates
from nearkin.auto.estimators import get_auto_model


def test_fit_tunes_large_table_on_sample(rng, capsys):
    X = rng.standard_normal((12_000, 8))
    y = X[:, 0] * X[:, 1] > 0
    model = nk.AutoKNNClassifier(progress=True).fit(X[:11_000], y[:11_000])
    assert model.score(X[11_000:], y[11_000:]) > 0.97
    assert not capsys.readouterr().out


def test_initial_search_k_does_not_change_predictions(monkeypatch):
    X, y = datasets.make_classification(200, 5, flip_y=0.3, random_state=0)
    probabilities = []
    for search_k in (1, 65):
        monkeypatch.setattr(selection, "_INITIAL_SEARCH_K", search_k)
        probabilities.append(nk.AutoKNNClassifier().fit(X, y).predict_proba(X + 0.1))
    np.testing.assert_array_equal(*probabilities)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_overlapping_fits_limit_blas_threads_and_restore_them(rng, monkeypatch):
    first_started = threading.Event()
    second_started = threading.Event()
    observed_counts = []
    X = rng.standard_normal((30, 2))
    y = np.arange(30) % 2

    def finish_first_fit_during_second(*arguments):
        if not first_started.is_set():
            first_started.set()
            assert second_started.wait(60)
        else:
            second_started.set()
            first_fit.result(60)
            observed_counts.append(get_blas_thread_counts())
        return list_candidates(*arguments)

    monkeypatch.setattr(selection, "list_candidates", finish_first_fit_during_second)
    initial_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        first_fit = executor.submit(nk.AutoKNNClassifier().fit, X, y)
        assert first_started.wait(60)
        nk.AutoKNNClassifier().fit(X, y)
        assert observed_counts == [{1}]
        assert get_blas_thread_counts() == initial_counts


@pytest.mark.parametrize("class_count", [2, 4])
def test_feature_importance_of_noise_category_is_near_zero(rng, class_count):
    size = rng.standard_normal(600)
    shop, noise = rng.integers(40, size=(2, 600))
    y = pd.qcut(size + shop % 2 + 0.5 * rng.standard_normal(600), class_count, labels=False)
    X = pd.DataFrame({"size": size, "shop": shop, "many": noise, "few": noise % 20})
    model = nk.AutoKNNClassifier(roles=dict.fromkeys(X.columns[1:], "category"), time_budget=0)
    importance = get_auto_model(model.fit(X, y)).ensemble.feature_importance
    assert 0.08 < importance[1] < 0.3  # shop has a fifth of the explainable variance
    assert importance[2:].max() < 0.01
