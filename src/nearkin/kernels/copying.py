"""Copy and validate values in one pass."""

import numpy as np

from nearkin.jit.compiler import kernel
from nearkin.utils.arrays import Array


@kernel
def try_lossless_copy(source: Array, target: Array, limits: Array) -> bool:
    """Copy a vector, and return whether every value is finite and exact in the target's type.

    Parameters
    ----------
    source, target : arrays of shape (value_count,)
    limits : array of shape (2,)
        The minimum and maximum of the target's type, in the source's type.
    """
    low, high = limits[0], limits[1]
    has_changed = np.uint32(0)
    for index in range(len(source)):
        value = source[index]
        clamped = value if value > low else low  # an out-of-range cast is undefined
        target[index] = clamped if clamped < high else high
        has_changed |= np.uint32(target[index] != value)
    return not has_changed
