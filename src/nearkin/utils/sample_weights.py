"""The weights of training rows, from `sample_weight` and `class_weight`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.validation import check_parameter

type ClassWeight = Literal["balanced"] | dict[Any, float] | list[dict[Any, float]] | None

UNIT_WEIGHTS: Floats = np.empty(0)
"""Stands for a weight of 1 on every row."""

_MAX_SUMMAND = 1e280  # a sum over any number of rows stays finite, even with rank weights


def check_summable(name: str, values: Floats) -> None:
    """Reject `values` so large that their weighted sums could overflow."""
    if (max_value := np.abs(values).max()) > _MAX_SUMMAND:
        raise ValueError(
            f"{name} reaches {max_value:.3g}, and sums of values above {_MAX_SUMMAND:g} can "
            "overflow. Divide it by a constant."
        )


def check_nonzero_weights(weights: Array) -> None:
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")


def check_class_weight(class_weight: object) -> None:
    is_valid = isinstance(class_weight, dict | list | None) or class_weight == "balanced"
    check_parameter(
        is_valid, "class_weight", class_weight, "'balanced', a dict, a list of dicts or None"
    )


def validate_row_weights(
    row_count: int, sample_weight: ArrayLike | None, class_factors: Floats | None = None
) -> Floats:
    """Return the product of `sample_weight` and each row's class weight; None stands for ones."""
    weights = np.ones(row_count)
    if sample_weight is not None:
        sample_weights = np.asarray(sample_weight, np.float64)
        if sample_weights.shape not in ((), (row_count,)):
            raise ValueError(
                f"sample_weight has shape {sample_weights.shape}; expected ({row_count},)."
            )
        weights *= sample_weights
    if class_factors is not None:
        weights *= class_factors
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight and class_weight must be finite and non-negative.")
    check_summable("A row's weight", weights)
    return weights


def look_up_class_weights(class_weight: Mapping[Any, float], classes: Array) -> Floats:
    """Return the weight of each class, which is 1 for a class that `class_weight` omits."""
    omitted = [label for label in classes if label not in class_weight]
    has_unused_keys = len(classes) - len(omitted) != len(class_weight)
    if omitted and has_unused_keys:  # probably a misspelled label
        raise ValueError(f"The classes, {np.array(omitted).tolist()}, are not in class_weight")
    return np.array([class_weight.get(label, 1) for label in classes], np.float64)


def compute_balancing_factors(class_totals: Array, total_weight: float) -> Floats:
    """Return the factors that give each non-empty class an equal part of `total_weight`."""
    class_count = max(int(np.count_nonzero(class_totals)), 1)
    return total_weight / class_count / np.where(class_totals > 0, class_totals, 1)


def compute_balanced_weights(sample_weights: Floats, codes_by_output: Sequence[Ints]) -> Floats:
    """Scale `sample_weights` so that the classes of each output have equal totals."""
    weights = sample_weights.copy()
    for codes in codes_by_output:
        class_totals = np.bincount(codes, sample_weights)
        weights *= compute_balancing_factors(class_totals, sample_weights.sum())[codes]
    return weights
