"""Model files of pipelines, scalers and nearest centroids."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import preprocessing
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import Pipeline, make_pipeline

import nearkin as nk
from nearkin.storage import sklearn_objects
from tests.storage.samples import LABELS, X, generate_rows

QUERIES = generate_rows(20, 5, seed=1)


def save_and_load(model, directory):
    nk.save(model, directory / "model.nearkin")
    return nk.load(directory / "model.nearkin", mmap=True)


def assert_same_attributes(actual, expected):
    assert type(actual) is type(expected)
    public_attributes = [
        {name: value for name, value in vars(model).items() if not name.startswith("_")}
        for model in (actual, expected)
    ]
    np.testing.assert_equal(*public_attributes)


@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False, with_std=False),
        preprocessing.MinMaxScaler((-1, 2), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(with_centering=False, quantile_range=(10, 90)),
        preprocessing.QuantileTransformer(n_quantiles=9, output_distribution="normal"),
        preprocessing.Normalizer("l1"),
    ],
    ids=repr,
)
def test_pipeline_keeps_scaler_and_predictions(scaler, tmp_path):
    pipeline = make_pipeline(scaler, nk.KNeighborsClassifier(weights="distance")).fit(X, LABELS)
    restored = save_and_load(pipeline, tmp_path)
    assert repr(restored) == repr(pipeline)
    assert_same_attributes(restored[0], scaler)
    np.testing.assert_array_equal(restored.predict_proba(QUERIES), pipeline.predict_proba(QUERIES))


def test_nested_pipeline_keeps_feature_names_and_output_format(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    scaling = make_pipeline(preprocessing.StandardScaler()).set_output(transform="pandas")
    steps = [("scaling", scaling), ("skipped", "passthrough"), ("model", nk.KNeighborsClassifier())]
    pipeline = Pipeline(steps, memory=str(tmp_path / "cache")).fit(frame, LABELS)
    restored = save_and_load(pipeline, tmp_path)
    assert restored.memory is None
    pd.testing.assert_frame_equal(restored[0].transform(frame), pipeline[0].transform(frame))
    np.testing.assert_array_equal(restored.predict(frame), pipeline.predict(frame))
    with pytest.raises(ValueError, match="feature names"):
        restored.predict(frame[list("edcba")])


@pytest.mark.parametrize("rows", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_nearest_centroid_keeps_attributes(rows, tmp_path):
    model = NearestCentroid(shrink_threshold=0.1, priors="empirical").fit(rows, LABELS)
    restored = save_and_load(model, tmp_path)
    assert_same_attributes(restored, model)
    np.testing.assert_array_equal(restored.predict_proba(QUERIES), model.predict_proba(QUERIES))


def test_save_rejects_unfitted_pipeline(tmp_path):
    with pytest.raises(NotFittedError):
        save_and_load(make_pipeline(preprocessing.MinMaxScaler(), nk.NearestNeighbors()), tmp_path)


def test_deserialize_rejects_unknown_class_and_wrong_shape():
    state = sklearn_objects.serialize_object(preprocessing.StandardScaler().fit(X))
    with pytest.raises(nk.ModelFileError, match="unknown scikit-learn class"):
        sklearn_objects.deserialize_object("FunctionTransformer", state)
    with pytest.raises(nk.ModelFileError, match="mean_ does not match"):
        sklearn_objects.deserialize_object("StandardScaler", state | {"n_features": 4})
