"""One version of an index together with the key and the group of each id."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nearkin.indexes.base import Index
from nearkin.indexes.group_table import NO_GROUP, GroupTable
from nearkin.indexes.keyed.labels import Label, create_key_array
from nearkin.utils.arrays import Array, Ints, Rows
from nearkin.utils.dynamic_array import append_rows

NO_KEY = -1
"""The id of a key that is not stored."""


class GroupLabels:
    """Assigns codes to labels. Versions share one, since a code never changes."""

    def __init__(self, labels: Sequence[Label] = ()) -> None:
        self.labels = list(labels)
        self._code_by_label = {label: code for code, label in enumerate(labels)}

    def find_codes(self, labels: Sequence[Label | None]) -> Ints:
        """Return each label's code, or `NO_GROUP` if it has none."""
        get_code = self._code_by_label.get
        codes = [NO_GROUP if label is None else get_code(label, NO_GROUP) for label in labels]
        return np.array(codes, np.int64)

    def assign_codes(self, labels: Sequence[Label | None]) -> Ints:
        """Return each label's code, after giving one to each new label."""
        for label in dict.fromkeys(labels):
            if label is not None and label not in self._code_by_label:
                self.labels.append(label)
                self._code_by_label[label] = len(self.labels) - 1
        return self.find_codes(labels)


@dataclass(frozen=True, slots=True, eq=False)
class KeyedRows:
    """Immutable, except that all versions of one lineage share `id_by_key`.

    An update leaves that dict alone, and records its effect in the new version's `changes`. Once
    the new version has replaced the old, `commit` moves them into the dict. So an interrupted
    update has no effect, and `find_ids` is valid only while its version is the latest.
    """

    index: Index
    keys: Array
    """By id, including removed ids."""
    groups: GroupTable
    group_labels: GroupLabels
    id_by_key: dict[Label, int]
    changes: dict[Label, int]

    @classmethod
    def from_index(
        cls, index: Index, keys: list[Label], labels: Sequence[Label | None]
    ) -> KeyedRows:
        """Give each live row of `index`, in the order of its ids, a key and a group label."""
        ids = index.ids
        live_keys = create_key_array(keys)
        keys_by_id = np.zeros(index.id_count, live_keys.dtype)
        keys_by_id[ids] = live_keys
        group_labels = GroupLabels()
        codes = np.full(index.id_count, NO_GROUP)
        codes[ids] = group_labels.assign_codes(labels)
        id_by_key = dict(zip(keys, ids.tolist(), strict=True))
        return cls(index, keys_by_id, GroupTable().add(codes), group_labels, id_by_key, {})

    def commit(self) -> None:
        """Move `changes` into `id_by_key`. Repeating that after an interruption is harmless."""
        id_by_key = self.id_by_key
        for key, row_id in self.changes.items():
            if row_id == NO_KEY:
                id_by_key.pop(key, None)
            else:
                id_by_key[key] = row_id
        self.changes.clear()

    def find_ids(self, keys: Sequence[Label]) -> list[int]:
        """Return each key's id, or `NO_KEY`."""
        get_change = self.changes.get
        get_id = self.id_by_key.get
        # In this order, a concurrent `commit` cannot hide a change.
        return [
            get_id(key, NO_KEY) if (new_id := get_change(key)) is None else new_id for key in keys
        ]

    def get_group_labels(self, ids: Ints) -> list[Label | None]:
        labels = self.group_labels.labels
        codes = self.groups.codes[ids].tolist()
        return [None if code == NO_GROUP else labels[code] for code in codes]

    def upsert(self, keys: list[Label], rows: Rows, labels: Sequence[Label | None]) -> KeyedRows:
        """Return the next version, in which the distinct `keys` have these rows and labels."""
        self.commit()
        index = self.index.snapshot()
        new_ids = index.add(rows)
        if old_ids := [row_id for row_id in self.find_ids(keys) if row_id != NO_KEY]:
            index.remove(old_ids)
        new_keys = create_key_array(keys)
        old_keys = self.keys.astype(object, copy=False) if new_keys.dtype == object else self.keys
        return KeyedRows(
            index,
            append_rows(old_keys, new_keys),
            self.groups.add(self.group_labels.assign_codes(labels)),
            self.group_labels,
            self.id_by_key,
            dict(zip(keys, new_ids.tolist(), strict=True)),
        )

    def remove(self, keys: list[Label]) -> KeyedRows:
        """Return the next version, without the distinct, stored `keys`. Some row must remain."""
        self.commit()
        index = self.index.snapshot()
        index.remove(self.find_ids(keys))
        return replace(self, index=index, changes=dict.fromkeys(keys, NO_KEY))
