"""Row ids and tombstones."""

from typing import NamedTuple, Self

import numpy as np

from nearkin.indexes.params import ALLOW_ALL
from nearkin.utils.arrays import EMPTY_INTS, Bools, Ints
from nearkin.utils.dynamic_array import append_rows, reserve_capacity

_MIN_IDS_TO_DEFER = 2**16  # a shorter mask is copied faster than a removal is deferred
_MAX_DEFERRED_IDS = 1024


class _Tombstones(NamedTuple):
    """Other sets share a mask, so a removal must copy it. Deferring that amortizes the copy."""

    mask: Bools
    """By id, False if it is removed. Empty if no id is."""
    deferred_ids: Ints = EMPTY_INTS
    """Ascending ids that are removed, although `mask` does not show it."""

    def apply_deferred(self) -> _Tombstones:
        mask = reserve_capacity(self.mask)
        mask[self.deferred_ids] = False
        return _Tombstones(mask)

    def test_live(self, ids: Ints) -> Bools:
        is_live = self.mask[ids]
        if len(self.deferred_ids):
            positions = self.deferred_ids.searchsorted(ids)
            is_live &= self.deferred_ids.take(positions, mode="clip") != ids
        return is_live


class LiveIds:
    """An immutable set: the ids below `id_count` that have not been removed. No id is reused."""

    __slots__ = ("_tombstones", "id_count", "live_count")

    def __init__(self, id_count: int, live_count: int, tombstones: _Tombstones) -> None:
        self.id_count = id_count
        self.live_count = live_count
        self._tombstones = tombstones

    @classmethod
    def from_count(cls, id_count: int) -> Self:
        return cls(id_count, id_count, _Tombstones(ALLOW_ALL))

    @classmethod
    def from_mask(cls, mask: Bools) -> Self:
        live_count = int(np.count_nonzero(mask))
        if live_count == len(mask):
            return cls.from_count(live_count)
        return cls(len(mask), live_count, _Tombstones(reserve_capacity(mask)))

    def __len__(self) -> int:
        return self.live_count

    def __contains__(self, row_id: int) -> bool:
        if not 0 <= row_id < self.id_count:
            return False
        mask, deferred_ids = self._tombstones
        if len(deferred_ids):
            position = deferred_ids.searchsorted(row_id)
            if position < len(deferred_ids) and deferred_ids[position] == row_id:
                return False
        return not len(mask) or bool(mask[row_id])

    @property
    def has_removals(self) -> bool:
        return self.live_count < self.id_count

    @property
    def mask(self) -> Bools:
        """By id, whether it is live. Empty if no id has been removed."""
        tombstones = self._tombstones
        if len(tombstones.deferred_ids):
            self._tombstones = tombstones = tombstones.apply_deferred()  # the same set of ids
        return tombstones.mask

    def to_array(self) -> Ints:
        """Return the live ids, ascending."""
        return np.flatnonzero(self.mask) if self.has_removals else np.arange(self.id_count)

    def to_mask(self) -> Bools:
        """Return, for each id below `id_count`, whether it is live. Callers must not modify it."""
        return self.mask if self.has_removals else np.ones(self.id_count, np.bool_)

    def filter(self, ids: Ints) -> Ints:
        """Return those of `ids` that are live. All must be in `range(id_count)`."""
        return ids[self._tombstones.test_live(ids)] if self.has_removals else ids

    def check(self, ids: Ints) -> None:
        """Raise KeyError unless all `ids` are live."""
        if len(ids) == 1 and ids.item() in self:
            return
        # As unsigned integers, negative ids are out of range too.
        is_live = ids.astype(np.uint64) < self.id_count
        if self.has_removals:
            is_live[is_live] = self._tombstones.test_live(ids[is_live])
        if np.count_nonzero(is_live) < len(ids):
            raise KeyError(f"No stored row has id {ids[~is_live][0]}.")

    def add(self, count: int) -> LiveIds:
        """Return the set with the next `count` ids too, in amortized O(count) time."""
        mask, deferred_ids = self._tombstones
        if self.has_removals:
            mask = append_rows(mask, np.ones(count, np.bool_))
        tombstones = _Tombstones(mask, deferred_ids)
        return LiveIds(self.id_count + count, self.live_count + count, tombstones)

    def remove(self, ids: Ints) -> LiveIds:
        """Return the set without `ids`, which must be distinct and live."""
        if not len(ids):
            return self
        mask, deferred_ids = self._tombstones
        if not self.has_removals:
            mask = np.broadcast_to(np.True_, self.id_count)
        deferred_ids = np.concatenate([deferred_ids, ids])
        can_defer = len(deferred_ids) <= _MAX_DEFERRED_IDS and self.id_count >= _MIN_IDS_TO_DEFER
        if can_defer and self.has_removals:
            deferred_ids.sort(kind="stable")
            tombstones = _Tombstones(mask, deferred_ids)
        else:
            tombstones = _Tombstones(mask, deferred_ids).apply_deferred()
        return LiveIds(self.id_count, self.live_count - len(ids), tombstones)
