"""An order of rows and classes that depends only on their content.

Folds, samples and tie-breaking all use row position. After this shuffle they depend neither on
the input order nor on the spelling of labels.
"""

import numpy as np

from nearkin.utils.arrays import Array, Ints, Rows


def _mix_bits(words: Array) -> Array:
    words = (words ^ words >> 31) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> 29) * np.uint64(0xBF58476D1CE4E5B9)
    return words ^ words >> 32


def hash_values(values: Array, salts: Array | int) -> Array:
    """Return a 64-bit hash of each value and its salt."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # the addition turns -0.0 into 0.0
    return _mix_bits(bits + _mix_bits(np.array(salts, np.uint64, ndmin=1) + np.uint64(1)))


def hash_rows(column_blocks: list[Rows], seed: int) -> Array:
    """Return a 64-bit hash of each row of the dense or sparse `column_blocks`."""
    hashes = np.full(column_blocks[0].shape[0], seed % 2**64, np.uint64)
    for block in column_blocks:
        if isinstance(block, np.ndarray):
            for column_index, column in enumerate(block.T):
                hashes += hash_values(column, column_index)
        else:
            entries = block.tocoo()
            entry_hashes = hash_values(entries.data, entries.col)
            np.add.at(hashes, entries.row, entry_hashes * (entries.data != 0))
        hashes = _mix_bits(hashes)
    return hashes


def rank_classes(row_hashes: Array, class_indices: Ints) -> Ints:
    """Return each class's rank by the sum of its rows' hashes."""
    sums = np.zeros(class_indices.max() + 1, np.uint64)
    np.add.at(sums, class_indices, row_hashes)
    return np.argsort(np.argsort(sums, kind="stable"))


def compute_row_order(row_hashes: Array, targets: Array) -> Ints:
    """Return a permutation that also interleaves duplicate rows, so that ties favor no target."""
    keys = _mix_bits(row_hashes + hash_values(targets, 0))
    key_order = np.argsort(keys, kind="stable")
    keys = keys[key_order]
    duplicate_ranks = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return key_order[np.argsort(hash_values(duplicate_ranks, keys), kind="stable")]


def renumber_groups(groups: Ints) -> Ints:
    """Number groups from 0 in order of first appearance."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]
