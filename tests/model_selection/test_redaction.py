"""A tuned model's scaler keeps no copy of a removed row's values."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import nearkin as nk


def fit_model(X, scaling, **parameters):
    """Return a 1-NN model that predicts each row's position."""
    split = (np.arange(10), np.arange(10, 20))
    model = nk.KNeighborsRegressorCV(
        [1], weights="uniform", metric="euclidean", scaling=scaling, cv=[split], **parameters
    )
    return model.fit(X, np.arange(X.shape[0], dtype=float))


def get_fitted_values(scaler):
    arrays = [value for value in vars(scaler).values() if isinstance(value, np.ndarray)]
    return np.concatenate([array.ravel() for array in arrays])


@pytest.mark.parametrize(
    ("scaling", "row_count", "convert"),
    [
        ("rank", 101, np.asarray),
        ("rank", 1999, np.asarray),
        ("rank", 101, np.float32),
        ("rank", 101, sparse.csr_array),
        ("minmax", 101, np.asarray),
        ("minmax", 101, sparse.csr_array),
        ("robust", 101, np.asarray),
    ],
)
def test_remove_erases_order_statistics(rng, tmp_path, scaling, row_count, convert):
    X = convert(rng.lognormal(5, 0.5, (row_count, 3)))
    dense = X.toarray() if sparse.issparse(X) else X
    order = np.argsort(dense[:, 0])
    removed_ids = order[[0, row_count // 2, row_count // 2 + 1, -1]]
    model = fit_model(X, scaling)

    def count_copies(model):
        values = get_fitted_values(model.best_estimator_[0])
        return np.isclose(values[:, None], dense[removed_ids].ravel(), rtol=1e-7).sum()

    assert count_copies(model) > 0
    model.remove(removed_ids)
    nk.save(model, tmp_path / "model")
    live_ids = np.setdiff1d(np.arange(row_count), removed_ids)
    for restored in (model, nk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert count_copies(restored) == 0
        scaler, regressor = restored.best_estimator_
        distances, ids = regressor.kneighbors(scaler.transform(X[live_ids]))
        assert distances.max() < 1e-5
        np.testing.assert_array_equal(ids[:, 0], live_ids)
    for value in dense[removed_ids].astype(np.float64).ravel():
        assert value.tobytes() not in (tmp_path / "model").read_bytes()


def test_minmax_bounds_of_removed_rows_cannot_be_computed(rng):
    X = rng.lognormal(5, 0.5, (50, 1))
    model = fit_model(X, "minmax")
    model.remove([X.argmin(), X.argmax()])
    bounds = model.best_estimator_[0].inverse_transform([[0], [1]])[:, 0]
    errors = np.abs(bounds - [X.min(), X.max()]) / np.ptp(X)
    assert (errors > 1e-6).all()
    assert (errors < 0.01).all()


def test_value_shared_with_live_row_stays_until_its_last_row_is_removed(rng):
    X = rng.random((50, 1))
    X[:3] = X[0]
    model = fit_model(X, "rank")
    quantiles = model.best_estimator_[0].quantiles_
    model.remove([0, 1])
    np.testing.assert_array_equal(model.best_estimator_[0].quantiles_, quantiles)
    model.remove([2])
    assert not np.isclose(model.best_estimator_[0].quantiles_, X[0], rtol=1e-9).any()


def test_added_rows_neither_change_nor_retain_quantiles(rng):
    X = rng.random((50, 2))
    model = fit_model(X, "rank")
    quantiles = model.best_estimator_[0].quantiles_
    model.remove(model.add([[9, -9]], [0]))
    np.testing.assert_array_equal(model.best_estimator_[0].quantiles_, quantiles)
    model.add([[9, -9]], [0])  # clipped to the rank of the maximum
    model.remove([X[:, 0].argmax()])
    assert X[:, 0].max() not in model.best_estimator_[0].quantiles_


def test_scaling_survives_removal_of_every_fitted_row(rng):
    X = rng.lognormal(size=(200, 3))
    X[:, 2] = X[:, 2] > 1
    model = fit_model(X[:100], "rank")
    expected = model.best_estimator_[0].transform(X[100:])
    model.add(X[100:], np.arange(100.0, 200))
    for ids in np.split(np.arange(100), 10):
        model.remove(ids)
    assert np.abs(model.best_estimator_[0].transform(X[100:]) - expected).max() < 0.05
    np.testing.assert_array_equal(model.predict(X[100:]), np.arange(100.0, 200))


def test_rescaled_approximate_index_keeps_ids_and_recall(rng):
    X = rng.random((299, 4))
    model = fit_model(X, "robust", algorithm="hnsw", recall=0.9)
    removed_id = np.argsort(X[:, 0])[149]
    model.remove([removed_id])
    assert model.best_estimator_[0].center_[0] != X[removed_id, 0]
    assert model.best_estimator_[1].index_.recall == 0.9
    live_ids = np.delete(np.arange(299), removed_id)
    np.testing.assert_array_equal(model.predict(X[live_ids]), live_ids)
