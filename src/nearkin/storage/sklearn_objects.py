"""The saved state of the scikit-learn objects that a model file can hold."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.parameters import serialize_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.model_selection.scaling import FITTED_ATTRIBUTES
from nearkin.utils.state import StateDict, check_state

_CLASSES: dict[str, type[BaseEstimator]] = {
    "MaxAbsScaler": MaxAbsScaler,
    "MinMaxScaler": MinMaxScaler,
    "NearestCentroid": NearestCentroid,
    "Normalizer": Normalizer,
    "Pipeline": Pipeline,
    "QuantileTransformer": QuantileTransformer,
    "RobustScaler": RobustScaler,
    "StandardScaler": StandardScaler,
}
"""The class for each name in a file. The names never change."""

_FEATURE_ATTRIBUTES = FITTED_ATTRIBUTES | {
    NearestCentroid: ("centroids_", "deviations_", "within_class_std_dev_"),
    QuantileTransformer: ("quantiles_",),
}
"""Fitted arrays whose last axis has an entry for each feature. Some options leave them None."""
_OTHER_ATTRIBUTES = {
    MaxAbsScaler: ("n_samples_seen_",),
    MinMaxScaler: ("n_samples_seen_",),
    NearestCentroid: ("class_prior_", "classes_"),
    QuantileTransformer: ("n_quantiles_", "references_"),
    StandardScaler: ("n_samples_seen_",),
}


def _list_fitted_attributes(estimator_class: type) -> tuple[str, ...]:
    return _FEATURE_ATTRIBUTES.get(estimator_class, ()) + _OTHER_ATTRIBUTES.get(estimator_class, ())


def _get_output_format(estimator: object) -> str | None:
    """Return the argument of `set_output`, for which scikit-learn has no public getter."""
    return getattr(estimator, "_sklearn_output_config", {}).get("transform")


def get_type_name(value: object) -> str | None:
    """Return the name under which `value` is saved, or None if its class is not supported."""
    name = type(value).__name__
    return name if _CLASSES.get(name) is type(value) else None


def serialize_object(estimator: BaseEstimator) -> StateDict:
    """Return the state of a fitted object. A pipeline's steps stay objects, for the encoder."""
    if isinstance(estimator, Pipeline):
        # `memory` is omitted: it names a directory from which joblib would load pickles.
        return {
            "steps": [(name, step) for name, step in estimator.steps],
            "output_formats": [_get_output_format(step) for _, step in estimator.steps],
            "transform_input": estimator.transform_input,
            "verbose": estimator.verbose,
        }
    check_is_fitted(estimator, "n_features_in_")
    schema = FeatureSchema(estimator.n_features_in_, getattr(estimator, "feature_names_in_", None))
    attributes = {
        name: getattr(estimator, name) for name in _list_fitted_attributes(type(estimator))
    }
    parameters = serialize_parameters(estimator.get_params(deep=False), schema.feature_count)
    return {"parameters": parameters, "attributes": attributes} | schema.get_state()


def _deserialize_pipeline(state: StateDict) -> Pipeline:
    for (_, step), output_format in zip(state["steps"], state["output_formats"], strict=True):
        is_step = isinstance(step, BaseEstimator | None) or step == "passthrough"
        check_state(is_step, "a step of the pipeline is not an estimator")
        if output_format is not None:
            step.set_output(transform=output_format)
    return Pipeline(
        state["steps"], transform_input=state["transform_input"], verbose=state["verbose"]
    )


def deserialize_object(type_name: str, state: StateDict) -> Any:
    """Invert `serialize_object`."""
    check_state(type_name in _CLASSES, "it holds an unknown scikit-learn class")
    estimator_class = _CLASSES[type_name]
    if estimator_class is Pipeline:
        return _deserialize_pipeline(state)
    estimator = estimator_class(**state["parameters"])
    schema = FeatureSchema.from_state(state)
    estimator.n_features_in_ = schema.feature_count
    if schema.feature_names is not None:
        estimator.feature_names_in_ = schema.feature_names
    for name in _list_fitted_attributes(estimator_class):
        value = state["attributes"][name]
        if value is not None and name in _FEATURE_ATTRIBUTES[estimator_class]:
            has_shape = np.shape(value)[-1:] == (schema.feature_count,)
            check_state(has_shape, f"{name} does not match n_features")
        # A mapped file may change, and only an index detects that.
        setattr(estimator, name, value.copy() if isinstance(value, np.ndarray) else value)
    return estimator
