"""The rows as they were given, which are kept only if the metric transforms them."""

from typing import NamedTuple

import numpy as np

from nearkin.utils.arrays import Ints, Rows, is_ascending, take_rows


class RowBlock(NamedTuple):
    """A `RowContainer` with ascending ids."""

    ids: Ints
    rows: Rows

    @classmethod
    def from_unordered(cls, ids: Ints, rows: Rows) -> RowBlock:
        if is_ascending(ids):
            return cls(ids, rows)
        order = np.argsort(ids)
        return cls(ids[order], take_rows(rows, order))

    @property
    def first_id(self) -> int:
        return int(self.ids[0])

    def get_rows(self, ids: Ints) -> Rows:
        has_consecutive_ids = self.ids[-1] - self.ids[0] == len(self.ids) - 1
        positions = ids - self.ids[0] if has_consecutive_ids else np.searchsorted(self.ids, ids)
        return take_rows(self.rows, positions)
