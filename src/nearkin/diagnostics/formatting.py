"""Labels, numbers and feature names as text."""

import numpy as np

from nearkin.tables.formatting import format_number
from nearkin.utils.arrays import Array, Ints

_EMBEDDING_NAMES = {"neural embedding": "neural", "boosted trees": "boosted-tree"}


def format_distance(metric: str, transform_name: str) -> str:
    """Name an ensemble member's distance, with its embedding if that replaces the columns."""
    embedding = _EMBEDDING_NAMES.get(transform_name)
    return f"{metric} distance" + (f" in a learned {embedding} embedding" if embedding else "")


def format_value(value: object) -> str:
    """Format a label or a number for a sentence, with control characters escaped."""
    text = format_number(float(value)) if isinstance(value, float | np.floating) else str(value)
    return text if text.isprintable() else repr(text)


def format_rounded(value: float) -> str:
    """Format a number to three significant digits."""
    return format_value(float(f"{value:.3g}"))


def get_feature_names(names: Array | None, features: Ints) -> list[str]:
    """Return the names of `features`, which default to x0, x1 and so on."""
    return [f"x{index}" if names is None else str(names[index]) for index in features.tolist()]
