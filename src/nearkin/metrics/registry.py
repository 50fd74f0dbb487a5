"""Resolve the `metric` and `metric_params` arguments to a `Metric`."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from scipy import sparse

from nearkin.metrics.angular import Correlation, Cosine, Haversine, InnerProduct
from nearkin.metrics.base import Metric
from nearkin.metrics.boolean import Dice, Jaccard, RogersTanimoto, RussellRao, SokalSneath, Yule
from nearkin.metrics.counts import BitHamming, BrayCurtis, Canberra, Hamming
from nearkin.metrics.mahalanobis import (
    Mahalanobis,
    StandardizedEuclidean,
    create_mahalanobis,
    create_standardized_euclidean,
)
from nearkin.metrics.minkowski import (
    Chebyshev,
    Euclidean,
    Manhattan,
    Minkowski,
    SquaredEuclidean,
    create_minkowski,
)
from nearkin.metrics.missing import Gower, NanEuclidean, create_gower, create_nan_euclidean
from nearkin.metrics.user_defined import CallableMetric, Precomputed, wrap_callable
from nearkin.utils.arrays import Rows
from nearkin.utils.validation import check_choice


class _Entry(NamedTuple):
    metric_class: type[Metric]
    factory: Callable[..., Metric] | None = None
    """For a metric with parameters: `factory(rows, **metric_params)`, given the stored rows."""


def _create_pyfunc(rows: Rows, func: Callable[..., float], **parameters: Any) -> Metric:
    return wrap_callable(func, parameters)


_REGISTRY = {
    "bit_hamming": _Entry(BitHamming),
    "braycurtis": _Entry(BrayCurtis),
    "canberra": _Entry(Canberra),
    "chebyshev": _Entry(Chebyshev),
    "cityblock": _Entry(Manhattan),
    "correlation": _Entry(Correlation),
    "cosine": _Entry(Cosine),
    "dice": _Entry(Dice),
    "euclidean": _Entry(Euclidean),
    "gower": _Entry(Gower, create_gower),
    "hamming": _Entry(Hamming),
    "haversine": _Entry(Haversine),
    "infinity": _Entry(Chebyshev),
    "inner_product": _Entry(InnerProduct),
    "jaccard": _Entry(Jaccard),
    "l1": _Entry(Manhattan),
    "l2": _Entry(Euclidean),
    "mahalanobis": _Entry(Mahalanobis, create_mahalanobis),
    "manhattan": _Entry(Manhattan),
    "minkowski": _Entry(Minkowski, create_minkowski),
    "nan_euclidean": _Entry(NanEuclidean, create_nan_euclidean),
    "p": _Entry(Minkowski, create_minkowski),
    "precomputed": _Entry(Precomputed),
    "pyfunc": _Entry(CallableMetric, _create_pyfunc),
    "rogerstanimoto": _Entry(RogersTanimoto),
    "russellrao": _Entry(RussellRao),
    "seuclidean": _Entry(StandardizedEuclidean, create_standardized_euclidean),
    "sokalmichener": _Entry(RogersTanimoto),
    "sokalsneath": _Entry(SokalSneath),
    "sqeuclidean": _Entry(SquaredEuclidean),
    "yule": _Entry(Yule),
}
METRIC_NAMES = frozenset(_REGISTRY)

_get_signature = functools.cache(inspect.signature)


def allows_nan(metric: object) -> bool:
    """Return whether rows may contain NaN under an unresolved `metric` argument."""
    if isinstance(metric, str):
        return metric in _REGISTRY and _REGISTRY[metric].metric_class.allows_nan
    return isinstance(metric, Metric) and metric.allows_nan


@functools.cache
def get_default_metric(metric_class: type[Metric]) -> Metric:
    """Return the shared instance of a metric without parameters."""
    return metric_class()


def _is_sklearn_metric(metric: object) -> bool:
    # Importing scikit-learn is slow, and no instance can exist until it is imported.
    module = sys.modules.get("sklearn.metrics")
    return module is not None and isinstance(metric, module.DistanceMetric)


def _parse_sklearn_metric(metric: Any) -> tuple[str, dict[str, Any]]:
    """Return the name and parameters of a `DistanceMetric`, from its pickle state."""
    name = type(metric).__name__.lower().partition("distance")[0]
    p, vector, matrix, *function_state = metric.__getstate__()
    match name:
        case "pyfunc":
            return name, {"func": function_state[0], **function_state[1]}
        case "minkowski":
            return name, {"p": p, "w": vector if len(vector) else None}
        case "seuclidean":
            return name, {"V": vector}
        case "mahalanobis":
            return name, {"VI": matrix}
        case "matching":
            return "hamming", {}
    return name, {}


def _check_sparse_support(metric_class: type[Metric], name: str, rows: Rows) -> None:
    # `PrecomputedIndex` passes sparse rows to a callable.
    is_supported = metric_class.supports_sparse or issubclass(metric_class, CallableMetric)
    if not is_supported and sparse.issparse(rows):
        raise ValueError(
            f"Metric {name!r} is not valid for sparse input. "
            "Use a dense array, or a metric such as 'cosine', 'euclidean' or 'manhattan'."
        )


def _create_named_metric(name: str, parameters: Mapping[str, Any], rows: Rows) -> Metric:
    check_choice("metric", name, METRIC_NAMES)
    metric_class, factory = _REGISTRY[name]
    _check_sparse_support(metric_class, name, rows)
    if factory is None:
        if parameters:
            raise ValueError(
                f"Metric {name!r} takes no parameters, but got {', '.join(parameters)}."
            )
        return get_default_metric(metric_class)
    try:
        _get_signature(factory).bind(rows, **parameters)
    except TypeError as error:
        raise ValueError(f"Invalid parameters for metric {name!r}: {error}.") from None
    return factory(rows, **parameters)


def resolve_metric(metric: Any, parameters: Mapping[str, Any], rows: Rows) -> Metric:
    """Create the `Metric` that a `metric` argument specifies.

    Parameters
    ----------
    metric : str, Metric, callable or sklearn.metrics.DistanceMetric
    parameters : mapping
        The `metric_params` of a name or a callable.
    rows : array or CSR matrix of shape (n_samples, n_features)
        The stored rows, from which parameters such as variances are estimated by default.

    Returns
    -------
    Metric

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.metrics import resolve_metric
    >>> resolve_metric("minkowski", {"p": 1}, np.zeros((5, 2))).name
    'manhattan'
    """
    if _is_sklearn_metric(metric):
        metric, parameters = _parse_sklearn_metric(metric)
    if isinstance(metric, type) and issubclass(metric, Metric):
        raise TypeError(f"metric must be an instance of {metric.__name__}, not the class itself.")
    if callable(metric):
        return wrap_callable(metric, parameters)
    if isinstance(metric, Metric):
        _check_sparse_support(type(metric), metric.name, rows)
        return metric
    return _create_named_metric(metric, parameters, rows)
