"""A pickle names only the public class, and holds the versioned state of a model file."""

import copy
import io
import pickle

import joblib
import numpy as np
import pytest
from sklearn.base import clone

import nearkin as nk
from tests.storage import samples

pytestmark = pytest.mark.filterwarnings("ignore:In column 'genotype'")

# Estimators hold these indexes, whose classes are not public.
INTERNAL_SAMPLES = {"device", "precomputed", "lazy-hnsw"}


class NameRecordingUnpickler(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.names = set()

    def find_class(self, module_name, name):
        self.names.add(f"{module_name}.{name}")
        return super().find_class(module_name, name)


@pytest.mark.parametrize("name", sorted(samples.SAMPLES.keys() - INTERNAL_SAMPLES))
def test_pickle_names_only_public_classes_and_keeps_answers(name):
    if "device" in name:
        pytest.importorskip("torch")
    path = samples.MODEL_DIRECTORY / "0.3.0" / f"{name}.nearkin"
    model = nk.load(path) if path.exists() else samples.SAMPLES[name]()
    expected = samples.compute_answers(name, model)
    unpickler = NameRecordingUnpickler(pickle.dumps(model))
    assert samples.compute_answers(name, unpickler.load()) == expected
    public_names = {"nearkin.indexes.Index", *(f"nearkin.{name}" for name in nk.__all__)}
    assert {name for name in unpickler.names if name.startswith("nearkin")} <= public_names
    assert samples.compute_answers(name, copy.deepcopy(model)) == expected


def compute_manhattan(a, b):
    return np.abs(a - b).sum()


class ShiftedRegressor(nk.KNeighborsRegressor):
    def __init__(self, shift=0.0):
        super().__init__(3, metric=compute_manhattan, weights=np.exp)
        self.shift = shift

    def predict(self, X):
        return super().predict(X) + self.shift


def test_pickle_keeps_subclass_callables_and_attributes():
    model = ShiftedRegressor(shift=2.0).fit(samples.X, samples.TARGETS)
    model.note = "added by the user"
    restored = pickle.loads(pickle.dumps(model))
    assert (type(restored), restored.note) == (ShiftedRegressor, "added by the user")
    np.testing.assert_array_equal(restored.predict(samples.X), model.predict(samples.X))
    assert pickle.loads(pickle.dumps(clone(model))).shift == 2.0


def test_joblib_memory_map_restores_updatable_model(tmp_path):
    model = nk.KNeighborsClassifier(1).fit(samples.X, samples.LABELS)
    model.remove([0])
    joblib.dump(model, tmp_path / "model")
    restored = joblib.load(tmp_path / "model", mmap_mode="r")
    restored.remove([1])
    restored.add(samples.X[:1], ["yew"])
    assert restored.predict(samples.X[[0, 2]]).tolist() == ["yew", samples.LABELS[2]]


@pytest.mark.parametrize(
    ("pickled", "message"), [({"format_version": 99}, "newer nearkin"), ({"p": 2}, "0.3.0")]
)
def test_unpickling_rejects_other_format_versions(pickled, message):
    with pytest.raises(nk.ModelFileError, match=message):
        nk.NearestNeighbors().__setstate__(pickled)
