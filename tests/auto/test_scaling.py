"""Memory and file size for many classes and for many category columns."""

import tracemalloc

import numpy as np
import polars as pl
from sklearn import metrics

import nearkin as nk
from nearkin.auto.estimators import get_auto_model


def test_many_classes_need_no_dense_probability_matrix(rng, tmp_path):
    y = np.arange(12_000) % 3000
    X = rng.standard_normal((3000, 4))[y] + 0.01 * rng.standard_normal((12_000, 4))
    nk.AutoKNNClassifier(time_budget=0).fit(X[:50], y[:50] % 2)  # loads the kernels
    tracemalloc.start()
    try:
        model = nk.AutoKNNClassifier(time_budget=0, n_jobs=1).fit(X, y)
        assert model.held_out_score() > 0.95
        assert (model.predict(X) == y).mean() > 0.99
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100e6  # all rows' probabilities take 288 MB
    nk.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 3e6

    loaded = nk.load(tmp_path / "model")
    loaded.add(X[:1] + 50, [-1])
    loaded.remove([0])
    scores = loaded.held_out_scores()
    probabilities = scores.probabilities[:200]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    expected_loss = metrics.log_loss(scores.truth[:200], probabilities, labels=scores.classes)
    np.testing.assert_allclose(-np.log1p(-scores.errors[:200]).mean(), expected_loss)
    assert loaded.predict_set(X[1:3]).sum(axis=1).tolist() == [1, 1]


def test_many_category_columns_use_few_features_and_keep_signal(rng, tmp_path):
    codes = rng.integers(20, size=(900, 220))
    y = codes[:, 7] % 2 + codes[:, 100] % 2 + codes[:, 200] % 2 > 1
    X = pl.DataFrame(codes).select(
        pl.format("level {}", pl.nth(i)).alias(f"c{i}") for i in range(220)
    )
    model = nk.AutoKNNClassifier().fit(X[:700], y[:700])
    assert get_auto_model(model).store.feature_count == 220
    assert model.score(X[700:], y[700:]) > 0.9
    nk.save(model, tmp_path / "model")
    expected = model.predict_proba(X[700:])
    np.testing.assert_array_equal(nk.load(tmp_path / "model").predict_proba(X[700:]), expected)
