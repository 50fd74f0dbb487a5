"""Replaces keyed rows by a copy with consecutive ids, since every id ever used costs memory.

A background task copies one version. Further tasks apply the updates made meanwhile, until so few
remain that an update can apply them itself and switch to the copy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.indexes.base import Index
from nearkin.indexes.keyed.rows import KeyedRows
from nearkin.utils.arrays import Rows
from nearkin.utils.background import BackgroundTask
from nearkin.utils.parallel import split_range

_START_ID_RATIO = 3  # of the ids to the live rows
_MAX_ID_GROWTH = 4  # during a renumbering; beyond it, updates wait for the copy
_MIN_SURPLUS_IDS = 4096
_MAX_FOREGROUND_ROWS = 256
_CHUNK_SIZE = 256  # small enough that the copy runs no large merge in the calling thread

type IndexBuilder = Callable[[Rows], Index]


class _Copy(NamedTuple):
    source: KeyedRows
    rows: KeyedRows


class Renumbering(NamedTuple):
    task: BackgroundTask[list[_Copy]]
    """Its copy is popped before use, since an interrupted or repeated step would corrupt it."""
    max_id_count: int
    """Bounds the memory. Removals allocate no ids, so they never reach it."""


def _create_copy(source: KeyedRows, build_index: IndexBuilder) -> _Copy:
    ids = source.index.ids
    index = build_index(source.index.rows_of(ids))
    rows = KeyedRows.from_index(index, source.keys[ids].tolist(), source.get_group_labels(ids))
    return _Copy(source, rows)


def _update_copy(copy: _Copy, source: KeyedRows) -> _Copy:
    """Apply the updates from `copy.source` to the later version `source`."""
    rows = copy.rows
    was_live = copy.source.index.live_ids.to_mask()
    is_live = source.index.live_ids.to_mask()
    new_ids = len(was_live) + np.flatnonzero(is_live[len(was_live) :])
    removed_keys = set(source.keys[np.flatnonzero(was_live > is_live[: len(was_live)])].tolist())
    for chunk in split_range(len(new_ids), _CHUNK_SIZE) if len(new_ids) else ():
        ids = new_ids[chunk]
        keys = source.keys[ids].tolist()
        rows = rows.upsert(keys, source.index.rows_of(ids), source.get_group_labels(ids))
        removed_keys.difference_update(keys)
    return _Copy(source, rows.remove(list(removed_keys)) if removed_keys else rows)


def _count_updates(copy: _Copy, source: KeyedRows) -> int:
    """Return the number of rows added since `copy.source`, plus any net decrease."""
    added_count = source.index.id_count - copy.source.index.id_count
    return added_count + max(len(copy.source.index) - len(source.index), 0)


def advance_renumbering(
    rows: KeyedRows, pending: Renumbering | None, changed_count: int, build_index: IndexBuilder
) -> tuple[KeyedRows, Renumbering | None]:
    """After an update of `changed_count` rows, return `rows` or its copy, and the pending work."""
    id_count = rows.index.id_count
    live_count = len(rows.index)
    if pending is None and id_count - _MIN_SURPLUS_IDS <= _START_ID_RATIO * live_count:
        return rows, None
    max_foreground_count = _MAX_FOREGROUND_ROWS + changed_count
    max_id_count = _MAX_ID_GROWTH * id_count if pending is None else pending.max_id_count
    must_finish = id_count > max_id_count or live_count <= max_foreground_count
    copies: list[_Copy] = []
    if pending is not None and live_count > max_foreground_count:
        if not (must_finish or pending.task.has_finished()):
            return rows, pending
        finished = pending.task.get_result()
        copies = [finished.pop()] if finished else []

    def copy_rows() -> list[_Copy]:
        return [_update_copy(copies.pop(), rows) if copies else _create_copy(rows, build_index)]

    if must_finish or (copies and _count_updates(copies[0], rows) <= max_foreground_count):
        return copy_rows()[0].rows, None
    return rows, Renumbering(BackgroundTask(copy_rows), max_id_count)
