"""Arrays that grow along their first axis in amortized constant time per row."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nearkin.utils.arrays import Array

_MIN_SPARE_ROWS = 64


class _Buffer(np.ndarray[Any, Any]):
    """The memory behind a growing array. Pages that are never written cost nothing."""

    extensible_lengths: dict[int, bool]
    """Holds the length of the one view that may grow in place. `pop` claims that atomically."""


def _create_view(buffer: _Buffer, length: int) -> Array:
    buffer.extensible_lengths = {length: True}
    return np.ndarray((length, *buffer.shape[1:]), buffer.dtype, buffer)


def reserve_capacity(values: Array, dtype: DTypeLike | None = None, extra: int = 0) -> Array:
    """Return a C-contiguous copy of `values` that has capacity for `extra` more rows, or more."""
    length = len(values) + extra
    capacity = length + length // 4 + _MIN_SPARE_ROWS
    buffer = _Buffer((capacity, *values.shape[1:]), values.dtype if dtype is None else dtype)
    array = _create_view(buffer, len(values))
    array[...] = values
    return array


def append_rows(array: Array, new_rows: Array) -> Array:
    """Return `array` followed by `new_rows`. `array` is unchanged, but may share its memory.

    Of several calls on one `array`, from any threads, the first extends it and the others copy it.
    """
    buffer = array.base
    length = len(array) + len(new_rows)
    if not (
        isinstance(buffer, _Buffer)
        and length <= len(buffer)
        and buffer.extensible_lengths.pop(len(array), False)
    ):
        return append_rows(reserve_capacity(array, extra=len(new_rows)), new_rows)
    extended = _create_view(buffer, length)
    extended[len(array) :] = new_rows
    return extended
