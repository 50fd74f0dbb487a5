"""Copies of a row must not predict each other, while chance repeats still do."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.auto.estimators import get_auto_model


def fit_classifier(X, y, **options):
    return nk.AutoKNNClassifier(time_budget=0).fit(X, y, **options)


@pytest.mark.parametrize("copy_count", [2, 5])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_copies_do_not_inflate_held_out_score(rng, convert, copy_count):
    row_indices = np.tile(np.arange(150), copy_count)
    X = rng.standard_normal((150, 4))[row_indices]
    model = fit_classifier(convert(X), rng.integers(2, size=150)[row_indices])
    scores = model.held_out_scores()
    assert scores.score < 0.62
    assert not scores.beats_baseline
    assert scores.standard_error == pytest.approx(0.5 / np.sqrt(150), rel=0.05)
    assert get_auto_model(model).count_duplicates() == 150 * (copy_count - 1)
    # Tuning did not reward a single neighbor either.
    assert model.predict_proba(convert(rng.standard_normal((200, 4)))).max(axis=1).mean() < 0.65


def test_oversampled_class_does_not_inflate_recall(rng):
    row_indices = np.concatenate([np.arange(400), rng.integers(30, size=340)])
    model = fit_classifier(rng.standard_normal((400, 3))[row_indices], row_indices < 30)
    assert model.held_out_scores().roc_auc < 0.7


def test_copies_in_different_groups_or_times_share_a_fold(rng):
    X = np.tile(rng.standard_normal((200, 4)), (2, 1))
    y = np.tile(rng.integers(2, size=200), 2)
    for options in ({"groups": rng.integers(40, size=400)}, {"times": rng.permutation(400)}):
        assert fit_classifier(X, y, **options).held_out_score() < 0.65


def test_repeated_table_of_discrete_columns_is_detected(rng):
    X = np.tile(rng.integers(4, size=(300, 4)), (2, 1))
    model = fit_classifier(X, np.tile(rng.integers(2, size=300), 2))
    assert model.held_out_score() < 0.6
    assert get_auto_model(model).count_duplicates() == 300


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("shape", [(3, 4), (1, 40), (5, 2)])
def test_chance_repeats_of_discrete_columns_still_vote(rng, shape, noise):
    column_count, level_count = shape
    codes = rng.integers(level_count, size=(1000, column_count))
    lookup = rng.random((level_count,) * column_count) < 0.5
    y = lookup[*codes.T] ^ (rng.random(1000) < noise)
    X = pd.DataFrame(codes).add_prefix("column").map("level {}".format)
    X["region"] = X["column0"].str.upper()  # a redundant column
    model = fit_classifier(X, y)
    assert model.held_out_score() > 0.96 - noise
    assert get_auto_model(model).count_duplicates() < 30


def test_repeated_products_with_different_targets_still_vote(rng):
    products = rng.integers(60, size=600)
    X = rng.standard_normal((60, 10))[products]
    y = rng.standard_normal(60)[products] + 0.1 * rng.standard_normal(600)
    assert nk.AutoKNNRegressor(time_budget=0).fit(X, y).held_out_score() > 0.9


def test_chance_repeats_of_correlated_columns_still_vote(rng):
    species = rng.integers(6, size=200)
    X = (rng.random((6, 20)) < 0.5)[species]
    X[:, :6] ^= rng.random((200, 6)) < 0.15
    assert len(np.unique(X, axis=0)) < 100
    assert get_auto_model(fit_classifier(X, species)).count_duplicates() < 15


def test_oversampled_rows_of_independent_discrete_columns_are_copies(rng):
    row_indices = np.concatenate([np.arange(400), rng.integers(40, size=300)])
    X = rng.integers(2, size=(400, 13))[row_indices]
    assert get_auto_model(fit_classifier(X, row_indices < 40)).count_duplicates() > 270
