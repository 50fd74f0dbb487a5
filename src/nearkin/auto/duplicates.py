"""Find the training rows that are copies of one case, which must not predict each other.

Identical rows are not always copies. In a table of few discrete columns, distinct cases have the
same values by chance, and new rows will too. Excluding those would make every score pessimistic.
"""

import numpy as np

from nearkin.auto.ordering import hash_rows, hash_values
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows

_MIN_DISTINCT_ROW_COUNT = 10
_MAX_EXPECTED_COUNT = 0.2  # of chance occurrences, for identical rows to count as copies
_MAX_DISCRETE_VALUE_COUNT = 32
_MAX_DISCRETE_COLUMN_COUNT = 8
_MAX_DISCRETE_COPY_COUNT = 10
_MAX_CONFLICT_RATE = 0.15
_MAX_COMPARED_VALUES = 2**22
_MAX_ODDS = 2.0  # so that one row with a rare value does not decide


def _count_occurrences(values: Array) -> tuple[Ints, int]:
    """Return the number of occurrences of each entry's value, and the number of distinct values."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse], len(counts)


def _compute_log_probabilities(
    values: Rows, is_category: Bools, row_indices: Ints, set_sizes: Ints
) -> Floats:
    """Return the log probability of each of `row_indices`, assuming independent columns.

    `set_sizes` is the number of rows that are identical to each.
    """
    row_count = values.shape[0]
    log_probabilities = np.zeros(len(row_indices))
    if not isinstance(values, np.ndarray):
        entries = values.tocoo()
        counts, _ = _count_occurrences(hash_values(entries.data, entries.col))
        return np.bincount(entries.row, np.log(counts / row_count), row_count)[row_indices]
    is_discrete_table = values.shape[1] <= _MAX_DISCRETE_COLUMN_COUNT
    for column, is_category_column in zip(values.T, is_category, strict=True):
        counts, value_count = _count_occurrences(column)
        counts = counts[row_indices]
        if value_count > _MAX_DISCRETE_VALUE_COUNT and not is_category_column:
            is_discrete_table = False
            counts = counts - set_sizes + 1e-3  # only other rows show that a number can recur
        log_probabilities += np.log(counts / row_count)
    if is_discrete_table:  # dependent columns, such as city and state, make the product too small
        log_probabilities[set_sizes > _MAX_DISCRETE_COPY_COUNT] = 0
    return log_probabilities


def _estimate_counts_from_variants(rows: Floats, is_category: Bools) -> Floats:
    """Return the expected number of chance repeats of each of the distinct `rows`.

    A *variant* of a row differs from it in one discrete column. Where columns are correlated, rows
    cluster, and a row that has many variants can also recur.
    """
    row_count, column_count = rows.shape
    weighted_counts = np.zeros(row_count)
    if rows.size > _MAX_COMPARED_VALUES or column_count < 2:
        return weighted_counts
    cell_hashes = hash_values(rows, np.arange(column_count))
    row_hashes = cell_hashes.sum(axis=1)
    column_totals = []
    for column, hashes, is_category_column in zip(rows.T, cell_hashes.T, is_category, strict=True):
        counts, value_count = _count_occurrences(column)
        if value_count > 1 and (is_category_column or value_count <= _MAX_DISCRETE_VALUE_COUNT):
            variant_counts = _count_occurrences(row_hashes - hashes)[0] - 1
            odds = np.minimum(counts / (row_count - counts), _MAX_ODDS)
            weighted_counts += variant_counts * odds
            column_totals.append(variant_counts @ odds)
    totals = np.array(column_totals)
    if not totals.any():
        return weighted_counts
    # Each column gives an estimate, except those that the other columns determine.
    effective_column_count = totals.sum() ** 2 / (totals @ totals)
    return weighted_counts / float(effective_column_count)


def _group_repetitions(case_indices: Ints, repetition_count: int) -> Ints:
    """Split the rows of each case index into groups of `repetition_count`; return first rows."""
    groups = np.argsort(case_indices, kind="stable").reshape(-1, repetition_count)
    originals = np.empty(len(case_indices), np.int64)
    originals[groups] = groups[:, :1]
    return originals


def find_original_rows(values: Rows, is_category: Bools, targets: Array) -> Ints:
    """Return the index of the first copy of each row, which may be the row itself.

    `values` has a column for each table column. A *set* is the rows with equal `values`. It counts
    as copies if chance does not explain it, unless such sets often have conflicting targets.
    """
    row_count = len(targets)
    row_hashes = hash_rows([values], 0)
    _, first_indices, set_indices, set_sizes = np.unique(
        row_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if not _MIN_DISTINCT_ROW_COUNT <= len(set_sizes) < row_count:
        return np.arange(row_count)
    _, case_indices, case_sizes = np.unique(
        row_hashes + hash_values(targets, 0), return_inverse=True, return_counts=True
    )
    # If unequal sets all have a multiple of one count, the whole table was repeated.
    repetition_count = int(np.gcd.reduce(case_sizes))
    originals = np.arange(row_count)
    if repetition_count > 1 and np.ptp(set_sizes):
        originals = _group_repetitions(case_indices, repetition_count)

    log_probabilities = _compute_log_probabilities(values, is_category, first_indices, set_sizes)
    expected_counts = row_count / repetition_count * np.exp(log_probabilities)
    is_improbable = (set_sizes > 1) & (expected_counts < _MAX_EXPECTED_COUNT)
    if is_improbable.any() and isinstance(values, np.ndarray):
        expected_counts = _estimate_counts_from_variants(values[first_indices], is_category)
        is_improbable &= expected_counts < _MAX_EXPECTED_COUNT
    has_conflict = np.bincount(set_indices, targets != targets[first_indices][set_indices]) > 0
    if (is_improbable & has_conflict).sum() <= _MAX_CONFLICT_RATE * is_improbable.sum():
        is_copy = is_improbable & ~(has_conflict & (set_sizes > _MAX_DISCRETE_COPY_COUNT))
        originals = np.where(is_copy[set_indices], first_indices[set_indices], originals)
    return originals
