"""Subclasses of `Metric` that users define."""

from dataclasses import dataclass

import numpy as np
import pytest

import nearkin as nk
from nearkin.metrics import Metric, minimum

ROWS = np.array([[0.0, 0.0], [1.0, 50.0]])
QUERY = np.array([[1.0, 9.0]])


def compute_distances(metric):
    distances, ids = nk.BruteForce(ROWS, metric=metric).query(QUERY, 2)
    return distances[0, ids[0].argsort()].tolist()


@dataclass(frozen=True, eq=False)
class Capped(Metric):
    cap: object

    def measure(self, pair):
        cap = np.ravel(self.cap)[0] if isinstance(self.cap, list | np.ndarray) else self.cap
        return pair.sum(lambda a, b: minimum(abs(a - b), cap))


class CappedWithoutFields(Capped):
    def __init__(self, limit):
        super().__init__(None)
        self.limit = limit

    def measure(self, pair):
        return pair.sum(lambda a, b: minimum(abs(a - b), self.limit))


@dataclass(frozen=True, eq=False)
class Weighted(Metric):
    weights: object

    def measure(self, pair):
        return pair.sum(lambda a, b, weight: weight * abs(a - b), self.weights)


@pytest.mark.parametrize(
    "create_metric",
    [
        lambda cap: Capped(np.float32(cap)),
        lambda cap: Capped([cap]),
        lambda cap: Capped(np.full((1, 1), cap)),
        CappedWithoutFields,
    ],
    ids=["numpy_scalar", "list", "matrix", "attribute"],
)
def test_each_instance_uses_its_constants(create_metric):
    for cap in (2.0, 5.0):
        expected = np.minimum(abs(ROWS - QUERY), cap).sum(axis=1)
        assert compute_distances(create_metric(cap)) == expected.tolist()


def test_array_field_needs_one_value_per_feature():
    assert compute_distances(Weighted(np.array([1, 2]))) == [19, 82]
    with pytest.raises(ValueError, match=r"Weighted\.weights must have one value for each of 2"):
        compute_distances(Weighted(np.ones(1)))


def test_list_is_rejected_as_per_feature_argument():
    with pytest.raises(TypeError, match="one-dimensional NumPy array; got a constant list"):
        compute_distances(Weighted([1.0, 2.0]))


@pytest.mark.parametrize("function", [np.sqrt, np.asarray], ids=["ufunc", "conversion"])
def test_numpy_function_in_measure_is_rejected(function):
    class WithNumPy(Metric):
        def measure(self, pair):
            return pair.sum(lambda a, b: function(a - b))

    with pytest.raises(TypeError, match=r"does not support ufuncs|do not take SIMD values"):
        compute_distances(WithNumPy())


def test_numpy_scalar_can_be_left_operand():
    class Doubled(Metric):
        def measure(self, pair):
            return pair.sum(lambda a, b: np.sqrt(4) * abs(a - b))

    assert compute_distances(Doubled()) == [20, 82]


def test_metric_class_is_rejected():
    with pytest.raises(TypeError, match="an instance of Capped, not the class"):
        compute_distances(Capped)
