"""Find duplicate rows."""

import numpy as np

from nearkin.jit.compiler import kernel
from nearkin.utils.arrays import Array, Ints


@kernel
def find_first_occurrences(rows: Array, hash_table: Ints, first_occurrences: Ints) -> None:
    """Find the first row that equals each row, using a hash table with linear probing.

    Parameters
    ----------
    rows : unsigned integer array of shape (row_count, word_count)
    hash_table : int64 array
        Filled with -1. Its length is a power of two above `row_count`.
    first_occurrences : int64 array of shape (row_count,)
        The output.
    """
    slot_mask = np.uint64(len(hash_table) - 1)
    for row in range(len(rows)):
        row_hash = np.uint64(0)
        for column in range(rows.shape[1]):
            word = np.uint64(rows[row, column])
            row_hash += (word + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            row_hash ^= row_hash >> np.uint64(29)
        slot = (row_hash * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)) & slot_mask
        while hash_table[slot] >= 0:
            mismatch_count = 0
            for column in range(rows.shape[1]):
                mismatch_count += rows[row, column] != rows[hash_table[slot], column]
            if not mismatch_count:
                break
            slot = (slot + np.uint64(1)) & slot_mask
        if hash_table[slot] < 0:
            hash_table[slot] = row
        first_occurrences[row] = hash_table[slot]
