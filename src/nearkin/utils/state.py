"""The versioned state that model files and pickles hold, and the checks on restored state."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from nearkin.exceptions import ModelFileError
from nearkin.utils.arrays import Array
from nearkin.utils.introspection import hide_members

type StateDict = dict[str, Any]
"""Values by key: None, booleans, numbers, str, arrays, CSR arrays, `Serializable` objects, and
lists, tuples and dicts of these. Keys are string literals, since they are part of the file format.
Any other value, such as a callable, can be pickled but not saved."""

FORMAT_VERSION = 2
"""Version 2 only adds keys, so a state of version 1 needs no migration."""
MAX_FLOAT = sys.float_info.max
FINITE_RANGE = (-MAX_FLOAT, MAX_FLOAT)

_SAVED_CLASSES = {
    "AutoKNNClassifier": "nearkin.AutoKNNClassifier",
    "AutoKNNRegressor": "nearkin.AutoKNNRegressor",
    "BallTree": "nearkin.BallTree",
    "BruteForce": "nearkin.BruteForce",
    "CondensedNearestNeighbors": "nearkin.CondensedNearestNeighbors",
    "DANNClassifier": "nearkin.DANNClassifier",
    "EditedNearestNeighbors": "nearkin.EditedNearestNeighbors",
    "HNSW": "nearkin.HNSW",
    "IVFPQ": "nearkin.IVFPQ",
    "KDTree": "nearkin.KDTree",
    "KNNImputer": "nearkin.KNNImputer",
    "KeyedIndex": "nearkin.KeyedIndex",
    "KernelDensity": "nearkin.KernelDensity",
    "KNeighborsClassifier": "nearkin.KNeighborsClassifier",
    "KNeighborsClassifierCV": "nearkin.KNeighborsClassifierCV",
    "KNeighborsRegressor": "nearkin.KNeighborsRegressor",
    "KNeighborsRegressorCV": "nearkin.KNeighborsRegressorCV",
    "KNeighborsTransformer": "nearkin.KNeighborsTransformer",
    "LSH": "nearkin.LSH",
    "LocalOutlierFactor": "nearkin.LocalOutlierFactor",
    "NearestNeighbors": "nearkin.NearestNeighbors",
    "NeighborhoodComponentsAnalysis": "nearkin.NeighborhoodComponentsAnalysis",
    "RadiusNeighborsClassifier": "nearkin.RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor": "nearkin.RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer": "nearkin.RadiusNeighborsTransformer",
    "TableModel": "nearkin.TableModel",
    "Index": "nearkin.indexes.Index",
    "DeviceIndex": "nearkin.indexes.gpu.index.DeviceIndex",
    "RecallIndex": "nearkin.indexes.ann.named.LazyHNSW",
    "TableIndex": "nearkin.indexes.precomputed.PrecomputedIndex",
}
"""The import path of the class for each type name in a file. The names never change."""
_TYPE_NAMES = {path.rpartition(".")[2]: name for name, path in _SAVED_CLASSES.items()}
_TYPE_KEY = "__nearkin_type__"
_CSR_TYPE_NAME = "csr"


def find_saved_class(type_name: str) -> type[Serializable]:
    """Return the class for a type name from a file. No other name is ever imported."""
    if type_name not in _SAVED_CLASSES:
        raise ModelFileError(
            f"It holds a {type_name[:80]!r}, which this version of nearkin does not know. If a "
            "newer one wrote the file, upgrade."
        )
    return pkgutil.resolve_name(_SAVED_CLASSES[type_name])


def get_type_name(value: object) -> str | None:
    """Return the name under which `value` is saved, or None unless its class is a saved class."""
    type_name = _TYPE_NAMES.get(type(value).__name__)
    return type_name if type_name and find_saved_class(type_name) is type(value) else None


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"It was written by a newer nearkin, in format version {version}; this one reads up "
            f"to version {FORMAT_VERSION}. Upgrade nearkin."
        )


def set_module[Class: type](module_name: str) -> Callable[[Class], Class]:
    """Make pickles and reprs name a class by its public import path, which never changes."""

    def decorate(public_class: Class) -> Class:
        public_class.__module__ = module_name
        return public_class

    return decorate


@dataclass(frozen=True)
class ExternalValue:
    """A state value that stays outside a pickle, such as rows on disk."""

    reference: Any
    """What a pickle holds, and passes to `from_state`."""
    materialize: Callable[[], Any]
    """Returns what a model file holds."""


@hide_members("from_state", "get_state")
class Serializable:
    """Base of the classes that `nearkin.save` accepts. Pickles hold the same state as files.

    Put it before scikit-learn's `BaseEstimator` among the bases, decorate the public class with
    `set_module`, and list it in `_SAVED_CLASSES`.
    """

    _STATE_ATTRIBUTES: ClassVar[tuple[str, ...]] = ()
    """The instance attributes that `from_state` rebuilds, locks and caches included. Every other
    one is pickled as it is: parameters, scikit-learn's settings, and whatever a user has added."""

    def get_state(self) -> StateDict:
        """Return one consistent state as plain data, without changing this object."""
        raise NotImplementedError

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        """Rebuild an instance from `get_state`, checking everything that a kernel would trust."""
        raise NotImplementedError

    def _has_state(self) -> bool:
        """Return False for an estimator that is not fitted, whose pickle has only attributes."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        attributes = vars(self).copy()
        for name in self._STATE_ATTRIBUTES:
            attributes.pop(name, None)
        return {
            "format_version": FORMAT_VERSION,
            "state": _flatten(self.get_state()) if self._has_state() else None,
            "attributes": attributes,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "format_version" not in pickled:
            raise ModelFileError(
                "This pickle is from nearkin 0.3.0 or earlier. Open it with that version, and "
                "write it with nearkin.save."
            )
        check_format_version(pickled["format_version"])
        if pickled["state"] is not None:
            vars(self).update(vars(self.from_state(_unflatten(pickled["state"]))))
        vars(self).update(pickled["attributes"])


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def _flatten(value: Any) -> Any:
    """Replace nested saved objects by their states, so that a pickle does not name their class."""
    if isinstance(value, ExternalValue):
        return value.reference
    if isinstance(value, Serializable) and (type_name := get_type_name(value)):
        return {_TYPE_KEY: type_name, "state": _flatten(value.get_state())}
    if isinstance(value, sparse.csr_array):  # skops does not trust this class
        arrays = (value.data, value.indices, value.indptr)
        return {_TYPE_KEY: _CSR_TYPE_NAME, "state": (value.shape, *arrays)}
    return _map_items(_flatten, value)


def _unflatten(value: Any) -> Any:
    if type(value) is dict and _TYPE_KEY in value:
        if value[_TYPE_KEY] == _CSR_TYPE_NAME:
            return restore_csr_array(*value["state"])
        return find_saved_class(value[_TYPE_KEY]).from_state(_unflatten(value["state"]))
    if isinstance(value, np.ndarray):
        return normalize_restored_array(value)
    return _map_items(_unflatten, value)


def normalize_restored_array(array: Array) -> Array:
    """Copy a read-only vector, for which kernels would compile again. Matrices stay mapped."""
    return np.asarray(array) if array.ndim > 1 else np.require(array, requirements=["W", "E"])


def restore_csr_array(
    shape: Sequence[int], data: Array, indices: Array, indptr: Array
) -> sparse.csr_array:
    """Return a CSR array, after checking the indices that kernels would trust."""
    check_state(indices.dtype.kind == indptr.dtype.kind == "i", "sparse indices are not integers")
    # SciPy's own check reads the indices only where the last row offset is above 0.
    check_state((indptr[1:] >= indptr[:-1]).all(), "sparse rows are out of order")
    rows = sparse.csr_array((data, indices, indptr), shape=tuple(shape))
    rows.check_format(full_check=True)
    return rows


def check_state(is_valid: object, problem: str) -> None:
    """Raise `ModelFileError` with `problem` unless `is_valid`."""
    if not is_valid:
        raise ModelFileError(f"The model is inconsistent: {problem}.")


def get_checked_array(
    state: StateDict,
    key: str,
    dtype: type,
    shape: tuple[int | None, ...],
    within: tuple[float, float] | None = None,
) -> Array:
    """Return `state[key]`, which must have this dtype, shape (None is any length) and range."""
    array = state[key]
    check_state(isinstance(array, np.ndarray) and array.dtype == dtype, f"{key} has the wrong type")
    has_shape = array.ndim == len(shape) and all(
        expected in (None, length) for expected, length in zip(shape, array.shape, strict=True)
    )
    check_state(has_shape, f"{key} has the wrong shape")
    if within and array.size:
        check_state(within[0] <= array.min() and array.max() <= within[1], f"{key} is out of range")
    return array
