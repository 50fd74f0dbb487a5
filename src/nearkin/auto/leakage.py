"""Detect target leakage: a column that alone predicts the target almost without error."""

from typing import NamedTuple

import numpy as np

from nearkin.auto.dataset import Dataset
from nearkin.utils.arrays import Array, Bools, Floats

_MAX_SAMPLE_SIZE = 20_000
_MIN_ROW_COUNT = 30
_MIN_EXPECTED_CLASS_CHANGES = 10
_MIN_CLASS_SKILL = 0.9
_MIN_MEASUREMENT_SKILL = 0.98
_UNOBSERVED_CHANGE_COUNT = 3  # the 95% upper bound on a count that was observed to be 0
_MIN_MARKED_FRACTION = 0.9
_MIN_VALUE_SKILL = 0.98


class Leak(NamedTuple):
    column_index: int
    skill: float
    """The estimated fraction of the target's variance that the column explains."""


def _select_adjacent_pairs(sorted_values: Floats, is_category: bool) -> Bools:
    """Return which adjacent rows to compare. The step between two common levels says nothing."""
    if not is_category:
        return np.ones(len(sorted_values) - 1, np.bool_)
    is_step = np.pad(sorted_values[1:] != sorted_values[:-1], 1, constant_values=True)
    return ~is_step[1:-1] | is_step[:-2] | is_step[2:]


def _marks_class(values: Floats, codes: Array) -> bool:
    """Return whether `values` are labels, or one of them, such as 0, covers most of a class."""
    unique_values, value_indices, counts = np.unique(
        values, return_inverse=True, return_counts=True
    )
    if len(unique_values) <= 2 * len(np.unique(codes)):
        return True
    marked_counts = np.bincount(codes[value_indices == counts.argmax()])
    code = marked_counts.argmax()
    return bool(marked_counts[code] >= _MIN_MARKED_FRACTION * np.count_nonzero(codes == code))


def _compute_class_skill(
    sorted_values: Floats, codes: Array, is_compared: Bools, is_category: bool
) -> float:
    frequencies = np.bincount(codes) / len(codes)
    unavoidable_count = 0 if is_category else np.count_nonzero(frequencies) - 1
    expected_count = is_compared.sum() * (1 - frequencies @ frequencies) - unavoidable_count
    if expected_count < _MIN_EXPECTED_CLASS_CHANGES:
        return 0.0
    change_count = np.count_nonzero((codes[1:] != codes[:-1]) & is_compared) - unavoidable_count
    # A measurement can separate classes without leakage, so it needs stronger evidence.
    min_skill = 1 - (change_count + _UNOBSERVED_CHANGE_COUNT) / expected_count
    if min_skill < _MIN_MEASUREMENT_SKILL and not (
        is_category or _marks_class(sorted_values, codes)
    ):
        return 0.0
    return float(1 - change_count / expected_count)


def _compute_value_skill(ranks: Floats, is_compared: Bools) -> float:
    expected_squares = 2 * ranks.var() * is_compared.sum()
    # With few rows off the most frequent value, one of them can be first or last by chance.
    if len(ranks) - np.unique_counts(ranks).counts.max() < _MIN_EXPECTED_CLASS_CHANGES:
        return 0.0
    return 1 - (np.diff(ranks)[is_compared] ** 2).sum() / expected_squares


def find_leaks(dataset: Dataset) -> list[Leak]:
    """Return the columns that determine the target, in a table with at least two columns.

    The noise is estimated from the targets of rows that are adjacent in the column's order (von
    Neumann, 1941). Being missing counts as a value, and a regression target counts by its ranks.
    """
    if dataset.rows.unknown.shape[1] < 2:
        return []
    originals = dataset.original_rows
    row_indices = np.arange(len(dataset)) if originals is None else np.unique(originals)
    sample = dataset.take(row_indices[:: 1 + len(row_indices) // _MAX_SAMPLE_SIZE])
    if len(sample) < _MIN_ROW_COUNT:
        return []
    targets = sample.targets
    if not sample.class_count:
        sorted_targets = np.sort(targets)
        targets = np.searchsorted(sorted_targets, targets) / 2
        targets += np.searchsorted(sorted_targets, sample.targets, "right") / 2
    # Added rows can be in order of target, which must not break ties in a column.
    shuffled = np.random.default_rng(0).permutation(len(sample))
    targets = targets[shuffled]
    values, category_mask = sample.extract_column_values()
    leaks = []
    for column_index, is_category in enumerate(category_mask.tolist()):
        column = values[shuffled, column_index]
        order = np.argsort(column, kind="stable")
        is_compared = _select_adjacent_pairs(column[order], is_category)
        if sample.class_count:
            skill = _compute_class_skill(column[order], targets[order], is_compared, is_category)
        else:
            skill = _compute_value_skill(targets[order], is_compared)
        if skill >= (_MIN_CLASS_SKILL if sample.class_count else _MIN_VALUE_SKILL):
            leaks.append(Leak(column_index, float(skill)))
    return sorted(leaks, key=lambda leak: -leak.skill)
