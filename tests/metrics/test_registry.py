"""Resolving metric names and objects."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import DistanceMetric

import nearkin as nk
from nearkin.metrics import METRIC_NAMES, resolve_metric
from nearkin.metrics.registry import allows_nan
from tests import oracle

ROWS = np.random.default_rng(0).integers(0, 3, (12, 4)).astype(np.float64)
ALIASES = {
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "l1": "manhattan",
    "l2": "euclidean",
    "p": "minkowski",
    "sokalmichener": "rogerstanimoto",
}


def compute_all_distances(metric):
    return nk.BruteForce(ROWS, metric=metric).query(ROWS, len(ROWS))[0]


def test_oracle_covers_every_built_in_metric():
    assert METRIC_NAMES - {"precomputed", "pyfunc"} == {*oracle.DISTANCE_FUNCTIONS, *ALIASES}


@pytest.mark.parametrize(("alias", "name"), ALIASES.items())
def test_alias_gives_distances_of_its_metric(alias, name):
    expected = np.sort(oracle.compute_distances(ROWS, ROWS, name), axis=1).astype(np.float64)
    np.testing.assert_allclose(compute_all_distances(alias), expected)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("minkowski", {"p": 3, "w": np.arange(4.0)}),
        ("seuclidean", {"V": np.arange(1.0, 5.0)}),
        ("mahalanobis", {"VI": np.eye(4) + 0.5}),
        ("pyfunc", {"func": lambda a, b, scale: scale * abs(a - b).max(), "scale": 3}),
    ],
)
def test_sklearn_metric_object_keeps_its_parameters(name, parameters):
    metric = DistanceMetric.get_metric(name, **parameters)
    expected = np.sort(metric.pairwise(ROWS), axis=1)
    np.testing.assert_allclose(compute_all_distances(metric), expected, atol=1e-12)


def test_allows_nan_holds_only_for_missing_value_metrics():
    assert set(filter(allows_nan, METRIC_NAMES)) == {"gower", "nan_euclidean"}
    assert allows_nan(resolve_metric("gower", {}, ROWS))
    assert not any(map(allows_nan, ["unknown", max, None]))


@pytest.mark.parametrize(
    "name", ["correlation", "gower", "haversine", "mahalanobis", "nan_euclidean", "seuclidean"]
)
def test_dense_only_metric_rejects_sparse_rows(name):
    with pytest.raises(ValueError, match=f"'{name}' is not valid for sparse input"):
        resolve_metric(name, {}, sparse.csr_array(ROWS))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("cosine", {"p": 2}, "takes no parameters, but got p"),
        ("minkowski", {"q": 2}, "Invalid parameters for metric 'minkowski'.*'q'"),
        ("minkowski", {"p": 0}, "p must be a number greater than 0; got 0"),
        ("minkowski", {"w": [1, 2]}, "w must have one value for each of 4 features"),
        ("seuclidean", {"V": [1, 0, 1, 1]}, "V is 0 for feature 1"),
        ("mahalanobis", {"VI": -np.eye(4)}, "VI must be positive semi-definite"),
        ("gower", {"categorical": [4]}, "categorical must hold indices or a mask"),
    ],
)
def test_invalid_parameter_is_named_in_error(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        resolve_metric(name, parameters, ROWS)
