"""Convert a metric, with its estimated parameters, to and from its state in a model file.

The names and keys here are part of the file format: they never change.
"""

import numpy as np

from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.metrics.angular import Correlation, Cosine, Haversine, InnerProduct
from nearkin.metrics.base import Metric
from nearkin.metrics.boolean import Dice, Jaccard, RogersTanimoto, RussellRao, SokalSneath, Yule
from nearkin.metrics.counts import BitHamming, BrayCurtis, Canberra, Hamming
from nearkin.metrics.mahalanobis import Mahalanobis, StandardizedEuclidean, Whitening
from nearkin.metrics.minkowski import (
    Chebyshev,
    Euclidean,
    Manhattan,
    Minkowski,
    SquaredEuclidean,
    create_minkowski,
)
from nearkin.metrics.missing import Gower, NanEuclidean
from nearkin.metrics.registry import get_default_metric
from nearkin.metrics.user_defined import CallableMetric, Precomputed, wrap_callable
from nearkin.utils.arrays import Floats
from nearkin.utils.state import MAX_FLOAT, StateDict, check_state, get_checked_array

# A subclass that is not listed may override anything, so it is saved as a custom metric.
_SAVED_NAMES: dict[type[Metric], str] = {
    BitHamming: "bit_hamming",
    BrayCurtis: "braycurtis",
    Canberra: "canberra",
    Chebyshev: "minkowski",
    Correlation: "correlation",
    Cosine: "cosine",
    Dice: "dice",
    Euclidean: "minkowski",
    Gower: "gower",
    Hamming: "hamming",
    Haversine: "haversine",
    InnerProduct: "inner_product",
    Jaccard: "jaccard",
    Mahalanobis: "mahalanobis",
    Manhattan: "minkowski",
    Minkowski: "minkowski",
    NanEuclidean: "nan_euclidean",
    Precomputed: "precomputed",
    RogersTanimoto: "rogerstanimoto",
    RussellRao: "russellrao",
    SokalSneath: "sokalsneath",
    SquaredEuclidean: "sqeuclidean",
    StandardizedEuclidean: "seuclidean",
    Yule: "yule",
}
_CLASSES_BY_SAVED_NAME = {name: metric_class for metric_class, name in _SAVED_NAMES.items()}


def _serialize_parameters(metric: Metric) -> StateDict:
    match metric:
        case Mahalanobis(whitening=Whitening(center, matrix)):
            return {"centre": center, "matrix": matrix.apply(np.eye(len(center)))}
        case StandardizedEuclidean():
            return {"scales": metric.scales}
        case Minkowski():
            return {"p": metric.p, "scales": metric.scales}
        case NanEuclidean():
            return {"missing_value": metric.missing_value}
        case Gower():
            return {
                "slopes": metric.slopes,
                "caps": metric.caps,
                "weights": metric.weights,
                "min_overlap": metric.min_overlap,
            }
    return {}


def serialize_metric(metric: Metric) -> StateDict:
    """Return the state of `metric`. Only a pickle can hold that of a callable or custom metric."""
    if isinstance(metric, CallableMetric):
        callback = metric.callback
        return {"name": "callable", "function": callback.function, "keywords": callback.parameters}
    if type(metric) not in _SAVED_NAMES:
        return {"name": "custom", "instance": metric}
    return {"name": _SAVED_NAMES[type(metric)], **_serialize_parameters(metric)}


def deserialize_metric(state: StateDict, feature_count: int) -> Metric:
    """Validate `state`, and restore its metric for rows of `feature_count` features."""

    def get_array(key: str, low: float, high: float, *more_axes: None) -> Floats:
        return get_checked_array(state, key, np.float64, (feature_count, *more_axes), (low, high))

    match name := state["name"]:
        case "callable" if callable(state["function"]):
            return wrap_callable(state["function"], state["keywords"])
        case "custom" if isinstance(state["instance"], Metric):
            return state["instance"]
        case "mahalanobis":
            matrix = get_array("matrix", -MAX_FLOAT, MAX_FLOAT, None)
            check_state(0 < matrix.shape[1] <= feature_count, "matrix has the wrong shape")
            center = get_array("centre", -MAX_FLOAT, MAX_FLOAT)
            return Mahalanobis(whitening=Whitening(center, PackedMatrix(matrix)))
        case "seuclidean":
            return StandardizedEuclidean(scales=get_array("scales", 0, np.inf))
        case "minkowski":
            unscaled = create_minkowski(np.empty((0, feature_count)), state["p"])
            scales = None if state["scales"] is None else get_array("scales", 0, MAX_FLOAT)
            return type(unscaled)(unscaled.p, scales)
        case "nan_euclidean":
            return NanEuclidean(float(state["missing_value"]))
        case "gower":
            check_state(0 <= state["min_overlap"] <= 1, "min_overlap is out of range")
            return Gower(
                get_array("slopes", 0, np.inf),
                get_array("caps", 0, np.inf),
                get_array("weights", 0, MAX_FLOAT),
                float(state["min_overlap"]),
            )
    check_state(name in _CLASSES_BY_SAVED_NAME, f"the metric {name!r} is unknown")
    return get_default_metric(_CLASSES_BY_SAVED_NAME[name])
