"""Validates and serializes keys and group labels."""

import json
from collections import Counter
from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from nearkin.utils.arrays import Array
from nearkin.utils.state import StateDict, check_state, get_checked_array
from nearkin.utils.validation import is_integer

type Label = str | int
"""A key or a group label. As in a dict, 1 and "1" differ."""

_LABEL_TYPES = frozenset({str, int})


def as_label(value: object, name: str) -> Label:
    """Return `value` as a built-in str or int."""
    if isinstance(value, str):
        return str.__str__(value)
    if is_integer(value):
        return int(value)  # type: ignore[call-overload]
    raise TypeError(f"{name} must be text or integers; got {value!r} ({type(value).__name__}).")


def flatten_values(values: Any, name: str) -> tuple[list[Any], tuple[int, ...]]:
    """Return one value, or an ordered collection of them, as a list and a shape."""
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} must have an order; got a {type(values).__name__}.")
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.kind in "mM":  # `tolist` could give integers
            raise TypeError(f"{name} must be text or integers; got {array.dtype}.")
        return array.ravel().tolist(), array.shape
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        return [values], ()
    items = list(values)
    return items, (len(items),)


def as_labels(items: list[Any], name: str) -> list[Label]:
    if _LABEL_TYPES.issuperset(map(type, items)):
        return items
    return [as_label(item, name) for item in items]


def as_distinct_keys(keys: Any, allow_set: bool = False) -> list[Label]:
    """Return one key, or a vector of them, as a list."""
    if allow_set and isinstance(keys, AbstractSet):
        keys = list(keys)
    items, shape = flatten_values(keys, "keys")
    if len(shape) > 1:
        raise ValueError(f"keys must be one-dimensional; got shape {shape}.")
    labels = as_labels(items, "keys")
    if len(set(labels)) < len(labels):
        ((key, count),) = Counter(labels).most_common(1)
        raise ValueError(f"keys has the duplicate key {key!r}, {count} times.")
    return labels


def broadcast_values(values: Any, name: str, count: int, items_name: str) -> list[Any]:
    """Return a list of `count` values, given that many or a single one."""
    items, shape = flatten_values(values, name)
    if shape not in ((), (count,)):
        raise ValueError(
            f"{name} needs one entry for each of the {count} {items_name}, not shape {shape}."
        )
    return items if shape else items * count


def create_key_array(keys: list[Label]) -> Array:
    """Return int64 if that holds every key, and otherwise objects."""
    if str not in map(type, keys):
        try:
            return np.array(keys, np.int64)
        except OverflowError:
            pass
    return np.array(keys, object)


def serialize_labels(labels: list[Label]) -> Array:
    """Return the bytes of a JSON array, which keeps the type and every character of each label."""
    text = json.dumps(labels, ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def deserialize_labels(state: StateDict, key: str) -> list[Label]:
    content = get_checked_array(state, key, np.uint8, (None,)).tobytes()
    try:
        labels = json.loads(content.decode(errors="surrogatepass"))
    except ValueError, RecursionError:
        labels = None
    is_valid = type(labels) is list and _LABEL_TYPES.issuperset(map(type, labels))
    check_state(is_valid and len(set(labels)) == len(labels), f"{key} are not distinct labels")
    return list(labels)
