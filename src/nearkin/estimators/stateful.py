"""The base of estimators whose fitted attributes are views of one immutable state object."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, Self, overload

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from nearkin.estimators.parameters import deserialize_parameters, serialize_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.utils.arrays import Array
from nearkin.utils.state import Serializable, StateDict


class FittedAttribute[Value]:
    """A read-only property that a subclass can still shadow by assigning an instance attribute."""

    def __init__(self, getter: Callable[[Any], Value]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    @overload
    def __get__(self, estimator: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, estimator: object, owner: type | None = None) -> Value: ...
    def __get__(self, estimator: object, owner: type | None = None) -> Self | Value:
        return self if estimator is None else self._getter(estimator)


class HasSchema(Protocol):
    @property
    def schema(self) -> FeatureSchema: ...


class StatefulEstimator[State: HasSchema](Serializable, BaseEstimator, ABC):
    """Holds everything that `fit` computes in `_state`.

    A reader loads the state once and takes no lock. A writer holds `get_writer_lock(self)`, builds
    a new state and assigns it, so an exception or an interrupt leaves the old state or the new one.
    """

    _STATE_ATTRIBUTES = ("_state",)
    _state: State | None = None

    def _get_fitted_state(self) -> State:
        state = self._state
        if state is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def _has_state(self) -> bool:
        return self._state is not None

    @FittedAttribute
    def n_features_in_(self) -> int:
        """The number of features seen during `fit`."""
        return self._get_fitted_state().schema.feature_count

    @FittedAttribute
    def feature_names_in_(self) -> Array:
        """The names of the features seen during `fit`, if X had string column names."""
        names = self._get_fitted_state().schema.feature_names
        if names is None:
            raise AttributeError(f"This {type(self).__name__} was fitted without feature names.")
        return names

    def _check_parameters(self) -> None:
        """Raise `ParameterError` if a constructor parameter is invalid."""

    @abstractmethod
    def _serialize_state(self, state: State) -> StateDict:
        """Return what `state` holds besides its schema."""

    @abstractmethod
    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> State:
        """Invert `_serialize_state`, without reading the estimator's parameters."""

    @classmethod
    def _get_public_constructor(cls) -> Callable[..., None]:
        """Return nearkin's constructor, since that of a user's subclass may take anything."""
        return next(base for base in cls.__mro__ if base.__module__ == "nearkin").__init__  # type: ignore[misc]

    def _get_public_parameters(self) -> dict[str, Any]:
        _, *parameters = inspect.signature(self._get_public_constructor()).parameters.values()
        return {item.name: getattr(self, item.name, item.default) for item in parameters}

    def _serialize_parameters(self, feature_count: int) -> StateDict:
        return serialize_parameters(self._get_public_parameters(), feature_count)

    @classmethod
    def _deserialize_parameters(cls, saved: StateDict, feature_count: int) -> dict[str, Any]:
        return deserialize_parameters(saved, feature_count)

    def get_state(self) -> StateDict:
        state = self._get_fitted_state()
        parameters = self._serialize_parameters(state.schema.feature_count)
        return {"parameters": parameters} | state.schema.get_state() | self._serialize_state(state)

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        schema = FeatureSchema.from_state(state)
        parameters = cls._deserialize_parameters(state["parameters"], schema.feature_count)
        estimator = object.__new__(cls)
        cls._get_public_constructor()(estimator, **parameters)
        estimator._check_parameters()
        estimator._state = estimator._deserialize_state(state, schema)
        return estimator

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        # A pickle has the parameters as attributes too, where `set_params` may leave any value.
        if pickled.get("state"):
            pickled = pickled | {"state": pickled["state"] | {"parameters": {}}}
        super().__setstate__(pickled)
