"""Constructor parameters: their types, their validation, and their form in a saved state."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
from sklearn.metrics import DistanceMetric

from nearkin.indexes.base import MetricLike as MetricLike
from nearkin.metrics import Metric, resolve_metric
from nearkin.metrics.serialization import deserialize_metric, serialize_metric
from nearkin.prediction.weights import RANK_KERNELS, WEIGHT_KERNELS, KernelName, WeightFunction
from nearkin.utils.state import StateDict
from nearkin.utils.validation import check_choice, check_parameter, is_integer, warn_caller

type ExactAlgorithm = Literal["auto", "brute", "kd_tree", "ball_tree"]
type Algorithm = ExactAlgorithm | Literal["hnsw", "ivfpq", "lsh"]
type Weights = KernelName | WeightFunction | None
type TiedRows = Literal["lowest", "share"]
type GraphMode = Literal["connectivity", "distance"]

GRAPH_MODES = ("connectivity", "distance")
_TIED_ROW_RULES = ("lowest", "share")
_MINKOWSKI_NAMES = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


def store_parameters(estimator: object, arguments: Mapping[str, object]) -> None:
    """Store a constructor's `locals()` unchanged as attributes, as scikit-learn requires."""
    for name, value in arguments.items():
        if name != "self":
            setattr(estimator, name, value)


def resolve_effective_metric(
    metric: MetricLike, p: float | None, metric_params: dict[str, Any] | None
) -> tuple[MetricLike, dict[str, Any]]:
    """Return scikit-learn's `effective_metric_` and `effective_metric_params_`."""
    params = dict(metric_params or {})
    if "p" in params and p is not None:
        warn_caller(
            "Parameter p is found in metric_params, so the estimator's p is ignored.", SyntaxWarning
        )
    if metric != "minkowski":
        return metric, params
    effective_p = params.pop("p", p)
    feature_weights = params.pop("w", None)
    if feature_weights is None and effective_p in _MINKOWSKI_NAMES:
        return _MINKOWSKI_NAMES[effective_p], params
    return metric, {**params, "p": effective_p, "w": feature_weights}


def validate_neighbor_count(
    k: Any, row_count: int, query_count: int | None = None, excludes_self: bool = False
) -> int:
    """Return `k`, if `row_count` training rows can supply it. The messages are scikit-learn's."""
    if not is_integer(k):
        raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
    if k <= 0:
        raise ValueError(f"Expected n_neighbors > 0. Got {k}")
    if k > (row_count - 1 if excludes_self else row_count):
        suffix = "" if query_count is None else f", n_samples = {query_count}"
        raise ValueError(
            f"Expected n_neighbors {'<' if excludes_self else '<='} n_samples_fit, "
            f"but n_neighbors = {k}, n_samples_fit = {row_count}{suffix}"
        )
    return int(k)


def validate_kernel(weights: Weights, metric: MetricLike) -> str | WeightFunction:
    """Return the `VoteParams.kernel` for the `weights` parameter."""
    if callable(weights) or (isinstance(weights, str) and weights == "uniform"):
        return weights
    if weights is None:
        return "uniform"
    kernel = check_choice("weights", weights, WEIGHT_KERNELS)
    check_parameter(
        kernel in RANK_KERNELS or metric != "inner_product",
        "weights",
        kernel,
        "'uniform', 'rank' or a function, as inner products are not distances",
    )
    return kernel


def validate_bandwidth(bandwidth: float | None) -> float | None:
    if bandwidth is not None:
        is_positive = isinstance(bandwidth, Real) and bandwidth > 0
        check_parameter(is_positive, "bandwidth", bandwidth, "a positive number or None")
    return bandwidth


def is_sharing_ties(tied_rows: TiedRows) -> bool:
    return check_choice("tied_rows", tied_rows, _TIED_ROW_RULES) == "share"


def serialize_parameters(value: Any, feature_count: int) -> Any:
    """Return `value` with metric objects as dicts and data frames as arrays, at any depth."""
    if isinstance(value, Metric | DistanceMetric):
        return serialize_metric(resolve_metric(value, {}, np.empty((0, feature_count))))
    if isinstance(value, dict):
        return {key: serialize_parameters(item, feature_count) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [serialize_parameters(item, feature_count) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    is_array_like = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return np.asarray(value) if is_array_like else value


def deserialize_parameters(state: StateDict, feature_count: int) -> dict[str, Any]:
    def restore_metrics(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(restore_metrics, value))
        return deserialize_metric(value, feature_count) if isinstance(value, dict) else value

    return {
        name: restore_metrics(value) if name == "metric" else value for name, value in state.items()
    }
