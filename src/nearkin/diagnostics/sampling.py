"""Reproducible samples of training rows."""

import numpy as np

from nearkin.utils.arrays import Ints


def sample_indices(indices: Ints, max_count: int) -> Ints:
    """Return up to `max_count` of `indices`, in their original order, with a fixed seed."""
    if len(indices) <= max_count:
        return indices
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), max_count, replace=False))]
