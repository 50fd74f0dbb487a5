"""The group of each row, and the rows of each group."""

from typing import NamedTuple, Self

import numpy as np

from nearkin.kernels.group_scan import ID_BITS
from nearkin.utils.arrays import EMPTY_INTS, Array, Ints
from nearkin.utils.dynamic_array import append_rows

NO_GROUP = -1
MAX_GROUP_COUNT = 2 ** (63 - ID_BITS) - 1
_BOUND_OFFSETS = np.array([[0], [1]])
_MIN_RECENT_CAPACITY = 2048
_RECENT_CAPACITY_RATIO = 16  # times the square root of the older entries, which balances the costs


def _merge_entries(older: Ints, newer: Ints) -> Ints:
    merged = np.concatenate([older, newer])
    merged.sort(kind="stable")  # linear on two sorted runs
    return merged


class GroupTable(NamedTuple):
    """An immutable inverted index from group codes to ids. It includes removed ids."""

    codes: Array = np.empty(0, np.int32)
    """By id, the code of the row's group, or `NO_GROUP`."""
    entries: Ints = EMPTY_INTS
    """Sorted; see `ID_BITS`."""
    recent_entries: Ints = EMPTY_INTS
    """The same for the latest ids, so that an update copies only these."""

    def add(self, codes: Ints) -> Self:
        """Return a table in which the next ids have these group codes."""
        all_codes = append_rows(self.codes, codes)
        offsets = np.flatnonzero(codes != NO_GROUP)
        if not len(offsets):
            return self._replace(codes=all_codes)
        grouped_codes = codes[offsets]
        if grouped_codes.max() >= MAX_GROUP_COUNT:
            raise ValueError(f"An index takes at most {MAX_GROUP_COUNT:,} groups.")
        new_entries = (grouped_codes << ID_BITS) + (offsets + len(self.codes))
        new_entries.sort()
        recent = _merge_entries(self.recent_entries, new_entries)
        capacity = max(_MIN_RECENT_CAPACITY, _RECENT_CAPACITY_RATIO * len(self.entries) ** 0.5)
        if len(recent) <= capacity:
            return type(self)(all_codes, self.entries, recent)
        return type(self)(all_codes, _merge_entries(self.entries, recent), EMPTY_INTS)

    def count_ids(self, codes: Ints) -> Ints:
        """Return the number of ids in each of these groups."""
        bounds = (codes + _BOUND_OFFSETS) << ID_BITS
        positions = self.entries.searchsorted(bounds) + self.recent_entries.searchsorted(bounds)
        counts: Ints = positions[1] - positions[0]
        return counts
