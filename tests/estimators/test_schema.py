"""Queries are held to the columns and the time unit of the training rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import nearkin as nk

DAYS = np.arange("2020-01-01", "2020-03-01", dtype="datetime64[D]")[:, None]


@pytest.mark.parametrize(
    "convert",
    [np.asarray, lambda times: pd.DataFrame(times, columns=["day"])],
    ids=["array", "frame"],
)
@pytest.mark.parametrize(
    "model",
    [nk.KNeighborsRegressor(1), nk.KNeighborsRegressorCV([1], scaling="standard", cv=2)],
    ids=["plain", "tuned"],
)
def test_datetimes_in_another_unit_are_converted(model, convert):
    model.fit(convert(DAYS[:50]), np.arange(50.0))
    model.add(convert(DAYS[50:].astype("datetime64[ms]")), np.arange(50.0, 60))
    queries = convert(DAYS[[3, 40, 55]] + np.timedelta64(13, "h").astype("timedelta64[us]"))
    assert model.predict(queries).tolist() == [4, 41, 56]
    assert pickle.loads(pickle.dumps(model)).predict(queries).tolist() == [4, 41, 56]


def test_estimator_as_training_data_keeps_time_unit():
    model = nk.NearestNeighbors(n_neighbors=1).fit(nk.NearestNeighbors().fit(DAYS))
    assert model.kneighbors(DAYS[[7]].astype("datetime64[s]"))[1].tolist() == [[7]]


def test_refit_on_array_drops_feature_names():
    model = nk.NearestNeighbors().fit(pd.DataFrame({"a": [0], "b": [1]}))
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert not hasattr(model.fit([[0]]), "feature_names_in_")
    assert model.n_features_in_ == 1


def test_warning_is_attributed_to_caller():
    with pytest.warns(UserWarning, match="predicting NaN") as records:
        nk.RadiusNeighborsRegressor().fit([[0]], [1]).predict([[9]])
    assert records[0].filename == __file__
