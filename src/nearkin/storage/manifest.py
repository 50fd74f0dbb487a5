"""Convert a model's state to and from numeric arrays, and JSON that refers to them.

JSON's own values stand for themselves. Every other value is an object with one key, its tag.
"""

import datetime
import json
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
from scipy import sparse

import nearkin
from nearkin.exceptions import ModelFileError, ParameterError
from nearkin.storage.container import DTYPES
from nearkin.utils.arrays import Array
from nearkin.utils.state import (
    ExternalValue,
    check_state,
    find_saved_class,
    get_type_name,
    normalize_restored_array,
    restore_csr_array,
)

_MANIFEST_NAME = "manifest"
_SKLEARN_PREFIX = "sklearn."
_TEXT_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),  # only those that JSON lacks
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
}
_STORAGE_DTYPES = {"U": "<u4", "S": "u1", "M": "<i8", "m": "<i8"}
"""The integer dtype that stores each kind of array that safetensors lacks."""


def _create_unsupported_error(value: Any, key_path: str) -> ParameterError:
    if callable(value):
        return ParameterError(
            f"Cannot save this model: {key_path} is the Python callable {value!r}, and a model "
            "file holds no code. Use a built-in option by name, or pickle the model."
        )
    if any(base.__module__.startswith("nearkin.distributed") for base in type(value).__mro__):
        return ParameterError(
            "Cannot save a distributed model: its rows are on the workers. Keep the data and fit "
            "it again, or fit and save the estimator of the same name in nearkin itself."
        )
    class_name = f"{type(value).__module__}.{type(value).__qualname__}"
    return ParameterError(
        f"Cannot save {key_path}, a {class_name}: a model file holds only nearkin's "
        "estimators and indexes, pipelines of them and scikit-learn's scalers, and plain data. "
        "Use pickle for other objects."
    )


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}

    def _add_tensor(self, array: Array, key_path: str) -> str:
        name = f"{len(self.tensors)}:{key_path.encode('ascii', 'replace').decode()[-200:]}"
        self.tensors[name] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        return name

    def _encode_array(self, array: Array, key_path: str) -> Any:
        dtype = array.dtype.newbyteorder("<") if array.dtype.kind != "T" else np.dtype(object)
        if dtype in DTYPES.values():
            return {"array": self._add_tensor(array, key_path)}
        if dtype.kind in _STORAGE_DTYPES:
            words = np.array(array, dtype, order="C").reshape(-1).view(_STORAGE_DTYPES[dtype.kind])
            return {"words": [dtype.str, array.shape, self._add_tensor(words, key_path)]}
        if dtype.kind == "O":
            return {"objects": [array.shape, self.encode(array.ravel().tolist(), key_path)]}
        raise ParameterError(f"Cannot save {key_path}: a model file holds no arrays of {dtype}.")

    def encode(self, value: Any, key_path: str) -> Any:
        """Return `value` as JSON. `key_path` is its path in the model, for errors and names."""
        if isinstance(value, ExternalValue):
            value = value.materialize()
        if isinstance(value, np.ndarray):
            return self._encode_array(value, key_path)
        if isinstance(value, np.generic):
            return (
                self.encode(value.item(), key_path)
                if value.dtype.kind in "biufUS"
                else {"scalar": self._encode_array(np.asarray(value), key_path)}
            )
        if isinstance(value, int | str | None) or (
            isinstance(value, float) and math.isfinite(value)
        ):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item, key_path) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            pairs = [
                [self.encode(key, key_path), self.encode(item, f"{key_path}.{key}")]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if sparse.issparse(value) and value.format == "csr":
            arrays = [
                self._add_tensor(array, key_path)
                for array in (value.data, value.indices, value.indptr)
            ]
            return {"csr": [[int(length) for length in value.shape], *arrays]}
        for tag, (value_type, to_text, _) in _TEXT_CODECS.items():
            if isinstance(value, value_type):
                return {tag: to_text(value)}
        return self.encode_object(value, key_path)

    def encode_object(self, value: Any, key_path: str) -> Any:
        """Return an estimator or an index as JSON."""
        if name := get_type_name(value):
            return {"object": [name, self.encode(value.get_state(), key_path)]}
        from nearkin.storage import sklearn_objects  # scikit-learn is slow to import

        if name := sklearn_objects.get_type_name(value):
            state = sklearn_objects.serialize_object(value)
            return {"object": [_SKLEARN_PREFIX + name, self.encode(state, key_path)]}
        raise _create_unsupported_error(value, key_path)


class _Decoder:
    def __init__(self, tensors: dict[str, Array]) -> None:
        self._unused = tensors  # each is taken once, so a small file cannot make a huge model

    def _take_array(self, name: str) -> Array:
        array = self._unused.pop(name)
        if array.dtype == np.bool_:
            check_state(array.view(np.uint8).max(initial=0) <= 1, "a boolean is neither 0 nor 1")
        return normalize_restored_array(array)

    def _decode_words(self, code: str, shape: list[int], name: str) -> Array:
        words = self._take_array(name)
        check_state(
            code[1] in _STORAGE_DTYPES and words.dtype == _STORAGE_DTYPES[code[1]],
            "an array has an unknown type",
        )
        check_state(code[1] != "U" or words.max(initial=0) <= sys.maxunicode, "text is not Unicode")
        dtype = np.dtype(code)
        check_state(dtype.kind == code[1], "an array has an unknown type")
        return words.view(dtype).reshape(shape)

    def _decode_object(self, name: str, state: Any) -> Any:
        if not name.startswith(_SKLEARN_PREFIX):
            return find_saved_class(name).from_state(self.decode(state))
        from nearkin.storage import sklearn_objects  # scikit-learn is slow to import

        type_name = name.removeprefix(_SKLEARN_PREFIX)
        return sklearn_objects.deserialize_object(type_name, self.decode(state))

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        match list(value.items()):
            case [("array", str(name))]:
                return self._take_array(name)
            case [("words", [str(code), list(shape), str(name)])]:
                return self._decode_words(code, shape, name)
            case [("objects", [list(shape), list(items)])]:
                return np.fromiter(map(self.decode, items), object).reshape(shape)
            case [("scalar", array)]:
                return self.decode(array)[()]
            case [("csr", [list(shape), *names])]:
                return restore_csr_array(shape, *map(self._unused.pop, names))
            case [("tuple", list(items))]:
                return tuple(map(self.decode, items))
            case [("dict", list(pairs))]:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case [("range", [int(start), int(stop), int(step)])]:
                return range(start, stop, step)
            case [("object", [str(name), state])]:
                return self._decode_object(name, state)
            case [(tag, str(text))] if tag in _TEXT_CODECS:
                return _TEXT_CODECS[tag][2](text)
        raise ModelFileError("The model is inconsistent: it holds a value of an unknown kind.")


def serialize_model(model: Any) -> dict[str, Array]:
    """Return a model as named C-contiguous arrays, one of which is the JSON."""
    encoder = _Encoder()
    manifest = {"nearkin": nearkin.__version__, "model": encoder.encode_object(model, "model")}
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    return encoder.tensors | {_MANIFEST_NAME: np.frombuffer(text.encode(), np.uint8)}


def deserialize_model(tensors: dict[str, Array]) -> Any:
    """Rebuild a model from `serialize_model`'s arrays. This empties `tensors`."""
    try:
        encoded_model = json.loads(tensors.pop(_MANIFEST_NAME).tobytes())["model"]
        check_state("object" in encoded_model, "it holds no estimator or index")
        return _Decoder(tensors).decode(encoded_model)
    except ModelFileError, ImportError, MemoryError, OSError:
        raise
    except Exception as error:  # state of the wrong type can fail in any way
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(f"The model is inconsistent: {problem[:300]}.") from error
