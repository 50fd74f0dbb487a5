"""Copies rows by id out of several containers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nearkin.utils.arrays import Ints, Rows, is_ascending, stack_rows, take_rows


class RowContainer(Protocol):
    @property
    def first_id(self) -> int:
        """The lowest id of the container's rows."""

    def get_rows(self, ids: Ints, /) -> Rows:
        """Return a copy of the rows with these ids, which the container must hold."""


def gather_rows(containers: Sequence[RowContainer], ids: Ints) -> Rows:
    """Return a copy of the rows `ids`. The id ranges of `containers` ascend and do not overlap."""
    if len(containers) == 1:
        return containers[0].get_rows(ids)
    if len(ids) == 1:
        row_id = ids.item()
        for container in reversed(containers):
            if container.first_id <= row_id:
                return container.get_rows(ids)
    if not is_ascending(ids):
        distinct_ids, inverse = np.unique(ids, return_inverse=True)
        return take_rows(gather_rows(containers, distinct_ids), inverse)
    boundaries = np.searchsorted(ids, [container.first_id for container in containers[1:]])
    pairs = zip(containers, np.split(ids, boundaries), strict=True)
    return stack_rows([container.get_rows(container_ids) for container, container_ids in pairs])
