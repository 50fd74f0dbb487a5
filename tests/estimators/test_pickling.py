"""Pickles hold the versioned state, and keep everything that users set on an estimator."""

import pickle
import pickletools

import numpy as np
import pytest
import sklearn
from sklearn.base import clone

import nearkin as nk

X = np.random.default_rng(1).random((40, 3))
Y = np.arange(40) % 2
TEMPLATES = [
    nk.KNeighborsClassifier(),
    nk.RadiusNeighborsClassifier(outlier_label="most_frequent"),
    nk.KNeighborsRegressor(algorithm="kd_tree"),
    nk.DANNClassifier(),
    nk.NearestNeighbors(),
    nk.KNeighborsTransformer(),
    nk.EditedNearestNeighbors(),
    nk.KNeighborsRegressorCV([3], scaling="rank", cv=2),
]


class FixedKClassifier(nk.KNeighborsClassifier):
    def __init__(self, description, **parameters):
        super().__init__(3, **parameters)
        self.title = description.title()


def round_trip(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda model: type(model).__name__)
def test_pickle_names_only_public_class(template):
    strings = [
        argument
        for _, argument, _ in pickletools.genops(pickle.dumps(clone(template).fit(X, Y)))
        if isinstance(argument, str)
    ]
    assert [string for string in strings if string.startswith("nearkin")] == ["nearkin"]
    restored = round_trip(template)
    assert restored.get_params() == template.get_params()
    assert not hasattr(restored, "n_features_in_")


def test_pickle_excludes_removed_row_target_and_weight(rng):
    values, weights = rng.random((2, 40))
    model = nk.KNeighborsRegressor().fit(X, values, weights)
    removed = [X[7, 0].tobytes(), values[7].tobytes(), weights[7].tobytes()]
    assert all(value in pickle.dumps(model) for value in removed)
    model.remove([7])
    assert not any(value in pickle.dumps(model) for value in removed)
    np.testing.assert_array_equal(round_trip(model).predict(X), model.predict(X))


def test_pickle_keeps_subclass_and_its_attributes():
    model = FixedKClassifier("wine", weights="distance").fit(X, Y)
    model.threshold_ = 0.3
    restored = round_trip(model)
    assert (type(restored), restored.title, restored.threshold_) == (FixedKClassifier, "Wine", 0.3)
    np.testing.assert_array_equal(restored.predict_proba(X + 0.1), model.predict_proba(X + 0.1))


def test_pickle_keeps_parameters_set_after_fit():
    model = nk.KNeighborsClassifier().fit(X, Y)
    model.set_params(n_neighbors=9, weights=np.sqrt, metric="cosine", class_weight={0: 5})
    restored = round_trip(model)
    assert restored.get_params() == model.get_params()
    assert restored.effective_metric_ == "euclidean"
    np.testing.assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
    assert round_trip(model.set_params(n_neighbors=-1)).n_neighbors == -1


def test_pickle_keeps_output_config_and_metadata_requests():
    transformer = nk.KNeighborsTransformer().set_output(transform="pandas").fit(X)
    with pytest.raises(ValueError, match="disable Pandas output"):
        round_trip(transformer).transform(X)
    with sklearn.config_context(enable_metadata_routing=True):
        model = nk.KNeighborsClassifier().set_fit_request(sample_weight="votes").fit(X, Y)
        assert round_trip(model).get_metadata_routing().fit.requests == {"sample_weight": "votes"}


def test_pickle_after_removal_through_index_keeps_targets_aligned():
    model = nk.KNeighborsRegressor(1).fit(X, np.arange(40.0))
    model.index_.remove([0, 3])
    np.testing.assert_array_equal(round_trip(model).predict(X[4:]), np.arange(4.0, 40))
